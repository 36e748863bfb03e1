"""The layer as an experts implementation of transformers, and a `patching.Integration`.

A module keeps its class and its place, so accelerate's hooks and other references to it stay good.
"""

from __future__ import annotations

import copy
import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from ..._quantization import Format
from ...torch import SwitchGLU
from ...torch._modules import check_stays
from ..layers import PathWatch, check_format, quantize_experts, shape_of, warming_tokens
from . import rules
from .rules import find
from .state import CHILD, Experts, StockLayout, is_patched

__all__ = ["act_bits_of", "examine", "find", "is_patched", "is_quantized", "replace"]


def is_quantized(module: Any) -> bool:
    return is_patched(module) and module.switchglu.stock is None


def act_bits_of(module: Any) -> int | None:
    layer: Experts = module.switchglu
    return layer._act_bits


def examine(model: Any, name: str, form: Format | None) -> None:
    module = model.get_submodule(name)
    if is_patched(module):
        check_format(form, shape_of(module.switchglu))
        return
    rules.check_code(module)
    if name:
        rules.check_parent(model.get_submodule(name.rpartition(".")[0]))
    rules.check_parts(module)
    rules.check_weights(module)
    if form is None:
        rules.check_untied(model, module)
    rules.activation_of(module)
    device = str(module.down_proj.device)
    check_format(form, rules.shape_of(module), top_k_of(module), device)


def replace(
    model: Any, name: str, form: Format | None, act_bits: int | None, watch: PathWatch
) -> None:
    module = model.get_submodule(name)
    if is_patched(module):
        keywords, stock = module.switchglu._settings(), module.switchglu._unpack()
    else:
        keywords, stock = rules.activation_of(module), dict(module.named_parameters())
        keywords["device"] = module.down_proj.device
    if act_bits is not None:
        keywords["act_bits"] = act_bits
    was_quantized = is_quantized(module)
    tensors = stock if was_quantized else StockLayout.of(module).split(stock)
    if form is not None:
        tensors, keywords["mode"] = quantize_experts(tensors, form), form.mode
    layer = SwitchGLU.from_weights(tensors, "", **keywords)
    warm(layer, torch.bfloat16 if was_quantized else stock["down_proj"].dtype, top_k_of(module))
    guard_moves(model, name, layer.device)
    attach(module, layer, watch, is_quantized=was_quantized or form is not None)
    drop_weights(module)


NAME = "switchglu"


def warm(layer: SwitchGLU, dtype: torch.dtype, top_k: int) -> None:
    for tokens in warming_tokens(layer):
        x = torch.zeros(tokens, layer.hidden_size, dtype=dtype, device=layer.device)
        ids = torch.arange(tokens * top_k, device=layer.device).view(tokens, top_k)
        layer(x, ids % layer.num_experts, x.new_zeros(tokens, top_k))


def top_k_of(module: Any) -> int:
    names = ("num_experts_per_tok", "top_k_experts")
    values = (getattr(module.config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 1)


def drop_weights(module: Any) -> None:
    for name, weight in list(module._parameters.items()):
        # transformers leaves weights in their mapped file, which its other tensors keep mapped.
        if weight.is_cpu and not (storage := weight.untyped_storage()).resizable():
            page_out(storage.data_ptr(), storage.nbytes())
        delattr(module, name)
    # Or `init_weights` would look for them.
    module._is_hf_initialized = True


def attach(module: Any, layer: SwitchGLU, watch: PathWatch, *, is_quantized: bool) -> None:
    # The model's config is also that of any declined module, and `generate` changes its choice.
    config = copy.copy(module.config)
    config._experts_implementation_internal = NAME
    stock = None if is_quantized else StockLayout.of(module)
    if not is_patched(module):
        module.register_load_state_dict_pre_hook(_hand_keys_to_layer)
    module.add_module(CHILD, Experts(layer, stock).train(module.training))
    module.switchglu_watch = watch
    module.config = config


def _hand_keys_to_layer(module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Renames the module's keys, because PyTorch gives a child only the keys under its name.

    A pickled model refers to this hook, so unpickling imports this file and registers `_forward`.
    """
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[f"{prefix}{CHILD}.{key.removeprefix(prefix)}"] = state_dict.pop(key)


def _forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    if not is_patched(module):
        raise ValueError(
            f"experts_implementation={NAME!r} needs switchglu.patch or switchglu.from_pretrained"
        )
    if "down_proj" in vars(module) or "down_proj" in module._parameters:
        raise ValueError(
            "the experts are packed, so a down_proj that is assigned or passed to functional_call "
            "would be ignored: use load_state_dict"
        )
    layer = module.switchglu
    y = layer(hidden_states, top_k_index, top_k_weights)
    if not torch.compiler.is_compiling():
        module.switchglu_watch.check(layer, top_k_index.shape, hidden_states.dtype)
    return y


ExpertsInterface.register(NAME, _forward)


_ANCHOR = "switchglu_anchor"


class Anchor(torch.nn.Module):  # type: ignore[misc]
    """A model's first child, which is the first to hear of a move."""

    def __init__(self) -> None:
        super().__init__()
        self.devices: set[str] = set()

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        for device in self.devices:
            check_stays(fn, device)
        return self


def guard_moves(model: Any, name: str, device: str) -> None:
    """Each model on the way to the module `name` can be moved by itself."""
    steps = name.split(".")
    for depth in range(len(steps)):
        owner = model.get_submodule(".".join(steps[:depth]))
        if isinstance(owner, PreTrainedModel):
            owner._modules = {_ANCHOR: Anchor().train(owner.training), **owner._modules}
            owner._modules[_ANCHOR].devices.add(device)


_MADV_PAGEOUT = 21


def page_out(address: int, size: int) -> None:
    """It changes no byte, and the kernel is free to ignore it."""
    skipped = address % mmap.PAGESIZE
    pages = ctypes.c_void_p(address - skipped), ctypes.c_size_t(skipped + size)
    ctypes.CDLL(None).madvise(*pages, _MADV_PAGEOUT)
