"""ggml on the CPU, with the operators that llama.cpp makes a layer of experts from."""

import ctypes
import functools

import torch

from ..weights import Format, Weights, gain_of
from ..workload import Inputs, Workload
from . import ggml_library
from .arm import Arm, Call, Stage
from .ggml_layer import POOL_ROWS, Layer, Projection, compute, graph_of
from .ggml_library import TYPES, ggml

MAX_ERROR = 4e-2
"""Its activations have 8 bits."""


def load(workload: Workload, type_name: str, repacks: bool) -> Arm:
    shape = workload.shape
    torch.manual_seed(0)
    gate_up = _random(
        workload, type_name, 2 * shape.intermediate_size, shape.hidden_size, gain_of(shape)
    )
    down = _random(workload, type_name, shape.hidden_size, shape.intermediate_size, 1)
    weights = Weights(shape, gate_up, down)
    size = sum(p.rows.numel() * p.blocks.shape[1] for p in (gate_up, down))
    memory = ggml_library.repacking_buffer_type() if repacks else ggml.backend_cpu_buffer_type()
    copies = [Layer(weights, TYPES[type_name], memory) for _ in range(workload.copies(size))]
    backend = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(backend, torch.get_num_threads())

    def stage(planner: int, inputs: Inputs, copy: int) -> Call:
        y = copies[copy].call(inputs, ggml.backend_cpu_buffer_type())
        graph = graph_of([y], planner)
        floats = (ctypes.c_float * inputs.x.numel()).from_address(ggml.get_data(y))
        output = torch.frombuffer(floats, dtype=torch.float32).view_as(inputs.x)

        def call() -> torch.Tensor:
            compute(backend, graph)
            return output

        return call

    def variants(tokens: int) -> dict[str, Stage]:
        # A token count's graphs share their intermediates, as a model's layers do.
        planner = ggml.gallocr_new(ggml.backend_cpu_buffer_type())
        return {"mul_mat_id": functools.partial(stage, planner)}

    features = " ".join(ggml_library.features())
    return Arm(weights, len(copies), variants, MAX_ERROR, features)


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
