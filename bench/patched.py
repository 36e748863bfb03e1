"""`python -m bench.patched`: transformers and mlx-lm, before and after `switchglu.patch`."""

import argparse
import re
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import switchglu
from switchglu import _core
from switchglu.cli.options import choose_device, parse_counts

from .peers.timing import Timer, time_in_turns

# Qwen3-30B-A3B
EXPERTS, TOP_K, HIDDEN, WIDTH, LAYERS = 128, 8, 2048, 768, 48


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each token, on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def memory_in_use(device: str) -> int:
    if device != "cpu":
        return int(torch.cuda.memory_allocated(device))
    (kilobytes,) = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def token_rates(model: Any, arguments: argparse.Namespace) -> list[float]:
    """Of the prompt and of decoding: the medians of the runs after a first."""
    seed = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (1, arguments.prompt), generator=seed).to(model.device)
    runs = []
    for _ in range(1 + arguments.runs):
        clock = Clock()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=1 + arguments.decode,
            max_new_tokens=1 + arguments.decode,
            do_sample=False,
            cache_implementation="static" if arguments.static else None,
            streamer=clock,
        )
        began, first, *_, last = clock.times
        runs.append((arguments.prompt / (first - began), arguments.decode / (last - first)))
    return [statistics.median(rates) for rates in zip(*runs[1:], strict=True)]


def bench_transformers(arguments: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    device, dtype = choose_device(arguments.device), getattr(torch, arguments.dtype)
    print(f"{_core.machine_name(device)}\n")
    if arguments.model:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    else:
        config = Qwen3MoeConfig(
            num_hidden_layers=arguments.layers,
            hidden_size=HIDDEN,
            head_dim=128,
            moe_intermediate_size=WIDTH,
            num_experts=EXPERTS,
            num_experts_per_tok=TOP_K,
            norm_topk_prob=True,
        )
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def report(name: str) -> None:
        torch.compiler.reset()
        prompt, decode = token_rates(model, arguments)
        sizes = f"{model.get_memory_footprint() / 1e9:.2f} | {memory_in_use(device) / 1e9:.2f}"
        print(f"| {name} | {prompt:,.1f} | {decode:,.1f} | {sizes} |", flush=True)

    print("| Model | Prompt, tokens/s | Decoding, tokens/s | Weights, GB | In use, GB |")
    print("| --- | ---: | ---: | ---: | ---: |")
    report("Stock")
    if not (verdict := switchglu.can_fuse(model, bits=4)):
        raise SystemExit(verdict.reason)
    began = time.perf_counter()
    count = switchglu.patch(model, bits=4)
    seconds = time.perf_counter() - began
    report("Patched, 4-bit")
    print(f"\nPatching {count} layers took {seconds:.1f} s.")


def mlx_layer(dtype: Any) -> Any:
    """4-bit, with the same random weights at each call."""
    import mlx.core as mx
    from mlx_lm.models.switch_layers import SwitchGLU

    layer, random = SwitchGLU(HIDDEN, WIDTH, EXPERTS), np.random.default_rng(0)
    for name in ("gate_proj", "up_proj", "down_proj"):
        # MLX is lazy, so the weights that these replace are never computed.
        linear = layer[name] = layer[name].to_quantized(group_size=64, bits=4)
        linear.weight = mx.array(random.integers(2**32, size=linear.weight.shape, dtype=np.uint32))
        scales = mx.array(random.integers(64, 128, linear.scales.shape) / 2**14)
        linear.scales, linear.biases = scales.astype(dtype), (-8 * scales).astype(dtype)
    mx.eval(layer.parameters())
    return layer


def mlx_timer(layer: Any, x: Any) -> Timer:
    """Each call has other experts, so that its weights are not in the cache."""
    import mlx.core as mx

    random = np.random.default_rng(0)

    def timer() -> float:
        ids = mx.array(random.random((len(x), EXPERTS)).argsort()[:, :TOP_K].astype(np.uint32))
        began = time.perf_counter()
        mx.eval(layer(x, ids))
        return time.perf_counter() - began

    return timer


def bench_mlx_lm(arguments: argparse.Namespace) -> None:
    import mlx.core as mx

    mx.set_default_device(mx.cpu)
    dtype = getattr(mx, arguments.dtype)
    stock, patched = mlx_layer(dtype), mlx_layer(dtype)
    if not switchglu.patch(patched):
        raise SystemExit(1)
    x, ids = mx.random.normal((1, HIDDEN)).astype(dtype), mx.arange(TOP_K)[None]
    expected = mlx_layer(mx.float32)(x.astype(mx.float32), ids)
    error = float(mx.linalg.norm(patched(x, ids) - expected) / mx.linalg.norm(expected))
    if not error < _core.error_bound(arguments.dtype):
        raise SystemExit(f"the patched layer is off by {error:.1e}")

    print(f"{_core.machine_name('cpu')}\n")
    print("| Tokens | Stock, ms | Patched, ms | Speed-up |")
    print("| ---: | ---: | ---: | ---: |")
    for tokens in arguments.tokens:
        x = mx.random.normal((tokens, HIDDEN)).astype(dtype)
        mx.eval(x)
        timers = [mlx_timer(layer, x) for layer in (stock, patched)]
        before, after = (1e3 * summary.median for summary in time_in_turns(timers, 3))
        print(f"| {tokens} | {before:,.1f} | {after:,.2f} | {before / after:.0f} |", flush=True)


def count(text: str) -> int:
    (number,) = counts(text)
    return number


def counts(text: str) -> list[int]:
    return parse_counts("it", text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.patched", description=__doc__)
    hosts = parser.add_subparsers(required=True)
    model = hosts.add_parser("transformers", help="a whole model's tokens a second and memory")
    model.set_defaults(run=bench_transformers)
    source = model.add_mutually_exclusive_group()
    source.add_argument("-m", "--model", help="a folder or id; else a random Qwen3-30B-A3B")
    source.add_argument("--layers", type=count, default=LAYERS, help="of that, 1.2 GB each")
    model.add_argument("--device", choices=["cpu", "cuda"], help="the GPU if there is one")
    model.add_argument("--prompt", type=count, default=512, help="tokens to read")
    model.add_argument("--decode", type=count, default=32, help="tokens to write after the first")
    model.add_argument("--runs", type=count, default=3)
    model.add_argument("--static", action="store_true", help="a cache that compiles on a GPU")
    layer = hosts.add_parser("mlx-lm", help="one 4-bit layer of Qwen3-30B-A3B on the CPU")
    layer.set_defaults(run=bench_mlx_lm)
    layer.add_argument("--tokens", type=counts, default=[1, 16], help="separated by commas")
    for host in (model, layer):
        host.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
