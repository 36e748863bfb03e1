"""Fused kernels for the expert layers of quantized Mixture-of-Experts models."""

from importlib.metadata import version as _version

from ._gated import clamped_swiglu, clipped_swiglu, geglu, swiglu
from ._layer import Plan, SwitchGLU

__all__ = ["Plan", "SwitchGLU", "clamped_swiglu", "clipped_swiglu", "geglu", "swiglu"]
__version__ = _version("switchglu")
