"""A GGUF file of Qwen3-30B-A3B with seeded weights, in the mixture of types that Q4_K_M has."""

import functools
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import numpy.typing as npt

from .blocks import random_blocks

LAYERS = 48
VOCABULARY, HIDDEN, WIDTH, EXPERTS, HEADS, KV_HEADS, HEAD = 151_936, 2048, 768, 128, 32, 4, 128
SETTINGS = {
    "context_length": 40_960,
    "vocab_size": VOCABULARY,
    "embedding_length": HIDDEN,
    "feed_forward_length": 8 * WIDTH,
    "expert_feed_forward_length": WIDTH,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
}
_POOL_BLOCKS = 200_003
"""A tensor repeats so many blocks. It is a prime, so that no two rows are alike."""
_BRANCH_GAIN = 0.1
"""The layers add little to a token's embedding, which keeps the routing spread."""

Matrices = dict[str, tuple[str, tuple[int, ...], float]]
"""Each module's type, shape and gain."""


def _matrices(layers: int, experts: str | None) -> Matrices:
    matrices: Matrices = {
        "token_embd": ("Q4_K", (VOCABULARY, HIDDEN), HIDDEN**0.5),
        "output": ("Q6_K", (VOCABULARY, HIDDEN), 1),
    }
    for layer in range(layers):
        # Half of the layers get more bits: the first and last eighth, and a third of the others.
        is_fine = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        finer = "Q6_K" if is_fine else "Q4_K"
        own: Matrices = {
            "attn_q": ("Q4_K", (HEADS * HEAD, HIDDEN), 1),
            "attn_k": ("Q4_K", (KV_HEADS * HEAD, HIDDEN), 1),
            "attn_v": (finer, (KV_HEADS * HEAD, HIDDEN), 1),
            "attn_output": ("Q4_K", (HIDDEN, HEADS * HEAD), _BRANCH_GAIN),
            "ffn_gate_exps": (experts or "Q4_K", (EXPERTS, WIDTH, HIDDEN), 1),
            "ffn_up_exps": (experts or "Q4_K", (EXPERTS, WIDTH, HIDDEN), 1),
            "ffn_down_exps": (experts or finer, (EXPERTS, HIDDEN, WIDTH), _BRANCH_GAIN),
        }
        matrices |= {f"blk.{layer}.{name}": matrix for name, matrix in own.items()}
    return matrices


def write_model(path: Path, layers: int = LAYERS, experts: str | None = None) -> None:
    """`experts` is a type for all the experts' matrices. One tensor is in memory at a time."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_tokenizer_model("none")
    for key, value in (SETTINGS | {"block_count": layers}).items():
        kind = gguf.GGUFValueType.FLOAT32 if isinstance(value, float) else gguf.GGUFValueType.UINT32
        writer.add_key_value(f"qwen3moe.{key}", value, kind)

    floats = {"output_norm": np.ones(HIDDEN, "f4")}
    for layer in range(layers):
        norms = {"attn": HIDDEN, "ffn": HIDDEN, "attn_q": HEAD, "attn_k": HEAD}
        floats |= {f"blk.{layer}.{name}_norm": np.ones(size, "f4") for name, size in norms.items()}
        router = rng.normal(0, HIDDEN**-0.5, (EXPERTS, HIDDEN))
        # The converter widens the checkpoint's bfloat16 routers.
        floats[f"blk.{layer}.ffn_gate_inp"] = router.astype(ml_dtypes.bfloat16).astype("f4")
    for module, values in floats.items():
        writer.add_tensor_info(f"{module}.weight", values.shape, values.dtype, values.nbytes)

    @functools.cache
    def pool(name: str, rms: float) -> npt.NDArray[np.uint8]:
        return random_blocks(rng, name, _POOL_BLOCKS, rms)

    tensors = []
    for module, (name, shape, gain) in _matrices(layers, experts).items():
        stored = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[name])
        size = int(np.prod(stored))
        writer.add_tensor_info(
            f"{module}.weight", stored, np.dtype("u1"), size, gguf.GGMLQuantizationType[name]
        )
        tensors.append((pool(name, gain * shape[-1] ** -0.5), size))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in floats.values():
        writer.write_tensor_data(values)
    for blocks, size in tensors:
        writer.write_tensor_data(np.resize(np.roll(blocks, rng.integers(len(blocks)), 0), size))
    writer.close()
