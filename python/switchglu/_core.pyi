"""The C++ library, as python/bindings presents it. It trusts the addresses that it is given."""

from collections.abc import Callable
from typing import Any, final

from ._arrays import View

def cuda_device_count() -> int: ...
def layer_tensors(ranks: dict[str, int], prefix: str, /) -> list[str]:
    """The names of the tensors that make up the layer `prefix`."""

def gate(
    activation: str,
    alpha: float,
    limit: float,
    interleaved: bool,
    gate_up: View,
    y_gradient: View | None,
    out: View,
    stream: int,
) -> None:
    """A gated activation, or with `y_gradient` its backward pass."""

MAX_BENCH_TOKENS: int
MAX_WIDTH: int

@final
class LoadOptions:
    def __init__(
        self,
        device: str,
        mode: str | None,
        group_size: int | None,
        bits: int | None,
        activation: str | None,
        swiglu_alpha: float | None,
        swiglu_limit: float | None,
        batch_invariant: bool,
    ) -> None: ...

@final
class Quantization:
    """The parts of quantized weights are codes, scales and any biases."""

    def __init__(
        self, mode: str, group_size: int | None, bits: int | None, global_scale: float | None
    ) -> None: ...
    def layout(self, w: View, /) -> list[tuple[tuple[int, ...], str]]:
        """Each part's shape and type."""
    def quantize(self, w: View, parts: list[View], /) -> None: ...
    def dequantized_shape(self, parts: list[View], /) -> tuple[int, ...]: ...
    def dequantize(self, parts: list[View], w: View, /) -> None: ...

@final
class Layer:
    @staticmethod
    def load(path: bytes, prefix: str, options: LoadOptions, /) -> Layer: ...
    @staticmethod
    def from_weights(views: dict[str, View], prefix: str, options: LoadOptions, /) -> Layer: ...
    def plan(self, tokens: int, top_k: int, dtype: str, /) -> dict[str, Any]: ...
    def sizes(self, x: View, indices: View, has_scores: bool, /) -> tuple[tuple[int, ...], int]:
        """The result's shape, and the bytes of scratch memory that the call needs."""
    def forward(
        self, x: View, indices: View, scores: View | None, y: View, scratch: View, stream: int
    ) -> None: ...
    @property
    def num_experts(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def activation(self) -> str: ...
    @property
    def swiglu_alpha(self) -> float: ...
    @property
    def swiglu_limit(self) -> float: ...

@final
class LayerSpec:
    """A layer's shapes and formats, without its weights."""

    @property
    def num_experts(self) -> int: ...
    def describe(self) -> dict[str, Any]: ...
    def plan(self, tokens: int, top_k: int, dtype: str, device: str, /) -> dict[str, Any]: ...

def make_spec(
    experts: int,
    hidden: int,
    width: int,
    bias: bool,
    activation: str,
    mode: str,
    bits: int,
    group_size: int,
    dtype: str,
) -> LayerSpec:
    """A zero `bits` or `group_size` means the mode's usual one."""

@final
class Checkpoint:
    def __init__(self, path: bytes, /) -> None: ...
    @property
    def top_k(self) -> int | None: ...
    def layers(self) -> list[str]: ...
    def spec(self, prefix: str, /) -> LayerSpec: ...

@final
class BenchSettings:
    def __init__(
        self, device: str, dtype: str, top_k: int, skewed: bool, batch_invariant: bool, /
    ) -> None: ...

@final
class Benchmark:
    @staticmethod
    def of_seed(spec: LayerSpec, settings: BenchSettings, /) -> Benchmark: ...
    @staticmethod
    def of_checkpoint(path: bytes, prefix: str, settings: BenchSettings, /) -> Benchmark: ...
    @property
    def machine(self) -> str: ...
    def measure(self, tokens: int, /) -> list[dict[str, Any]]:
        """A row for each path."""

def read_timers(
    device: str, copies: list[int], copy_bytes: int, call_bytes: list[int], /
) -> list[Callable[[], float]]:
    """For each way to read, a timer of a run of calls that rotate over the addresses `copies`."""

def flop_rate(device: str, dtype: str, /) -> float | None:
    """Operations a second in dense products. None on a GPU without cuBLAS."""
