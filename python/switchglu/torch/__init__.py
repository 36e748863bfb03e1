"""The layer and the block as `nn.Module`s. Importing this registers `torch.ops.switchglu`."""

from .. import ops
from .._torch_ops import library
from ._modules import MoeBlock, SwitchGLU
from ._parallel import ExpertParallel

__all__ = ["ExpertParallel", "MoeBlock", "SwitchGLU"]

# The activations by name decompose into `gated_activation`.
for _name, _settings in {
    "swiglu": "",
    "geglu": "",
    "clipped_swiglu": "float swiglu_alpha=1.702, float swiglu_limit=7.0, ",
    "clamped_swiglu": "float swiglu_limit=10.0, ",
}.items():
    library.define(f"{_name}(Tensor gate_up, {_settings}*, bool interleaved=False) -> Tensor")
    library.impl(_name, getattr(ops, _name), "CompositeImplicitAutograd")
