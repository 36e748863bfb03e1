from typing import Any, TypeAlias

View: TypeAlias = tuple[int, str, tuple[int, ...], int, Any]
"""Contiguous, aligned, native-endian elements: address, type, shape, GPU or -1, and their owner."""
