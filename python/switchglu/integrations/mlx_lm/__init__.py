"""The layer inside mlx-lm's models."""
