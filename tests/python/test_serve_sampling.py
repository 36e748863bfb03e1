"""What `switchglu serve` adds to plain sampling, against the definitions in float64."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
from openai.types.chat import ChatCompletion
from prometheus_client.parser import text_string_to_metric_families

import switchglu
from servers import CHAT, COMPLETIONS, MESSAGES, PATIENCE, serving
from switchglu.text.tokenizer import Tokenizer
from texts import QWEN, expected

PROMPT = expected()["prompt_ids"]
MODEL, TOKENIZER = switchglu.Model.load(QWEN), Tokenizer(QWEN)


@pytest.fixture(scope="module")
def server():
    with serving(QWEN, "--batch-invariant", "--cache-tokens", 8192) as server:
        yield server


def log_softmax(ids):
    logits = MODEL.logits(ids).astype(float)
    return logits - np.logaddexp.reduce(logits)


def complete(server, **body):
    status, answer = server.ask(COMPLETIONS, {"prompt": PROMPT, "temperature": 0} | body)
    assert status == 200, answer
    return answer


@pytest.mark.parametrize(
    ("presence", "frequency", "repetition", "bias"),
    [
        (-2, 0, 1, {}),
        (0, -1.5, 1, {}),
        (0, 0, 1, {"7": 100}),
        (0.5, 2, 1.3, {"7": 30, "9": 29.5, "11": -100}),
    ],
)
def test_penalties_choose_the_tokens_and_leave_the_log_probabilities(
    server, presence, frequency, repetition, bias
):
    ids, scores = [], []
    for _ in range(24):
        logits = MODEL.logits(PROMPT + ids).astype(float)
        seen = list({*PROMPT, *ids})
        logits[seen] *= np.where(logits[seen] < 0, repetition, 1 / repetition)
        for token, count in Counter(ids).items():
            logits[token] -= presence + frequency * count
        logits[[*map(int, bias)]] += [*bias.values()]
        scores.append(log_softmax(PROMPT + ids)[logits.argmax()])
        ids.append(int(logits.argmax()))
    assert ids != expected()["greedy_ids"][:24]
    settings = {
        "presence_penalty": presence,
        "frequency_penalty": frequency,
        "repetition_penalty": repetition,
        "logit_bias": bias,
    }
    (choice,) = complete(server, max_tokens=24, logprobs=0, ignore_eos=True, **settings)["choices"]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], scores, atol=1e-4)


def test_a_chat_has_the_likeliest_tokens_whole_and_streamed(server):
    options = {"max_tokens": 6, "logprobs": True, "top_logprobs": 20}
    answer = ChatCompletion.model_validate(server.chat(**options).to_dict(), strict=True)
    entries, ids = answer.choices[0].logprobs.content, expected()["greedy_ids"]
    assert [bytes(entry.bytes) for entry in entries] == [*map(TOKENIZER.bytes_of, ids[:6])]
    for count, entry in enumerate(entries):
        best = np.sort(log_softmax(PROMPT + ids[:count]))[::-1][:20]
        np.testing.assert_allclose(
            [entry.logprob, *(t.logprob for t in entry.top_logprobs)], [best[0], *best], atol=1e-4
        )
    parts = (chunk.choices[0].logprobs for chunk in server.chat(stream=True, **options))
    assert [entry for part in parts if part for entry in part.content] == entries


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_each_prompt_even_where_it_is_cached(server, max_tokens):
    prompts = [np.random.default_rng(n).integers(200, size=n).tolist() for n in (300, 1, 2)]
    complete(server, prompt=prompts)
    answer = complete(server, prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens)
    assert answer["usage"]["completion_tokens"] == 3 * max_tokens
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert (first, len(scores)) == (None, len(prompt) - 1 + max_tokens)
        assert choice["text"].startswith(TOKENIZER.decode(prompt))
        for at in {0, 254, 255, 256, 298} & {*range(len(prompt) - 1)}:
            row = log_softmax(prompt[: at + 1])
            likeliest = max(choice["logprobs"]["top_logprobs"][at + 1].values())
            np.testing.assert_allclose(
                [scores[at], likeliest], [row[prompt[at + 1]], row.max()], atol=1e-4
            )


def test_offsets_count_characters(server):
    (choice,) = complete(server, prompt="aé日 b", echo=True, logprobs=0, max_tokens=0)["choices"]
    offsets, tokens = choice["logprobs"]["text_offset"], choice["logprobs"]["tokens"]
    assert (choice["text"], choice["text"][offsets[-1] :]) == ("aé日 b", tokens[-1])


def test_each_choice_is_that_of_its_own_seed(server):
    hot = {"temperature": 3, "max_tokens": 8, "ignore_eos": True}
    prompts = [PROMPT, PROMPT[1:]]
    answer = complete(server, prompt=prompts, n=3, seed=5, **hot)
    alone = [
        complete(server, prompt=p, seed=5 + n, **hot)["choices"][0]["text"]
        for p in prompts
        for n in range(3)
    ]
    assert [(choice["index"], choice["text"]) for choice in answer["choices"]] == [
        *enumerate(alone)
    ]
    assert (len({*alone}), answer["usage"]["total_tokens"]) == (6, 2 * len(PROMPT) - 1 + 48)
    streamed = Counter()
    for chunk in server.chat(
        n=3, seed=5, stream=True, temperature=3, max_tokens=8, extra_body={"ignore_eos": True}
    ):
        streamed[chunk.choices[0].index] += len(chunk.choices[0].delta.content or "")
    assert [streamed[n] for n in range(3)] == [*map(len, alone[:3])]


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties][:2],
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 5}
SMALL = {"type": "integer", "minimum": -9, "maximum": 99}
SCHEMAS = [
    closed(
        a=closed(b=WORD, c={"type": "array", "items": SMALL, "minItems": 1, "maxItems": 3}),
        d={"enum": ["x", 1, None]},
    ),
    {
        "type": "array",
        "maxItems": 2,
        "items": {"anyOf": [closed(k={"const": "é"}, v=WORD), {"type": "boolean"}]},
    },
    closed(
        id={"type": "string", "pattern": "^[a-f]{3}-[0-9]$"},
        on={"type": "string", "format": "date"},
    ),
    {
        "$ref": "#/$defs/node",
        "$defs": {"node": closed(n=SMALL, w=WORD, next={"$ref": "#/$defs/node"})},
    },
]


def test_two_hundred_sampled_answers_validate(server):
    def ask(schema):
        form = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
        return server.chat(
            response_format=form, n=50, temperature=5, seed=0, max_tokens=900
        ).choices

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        for schema, choices in zip(SCHEMAS, pool.map(ask, SCHEMAS), strict=True):
            for choice in choices:
                jsonschema.validate(json.loads(choice.message.content), schema)
            assert len({choice.message.content for choice in choices}) > 5


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": WORD, "x-guidance": {"lenient": True}}, "not"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be followed"),
        ({"$ref": "https://example.invalid/schema"}, "cannot be followed"),
        ({"enum": [f"{n:0100}" for n in range(20_000)]}, "more than 1048576 characters"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused(server, schema, message):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    status, error = server.ask(CHAT, {"messages": MESSAGES, "response_format": form})
    assert (status, message in error.message) == (400, True), error


def test_a_prefix_is_cached_in_whole_pages_and_only_under_its_salt(server):
    def cached(prompt, **body):
        answer = complete(server, prompt=prompt, logprobs=3, **body)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"]

    prompt = [*range(20, 220)]
    count, fresh = cached(prompt)
    assert (count, cached(prompt)) == (0, (192, fresh))
    assert cached([*prompt[:130], 1, 2])[0] == 128
    assert cached(prompt, cache_prompt=False) == cached(prompt, cache_salt="mine") == (0, fresh)
    assert cached(prompt, cache_salt="mine")[0] == 192


def test_tokenize(server):
    _, answer = server.ask("/tokenize", {"messages": MESSAGES})
    assert (answer["tokens"], answer["count"]) == (PROMPT, len(PROMPT))
    for key in ("prompt", "content"):
        assert server.ask("/tokenize", {key: "Hi é"})[1]["tokens"] == TOKENIZER.encode("Hi é")
    assert server.ask("/tokenize", {})[0] == 400


def test_the_metrics_and_the_log_count_requests_without_their_text():
    with serving(QWEN) as server:
        for _ in range(2):
            complete(server, prompt=[5] * 100, max_tokens=3)
        assert server.ask(COMPLETIONS, {"prompt": "secret", "secret": 1})[0] == 400
        assert server.ask("/secret?secret")[0] == 404
        deadline = time.monotonic() + PATIENCE
        while len(server.lines) < 4:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        with server.send("/metrics") as connection:
            text = connection.getresponse().read().decode()
    families = text_string_to_metric_families(text)
    values = {
        (s.name.removeprefix("switchglu_"), *s.labels.values()): s.value
        for f in families
        for s in f.samples
    }
    counts = [values[f"{kind}_tokens_total",] for kind in ("prompt", "cached", "generated")]
    assert (counts, values["requests_total", COMPLETIONS, "400"]) == ([200, 64, 6], 1)
    assert values["time_to_first_token_seconds_count",] == 2
    assert server.lines[1].endswith("prompt=100 cached=64 new=3 finish=length\n")
    assert "secret" not in text + "".join(server.lines)
