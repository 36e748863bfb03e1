"""One vLLM engine in a process of its own, which times a workload whenever it is asked."""

import json
import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..workloads import JOBS, PREFILL_ONLY, PROMPT

NEW_TOKENS, PREFILL, WORKLOADS = (
    JOBS["cuda"].new_tokens,
    JOBS["cuda"].prefill,
    JOBS["cuda"].workloads,
)
# Routing counts as spread if each expert gets between these multiples of its share of a prefill.
LEAST_USED, MOST_USED = 0.25, 3
# Two engines share the GPU, so each has a KV cache of a fixed size. All else is vLLM's default.
SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "worker_extension_cls": "bench.vllm.worker.Probes",
    "kv_cache_memory_bytes": 2 * 2**30,
    "gpu_memory_utilization": 0.1,  # With a fixed cache, vLLM only checks that this much is free.
    "max_model_len": 8192,
}


class Engine:
    """It starts in the background, with any `settings` beside those above."""

    def __init__(self, folder: Path, plugin: str, **settings: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, folder, plugin, settings))
        self._process.start()
        theirs.close()

    def request(self, method: str, *arguments: Any) -> None:
        """Calls a method of `_Server`, whose result will arrive in the pipe."""
        self.pipe.send((method, arguments))

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `_Server` and waits for its result, also through the start-up."""
        try:
            self.request(method, *arguments)
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            raise SystemExit("vLLM has stopped: its log above says why") from None

    def rate(self, workload: str) -> float:
        """Returns the tokens a second."""
        return float(self.call("rate", WORKLOADS[workload]))

    def stop(self) -> None:
        """Ends the process and the workers that it has started."""
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def start_stock(config: dict[str, Any], stack: ExitStack, **settings: Any) -> Engine:
    """Starts one engine without the plug-in, which `stack` stops."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    engine = Engine(folder, plugin="0", **settings)
    stack.callback(engine.stop)
    return engine


def check_routing(description: dict[str, Any]) -> None:
    if description["least_used"] < LEAST_USED or description["most_used"] > MOST_USED:
        raise SystemExit("the routing is not spread over the experts")


class _Server:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        from vllm import LLM

        self._llm = LLM(str(folder), **SETTINGS | settings)
        self._random = np.random.default_rng(0)

    def describe(self) -> dict[str, Any]:
        import torch
        import vllm

        self._probe("start_counting")
        self._generate(self._prompts(1, PREFILL), 1)
        counts = np.array(self._probe("stop_counting"))
        return {
            "versions": {"vLLM": vllm.__version__, "PyTorch": str(torch.__version__)},
            "loading": self._probe("loading"),
            "kernels": self._probe("expert_kernels"),
            "least_used": (counts.min(1) / counts.mean(1)).min(),
            "most_used": (counts.max(1) / counts.mean(1)).max(),
        }

    def rate(self, streams: int) -> float:
        """Every prompt is new, so that none is in the cache."""
        if streams == PREFILL_ONLY:
            return PREFILL / self._generate(self._prompts(1, PREFILL), 1)
        first = self._generate(self._prompts(streams, PROMPT), 1)
        whole = self._generate(self._prompts(streams, PROMPT), 1 + NEW_TOKENS)
        return streams * NEW_TOKENS / (whole - first)

    def _probe(self, name: str) -> Any:
        return self._llm.collective_rpc(name)[0]

    def _prompts(self, count: int, length: int) -> list[dict[str, Any]]:
        tokens = self._random.integers(
            self._llm.model_config.get_vocab_size(), size=(count, length)
        )
        return [{"prompt_token_ids": row} for row in tokens.tolist()]

    def _generate(self, prompts: list[dict[str, Any]], tokens: int) -> float:
        """Returns the seconds that it took."""
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        results = self._llm.generate(prompts, greedy, use_tqdm=False)
        seconds = time.perf_counter() - start
        if 2 * len({each.outputs[0].token_ids[-1] for each in results}) < len(prompts):
            raise RuntimeError("the streams have merged, so they use too few experts")
        return seconds


def _serve(pipe: Any, folder: Path, plugin: str, settings: dict[str, Any]) -> None:
    os.setsid()
    os.dup2(2, 1)  # vLLM logs on standard output, which is for the report.
    os.environ["SWITCHGLU_VLLM"] = plugin
    server = _Server(folder, settings)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(server, method)(*arguments))
