"""From a path or a Hugging Face id to files on this machine."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from . import _core
from ._files import read_object

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_GGUF_ID = re.compile(rf"({_ID.pattern}):(\w[\w.-]*)", re.ASCII)
_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
# A repository keeps towers for images, draft models and calibration data beside the model.
# macOS leaves a hidden file beside each one that it copies.
_NO_MODEL = re.compile(r"mmproj|(^|/)(mtp-|\.)", re.I)
_QUANTIZED = re.compile(r"q\d_|f16|fp4", re.I)  # A model's name may say that it had an imatrix.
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

    owner/name:TAG is the repository's GGUF file whose name ends in TAG, such as Q4_K_M.

    Weights are downloaded only if config.json allows the `whole` model, or else its layers,
    and passes any `check`. `extra_files` are patterns of further files that the caller reads.
    """
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ValueError(f"the model is {name!r}: expected a folder or a Hugging Face id")
    path = Path(name)
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision is {revision!r}, but {path} is a path and has none")
        return _only_gguf(path) or path
    if isinstance(name, str) and (tagged := _GGUF_ID.fullmatch(name)):
        return _download_gguf(tagged[1], tagged[2], revision)
    if isinstance(name, str) and _ID.fullmatch(name) and not name.endswith(".gguf"):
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
        if not config.exists() and not any(folder.glob("*.safetensors")):
            raise FileNotFoundError(
                f"{name} has no safetensors: choose a GGUF file as in {name}:Q4_K_M"
            )
        return folder
    raise FileNotFoundError(
        f"{path} does not exist: expected a folder, or a Hugging Face id such as owner/name"
    )


def find_layers(name: str | os.PathLike[str]) -> bytes:
    """The path for loading a layer. Of the hub's names, only owner/name:TAG is downloaded."""
    if isinstance(name, str) and _GGUF_ID.fullmatch(name):
        return os.fsencode(find_model(name))
    return os.fsencode(_only_gguf(Path(os.fsdecode(name))) or name)


def _models_among(names: Iterable[str]) -> list[str]:
    """The GGUF files that are a model, and the first part that there is of each set."""
    models: dict[str, str] = {}
    for name in sorted(names):
        is_calibration = "imatrix" in name.lower() and not _QUANTIZED.search(name)
        if name.lower().endswith(".gguf") and not (is_calibration or _NO_MODEL.search(name)):
            models.setdefault(_PART.sub("", name), name)
    return list(models.values())


def _only_gguf(folder: Path) -> Path | None:
    """The model of a folder that holds GGUF files in the place of safetensors."""
    try:
        files = [path.name for path in folder.iterdir()]
    except (OSError, ValueError):
        return None  # It is a file, or the loader will say what is wrong.
    names = [] if any(file.endswith(".safetensors") for file in files) else _models_among(files)
    if len(names) > 1:
        raise ValueError(f"{folder} holds several models: name one of {', '.join(names)}")
    return folder / names[0] if names else None


def _download_gguf(name: str, tag: str, revision: str | None) -> Path:
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(name, revision=revision)
    except Exception:
        # The cache serves where the hub cannot, and `_download` explains what else is wrong.
        folder = _download(name, ["*.gguf"], revision, is_cached=True)
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
    ending = re.compile(
        rf"(^|[-._/]){re.escape(tag)}(-00001-of-\d{{5}})?([-._]imat(rix)?)?(\.gguf)?$", re.I
    )
    models = _models_among(files)
    # Q4_K_M also ends UD-Q4_K_M, which counts only where there is no plain one.
    found = [file for file in models if ending.search(file)]
    found = [file for file in found if f"UD-{tag}".lower() not in file.lower()] or found
    if len(found) != 1:
        raise FileNotFoundError(
            f"{name} has {len(found)} GGUF files that end in {tag}: "
            f"expected one, among {', '.join(found or models) or 'none at all'}"
        )
    parts = _PART.sub("-?????", glob.escape(found[0]))
    return _download(name, [parts], revision) / found[0]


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


def _download(name: str, files: list[str], revision: str | None, is_cached: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download

    # A pattern's * also matches subfolders, which hold other copies of the weights.
    ignored = None if any("/" in pattern for pattern in files) else "*/*"
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=files,
                ignore_patterns=ignored,
                local_files_only=is_cached,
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
