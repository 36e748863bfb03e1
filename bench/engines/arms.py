"""Each engine's turn. Only vLLM stays loaded between turns, so two models must fit the card."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from subprocess import CalledProcessError
from typing import Protocol

from switchglu import __version__
from switchglu.cli.bench_model import Source

from ..llama_cpp.programs import LlamaCpp, Runs
from ..peers import log
from ..report import quickest
from ..vllm import engine, models
from ..workloads import Job, time_switchglu
from .report import Arm

RUNS = 2
"""A turn times each workload so often, after a warm-up."""
GGUF_FORMAT = "GGUF in Q4_K_M's mixture"
# This opt-in runs independent branches of llama.cpp's graph on concurrent CUDA streams.
_CONCURRENT_BRANCHES = "GGML_CUDA_GRAPH_OPT=1 -fa on"


class Timer(Protocol):
    arm: Arm
    versions: dict[str, str]

    def turn(self) -> Iterator[tuple[str, Runs]]:
        """Yields each workload's name and runs."""


class SwitchgluTimer:
    def __init__(self, source: Source, form: str, job: Job) -> None:
        activations = f", {job.act_bits}-bit activations" if job.act_bits else ""
        self.arm = Arm(engine="switchglu", format=form + activations)
        self.versions = {"switchglu": __version__}
        self._source, self._job = source, job

    def turn(self) -> Iterator[tuple[str, Runs]]:
        model = self._source.load()
        for workload, streams in self._job.workloads.items():
            yield workload, {"fused": time_switchglu(model, self._job, streams, RUNS)}


class LlamaCppTimer:
    """The first turn tries all the settings, and later turns only the quickest."""

    def __init__(self, program: Path, path: Path, job: Job) -> None:
        self._programs, self._job = LlamaCpp(program, path, job, RUNS), job
        self.arm = Arm(engine="llama.cpp", format=GGUF_FORMAT)
        self.versions = self._programs.versions
        self._candidates = {n: self._programs.candidates(n) for n in job.workloads.values()}
        if job.device == "cuda":
            self._candidates[1].append(_CONCURRENT_BRANCHES)

    def turn(self) -> Iterator[tuple[str, Runs]]:
        for workload, streams in self._job.workloads.items():
            runs: Runs = {}
            for settings in self._candidates[streams]:
                runs |= self._try(streams, settings)
            if not runs:
                raise SystemExit(f"llama.cpp has failed at {workload}: its log above says why")
            self._candidates[streams] = [quickest(runs)]
            yield workload, runs

    def _try(self, streams: int, settings: str) -> Runs:
        try:
            return self._programs.time(streams, settings)
        except CalledProcessError as error:
            log.progress(f"The settings {settings} are left out: {error}")
            return {}


class VllmTimer:
    """Stock vLLM starts in the background. Nothing may be timed until `wait` has returned."""

    def __init__(self, layers: int, stack: ExitStack) -> None:
        self.arm = Arm(engine="vLLM", format="compressed-tensors int4 in groups of 64")
        self.versions: dict[str, str] = {}
        config = models.QWEN3_30B | {"num_hidden_layers": layers}
        config["quantization_config"] = models.INT4_WITH_HEAD
        # Start-up then captures no CUDA graphs for batches far larger than the workloads have.
        sequences = max(engine.WORKLOADS.values())
        self._engine = engine.start_stock(config, stack, max_num_seqs=sequences)
        self._settings = f"max_num_seqs={sequences}"

    def wait(self) -> None:
        description = self._engine.call("describe")
        engine.check_routing(description)
        self.versions |= description["versions"]
        self._settings += f", {'+'.join(description['kernels'])}"

    def turn(self) -> Iterator[tuple[str, Runs]]:
        for workload in engine.WORKLOADS:
            rates = [self._engine.rate(workload) for _ in range(1 + RUNS)]
            yield workload, {self._settings: rates[1:]}
