"""Which of transformers' experts modules compute just what the layer does."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from transformers.integrations import moe

from ..._layers import Keywords
from ..layers import DeclinedError, confirm_activation

# These four tables sort the `_apply_gate` methods by their class. The first two name the attributes
# that hold the activation's settings, and the methods of the other two apply the module's `act_fn`.
_CLIPPED = {
    "GptOssExperts": ("alpha", "limit"),
    "MiniMaxM3VLExperts": ("swiglu_alpha", "swiglu_limit"),
    "OpenAIPrivacyFilterExperts": ("alpha", "limit"),
}
_CLAMPED = {
    "DeepseekV4Experts": "limit",
    "Glm5NextTextExperts": "swiglu_limit",
    "HYV4Experts": "swiglu_limit",
    "HYV4VLExperts": "swiglu_limit",
}
_UNCLAMPED = ("_default_apply_gate", "BeamExperts")
_CLAMPED_AFTER = ("BailingHybridExperts", "Step3p7Experts")  # Most of their layers have no limit.
_GATE_FUNCTIONS = {
    "torch.nn.functional.silu": "swiglu",
    "torch.nn.modules.activation.SiLU": "swiglu",
    "transformers.activations.SiLUActivation": "swiglu",
    "transformers.activations.AccurateGELUActivation": "geglu",
    "transformers.activations.FastGELUActivation": "geglu",
    "transformers.activations.GELUTanh": "geglu",
    "transformers.activations.NewGELUActivation": "geglu",
}
_UNGATED_FUNCTIONS = {"transformers.activations.ReLUSquaredActivation": "relu2"}
_LAYOUT_FLAGS = {"has_gate", "has_bias", "is_transposed", "is_concatenated", "_is_hf_initialized"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def find(model: Any) -> dict[str, Any]:
    """By name. Those outside transformers' experts interface are found only to be declined."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "is_concatenated")
        or name.rpartition(".")[2] == "experts"
        or (not name and type(module).__name__.endswith("Experts"))
    }


def check_code(module: Any) -> None:
    """A call must run transformers' own code, and nothing else."""
    kind = type(module)
    if not hasattr(module, "is_concatenated"):
        raise DeclinedError(f"{kind.__name__} does not use transformers' experts interface")
    is_stock = (
        _home(kind.forward) == moe.__name__
        and _home(inspect.unwrap(kind.forward)).startswith("transformers.models.")
        and kind.__call__ is torch.nn.Module.__call__
    )
    for name, part in module.named_modules():
        owner = f"its {name}" if name else "it"
        if any(getattr(part, hooks) for hooks in _HOOKS):
            raise DeclinedError(f"{owner} has hooks")
        if hasattr(part, "_hf_hook") and not _only_places(part._hf_hook):
            raise DeclinedError(f"{owner} has a hook of accelerate's that offloads or is unknown")
        is_stock = is_stock and not _has_own_forward(part)
    if not is_stock:
        raise DeclinedError("its forward is overridden")
    chosen = module.config._experts_implementation
    function = moe.ALL_EXPERTS_FUNCTIONS.get(chosen)
    if function is not None and not _home(function).startswith(("transformers.", "switchglu.")):
        raise DeclinedError(f"its experts implementation {chosen!r} is not transformers' own")


def check_parent(parent: Any) -> None:
    """PEFT's wrappers and the hub's kernels reach into the experts' weights from outside."""
    if hasattr(parent, "base_layer") or _has_own_forward(parent):
        raise DeclinedError(f"the {type(parent).__name__} around it may read its weights")


def check_parts(module: Any) -> None:
    """It must be an up and a down projection, perhaps with a gate, and no more."""
    for name, value in vars(module).items():
        is_flag = name.lstrip("_").startswith(("has_", "is_")) and value is True
        if is_flag and name not in _LAYOUT_FLAGS:
            raise DeclinedError(f"it has {name} set")
    expected = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    if module.has_bias:
        expected |= {f"{name}_bias" for name in expected}
    tensors = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if tensors != expected:
        raise DeclinedError(f"it holds {sorted(tensors)}: expected {sorted(expected)}")


