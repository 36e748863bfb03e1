"""Reads, quantizes and writes one tensor, one expert, or a few rows of a table at a time."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It gives NumPy bfloat16.)
import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._files import is_gguf, read_object, read_text
from .._quantization import Format, check_error
from ..ops import dequantize, quantize
from .config import Config
from .gguf import GgufCheckpoint
from .shards import Shards
from .targets import Floats, Target, Targets

_CHUNK = 1 << 21  # Weights at a time, so that a large tensor has no large copies.
_SIDECARS = (
    *("tokenizer*", "added_tokens.json", "special_tokens_map.json", "vocab.*", "merges.txt"),
    *("chat_template.*", "generation_config.json", "*.py", "LICENSE*", "NOTICE*"),
)


@dataclass
class Loss:
    """The sums of the squares of some weights, and of what quantizing changed them by."""

    signal: float = 0
    noise: float = 0

    def __add__(self, other: Loss) -> Loss:
        return Loss(self.signal + other.signal, self.noise + other.noise)

    @property
    def relative(self) -> float:
        return math.sqrt(self.noise / self.signal) if self.signal else 0


class Conversion:
    """Making one refuses whatever the headers and config.json can show to be wrong."""

    def __init__(self, source: Path, form: Format) -> None:
        self._source, self._format = source, form
        self._checkpoint: _core.Checkpoint
        if is_gguf(source):
            self._checkpoint = checkpoint = GgufCheckpoint(source)
            self.config, self._made_sidecars = Config(checkpoint.config), checkpoint.sidecars()
        elif (source / "config.json").is_file():
            self._checkpoint = _core.Checkpoint(os.fsencode(source))
            self.config, self._made_sidecars = Config(read_object(source / "config.json")), {}
        else:
            raise FileNotFoundError(f"{source} is not a folder with a config.json, or a GGUF file")
        self.targets = Targets(self._checkpoint, self.config, form)
        self.weights = sum(math.prod(target.shape) for target in self.targets.all())
        self.bytes = sum(e.bytes for t in self.targets.all() for e in t.entries().values())
        layers = (self._checkpoint.spec(prefix).describe() for prefix in self.targets.experts)
        self.requantizes = any(layer["down"]["mode"] != "none" for layer in layers)
        self.losses = {target: Loss() for target in self.targets.all() if target.format}

    def write(self, folder: Path, advance: Callable[[int], None]) -> None:
        """Tells `advance` of each few of the `weights` that are done."""
        self._copy_sidecars(folder)
        shards = Shards(folder, (target.entries() for target in self.targets.all()))

        def append(target: Target, values: Floats) -> None:
            step = max(1, _CHUNK // max(1, math.prod(values.shape[1:])))
            for first in range(0, len(values), step):
                rows = values[first : first + step]
                for name, part in zip(target.entries(), self._encode(target, rows), strict=True):
                    shards.append(name, part)
                advance(rows.size)

        for target in self.targets.plain:
            values = self._checkpoint.read(target.source).reshape(target.shape or (1,))
            self._checkpoint.release()
            append(target, values + target.offset if target.offset else values)
            del values
            self._check_error(target)
        for prefix, stacks in self.targets.experts.items():
            for index in range(stacks[0].shape[0]):
                expert = self._checkpoint.read_expert(prefix, index)
                self._checkpoint.release()
                for target in stacks:
                    append(target, expert.pop(target.source))
                if any(bias.any() for bias in expert.values()):
                    raise ValueError(f"{prefix} has learned biases, which its family lacks")
            for target in stacks:
                self._check_error(target)
        for target, (table, rows) in self.targets.tables.items():
            step = max(1, _CHUNK // table.columns)
            for first in rows[::step]:
                append(target, table.gather(np.arange(first, min(first + step, rows.stop))))
                self._checkpoint.release()
            self._check_error(target)

        sizes = {"total_size": self.bytes, "total_parameters": self.weights}
        index_text = json.dumps({"metadata": sizes, "weight_map": shards.files()}, indent=4)
        (folder / "model.safetensors.index.json").write_text(index_text + "\n")
        config_text = self.config.dumps(self._declaration(), is_tied=self.targets.is_tied)
        (folder / "config.json").write_text(config_text)

    def _encode(self, target: Target, rows: Floats) -> tuple[NDArray[Any], ...]:
        try:
            stored = narrow(rows, target.dtype)
            if target.format is None:
                return (stored,)
            parts = quantize(stored, *target.format)
        except ValueError as error:
            raise ValueError(f"{target.name} cannot be written: {error}") from error
        biases = parts[2] if len(parts) > 2 else None
        miss = dequantize(parts[0], parts[1], biases, *target.format) - rows
        self.losses[target] += Loss(_squares(rows), _squares(miss))
        return parts

    def _check_error(self, target: Target) -> None:
        if target.format:
            error = self.losses[target].relative
            check_error(target.module, target.format, target.dtype, error, has_global_scale=False)

    def _declaration(self) -> dict[str, Any]:
        """A module's own entry is affine without a mode, and one without scales needs none."""
        others = {
            target.module: {"group_size": target.format.group_size, "bits": target.format.bits}
            for target in (*self.targets.plain, *self.targets.tables)
            if target.format and target.format != self._format
        }
        return self._format._asdict() | others

    def _copy_sidecars(self, folder: Path) -> None:
        for name, text in self._made_sidecars.items():
            (folder / name).write_text(text + "\n", "utf-8")
        for path in {path for pattern in _SIDECARS for path in self._source.glob(pattern)}:
            if path.suffix in (".json", ".jinja"):  # mlx-lm cannot read a byte order mark.
                (folder / path.name).write_text(read_text(path), "utf-8")
            elif path.is_file():
                shutil.copyfile(path, folder / path.name)


def narrow(values: Floats, dtype: str) -> NDArray[Any]:
    """Rounds to the nearest value, with ties to even, and refuses one that overflows."""
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype, copy=False)
    if not np.isfinite(rounded).all():
        raise ValueError(f"it has a value that is not finite as {dtype}")
    return rounded


def _squares(matrix: Floats) -> float:
    return float(np.einsum("ij,ij->", matrix, matrix, dtype=np.float64))
