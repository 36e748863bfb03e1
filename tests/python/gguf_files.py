"""GGUF files of seeded weights, written by the format's own package."""

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")

from bench.llama_cpp.blocks import HALVES, random_blocks  # noqa: E402

QUANTIZED = [*HALVES, "MXFP4"]
TYPES = [*QUANTIZED, "F32", "F16", "BF16"]
EXPERTS, HIDDEN, WIDTH, HEAD, VOCABULARY = 4, 256, 512, 64, 300


def random_tensor(rng, name, shape):
    """Returns the stored bytes and their values."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if weights == 1:
        stored = gguf.quantize(rng.normal(0, 0.05, shape).astype("f4"), kind).view(np.uint8)
        return stored, gguf.dequantize(stored, kind)
    if name not in TYPES:
        return np.zeros((*shape[:-1], shape[-1] // weights * size), np.uint8), None
    stored = random_blocks(rng, name, np.prod(shape) // weights, 0.05).reshape(*shape[:-1], -1)
    return stored, gguf.dequantize(stored, kind)


def write_model(
    path, types, *, keys=None, dequantized=False, architecture="qwen3moe", hidden=HIDDEN, **options
):
    """Writes one layer of Qwen3, whose matrices take the `types` in turn. Returns their values."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, architecture, **options)
    settings = {
        "block_count": 1,
        "context_length": 2048,
        "embedding_length": hidden,
        "attention.head_count": hidden // HEAD,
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
        "blk.0.ffn_gate_exps": (EXPERTS, WIDTH, hidden),
        "blk.0.ffn_up_exps": (EXPERTS, WIDTH, hidden),
        "blk.0.ffn_down_exps": (EXPERTS, hidden, WIDTH),
        "blk.0.attn_q": (hidden, hidden),
        "blk.0.attn_k": (2 * HEAD, hidden),
        "blk.0.attn_v": (2 * HEAD, hidden),
        "blk.0.attn_output": (hidden, hidden),
        "token_embd": (VOCABULARY, hidden),
        "output": (VOCABULARY, hidden),
    }
    values = {}
    for turn, (module, shape) in enumerate(matrices.items()):
        name = types[turn % len(types)]
        stored, values[module] = random_tensor(rng, name, shape)
        if dequantized:
            writer.add_tensor(f"{module}.weight", values[module])
        else:
            writer.add_tensor(f"{module}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[name])
    floats = {"blk.0.ffn_gate_inp": (EXPERTS, hidden), "output_norm": hidden}
    floats |= {f"blk.0.{part}_norm": hidden for part in ("attn", "ffn")}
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
