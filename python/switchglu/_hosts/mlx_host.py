"""mlx-lm as a `patching.Host`."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import switch_layers

from .._layer import SwitchGLU
from .._loaded import Keywords
from .._quantize import Format
from .layers import (
    PREFIX,
    PROJECTIONS,
    DeclinedError,
    PathWatch,
    check_format,
    confirm_activation,
    store,
)
from .mlx_experts import FusedSwitchGLU, to_numpy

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


def examine(model: Any, name: str, form: Format) -> None:
    module = find(model)[name]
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
    if not _is_quantized(module):
        check_format(form, *module.down_proj.weight.shape[1:])


def replace(model: Any, name: str, form: Format, watch: PathWatch) -> None:
    module = find(model)[name]
    keywords = _activation_of(module)
    keywords["mode"] = None if _is_quantized(module) else form.mode
    layer = SwitchGLU.from_weights(_tensors(module, form), PREFIX, **keywords)
    layer(np.zeros((1, layer.hidden_size), np.float32), [[0]])
    FusedSwitchGLU.take_over(module, layer, watch)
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


def _is_quantized(module: Any) -> bool:
    return any("scales" in module[projection] for projection in PROJECTIONS)


def _tensors(module: Any, form: Format) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for projection in PROJECTIONS:
        arrays = {suffix: to_numpy(array) for suffix, array in module[projection].items()}
        if _is_quantized(module):
            tensors |= {f"{PREFIX}.{projection}.{suffix}": a for suffix, a in arrays.items()}
        else:
            tensors |= store(form, projection, arrays["weight"], arrays.get("bias"))
    return tensors
