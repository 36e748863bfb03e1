"""`python -m bench.vllm.decoder`: switchglu's own decoder beside stock vLLM, timed in turns."""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

from switchglu.cli.bench_model import Settings, Source, Workload

from .engine import NEW_TOKENS, PREFILL, PROMPT, Engine
from .models import DECODER_MODELS
from .report import print_header, print_row

# vLLM refuses to start unless its cache has a recurrent state for each sequence.
MAX_SEQUENCES = 8


def start(name: str, stack: ExitStack) -> Engine:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(DECODER_MODELS[name]))
    engine = Engine(folder, plugin="0", max_num_seqs=MAX_SEQUENCES)
    stack.callback(engine.stop)
    return engine


def compare(name: str, engine: Engine, rounds: int) -> None:
    model = Source(name, "cuda").load()
    print_header(name, "vLLM")
    for title, prompt, new_tokens in (
        ("1 stream", PROMPT, 1 + NEW_TOKENS),
        (f"Prefill at {PREFILL:,}", PREFILL, 1),
    ):
        workload = Workload(model, Settings(max_tokens=new_tokens, ignore_eos=True), 1, prompt)
        batcher = workload.batcher("fused")
        theirs, ours = [], []
        for _ in range(1 + rounds):
            theirs.append(engine.rate(title))
            prefill, decode = workload.run(batcher, new_tokens)
            ours.append(decode or prefill)
        print_row(f"{title} (tokens/s)", theirs[1:], ours[1:], ",.0f")  # The first turn warms up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=DECODER_MODELS, default=list(DECODER_MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each engine")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in arguments.models:
        with ExitStack() as stack:
            compare(name, start(name, stack), arguments.rounds)


if __name__ == "__main__":
    main()
