"""Sets an answer's calls of tools apart from its words, as the text comes."""

import re
from typing import Any

from .call_syntax import Syntax, read_arguments
from .marks import any_of
from .schemas import is_bare_string, takes_any_names
from .tokenizer import Tokenizer
from .tools import JSON, AnswerForm, ToolCall, typed


class CallFinder:
    """Where an opening is a token, text that spells it is text. A block that does not parse is
    words too, so nothing is lost. White space around the blocks is dropped.
    """

    def __init__(self, syntax: Syntax, form: AnswerForm, tokenizer: Tokenizer) -> None:
        self._syntax, self._form = syntax, form
        self._tools = {tool.name: tool for tool in form.tools}
        self.openings = {
            n: name for n, name in tokenizer.control.items() if name in syntax.openings
        }
        self._spelled = [name for name in syntax.openings if name not in self.openings.values()]
        self._find_spelled = any_of(self._spelled)
        self._held = ""  # White space, and what may be the start of an opening.
        self._opening: str | None = None  # With the white space before it, while a block is open.
        self._block = ""
        self._follows_call = False
        self.calls: list[ToolCall] = []

    @property
    def is_done(self) -> bool:
        return bool(self.calls) and self._form.calls_once

    def add(self, text: str) -> str:
        """Gives the words."""
        words = ""
        while text and not self.is_done:
            if self._opening is not None:
                text = self._add_to_block(text)
                continue
            text, self._held = self._held + text, ""
            found = self._find_spelled.search(text)
            end = found.start() if found else self._start_of_opening(text)
            kept = len(text[:end].rstrip())
            words += text[:kept]
            self._follows_call &= kept == 0
            if not found:
                self._held = text[kept:]
                break
            self._opening, text = text[kept : found.end()], text[found.end() :]
        return words

    def open(self, token: int) -> str:
        """Takes one of `openings`. Gives any words that it held."""
        if self._opening is not None:
            if not self._is_broken():
                return self.add(self.openings[token])  # An argument has it.
            self._held, self._block, self._follows_call = self._opening + self._block, "", False
        words = self._held.rstrip()
        self._opening, self._held = self._held[len(words) :] + self.openings[token], ""
        return words

    def take_message(self, name: str, text: str) -> bool:
        """Takes a message to a tool, unless it is no call."""
        try:
            self._keep([ToolCall(name, read_arguments(text))])
        except (ValueError, RecursionError):
            return False
        return True

    def flush(self, is_cut_off: bool) -> str:
        """A model may end its reply in the place of a closing."""
        if self._opening is None:
            return "" if self._follows_call else self._held
        opening = self._opening
        may_end = self._syntax.closing is None or not is_cut_off
        return "" if may_end and self._close(self._block) else opening + self._block

    def _is_broken(self) -> bool:
        """Whether the open block has ended without parsing, or has not begun as a call does."""
        closing, block = self._syntax.closing, self._block.strip()
        has_ended = closing is not None and block.endswith(closing)
        return has_ended or not self._syntax.begins_call(block)

    def _add_to_block(self, text: str) -> str:
        """Gives what follows the block."""
        closing, start = self._syntax.closing, len(self._block)
        self._block += text
        if closing is None:
            return ""
        # An argument may spell the closing, and the block then does not parse yet.
        block, earliest = self._block, max(start - len(closing) + 1, 0)
        for found in re.compile(re.escape(closing)).finditer(block, earliest):
            if self._close(block[: found.start()]):
                return block[found.end() :]
        return ""

    def _close(self, block: str) -> bool:
        try:
            self._keep(self._syntax.parse(block, self._value_of))
        except (ValueError, RecursionError):
            return False
        self._opening, self._block, self._follows_call = None, "", True
        return True

    def _keep(self, calls: list[ToolCall]) -> None:
        self.calls += calls[:1] if self._form.calls_once else calls

    def _start_of_opening(self, text: str) -> int:
        starts = (
            len(text) - n
            for name in self._spelled
            for n in range(1, len(name))
            if text.endswith(name[:n])
        )
        return min(starts, default=len(text))

    def _value_of(self, name: str, parameter: str, text: str) -> Any:
        if (tool := self._tools.get(name)) is None:
            return typed(text, set())
        is_bare = takes_any_names(tool) or is_bare_string(tool.schema_of(parameter), tool.is_strict)
        if self._form.is_constrained and not is_bare:
            return JSON.decode(text)  # The grammar has put even a string in quotes.
        return typed(text, tool.types_of(parameter))
