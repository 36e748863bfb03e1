"""What `generate` and `chat` share: the options for sampling, and showing an answer."""

import re
from typing import Annotated

import typer

from . import options, terminal

# All of C0 and C1 but tab and line feed. `terminal.printable` would also break up emoji.
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DEFAULT = "the model's"

MaxTokensOption = Annotated[
    int,
    typer.Option("--max-tokens", "-n", min=1, max=options.MAX_TOKENS, help="New ones at most."),
]
TemperatureOption = Annotated[
    float | None,
    typer.Option("--temperature", "-t", min=0, max=100, help="0 is greedy.", show_default=_DEFAULT),
]
TopKOption = Annotated[
    int | None,
    typer.Option(min=0, help="Keep so many tokens; 0 keeps all.", show_default=_DEFAULT),
]
TopPOption = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Keep this much probability.", show_default=_DEFAULT),
]
MinPOption = Annotated[
    float | None,
    typer.Option(
        min=0, max=1, help="Drop what is below this share of the top.", show_default=_DEFAULT
    ),
]
RepetitionPenaltyOption = Annotated[
    float | None,
    typer.Option(help="Above 1, discourage the tokens so far.", show_default=_DEFAULT),
]
SeedOption = Annotated[int | None, typer.Option(help="For sampling.", show_default="random")]
SystemOption = Annotated[str | None, typer.Option(help="A system message.")]


class Screen:
    """The answer on standard output, and the reasoning on standard error."""

    def __init__(self) -> None:
        self._out = terminal.console().file
        self._aside = terminal.console(stderr=True)
        self._is_reasoning = False

    def show(self, reasoning: str, content: str) -> None:
        if reasoning:
            self._is_reasoning = True
            self._aside.out(_harmless(reasoning), end="", style="dim")
        if content:
            self._end_reasoning()
            print(_harmless(content), end="", file=self._out, flush=True)

    def close(self) -> None:
        self._end_reasoning()
        print(file=self._out, flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            self._aside.out("\n")


def _harmless(text: str) -> str:
    return _CONTROL_CODE.sub(lambda code: terminal.printable(code[0]), text)


def rate(tokens: int, seconds: float) -> str:
    return f"{terminal.plural(tokens, 'token')} at {tokens / seconds:,.1f} tokens/s"
