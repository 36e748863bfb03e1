"""`switchglu bench` for a whole model, through the loop that `generate` and `serve` use."""

import json
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.table import Table

from .. import _core
from .._arguments import to_bytes
from .._hub import find_model
from .._model import NOT_FINITE, Sampling
from . import models, options, terminal
from .shapes import MODELS, SHAPES, is_random_model

_MAX_STREAMS = 256
_LEAST_CHUNK = 256  # of prompts, in a step in which the most streams decode
_PATHS = ("fused", "gather_qmm")
_PROFILED_TOKENS = 9
_READ_RATE_SECONDS = 5


@dataclass(frozen=True)
class Source:
    name: str
    device: str
    dtype: options.DType | None = None
    bits: int | None = None
    group_size: int | None = None
    mode: str | None = None
    batch_invariant: bool = False
    act_bits: int | None = None
    gpu_memory: str | None = None
    with_mtp_head: bool = False  # for a seeded model
    layers: int | None = None  # for a seeded model, in the place of its own number

    def load(self) -> _core.Model:
        if not is_random_model(self.name):
            form = (self.bits, self.group_size, self.mode, self.batch_invariant, self.act_bits)
            return models.load(
                find_model(self.name), self.device, self.dtype, *form, self.gpu_memory
            )
        name = self.name.lower()
        dtype = None if self.dtype is None else self.dtype.value
        experts = (self.mode or SHAPES[name].mode, self.bits or 0, self.group_size or 0)
        head = {"mtp_num_hidden_layers": int(self.with_mtp_head)}
        depth = {} if self.layers is None else {"num_hidden_layers": self.layers}
        config = json.dumps(MODELS[name] | head | depth | {"quantization": {"mode": experts[0]}})
        # gpt-oss is published with all but its experts in bfloat16.
        others = ("none", 0, 0) if name.startswith("gpt-oss") else experts
        with models.loading() as progress:
            return _core.Model.of_seed(
                config,
                self.device,
                dtype,
                experts,
                others,
                self.batch_invariant,
                self.act_bits,
                progress,
                to_bytes("gpu_memory", self.gpu_memory),
            )


@dataclass(frozen=True)
class Settings:
    streams: str = "1"
    prompt_tokens: str = "128"
    max_tokens: int = 256
    warmup_tokens: int = 8
    runs: int = 3
    ignore_eos: bool = False


class Workload:
    """Sequences with random prompts that start together, decoded greedily."""

    def __init__(self, model: _core.Model, settings: Settings, streams: int, prompt: int) -> None:
        self.model, self.settings = model, settings
        self.length = prompt + max(settings.max_tokens, settings.warmup_tokens)
        if self.length > model.context_length:
            raise ValueError(
                f"a prompt of {prompt} tokens and the new ones make {self.length}, "
                f"but the model's context has {model.context_length}"
            )
        # The first streams decode while the last prompts are read.
        self.length += (streams - 1) * prompt // _LEAST_CHUNK + 1
        self.prompts = np.random.default_rng(0).integers(model.vocab_size, size=(streams, prompt))

    def batcher(self, path: str) -> _core.Batcher:
        streams = len(self.prompts)
        with options.asking_for(path):
            # Each sequence may leave a page partly empty, and is admitted with one to spare.
            return _core.Batcher(self.model, streams * (self.length + 128), streams)

    def run(self, batcher: _core.Batcher, max_tokens: int) -> tuple[float, float | None]:
        """Tokens a second until every sequence has its first, and then for `max_tokens` in all."""
        room = self.length - self.prompts.shape[1]
        sampling = Sampling(room, temperature=0, ignore_eos=self.settings.ignore_eos)
        sequences = [batcher.submit(sampling.request(ids)) for ids in self.prompts.tolist()]
        unstarted = set(sequences)
        began = time.perf_counter()
        while unstarted:
            unstarted.difference_update(_step(batcher))
        started = time.perf_counter()
        decoded = sum(len(_step(batcher)) for _ in range(max_tokens - 1))
        decode = decoded / (time.perf_counter() - started) if decoded else None
        for sequence in sequences:
            batcher.cancel(sequence)
        batcher.step()  # A pass that has run ahead would otherwise delay the next run.
        return self.prompts.size / (started - began), decode

    def measure(self, between: Callable[[], None]) -> list[dict[str, Any]]:
        """A row for each path. They take turns, with `between` after the first of each turn."""
        settings = self.settings
        # A batcher's cache of experts leaves no room for a second one.
        batchers = {
            path: self.batcher(path) for path in _PATHS[: 1 if self.model.host_bytes else 2]
        }
        for batcher in batchers.values() if settings.warmup_tokens else ():
            self.run(batcher, settings.warmup_tokens)
        turns = []
        for _ in range(settings.runs):
            fused, *unfused = batchers.values()
            first = self.run(fused, settings.max_tokens)
            between()
            turns.append([first, *(self.run(each, settings.max_tokens) for each in unfused)])
        streams, prompt = self.prompts.shape
        rows = []
        for (path, batcher), rates in zip(batchers.items(), zip(*turns, strict=True), strict=True):
            with options.asking_for(path):
                taken = "+".join(sorted(set(self.model.paths(streams))))
            rows.append(
                {
                    "streams": streams,
                    "prompt_tokens": prompt,
                    "path": taken,
                    "prefill": _spread([prefill for prefill, _ in rates]),
                    "decode": _spread([decode for _, decode in rates if decode is not None]),
                    "cache_bytes": batcher.cache_bytes,
                    "expert_cache": _expert_cache(batcher),
                    "scratch_bytes": batcher.scratch_bytes,
                }
            )
        return rows

    def profile(self) -> dict[str, dict[str, float]]:
        """Of a short run of its own, since marking the stages keeps kernels from overlapping."""
        with options.variable("SWITCHGLU_PROFILE", "1"):
            batcher = self.batcher("fused")
        self.run(batcher, min(_PROFILED_TOKENS, self.settings.max_tokens))
        return batcher.profile()


