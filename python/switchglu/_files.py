"""A checkpoint's text files, as editors save them."""

import json
import os
from pathlib import Path
from typing import Any

from . import _core

MAX_FILE_BYTES = 256 << 20


def is_gguf(path: Path) -> bool:
    return _core.is_gguf(os.fsencode(path))


def home_of(path: Path) -> Path:
    """Where a model's settings and tokenizer are. A GGUF file takes nothing from its folder."""
    return path if path.is_dir() or is_gguf(path) else path.parent


def read_text(path: Path) -> str:
    """Without a byte order mark, and with every line ending as a line feed."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size} bytes: expected at most {MAX_FILE_BYTES}")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from error
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer: fetch the file with git lfs pull")
    return text


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}: expected an object")
    return value
