"""OpenAI's HTTP API over a `Batcher`."""

from .app import run
from .routes import Settings

__all__ = ["Settings", "run"]
