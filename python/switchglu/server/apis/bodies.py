"""Reading a body's JSON. No parameter that would change the answer is ignored."""

import hashlib
import json
import reprlib
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..._model import Sampling
from ..errors import ApiError
from ..request import Json

MAX_TOKENS = 2**31 - 1

# These have no bearing on the text.
_IGNORED = {
    # OpenAI's.
    *("metadata", "parallel_tool_calls", "prediction", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "store", "user"),
    "stream_options.include_obfuscation",
    *("client_metadata", "reasoning.summary", "reasoning.generate_summary"),
    # Anthropic's.
    *("cache_control", "context_management", "inference_geo", "thinking.display"),
    # vLLM's.
    *("priority", "request_id", "stream_options.continuous_usage_stats"),
    # llama.cpp's and Ollama's.
    *("id_slot", "keep_alive", "n_cache_reuse", "return_progress"),
    "timings_per_token",
    # These tune llama.cpp's samplers that are accepted only when they are off.
    *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"),
}
# Clients send these unasked, with the values that turn them off.
_OFF: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "background": [False],
    "bad_words": [[]],
    "best_of": [1],
    "continue_final_message": [False],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [""],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logprobs": [False],
    "min_tokens": [0],
    "mirostat": [0],
    "modalities": [["text"]],
    "n_probs": [0],
    "stop_token_ids": [[]],
    "suffix": [""],
    "tfs_z": [1],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_a": [0],
    "top_logprobs": [0],
    "truncation": ["disabled"],
    "text.verbosity": ["medium"],
    "typical_p": [1],
    "use_beam_search": [False],
    "xtc_probability": [0],
}


# A field's description says what a refusal expected. Null is the same as absent.
Flag = Annotated[bool | None, Field(description="true or false")]
Int = Annotated[int | None, Field(description="a whole number")]
Number = Annotated[int | float | None, Field(description="a number")]
String = Annotated[str | None, Field(description="a string")]
Object = Annotated[dict[Any, Any] | None, Field(description="an object")]
Objects = Annotated[list[dict[Any, Any]] | None, Field(description="a list of objects")]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)


class SamplingBody(Body):
    """What every API takes, if only as an extension."""

    model: String = None  # There is one model, under whatever name.
    stream: Flag = None
    temperature: Number = None
    top_k: Int = None
    top_p: Number = None
    min_p: Number = None
    seed: Int = None
    ignore_eos: Flag = None
    presence_penalty: Number = None
    frequency_penalty: Number = None
    repetition_penalty: Number = None
    repeat_penalty: Number = None  # This is llama.cpp's name for it.
    repeat_last_n: Int = None
    logit_bias: dict[str, int | float] | Annotated[list[Any], Field(max_length=0)] | None = Field(
        None, description="an object of numbers"
    )
    cache_salt: String = None  # vLLM's.
    cache_prompt: Flag = None  # llama.cpp's.

    def sampling(
        self, max_tokens: int, log_probs: int | None = None, scores_prompt: bool = False
    ) -> Sampling:
        biases = self.logit_bias or {}
        assert isinstance(biases, dict)
        if not all(token.isascii() and token.isdigit() and len(token) < 10 for token in biases):
            refuse("logit_bias", biases, "token ids as its keys")
        return Sampling(
            max_tokens,
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,  # Other servers turn it off so.
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            ignore_eos=bool(self.ignore_eos),
            repetition_penalty=self._repetition_penalty(),
            presence_penalty=self.presence_penalty or 0,
            frequency_penalty=self.frequency_penalty or 0,
            logit_bias={int(token): bias for token, bias in biases.items()},
            log_probs=log_probs,
            scores_prompt=scores_prompt,
            cache_salt=None if self.cache_prompt is False else _digest(self.cache_salt),
        )

    def _repetition_penalty(self) -> float | None:
        ours, theirs = self.repetition_penalty, self.repeat_penalty
        if None not in (ours, theirs) and ours != theirs:
            refuse("repeat_penalty", theirs, "the same as repetition_penalty")
        penalty = theirs if ours is None else ours
        if (window := self.repeat_last_n) not in (None, -1) and penalty != 1:
            refuse("repeat_last_n", window, "-1, since the penalty covers the whole sequence")
        return penalty


def _digest(salt: str | None) -> str:
    """The cache keeps a salt with each entry, so it gets a short one."""
    return hashlib.sha256(ascii(salt).encode()).hexdigest() if salt else ""


Kind = TypeVar("Kind", bound=Body)


def validate(kind: type[Kind], members: Json, prefix: str = "") -> Kind:
    fields = kind.model_fields
    try:
        body = kind.model_validate({name: members[name] for name in fields if name in members})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        refuse(prefix + name, members.get(name), str(fields[name].description))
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


def token_limit(name: str, value: int | None) -> int | None:
    if value == -1:
        return MAX_TOKENS
    if value is not None and value < 1:
        refuse(name, value, "at least 1, or -1 for no limit")
    return value and min(value, MAX_TOKENS)


def parse(body: bytes) -> Json:
    def refuse_constant(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a number")

    try:
        value = json.loads(body, parse_constant=refuse_constant, object_pairs_hook=_members)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError(400, f"the body is {reprlib.repr(value)}: expected an object")
    return value


def _members(pairs: list[tuple[str, Any]]) -> Json:
    """Python would keep only the last value of a repeated key."""
    members: Json = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise ApiError(400, f"the body gives {key[:100]} twice", code="invalid_json")
        members[key] = value
    return members


def refuse(name: str, value: object, expected: str) -> NoReturn:
    came = "missing" if value is None else reprlib.repr(value)
    raise ApiError(400, f"{name} is {came}: expected {expected}", param=name)


def check_kind(name: str, item: Json, expected: tuple[str, ...], default: str | None = None) -> str:
    """Gives the item's type."""
    if (kind := item.get("type") or default) not in expected:
        refuse(f"{name}.type", kind, " or ".join(expected))
    return str(kind)


def objects(name: str, value: object) -> list[tuple[str, Json]]:
    """Gives a list's elements with their names."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        refuse(name, value, "a list of objects")
    return [(f"{name}[{number}]", each) for number, each in enumerate(value)]


def string(name: str, item: Json, key: str) -> str:
    if not isinstance(value := item.get(key), str):
        refuse(f"{name}.{key}", value, "a string")
    return value


def read_format(name: str, form: Json | None, holder: str | None = None) -> Json | None:
    """Gives the schema of an answer in words. It lies in `form`, or in its member `holder`."""
    kinds = ("text", "json_object", "json_schema")
    if form is None or (kind := check_kind(name, form, kinds)) == "text":
        return None
    if form.get("schema") is not None:
        holder = None  # llama.cpp has it there, under either type.
    elif kind == "json_object":
        return {"type": "object"}
    inner = form if holder is None else form.get(holder)
    if not isinstance(schema := inner.get("schema") if isinstance(inner, dict) else None, dict):
        refuse(".".join(filter(None, (name, holder, "schema"))), schema, "an object")
    return schema
