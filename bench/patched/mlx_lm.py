"""One layer and a whole seeded model in mlx-lm, both in 4 bits."""

import argparse
import statistics
import time
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.models import qwen3_moe, switch_layers

import switchglu
from switchglu import _core

from ..timing import Timer, time_in_turns
from . import EXPERTS, HIDDEN, TOP_K, WIDTH

VOCABULARY = 151936


def seeded(module: Any, dtype: Any) -> Any:
    """Quantizes the module, and gives it the same random codes and scales at each call."""
    # MLX is lazy, so the weights that these replace are never computed.
    nn.quantize(module, group_size=64, bits=4)
    mx.random.seed(0)
    for name, matrix in module.named_modules():
        if "scales" not in matrix:
            continue
        # `randint` draws through float32, which would leave the low bits of a word empty.
        *rows, words = matrix.weight.shape
        matrix.weight = mx.random.randint(0, 256, (*rows, 4 * words), mx.uint8).view(mx.uint32)
        # The token outweighs what the layers add to it, or all tokens would get the same experts.
        unit = 1 if name.endswith("embed_tokens") else 2**-14
        scales = mx.random.randint(64, 128, matrix.scales.shape) * unit
        matrix.scales = scales.astype(mx.bfloat16).astype(dtype)
        matrix.biases = (-7.5 * matrix.scales).astype(mx.bfloat16).astype(dtype)
        mx.eval(matrix.parameters())
    module.set_dtype(dtype)
    return module


def patch(module: Any) -> None:
    if not (verdict := switchglu.can_fuse(module)):
        raise SystemExit(verdict.reason)
    switchglu.patch(module)


def start(arguments: argparse.Namespace) -> bool:
    """Sets MLX's device, and returns whether that is a GPU."""
    on_gpu = arguments.device == "cuda" if arguments.device else mx.cuda.is_available()
    mx.set_default_device(mx.gpu if on_gpu else mx.cpu)
    print(f"{_core.machine_name('cuda' if on_gpu else 'cpu')}, MLX {mx.__version__}\n")
    return bool(on_gpu)


def layer_timer(layer: Any, x: Any, calls: int) -> Timer:
    """Each call has other experts, and waits for the call before it, as in a model."""
    random = np.random.default_rng(0)

    def timer() -> float:
        ids = random.random((calls, len(x), EXPERTS)).argsort()[..., :TOP_K].astype(np.uint32)
        on_host = [mx.array(each) for each in ids]
        routings = [each + 0 for each in on_host]  # A sum of held arrays is in the device's memory.
        mx.eval(routings)
        began, y = time.perf_counter(), x
        for routing in routings:
            y = mx.minimum(x, layer(y, routing)[:, 0])
        mx.eval(y)
        return time.perf_counter() - began

    return timer


def bench_layer(arguments: argparse.Namespace) -> None:
    calls, dtype = 48 if start(arguments) else 1, getattr(mx, arguments.dtype)
    stock, patched, exact = (
        seeded(switch_layers.SwitchGLU(HIDDEN, WIDTH, EXPERTS), each)
        for each in (dtype, dtype, mx.float32)
    )
    patch(patched)
    x, ids = mx.random.normal((1, HIDDEN)).astype(dtype), mx.arange(TOP_K)[None]
    with mx.stream(mx.cpu):
        expected = exact(x.astype(mx.float32), ids)
    error = float(mx.linalg.norm(patched(x, ids) - expected) / mx.linalg.norm(expected))
    if not error < _core.error_bound(arguments.dtype):
        raise SystemExit(f"the patched layer is off by {error:.1e}")

    print("| Tokens | Stock, ms | Patched, ms | Speed-up |")
    print("| ---: | ---: | ---: | ---: |")
    for tokens in arguments.tokens:
        x = mx.random.normal((tokens, HIDDEN)).astype(dtype)
        mx.eval(x)
        timers = [layer_timer(layer, x, calls) for layer in (stock, patched)]
        before, after = (1e3 * summary.median / calls for summary in time_in_turns(timers, 3))
        print(f"| {tokens} | {before:,.3f} | {after:,.3f} | {before / after:.2f} |", flush=True)


def token_rates(model: Any, arguments: argparse.Namespace) -> list[float]:
    """Of the prompt and of decoding: the medians of the runs after a first."""
    prompt = mx.array(np.random.default_rng(0).integers(VOCABULARY, size=arguments.prompt))
    runs = []
    for _ in range(1 + arguments.runs):
        began = time.perf_counter()
        steps = generate_step(prompt, model, max_tokens=1 + arguments.decode)
        first, *_, last = [time.perf_counter() for _ in steps]
        runs.append((arguments.prompt / (first - began), arguments.decode / (last - first)))
    return [statistics.median(rates) for rates in zip(*runs[1:], strict=True)]


def bench_model(arguments: argparse.Namespace) -> None:
    start(arguments)
    settings = qwen3_moe.ModelArgs(
        model_type="qwen3_moe",
        hidden_size=HIDDEN,
        num_hidden_layers=arguments.layers,
        intermediate_size=6144,
        num_attention_heads=32,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        decoder_sparse_step=1,
        mlp_only_layers=[],
        moe_intermediate_size=WIDTH,
        rms_norm_eps=1e-6,
        vocab_size=VOCABULARY,
        num_key_value_heads=4,
        head_dim=128,
        rope_theta=1e6,
        tie_word_embeddings=False,
        max_position_embeddings=40960,
        norm_topk_prob=True,
    )
    model = seeded(qwen3_moe.Model(settings), getattr(mx, arguments.dtype))

    def report(name: str) -> None:
        prompt, decode = token_rates(model, arguments)
        print(f"| {name} | {prompt:,.1f} | {decode:,.1f} |", flush=True)

    print("| Model | Prompt, tokens/s | Decoding, tokens/s |")
    print("| --- | ---: | ---: |")
    report("Stock")
    began = time.perf_counter()
    patch(model)
    seconds = time.perf_counter() - began
    report("Patched")
    print(f"\nPatching took {seconds:.1f} s.")
