"""Between text and token ids."""

import codecs
import functools
import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from .._files import is_gguf, read_object, read_text
from . import gguf

THINK_TAGS = ("<think>", "</think>")

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Qwen does not mark <think> or <tool_call> as special. OLMoE's added runs of spaces are plain text.
_MARKUP = re.compile(r"<.+>|\[.+\]|\|.+\|")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a printable Latin-1 byte as itself, and the others in turn from U+0100.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE_BYTES, 0x100))
_REPLACEMENT = "\ufffd"


class Tokenizer:
    """A folder's tokenizer.json, or a GGUF file's tokenizer. Any number of threads may use it."""

    def __init__(self, path: Path) -> None:
        if is_gguf(path):
            self._inner, self.config = gguf.read_tokenizer(path)
        else:
            self._inner = _read_tokenizer(path / "tokenizer.json")
            self.config = read_object(path / "tokenizer_config.json")
        self.named = _named_tokens(self.config)  # Such as {"bos_token": "<s>"}.
        # As in transformers, the older file counts only beside a config of the older form.
        if "added_tokens_decoder" not in self.config:
            self.named |= _named_tokens(read_object(path / "special_tokens_map.json"))

        self._add_listed(self.config.get("added_tokens_decoder"))
        self._added = self._inner.get_added_tokens_decoder()
        # The tokens that give a conversation its structure, which only a template may write.
        self.control: dict[int, str] = {
            number: token.content
            for number, token in self._added.items()
            if token.special
            or token.content in self.named.values()
            or _MARKUP.fullmatch(token.content)
        }
        self.eos_id = self.find(self.named["eos_token"]) if "eos_token" in self.named else None
        self._plain, self._aliases, self._from_plain = self._without_control_tokens()

    @functools.cached_property
    def letter(self) -> list[int]:
        """The previous token decides whether a leading space is kept. This can stand for it."""
        return self.encode("a")

    def _add_listed(self, listed: object) -> None:
        """Adds the tokens that only tokenizer_config.json lists, as transformers does."""
        known = {token.content for token in self._inner.get_added_tokens_decoder().values()}
        entries = listed if isinstance(listed, dict) else {}
        for number in sorted(entries, key=lambda text: (len(text), text)):
            entry = entries[number]
            content = entry.get("content") if isinstance(entry, dict) else None
            if isinstance(content, str) and content not in known:
                flags = {name: bool(entry[name]) for name in _FLAGS if name in entry}
                self._inner.add_tokens([tokenizers.AddedToken(content, **flags)])

    def _without_control_tokens(
        self,
    ) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """Builds a second tokenizer on the same vocabulary, in which control tokens have aliases.

        Also returns each control token's alias, and a map from its added tokens' ids to ours.
        """
        plain = tokenizers.Tokenizer(self._inner.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if (component := getattr(self._inner, stage)) is not None:
                setattr(plain, stage, component)
        secret = secrets.token_hex(16)
        aliases = {text: f"<{secret}:{number}>" for number, text in self.control.items()}
        added = {
            number: tokenizers.AddedToken(
                aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            if number in self.control
            else token
            for number, token in self._added.items()
        }
        plain.add_tokens(list(added.values()))
        ids = {token.content: n for n, token in plain.get_added_tokens_decoder().items()}
        return plain, aliases, {ids[token.content]: n for n, token in added.items()}

    def find(self, token: str) -> int | None:
        number: int | None = self._inner.token_to_id(token)
        return number

    @property
    def size(self) -> int:
        """It is one more than the last id."""
        return int(max(self._inner.get_vocab().values())) + 1

    def to_json(self) -> str:
        """Gives a tokenizer.json in which the control tokens are the special ones."""
        whole = json.loads(self._inner.to_str())
        for token in whole["added_tokens"]:
            token["special"] = token["id"] in self.control
        return json.dumps(whole)

    def bytes_of(self, token: int) -> bytes:
        """Gives a token's text as it is after another."""
        if not isinstance(piece := self.piece(token), str):
            return piece or b""
        letter = self.letter
        return self.decode([*letter, token])[len(self.decode(letter)) :].encode()

    def shares_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether one's tokens have the same ids in the other, which may have a few more."""
        ours, theirs = self._inner.get_vocab().items(), other._inner.get_vocab().items()
        return bool(ours <= theirs or theirs <= ours)

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        """Text that spells a control token becomes that token."""
        return _encode(self._inner, text, add_special)

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Takes text and control tokens in turn, as `re.split` gives them. The text stays text.

        The parts are encoded in one call, since a tokenizer may treat the first one differently.
        """
        text = "".join(self._aliases[part] if n % 2 else part for n, part in enumerate(parts))
        ids = [self._from_plain.get(number, number) for number in _encode(self._plain, text, False)]
        if sum(number in self.control for number in ids) > len(parts) // 2:
            raise ValueError("the tokenizer cannot encode the prompt without a control token")
        return ids

    def decode(self, ids: list[int]) -> str:
        """An id that the tokenizer lacks, as in a padded vocabulary, has no text."""
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def piece(self, token: int) -> str | bytes | None:
        """Gives a token's spelling, or its bytes if they are not whole characters."""
        name: str | None = self._inner.id_to_token(token)
        if name is None or _REPLACEMENT not in self.decode([token]):
            return name
        if byte := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(byte[1])
        if token in self._added or _REPLACEMENT in name:
            return name.encode()
        return name.translate(_TO_LATIN_1).encode("latin-1", "replace")


class Detokenizer:
    """Gives text as its tokens come, in whole characters and at a constant cost for each token."""

    def __init__(self, tokenizer: Tokenizer, *, continues: bool) -> None:
        self._tokenizer = tokenizer
        self._letter = tokenizer.letter
        self._previous = self._letter if continues else []
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        piece = self._tokenizer.piece(token)
        if piece is None:
            return ""
        if isinstance(piece, bytes):
            self._previous = self._letter
            return self._utf8.decode(piece)
        start = len(self._tokenizer.decode(self._previous))
        text = self._tokenizer.decode([*self._previous, token])[start:]
        self._previous = [token]
        return self.flush() + text

    def flush(self) -> str:
        """Gives U+FFFD for a character that was left unfinished."""
        return self._utf8.decode(b"", final=True)


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist: text needs the model's tokenizer")
    source = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path} is not a tokenizer: {error}") from error
    # A file keeps these settings from whatever its maker encoded last.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt holds {text[error.start]!a}: expected UTF-8") from None
    try:
        # Unlike `encode`, this releases the GIL.
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special)
    except Exception as error:
        raise ValueError(f"the tokenizer cannot encode the prompt: {error}") from error
    return list(encoding.ids)


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    entries = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        entries |= extra
    texts = {n: v.get("content") if isinstance(v, dict) else v for n, v in entries.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
