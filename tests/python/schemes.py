"""Quantized copies of a Hugging Face checkpoint, written by a format's own package where it can be.

Importing this skips a test module if one of those is missing.
"""

import json
import re
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

import oracle
import switchglu
from with_torch import torch

files = pytest.importorskip("safetensors.torch")
compressed = pytest.importorskip("compressed_tensors")
their_fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
their_mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
PROJECTION = re.compile(r".*\.(\w+_proj|w[123])\.weight")
STACK = r".*experts\.\w+_proj"


def each_matrix(quantize):
    """From a function of a matrix, which gives its module's tensors and the weights they mean."""

    def of_all(matrices, **settings):
        stored, meant = {}, {}
        for name, matrix in matrices.items():
            tensors, meant[name] = quantize(matrix, **settings)
            stored |= {name.removesuffix("weight") + suffix: t for suffix, t in tensors.items()}
        return stored, meant

    return of_all


def words(codes, bits):
    """Each row as a little-endian bit stream."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).reshape(len(codes), -1, 32)
    return (stream << torch.arange(32)).sum(-1).to(torch.int32)


def integers(matrix, bits, group_size, sym):
    """Codes, zero points, float16 scales, and the weights they mean."""
    groups = matrix.reshape(len(matrix), -1, matrix.shape[1] if group_size < 0 else group_size)
    top = 2**bits - 1
    scales = ((groups.amax(-1) - groups.amin(-1)) / top).half()
    zeros = (-groups.amin(-1) / scales).round().clamp(0, top)
    zeros[::5] = 0  # the one that GPTQ's version 1 wraps round
    if sym:
        zeros[:] = 2 ** (bits - 1)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    meant = (codes - zeros[..., None]) * scales[..., None].float()
    return codes.flatten(1), zeros, scales, meant.flatten(1)


def planes(codes, bits):
    """GPTQModel's `gptq_p`: every 32 codes give the words of their low bits, then of the rest."""
    low = 2 if bits == 3 else 4
    runs = codes.long().reshape(-1, 32)
    return torch.cat([words(runs, low), words(runs >> low, bits - low)], 1).reshape(len(codes), -1)


