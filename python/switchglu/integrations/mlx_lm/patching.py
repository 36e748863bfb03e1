"""mlx-lm as a `patching.Integration`."""

from __future__ import annotations

import copy
import functools
from typing import Any

import mlx.core as mx
from mlx_lm import utils
from mlx_lm.models import switch_layers

from ... import _core
from ..._layers import Keywords
from ..._quantization import Format
from ..layers import (
    PROJECTIONS,
    DeclinedError,
    PathWatch,
    check_format,
    confirm_activation,
    quantize_experts,
    shape_of,
)
from . import extension
from .eager import from_numpy, to_numpy
from .experts import FusedSwitchGLU, arrays_of

_PLAIN_ACTIVATIONS = {
    "mlx_lm.models.switch_layers.SwiGLU": "swiglu",
    "mlx_lm.models.gemma4_text.GeGLU": "geglu",
}


def find(model: Any) -> dict[str, Any]:
    kinds = (switch_layers.SwitchGLU, switch_layers.SwitchMLP, FusedSwitchGLU)
    # MLX lists the last module first.
    return {name: m for name, m in reversed(model.named_modules()) if isinstance(m, kinds)}


def is_patched(module: Any) -> bool:
    return isinstance(module, FusedSwitchGLU)


def is_quantized(module: Any) -> bool:
    return any(isinstance(module[p], switch_layers.QuantizedSwitchLinear) for p in PROJECTIONS)


def act_bits_of(module: Any) -> int | None:
    keywords: Keywords = module._keywords
    return keywords.get("act_bits")


def examine(model: Any, name: str, form: Format | None) -> None:
    module = find(model)[name]
    if is_patched(module):
        check_format(form, shape_of(module._pack()), device=module._keywords["device"])
        return
    device = _default_device()
    if isinstance(module, switch_layers.SwitchMLP):
        raise DeclinedError("its experts have no gate projection")
    if getattr(type(module).__call__, "__globals__", None) is not vars(switch_layers):
        raise DeclinedError("its __call__ is overridden")
    if {*module} != {*PROJECTIONS, "activation"} and {*module} != {*PROJECTIONS}:
        raise DeclinedError(f"it holds {sorted(module)}: expected projections and an activation")
    for projection in PROJECTIONS:
        arrays_of(projection, module[projection])
    _activation_of(module)
    if not is_quantized(module):
        check_format(form, module.down_proj.weight.shape, device=device)


def replace(
    model: Any, name: str, form: Format | None, act_bits: int | None, watch: PathWatch
) -> None:
    module = find(model)[name]
    if is_patched(module):
        keywords = module._keywords.copy()
    else:
        keywords = _activation_of(module) | Keywords(device=_default_device())
    if act_bits is not None:
        keywords["act_bits"] = act_bits
    projections = {p: _projection_like(module[p], arrays_of(p, module[p])) for p in PROJECTIONS}
    if form is not None and not is_quantized(module):
        projections = _quantized(projections, form)
    FusedSwitchGLU(projections, keywords, watch).take_over(module)
    # MLX would keep the freed weights for arrays of their size.
    mx.clear_cache()


def _default_device() -> str:
    """Returns switchglu's name for MLX's default device. Declines one that the layer cannot use."""
    device = mx.default_device()
    if device.type == mx.cpu:
        return "cpu"
    if not mx.cuda.is_available():
        raise DeclinedError("MLX runs on Metal, for which the layer has no kernels")
    gpus = [mx.Device(mx.gpu, index) for index in range(mx.device_count(mx.gpu))]
    name = f"cuda:{gpus.index(device)}"
    try:
        _core.check_device(name)
    except ValueError as error:
        raise DeclinedError(f"MLX runs on a GPU, but {error}") from error
    extension.load()
    return name


def _projection_like(model: Any, arrays: dict[str, Any], kind: Any = None, **settings: Any) -> Any:
    """The constructors would allocate random weights."""
    projection = dict.__new__(kind or type(model))
    vars(projection).update(copy.deepcopy(vars(model)), **settings)
    dict.update(projection, arrays)
    return projection


def _quantized(projections: dict[str, Any], form: Format) -> dict[str, Any]:
    floats = {f"{p}.{key}": to_numpy(a) for p in PROJECTIONS for key, a in projections[p].items()}
    parts = quantize_experts(floats, form)
    settings: dict[str, Any] = {"biases": None, "global_scale": None, "is_quantized_by_patch": True}
    settings |= {"bits": form.bits, "group_size": form.group_size, "mode": form.mode}
    quantized = {}
    for name, source in projections.items():
        keys = [key for key in parts if key.startswith(f"{name}.")]
        arrays = {key.split(".")[1]: from_numpy(parts.pop(key)) for key in keys}
        arrays |= {"bias": source.bias} if "bias" in source else {}
        others = {key: value for key, value in settings.items() if key not in arrays}
        kind = switch_layers.QuantizedSwitchLinear
        quantized[name] = _projection_like(source, arrays, kind, **others)
    return quantized


def _guard_saving(save_model: Any) -> Any:
    """mlx-lm saves the caller's config with the weights, which does not know their format."""

    @functools.wraps(save_model)
    def guarded(save_path: Any, model: Any, **keywords: Any) -> Any:
        if any(vars(module).get("is_quantized_by_patch") for module in model.modules()):
            raise ValueError(
                "patch has quantized the experts, so the model's config no longer describes them: "
                "use switchglu quantize, or mlx-lm's quantize_model in place of patch's format"
            )
        return save_model(save_path, model, **keywords)

    return guarded


utils.save_model = _guard_saving(utils.save_model)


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
