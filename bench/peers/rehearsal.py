"""Tries each peer in a process of its own before the run.

A faulting kernel ruins its process's CUDA context, and a stuck one never returns, so only a
rehearsal can keep such a peer from ending the run. It also leaves the peers' kernels in their
caches, compiled side by side.
"""

import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from switchglu.cli.shapes import Shape

from . import log
from .arms import PEERS
from .arms.arm import Arm
from .trial import Trial
from .workload import Inputs, Workload, draw_calls

# An upper estimate of a rehearsal's memory, in bytes for each of the layer's weights.
_BYTES_PER_WEIGHT = 3.5


def rehearse(peers: list[str], workload: Workload, timeout: float) -> dict[str, str]:
    """The reason for each peer that cannot take part."""
    at_once = 1
    if workload.device == "cuda":
        shape = workload.shape
        each = _BYTES_PER_WEIGHT * 3 * shape.experts * shape.hidden_size * shape.intermediate_size
        at_once = max(1, int(torch.cuda.get_device_properties(0).total_memory // each))
    with ThreadPoolExecutor(at_once) as pool:
        reasons = pool.map(lambda name: _in_child(name, workload, timeout), peers)
    return {name: reason for name, reason in zip(peers, reasons, strict=True) if reason}


def _in_child(name: str, workload: Workload, timeout: float) -> str | None:
    log.progress(f"Rehearsing {name}")
    command = [sys.executable, "-m", __name__, name, json.dumps(dataclasses.asdict(workload))]
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    reason = None
    try:
        child = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        reason = f"its rehearsal took more than {timeout:g} s"
    else:
        sys.stderr.write(child.stdout)  # Some peers print their compiler's errors there.
        if child.returncode == 1 and child.stdout.strip():
            reason = child.stdout.strip().splitlines()[-1]
        elif child.returncode != 0:
            reason = f"its rehearsal ended with status {child.returncode}"
    log.progress(f"Rehearsed {name}: {reason or 'it takes part'}")
    return reason


def _compile_side_by_side(arm: Arm, calls: dict[int, list[Inputs]]) -> None:
    """A first call compiles. Its exception is left in the future: the trial meets it again."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for tokens, (inputs, _) in calls.items():
            for stage in arm.variants(tokens).values():
                pool.submit(stage(inputs, 0))


def _perform(name: str, workload: Workload) -> None:
    """Raises if the peer cannot load or ruins the context. The run records any lesser failure."""
    arm = PEERS[name].load(workload)
    calls = {tokens: draw_calls(workload, tokens, 1, turn=1)[:2] for tokens in workload.tokens}
    if workload.device == "cuda":  # ggml's calls share a buffer, and have nothing to compile.
        _compile_side_by_side(arm, calls)
    for tokens in workload.tokens:
        results = Trial({name: arm}, calls[tokens]).results
        verdicts = (f"{r['variant']}: {r['reason'] or format(r['error'], '.1e')}" for r in results)
        print(f"{name}, tokens {tokens}, errors: {'; '.join(verdicts)}", file=sys.stderr)
        if workload.device == "cuda":
            torch.cuda.synchronize()


def _main(name: str, encoded: str) -> int:
    fields = json.loads(encoded)
    try:
        _perform(name, Workload(**fields | {"shape": Shape(**fields["shape"]), "cold_bytes": 1}))
    except Exception as error:
        print(log.failure(name, error), flush=True)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
