"""transformers and mlx-lm, before and after `switchglu.patch`."""

# Qwen3-30B-A3B
EXPERTS, TOP_K, HIDDEN, WIDTH, LAYERS = 128, 8, 2048, 768, 48
