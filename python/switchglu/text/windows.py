"""A text file as windows of token ids, in memory that does not grow with the file."""

import re
from collections.abc import Iterator
from pathlib import Path

from .tokenizer import Tokenizer

_BLOCK = 1 << 16  # The characters that are encoded at a time.
_SHORTEST = 3  # A token of context, one that predicts, and the one that is predicted.
# No token spans the start of a space between two words.
_BEFORE_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


def read_windows(path: Path, tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
    """The rest after the last whole window is left out, unless it is all that there is.

    Any start token takes the first place of each window, as in llama.cpp.
    """
    start = tokenizer.encode("", add_special=True)[:1]
    ids, is_first = list(start), True
    for piece in _encode_pieces(path, tokenizer):
        ids += piece
        while len(ids) >= length:
            yield start + ids[len(start) : length]
            ids, is_first = ids[length:], False
    if is_first and len(ids) < _SHORTEST:
        raise ValueError(f"{path} has {len(ids)} tokens: expected at least {_SHORTEST}")
    if is_first:
        yield ids


def _encode_pieces(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    # A tokenizer may put a space before a text, so a later piece is encoded after a letter.
    letter = len(tokenizer.encode_parts(["a"]))
    for number, piece in enumerate(_read_pieces(path)):
        is_after_word = number > 0 and piece.startswith(" ")
        ids = tokenizer.encode_parts(["a" + piece if is_after_word else piece])
        yield ids[letter:] if is_after_word else ids


def _read_pieces(path: Path) -> Iterator[str]:
    text = ""
    with path.open(encoding="utf-8-sig") as file:
        try:
            while block := file.read(_BLOCK):
                text += block
                found = _BEFORE_LAST_WORD.match(text)
                cut = found.end() if found else len(text)
                yield text[:cut]
                text = text[cut:]
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8: {error.reason}") from error
    yield text
