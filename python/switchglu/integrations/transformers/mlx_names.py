"""Undoes what mlx-lm does to a checkpoint outside its experts, family by family."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from ... import _core

Readers = dict[str, Callable[[], Any]]
"""For each tensor's name, what reads it."""

_TEXT = "language_model."
_TRAITS = {family.name: family.mlx for family in _core.families() if family.mlx}


def wrote(layers: Iterable[str]) -> bool:
    """Whether mlx-lm wrote the checkpoint. Like mlx-lm, this goes by the experts' names."""
    return any(prefix.endswith((".switch_mlp", ".switch_glu")) for prefix in layers)


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the text model, which is all that mlx-lm keeps."""
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in _TRAITS:
        raise ValueError(
            f"what mlx-lm changes in a checkpoint of {family!r} is not known: "
            f"expected one of {', '.join(_TRAITS)}"
        )
    if not (text_type := _TRAITS[family].text_type):
        return settings
    shared = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "dtype")
    text = {key: settings[key] for key in (*shared, "torch_dtype") if key in settings}
    text |= {k: v for k, v in (settings.get("text_config") or settings).items() if v is not None}
    if text_type == f"{family}_text":
        return text | {"model_type": text_type}
    # On text alone, the three axes of M-RoPE move together, so this is a model of a plain family.
    for key in {"rope_scaling", "rope_parameters"} & {*text}:
        text[key] = {k: v for k, v in text[key].items() if not k.startswith("mrope")}
    return {**text, "model_type": text_type, **json.loads(_TRAITS[family].needs)}


def rename(name: str) -> str:
    return name.removeprefix(_TEXT)


def restore(family: str, readers: Readers, *, has_shifted_norms: bool) -> Readers:
    """Returns the tensors as Hugging Face's checkpoints name and hold them."""
    if any(name.startswith(_TEXT) for name in readers):
        if others := sorted({n.partition(".")[0] for n in readers if not n.startswith(_TEXT)}):
            warnings.warn(
                f"switchglu loads the text model of an MLX checkpoint, without {', '.join(others)}",
                stacklevel=4,
            )
        readers = {rename(name): read for name, read in readers.items() if name.startswith(_TEXT)}
    readers, shifted = _join_latent_projections(readers), tuple(_TRAITS[family].shifted)
    return _undo_changes(readers, shifted if has_shifted_norms else ()) if shifted else readers


def _join_latent_projections(readers: Readers) -> Readers:
    """mlx-lm splits `kv_b_proj` by head, into the keys' part, transposed, and the values'."""

    def join(keys: Callable[[], Any], values: Callable[[], Any]) -> Any:
        heads = np.concatenate([keys().swapaxes(1, 2), values()], axis=1)
        return heads.reshape(-1, heads.shape[-1])

    restored = dict(readers)
    for name in readers:
        attention, found, _ = name.partition(".embed_q.weight")
        if found and (other := f"{attention}.unembed_out.weight") in readers:
            parts = restored.pop(name), restored.pop(other)
            restored[f"{attention}.kv_b_proj.weight"] = partial(join, *parts)
    return restored


def _undo_changes(readers: Readers, shifted: tuple[str, ...]) -> Readers:
    """mlx-lm transposes a convolution's weights, and adds to the `shifted` norms' the 1 that
    transformers adds when it runs.
    """

    def restored(name: str) -> Any:
        tensor = readers[name]()
        if name.endswith(".conv1d.weight"):
            return tensor.swapaxes(1, 2)
        return tensor - 1 if name.endswith(shifted) else tensor

    return {name: partial(restored, name) for name in readers}
