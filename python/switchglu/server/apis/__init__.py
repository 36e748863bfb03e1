"""Each API reads a body into a `Request`, and writes the `Completion` as its own JSON."""

from . import chat, completions, messages, responses, tokenize
from .answer import Answer, Writer

__all__ = ["Answer", "Writer", "chat", "completions", "messages", "responses", "tokenize"]
