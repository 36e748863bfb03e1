"""Compiles and loads extension.cpp, which makes the layer a primitive of the installed MLX."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx

from ... import _core
from ..layers import DeclinedError

_SOURCE = Path(__file__).with_suffix(".cpp")
_MLX = Path(mx.__file__).parent


def load() -> _core.MlxExtension:
    """Raises `DeclinedError` if it cannot be built."""
    if isinstance(loaded := _load_once(), str):
        raise DeclinedError(f"switchglu's extension of MLX {mx.__version__} {loaded}")
    return loaded


def compile_command(has_cuda: bool) -> list[str]:
    """nvcc compiles no kernel here, but it knows where CUDA's headers are."""
    compiler = ["nvcc", "--cudart=none", "-Xcompiler=-fPIC"] if has_cuda else ["c++", "-fPIC"]
    # MLX's classes have more members without NDEBUG.
    flags = ["-std=c++20", "-O2", "-DNDEBUG", f"-DSWITCHGLU_MLX_CUDA={has_cuda:d}", "-shared"]
    return [*compiler, *flags, str(_SOURCE), f"-I{_MLX}/include", f"-L{_MLX}/lib", "-lmlx"]


@functools.cache
def _load_once() -> _core.MlxExtension | str:
    """Returns any failure as text, so that it is not repeated for each of a model's layers."""
    try:
        library = ctypes.CDLL(_compiled())
    except subprocess.CalledProcessError as error:
        return f"does not compile:\n{error.stdout[:2000]}"
    except OSError as error:
        return f"cannot be built or loaded: {error}"
    functions = ctypes.c_char.in_dll(library, "switchglu_mlx_functions")
    return _core.MlxExtension(ctypes.addressof(functions), mx.array)


def _compiled() -> str:
    command = compile_command(mx.cuda.is_available())
    sources = [path.read_text() for path in (_SOURCE, _SOURCE.with_suffix(".h"))]
    key = hashlib.sha256(repr([mx.__version__, command, sources]).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "switchglu")
    library = folder / f"mlx-{key}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Another process may be compiling it too.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            output = Path(scratch, library.name)
            subprocess.check_output([*command, "-o", output], stderr=subprocess.STDOUT, text=True)
            output.replace(library)
    return str(library)
