"""The expert layers of published models, for benchmarks that need no weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    hidden: int
    width: int
    experts: int
    top_k: int
    mode: str = "affine"
    bias: bool = False
    activation: str = "swiglu"


DEFAULT_SHAPE = "qwen3-30b-a3b"
SHAPES = {
    DEFAULT_SHAPE: Shape(2048, 768, 128, 8),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, mode="mxfp4", bias=True, activation="clipped_swiglu"),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "qwen1.5-moe": Shape(2048, 1408, 60, 4),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
}


def find_shape(name: str) -> Shape:
    if shape := SHAPES.get(name.lower()):
        return shape
    raise ValueError(f"unknown shape {name!r}: expected one of {', '.join(SHAPES)}")
