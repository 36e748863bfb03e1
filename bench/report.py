"""The tables that the benchmarks print."""

import statistics


def print_header(title: str, theirs: str) -> None:
    print(f"\n| {title} | {theirs} | switchglu | Ratio |\n| --- | ---: | ---: | ---: |")


def print_row(title: str, stock: list[float], ours: list[float], form: str) -> None:
    cells = [
        f"{statistics.median(each):{form}}"
        + (f" ({min(each):{form}} to {max(each):{form}})" if len(each) > 1 else "")
        for each in (stock, ours)
    ]
    ratio = statistics.median(ours) / statistics.median(stock)
    print(f"| {title} | {cells[0]} | {cells[1]} | {ratio:.3f} |", flush=True)