def bench_model(source: Source, settings: Settings, as_json: bool) -> None:
    all_streams = options.parse_counts("--streams", settings.streams, _MAX_STREAMS)
    prompts = options.parse_counts("--prompt-tokens", settings.prompt_tokens)
    # Measuring takes memory, which must not come on top of a cap.
    read_rates = [_core.read_rate(source.device)] if source.gpu_memory else []
    model = source.load()
    workloads = [Workload(model, settings, n, prompt) for n in all_streams for prompt in prompts]
    due = time.perf_counter()

    def measure_reading() -> None:
        """A shared machine's bandwidth drifts, so a long benchmark measures it again and again."""
        nonlocal due
        if time.perf_counter() >= due:
            read_rates.append(_core.read_rate(source.device))
            due = time.perf_counter() + _READ_RATE_SECONDS

    if read_rates or model.host_bytes:  # No room is left to measure it later.
        read_rates[:] = read_rates or [_core.read_rate(source.device)]
        due = math.inf

    results = []
    for workload in workloads:
        rows = workload.measure(measure_reading)
        profile = workload.profile()
        if os.environ.get("SWITCHGLU_PROFILE") == "1":
            models.show_profile(profile)
        experts = {phase: row["distinct_experts"] for phase, row in profile.items()}
        results += [row | {"distinct_experts": experts} for row in rows]

    report = {
        "name": source.name,
        "family": model.family,
        "random_weights": is_random_model(source.name),
        "dtype": model.dtype,
        "device": model.device,
        "machine": _core.machine_name(source.device),
        "batch_invariant": source.batch_invariant,
        "act_bits": source.act_bits,
        "max_tokens": settings.max_tokens,
        "runs": settings.runs,
        "weight_bytes": model.weight_bytes,
        "token_bytes": model.token_bytes,
        "read_gb_per_second": statistics.median(read_rates) / 1e9,
        "results": results,
    }
    if as_json:
        terminal.print_json(report)
    else:
        _show(report, models.describe(model))


def _step(batcher: _core.Batcher) -> list[int]:
    """The sequences that got a token."""
    outputs = batcher.step()
    if any(finish == "error" for _, _, finish in outputs):
        raise RuntimeError(NOT_FINITE)
    return [sequence for sequence, _, _ in outputs]


def _expert_cache(batcher: _core.Batcher) -> dict[str, int] | None:
    names = ("experts", "slots", "bytes", "hits", "fetched", "on_cpu")
    cache = batcher.expert_cache()
    return None if cache is None else {name: getattr(cache, name) for name in names}


def _spread(rates: list[float]) -> dict[str, float] | None:
    if not rates:
        return None
    return {"min": min(rates), "median": statistics.median(rates), "max": max(rates)}


def _format_spread(spread: dict[str, float] | None) -> str:
    if spread is None:
        return "ended at once"
    return " / ".join(f"{rate:,.{0 if rate >= 100 else 1}f}" for rate in spread.values())


def _show(report: dict[str, Any], description: str) -> None:
    out = terminal.console()
    weights = ", random weights" if report["random_weights"] else ""
    out.print(f"{terminal.printable(report['name'])}: {description}{weights}", style="bold")
    out.print(f"{report['max_tokens']} new tokens, {report['runs']} runs, on {report['machine']}\n")

    table = Table(box=None, pad_edge=False)
    for heading in ("streams", "prompt", "path", "prefill", "decode", "reads", "experts"):
        table.add_column(heading, justify="left" if heading == "path" else "right", overflow="fold")
    for row in report["results"]:
        share = ""
        if row["streams"] == 1 and row["decode"] is not None:
            read = row["decode"]["median"] * report["token_bytes"] / 1e9
            share = f"{read / report['read_gb_per_second']:.0%}"
        table.add_row(
            str(row["streams"]),
            str(row["prompt_tokens"]),
            row["path"],
            _format_spread(row["prefill"]),
            _format_spread(row["decode"]),
            share,
            " / ".join(f"{row['distinct_experts'][p]:.1f}" for p in ("prefill", "decode")),
        )
    out.print(table)
    for row in report["results"]:
        if cache := row["expert_cache"]:
            pairs = max(cache["hits"] + cache["fetched"] + cache["on_cpu"], 1)
            cached, hits = cache["slots"] / cache["experts"], cache["hits"] / pairs
            out.print(
                f"{row['streams']} x {row['prompt_tokens']}: "
                f"{cached:.0%} of the experts cached, {hits:.0%} hits"
            )
    out.print(
        "\nprefill, decode: tokens a second of all streams, as minimum / median / maximum\n"
        f"reads: of {report['read_gb_per_second']:,.1f} GB/s, for a token's "
        f"{terminal.format_bytes(report['token_bytes'])} of weights\n"
        "experts: distinct ones in a layer's step, in prefill / decode",
        style="dim",
    )
