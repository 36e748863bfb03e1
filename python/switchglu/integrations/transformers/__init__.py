"""The layer inside transformers' models."""
