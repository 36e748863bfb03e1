"""The part of ggml's C interface that its arm needs, from the package llama-cpp-python."""

import ctypes
import functools
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

F32, I32 = 0, 26
DEVICES = {"cpu": 0, "cuda": 1}
_INFO = 2
TYPES = {"q4_0": 2, "q8_0": 8, "q4_K": 12, "mxfp4": 39}


class _Settings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


_P = c_void_p
_SIGNATURES: dict[str, list[Any]] = {
    # The result's type comes first.
    "init": [_P, _Settings],
    "new_tensor_3d": [_P, _P, c_int, c_int64, c_int64, c_int64],
    "view_2d": [_P, _P, _P, c_int64, c_int64, c_size_t, c_size_t],
    "mul_mat_id": [_P, _P, _P, _P, _P],
    "add_id": [_P, _P, _P, _P, _P],
    "swiglu_split": [_P, _P, _P, _P],
    "swiglu_oai": [_P, _P, _P, _P, c_float, c_float],
    "mul": [_P, _P, _P, _P],
    "add": [_P, _P, _P, _P],
    "get_data": [_P, _P],
    "set_output": [None, _P],
    "new_graph_custom": [_P, _P, c_size_t, c_bool],
    "build_forward_expand": [None, _P, _P],
    "gallocr_new": [_P, _P],
    "gallocr_alloc_graph": [c_bool, _P, _P],
    "blck_size": [c_int64, c_int],
    "row_size": [c_size_t, c_int, c_int64],
    "quantize_chunk": [c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P],
    "backend_cpu_init": [_P],
    "backend_init_by_type": [_P, c_int, c_char_p],
    "backend_get_default_buffer_type": [_P, _P],
    "backend_tensor_get": [None, _P, _P, c_size_t, c_size_t],
    "backend_cpu_reg": [_P],
    "backend_cpu_buffer_type": [_P],
    "backend_cpu_set_n_threads": [None, _P, c_int],
    "backend_reg_dev_get": [_P, _P, c_size_t],
    "backend_reg_get_proc_address": [_P, _P, c_char_p],
    "backend_buft_name": [c_char_p, _P],
    "backend_alloc_ctx_tensors_from_buft": [_P, _P, _P],
    "backend_tensor_set": [None, _P, _P, c_size_t, c_size_t],
    "backend_graph_compute": [c_int, _P, _P],
}


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("llama_cpp")
    assert spec is not None
    return ctypes.CDLL(str(Path(str(spec.origin)).parent / "lib" / "libggml.so"))


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_library(), name)
    function.restype, function.argtypes = result, arguments
    return function


ggml = SimpleNamespace(**{n: _function(f"ggml_{n}", *types) for n, types in _SIGNATURES.items()})


@ctypes.CFUNCTYPE(None, c_int, c_char_p, _P)  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: int) -> None:
    if level > _INFO:
        sys.stderr.write(text.decode(errors="replace"))


_function("ggml_log_set", None, _P, _P)(_log, None)


def new_context(calls: int = 1) -> int:
    """Room for the descriptions of the calls' tensors and their graph. It is never freed."""
    return int(ggml.init(_Settings(calls << 17, None, True)))


def dequantize(type_name: str, blocks: int, floats: int, count: int) -> None:
    _function(f"dequantize_row_{type_name}", None, _P, _P, c_int64)(blocks, floats, count)


def _listed(name: str, element: Any, owner: int) -> Iterator[Any]:
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), name.encode())
    items = ctypes.CFUNCTYPE(ctypes.POINTER(element), _P)(address)(owner)
    return (items[i] for i in itertools.count())


def features() -> list[str]:
    """What the library was built for."""
    listed = _listed("ggml_backend_get_features", _Feature, ggml.backend_cpu_reg())
    return [feature.name.decode() for feature in itertools.takewhile(lambda f: f.name, listed)]


def repacking_buffer_type() -> int:
    device = ggml.backend_reg_dev_get(ggml.backend_cpu_reg(), 0)
    for kind in itertools.takewhile(bool, _listed("ggml_backend_dev_get_extra_bufts", _P, device)):
        if ggml.backend_buft_name(kind) == b"CPU_REPACK":
            return int(kind)
    raise RuntimeError("this ggml was built without repacking")
