"""Fused kernels for the expert layers of quantized Mixture-of-Experts models."""

from importlib.metadata import version as _version

from ._layers import MoeBlock, Plan, SwitchGLU
from ._model import Model
from .integrations import can_fuse, from_pretrained, patch
from .ops import (
    RoutingRule,
    clamped_swiglu,
    clipped_swiglu,
    dequantize,
    fused_gate_qmv_silu_mul,
    gather_qmm,
    gather_sort,
    geglu,
    quantize,
    route,
    scatter_unsort,
    swiglu,
)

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
