"""Qwen4's n-gram tables, which have tens of gigabytes and so stay in their files."""

from __future__ import annotations

from typing import Any

import torch

from ... import _core

_CHUNK = 1 << 14  # Rows at a time, so that a copy of the whole table needs no second in float32.


def drop_tables(model: Any) -> dict[str, tuple[int, int]]:
    """Replaces each table by an empty module, and returns their shapes by name."""
    shapes = {
        name: (module.num_embeddings, module.embedding_dim)
        for name, module in model.named_modules()
        if name.endswith(".ple.ple_embedding.ngram_embedding")
    }
    for name in shapes:
        model.set_submodule(name, torch.nn.Module())
    return shapes


class MappedEmbedding(torch.nn.Module):  # type: ignore[misc]
    """An embedding that dequantizes the rows that a call needs from the checkpoint's files.

    `weight` is empty, and only has the results' type and device. A `state_dict`, a copy or a pickle
    holds the whole table, and so does this module once it has loaded a `state_dict`.
    """

    weight: torch.Tensor

    def __init__(self, checkpoint: _core.Checkpoint, name: str, shape: tuple[int, int]) -> None:
        super().__init__()
        self._table = checkpoint.table(name, shape[1])
        if self._table.rows != shape[0]:
            raise ValueError(f"{name} has {self._table.rows} rows: config.json gives {shape[0]}")
        self._shape = shape
        self.register_buffer("weight", torch.empty(0, shape[1]), persistent=False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if len(self.weight):
            return torch.nn.functional.embedding(ids, self.weight)
        return self._gather(ids.flatten().cpu()).to(self.weight).reshape(*ids.shape, self._shape[1])

    def _gather(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._table.gather(ids.long().contiguous().numpy()))

    def _whole(self) -> torch.Tensor:
        if len(self.weight):
            return self.weight
        whole = torch.empty(self._shape, dtype=self.weight.dtype)
        for number, rows in enumerate(whole.split(_CHUNK)):
            rows.copy_(self._gather(number * _CHUNK + torch.arange(len(rows))))
        return whole

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._whole()

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if (table := state_dict.get(key := f"{prefix}weight")) is None:
            missing_keys.append(key)
        elif table.shape != self._shape:
            error_msgs.append(f"{key} has shape {list(table.shape)}: expected {list(self._shape)}")
        else:
            self.weight = table.detach().to(self.weight, copy=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Embedding.from_pretrained, (self._whole(),)
