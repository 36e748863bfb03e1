"""Fused kernels for the expert layers of quantized Mixture-of-Experts models."""

from importlib.metadata import version as _version

from ._block import MoeBlock
from ._gated import clamped_swiglu, clipped_swiglu, geglu, swiglu
from ._gather import fused_gate_qmv_silu_mul, gather_qmm, gather_sort, scatter_unsort
from ._hosts import can_fuse, from_pretrained, patch
from ._layer import SwitchGLU
from ._loaded import Plan
from ._model import Model
from ._quantize import dequantize, quantize
from ._router import RoutingRule, route

__all__ = [
    "Model",
    "MoeBlock",
    "Plan",
    "RoutingRule",
    "SwitchGLU",
    "can_fuse",
    "clamped_swiglu",
    "clipped_swiglu",
    "dequantize",
    "from_pretrained",
    "fused_gate_qmv_silu_mul",
    "gather_qmm",
    "gather_sort",
    "geglu",
    "patch",
    "quantize",
    "route",
    "scatter_unsort",
    "swiglu",
]
__version__ = _version("switchglu")
