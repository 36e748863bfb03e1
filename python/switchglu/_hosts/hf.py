"""transformers as a `patching.Host`."""

from __future__ import annotations

from typing import Any

from .._quantize import Format
from ..torch import SwitchGLU
from . import hf_experts, hf_guards, hf_rules
from .hf_rules import find
from .hf_state import StockLayout, is_patched
from .layers import PathWatch, check_format, quantize_experts, shape_of

__all__ = ["examine", "find", "is_patched", "is_quantized", "replace"]


def is_quantized(module: Any) -> bool:
    return is_patched(module) and module.switchglu.stock is None


def examine(model: Any, name: str, form: Format | None) -> None:
    module = model.get_submodule(name)
    if is_patched(module):
        check_format(form, shape_of(module.switchglu))
        return
    hf_rules.check_code(module)
    if name:
        hf_rules.check_parent(model.get_submodule(name.rpartition(".")[0]))
    hf_rules.check_parts(module)
    hf_rules.check_weights(module)
    if form is None:
        hf_rules.check_untied(model, module)
    hf_rules.activation_of(module)
    device = str(module.down_proj.device)
    check_format(form, hf_rules.shape_of(module), hf_experts.top_k_of(module), device)


def replace(model: Any, name: str, form: Format | None, watch: PathWatch) -> None:
    module = model.get_submodule(name)
    if is_patched(module):
        keywords, stock = module.switchglu._settings(), module.switchglu._unpack()
    else:
        keywords, stock = hf_rules.activation_of(module), dict(module.named_parameters())
        keywords["device"] = module.down_proj.device
    tensors = StockLayout.of(module).split(stock)
    if form is not None:
        tensors, keywords["mode"] = quantize_experts(tensors, form), form.mode
    layer = SwitchGLU.from_weights(tensors, "", **keywords)
    hf_experts.warm(layer, stock["down_proj"].dtype, hf_experts.top_k_of(module))
    hf_guards.guard_moves(model, name, layer.device)
    hf_experts.attach(module, layer, watch, is_quantized=form is not None)
    hf_experts.drop_weights(module)
