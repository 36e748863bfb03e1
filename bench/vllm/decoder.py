"""`python -m bench.vllm.decoder`: switchglu's own decoder beside stock vLLM, timed in turns."""

import argparse
from contextlib import ExitStack

from switchglu.cli.bench_model import Settings, Source, Workload

from ..report import print_header, print_row
from ..workloads import PROMPT
from .engine import NEW_TOKENS, Engine, start_stock
from .models import DECODER_MODELS

# vLLM refuses to start unless its cache has a recurrent state for each sequence. Decoding does not
# use the delta-net's prefill kernel, whose default takes minutes to compile.
SETTINGS = {"max_num_seqs": 8, "gdn_prefill_backend": "triton"}


def compare(name: str, engine: Engine, rounds: int) -> None:
    settings = Settings(max_tokens=1 + NEW_TOKENS, ignore_eos=True)
    workload = Workload(Source(name, "cuda").load(), settings, streams=1, prompt=PROMPT)
    batcher = workload.batcher("fused")
    theirs, ours = [], []
    for _ in range(1 + rounds):
        theirs.append(engine.rate("1 stream"))
        _, rate = workload.run(batcher, settings.max_tokens)
        assert rate is not None  # End tokens are ignored.
        ours.append(rate)
    print_row(name, theirs[1:], ours[1:], ",.0f")  # The first turn warms up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=DECODER_MODELS, default=list(DECODER_MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each engine")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    print_header("One stream (tokens/s)", "vLLM")
    for name in arguments.models:
        with ExitStack() as stack:
            compare(name, start_stock(DECODER_MODELS[name], stack, **SETTINGS), arguments.rounds)


if __name__ == "__main__":
    main()
