"""Finds a model's experts modules and replaces them, whichever library the model is from."""

from __future__ import annotations

import sys
import warnings
from typing import Any, Protocol

from .._layers import Verdict, check_act_bits
from .._quantization import Format, quality_warning
from .layers import DeclinedError, PathWatch


class Integration(Protocol):
    """The modules `transformers.experts` and `mlx_lm.patching` implement this."""

    def find(self, model: Any) -> dict[str, Any]:
        """By name, all that looks like an experts module, eligible or not."""

    def is_patched(self, module: Any) -> bool: ...

    def is_quantized(self, module: Any) -> bool: ...

    def act_bits_of(self, module: Any) -> int | None:
        """Returns the `act_bits` of a module that is patched."""

    def examine(self, model: Any, name: str, form: Format | None) -> None:
        """Raises `DeclinedError` unless the layer computes just what the module `name` does."""

    def replace(
        self, model: Any, name: str, form: Format | None, act_bits: int | None, watch: PathWatch
    ) -> None:
        """Changes the model only once the layer is built and has run."""


def patch(
    model: Any,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    mode: str | None = None,
    act_bits: int | None = None,
) -> int:
    """Runs each eligible experts module of `model` on the fused layer, and frees its weights.

    A module that `can_fuse` declines is left as it was, with a warning. After an error the model
    still works, with the layers before it patched.

    Args:
        model: A transformers or mlx-lm model, or a part of one.
        bits, group_size, mode: Without any of these, the weights keep their values and type. With
            any, they are quantized as by `quantize`, whose defaults fill in the others, even
            in a module that is already patched. Quantized experts always keep their format.
        act_bits: With 8, the experts quantize their activations where that is quicker, even in a
            module that is already patched.

    Returns:
        The number of modules that this call changed.
    """
    integration, form, watch = (
        _integration_for(model),
        _requested(group_size, bits, mode),
        PathWatch(),
    )
    modules = integration.find(model)
    forms, count, reasons = _to_replace(integration, modules, form, act_bits), 0, []
    if form and (warning := quality_warning(form.bits)):
        warnings.warn(warning, stacklevel=2)
    for name, own in forms.items():
        if reason := _objection(integration, model, name, own):
            reasons.append(reason)
            continue
        try:
            integration.replace(model, name, own, act_bits, watch)
        except ValueError as error:
            raise ValueError(f"cannot patch {_label(model, name)}: {error}") from error
        count += 1
    if not modules:
        warnings.warn(f"switchglu patched nothing: {_lacks_experts(model)}", stacklevel=2)
    elif reasons:
        left = f"{len(reasons)} of {len(modules)} experts modules"
        warnings.warn(f"switchglu left {left} as they were: {reasons[0]}", stacklevel=2)
    return count


def can_fuse(
    module: Any,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    mode: str | None = None,
    act_bits: int | None = None,
) -> Verdict:
    """Whether `patch`, given the same keywords, leaves no experts of `module` off the layer.

    `module` is an experts module or anything that holds some, and is not changed. The result is
    true or false, and has `.ok` and `.reason`.
    """
    integration, form = _integration_for(module), _requested(group_size, bits, mode)
    modules = integration.find(module)
    forms = _to_replace(integration, modules, form, act_bits)
    if not modules:
        return Verdict(False, _lacks_experts(module))
    for name, own in forms.items():
        if reason := _objection(integration, module, name, own):
            return Verdict(False, reason)
    return Verdict(True, "it is eligible" if forms else "it is already patched")


def _requested(group_size: int | None, bits: int | None, mode: str | None) -> Format | None:
    if group_size is None and bits is None and mode is None:
        return None
    return Format.resolve(group_size, bits, "affine" if mode is None else mode)


def _to_replace(
    integration: Integration, modules: dict[str, Any], form: Format | None, act_bits: int | None
) -> dict[str, Format | None]:
    """Returns the names of the modules to replace, each with the format to quantize it to.

    A module that is already patched is replaced again only to quantize its weights or activations.
    """
    check_act_bits(act_bits)
    forms = {}
    for name, module in modules.items():
        if not integration.is_patched(module) or (form and not integration.is_quantized(module)):
            forms[name] = form
        elif act_bits not in (None, integration.act_bits_of(module)):
            forms[name] = None
    return forms


def _objection(integration: Integration, model: Any, name: str, form: Format | None) -> str | None:
    try:
        integration.examine(model, name, form)
    except DeclinedError as error:
        return f"{_label(model, name)}: {error}"
    return None


def _label(model: Any, name: str) -> str:
    return name or type(model).__name__


def _lacks_experts(model: Any) -> str:
    return f"{type(model).__name__} has no experts module"


def _integration_for(model: object) -> Integration:
    # Whoever holds a module has imported its library.
    torch_nn, mlx_nn = sys.modules.get("torch.nn"), sys.modules.get("mlx.nn")
    if torch_nn is not None and isinstance(model, torch_nn.Module):
        from .transformers import experts as hf_experts

        return hf_experts
    if mlx_nn is not None and isinstance(model, mlx_nn.Module):
        from .mlx_lm import patching as mlx_patching

        return mlx_patching
    raise ValueError(
        f"the model is a {type(model).__name__}: expected a module of transformers or mlx-lm"
    )
