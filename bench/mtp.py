"""`python -m bench.mtp`: what a round of MTP drafts costs a seeded model, and what rejections do.

Seeded weights have no acceptance rate of their own. At a very high temperature the noise that the
head shares with the model decides every token, so nearly all drafts are accepted, and their tokens
are as different as those of a text. For the same reason the answer hardly depends on the prompt. So
the prompt holds the answer, and drafts that are looked up there give the cost of verifying alone.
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


def decode(
    model: _core.Model, prompt: list[int], tokens: int, speculate: int
) -> tuple[list[int], float]:
    """Returns the tokens, and the median seconds of a step that verifies and makes a full draft."""
    batcher = _core.Batcher(model, len(prompt) + tokens + 64, 1, speculate=speculate)
    number = batcher.submit(Sampling(tokens, 100, seed=0, ignore_eos=True).request(prompt))
    while not (outputs := batcher.step()):
        pass
    times = []
    while batcher.running:
        verified, start = len(batcher.draft(number)), time.perf_counter()
        outputs += batcher.step()
        seconds = time.perf_counter() - start
        if verified == len(batcher.draft(number)) == speculate:
            times.append(seconds)
    if not times:
        raise SystemExit(f"no step had {speculate} drafts: give more --tokens")
    return [token for _, token, _ in outputs], statistics.median(times)


def seconds_for(model: _core.Model, prompt: list[int], sampling: Sampling, speculate: int) -> float:
    """Returns the time from the first new token to the last."""
    batcher = _core.Batcher(model, len(prompt) + sampling.max_tokens + 64, 1, speculate=speculate)
    for _ in range(2):  # The first turn captures the CUDA graphs.
        batcher.submit(sampling.request(prompt))
        while not batcher.step():
            pass
        start = time.perf_counter()
        while batcher.running:
            batcher.step()
    return time.perf_counter() - start


def report_backing_off(model: _core.Model, prompt: list[int], tokens: int, runs: int) -> None:
    """Among a few tokens, matches abound and no draft is better than chance."""
    few = dict.fromkeys(range(16), 100.0)
    for name, mtp, temperature in (("The MTP head", "1", 0), ("Prompt lookup", "0", 5)):
        sampling = Sampling(tokens, temperature, seed=0, ignore_eos=True, logit_bias=few)
        with options.variable("SWITCHGLU_MTP", mtp):
            ratio = statistics.median(
                seconds_for(model, prompt, sampling, 3) / seconds_for(model, prompt, sampling, 0)
                for _ in range(runs)
            )
        print(f"{name}, with drafts that are rejected: {ratio:.3f} times as long as without")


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

    prompt = np.random.default_rng(0).integers(model.vocab_size, size=arguments.context).tolist()
    report_backing_off(model, prompt, 4 * arguments.tokens, arguments.runs)

    os.environ["SWITCHGLU_DRAFT_COST"] = "0"  # so that it never backs off
    answer = decode(model, prompt, arguments.tokens, 0)[0]
    prompt = answer + prompt[len(answer) :]
    rounds, verifying = defaultdict(list), defaultdict(list)
    for drafts in [0, *arguments.drafts] * arguments.runs:
        rounds[drafts].append(decode(model, prompt, arguments.tokens, drafts)[1])
        with options.variable("SWITCHGLU_MTP", "0"):
            verifying[drafts].append(decode(model, prompt, arguments.tokens, drafts)[1])

    plain = statistics.median(rounds[0])
    print(f"{_core.machine_name(device)}: {1 / plain:,.1f} tokens a second without drafts\n")
    print("| Drafts | Verifying | Whole round |", *(f"If {rate:.0%} |" for rate in RATES))
    print("| ---: " * (3 + len(RATES)) + "|")
    for drafts in arguments.drafts:
        whole = statistics.median(rounds[drafts]) / plain
        part = statistics.median(verifying[drafts]) / plain
        gains = [sum(rate**count for count in range(drafts + 1)) / whole for rate in RATES]
        print(f"| {drafts} |", *(f"{value:.2f} |" for value in [part, whole, *gains]))


if __name__ == "__main__":
    main()
