"""From a path or a Hugging Face id to files on this machine."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from . import _core
from ._files import read_object

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    _INDEX,
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def find_model(
    name: str | os.PathLike[str],
    *,
    whole: bool = True,
    check: Callable[[Path], object] | None = None,
    revision: str | None = None,
    extra_files: Sequence[str] = (),
) -> Path:
    """A path that exists wins. Only a string of the form owner/name goes to the hub.

    Weights are downloaded only if config.json allows the `whole` model, or else its layers,
    and passes any `check`. `extra_files` are patterns of further files that the caller reads.
    """
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ValueError(f"the model is {name!r}: expected a folder or a Hugging Face id")
    path = Path(name)
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision is {revision!r}, but {path} is a path and has none")
        return path
    if isinstance(name, str) and _ID.fullmatch(name):
        folder = _download(name, ["config.json"], revision)
        if (config := folder / "config.json").exists():
            _core.check_config(config.read_bytes(), whole)
        if check is not None:
            check(config)

        def add(files: list[str]) -> None:
            # A snapshot's folder is named for its commit, and a branch may move between downloads.
            if _download(name, files, revision) != folder:
                raise OSError(f"{name} changed on the hub while it was downloaded: try again")

        add([*_SMALL_FILES, *extra_files])
        _add_weights(folder, add)
        return folder
    raise FileNotFoundError(
        f"{path} does not exist: expected a folder, or a Hugging Face id such as owner/name"
    )


def _add_weights(folder: Path, add: Callable[[list[str]], None]) -> None:
    """Downloads the files that the loader would choose in a copy of the whole repository."""
    weight_map = read_object(folder / _INDEX).get("weight_map")
    # The loader reports a malformed index.
    listed = weight_map.values() if isinstance(weight_map, dict) else []
    if shards := sorted({os.path.normpath(shard) for shard in listed if isinstance(shard, str)}):
        add([glob.escape(shard) for shard in shards])
        if all((folder / shard).is_file() for shard in shards):
            return
    # There is no index, or a stale one. Files beside model* are adapters or other copies.
    add(["model*.safetensors"])
    if not any(folder.glob("model*.safetensors")):
        add(["*.safetensors"])


def _download(name: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    # A pattern's * also matches subfolders, which hold other copies of the weights.
    ignored = None if any("/" in pattern for pattern in files) else "*/*"
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=files, ignore_patterns=ignored
            )
        )
    except errors.RevisionNotFoundError:
        reason = f"the hub's model has no revision {revision!r}"
    except errors.GatedRepoError:
        reason = "the hub gives it only to those who accept its terms and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "the hub has no such model (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        reason = "it is neither whole in the hub's cache nor to be had from the hub now"
    except Exception as error:
        # The errors of the hub's HTTP library share no base class across its releases.
        raise OSError(f"downloading {name} failed: {error}") from error
    raise FileNotFoundError(f"{name} is not a folder, and {reason}")
