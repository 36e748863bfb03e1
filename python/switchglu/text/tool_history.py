"""Earlier calls of tools and their results, in the form that the model's template expects."""

import hashlib
from typing import Any

from .call_syntax import HarmonyCalls, JsonCalls, Syntax
from .messages import Message

Named = list[tuple[str, Message]]
"""Messages with their names in the request."""


def adapt_history(messages: Named, syntax: Syntax | None) -> Named:
    adapted: Named = []
    at = 0
    while at < len(messages):
        name, message = messages[at]
        end = at + 1
        while end < len(messages) and messages[end][1]["role"] == "tool":
            end += 1
        if message["role"] == "tool" or (end > at + 1 and "tool_calls" not in message):
            raise ValueError(
                f"{messages[end - 1][0]} is a tool's result, but follows no tool_calls"
            )
        if "tool_calls" in message:
            adapted += _exchange(name, message, messages[at + 1 : end], syntax)
        else:
            adapted.append((name, message))
        at = end
    return adapted


def _exchange(name: str, message: Message, results: Named, syntax: Syntax | None) -> Named:
    """Most templates write no ids, so each result gets its call's place and its tool's name."""
    calls: list[dict[str, Any]] = message["tool_calls"]
    unanswered = list(range(len(calls)))
    answers: dict[int, tuple[str, Message]] = {}
    for own, result in results:
        wanted = result.get("tool_call_id")
        place = next((n for n in unanswered if wanted in (None, calls[n]["id"])), None)
        if place is None:
            raise ValueError(
                f"{own}.tool_call_id is {wanted!r:.100}: expected an open call's in {name}"
            )
        unanswered.remove(place)
        answers[place] = (
            own,
            result | {"name": calls[place]["function"]["name"], "tool_call_id": calls[place]["id"]},
        )
    if unanswered and answers:
        raise ValueError(f"{name}.tool_calls[{unanswered[0]}] has no result, though others have")

    if isinstance(syntax, JsonCalls) and syntax.id_length:
        for place, call in enumerate(calls):
            call["id"] = hashlib.sha256(ascii(call["id"]).encode()).hexdigest()[: syntax.id_length]
            if place in answers:
                answers[place][1]["tool_call_id"] = call["id"]
    if not isinstance(syntax, HarmonyCalls):
        return [(name, message), *(answers[place] for place in sorted(answers))]

    # A message has one call, and whatever comes before that is analysis.
    said = "\n".join(filter(None, (message.pop(key, "") for key in ("thinking", "content"))))
    first = message | {"thinking": said} if said else message
    turns: Named = []
    for place, call in enumerate(calls):
        turns.append(
            (name, (first if place == 0 else {"role": "assistant"}) | {"tool_calls": [call]})
        )
        turns += [answers[place]] if answers else []
    return turns
