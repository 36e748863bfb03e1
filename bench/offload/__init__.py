"""Benchmarks of a model whose experts are in host memory."""