@each_matrix
def gptq(matrix, bits, group_size, sym, checkpoint_format, desc_act=False):
    """With `desc_act`, each matrix has its own order of columns."""
    columns = matrix.shape[1]
    generator = torch.Generator().manual_seed(int(1e6 * matrix[0, 0].abs()))
    order = torch.randperm(columns, generator=generator) if desc_act else torch.arange(columns)
    codes, zeros, scales, meant = integers(matrix[:, order], bits, group_size, sym)
    places = order.argsort()
    pack = planes if checkpoint_format == "gptq_p" else words
    qzeros = pack(zeros.T, bits)
    if checkpoint_format == "gptq":
        ones = words(torch.ones_like(zeros.T), bits)
        qzeros = words(zeros.T - 1, bits) if 32 % bits else qzeros - ones
    tensors = {"qweight": pack(codes[:, places], bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": (places // (columns // zeros.shape[1])).int()}, meant[:, places]


@each_matrix
def inverse_fp8(matrix):
    """GPTQModel's, whose `weight_scale_inv` divides."""
    divisors = 448 / matrix.abs().amax(1)
    codes = (matrix * divisors[:, None]).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": divisors}, codes.float() / divisors[:, None]


@each_matrix
def deepseek_mxfp4(matrix):
    codes, scales = switchglu.quantize(matrix, mode="mxfp4")
    weights = {"m.weight": codes.numpy()[None], "m.scales": scales.numpy()[None]}
    tensors = {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
    return tensors, torch.tensor(oracle.dequantize(weights, "m", matrix.shape[1])[0]).float()


@each_matrix
def awq(matrix, group_size):
    def shuffled(codes):
        return words(codes.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    codes, zeros, scales, meant = integers(matrix, 4, group_size, sym=False)
    return {"qweight": shuffled(codes.T), "qzeros": shuffled(zeros.T), "scales": scales.T}, meant


def nvfp4(weight):
    """ModelOpt's tensors for a matrix or a stack, and the weights they mean."""
    top = float(weight.abs().max())
    codes, scales = (t.numpy() for t in switchglu.quantize(weight, mode="nvfp4", global_scale=top))
    weights = {"m.weight": codes, "m.scales": scales, "m.global_scale": top}
    tensors = {
        "weight": torch.tensor(codes).view(torch.uint8),
        "weight_scale": torch.tensor(scales).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(top / (6 * 448)),
        "input_scale": torch.tensor(0.5),
    }
    meant = oracle.dequantize(weights, "m", weight.shape[-1])
    return tensors, torch.tensor(meant).float().reshape(weight.shape)


def tensor_fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.5)}
    return tensors, codes.float() * scale


def transposed_stacks(quantize):
    """ModelOpt's gpt-oss, whose stacks and their scales are [E, inputs, outputs]."""

    def of_all(stacks):
        stored, meant = {}, {}
        for name, stack in stacks.items():
            tensors, values = quantize(stack.mT.contiguous())
            meant[name] = values.mT
            for suffix, t in tensors.items():
                stored[f"{name}_{suffix}".removesuffix("_weight")] = t.mT if t.ndim == 3 else t
        return stored, meant

    return of_all


def block_fp8(matrices, weight_block_size, scale_fmt):
    """By transformers, which takes only whole blocks. Stacks work too."""
    settings = SimpleNamespace(weight_block_size=weight_block_size, scale_fmt=scale_fmt)
    quantizer = their_fp8.Fp8Quantize(SimpleNamespace(quantization_config=settings))
    height, width = weight_block_size
    stored, meant = {}, {}
    for name, matrix in matrices.items():
        *_, rows, columns = matrix.shape
        padded = torch.nn.functional.pad(matrix, (0, -columns % width, 0, -rows % height))
        tensors = quantizer.convert({name: padded})
        codes, scales = tensors.values()
        stored |= tensors | {name: codes[..., :rows, :columns]}
        spread = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)
        meant[name] = (codes.float() * spread)[..., :rows, :columns]
    return stored, meant


def mxfp4(stacks):
    """gpt-oss's. transformers quantizes only on a GPU, but says what the bytes mean."""
    stored, meant = {}, {}
    for name, stack in stacks.items():
        codes, scales = switchglu.quantize(stack.mT.contiguous(), mode="mxfp4")
        blocks = codes.view(torch.uint8).unflatten(-1, (-1, 16))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        meant[name] = their_mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, meant


def observe(linear):
    """Sets a module's scales from its weights' range, which is llm-compressor's part."""
    helpers = compressed.quantization.utils
    arguments, weight = linear.quantization_scheme.weights, linear.weight.data
    shape = linear.weight_scale.shape if linear.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.unflatten(1, (shape[1], -1)).unflatten(0, (shape[0], -1))
    global_scale = getattr(linear, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.data = helpers.generate_gparam(weight.min(), weight.max())
    ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = helpers.calculate_qparams(*ranges, arguments, global_scale)
    linear.weight_scale.data = scale.bfloat16().float().reshape(linear.weight_scale.shape)
    linear.weight_zero_point.data = zero.reshape(linear.weight_scale.shape)
    for name, parameter in linear.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_(1 if name.endswith("scale") else 0)
    fake = compressed.quantization.lifecycle.forward.fake_quantize
    return fake(
        weight, linear.weight_scale, linear.weight_zero_point, arguments, global_scale=global_scale
    )


def by_compressed_tensors(preset, tensors, folder, storage=None, **changes):
    quantization = compressed.quantization
    model, linears = torch.nn.Module(), {}
    for name in filter(PROJECTION.fullmatch, tensors):
        parent = model
        *path, last, _ = name.split(".")
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        linears[name] = torch.nn.Linear(*tensors[name].shape[::-1], bias=False)
        linears[name].weight.data = tensors[name].float()
        parent.add_module(last, linears[name])

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(model, config)
    meant = {name: observe(linear) for name, linear in linears.items()}
    compressor = compressed.ModelCompressor.from_pretrained_model(model, storage)
    compressor.compress_model(model)
    compressor.update_config(folder)
    return {
        name: t.bfloat16() if name.endswith("weight_scale") and t.dtype == torch.float32 else t
        for name, t in model.state_dict().items()
    }, meant


def set_quantization(folder, quantization_config):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"quantization_config": quantization_config}))


def declared(quantize, config, pattern=PROJECTION, **settings):
    """A writer whose `settings` also go into config.json."""

    def write(tensors, folder):
        set_quantization(folder, config | settings)
        chosen = filter(re.compile(pattern).fullmatch, tensors)
        return quantize({name: tensors[name].float() for name in chosen}, **settings)

    return write


def with_gptq(bits, group_size, sym, checkpoint_format, pattern=PROJECTION, desc_act=False):
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config = {"quant_method": "gptq"}
    return declared(gptq, config, pattern, **settings, checkpoint_format=checkpoint_format)


def with_auto_round(packing_format, quantize, **settings):
    config = {"quant_method": "auto-round", "packing_format": packing_format, "data_type": "int"}
    return declared(quantize, config, **settings)


def with_modelopt(algorithm, quantize, pattern=PROJECTION):
    return declared(quantize, {"quant_method": "modelopt", "quant_algo": algorithm}, pattern)


def with_fp8(block, scale_fmt="float"):
    pattern = f"{PROJECTION.pattern}|{STACK}"
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return declared(block_fp8, config, pattern, weight_block_size=block, scale_fmt=scale_fmt)


def with_preset(preset, **changes):
    return partial(by_compressed_tensors, preset, **changes)


