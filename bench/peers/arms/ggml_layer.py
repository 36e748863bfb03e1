"""A layer of experts in ggml's memory, and the graph that llama.cpp makes of it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..pages import ask_for_huge_pages
from ..reference import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..weights import Format, Weights
from ..workload import Inputs
from .ggml_library import F32, I32, ggml, new_context

POOL_ROWS = 1024
"""Quantizing is slow, so every row of a projection is one of so many."""
_CALL_NODES = 64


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


class Layer:
    def __init__(self, weights: Weights[Projection], kind: int, memory: int) -> None:
        """`kind` is the blocks' type, and `memory` a buffer type."""
        self._shape = weights.shape
        width = self._shape.intermediate_size
        parts = [
            (weights.gate_up, slice(width)),
            (weights.gate_up, slice(width, None)),
            (weights.down, slice(None)),
        ]
        self._projections = [_upload_projection(*part, kind, memory) for part in parts]

    def call(self, inputs: Inputs, memory: int) -> int:
        """Returns the tensor of the result. `memory` is for the inputs."""
        (tokens, hidden), top_k = inputs.x.shape, self._shape.top_k
        x = _upload(inputs.x.float(), F32, (hidden, 1, tokens), memory)
        ids = _upload(inputs.ids, I32, (top_k, tokens, 1), memory)
        scores = _upload(inputs.scores, F32, (1, top_k, tokens), memory)
        context = new_context()

        def project(index: int, rows: int) -> int:
            weights, bias = self._projections[index]
            product = ggml.mul_mat_id(context, weights, rows, ids)
            return int(product if bias is None else ggml.add_id(context, product, bias, ids))

        gate, up = project(0, x), project(1, x)
        if self._shape.activation == "swiglu":
            activated = ggml.swiglu_split(context, gate, up)
        else:
            activated = ggml.swiglu_oai(context, gate, up, SWIGLU_ALPHA, SWIGLU_LIMIT)
        each = ggml.mul(context, project(2, activated), scores)
        row = 4 * hidden
        slots = (
            ggml.view_2d(context, each, hidden, tokens, top_k * row, j * row) for j in range(top_k)
        )
        return int(functools.reduce(functools.partial(ggml.add, context), slots))


def graph_of(results: Sequence[int], planner: int) -> int:
    """Returns one graph that computes the results in turn, and keeps the last."""
    ggml.set_output(results[-1])
    graph = ggml.new_graph_custom(new_context(len(results)), _CALL_NODES * len(results), False)
    for result in results:
        ggml.build_forward_expand(graph, result)
    if not ggml.gallocr_alloc_graph(planner, graph):
        raise MemoryError("ggml has no room for a graph")
    return int(graph)


def compute(backend: int, graph: int) -> None:
    if status := ggml.backend_graph_compute(backend, graph):
        raise RuntimeError(f"ggml failed with status {status}")


def _upload(data: torch.Tensor, kind: int, extents: tuple[int, ...], memory: int) -> int:
    """`extents` are the innermost first."""
    context, data = new_context(), data.cpu().contiguous()
    tensor = ggml.new_tensor_3d(context, kind, *extents)
    if not ggml.backend_alloc_ctx_tensors_from_buft(context, memory):
        raise MemoryError("ggml has no room for a tensor")
    if _is_of_cpu(memory):
        ask_for_huge_pages(ggml.get_data(tensor), data.nbytes)
    ggml.backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)
    return int(tensor)


def _is_of_cpu(memory: int) -> bool:
    return bool(ggml.backend_buft_name(memory).startswith(b"CPU"))


def _upload_projection(
    projection: Projection, part: slice, kind: int, memory: int
) -> tuple[int, int | None]:
    """Its weights and any bias. Memory that repacks takes only weights."""
    chosen = projection.rows[:, part]
    experts, rows = chosen.shape
    extents = (projection.values.shape[1], rows, experts)
    weights = _upload(projection.blocks[chosen], kind, extents, memory)
    if projection.bias is None:
        return weights, None
    plain = ggml.backend_cpu_buffer_type() if _is_of_cpu(memory) else memory
    return weights, _upload(projection.bias[:, part], F32, (rows, experts, 1), plain)
