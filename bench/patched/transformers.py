"""A whole model in transformers: its tokens a second, and its memory."""

import argparse
import re
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import switchglu
from switchglu import _core
from switchglu.cli.options import choose_device

from . import EXPERTS, HIDDEN, TOP_K, WIDTH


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


def bench_model(arguments: argparse.Namespace) -> None:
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