# Each takes a model whose experts are apart, with widths that are multiples of 64.
SCHEMES = {
    "gptq": with_gptq(4, 64, True, "gptq"),
    "gptq-asymmetric": with_gptq(4, 32, False, "gptq"),
    "gptq-3-bits": with_gptq(3, 32, False, "gptq"),
    "gptq-v2": with_gptq(8, -1, False, "gptq_v2"),
    "awq": declared(awq, {"quant_method": "awq", "bits": 4, "version": "GEMM"}, group_size=64),
    "pack-quantized": with_preset("W4A16", group_size=32),
    "pack-quantized-asymmetric": with_preset("W4A16_ASYM", group_size=64),
    "fp8": with_fp8([128, 128]),
    "float-quantized": with_preset("FP8_DYNAMIC"),
    "nvfp4-modelopt": with_modelopt("NVFP4", each_matrix(nvfp4)),
    "nvfp4-compressed": with_preset("NVFP4"),
}
MXFP4 = declared(mxfp4, {"quant_method": "mxfp4"}, STACK)

# Calibration never reached expert 2, so the quantizer left it as it was.
BUT_ONE_EXPERT = r"(?!.*experts\.2\.)" + PROJECTION.pattern
GPTQ_V1 = partial(gptq, checkpoint_format="gptq")
GPTQ_V2 = partial(gptq, checkpoint_format="gptq_v2")
# These take a path of their own through the layer and the decoder.
IRREGULAR = {
    "gptq-act-order": with_gptq(4, 32, False, "gptq", desc_act=True),
    "gptq-act-order-3-bits": with_gptq(3, 64, True, "gptq", desc_act=True),
    "gptq-but-one-expert": with_gptq(4, 64, True, "gptq", BUT_ONE_EXPERT),
    "gptq-act-order-but-one-expert": with_gptq(4, 64, True, "gptq", BUT_ONE_EXPERT, desc_act=True),
}
VARIANTS = (
    SCHEMES
    | IRREGULAR
    | {
        "auto-round": with_auto_round(
            "auto_round:auto_gptq", GPTQ_V1, bits=4, group_size=64, sym=True
        ),
        "auto-round-own": with_auto_round("auto_round", GPTQ_V2, bits=5, group_size=32, sym=False),
        "auto-round-awq": with_auto_round("auto_round:auto_awq", awq, group_size=64),
        **{f"gptq-{bits}-bit-planes": with_gptq(bits, 32, False, "gptq_p") for bits in (3, 5, 6)},
        "fp8-inverse": declared(
            inverse_fp8, {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
        ),
        "fp8-modelopt": with_modelopt("FP8", each_matrix(tensor_fp8)),
        "mxfp4-deepseek": declared(deepseek_mxfp4, {"quant_method": "fp8"}),
        "mxfp4-compressed": with_preset("MXFP4A16"),
        "mxfp8-compressed": with_preset("MXFP8A16"),
        "int-quantized": with_preset("W8A8"),
        "naive-quantized": with_preset("W8A16", type="float", strategy="channel", group_size=None),
        "gptq-2-bits": with_gptq(2, 64, False, "gptq"),
        "gptq-8-bits": with_gptq(8, 32, False, "gptq"),
        "gptq-v2-symmetric": with_gptq(4, 64, True, "gptq_v2"),
        **{
            f"pack-quantized-{bits}-bits": with_preset("W4A16_ASYM", num_bits=bits, group_size=32)
            for bits in (2, 3, 5, 6, 8)
        },
        "pack-quantized-rows": with_preset("W8A16", strategy="channel", group_size=None),
        "fp8-powers-of-two": with_fp8([128, 128], "ue8m0"),
        "fp8-oblong-blocks": with_fp8([16, 32]),
        "float-quantized-blocks": with_preset("FP8_BLOCK", block_structure=[64, 64]),
        "float-quantized-tensors": with_preset("FP8"),
        "nvfp4-weights-only": with_preset("NVFP4A16"),
    }
)


def read_tensors(folder):
    shards = sorted(folder.glob("*.safetensors"))
    return {name: t for shard in shards for name, t in files.load_file(shard).items()}


def write_tensors(folder, tensors):
    copies = {name: t.detach().contiguous().clone() for name, t in tensors.items()}
    files.save_file(copies, folder / "model.safetensors", {"format": "pt"})


def write_quantized(source, folder, scheme):
    """`scheme` is a name or a writer. Returns the source's tensors as the copy holds them."""
    ignore = shutil.ignore_patterns("*.safetensors*")
    shutil.copytree(source, folder, ignore=ignore, dirs_exist_ok=True)
    tensors = read_tensors(source)
    stored, meant = (SCHEMES | {"mxfp4": MXFP4}).get(scheme, scheme)(tensors, folder)
    write_tensors(folder, {name: t for name, t in tensors.items() if name not in meant} | stored)
    return tensors | meant
