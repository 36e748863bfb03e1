"""Between text and token ids."""

from pathlib import Path
from typing import Any

import tokenizers

from .._files import read_object, read_text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """A folder's tokenizer.json. Any number of threads may use it."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist: text needs the model's tokenizer")
        source = read_text(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is not a tokenizer: {error}") from error
        # A file keeps these settings from whatever its maker encoded last.
        self._inner.no_truncation()
        self._inner.no_padding()

        self.config = read_object(folder / "tokenizer_config.json")
        self.named = _named_tokens(self.config)  # Such as {"bos_token": "<s>"}.
        # As in transformers, the older file counts only beside a config of the older form.
        if "added_tokens_decoder" not in self.config:
            self.named |= _named_tokens(read_object(folder / "special_tokens_map.json"))

        self._add_listed(self.config.get("added_tokens_decoder"))
        added = self._inner.get_added_tokens_decoder()
        self.special: dict[int, str] = {n: t.content for n, t in added.items() if t.special}
        self.eos_id = self.find(self.named["eos_token"]) if "eos_token" in self.named else None

    def _add_listed(self, listed: object) -> None:
        """Adds the tokens that only tokenizer_config.json has, as transformers does."""
        entries = listed if isinstance(listed, dict) else {}
        for number in sorted(entries, key=lambda text: (len(text), text)):
            entry = entries[number]
            content = entry.get("content") if isinstance(entry, dict) else None
            if isinstance(content, str) and self.find(content) is None:
                flags = {name: bool(entry[name]) for name in _FLAGS if name in entry}
                self._inner.add_tokens([tokenizers.AddedToken(content, **flags)])

    def find(self, token: str) -> int | None:
        number: int | None = self._inner.token_to_id(token)
        return number

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt holds {text[error.start]!a}: expected UTF-8") from None
        try:
            # Unlike `encode`, this releases the GIL.
            (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special)
        except Exception as error:
            raise ValueError(f"the tokenizer cannot encode the prompt: {error}") from error
        return list(encoding.ids)

    def decode(self, ids: list[int]) -> str:
        """An id that the tokenizer lacks, as in a padded vocabulary, has no text."""
        return str(self._inner.decode(ids, skip_special_tokens=False))


class Detokenizer:
    """Gives text as its tokens come, in whole characters.

    A token's text depends on the one before it, which decides whether a leading space is kept. So
    the tokens of the last piece are decoded again in front of the new ones.
    """

    def __init__(self, tokenizer: Tokenizer, *, continues: bool) -> None:
        self._decode = tokenizer.decode
        # Any letter stands for the text that is continued, whose last id may be half a character.
        self._before = tokenizer.encode("a") if continues else []
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._peek()
        # An unfinished character decodes as U+FFFD.
        return self._take(text) if text and not text.endswith("\ufffd") else ""

    def flush(self) -> str:
        return self._take(self._peek()) if self._held else ""

    def _peek(self) -> str:
        before, text = self._decode(self._before), self._decode(self._before + self._held)
        # With byte fallback, one bad byte spoils the good ones before it, which have been given.
        return text[len(before) :] if text.startswith(before) else self._decode(self._held)

    def _take(self, text: str) -> str:
        if text:
            self._before = self._held
        self._held = []
        return text


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    entries = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        entries |= extra
    texts = {n: v.get("content") if isinstance(v, dict) else v for n, v in entries.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
