"""Runs of calls as CUDA graphs, and the medians of timers that take turns."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .arms.arm import Call

MIN_SAMPLES = 5
MAX_SAMPLES = 41

Timer = Callable[[], float]
"""Does its work once, and returns the seconds that it took."""


class Run:
    """A timer of some calls. `output` is what the last of them gave when last timed."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self._graph = None
        self.output = calls[-1]()  # Kernels are compiled and loaded now, outside the capture.
        if self.output.is_cuda:
            self._graph = torch.cuda.CUDAGraph()
            # The outer scope restores the stream, which a failed capture leaves changed.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self._graph):
                self._call_all()
        self.output.fill_(torch.nan)

    def __call__(self) -> float:
        if self._graph is None:
            began = time.perf_counter()
            self._call_all()
            return time.perf_counter() - began
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # It keeps the card busy while the host enqueues the timed one.
        start.record()
        self._graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3

    def _call_all(self) -> None:
        for call in self._calls[:-1]:
            call()
        self.output = self._calls[-1]()


@dataclass(frozen=True)
class Summary:
    median: float
    spread: float
    """The interquartile range over the median."""


def time_in_turns(timers: Sequence[Timer], seconds: float) -> list[Summary]:
    """Samples each in turn until they have used `seconds`, within the bounds on their number."""
    for timer in timers:
        timer()
    turns: list[list[float]] = []
    while len(turns) < MIN_SAMPLES or (len(turns) < MAX_SAMPLES and sum(map(sum, turns)) < seconds):
        turns.append([timer() for timer in timers])
    return [_summarize(sorted(times)) for times in zip(*turns, strict=True)]


def _summarize(times: list[float]) -> Summary:
    n = len(times)
    return Summary(times[n // 2], (times[3 * n // 4] - times[n // 4]) / times[n // 2])
