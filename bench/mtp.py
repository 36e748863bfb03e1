"""`python -m bench.mtp`: what a round of MTP drafts costs a seeded model.

Seeded weights have no acceptance rate of their own. At a very high temperature the noise that the
head shares with the model decides every token, so nearly all drafts are accepted, and their tokens
are as different as those of a text.
"""

import argparse
import os
import statistics
import time
from collections import defaultdict

import numpy as np

from switchglu import _core
from switchglu._model import Sampling
from switchglu.cli import options
from switchglu.cli.bench_model import Source

RATES = (0.6, 0.7, 0.8, 0.9)
"""The chance that a token is accepted, once those before it are."""


def time_steps(
    model: _core.Model, speculate: int, context: int, tokens: int
) -> tuple[float, float]:
    """Returns the median seconds of the steps that verify and make `speculate` drafts.

    The second figure is the model's own part of them, if the steps are profiled.
    """
    batcher = _core.Batcher(model, context + tokens + 64, 1, speculate=speculate)
    prompt = np.random.default_rng(0).integers(model.vocab_size, size=context).tolist()
    number = batcher.submit(Sampling(tokens, 100, seed=0, ignore_eos=True).request(prompt))
    while not batcher.step():
        pass

    def profiled() -> float:
        stages = ("attention", "router", "experts", "head")
        return sum(phase[stage] for phase in batcher.profile().values() for stage in stages)

    times = defaultdict(list)
    while batcher.running:
        verified, before, start = len(batcher.draft(number)), profiled(), time.perf_counter()
        batcher.step()
        seconds = time.perf_counter() - start
        times[verified, len(batcher.draft(number))].append((seconds, profiled() - before))
    if not times[speculate, speculate]:
        raise SystemExit(f"no step had {speculate} drafts: give more --tokens")
    whole, own = zip(*times[speculate, speculate], strict=True)
    return statistics.median(whole), statistics.median(own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="qwen3.5-35b-a3b")
    parser.add_argument("--device")
    parser.add_argument("--drafts", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--context", type=int, default=128, help="the prompt's tokens")
    parser.add_argument("--tokens", type=int, default=128, help="of each run")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    device = options.choose_device(arguments.device)
    model = Source(arguments.model, device, with_mtp_head=True).load()

    os.environ["SWITCHGLU_DRAFT_COST"] = "0"  # so that it never backs off
    rounds, verifying = defaultdict(list), defaultdict(list)
    for drafts in [0, *arguments.drafts] * arguments.runs:
        rounds[drafts].append(time_steps(model, drafts, arguments.context, arguments.tokens)[0])
        with options.variable("SWITCHGLU_PROFILE", "1"):
            verifying[drafts].append(
                time_steps(model, drafts, arguments.context, arguments.tokens)[1]
            )

    plain = statistics.median(rounds[0])
    print(f"{_core.machine_name(device)}: {1 / plain:,.1f} tokens a second without drafts\n")
    print("| Drafts | Verifying | Whole round |", *(f"If {rate:.0%} |" for rate in RATES))
    print("| ---: " * (3 + len(RATES)) + "|")
    for drafts in arguments.drafts:
        whole = statistics.median(rounds[drafts]) / plain
        part = statistics.median(verifying[drafts]) / statistics.median(verifying[0])
        gains = [sum(rate**count for count in range(drafts + 1)) / whole for rate in RATES]
        print(f"| {drafts} |", *(f"{value:.2f} |" for value in [part, whole, *gains]))


if __name__ == "__main__":
    main()