def check_weights(module: Any) -> None:
    for name, weight in module.named_parameters():
        if type(weight) is not torch.nn.Parameter:
            raise DeclinedError(f"{name} is a {type(weight).__name__}: expected a plain parameter")
        if weight.device.type not in ("cpu", "cuda"):
            raise DeclinedError(f"{name} is on {weight.device}: expected cpu or cuda")
        if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise DeclinedError(f"{name} is {weight.dtype}: expected float32, float16 or bfloat16")


def check_untied(model: Any, module: Any) -> None:
    """DiffusionGemma's encoder and decoder share their experts, and each would get a copy."""
    weights = {id(weight) for weight in module.parameters()}
    for name, other in model.named_modules():
        if other is not module and weights & {*map(id, other._parameters.values())}:
            raise DeclinedError(f"its weights are tied to those of {name}, and would be held twice")


def activation_of(module: Any) -> Keywords:
    claim = _claimed_activation(module)

    def theirs(gate: Any, up: Any) -> Any:
        if not module.has_gate:
            return module.act_fn(torch.from_numpy(up)).numpy()
        pair = [torch.from_numpy(gate), torch.from_numpy(up)]
        gate_up = torch.cat(pair, -1) if module.is_concatenated else torch.stack(pair, -1)
        return module._apply_gate(gate_up.flatten(1)).cpu().numpy()

    confirm_activation(claim, theirs)
    return claim


def shape_of(module: Any) -> tuple[int, int, int]:
    """E, H and I."""
    experts, rows, columns = module.down_proj.shape
    return (experts, columns, rows) if module.is_transposed else (experts, rows, columns)


def _claimed_activation(module: Any) -> Keywords:
    if not module.has_gate:
        return _activation_among(_UNGATED_FUNCTIONS, module.act_fn)
    method = module._apply_gate
    rule = getattr(method, "__qualname__", type(method).__name__)
    if _home(method).startswith("transformers."):
        owner = rule.removesuffix("._apply_gate")
        if owner in _CLIPPED:
            alpha, limit = (getattr(module, name) for name in _CLIPPED[owner])
            return Keywords(activation="clipped_swiglu", swiglu_alpha=alpha, swiglu_limit=limit)
        if owner in _CLAMPED:
            limit = getattr(module, _CLAMPED[owner])
            return Keywords(activation="clamped_swiglu", swiglu_limit=limit)
        if owner in _CLAMPED_AFTER and module.limit not in (None, math.inf):
            raise DeclinedError("it clamps the gate after the activation, and the layer before it")
        if owner in (*_UNCLAMPED, *_CLAMPED_AFTER):
            return _activation_among(_GATE_FUNCTIONS, module.act_fn)
    raise _unknown_activation(rule)


def _activation_among(known: dict[str, str], function: Any) -> Keywords:
    named = function if inspect.isroutine(function) else type(function)
    if (rule := f"{named.__module__}.{named.__name__}") not in known:
        raise _unknown_activation(rule)
    return Keywords(activation=known[rule])


def _unknown_activation(rule: str) -> DeclinedError:
    return DeclinedError(f"its activation, {rule}, is not one that switchglu knows exactly")


def _home(function: Any) -> str:
    """Where it was written. `functools.wraps` copies `__module__`, but cannot copy this."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _has_own_forward(module: Any) -> bool:
    forward = module.forward
    if hasattr(module, "_hf_hook") and _home(getattr(forward, "func", None)) == "accelerate.hooks":
        forward = module._old_forward
    return getattr(forward, "__func__", None) is not type(module).forward


def _only_places(hook: Any) -> bool:
    """A `device_map` of several devices gives each module a hook that moves its inputs."""
    from accelerate.hooks import AlignDevicesHook

    return type(hook) is AlignDevicesHook and not hook.offload
