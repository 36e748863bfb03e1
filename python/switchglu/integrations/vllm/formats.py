"""Describes the weights of each of vLLM's quantization methods as the library reads them.

The description comes from the method and not from config.json, because vLLM has by then applied
the sidecar files, the overrides for single modules and the lists of unquantized layers.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from .policy import DeclinedError, decline_if

MIN_GROUP = 32


@dataclass(frozen=True)
class Format:
    quantization_config: dict[str, Any] | None = None
    # This many columns share a scale. It is 1 or less where a row can be cut anywhere.
    group_size: int = 1
    # Only scales that can be repeated for smaller groups have the axis that counts them here.
    group_axis: int | None = None
    act_bits: int | None = None
    # If it is given, this byte replaces each byte of the stored zero points.
    zero_points: int | None = None
    is_block_fp8: bool = False
    is_int8: bool = False

    def repeats(self, intermediate_size: int, shard_size: int) -> int:
        """Returns how often each scale must be repeated, so that a shard holds whole groups."""
        if self.group_size <= 1 or shard_size % self.group_size == 0:
            return 1
        finer = math.gcd(self.group_size, shard_size)
        if self.group_axis is None or finer < MIN_GROUP or intermediate_size % self.group_size:
            raise DeclinedError(f"a rank's {shard_size} columns split a group of {self.group_size}")
        return self.group_size // finer


def format_of(method: Any) -> Format:
    """Goes by the exact class, since a subclass may lay out its parameters in another way."""
    match name := type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            return Format()
        case "AutoAWQMoEMethod":
            decline_if({"AWQ has no zero points": not method.quant_config.zero_point})
            return _qweight("awq", method.quant_config)
        case "AutoGPTQMoEMethod":
            # vLLM takes only symmetric GPTQ, and ignores whatever zero points are stored.
            settings = method.quant_config
            decline_if({"GPTQ is asymmetric": not settings.is_sym})
            form = _qweight("gptq", settings, sym=True, checkpoint_format="gptq_v2")
            return replace(form, zero_points={4: 0x88, 8: 0x80}[settings.weight_bits])
        case "CompressedTensorsWNA16MoEMethod":
            return Format(_integers(method.weight_quant), method.group_size, group_axis=-1)
        case "CompressedTensorsW4A8Fp8MoEMethod" | "CompressedTensorsW8A8Int8MoEMethod":
            weights = method.weight_quant
            is_int8 = weights.num_bits == 8
            return Format(_integers(weights), weights.group_size or 1, act_bits=8, is_int8=is_int8)
        case "Fp8MoEMethod":
            # vLLM itself repeats the scales where a rank's shard splits a block.
            block = method.weight_block_size
            is_ragged = block and method.moe.intermediate_size % math.lcm(*block)
            decline_if({"the last FP8 block is not whole": is_ragged})
            return _fp8(method.moe_block_shape)
        case "CompressedTensorsW8A8Fp8MoEMethod":
            return _fp8(method.weight_block_size)
        case "ModelOptFp8MoEMethod":
            return _fp8(None)
        case "ModelOptNvFp4FusedMoE":
            decline_if({"the NVFP4 scales are compressed": method.csf_scales})
            config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
            return Format(config, method.quant_config.group_size)
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return Format(_compressed(type="float", num_bits=4, group_size=16), 16)
        case "PackedMxfp4MoEMethod" | "CompressedTensorsW4A4Mxfp4MoEMethod":
            return Format(_compressed(type="float", num_bits=4, group_size=32), 32)
        case "CompressedTensorsW4A8Mxfp4MoEMethod":
            return Format(_compressed(type="float", num_bits=4, group_size=32), 32, act_bits=8)
        case "GptOssMxfp4MoEMethod":
            return Format({"quant_method": "mxfp4"}, 32)
    raise DeclinedError(f"the plug-in does not read the weights of {name}")


def shard_size_of(method: Any) -> int:
    """Returns how much of the intermediate size vLLM's loader gives to this rank."""
    moe = method.moe
    shard_size: int = moe.intermediate_size_per_partition
    if type(method).__name__ != "GptOssMxfp4MoEMethod":
        return shard_size
    # gpt-oss's loader cuts between groups, which leaves the last rank with less.
    full = math.ceil(shard_size / 32) * 32
    decline_if({"a rank has no columns": full * (moe.tp_size - 1) >= moe.intermediate_size})
    return int(min(full, moe.intermediate_size - full * moe.tp_rank))


def _qweight(quant_method: str, settings: Any, **more: object) -> Format:
    sizes = {"bits": settings.weight_bits, "group_size": settings.group_size}
    return Format({"quant_method": quant_method, **sizes, **more}, settings.group_size, -2)


def _fp8(block: list[int] | None) -> Format:
    config = {"quant_method": "fp8", "weight_block_size": block}
    return Format(config, math.lcm(*block or []), act_bits=8, is_block_fp8=bool(block))


def _integers(weights: Any) -> dict[str, Any]:
    decline_if({"groups are in act-order": weights.actorder == "group"})
    return _compressed(**weights.model_dump(mode="json"))


def _compressed(**weights: object) -> dict[str, Any]:
    groups = {"experts": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}
