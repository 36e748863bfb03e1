"""Runs llama.cpp's own benchmarks on a GGUF file, with the settings that may be quickest."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from switchglu import _core

from ..workloads import PREFILL_ONLY, PROMPT, Job

BENCH, BATCHED_BENCH = "llama-bench", "llama-batched-bench"
_MICRO_BATCHES = {"cpu": "512", "cuda": "512,2048,4096"}
_WARM_UP_TOKENS = 8

Runs = dict[str, list[float]]
"""Maps settings to the tokens a second of each run. They are options, or NAME=VALUE variables."""


class LlamaCpp:
    """`program` is llama-bench. Several streams need llama-batched-bench in the same folder."""

    def __init__(self, program: Path, path: Path, job: Job, runs: int) -> None:
        self._program, self._path, self._job, self._runs = program, path, job, runs
        self.versions: dict[str, str] = {}

    def candidates(self, streams: int) -> list[str]:
        """Each takes a process, and so a load. Only llama-bench takes lists of values."""
        if streams == PREFILL_ONLY:
            return [f"-fa on,off -ub {_MICRO_BATCHES[self._job.device]}"]
        return ["-fa on,off"] if streams == 1 else ["-fa on", "-fa off"]

    def time(self, streams: int, settings: str) -> Runs:
        job = self._job
        if streams > 1:
            return {settings: self._time_batch(streams, settings)}
        options = f"-p 0 -n {job.new_tokens} -d {PROMPT}"
        if streams == PREFILL_ONLY:
            options = f"-p {job.prefill} -n 0 -b {job.prefill}"
        variables = [word for word in settings.split() if "=" in word]
        runs = {}
        for row in self._run(self._program, f"{settings} {options} -r {self._runs} -o jsonl"):
            if job.device == "cuda" and "CUDA" not in row["backends"]:
                raise SystemExit(f"{self._program} runs on {row['backends']}: expected CUDA")
            self.versions["llama.cpp"] = f"{row['build_commit']} (build {row['build_number']})"
            own = f"-fa {'on' if row['flash_attn'] else 'off'} -ub {row['n_ubatch']}"
            runs[" ".join([*variables, own])] = row["samples_ts"]
        return runs

    def time_alone(
        self, settings: str, prompt: int, new_tokens: int
    ) -> tuple[list[float], list[float]]:
        """Returns one stream's rates of decoding and of prefill, from one load of the model.

        llama-bench lacks some of the options that place experts, so this takes the other program.
        """
        turns, longest = 1 + self._runs, self._job.prefill
        lengths = ",".join(map(str, [prompt] * turns + [longest] * turns))
        options = f"-npp {lengths} -ntg {new_tokens} -npl 1 -c {longest + new_tokens}"
        program = self._program.with_name(BATCHED_BENCH)
        rows = self._run(program, f"{settings} {options} --output-format jsonl")
        return [row["speed_tg"] for row in rows[1:turns]], [
            row["speed_pp"] for row in rows[turns + 1 :]
        ]

    def _time_batch(self, streams: int, settings: str) -> list[float]:
        """The program times each length once, so a short one warms up and the others repeat."""
        new_tokens = self._job.new_tokens
        lengths = ",".join(map(str, [_WARM_UP_TOKENS] + [new_tokens] * self._runs))
        options = (
            f"-npp {PROMPT} -ntg {lengths} -npl {streams} -c {streams * (PROMPT + new_tokens)}"
        )
        program = self._program.with_name(BATCHED_BENCH)
        rows = self._run(program, f"{settings} {options} --output-format jsonl")
        return [row["speed_tg"] for row in rows[1:]]

    def _run(self, program: Path, settings: str) -> list[dict[str, Any]]:
        layers = 0 if self._job.device == "cpu" else 999
        words = f"{settings} -t {_core.cpu_threads()} -ngl {layers}".split()
        variables = dict(word.split("=") for word in words if "=" in word)
        command = [program, "-m", self._path, *(word for word in words if "=" not in word)]
        output = subprocess.check_output([*map(str, command)], env=os.environ | variables)
        return [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
