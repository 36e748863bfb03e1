"""Fused kernels for the expert layers of quantized Mixture-of-Experts models."""

from importlib.metadata import version as _version

from ._gated import clamped_swiglu, clipped_swiglu, geglu, swiglu
from ._layer import Plan, SwitchGLU
from ._quantize import dequantize, quantize

__all__ = [
    "Plan",
    "SwitchGLU",
    "clamped_swiglu",
    "clipped_swiglu",
    "dequantize",
    "geglu",
    "quantize",
    "swiglu",
]
__version__ = _version("switchglu")
