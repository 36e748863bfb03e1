"""Seeded weights in ggml's block types."""

import gguf
import numpy as np
import numpy.typing as npt

HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"), (0,)),
}
"""Where a type's block has its float16 scales."""
_MEASURED_BLOCKS = 1024


def random_blocks(
    rng: np.random.Generator, name: str, count: int, rms: float
) -> npt.NDArray[np.uint8]:
    """Returns `count` blocks of weights of about `rms`. Every bit but a scale's is random."""
    kind = gguf.GGMLQuantizationType[name]
    blocks = rng.integers(256, size=(count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    factors = rng.uniform(-1, 1, (2, count, 1))

    def scale(size: float) -> float:
        if name == "MXFP4":
            blocks[:, :1] = np.round(127 + np.log2(size) + 1.5 * factors[0])
        for at, own in zip(HALVES.get(name, ()), factors, strict=False):
            blocks[:, at : at + 2] = (size * own).astype(np.float16).view(np.uint8)
        return float(gguf.dequantize(blocks[:_MEASURED_BLOCKS], kind).std())

    scale(rms / scale(1))
    return blocks
