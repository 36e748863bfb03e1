"""mlx-lm as a `patching.Host`."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
from mlx_lm.models import switch_layers

from .._loaded import Keywords
from .._quantize import Format
from .layers import (
    PROJECTIONS,
    DeclinedError,
    PathWatch,
    check_format,
    confirm_activation,
    quantize_experts,
    shape_of,
)
from .mlx_experts import FusedSwitchGLU, from_numpy, to_numpy

_PLAIN_ACTIVATIONS = {
    "mlx_lm.models.switch_layers.SwiGLU": "swiglu",
    "mlx_lm.models.gemma4_text.GeGLU": "geglu",
}
_LINEARS = (switch_layers.SwitchLinear, switch_layers.QuantizedSwitchLinear)
_SUFFIXES = {"weight", "scales", "biases", "bias", "global_scale"}


def find(model: Any) -> dict[str, Any]:
    kinds = (switch_layers.SwitchGLU, switch_layers.SwitchMLP, FusedSwitchGLU)
    # MLX lists the last module first.
    return {name: m for name, m in reversed(model.named_modules()) if isinstance(m, kinds)}


def is_patched(module: Any) -> bool:
    return isinstance(module, FusedSwitchGLU)


def is_quantized(module: Any) -> bool:
    if is_patched(module):
        return bool(module.is_quantized)
    return any("scales" in module[projection] for projection in PROJECTIONS)


def examine(model: Any, name: str, form: Format | None) -> None:
    module = find(model)[name]
    if is_patched(module):
        check_format(form, shape_of(module._pack()))
        return
    if mx.default_device().type != mx.cpu:
        raise DeclinedError("MLX runs on the GPU (Metal or CUDA), and the layer reads CPU arrays")
    if isinstance(module, switch_layers.SwitchMLP):
        raise DeclinedError("its experts have no gate projection")
    if not _has_stock_call(module):
        raise DeclinedError("its __call__ is overridden")
    if {*module} != {*PROJECTIONS, "activation"} and {*module} != {*PROJECTIONS}:
        raise DeclinedError(f"it holds {sorted(module)}: expected projections and an activation")
    for projection in PROJECTIONS:
        _check_linear(projection, module[projection])
    _activation_of(module)
    if not is_quantized(module):
        check_format(form, module.down_proj.weight.shape)


def replace(model: Any, name: str, form: Format | None, watch: PathWatch) -> None:
    module = find(model)[name]
    keywords = module._keywords.copy() if is_patched(module) else _activation_of(module)
    arrays = {f"{p}.{suffix}": array for p in PROJECTIONS for suffix, array in module[p].items()}
    if form is not None and not is_quantized(module):
        quantized = quantize_experts({key: to_numpy(array) for key, array in arrays.items()}, form)
        biases = {key: array for key, array in arrays.items() if key.endswith(".bias")}
        arrays = {key: from_numpy(quantized.pop(key)) for key in [*quantized]} | biases
        keywords["mode"] = form.mode
    FusedSwitchGLU(arrays, keywords, watch).take_over(module)
    del arrays
    # MLX would keep the freed weights for arrays of their size.
    mx.clear_cache()


def _has_stock_call(module: Any) -> bool:
    home = getattr(type(module).__call__, "__globals__", None)
    return home is vars(switch_layers)


def _check_linear(name: str, linear: Any) -> None:
    if not (isinstance(linear, _LINEARS) and _has_stock_call(linear) and {*linear} <= _SUFFIXES):
        raise DeclinedError(f"its {name} is a {type(linear).__name__}, not mlx-lm's as it comes")
    if any(array.dtype == mx.float64 for array in linear.values()):
        raise DeclinedError(f"its {name} is float64: expected float32, float16 or bfloat16")


def _activation_of(module: Any) -> Keywords:
    function = module.activation
    name = f"{type(function).__module__}.{type(function).__name__}"
    if name in _PLAIN_ACTIVATIONS:
        claim = Keywords(activation=_PLAIN_ACTIVATIONS[name])
    elif name == "mlx_lm.models.activations.SwigluOAI":
        claim = Keywords(
            activation="clipped_swiglu", swiglu_alpha=function._alpha, swiglu_limit=function._limit
        )
    else:
        raise DeclinedError(f"its activation, {name}, is not one that switchglu knows exactly")
    confirm_activation(claim, lambda gate, up: to_numpy(function(mx.array(up), mx.array(gate))))
    return claim
