"""Marks that follow a request's text through a chat template.

A template gives one string, in which its own text and the request's look alike. Two kinds of mark
tell them apart. Both are runs of digits with a random prefix, which a client cannot guess and which
filters such as `tojson`, `trim` and `upper` leave alone.

- An escape replaces the first character of each control token that the request spells, so that
  neither the template nor the tokenizer takes it for that token.
- A pair of tags encloses each of the request's texts, to show whether the template kept all of it.
"""

import json
import re
import secrets
from collections.abc import Collection

_ESCAPE, _TAG = (str(10**23 + secrets.randbelow(9 * 10**23)) for _ in range(2))
_ESCAPES = re.compile(rf"{_ESCAPE}([0-9]{{7}})")
_TAGS = re.compile(rf"{_TAG}([0-9]{{7}})")


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the longest of the tokens, as a tokenizer does, and captures it."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def escape(text: str, tokens: re.Pattern[str]) -> str:
    if not tokens.search(text):
        return text
    # A lookahead also finds a token that overlaps another.
    return re.sub(rf"(?s)(?={tokens.pattern}).", lambda first: _escape(first[0]), text)


def _escape(character: str) -> str:
    return f"{_ESCAPE}{ord(character):07}"


def tag(text: str, number: int) -> str:
    """The tags go inside the outer white space, which a template may trim."""
    core, mark = text.strip(), f"{_TAG}{number:07}"
    return text.replace(core, mark + core + mark, 1)


def untag(text: str) -> str:
    return _TAGS.sub("", text)


def unmark(text: str) -> str:
    return _ESCAPES.sub(lambda code: chr(int(code[1])), untag(text))


def find_dropped(rendered: str, texts: list[str]) -> list[int]:
    """Gives the numbers of the texts that are not whole between their tags.

    A template may change white space, or write a text as JSON.
    """
    parts = _TAGS.split(rendered)
    numbers, between = parts[1::2], parts[2::2]
    kept = {
        (int(number), _squeeze(text))
        for number, text, following in zip(numbers, between, numbers[1:], strict=False)
        if number == following
    }

    def is_kept(number: int, text: str) -> bool:
        quoted = (json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))
        return (number, _squeeze(text)) in kept or any(
            (number, _squeeze(form)) in kept for form in quoted
        )

    return [number for number, text in enumerate(texts) if not is_kept(number, text.strip())]


def _squeeze(text: str) -> str:
    return "".join(text.split())
