"""The body of a request for a completion. No parameter that would change the answer is ignored."""

import json
import reprlib
from dataclasses import dataclass
from typing import Any, NoReturn

from .._generation import Sampling
from .errors import ApiError

_MAX_TOKENS = 2**31 - 1
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.
_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}

# These have no bearing on the text.
_IGNORED = {
    # OpenAI's.
    *("metadata", "parallel_tool_calls", "prediction", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "store", "user"),
    "stream_options.include_obfuscation",
    # vLLM's.
    *("cache_salt", "priority", "request_id", "stream_options.continuous_usage_stats"),
    # llama.cpp's and Ollama's.
    *("cache_prompt", "id_slot", "keep_alive", "n_cache_reuse", "return_progress"),
    "timings_per_token",
    # These tune llama.cpp's samplers that are accepted only when they are off.
    *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"),
}
# Clients send these unasked, with the values that turn them off.
_OFF: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "best_of": [1],
    "continue_final_message": [False],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [""],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logit_bias": [{}, []],
    "logprobs": [False],
    "min_tokens": [0],
    "mirostat": [0],
    "modalities": [["text"]],
    "n": [1],
    "n_probs": [0],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "stop_token_ids": [[]],
    "suffix": [""],
    "tfs_z": [1],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_a": [0],
    "top_logprobs": [0],
    "typical_p": [1],
    "use_beam_search": [False],
    "xtc_probability": [0],
}


@dataclass(frozen=True)
class Chat:
    messages: list[Any]
    variables: dict[str, Any]  # For the template.


@dataclass(frozen=True)
class Parameters:
    prompt: Chat | str | list[int]
    sampling: Sampling
    stops: list[str]
    stream: bool
    include_usage: bool


class _Fields:
    """An object whose members are taken one by one. Null is the same as absent."""

    def __init__(self, members: dict[str, Any], prefix: str = "") -> None:
        self._left = {name: value for name, value in members.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, *kinds: type, required: bool = False) -> Any:
        value = self._left.pop(name, None)
        is_number = float in kinds and type(value) is int
        if not (type(value) in kinds or is_number or (value is None and not required)):
            _refuse(self._prefix + name, value, " or ".join(_KINDS[kind] for kind in kinds))
        return value

    def count(self, name: str) -> int | None:
        value: int | None = self.take(name, int)
        if value == -1:
            return _MAX_TOKENS
        if value is not None and value < 1:
            _refuse(name, value, "at least 1, or -1 for no limit")
        return value and min(value, _MAX_TOKENS)

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            name = self._prefix + name[:100]
            off = _OFF.get(name, [])
            # To Python 0 is False, but a logprobs of 0 asks for the chosen token's.
            if name in _IGNORED or any(value == v and (value is v or v is not False) for v in off):
                continue
            message = f"the parameter {name} is not supported"
            if off:
                message += f", except as {' or '.join(json.dumps(each) for each in off)}"
            raise ApiError(400, message, param=name, code="unsupported_parameter")


def read_parameters(body: bytes, *, is_chat: bool) -> Parameters:
    fields = _Fields(_parse(body))
    fields.take("model", str)  # There is one model, under whatever name.
    max_tokens = fields.count("max_tokens")
    prompt: Chat | str | list[int]
    if is_chat:
        prompt = _chat(fields)
        max_tokens = fields.count("max_completion_tokens") or max_tokens or _MAX_TOKENS
    else:
        prompt = _prompt(fields.take("prompt", str, list, required=True))
    top_k = fields.take("top_k", int)
    sampling = Sampling(
        max_tokens or _COMPLETION_TOKENS,
        temperature=fields.take("temperature", float),
        top_k=0 if top_k == -1 else top_k,  # Other servers' way to turn it off.
        top_p=fields.take("top_p", float),
        min_p=fields.take("min_p", float),
        seed=fields.take("seed", int),
        ignore_eos=bool(fields.take("ignore_eos", bool)),
        repetition_penalty=_repetition_penalty(fields),
    )

    stop = fields.take("stop", str, list) or []
    stops = [stop] if isinstance(stop, str) else stop
    if not all(isinstance(each, str) for each in stops):
        _refuse("stop", stop, "a string or a list of strings")

    stream = bool(fields.take("stream", bool))
    options = _Fields(fields.take("stream_options", dict) or {}, "stream_options.")
    include_usage = bool(options.take("include_usage", bool))
    options.refuse_the_rest()
    fields.refuse_the_rest()
    return Parameters(prompt, sampling, stops, stream, include_usage)


def _repetition_penalty(fields: _Fields) -> float | None:
    """llama.cpp calls it repeat_penalty, and can confine it to the last tokens."""
    ours: float | None = fields.take("repetition_penalty", float)
    theirs: float | None = fields.take("repeat_penalty", float)
    if None not in (ours, theirs) and ours != theirs:
        _refuse("repeat_penalty", theirs, "the same as repetition_penalty")
    penalty = theirs if ours is None else ours
    if (window := fields.take("repeat_last_n", int)) not in (None, -1) and penalty != 1:
        _refuse("repeat_last_n", window, "-1, since the penalty covers the whole sequence")
    return penalty


def _parse(body: bytes) -> dict[str, Any]:
    def refuse_constant(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a number")

    try:
        value = json.loads(body, parse_constant=refuse_constant, object_pairs_hook=_members)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, f"the body is {reprlib.repr(value)}: expected an object")
    return value


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep only the last value of a repeated key."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise ApiError(400, f"the body gives {key[:100]} twice", code="invalid_json")
        members[key] = value
    return members


def _chat(fields: _Fields) -> Chat:
    variables = fields.take("chat_template_kwargs", dict) or {}
    for name, kind in (("reasoning_effort", str), ("documents", list)):
        if (value := fields.take(name, kind)) is not None:
            if variables.get(name) not in (None, value):
                _refuse(name, value, f"the same as chat_template_kwargs.{name}")
            variables[name] = value
    return Chat(fields.take("messages", list, required=True), variables)


def _prompt(value: str | list[Any]) -> str | list[int]:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
        value = value[0]
    if isinstance(value, list) and not set(map(type, value)) <= {int}:
        _refuse("prompt", value, "one string or one list of token ids")
    return value


def _refuse(name: str, value: object, expected: str) -> NoReturn:
    came = "missing" if value is None else reprlib.repr(value)
    raise ApiError(400, f"{name} is {came}: expected {expected}", param=name)
