"""Fused kernels for the expert layers of quantized Mixture-of-Experts models."""

from importlib.metadata import version as _version

from ._layer import Plan, SwitchGLU

__all__ = ["Plan", "SwitchGLU"]
__version__ = _version("switchglu")
