"""The options that the commands share."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from typing import Annotated

import typer

from .. import _core

MAX_TOKENS = 2**31 - 1
MAX_THREADS = 1024
MAX_TOP_K = 32
USUAL_TOP_K = 8


class DType(str, Enum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device", help="cpu, cuda or cuda:N.", show_default="the GPU if there is one, else cpu"
    ),
]
DTypeOption = Annotated[DType, typer.Option("--dtype", help="The activations' type.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
GpuMemoryOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The most to take of a GPU, such as 12GiB. Experts that do not fit stay on the host.",
    ),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        "--threads",
        min=1,
        max=MAX_THREADS,
        help="The CPU threads that compute.",
        show_default="OMP_NUM_THREADS, else the available cores",
    ),
]
TokensOption = Annotated[str, typer.Option("--tokens", help="Token counts, separated by commas.")]
TopKOption = Annotated[
    int | None,
    typer.Option(
        "--top-k",
        min=1,
        max=MAX_TOP_K,
        help="Experts for each token.",
        show_default=f"the model's, else {USUAL_TOP_K}",
    ),
]


def choose_device(device: str | None) -> str:
    """Unless one is given, the first GPU for which this build has kernels, or else the CPU."""
    if device is not None:
        return device
    gpus = (f"cuda:{index}" for index in range(_core.cuda_device_count()))
    return next(filter(_is_usable, gpus), "cpu").removesuffix(":0")


def _is_usable(gpu: str) -> bool:
    try:
        _core.check_device(gpu)
    except ValueError as error:
        warnings.warn(f"{error}, so it is not used", stacklevel=2)
        return False
    return True


def use_threads(threads: int | None) -> None:
    _core.set_cpu_threads(threads or 0)


def choose_top_k(top_k: int | None, checkpoint: _core.Checkpoint, spec: _core.ExpertsSpec) -> int:
    return top_k or checkpoint.top_k or min(USUAL_TOP_K, spec.num_experts)


def parse_counts(option: str, text: str, most: int = MAX_TOKENS) -> list[int]:
    counts = [part.strip() for part in text.split(",")]
    if not all(count.isdecimal() and 1 <= int(count) <= most for count in counts):
        raise ValueError(
            f"{option} is {text!r}: expected counts from 1 to {most}, such as 1,16,512"
        )
    return [int(count) for count in counts]


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Sets one of the environment's for a while."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def asking_for(path: str) -> AbstractContextManager[None]:
    """Which is "fused" or "gather_qmm"."""
    return variable("SWITCHGLU_FUSED", "1" if path == "fused" else "0")
