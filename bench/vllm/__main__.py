"""`python -m bench.vllm`: stock vLLM and the plug-in start side by side, and are timed in turns."""

import argparse
import json
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ..report import print_header, print_row
from .engine import WORKLOADS, Engine, check_routing
from .models import MODELS

PLUGIN = {"stock": "0", "switchglu": "1"}


def start(config: dict[str, Any], stack: ExitStack) -> dict[str, Engine]:
    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for name in PLUGIN:
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config))
    engines = {}
    for name, plugin in PLUGIN.items():
        engines[name] = Engine(root / name, plugin)
        stack.callback(engines[name].stop)
    return engines


def descriptions(engines: dict[str, Engine]) -> dict[str, Any]:
    """Raises `EOFError` as soon as either engine fails, since the other would wait for it."""
    names = {engine.pipe: name for name, engine in engines.items()}
    found = {}
    for engine in engines.values():
        engine.request("describe")
    while names:
        for pipe in wait(list(names)):
            name = names.pop(pipe)  # type: ignore[call-overload]
            found[name] = engines[name].pipe.recv()
    return {name: found[name] for name in engines}


def check(name: str, description: dict[str, Any]) -> None:
    kernels, least, most = (description[key] for key in ("kernels", "least_used", "most_used"))
    print(f"{name}: {', '.join(kernels)}; experts get {least:.2f} to {most:.2f} times their share")
    if (kernels == ["SwitchGLU"]) != (name == "switchglu"):
        raise SystemExit(f"the engine {name} runs the wrong kernels")
    check_routing(description)


def compare(model: str, rounds: int) -> None:
    with ExitStack() as stack:
        engines = start(MODELS[model], stack)
        found = descriptions(engines)
        for name, description in found.items():
            check(name, description)

        print_header(model, "Stock")
        for title, stock in found["stock"]["loading"].items():
            print_row(title, [stock], [found["switchglu"]["loading"][title]], ".2f")
        for workload in WORKLOADS:
            turns = [[each.rate(workload) for each in engines.values()] for _ in range(1 + rounds)]
            stock, ours = map(list, zip(*turns[1:], strict=True))  # The first turn warms up.
            print_row(f"{workload} (tokens/s)", stock, ours, ",.0f")
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3, help="timed turns for each engine")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for model in arguments.models:
        compare(model, arguments.rounds)


if __name__ == "__main__":
    main()
