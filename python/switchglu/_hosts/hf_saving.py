"""Makes `save_pretrained` write a whole checkpoint, or fail before it touches a file.

`patch` may be given one layer, which does not know its model, and transformers has no hook that
tells a module of a save. So importing this wraps two methods of `PreTrainedModel`. The wrappers do
nothing for a model without patched experts.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from transformers import PreTrainedModel

from .hf_state import is_patched

_save_pretrained, _push_to_hub = PreTrainedModel.save_pretrained, PreTrainedModel.push_to_hub


def _modules_to_save(model: Any) -> list[Any]:
    """Refuses quantized experts, in whose place transformers would later load random ones."""
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers saves only the adapter.
        return []
    modules = {name: module for name, module in model.named_modules() if is_patched(module)}
    for name, module in modules.items():
        if module.switchglu.stock is None:
            raise ValueError(
                f"{name} is quantized by switchglu and is not serializable in transformers' "
                "format: save the model's state_dict(), or write a checkpoint with "
                "`switchglu quantize`"
            )
    return [*modules.values()]


@functools.wraps(_save_pretrained)
def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
    # The experts are parameters again during the save, because some of transformers' conversions
    # to a family's published layout look them up in the model.
    modules = _modules_to_save(model)
    try:
        for module in modules:
            for name, tensor in module.switchglu._unpack().items():
                module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
            module.switchglu.is_in_state_dict = False
        return _save_pretrained(model, *arguments, **keywords)
    finally:
        for module in modules:
            module._parameters.clear()
            module.switchglu.is_in_state_dict = True


@functools.wraps(_push_to_hub)
def push_to_hub(model: Any, *arguments: Any, **keywords: Any) -> Any:
    _modules_to_save(model)  # transformers creates the repository before it saves.
    return _push_to_hub(model, *arguments, **keywords)


PreTrainedModel.save_pretrained, PreTrainedModel.push_to_hub = save_pretrained, push_to_hub
