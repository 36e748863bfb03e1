"""transformers as a `patching.Host`."""

from __future__ import annotations

from typing import Any

from .._quantize import Format
from ..torch import SwitchGLU
from . import hf_experts, hf_guards, hf_rules
from .hf_experts import is_patched
from .hf_rules import find
from .layers import PREFIX, PROJECTIONS, PathWatch, check_format, store

__all__ = ["examine", "find", "is_patched", "replace"]


def examine(model: Any, name: str, form: Format) -> None:
    module = model.get_submodule(name)
    hf_rules.check_code(module)
    if name:
        hf_rules.check_parent(model.get_submodule(name.rpartition(".")[0]))
    hf_rules.check_parts(module)
    hf_rules.check_weights(module)
    hf_rules.activation_of(module)
    _, hidden, width = hf_rules.shape_of(module)
    check_format(form, hidden, width, hf_experts.top_k_of(module), str(module.down_proj.device))


def replace(model: Any, name: str, form: Format, watch: PathWatch) -> None:
    module = model.get_submodule(name)
    keywords = hf_rules.activation_of(module)
    keywords["device"], keywords["mode"] = module.down_proj.device, form.mode
    layer = SwitchGLU.from_weights(_quantized(module, form), PREFIX, **keywords)
    hf_experts.warm(layer, module.down_proj.dtype, hf_experts.top_k_of(module))
    hf_guards.guard(model, name, layer.device)
    hf_experts.attach(module, layer, watch)
    hf_experts.drop_weights(module)


def _quantized(module: Any, form: Format) -> dict[str, Any]:
    def split(gate_up: Any, down: Any) -> list[Any]:
        halves = (
            gate_up.chunk(2, 1) if module.is_concatenated else [gate_up[:, i::2] for i in (0, 1)]
        )
        return [part.detach() for part in (*halves, down)]

    joint = [module.gate_up_proj, module.down_proj]
    weights = split(*(weight.mT if module.is_transposed else weight for weight in joint))
    biases = [None] * len(weights)
    if module.has_bias:
        biases = split(module.gate_up_proj_bias, module.down_proj_bias)
    tensors: dict[str, Any] = {}
    for projection, weight, bias in zip(PROJECTIONS, weights, biases, strict=True):
        tensors |= store(form, projection, weight, bias)
    return tensors
