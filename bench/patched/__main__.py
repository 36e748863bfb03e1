"""`python -m bench.patched`: transformers and mlx-lm, before and after `switchglu.patch`."""

import argparse
import importlib

from switchglu.cli.options import parse_counts

from . import LAYERS


def count(text: str) -> int:
    (number,) = counts(text)
    return number


def counts(text: str) -> list[int]:
    return parse_counts("it", text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.patched", description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add(name: str, module: str, function: str, help: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=help)
        command.set_defaults(module=module, function=function)
        command.add_argument("--device", choices=["cpu", "cuda"], help="the GPU if there is one")
        dtypes = ["bfloat16", "float16", "float32"]
        command.add_argument("--dtype", choices=dtypes, default="bfloat16")
        return command

    torch_model = add("transformers", "transformers", "bench_model", "a whole model")
    source = torch_model.add_mutually_exclusive_group()
    source.add_argument("-m", "--model", help="a folder or id; else a random Qwen3-30B-A3B")
    source.add_argument("--layers", type=count, default=LAYERS, help="of that, 1.2 GB each")
    torch_model.add_argument("--static", action="store_true", help="a cache that compiles on a GPU")
    layer = add("mlx-lm", "mlx_lm", "bench_layer", "one 4-bit layer of Qwen3-30B-A3B")
    layer.add_argument("--tokens", type=counts, default=[1, 16], help="separated by commas")
    mlx_model = add("mlx-lm-model", "mlx_lm", "bench_model", "a random 4-bit Qwen3-30B-A3B")
    mlx_model.add_argument("--layers", type=count, default=LAYERS, help="0.35 GB each")
    for model in (torch_model, mlx_model):
        model.add_argument("--prompt", type=count, default=512, help="tokens to read")
        model.add_argument("--decode", type=count, default=32, help="tokens after the first")
        model.add_argument("--runs", type=count, default=3)
    arguments = parser.parse_args()
    # Only the library in question need be installed.
    module = importlib.import_module(f".{arguments.module}", __package__)
    getattr(module, arguments.function)(arguments)


if __name__ == "__main__":
    main()
