"""Decides whether a layer is taken. Each check raises `DeclinedError` to leave it to vLLM.

The arguments are vLLM's objects: `config` is its `VllmConfig`, `layer` its `RoutedExperts`, and
`moe` the layer's `FusedMoEConfig`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

# These loaders fill the parameters in the checkpoint's layout, and the others in a kernel's.
LOAD_FORMATS = {"auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache"}
LOAD_FORMATS |= {"pt", "runai_streamer", "safetensors"}
# vLLM's other models, and other packages' models, may run their own kernels on the parameters.
MODEL_PACKAGES = (
    "vllm.model_executor.models.",
    "vllm.models.deepseek_v32.",
    "vllm.models.nemotron_h.",
    "vllm.models.qwen3_5.",
)
# The subclasses among these only change how the parameters are loaded.
LAYER_CLASSES = {"RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts"}
# Other methods may keep one scale for gate and one for up, which interleaved rows leave unfilled.
INTERLEAVED_METHODS = {"UnquantizedFusedMoEMethod", "GptOssMxfp4MoEMethod"}

HOPPER = (9, 0)
# Experts that are this few and this wide are nearly dense GEMMs, at which FP8 libraries are best.
FEW_EXPERTS, WIDE_EXPERT = 16, 4096


class DeclinedError(Exception):
    """The message says why a layer is left to vLLM."""


def decline_if(reasons: Mapping[str, object]) -> None:
    for reason, applies in reasons.items():
        if applies:
            raise DeclinedError(reason)


def check_engine(config: Any, reload_mode: str) -> None:
    """Declines the settings under which vLLM would read, move or share the parameters."""
    model, offload, kernels = config.model_config, config.offload_config, config.kernel_config
    load_format = config.load_config.load_format
    decline_if(
        {
            "EPLB is on": config.parallel_config.enable_eplb,
            "LoRA is on": config.lora_config is not None,
            "sleep mode or its allocator is on": model.enable_sleep_mode
            or model.enable_cumem_allocator,
            "weights are offloaded": offload.uva.cpu_offload_gb
            or offload.prefetch.offload_group_size,
            "weight transfer is on": config.weight_transfer_config is not None,
            "weights are shared between engines": config.model_share_config is not None,
            "VLLM_RELOAD_MODE is direct": reload_mode == "direct",
            f"the load format is {load_format}": load_format not in LOAD_FORMATS,
            f"--moe-backend asks for {kernels.moe_backend}": kernels.moe_backend != "auto",
            "--monokernel is on": kernels.monokernel,
        }
    )


def check_layer(layer: Any, model_module: str) -> None:
    """Declines a layer that is more than a weighted sum of this rank's experts."""
    moe, kind = layer.moe_config, type(layer).__name__
    decline_if(
        {
            f"{model_module} may use its own kernels": not model_module.startswith(MODEL_PACKAGES),
            f"the layer is a {kind}": kind not in LAYER_CLASSES,
            "tokens are sent between ranks": max(moe.dp_size, moe.pcp_size, moe.sp_size) > 1,
            "the routing weights scale the input": layer.apply_router_weight_on_input,
            "shared experts are fused in": layer.expert_map_manager.num_fused_shared_experts,
            "the model pads its experts": moe.intermediate_pad
            or moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition,
        }
    )


def check_format(layer: Any, method_name: str) -> None:
    """Declines what vLLM's method for a supported format does not show."""
    is_interleaved = layer.moe_config.activation.value == "swigluoai"
    decline_if(
        {
            "the checkpoint has transforms": getattr(layer.quant_config, "transform_config", None),
            f"{method_name} has interleaved rows": is_interleaved
            and method_name not in INTERLEAVED_METHODS,
        }
    )


def check_speed(moe: Any, form: Any, capability: tuple[int, int]) -> None:
    """Declines a layer on a GPU where vLLM's own kernel may be quicker. `form` is its `Format`."""
    is_nearly_dense = moe.num_experts <= FEW_EXPERTS and moe.intermediate_size >= WIDE_EXPERT
    # For block FP8 without expert parallelism, vLLM takes its Triton kernels, which are slower.
    takes_triton = form.is_block_fp8 and not moe.use_ep
    may_lose = form.act_bits and is_nearly_dense and not takes_triton
    decline_if(
        {
            "the kernels have only been timed on Hopper": capability != HOPPER,
            "vLLM may be quicker on few wide experts with 8-bit activations": may_lose,
            "only vLLM runs int8 weights on 8-bit tensor cores": form.is_int8,
        }
    )


def activation_of(moe: Any) -> dict[str, Any]:
    """Returns the keywords of `from_weights` that describe the activation and the rows' order."""
    name, limit, alpha = moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha
    match name, limit, alpha, moe.swiglu_beta:
        case "silu", None, None | 1, None | 0:
            return {"activation": "swiglu", "interleaved": False}
        case "silu", float() | int(), None | 1, None | 0:
            return {"activation": "clamped_swiglu", "swiglu_limit": limit, "interleaved": False}
        case "gelu_tanh", None, None, None:
            return {"activation": "geglu", "interleaved": False}
        case "relu2_no_mul", None, None, None:
            return {"activation": "relu2"}
        # vLLM's kernels disagree on whether other parameters apply to this activation.
        case "swigluoai", None | 7, None | 1.702, None | 1:
            return {"activation": "clipped_swiglu", "interleaved": True}
        case "swigluoai_uninterleave", float() | int(), float() | int(), 1:
            parameters = {"swiglu_limit": limit, "swiglu_alpha": alpha}
            return {"activation": "clipped_swiglu", "interleaved": False, **parameters}
    raise DeclinedError(
        f"the activation is {name} with limit {limit}, alpha {alpha} and beta {moe.swiglu_beta}"
    )


def summary(reasons: Sequence[str | None]) -> str:
    """Returns the log line, given None for each layer that was taken and a reason for the rest."""
    counts = Counter(reasons)
    taken = f"switchglu runs {counts.pop(None, 0)} of {len(reasons)} expert layers"
    return "; ".join([taken, *(f"vLLM keeps {n} because {why}" for why, n in counts.items())])
