"""Times runs of calls, as CUDA graphs on a GPU."""

import time
from collections.abc import Sequence

import torch

from .arms.arm import Call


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
