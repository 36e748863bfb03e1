"""The layer and the block as `nn.Module`s. Importing this registers `torch.ops.switchglu`."""

from . import _operators  # noqa: F401
from ._modules import MoeBlock, SwitchGLU
from ._parallel import ExpertParallel

__all__ = ["ExpertParallel", "MoeBlock", "SwitchGLU"]
