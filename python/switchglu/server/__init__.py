"""OpenAI's and Anthropic's HTTP APIs over a `Batcher`."""

from .access import Access, read_host, read_origin
from .app import run
from .routes import Settings

__all__ = ["Access", "Settings", "read_host", "read_origin", "run"]
