"""`python -m bench.llama_cpp.layers`: one layer in each of ggml's types, beside ggml's own."""

import argparse
import functools
import multiprocessing
import time

import gguf
import numpy as np
import torch

from switchglu import SwitchGLU, _core
from switchglu.cli.options import choose_device
from switchglu.cli.shapes import DEFAULT_SHAPE, SHAPES

from ..peers.arms import ggml_layer
from ..peers.arms.ggml import MAX_ERROR
from ..peers.arms.ggml_layer import POOL_ROWS, Projection
from ..peers.arms.ggml_library import DEVICES, ggml, repacking_buffer_type
from ..peers.reference import expected_output, relative_errors
from ..peers.timing import Run
from ..peers.weights import Format, Weights
from ..peers.workload import Inputs, Workload, draw_calls
from ..timing import time_in_turns
from .blocks import HALVES, random_blocks

TYPES = [*HALVES, "MXFP4"]
REPACKED = ("Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4")
"""On x86, llama.cpp gives these another layout as it loads them."""
CHECKED_TOKENS = 2


def random_weights(workload: Workload, name: str) -> Weights[Projection]:
    shape, rng = workload.shape, np.random.default_rng(0)
    kind = gguf.GGMLQuantizationType[name]

    def projection(rows: int, columns: int) -> Projection:
        count = POOL_ROWS * columns // gguf.GGML_QUANT_SIZES[kind][0]
        blocks = random_blocks(rng, name, count, columns**-0.5).reshape(POOL_ROWS, -1)
        chosen = rng.integers(POOL_ROWS, size=(shape.experts, rows))
        pool, values = torch.from_numpy(blocks), torch.from_numpy(gguf.dequantize(blocks, kind))
        return Projection(Format.GGML_RANDOM, pool, values, torch.from_numpy(chosen), None)

    hidden, width = shape.hidden_size, shape.intermediate_size
    return Weights(shape, projection(2 * width, hidden), projection(hidden, width))


class GgmlRun:
    """A timer of some calls. They are one graph, as a model's layers are."""

    def __init__(self, backend: int, layers: list[ggml_layer.Layer], calls: list[Inputs]) -> None:
        memory = ggml.backend_get_default_buffer_type(backend)
        results = [layers[n % len(layers)].call(call, memory) for n, call in enumerate(calls)]
        self._backend, self._result, self._shape = backend, results[-1], calls[-1].x.shape
        self._graph = ggml_layer.graph_of(results, ggml.gallocr_new(memory))
        for _ in range(2):  # On a GPU, it captures a graph that has run unchanged.
            self()

    def __call__(self) -> float:
        began = time.perf_counter()
        ggml_layer.compute(self._backend, self._graph)
        return time.perf_counter() - began

    @property
    def output(self) -> torch.Tensor:
        y = torch.empty(self._shape)
        ggml.backend_tensor_get(self._result, y.data_ptr(), 0, y.nbytes)
        return y


def check(output: torch.Tensor, weights: Weights[Projection], call: Inputs, bound: float) -> None:
    last = Inputs(*(part[-CHECKED_TOKENS:].cpu() for part in (call.x, call.ids, call.scores)))
    error, _ = relative_errors(output[-CHECKED_TOKENS:].cpu(), expected_output(weights, last))
    if not error <= bound:
        raise RuntimeError(f"an output has an error of {error:.1e}: expected at most {bound}")


def compare(workload: Workload, name: str, seconds: float) -> None:
    weights, on_cpu = random_weights(workload, name), workload.device == "cpu"
    parts = {"gate_up": weights.gate_up, "down": weights.down}
    tensors = {f"experts.{k}_proj.{name}": p.blocks[p.rows] for k, p in parts.items()}
    size = sum(tensor.nbytes for tensor in tensors.values())
    copies = workload.copies(size)
    options = {"device": workload.device, "act_bits": workload.act_bits}
    ours = [SwitchGLU.from_weights(tensors, "experts", **options) for _ in range(copies)]  # type: ignore[arg-type]

    if not (backend := ggml.backend_init_by_type(DEVICES[workload.device], None)):
        raise RuntimeError(f"ggml was built without a back end for {workload.device}")
    memory = ggml.backend_get_default_buffer_type(backend)
    if on_cpu:
        ggml.backend_cpu_set_n_threads(backend, _core.cpu_threads())
        memory = repacking_buffer_type() if name in REPACKED else memory
    kind = gguf.GGMLQuantizationType[name]
    theirs = [ggml_layer.Layer(weights, kind, memory) for _ in range(copies)]

    cells = []
    for tokens in workload.tokens:
        calls = draw_calls(workload, tokens, size // workload.shape.experts, copies)
        if on_cpu and tokens > workload.shape.experts:
            calls = calls[:1]  # It reads every expert, and so is cold.
        own = [
            functools.partial(ours[n % copies], c.x, c.ids, c.scores) for n, c in enumerate(calls)
        ]
        run, other = Run(own), GgmlRun(backend, theirs, calls)
        mine, ggmls = (
            1e6 * each.median / len(calls) for each in time_in_turns([run, other], seconds)
        )
        exact = _core.error_bound(workload.dtype)
        check(run.output, weights, calls[-1], MAX_ERROR if workload.act_bits else exact)
        check(other.output, weights, calls[-1], MAX_ERROR)
        cells.append(f"{mine:,.0f} / {ggmls:,.0f} = {ggmls / mine:.2f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 512])
    parser.add_argument("--device", choices=DEVICES)
    parser.add_argument("--act-bits", type=int, choices=[8])
    parser.add_argument("--seconds", type=float, default=0.5, help="of timed work for each cell")
    arguments = parser.parse_args()
    device = choose_device(arguments.device).partition(":")[0]
    shape, tokens = SHAPES[DEFAULT_SHAPE], arguments.tokens
    workload = Workload(DEFAULT_SHAPE, shape, tokens, False, device, act_bits=arguments.act_bits)

    print(f"| us: switchglu / ggml = speed-up | {' | '.join(map(str, tokens))} |")
    print("| --- |" + " ---: |" * len(tokens), flush=True)
    # ggml's memory is never freed, so each type has a process of its own. This one has asked CUDA
    # for its devices, after which a fork could not use them.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gguf", "torch"])
    for name in arguments.types:
        process = context.Process(target=compare, args=(workload, name, arguments.seconds))
        process.start()
        process.join()
        if process.exitcode != 0:
            raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
