"""The medians of timers that take turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

MIN_SAMPLES = 5
MAX_SAMPLES = 41

Timer = Callable[[], float]
"""Does its work once, and returns the seconds that it took."""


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
