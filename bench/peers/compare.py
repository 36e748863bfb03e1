"""The run itself: every arm and the floor, in one process."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import torch

from switchglu import _core

from . import log
from .arms import PEERS, ours, versions
from .arms.arm import Arm
from .floor import Floor
from .report import FUSED, FUSED_AGAIN, UNFUSED, ArmInfo, Report, Row, microseconds, seconds_of
from .trial import Trial
from .workload import Workload, draw_calls

_OUR_LABELS = {FUSED: "switchglu", FUSED_AGAIN: "switchglu, again", UNFUSED: "switchglu, unfused"}
_COLD_CALL = 300e6
"""A CPU's call that reads so many bytes is long and cold enough to be a sample of its own."""
# On a CPU, float64 for every expert would take longer than the timing.
_CHECKED_TOKENS = {"cpu": 2, "cuda": 0}


def compare(
    workload: Workload, peers: list[str], skipped: Mapping[str, str], seconds: float
) -> Iterator[Report]:
    """Yields the report so far after each token count. `skipped` has reasons, by peer."""
    torch.set_num_threads(_core.cpu_threads())  # The peers follow PyTorch.
    log.progress("Loading switchglu")
    arms = ours.load(workload)
    floor = Floor(workload, arms[FUSED].weights)
    infos = {name: _info(_OUR_LABELS[name], ["switchglu"], arms[name], None) for name in arms}
    for name in peers:
        peer, reason = PEERS[name], skipped.get(name)
        if reason is None:
            log.progress(f"Loading {name}")
            try:
                arms[name] = peer.load(workload)
            except Exception as error:
                reason = log.failure(name, error)
        infos[name] = _info(peer.label, peer.packages, arms.get(name), reason)

    on_gpu = workload.device == "cuda"
    report = Report(
        name=workload.name,
        shape=dataclasses.asdict(workload.shape),
        weights=workload.describe_weights(),
        routing="skewed" if workload.skewed else "uniform",
        dtype=workload.dtype,
        machine=torch.cuda.get_device_name() if on_gpu else _core.machine_name("cpu"),
        versions=versions(["torch", "triton"]) | ({"cuda": torch.version.cuda} if on_gpu else {}),
        flop_rate=floor.flop_rate,
        arms=infos,
        rows=[],
    )
    for tokens in workload.tokens:
        row = _measure(workload, arms, floor, tokens, seconds)
        report["rows"].append(row)
        times = {"floor": row["floor"]["seconds"]} | {name: seconds_of(row, name) for name in arms}
        cells = (f"{name} {microseconds(time) if time else 'none'}" for name, time in times.items())
        log.progress(f"Tokens {tokens}, in us: {', '.join(cells)}")
        yield report


def _info(label: str, packages: list[str], arm: Arm | None, skipped: str | None) -> ArmInfo:
    return {
        "label": label,
        "format": arm.weights.format.value if arm else None,
        "packages": versions(packages),
        "features": arm.features if arm else None,
        "skipped": skipped,
    }


def _measure(
    workload: Workload, arms: Mapping[str, Arm], floor: Floor, tokens: int, seconds: float
) -> Row:
    turn = math.lcm(len(floor.copies), *(arm.copies for arm in arms.values()))
    calls = draw_calls(workload, tokens, floor.expert_bytes, turn)
    if workload.device == "cpu" and calls[0].experts_touched() * floor.expert_bytes > _COLD_CALL:
        calls = calls[:1]
    trial = Trial(arms, calls, _CHECKED_TOKENS[workload.device])
    read_seconds = min(trial.time(floor.timers(calls), seconds))
    return {
        "tokens": tokens,
        "calls": len(calls),
        "floor": floor.result(tokens, read_seconds),
        "results": trial.results,
    }
