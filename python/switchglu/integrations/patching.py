"""Finds a model's experts modules and replaces them, whichever library the model is from."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass
from typing import Any, Protocol

from .._quantization import Format, quality_warning
from .layers import DeclinedError, PathWatch


@dataclass(frozen=True)
class Verdict:
    """True or false as `ok` is."""

    ok: bool
    reason: str

    def __bool__(self) -> bool:
        return self.ok


class Integration(Protocol):
    """The modules `transformers.experts` and `mlx_lm.patching` implement this."""

    def find(self, model: Any) -> dict[str, Any]:
        """By name, all that looks like an experts module, eligible or not."""

    def is_patched(self, module: Any) -> bool: ...

    def is_quantized(self, module: Any) -> bool: ...

    def examine(self, model: Any, name: str, form: Format | None) -> None:
        """Raises `DeclinedError` unless the layer computes just what the module `name` does."""

    def replace(self, model: Any, name: str, form: Format | None, watch: PathWatch) -> None:
        """Changes the model only once the layer is built and has run."""


def patch(
    model: Any, *, bits: int | None = None, group_size: int | None = None, mode: str | None = None
) -> int:
    """Runs each eligible experts module of `model` on the fused layer, and frees its weights.

    A module that `can_fuse` declines is left as it was, with a warning. After an error the model
    still works, with the layers before it patched.

    Args:
        model: A transformers or mlx-lm model, or a part of one.
        bits, group_size, mode: Without any of these, the weights keep their values and type. With
            any, they are quantized as by `quantize`, whose defaults fill in the others, even
            in a module that is already patched. Quantized experts always keep their format.

    Returns:
        The number of modules that this call patched or quantized.
    """
    integration, form, watch = (
        _integration_for(model),
        _requested(group_size, bits, mode),
        PathWatch(),
    )
    modules = integration.find(model)
    names, count, reasons = _to_replace(integration, modules, form), 0, []
    if form and (warning := quality_warning(form.bits)):
        warnings.warn(warning, stacklevel=2)
    for name in names:
        if reason := _objection(integration, model, name, form):
            reasons.append(reason)
            continue
        try:
            integration.replace(model, name, form, watch)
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
    module: Any, *, bits: int | None = None, group_size: int | None = None, mode: str | None = None
) -> Verdict:
    """Whether `patch`, given the same keywords, leaves no experts of `module` off the layer.

    `module` is an experts module or anything that holds some, and is not changed. The result is
    true or false, and has `.ok` and `.reason`.
    """
    integration, form = _integration_for(module), _requested(group_size, bits, mode)
    modules = integration.find(module)
    if not modules:
        return Verdict(False, _lacks_experts(module))
    names = _to_replace(integration, modules, form)
    for name in names:
        if reason := _objection(integration, module, name, form):
            return Verdict(False, reason)
    return Verdict(True, "it is eligible" if names else "it is already patched")


def _requested(group_size: int | None, bits: int | None, mode: str | None) -> Format | None:
    if group_size is None and bits is None and mode is None:
        return None
    return Format.resolve(group_size, bits, "affine" if mode is None else mode)


def _to_replace(
    integration: Integration, modules: dict[str, Any], form: Format | None
) -> list[str]:
    """A module that is already patched is replaced again only to be quantized."""
    return [
        name
        for name, module in modules.items()
        if not integration.is_patched(module)
        or (form is not None and not integration.is_quantized(module))
    ]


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
