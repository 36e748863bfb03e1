"""`python -m bench.speculation`: a trained model's decoding, with and without prompt lookup."""

import argparse
import time
from contextlib import closing

from switchglu import _core
from switchglu._hub import find_model
from switchglu._model import Generation, Sampling
from switchglu.cli.bench_model import Source
from switchglu.cli.options import choose_device
from switchglu.text import Prompter

from .report import print_header, print_row

FILE = '''import json
from pathlib import Path


def read_orders(path):
    """Reads one order from each line."""
    lines = Path(path).read_text().splitlines()
    return [json.loads(line) for line in lines if line.strip()]


def total(order):
    """Adds up the items, less any discount."""
    price = sum(item["price"] * item["count"] for item in order["items"])
    return round(price * (1 - order.get("discount", 0)), 2)


def by_customer(orders):
    """Groups the orders by their customer's name."""
    groups = {}
    for order in orders:
        groups.setdefault(order["customer"], []).append(order)
    return groups


def report(path):
    for name, orders in sorted(by_customer(read_orders(path)).items()):
        print(name, len(orders), sum(total(order) for order in orders))
'''
EDIT = "Rename `total` to `order_total`, and print the whole file."
TASKS = {
    "Editing a file": f"{EDIT}\n\n```python\n{FILE}```",
    "Writing a story": "Write a long story about a lighthouse keeper.",
}
NEW_TOKENS = 256


def decode(model: _core.Model, prompt: list[int], speculate: int) -> tuple[list[int], float]:
    """Gives the new tokens, and the rate of those after the first."""
    tokens, times = [], []
    for token, _ in Generation(model, prompt, Sampling(NEW_TOKENS, temperature=0), speculate):
        tokens.append(token)
        times.append(time.perf_counter())
    return tokens, (len(tokens) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device")
    parser.add_argument("--bits", type=int)
    parser.add_argument("--speculate", type=int, default=7)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    model = Source(arguments.model, device, bits=arguments.bits).load()

    print_header(f"Tokens a second on {_core.machine_name(device)}", "Without drafts")
    with closing(Prompter(find_model(arguments.model))) as prompter:
        for name, task in TASKS.items():
            prompt = prompter.chat([{"role": "user", "content": task}]).ids
            runs = [decode(model, prompt, n) for n in (0, arguments.speculate) * arguments.runs]
            rates = [rate for _, rate in runs]
            remark = "" if runs[0][0] == runs[1][0] else ", where the texts differ"
            print_row(name + remark, rates[::2], rates[1::2], ",.1f")


if __name__ == "__main__":
    main()
