"""ggml on the CPU, with the operators that llama.cpp makes a layer of experts from."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from ..pages import ask_for_huge_pages
from ..reference import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..weights import Format, Weights, gain_of
from ..workload import Inputs, Workload
from . import ggml_library
from .arm import Arm, Call, Stage
from .ggml_library import F32, I32, TYPES, ggml, new_context

POOL_ROWS = 1024
"""Quantizing is slow, so every row of a projection is one of so many."""
MAX_ERROR = 4e-2
"""Its activations have 8 bits."""


@dataclass(frozen=True)
class Projection:
    format: Format
    blocks: torch.Tensor
    """The pool's rows as ggml stores them."""
    values: torch.Tensor
    rows: torch.Tensor
    """[E, rows], in the pool."""
    bias: torch.Tensor | None

    def matrix(self, expert: int) -> torch.Tensor:
        return self.values[self.rows[expert]].double()


def load(workload: Workload, type_name: str, repacks: bool) -> Arm:
    shape = workload.shape
    torch.manual_seed(0)
    gate_up = _random(
        workload, type_name, 2 * shape.intermediate_size, shape.hidden_size, gain_of(shape)
    )
    down = _random(workload, type_name, shape.hidden_size, shape.intermediate_size, 1)
    parts = [
        (gate_up, slice(shape.intermediate_size)),
        (gate_up, slice(shape.intermediate_size, None)),
        (down, slice(None)),
    ]
    size = sum(p.rows.numel() * p.blocks.shape[1] for p in (gate_up, down))
    memory = ggml_library.repacking_buffer_type() if repacks else ggml.backend_cpu_buffer_type()
    copies = [
        [_upload_projection(*part, TYPES[type_name], memory) for part in parts]
        for _ in range(workload.copies(size))
    ]
    backend = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(backend, torch.get_num_threads())

    def stage(planner: int, inputs: Inputs, copy: int) -> Call:
        graph, y = _graph(workload, copies[copy], inputs)
        if not ggml.gallocr_alloc_graph(planner, graph):
            raise MemoryError("ggml has no room for a graph")
        floats = (ctypes.c_float * inputs.x.numel()).from_address(ggml.get_data(y))
        output = torch.frombuffer(floats, dtype=torch.float32).view_as(inputs.x)

        def call() -> torch.Tensor:
            if status := ggml.backend_graph_compute(backend, graph):
                raise RuntimeError(f"ggml failed with status {status}")
            return output

        return call

    def variants(tokens: int) -> dict[str, Stage]:
        # A token count's graphs share their intermediates, as a model's layers do.
        planner = ggml.gallocr_new(ggml.backend_cpu_buffer_type())
        return {"mul_mat_id": functools.partial(stage, planner)}

    features = " ".join(ggml_library.features())
    return Arm(Weights(shape, gate_up, down), len(copies), variants, MAX_ERROR, features)


def _random(workload: Workload, type_name: str, rows: int, columns: int, rms: float) -> Projection:
    kind, shape = TYPES[type_name], workload.shape
    if columns % ggml.blck_size(kind):
        raise ValueError(f"{type_name} cannot store rows of {columns}")
    values = torch.randn(POOL_ROWS, columns) * (rms / columns**0.5)
    blocks = torch.empty(POOL_ROWS, ggml.row_size(kind, columns), dtype=torch.uint8)
    ggml.quantize_chunk(kind, values.data_ptr(), blocks.data_ptr(), 0, POOL_ROWS, columns, None)
    ggml_library.dequantize(type_name, blocks.data_ptr(), values.data_ptr(), values.numel())
    chosen = torch.randint(POOL_ROWS, (shape.experts, rows))
    bias = torch.randn(shape.experts, rows) / 2 if shape.bias else None
    return Projection(Format[f"GGML_{type_name.upper()}"], blocks, values, chosen, bias)


def _upload(data: torch.Tensor, kind: int, extents: tuple[int, ...], memory: int = 0) -> int:
    """`extents` are the innermost first."""
    context, data = new_context(), data.contiguous()
    tensor = ggml.new_tensor_3d(context, kind, *extents)
    if not ggml.backend_alloc_ctx_tensors_from_buft(
        context, memory or ggml.backend_cpu_buffer_type()
    ):
        raise MemoryError("ggml has no room for a tensor")
    ask_for_huge_pages(ggml.get_data(tensor), data.nbytes)
    ggml.backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)
    return int(tensor)


def _upload_projection(
    projection: Projection, part: slice, kind: int, memory: int
) -> tuple[int, int | None]:
    """Its weights and any bias."""
    chosen = projection.rows[:, part]
    experts, rows = chosen.shape
    extents = (projection.values.shape[1], rows, experts)
    weights = _upload(projection.blocks[chosen], kind, extents, memory)
    if projection.bias is None:
        return weights, None
    return weights, _upload(projection.bias[:, part], F32, (rows, experts, 1))


def _graph(
    workload: Workload, layer: list[tuple[int, int | None]], inputs: Inputs
) -> tuple[int, int]:
    """And its result."""
    (tokens, hidden), top_k = inputs.x.shape, workload.shape.top_k
    x = _upload(inputs.x.float(), F32, (hidden, 1, tokens))
    ids = _upload(inputs.ids, I32, (top_k, tokens, 1))
    scores = _upload(inputs.scores, F32, (1, top_k, tokens))
    context = new_context()

    def project(index: int, rows: int) -> int:
        weights, bias = layer[index]
        product = ggml.mul_mat_id(context, weights, rows, ids)
        return int(product if bias is None else ggml.add_id(context, product, bias, ids))

    gate, up = project(0, x), project(1, x)
    if workload.shape.activation == "swiglu":
        activated = ggml.swiglu_split(context, gate, up)
    else:
        activated = ggml.swiglu_oai(context, gate, up, SWIGLU_ALPHA, SWIGLU_LIMIT)
    each = ggml.mul(context, project(2, activated), scores)
    row = 4 * hidden
    slots = (
        ggml.view_2d(context, each, hidden, tokens, top_k * row, j * row) for j in range(top_k)
    )
    y = functools.reduce(functools.partial(ggml.add, context), slots)
    ggml.set_output(y)
    graph = ggml.new_graph_custom(context, 256, False)
    ggml.build_forward_expand(graph, y)
    return graph, y
