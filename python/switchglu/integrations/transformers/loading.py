"""A transformers model from a checkpoint: transformers loads all but the experts, and we those."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ... import _core
from ..._arguments import dtype_name
from ..._files import home_of, is_gguf, read_object
from ..._hub import find_model
from ..._layers import check_act_bits
from ...torch import SwitchGLU
from ...torch._modules import resolve_device
from ..layers import DeclinedError, PathWatch
from . import config as hf_config
from . import experts as hf_experts
from . import mlx_names, ngrams, rules

_FLOATS = ("float32", "float16", "bfloat16")
_DECODER_LAYER = re.compile(r".*?layers\.(\d+)\.")


class _Lazy:
    """Read only when transformers slices it, so that one float32 tensor exists at a time."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> torch.Tensor:
        return torch.from_numpy(self._read())[index].contiguous()


def load(
    name: str | os.PathLike[str],
    device: object,
    dtype: Any,
    revision: str | None,
    act_bits: int | None,
) -> Any:
    check_act_bits(act_bits)
    device, dtype = resolve_device(device), None if dtype == "auto" else dtype
    if dtype is not None and dtype_name(dtype) not in _FLOATS:
        raise ValueError(f"dtype is {dtype_name(dtype)}: expected float32, float16 or bfloat16")
    path = find_model(name, whole=False, revision=revision)
    if is_gguf(path):
        raise ValueError(f"{path} is a GGUF file, which Model.load reads: expected safetensors")
    folder = home_of(path)
    checkpoint = _core.Checkpoint(os.fsencode(path))
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json, which a whole model needs")
    settings = read_object(folder / "config.json")
    layers, tensors = checkpoint.layers(), checkpoint.tensors()
    # Refuses a device before any weight is read.
    checkpoint.spec(layers[0]).plan(1, 1, "float32", device)

    readers: mlx_names.Readers = {key: partial(_read, checkpoint, key) for key in tensors}
    prefixes = {_decoder_layer(prefix): prefix for prefix in layers}
    if len(prefixes) < len(layers):
        raise ValueError(f"a decoder layer has several sets of experts among {_some(layers)}")
    if mlx_names.wrote(layers):
        config = hf_config.model_config(mlx_names.text_settings(settings))
        is_shifted = checkpoint.has_shifted_norms()
        readers = mlx_names.restore(settings["model_type"], readers, has_shifted_norms=is_shifted)
        prefixes = {mlx_names.rename(layer): prefix for layer, prefix in prefixes.items()}
    else:
        config = hf_config.model_config(settings)
    chosen = _choose_dtype(dtype, config, (stored for stored, _ in tensors.values()))
    model = _without_experts(config, readers, chosen).to(device)

    shapes, watch = model.hf_quantizer.shapes, PathWatch()
    if not shapes:
        raise ValueError(f"{type(model).__name__} has no experts module")
    for key, shape in shapes.items():
        module, prefix = model.get_submodule(key), prefixes.get(_decoder_layer(key))
        if prefix is None:
            raise ValueError(f"the checkpoint has no experts for {key}: it has {_some(layers)}")
        metadata = checkpoint.spec(prefix).describe()
        _check_layer(prefix, metadata, shape, module.has_bias)
        keywords = rules.activation_of(module)
        keywords["device"], keywords["act_bits"] = device, act_bits
        layer = SwitchGLU.load(path, prefix, **keywords)
        hf_experts.warm(layer, chosen, hf_experts.top_k_of(module))
        hf_experts.guard_moves(model, key, layer.device)
        hf_experts.attach(module, layer, watch, is_quantized=_is_quantized(metadata))
    for key, shape in model.hf_quantizer.tables.items():
        stored = (
            f"{prefixes[_decoder_layer(key)].partition('layers.')[0]}{key[key.index('layers.') :]}"
        )
        table = ngrams.MappedEmbedding(checkpoint, stored, shape).to(device, chosen)
        model.set_submodule(key, table)
    _finish(model, name, folder)
    checkpoint.check_unchanged()  # Each layer opened the files anew.
    return model


def _read(checkpoint: _core.Checkpoint, name: str) -> Any:
    tensor = checkpoint.read(name)
    checkpoint.release()
    return tensor


def _choose_dtype(asked: Any, config: Any, stored: Iterable[str]) -> torch.dtype:
    commonest = (name for name, _ in Counter(stored).most_common())
    wishes = [asked, config.dtype, config.get_text_config().dtype, *commonest, "float32"]
    return getattr(torch, next(name for name in map(dtype_name, wishes) if name in _FLOATS))


