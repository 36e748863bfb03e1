"""Attaches the plug-in to vLLM, at the point where a layer chooses its quantization method."""

import logging
import os
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.platforms import current_platform

from ... import SwitchGLU
from . import policy
from .formats import format_of, shard_size_of
from .method import Shard, take_over
from .policy import DeclinedError, decline_if

_stock_method = RoutedExperts._get_quant_method


def install(logger: logging.Logger, *, always: bool) -> None:
    """With `always`, a layer is taken even where vLLM's kernel may be quicker."""
    taken: list[str] = []
    reasons: list[str | None] = []

    # vLLM keys its compiled graphs by this table, and has Ray pass on the variables that it names.
    # It pads some layers that the library does not, so a graph only fits the same choice of layers.
    envs.environment_variables["SWITCHGLU_VLLM"] = lambda: ",".join(taken)

    def get_quant_method(layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
        try:
            method = _our_method(layer, always)
        except DeclinedError as reason:
            reasons.append(str(reason))
        else:
            # This kind of reload creates the parameters again. A direct one writes into freed ones.
            os.environ["VLLM_RELOAD_MODE"] = "layerwise"
            taken.append(prefix)
            reasons.append(None)
            return method
        return _stock_method(layer, prefix, quant_config, moe)

    def report(layer: Any) -> None:
        if reasons:
            logger.log(logging.WARNING if any(reasons) else logging.INFO, policy.summary(reasons))
            reasons.clear()

    # `register_oot` goes by the exact class, and would miss the subclasses that must be reported.
    RoutedExperts._get_quant_method = get_quant_method
    # vLLM calls this on each module that has it, once the whole model is loaded.
    RoutedExperts.process_weights_after_loading = report


def _our_method(layer: Any, always: bool) -> Any:
    config, moe = get_current_vllm_config(), layer.moe_config
    policy.check_engine(config, envs.VLLM_RELOAD_MODE)
    # vLLM would reuse a size of the KV cache that it has measured without the plug-in.
    decline_if({"start-up plans are on": envs.VLLM_ENABLE_STARTUP_PLAN})
    policy.check_layer(layer, get_model_architecture(config.model_config)[0].__module__)

    method = _checkpoint_method(layer)
    form, shard_size = format_of(method), shard_size_of(method)
    policy.check_format(layer, type(method).__name__)
    repeats = form.repeats(moe.intermediate_size, shard_size)

    if current_platform.is_cuda():
        device = f"cuda:{torch.cuda.current_device()}"
        if not always:
            policy.check_speed(moe, form, torch.cuda.get_device_capability())
    else:
        device = "cpu"
        decline_if({"the device is neither CUDA nor a CPU": not current_platform.is_cpu()})

    keywords: dict[str, Any] = policy.activation_of(moe) | {
        "quantization_config": form.quantization_config,
        "act_bits": form.act_bits,
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        "device": device,
    }
    sizes = moe.num_local_experts, moe.hidden_dim, shard_size
    verdict = SwitchGLU.supports(
        *sizes, top_k=moe.experts_per_token, dtype=moe.in_dtype, **keywords
    )
    decline_if({verdict.reason: not verdict})
    return take_over(method, Shard(form, shard_size, repeats, keywords))


def _checkpoint_method(layer: Any) -> Any:
    """Returns vLLM's method for the checkpoint's format, without a kernel of vLLM's behind it."""
    moe = layer.moe_config
    shard_size = moe.intermediate_size_per_partition_unpadded
    # AWQ and GPTQ would change to another layout on seeing that a rank's shard splits a group.
    moe.intermediate_size_per_partition_unpadded = moe.intermediate_size
    try:
        with skip_checkpoint_backend_selection():
            return _stock_method(layer, layer.layer_name, layer.quant_config, moe)
    except Exception as error:  # If stock vLLM fails too, it raises the error again.
        raise DeclinedError(f"only vLLM's kernels can load the format: {error!r}") from error
    finally:
        moe.intermediate_size_per_partition_unpadded = shard_size
