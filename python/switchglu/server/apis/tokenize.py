"""/tokenize, which takes vLLM's `prompt` or `messages`, or llama.cpp's `content`."""

from ..._model import Sampling
from ..request import Json, Request, Text
from . import chat
from .bodies import Body, Flag, String, refuse, validate


class _Body(Body):
    model: String = None
    prompt: String = None
    content: String = None
    add_special_tokens: Flag = None
    add_special: Flag = None


def read(members: Json) -> Request:
    if "messages" in members:
        return chat.read(members)[0]
    body = validate(_Body, members)
    if (body.prompt is None) == (body.content is None):
        refuse("prompt", body.prompt, "a string, or else content or messages")
    # Each has its own server's default.
    wishes = (body.add_special_tokens, body.add_special, body.content is None)
    adds_start = next(wish for wish in wishes if wish is not None)
    text = body.prompt or body.content or ""
    return Request([text if adds_start else Text(text)], Sampling(0))
