"""Writes safetensors files a piece at a time, in any order, since the headers come first."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

MAX_SHARD_BYTES = 5 << 30  # mlx-lm's

_TYPES = {
    "int64": ("I64", 8),
    "float32": ("F32", 4),
    "uint32": ("U32", 4),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "uint8": ("U8", 1),
}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _TYPES[self.dtype][1]


class Shards:
    def __init__(self, folder: Path, modules: Iterable[Mapping[str, Entry]]) -> None:
        """A module's tensors share a file."""
        shards: list[dict[str, Entry]] = []
        room = 0
        for module in modules:
            size = sum(entry.bytes for entry in module.values())
            if size > room or not shards:
                shards.append({})
                room = MAX_SHARD_BYTES
            shards[-1].update(module)
            room -= size

        self._ends: dict[str, tuple[Path, int]] = {}  # Of what each tensor has so far.
        self._paths = [folder / "model.safetensors"]
        if (count := len(shards)) > 1:
            names = (f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count))
            self._paths = [folder / name for name in names]
        for path, entries in zip(self._paths, shards, strict=True):
            self._begin(path, entries)

    def files(self) -> dict[str, str]:
        """The one that holds each tensor."""
        return {name: path.name for name, (path, _) in sorted(self._ends.items())}

    def append(self, name: str, rows: NDArray[Any]) -> None:
        path, end = self._ends[name]
        with path.open("r+b") as file:
            file.seek(end)
            file.write(rows.tobytes())
        self._ends[name] = path, end + rows.nbytes

    def _begin(self, path: Path, entries: Mapping[str, Entry]) -> None:
        header: dict[str, Any] = {}
        end = 0
        # With the widest types first, every tensor is aligned.
        for name, entry in sorted(entries.items(), key=lambda item: -_TYPES[item[1].dtype][1]):
            offsets = [end, end := end + entry.bytes]
            code = _TYPES[entry.dtype][0]
            header[name] = {"dtype": code, "shape": entry.shape, "data_offsets": offsets}
        text = json.dumps({"__metadata__": {"format": "mlx"}} | header).encode()
        text += b" " * (-len(text) % 8)
        start = path.write_bytes(struct.pack("<Q", len(text)) + text)
        self._ends |= {name: (path, start + header[name]["data_offsets"][0]) for name in entries}
