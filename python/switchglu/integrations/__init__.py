"""The layer inside models of transformers and mlx-lm, which are imported only once needed."""

from __future__ import annotations

import os
from typing import Any

from .patching import can_fuse, patch

__all__ = ["can_fuse", "from_pretrained", "patch"]


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: object = "cpu",
    dtype: Any = None,
    revision: str | None = None,
    act_bits: int | None = None,
) -> Any:
    """A transformers model whose experts stay as the checkpoint stores them, on the fused layer.

    Its other weights are dequantized. A tensor that is missing or has no place is an error.

    Args:
        path_or_hub_id: A checkpoint folder in any format that `SwitchGLU.load` reads, or a
            Hugging Face id.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`. The experts cannot move later.
        dtype: float32, float16 or bfloat16, as a name or a type; the checkpoint's if None.
        revision: A branch, tag or commit of a Hugging Face id; its main branch if None.
        act_bits: With 8, the experts quantize their activations where that is quicker.
    """
    from .transformers.loading import load

    return load(path_or_hub_id, device, dtype, revision, act_bits)
