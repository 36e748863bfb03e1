"""The C++ library, as python/bindings presents it."""

from collections.abc import Callable
from typing import Any, final

from ._router import RuleFields

def cuda_device_count() -> int: ...
def is_watched(arguments: tuple[object, ...], /) -> bool:
    """Whether PyTorch's autograd, a tracer or a subclass has to hear of a call."""

def layer_tensors(ranks: dict[str, int], prefix: str, /) -> list[str]:
    """The names of the tensors that make up the layer `prefix`."""

def top_k_of(block_layout: str, /) -> int: ...
def settle_format(
    group_size: int | None, bits: int | None, mode: str, /
) -> tuple[int, int, bool, str]:
    """The group size, the bits, whether there are biases, and the type of float32's scales."""

def dequantized_columns(
    words: int, groups: int, group_size: int | None, bits: int | None, mode: str, /
) -> int: ...
def policy_format(
    requested: tuple[int, int, str], family: str, role: str, name: str, columns: int, /
) -> tuple[int, int, str] | None: ...
def check_quantization_error(
    name: str, format: tuple[int, int, str], dtype: str, has_global_scale: bool, error: float, /
) -> None: ...

# Each schema in torch/_operators.py also has a function here, which `_dispatch.call` finds by name.

MAX_BENCH_TOKENS: int
MAX_SEQUENCES: int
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
        experts: tuple[int, int] | None,
    ) -> None: ...
    @property
    def device(self) -> str: ...
    def set_allocator(self, allocate: Callable[[int], int], /) -> None:
        """It returns the address of so many bytes, and its caller keeps them alive."""

class _Loaded:
    def add_layout(self) -> str:
        """Lets operators run packed weights like this object's, given the text that it returns."""
    def unpack(self, packed: Any, /) -> dict[str, tuple[Any, str, tuple[int, ...]]]:
        """Returns each tensor's bytes, type and shape. `packed=None` means its own weights."""
    @property
    def num_experts(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def activation(self) -> str: ...
    @property
    def swiglu_alpha(self) -> float: ...
    @property
    def swiglu_limit(self) -> float: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def device(self) -> str: ...

@final
class Layer(_Loaded):
    @staticmethod
    def load(path: bytes, prefix: str, options: LoadOptions, /) -> Layer: ...
    @staticmethod
    def from_weights(arrays: dict[str, Any], prefix: str, options: LoadOptions, /) -> Layer: ...
    def plan(self, tokens: int, top_k: int, dtype: str, /) -> dict[str, Any]: ...
    def forward(self, x: Any, indices: Any, scores: Any, /) -> Any: ...
    @property
    def intermediate_size(self) -> int: ...

@final
class Block(_Loaded):
    @staticmethod
    def load(
        path: bytes, prefix: str, rule: RuleFields | None, options: LoadOptions, /
    ) -> Block: ...
    @staticmethod
    def from_weights(
        arrays: dict[str, Any], prefix: str, rule: RuleFields, options: LoadOptions, /
    ) -> Block: ...
    def plan(self, tokens: int, dtype: str, /) -> dict[str, Any]: ...
    def forward(self, x: Any, /) -> Any: ...
    def route(self, x: Any, /) -> tuple[Any, Any]: ...
    @property
    def rule(self) -> tuple[int, Any, bool, int, int, float]: ...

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
    def spec(self, prefix: str, options: LoadOptions = ..., /) -> LayerSpec: ...
    def tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of all but the experts, as if nothing had been quantized."""

    def read(self, name: str, /) -> Any:
        """One of `tensors`, as a NumPy array. Floats and quantized weights come in float32."""

    def read_expert(self, prefix: str, index: int, /) -> dict[str, Any]:
        """One expert's "gate_proj.weight" and so on, and any biases, in float32."""

    def check_unchanged(self) -> None:
        """Raises ValueError if a file changed since it was opened, as the two readers do."""

    def release(self) -> None:
        """Lets go of the pages that have been read."""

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
    def measure(self, tokens: int, /) -> list[dict[str, Any]]:
        """A row for each path."""

def read_timers(
    device: str, copies: list[int], copy_bytes: int, call_bytes: list[int], /
) -> list[Callable[[], float]]:
    """For each way to read, a timer of a run of calls that rotate over the addresses `copies`."""

def cpu_threads() -> int: ...
def set_cpu_threads(count: int, /) -> None:
    """For calls from every thread. 0 restores the default."""

def check_device(device: str, /) -> None:
    """Refuses one that is missing, or for which this build has no kernels."""

def error_bound(dtype: str, /) -> float:
    """The numerical contract's."""

def flop_rate(device: str, dtype: str, /) -> float | None:
    """Operations a second in dense products. None on a GPU without cuBLAS."""

def read_rate(device: str, /) -> float: ...
def machine_name(device: str, /) -> str: ...
def check_config(text: bytes, whole: bool, /) -> None: ...
def read_context_length(text: bytes, /) -> int: ...

class Model:
    @staticmethod
    def load(
        path: bytes,
        device: str,
        dtype: str | None,
        quantization: tuple[int | None, int | None, str, float | None] | None,
        batch_invariant: bool,
        progress: Callable[[int, int], None] | None,
    ) -> Model: ...
    @staticmethod
    def of_seed(
        config: str,
        device: str,
        dtype: str | None,
        experts: tuple[str, int, int],
        others: tuple[str, int, int],
        batch_invariant: bool,
        progress: Callable[[int, int], None] | None,
    ) -> Model: ...
    def logits(self, prompt: list[int], /) -> list[float]: ...
    def paths(self, tokens: int, /) -> list[str]: ...
    family: str
    vocab_size: int
    context_length: int
    eos_ids: list[int]
    ignored_settings: list[str]
    device: str
    dtype: str
    weight_bytes: int
    token_bytes: int

class Request:
    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        min_p: float | None,
        seed: int | None,
        ignore_eos: bool,
        repetition_penalty: float | None,
    ) -> None: ...

class Batcher:
    def __init__(self, model: Model, cache_tokens: int | None, max_sequences: int) -> None: ...
    @staticmethod
    def for_one(model: Model, request: Request, /) -> Batcher: ...
    def submit(self, request: Request, /) -> int: ...
    def cancel(self, id: int, /) -> None: ...
    def step(self) -> list[tuple[int, int, str | None]]: ...
    def profile(self) -> dict[str, dict[str, float]]: ...
    max_length: int
    cache_bytes: int
    scratch_bytes: int
    waiting: int
    running: int
