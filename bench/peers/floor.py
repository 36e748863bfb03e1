"""The floor of `switchglu bench`, for the routings that the arms are given."""

import torch

from switchglu import _core

from ..timing import Timer
from . import report
from .pages import ask_for_huge_pages
from .weights import Projection, Weights
from .workload import Inputs, Workload


class Floor:
    def __init__(self, workload: Workload, weights: Weights[Projection]) -> None:
        shape = self._shape = workload.shape
        self._device = workload.device
        self.weight_bytes = weights.gate_up.stored_bytes + weights.down.stored_bytes
        self.expert_bytes = self.weight_bytes // shape.experts
        self.flop_rate = _core.flop_rate(self._device, workload.dtype)
        self.copies = [
            torch.empty(self.weight_bytes, dtype=torch.uint8, device=self._device)
            for _ in range(workload.copies(self.weight_bytes))
        ]
        for copy in self.copies:
            if not copy.is_cuda:
                ask_for_huge_pages(copy.data_ptr(), copy.nbytes)
            copy.random_()

    def timers(self, calls: list[Inputs]) -> list[Timer]:
        """Each only reads as many bytes as the calls' experts hold. The quickest counts."""
        addresses = [copy.data_ptr() for copy in self.copies]
        call_bytes = [call.experts_touched() * self.expert_bytes for call in calls]
        return _core.read_timers(self._device, addresses, self.weight_bytes, call_bytes)

    def result(self, tokens: int, read_seconds: float) -> report.Floor:
        shape = self._shape
        flops = 2 * 3 * tokens * shape.top_k * shape.hidden_size * shape.intermediate_size
        compute_seconds = flops / self.flop_rate if self.flop_rate else None
        return {
            "seconds": max(read_seconds, compute_seconds or 0),
            "read_seconds": read_seconds,
            "compute_seconds": compute_seconds,
        }
