"""Every variant of some arms at one token count: captured, checked, and then timed."""

import math
from collections.abc import Mapping, Sequence

import torch

from ..timing import Timer, time_in_turns
from . import log
from .arms.arm import Arm, Stage, TimedCalls
from .reference import expected_output, relative_errors
from .report import Result
from .timing import Run
from .weights import Format
from .workload import Inputs

# One token's error may be this many times the bound on the batch's.
_TOKEN_SLACK = 3


class Trial:
    def __init__(self, arms: Mapping[str, Arm], calls: list[Inputs], checked: int = 0) -> None:
        """`checked` is how many of the last tokens are checked, or 0 for all."""
        self._checked = slice(-checked, None)
        self.results: list[Result] = []
        self._calls = calls
        self._right: list[tuple[Result, TimedCalls, Arm]] = []
        self._expected: dict[Format, torch.Tensor] = {}
        for name, arm in arms.items():
            try:
                variants = arm.variants(len(calls[0].x))
            except Exception as error:
                self._add_result(name, "all")["reason"] = log.failure(name, error)
                continue
            for variant, stage in variants.items():
                self._enter(self._add_result(name, variant), arm, stage)

    def time(self, others: Sequence[Timer], seconds: float) -> list[float]:
        """Times the right variants, in turns with `others`, whose times for one call it returns."""
        runs = [run for _, run, _ in self._right]
        summaries = time_in_turns([*runs, *others], seconds)
        for (result, run, arm), summary in zip(self._right, summaries, strict=False):
            # Again, since a race or a counter left dirty may show only in later replays.
            if self._check(result, run, arm):
                result["seconds"] = summary.median / len(self._calls)
                result["spread"] = summary.spread
        return [summary.median / len(self._calls) for summary in summaries[len(runs) :]]

    def _add_result(self, arm: str, variant: str) -> Result:
        result = Result(
            arm=arm,
            variant=variant,
            status="failed",
            seconds=None,
            spread=None,
            error=None,
            reason=None,
        )
        self.results.append(result)
        return result

    def _enter(self, result: Result, arm: Arm, stage: Stage) -> None:
        try:
            calls = [stage(call, n % arm.copies) for n, call in enumerate(self._calls)]
            run = arm.own_timer(calls) if arm.own_timer else Run(calls)
            run()
            if self._check(result, run, arm):
                self._right.append((result, run, arm))
        except Exception as error:
            result["reason"] = log.failure(f"{result['arm']} ({result['variant']})", error)

    def _check(self, result: Result, run: TimedCalls, arm: Arm) -> bool:
        format = arm.weights.format
        last = self._calls[-1]
        if format not in self._expected:
            inputs = Inputs(*(part[self._checked] for part in (last.x, last.ids, last.scores)))
            self._expected[format] = expected_output(arm.weights, inputs)
        error, worst = relative_errors(run.output[self._checked], self._expected[format])
        is_right = error <= arm.max_error and worst <= _TOKEN_SLACK * arm.max_error
        result["status"] = "ok" if is_right else "wrong"
        result["error"] = error if math.isfinite(error) else None  # JSON has no NaN.
        if not is_right:
            result["reason"] = f"the error is {error:.1e}, and {worst:.1e} in the worst token"
        return is_right
