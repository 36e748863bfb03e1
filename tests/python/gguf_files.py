"""GGUF files of seeded weights, written by the format's own package."""

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")

# Where a block has its float16 scales, and a size for them that keeps the weights near 0.05.
SCALES = {
    "Q4_0": ([0], 1e-2),
    "Q4_1": ([0, 2], 5e-3),
    "Q5_0": ([0], 5e-3),
    "Q5_1": ([0, 2], 3e-3),
    "Q8_0": ([0], 7e-4),
    "Q2_K": ([80, 82], 3e-3),
    "Q3_K": ([108], 1e-3),
    "Q4_K": ([0, 2], 2e-4),
    "Q5_K": ([0, 2], 1e-4),
    "Q6_K": ([208], 4e-5),
    "IQ4_NL": ([0], 1e-3),
    "IQ4_XS": ([0], 6e-5),
    "IQ3_S": ([0], 6e-4),
    "IQ3_XXS": ([0], 6e-4),
    "IQ2_S": ([0], 1.5e-3),
    "IQ2_XS": ([0], 1.5e-3),
    "IQ2_XXS": ([0], 1.5e-3),
}
TYPES = [*SCALES, "MXFP4", "F32", "F16", "BF16"]
EXPERTS, HIDDEN, WIDTH, HEAD, VOCABULARY = 4, 256, 512, 64, 300


def random_tensor(rng, name, shape):
    """Returns the stored bytes and their values. Every bit but a scale's is random."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if weights == 1:
        stored = gguf.quantize(rng.normal(0, 0.05, shape).astype("f4"), kind).view(np.uint8)
        return stored, gguf.dequantize(stored, kind)
    blocks = rng.integers(256, size=(np.prod(shape) // weights, size), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(119, 123, len(blocks))
    places, scale = SCALES.get(name, ([], 0))
    for at in places:
        halves = rng.uniform(-scale, scale, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = halves.view(np.uint8)
    stored = blocks.reshape(*shape[:-1], -1)
    return stored, gguf.dequantize(stored, kind) if name in TYPES else None


def write_model(path, types, *, keys=None, dequantized=False, architecture="qwen3moe", **options):
    """Writes one layer of Qwen3, whose matrices take the `types` in turn. Returns their values."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, architecture, **options)
    settings = {
        "block_count": 1,
        "context_length": 2048,
        "embedding_length": HIDDEN,
        "attention.head_count": HIDDEN // HEAD,
        "attention.head_count_kv": 2,
        "attention.key_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "expert_count": EXPERTS,
        "expert_used_count": 2,
    }
    settings = {f"{architecture}.{key}": value for key, value in settings.items()} | (keys or {})
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    matrices = {
        "blk.0.ffn_gate_exps": (EXPERTS, WIDTH, HIDDEN),
        "blk.0.ffn_up_exps": (EXPERTS, WIDTH, HIDDEN),
        "blk.0.ffn_down_exps": (EXPERTS, HIDDEN, WIDTH),
        "blk.0.attn_q": (HIDDEN, HIDDEN),
        "blk.0.attn_k": (2 * HEAD, HIDDEN),
        "blk.0.attn_v": (2 * HEAD, HIDDEN),
        "blk.0.attn_output": (HIDDEN, HIDDEN),
        "token_embd": (VOCABULARY, HIDDEN),
        "output": (VOCABULARY, HIDDEN),
    }
    values = {}
    for turn, (module, shape) in enumerate(matrices.items()):
        name = types[turn % len(types)]
        stored, values[module] = random_tensor(rng, name, shape)
        if dequantized:
            writer.add_tensor(f"{module}.weight", values[module])
        else:
            writer.add_tensor(f"{module}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[name])
    floats = {"blk.0.ffn_gate_inp": (EXPERTS, HIDDEN), "output_norm": HIDDEN}
    floats |= {f"blk.0.{part}_norm": HIDDEN for part in ("attn", "ffn")}
    floats |= {f"blk.0.attn_{part}_norm": HEAD for part in "qk"}
    for module, shape in floats.items():
        writer.add_tensor(f"{module}.weight", rng.normal(1, 0.2, shape).astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def byte_level_keys(pre="qwen2"):
    """A tokenizer of the 256 bytes, a few merges and two control tokens, with a template."""
    from tokenizers.pre_tokenizers import ByteLevel

    merges = ["1 2", "Ġ t", "h e", "Ġt he"]
    tokens = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges)]
    types = [1] * len(tokens) + [3, 3, 5]
    tokens += ["<|im_start|>", "<|im_end|>", "[PAD262]"]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types, "merges": merges}
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | {"tokenizer.chat_template": template}
