"""Qwen4's n-gram tables, which are too large to hold, in the shards that MLX's layout has."""

from __future__ import annotations

from typing import NamedTuple

from .. import _core
from .config import Config

CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
"""The int64 tensors of a table's hash."""


class TableShard(NamedTuple):
    table: _core.MappedTable
    rows: range


def table_shards(checkpoint: _core.Checkpoint, config: Config, module: str) -> list[TableShard]:
    """Divides the table under `module` into `split_ngram_parts`, however the source divides it."""
    table = checkpoint.ngram_table(module).table
    if (parts := config.count("split_ngram_parts")) > table.rows:
        raise ValueError(
            f"config.json's split_ngram_parts is {parts}: expected at most the {table.rows} rows "
            f"of {module}"
        )
    size, longer = divmod(table.rows, parts)
    starts = [number * size + min(number, longer) for number in range(parts + 1)]
    return [TableShard(table, range(starts[n], starts[n + 1])) for n in range(parts)]
