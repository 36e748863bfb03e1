"""The body of a request for a completion. No parameter that would change the answer is ignored."""

import json
import reprlib
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .._model import Sampling
from .errors import ApiError

_MAX_TOKENS = 2**31 - 1
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.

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


# A field's description says what a refusal expected. Null is the same as absent.
_Flag = Annotated[bool | None, Field(description="true or false")]
_Int = Annotated[int | None, Field(description="a whole number")]
_Number = Annotated[int | float | None, Field(description="a number")]
_String = Annotated[str | None, Field(description="a string")]
_Object = Annotated[dict[Any, Any] | None, Field(description="an object")]


class _Body(BaseModel):
    model_config = ConfigDict(strict=True)


class _StreamOptions(_Body):
    include_usage: _Flag = None


class _Request(_Body):
    model: _String = None  # There is one model, under whatever name.
    max_tokens: _Int = None
    temperature: _Number = None
    top_k: _Int = None
    top_p: _Number = None
    min_p: _Number = None
    seed: _Int = None
    ignore_eos: _Flag = None
    repetition_penalty: _Number = None
    repeat_penalty: _Number = None  # This is llama.cpp's name for it.
    repeat_last_n: _Int = None
    stop: str | list[str] | None = Field(None, description="a string or a list of strings")
    stream: _Flag = None
    stream_options: _Object = None


class _CompletionRequest(_Request):
    prompt: str | list[Any] = Field(description="a string or a list")


class _ChatRequest(_Request):
    messages: list[Any] = Field(description="a list")
    max_completion_tokens: _Int = None
    chat_template_kwargs: _Object = None
    reasoning_effort: _String = None
    documents: list[Any] | None = Field(None, description="a list")


Body = TypeVar("Body", bound=_Body)


def read_parameters(body: bytes, *, is_chat: bool) -> Parameters:
    request: _Request
    prompt: Chat | str | list[int]
    if is_chat:
        request = chat = _validate(_ChatRequest, _parse(body))
        prompt, usual = _chat(chat), _MAX_TOKENS
        limit = _count("max_completion_tokens", chat.max_completion_tokens)
    else:
        request = completion = _validate(_CompletionRequest, _parse(body))
        prompt, usual, limit = _prompt(completion.prompt), _COMPLETION_TOKENS, None
    max_tokens = _count("max_tokens", request.max_tokens)
    sampling = Sampling(
        limit or max_tokens or usual,
        temperature=request.temperature,
        top_k=0 if request.top_k == -1 else request.top_k,  # Other servers turn it off so.
        top_p=request.top_p,
        min_p=request.min_p,
        seed=request.seed,
        ignore_eos=bool(request.ignore_eos),
        repetition_penalty=_repetition_penalty(request),
    )
    stop = request.stop or []
    options = _validate(_StreamOptions, request.stream_options or {}, "stream_options.")
    stops = [stop] if isinstance(stop, str) else stop
    return Parameters(prompt, sampling, stops, bool(request.stream), bool(options.include_usage))


def _validate(kind: type[Body], members: dict[str, Any], prefix: str = "") -> Body:
    fields = kind.model_fields
    try:
        body = kind.model_validate({name: members[name] for name in fields if name in members})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        _refuse(prefix + name, members.get(name), str(fields[name].description))
    for name, value in members.items():
        if name not in fields and value is not None:
            _check_off(prefix + name[:100], value)
    return body


def _check_off(name: str, value: object) -> None:
    off = _OFF.get(name, [])
    # To Python 0 is False, but a logprobs of 0 asks for the chosen token's.
    if name in _IGNORED or any(value == v and (value is v or v is not False) for v in off):
        return
    message = f"the parameter {name} is not supported"
    if off:
        message += f", except as {' or '.join(json.dumps(each) for each in off)}"
    raise ApiError(400, message, param=name, code="unsupported_parameter")


def _count(name: str, value: int | None) -> int | None:
    if value == -1:
        return _MAX_TOKENS
    if value is not None and value < 1:
        _refuse(name, value, "at least 1, or -1 for no limit")
    return value and min(value, _MAX_TOKENS)


def _repetition_penalty(request: _Request) -> float | None:
    ours, theirs = request.repetition_penalty, request.repeat_penalty
    if None not in (ours, theirs) and ours != theirs:
        _refuse("repeat_penalty", theirs, "the same as repetition_penalty")
    penalty = theirs if ours is None else ours
    if (window := request.repeat_last_n) not in (None, -1) and penalty != 1:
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


def _chat(request: _ChatRequest) -> Chat:
    variables = request.chat_template_kwargs or {}
    for name in ("reasoning_effort", "documents"):
        if (value := getattr(request, name)) is not None:
            if variables.get(name) not in (None, value):
                _refuse(name, value, f"the same as chat_template_kwargs.{name}")
            variables[name] = value
    return Chat(request.messages, variables)


def _prompt(value: str | list[Any]) -> str | list[int]:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
        value = value[0]
    if isinstance(value, list) and not set(map(type, value)) <= {int}:
        _refuse("prompt", value, "one string or one list of token ids")
    return value


def _refuse(name: str, value: object, expected: str) -> NoReturn:
    came = "missing" if value is None else reprlib.repr(value)
    raise ApiError(400, f"{name} is {came}: expected {expected}", param=name)
