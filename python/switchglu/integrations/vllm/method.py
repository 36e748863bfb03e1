"""The quantization method that runs a layer which the plug-in has taken."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...torch import SwitchGLU
from .formats import Format

# The parameters with these suffixes have an entry for each group of columns.
GROUPED = ("scales", "qzeros", "weight_scale", "weight_zero_point")
# The library takes shapes from the tensors, and finds its own scales for activations. These tiny
# parameters stay with vLLM, whose reload may load the last of them after the layer is packed.
UNUSED = ("weight_shape", "input_scale", "input_global_scale")
ALIGNMENT = 256  # Each parameter starts at a multiple of this many bytes in their one allocation.


@dataclass(frozen=True)
class Shard:
    """This rank's part of a layer, and the keywords with which `from_weights` reads it."""

    format: Format
    intermediate_size: int
    repeats: int
    keywords: dict[str, Any]


class SwitchGLUMethod:
    """Mixed into one of vLLM's methods, which still creates the parameters that the loader fills.

    Once they are filled, the library repacks them and vLLM's copy is freed.
    """

    is_monolithic = False
    supports_eplb = False
    skip_forward_padding = False
    has_unpadded_output = False

    shard: Shard
    experts: SwitchGLU | None = None

    def maybe_roundup_sizes(self, hidden_size: int, *_: object, **__: object) -> tuple[int, int]:
        return hidden_size, self.shard.intermediate_size

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        super().create_weights(layer=layer, **sizes)  # type: ignore[misc]
        _move_to_one_allocation(list(_expert_parameters(layer).values()))
        for name, parameter in _expert_parameters(layer).items():
            # vLLM does not notice a scale that a checkpoint lacks, but the library refuses NaN.
            if "scale" in name and parameter.is_floating_point():
                parameter.data.fill_(math.nan)
            if self.shard.repeats > 1 and name.endswith(GROUPED):
                parameter.weight_loader = _repeating(parameter.weight_loader, self.shard)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Packs the weights, or after a reload overwrites those that the CUDA graphs use."""
        tensors = self._tensors(layer)
        try:
            if self.experts is None:
                # Some methods are modules, and a reload would take a submodule's buffer away.
                vars(self)["experts"] = SwitchGLU.from_weights(tensors, "", **self.shard.keywords)
            else:
                self.experts.update(tensors, "", **self.shard.keywords)
        except ValueError as error:
            message = f"switchglu refuses {layer.layer_name}: {error}"
            if "holds nan" in message:
                message += ". A scale that the checkpoint lacks is NaN too"
            raise ValueError(f"{message}. Unset SWITCHGLU_VLLM to leave it to vLLM.") from error
        del tensors
        self.experts_cls = SwitchGLU  # vLLM logs this name in its table of back ends.

        for name, parameter in _expert_parameters(layer).items():
            parameter.data = parameter.new_empty(0)  # The caller may still refer to it.
            delattr(layer, name)
        # The next layer's buffer is larger than this allocation, so it could not reuse it.
        torch.cuda.empty_cache()

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **_: object) -> Any:
        """Returns the sum over this rank's experts. vLLM adds the ranks and the shared experts."""
        assert self.experts is not None
        return self.experts(x, topk_ids, topk_weights, expert_map=layer.expert_map)

    def _tensors(self, layer: Any) -> dict[str, Any]:
        moe, shard = layer.moe_config, self.shard
        modules = {"w13": "gate_up_proj" if moe.is_act_and_mul else "up_proj", "w2": "down_proj"}
        tensors = {}
        for name, parameter in _expert_parameters(layer).items():
            stack, suffix = name.split("_", 1)
            # The method for GPTQ creates biases whether the model has them or not.
            if suffix == "bias" and not (moe.has_bias or layer._loaded_expert_biases):
                continue
            tensor = parameter.data
            if suffix == "qzeros" and shard.format.zero_points is not None:
                tensor.view(torch.uint8).fill_(shard.format.zero_points)
            if stack == "w13" and suffix in GROUPED and shard.repeats > 1:
                # Only down's columns are cut, so gate and up get the checkpoint's groups back.
                tensor = tensor.unfold(shard.format.group_axis, 1, shard.repeats).squeeze(-1)
            tensors[f"{modules[stack]}.{suffix}"] = tensor
        return tensors


def take_over(method: Any, shard: Shard) -> Any:
    """Returns a copy of vLLM's `method` that runs on the library."""
    ours: Any = object.__new__(_mixed_with(method.__class__))
    vars(ours).update(vars(method), shard=shard)
    if shard.repeats > 1:
        _set_group_size(ours, shard.format.group_size // shard.repeats)
    return ours


@functools.cache
def _mixed_with(base: type) -> type:
    """The class keeps its name, on which vLLM's weight loaders branch."""
    return type(base.__name__, (SwitchGLUMethod, base), {})


def _expert_parameters(layer: Any) -> dict[str, Any]:
    return {
        name: parameter
        for name, parameter in layer.named_parameters(recurse=False)
        if name.startswith(("w13_", "w2_")) and not name.endswith(UNUSED)
    }


def _move_to_one_allocation(parameters: list[Any]) -> None:
    """Makes the parameters views of one new buffer.

    PyTorch puts small tensors, such as scales, in segments with other modules' weights. Freeing
    them would leave a hole there, whereas this allocation goes back to the driver whole.
    """
    sizes = [math.ceil(each.nbytes / ALIGNMENT) * ALIGNMENT for each in parameters]
    memory = parameters[0].new_empty(sum(sizes), dtype=torch.uint8)
    for parameter, part in zip(parameters, memory.split(sizes), strict=True):
        place = part[: parameter.nbytes].view(parameter.dtype).view(parameter.shape)
        parameter.data = place.copy_(parameter.data)
    torch.cuda.empty_cache()


def _set_group_size(method: Any, group_size: int) -> None:
    if hasattr(method, "group_size"):
        method.group_size = group_size
    else:
        method.quant_config = copy.copy(method.quant_config)  # Other layers share the original.
        method.quant_config.group_size = group_size


def _repeating(load: Callable[..., Any], shard: Shard) -> Callable[..., Any]:
    """Wraps a weight loader, so that it repeats scales or zero points before it cuts them."""

    @functools.wraps(load)
    def load_repeated(param: Any, loaded_weight: Any, *args: Any, **keywords: Any) -> Any:
        repeated = loaded_weight.repeat_interleave(shard.repeats, shard.format.group_axis)
        return load(param, repeated, *args, **keywords)

    return load_repeated