def _without_experts(config: Any, readers: mlx_names.Readers, dtype: torch.dtype) -> Any:
    model, report = hf_config.model_class(config).from_pretrained(
        None,
        config=config,
        state_dict={
            key: _Lazy(read) for key, read in readers.items() if not _is_draft(key, config)
        },
        dtype=dtype,
        quantization_config=Settings(),
        ignore_mismatched_sizes=True,  # to hear of them in the report
        output_loading_info=True,
    )
    kind = type(model).__name__
    if missing := report["missing_keys"]:
        raise ValueError(f"the checkpoint lacks tensors that {kind} needs: {_some(missing)}")
    if extra := [key for key in report["unexpected_keys"] if not _is_zero_bias(key, readers)]:
        raise ValueError(f"the checkpoint has tensors that {kind} has no place for: {_some(extra)}")
    if mismatches := [*report["mismatched_keys"], *model.hf_quantizer.mismatches]:
        key, stored, expected = min(mismatches)
        raise ValueError(f"{key} has shape {list(stored)}: config.json gives {list(expected)}")
    return model


def _is_draft(name: str, config: Any) -> bool:
    """Layers after the last predict further tokens, and transformers does not run them."""
    found, text = _DECODER_LAYER.match(name), config.get_text_config()
    drafts = getattr(text, "num_nextn_predict_layers", None) or 0
    return found is not None and 0 <= int(found[1]) - text.num_hidden_layers < drafts


def _is_zero_bias(name: str, readers: mlx_names.Readers) -> bool:
    """AutoGPTQ gives one to each module that had none."""
    return name.endswith(".bias") and name in readers and not readers[name]().any()


def _projections_of(metadata: dict[str, Any]) -> list[str]:
    return [name for name in ("gate", "up", "down") if name in metadata]


def _is_quantized(metadata: dict[str, Any]) -> bool:
    """Experts that differ in format count as quantized, since one tensor cannot hold them."""
    modes = {metadata[projection]["mode"] for projection in _projections_of(metadata)}
    return modes != {"none"} or "other_experts" in metadata


def _check_layer(prefix: str, metadata: dict[str, Any], shape: tuple[int, ...], bias: bool) -> None:
    stored = tuple(metadata[key] for key in ("num_experts", "hidden_size", "intermediate_size"))
    if stored != shape:
        raise ValueError(
            f"{prefix} has (experts, hidden, intermediate) {stored}: config.json gives {shape}"
        )
    for projection in _projections_of(metadata):
        if bias and not metadata[projection]["bias"]:
            raise ValueError(f"the {projection} projection of {prefix} lacks the model's bias")
        if metadata[projection]["bias"] and not bias and metadata[projection]["mode"] == "none":
            raise ValueError(
                f"the {projection} projection of {prefix} has a bias, unlike the model"
            )


def _finish(model: Any, name: str | os.PathLike[str], folder: Path) -> None:
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    model.hf_quantizer.remove_quantization_config(model)
    if model.can_generate() and (settings := read_object(folder / "generation_config.json")):
        model.generation_config = hf_config.generation_config(settings)


def _decoder_layer(name: str) -> str:
    """What a checkpoint and a model call the modules inside one differs."""
    # Nemotron-H's checkpoints call the model its backbone.
    found = _DECODER_LAYER.match(name.replace("backbone.", "model.", 1))
    return found[0] if found else name


def _some(names: Iterable[str], most: int = 4) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest


@register_quantization_config(hf_experts.NAME)
class Settings(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, **_: Any) -> None:
        self.quant_method = hf_experts.NAME


@register_quantizer(hf_experts.NAME)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Keeps transformers from loading the experts and n-gram tables, until ours are attached."""

    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def validate_environment(self, **_: Any) -> None:
        if self.pre_quantized:
            raise ValueError("this config is of a model that switchglu loaded: it has no weights")

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.shapes = {}
        """E, H and I of each experts module, by name."""
        for name, module in rules.find(model).items():
            try:
                rules.check_code(module)
                rules.check_parts(module)
            except DeclinedError as error:
                raise ValueError(f"switchglu cannot run {name}: {error}") from error
            self.shapes[name] = rules.shape_of(module)
            hf_experts.drop_weights(module)
        self.tables = ngrams.drop_tables(model)
        self._other_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        # Where there is a quantizer, some releases of transformers take a tensor of any shape.
        self.mismatches = [
            (name, tensor.shape, self._other_shapes[name])
            for name, tensor in model.state_dict().items()
            if tensor.shape != self._other_shapes[name]
        ]
        return model
