"""The grammar of a whole reply, in llguidance's dialect of Lark.

The reasoning is part of it, as free text between its markers, so that the constraints begin where
the answer does. A regular expression never matches a control token.
"""

import json
from collections.abc import Iterable

from .call_syntax import HarmonyCalls, JsonCalls, QuotedCalls, Syntax, TaggedCalls
from .marks import any_of
from .reasoning import Harmony, Splitter, ThinkTags
from .schemas import (
    MAX_PROPERTIES,
    for_llguidance,
    is_bare_string,
    split_arguments,
    takes_any_names,
)
from .tokenizer import Tokenizer
from .tools import AnswerForm, Tool

MAX_CHARACTERS = 1 << 20
_TERMINALS = ["TEXT: /(.|\\n)+/", "SPACE: /[ \\n]{1,2}/", "NAME: /[\\w.-]{1,64}/"]
# A model that may write any white space can go on writing it for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def write_grammar(
    form: AnswerForm, syntax: Syntax | None, splitter: Splitter, tokenizer: Tokenizer
) -> str:
    return _Writer(form, tokenizer).write(syntax, splitter)


def _either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class _Writer:
    def __init__(self, form: AnswerForm, tokenizer: Tokenizer) -> None:
        self._form = form
        self._ids = {name: number for number, name in tokenizer.control.items()}
        self._control = any_of(self._ids)
        self._rules: dict[tuple[str, str], str] = {}  # Their names, by their bodies and attributes.
        self._size = 0

    def write(self, syntax: Syntax | None, splitter: Splitter) -> str:
        form = self._form
        words = "TEXT?" if form.schema is None else self._json(form.schema)
        if isinstance(splitter, Harmony):
            start = self._harmony(splitter, words)
        else:
            answers = [] if form.must_call else [words]
            if syntax is not None and form.callable_tools:
                answers.append(self._blocks(syntax))
            start = f"{self._reasoning(splitter)} {_either(answers)}"
        rules = (f"{name}{attributes}: {body}" for (body, attributes), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, *_TERMINALS])

    def _rule(self, body: str, attributes: str = "") -> str:
        self._size += len(body)
        if self._size > MAX_CHARACTERS:
            raise ValueError(f"the schemas make a grammar of more than {MAX_CHARACTERS} characters")
        return self._rules.setdefault((body, attributes), f"r{len(self._rules)}")

    def _json(self, schema: object, is_strict: bool = True) -> str:
        if not isinstance(schema, dict | bool):
            raise ValueError(f"a schema is {schema!r:.100}: expected an object")
        style = _STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        whole = for_llguidance(schema) if isinstance(schema, dict) else {"allOf": [schema]}
        return self._rule(f"%json {json.dumps(whole | {'x-guidance': style})}")

    def _plain(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def _spelled(self, text: str, name: str = "") -> str:
        """Spells the model's own markup, with its control tokens. `name` replaces {}, as text."""
        parts = enumerate(self._control.split(text))
        return " ".join(
            f"<[{self._ids[part]}]>" if n % 2 else self._plain(part.replace("{}", name))
            for n, part in parts
        )

    def _text_until(self, end: str) -> str:
        """Any text, and then the markup `end`."""
        first = end.strip()
        if first in self._ids:
            return f"TEXT? {self._spelled(end)}"
        lazy = self._rule(f"/(.|\\n)*/ {self._plain(first)}", "[lazy]")
        return f"{lazy} {self._plain(end.partition(first)[2])}"

    def _reasoning(self, splitter: Splitter) -> str:
        if not isinstance(splitter, ThinkTags):
            return ""
        opening, closing = splitter.markers
        rest = f"TEXT? <[{closing}]> SPACE?"
        if splitter.is_reasoning:
            return rest
        return f"(SPACE? <[{opening}]> {rest})?" if splitter.may_open else "SPACE?"

    def _harmony(self, splitter: Harmony, words: str) -> str:
        thought = f"TEXT? {self._spelled('<|end|><|start|>assistant')}"
        if splitter.is_in_message and not splitter.is_reasoning:
            if self._form.must_call:
                raise ValueError(
                    "the chat template opens the final message, so no tool can be called"
                )
            return words
        answers = (
            []
            if self._form.must_call
            else [f"{self._spelled('<|channel|>final<|message|>')} {words}"]
        )
        header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
        answers += [
            f"{self._spelled(header, tool.name)} {self._arguments(tool)}"
            for tool in self._form.callable_tools
        ]
        if not splitter.is_in_message:
            thought = f"({self._spelled('<|channel|>analysis<|message|>')} {thought})?"
        return f"{thought} {_either(answers)}"

    def _blocks(self, syntax: Syntax) -> str:
        form = self._form
        call = self._rule(_either(self._call(syntax, tool) for tool in form.callable_tools))
        is_list = isinstance(syntax, JsonCalls) and syntax.closing is None
        shares_block = is_list or (isinstance(syntax, TaggedCalls) and syntax.holds_several)
        several = f"{call} ({'/, ?/' * is_list} {call})*"
        body = several if shares_block and not form.calls_once else call
        if is_list:
            body = f'SPACE? "[" {body} "]"'
        elif isinstance(syntax, JsonCalls):
            body = f'"\\n" {body} "\\n"'
        elif isinstance(syntax, TaggedCalls):
            body = f"{self._plain(syntax.start)} {body}"
        body = self._rule(f"{body} {self._spelled(syntax.closing or '')}")

        opening = _either(map(self._spelled, syntax.openings))
        has_words = not form.must_call and form.schema is None
        first = _either(map(self._text_until, syntax.openings)) if has_words else opening
        later = "" if shares_block or form.calls_once else f"(SPACE? {opening} {body})*"
        return f"{first} {body} {later}"

    def _arguments(self, tool: Tool) -> str:
        return self._json(tool.parameters | {"type": "object"}, tool.is_strict)

    def _call(self, syntax: Syntax, tool: Tool) -> str:
        if isinstance(syntax, TaggedCalls):
            arguments = self._listed(tool, syntax.argument, syntax.argument, "")
            before, after = (self._spelled(part, tool.name) for part in syntax.call)
            return f"{before} {arguments} {after}"
        if isinstance(syntax, QuotedCalls):
            arguments = self._listed(tool, ("{}:" + syntax.quote, syntax.quote), ("{}:", ""), '","')
            return f'{self._plain(f"call:{tool.name}{{")} {arguments} "}}"'
        assert not isinstance(syntax, HarmonyCalls)
        head = self._plain(f'{{"name": "{tool.name}", "arguments": ')
        return f'{head} {self._arguments(tool)} "}}"'

    def _listed(
        self, tool: Tool, around_text: tuple[str, str], around_json: tuple[str, str], separator: str
    ) -> str:
        """The arguments in the schema's order, each with the markup before and after it."""
        arguments: list[tuple[str, bool]] = []
        parameters = split_arguments(tool)
        if takes_any_names(tool):
            return self._unlisted(around_text, around_json, separator)
        for name, schema, is_required in parameters:
            is_bare = is_bare_string(schema, tool.is_strict)
            before, after = around_text if is_bare else around_json
            if not is_bare:
                value = f"{self._json(schema, tool.is_strict)} {self._spelled(after)}"
            elif "enum" in schema:
                value = _either(self._spelled("{}" + after, each) for each in schema["enum"])
            else:
                value = self._text_until(after)
            arguments.append((self._rule(f"{self._spelled(before, name)} {value}"), is_required))
        if len(arguments) > MAX_PROPERTIES:
            raise ValueError(
                f"{tool.name} has {len(arguments)} parameters: expected at most {MAX_PROPERTIES}"
            )

        # Any argument may be the first, up to one that is required.
        lists = []
        for number, (first, is_required) in enumerate(arguments):
            later = (
                f"({separator} {rule}){'?' * (not needed)}"
                for rule, needed in arguments[number + 1 :]
            )
            lists.append(" ".join([first, *later]))
            if is_required:
                return self._rule(_either(lists))
        return f"{self._rule(_either(lists))}?" if lists else ""

    def _unlisted(
        self, around_text: tuple[str, str], around_json: tuple[str, str], separator: str
    ) -> str:
        """Any arguments, under any names."""

        def named(before: str) -> str:
            return " NAME ".join(map(self._spelled, before.split("{}")))

        kinds = [f"{named(around_text[0])} {self._text_until(around_text[1])}"]
        if around_json != around_text:
            kinds.append(
                f"{named(around_json[0])} {self._json({})} {self._spelled(around_json[1])}"
            )
        argument = self._rule(_either(kinds))
        return f"({argument} ({separator} {argument})*)?"
