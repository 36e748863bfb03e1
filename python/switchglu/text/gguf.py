"""The tokenizer that a GGUF file describes. It gives llama.cpp's ids."""

import json
import os
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from .. import _core

_SPACE = "▁"  # SentencePiece's.
_NAMED = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep"}

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(number: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_ENDINGS}|{_BEFORE_WORD}[{letters}]+|{number}|{others}|{_WHITE_SPACE}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{ending}|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITE_SPACE}"


class _Splitting(NamedTuple):
    """What a file leaves to the name in `tokenizer.ggml.pre`."""

    patterns: list[str]  # Each cuts the pieces of the one before.
    ignores_merges: bool = False  # A piece that is a token stays whole.
    adds_start: bool = False


_SPLITTINGS = {
    "dbrx": _Splitting([_by_words(_DIGITS)]),
    "glm4": _Splitting([_by_words(_DIGITS)], ignores_merges=True),
    "gpt-2": _Splitting([_GPT_2]),
    "gpt-4o": _Splitting([_by_case(_DIGITS, f"{_ENDINGS}?")]),
    "llama-bpe": _Splitting([_by_words(_DIGITS)], ignores_merges=True, adds_start=True),
    "minimax-m2": _Splitting([_by_case(_DIGITS, f"{_ENDINGS}?")]),
    "olmo": _Splitting([_GPT_2]),
    "qwen2": _Splitting([_by_words(_DIGIT)]),
    "qwen35": _Splitting([_by_words(_DIGIT, r"\p{L}\p{M}")]),
    "refact": _Splitting([_DIGIT, _GPT_2]),
    "tekken": _Splitting([_by_case(_DIGIT)], ignores_merges=True, adds_start=True),
}


class _TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5  # It pads the vocabulary, and has no text.


class _Vocabulary:
    """The keys under `tokenizer.ggml`, checked as they are read."""

    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        self._path, self._metadata = path, metadata
        self.tokens: list[str] = self.list_of("tokens", str)
        self.types: list[int] = self.list_of("token_type", int, len(self.tokens))
        self.ids = {
            token: number
            for number, token in enumerate(self.tokens)
            if self.types[number] != _TokenType.UNUSED
        }

    def get(self, key: str, default: object = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def refusal(self, key: str, expected: str) -> ValueError:
        _core.gguf_config(os.fsencode(self._path))  # A dense model's own refusal says more.
        found = "missing" if self.get(key) is None else f"{self.get(key)!r:.60}"
        return ValueError(f"{self._path}: tokenizer.ggml.{key} is {found}: expected {expected}")

    def list_of(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or not all(isinstance(each, kind) for each in values):
            raise self.refusal(key, f"a list of {kind.__name__}")
        if length not in (None, len(values)):
            raise self.refusal(key, f"an entry for each of the {length} tokens")
        return values

    def named(self, role: str) -> str | None:
        if (number := self.get(f"{role}_token_id")) is None:
            return None
        if not isinstance(number, int) or not 0 <= number < len(self.tokens):
            raise self.refusal(f"{role}_token_id", f"less than {len(self.tokens)}")
        return self.tokens[number]

    def listed_merges(self) -> list[tuple[str, str]]:
        merges = []
        for merge in self.list_of("merges", str):
            # The first part may itself be a space.
            rest, _, right = merge[1:].partition(" ")
            merges.append((merge[:1] + rest, right))
        return merges

    def merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the pair that makes the best token, and of equals the leftmost."""
        scores = self.list_of("scores", float, len(self.tokens))
        ranked = sorted(
            (-scores[number], -cut, token[:cut], token[cut:])
            for token, number in self.ids.items()
            if self.types[number] == _TokenType.NORMAL
            for cut in range(1, len(token))
            if token[:cut] in self.ids and token[cut:] in self.ids
        )
        return [(left, right) for _, _, left, right in ranked]

    def bpe(self, merges: list[tuple[str, str]], **options: Any) -> tokenizers.Tokenizer:
        try:
            return tokenizers.Tokenizer(models.BPE(self.ids, merges, **options))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{self._path} has no valid tokenizer: {error}") from error


def has_tokenizer(path: Path) -> bool:
    metadata = json.loads(_core.gguf_tokenizer(os.fsencode(path)))
    return metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


def read_tokenizer(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Also returns what tokenizer_config.json would have: named tokens and the chat template."""
    metadata = json.loads(_core.gguf_tokenizer(os.fsencode(path)))
    vocabulary = _Vocabulary(path, metadata)
    match vocabulary.get("model"):
        case "gpt2":
            tokenizer, adds_start = _of_bytes(vocabulary)
        case "llama":
            merges, adds_space = vocabulary.merges_by_score(), vocabulary.get("add_space_prefix")
            tokenizer, adds_start = _of_characters(vocabulary, merges, adds_space != 0), True
        case "gemma4":
            tokenizer, adds_start = _of_characters(vocabulary, vocabulary.listed_merges()), True
        case _:
            raise vocabulary.refusal("model", "gpt2, llama or gemma4")

    added = (_TokenType.UNKNOWN, _TokenType.CONTROL, _TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(token, normalized=False, special=kind != _TokenType.USER_DEFINED)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in added
        ]
    )
    named = {f"{name}_token": vocabulary.named(role) for role, name in _NAMED.items()}
    # Early files of Gemma 4 have the flag wrong, and llama.cpp overrides it too.
    adds_start = vocabulary.get("model") == "gemma4" or vocabulary.get("add_bos_token", adds_start)
    if adds_start and named["bos_token"] is not None:
        start = ("start", vocabulary.get("bos_token_id"))
        tokenizer.post_processor = processors.TemplateProcessing("start $A", None, [start])
    return tokenizer, {**named, "chat_template": metadata.get("tokenizer.chat_template")}


def _of_bytes(vocabulary: _Vocabulary) -> tuple[tokenizers.Tokenizer, bool]:
    if (splitting := _SPLITTINGS.get(str(vocabulary.get("pre")))) is None:
        raise vocabulary.refusal("pre", f"one of {', '.join(_SPLITTINGS)}")
    tokenizer = vocabulary.bpe(vocabulary.listed_merges(), ignore_merges=splitting.ignores_merges)
    splits = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_start


def _of_characters(
    vocabulary: _Vocabulary, merges: list[tuple[str, str]], adds_space: bool = False
) -> tokenizers.Tokenizer:
    tokenizer = vocabulary.bpe(merges, byte_fallback=True, unk_token=vocabulary.named("unknown"))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer
