"""`switchglu serve`, through OpenAI's client and through plain HTTP."""

import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer

import switchglu
import texts
from servers import CACHE, CHAT, COMPLETIONS, MESSAGES, PATIENCE, read, serving
from texts import QWEN, expected

PROMPT, TEXT = expected()["prompt_ids"], expected()["greedy_text"]
MAX_BODY = 8 << 20
# So many tokens take hours, and a request for them ends only if it is cancelled.
ENDLESS = 2**19
ENDLESS_REQUEST = {"prompt": "Hi", "max_tokens": ENDLESS, "ignore_eos": True}


def serving_endlessly(folder):
    """One request runs, and one may wait."""
    limits = ["--cache-tokens", ENDLESS, "--max-sequences", 1, "--max-queue", 1]
    return serving(texts.with_context(folder, ENDLESS), *limits)


@pytest.fixture(scope="module")
def server():
    with serving(QWEN, "--name", "tiny") as server:
        yield server


def strictly(kind, answer):
    """The client itself builds its objects without checking them."""
    return kind.model_validate(answer.to_dict(), strict=True)


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_models_and_health(server):
    assert [strictly(Model, model).id for model in server.client.models.list()] == ["tiny"]
    assert server.ask("/health") == (200, {"status": "ok", "running": 0, "waiting": 0, "open": 0})
    assert server.client.models.retrieve("any/name") == server.client.models.list().data[0]
    assert server.text(extra_body={"top_k": -1}) == TEXT


def test_chat(server):
    answer = strictly(ChatCompletion, server.chat())
    (choice,) = answer.choices
    assert (answer.model, choice.message.content, choice.finish_reason) == ("tiny", TEXT, "length")
    assert counts(answer.usage) == (len(PROMPT), 32, len(PROMPT) + 32)
    assert server.chat(max_completion_tokens=3).usage.completion_tokens == 3
    assert server.text(messages=[*MESSAGES, choice.message, *MESSAGES]) != ""


def test_streamed_chat(server):
    stream = server.chat(stream=True, stream_options={"include_usage": True})
    *chunks, last = (strictly(ChatCompletionChunk, chunk) for chunk in stream)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == TEXT
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert (last.choices, counts(last.usage)) == ([], (len(PROMPT), 32, len(PROMPT) + 32))


def test_events_on_the_wire(server):
    with server.send(CHAT, {"messages": MESSAGES, "max_tokens": 2, "stream": True}) as connection:
        response = connection.getresponse()
        assert response.getheader("Content-Type") == "text/event-stream"
        assert re.fullmatch(rb"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", response.read())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client's, of the whole route.
@pytest.mark.parametrize("prompt", [expected()["prompt_text"], [expected()["prompt_text"]], PROMPT])
def test_completions(server, prompt):
    create = server.client.completions.create
    answer = strictly(Completion, create(model="any", prompt=prompt, max_tokens=32))
    assert (answer.choices[0].text, answer.usage.prompt_tokens) == (TEXT, len(PROMPT))
    choices = [c.choices[0] for c in create(model="any", prompt=prompt, max_tokens=32, stream=True)]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (
        TEXT,
        "length",
    )
    assert create(model="any", prompt=prompt).usage.completion_tokens == 16


@pytest.mark.parametrize("stop", [TEXT[10:20], ["absent", TEXT[10:20]]])
def test_stop_strings(server, stop):
    (choice,) = server.chat(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (TEXT[:10], "stop")
    chunks = server.chat(stop=stop, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT[:10]


def test_seed_gives_the_text_of_the_command(server):
    options = ["-t", 3, "--top-p", 0.9, "--top-k", 3, "--min-p", 0.1, "--seed", 7, "-n", 12]
    command = texts.run("generate", "-m", QWEN, "-p", texts.question(), "--device", "cpu", *options)
    keywords = {"temperature": 3, "top_p": 0.9, "extra_body": {"top_k": 3, "min_p": 0.1}}
    same, other = (server.text(seed=seed, max_tokens=12, **keywords) for seed in (7, 8))
    assert command.stdout == f"{as_printed(same)}\n" != f"{as_printed(other)}\n"


def as_printed(text):
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: ascii(code[0])[1:-1], text)


def test_sixteen_clients_get_the_text_of_the_command(device):
    """The added words leave the reference prompt, whose margins would hide a changed bit."""
    prompts = [texts.question() + " and then" * count for count in (0, 1, 9, 40)]
    options = ["--device", device, "--batch-invariant"]
    printed = [
        texts.run("generate", "-m", QWEN, "-p", prompt, "-n", 64, "-t", 0, *options).stdout
        for prompt in prompts
    ]
    assert len(set(printed)) == len(prompts)

    with serving(QWEN, *options, "--cache-tokens", 4096) as server, ThreadPoolExecutor(16) as pool:

        def ask(number):
            messages = [{"role": "user", "content": prompts[number % 4]}]
            if number < 8:
                return server.text(messages=messages, max_tokens=64)
            chunks = server.chat(messages=messages, max_tokens=64, stream=True)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        assert [f"{as_printed(text)}\n" for text in pool.map(ask, range(16))] == printed * 4


@pytest.mark.parametrize(("prompt_end", "opening"), [("\n", ["<think>"]), ("<think>", [])])
def test_reasoning_is_apart(tmp_path, prompt_end, opening):
    pieces = [*opening, "Let me", " see\n", "</think>", "\n\nIt is", " 4"]
    with serving(texts.scripted(tmp_path, pieces, prompt_end)) as server:
        answer = server.chat()
        deltas = [chunk.choices[0].delta.to_dict() for chunk in server.chat(stream=True)]
    (choice,) = answer.choices
    streamed = ["".join(d.get(key, "") for d in deltas) for key in ("reasoning_content", "content")]
    whole = [choice.message.reasoning_content, choice.message.content]
    assert whole == streamed == ["Let me see", "It is 4"]
    assert choice.finish_reason == "stop"
    assert answer.usage.completion_tokens_details.reasoning_tokens == 3


def test_variables_reach_the_template(tmp_path):
    source = "{{ raise_exception([reasoning_effort, enable_thinking, documents[0].text] | join) }}"
    extra = {"chat_template_kwargs": {"enable_thinking": False, "documents": [{"text": "<think>"}]}}
    with (
        serving(texts.variant(tmp_path, {"chat_template.jinja": source})) as server,
        pytest.raises(openai.BadRequestError, match="the chat template failed: lowFalse<think>"),
    ):
        server.chat(reasoning_effort="low", extra_body=extra)


def test_parameters_that_change_nothing_are_accepted(server):
    neutral = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "tools": [], "audio": None}
    assert server.text(user="u", response_format={"type": "text"}, stop=None, **neutral) == TEXT


@pytest.mark.parametrize("name", ["repetition_penalty", "repeat_penalty"])
def test_repetition_penalty(server, name):
    ids = switchglu.Model.load(QWEN).generate(PROMPT, 32, temperature=0, repetition_penalty=50)
    text = Tokenizer.from_file(str(QWEN / "tokenizer.json")).decode(ids)
    assert server.text(extra_body={name: 50}) == text != TEXT


def test_generation_config_is_followed_or_named_in_a_warning(tmp_path, server):
    settings = {"repetition_penalty": 50, "no_repeat_ngram_size": 2}
    with serving(texts.variant(tmp_path, {"generation_config.json": settings})) as penalizing:
        assert re.match("switchglu: warning: .* no_repeat_ngram_size\n", penalizing.log)
        assert penalizing.text() == server.text(extra_body={"repetition_penalty": 50}) != TEXT
        assert penalizing.text(extra_body={"repeat_penalty": 1}) == TEXT


def test_other_servers_hints_are_ignored(server):
    hints = {"cache_prompt": True, "keep_alive": "5m", "repeat_penalty": 1, "mirostat_tau": 5}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = server.chat(stream=True, stream_options=options, extra_body=hints)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT
    unlimited = {"prompt": [1] * (CACHE - 20), "max_tokens": -1, "ignore_eos": True}
    assert server.ask(COMPLETIONS, unlimited)[1]["usage"]["completion_tokens"] == 20


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (CHAT, {"n": 129}, "n is 129: expected 1 to 128"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "expected 0 to 20"),
        (CHAT, {"top_logprobs": 2}, "logprobs is missing"),
        (CHAT, {"presence_penalty": 2.5}, "presence_penalty is 2.5"),
        (CHAT, {"logit_bias": {"a": 1}}, "token ids as its keys"),
        (CHAT, {"logit_bias": {"99999": 1}}, "the token 99999"),
        (CHAT, {"logit_bias": {"1": 101}}, "from -100 to 100"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function is missing"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "a b"}}]}, "name is 'a b'"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema is missing"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "no way to end"),
        (CHAT, {"echo": True}, "echo is not supported"),
        (CHAT, {"temprature": 1}, "temprature is not supported"),
        (CHAT, {"stream_options": {"other": 1}}, "stream_options.other is not supported"),
        (CHAT, {"messages": None}, "messages is missing"),
        (CHAT, {"messages": []}, "expected a list of one or more"),
        (CHAT, {"messages": IMAGE}, "images, video, audio and files are not supported"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "messages cannot be set"),
        (CHAT, {"chat_template_kwargs": {"mood": "calm"}}, "does not read mood"),
        (CHAT, {"documents": [{"text": "a"}]}, "would drop documents[0].text"),
        (
            CHAT,
            {"reasoning_effort": "a", "chat_template_kwargs": {"reasoning_effort": "b"}},
            "same",
        ),
        (CHAT, {"repeat_penalty": 0}, "repetition_penalty"),
        (CHAT, {"repeat_penalty": 1, "repetition_penalty": 2}, "the same as repetition_penalty"),
        (CHAT, {"repeat_penalty": 2, "repeat_last_n": 64}, "repeat_last_n is 64"),
        (CHAT, {"mirostat": 2}, "mirostat is not supported, except as 0"),
        (CHAT, {"max_tokens": -2}, "max_tokens is -2"),
        (CHAT, {"max_tokens": 0}, "max_tokens is 0"),
        (CHAT, {"max_tokens": True}, "max_tokens is True"),
        (CHAT, {"temperature": "0"}, "temperature is '0'"),
        (CHAT, {"temperature": -1, "stream": True}, "temperature"),
        (CHAT, {"temperature": 10**400}, "expected a finite number"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"top_k": 2**40}, "top_k"),
        (CHAT, {"seed": 2**70}, "seed"),
        (CHAT, {"stream": "yes"}, "expected true or false"),
        (CHAT, {"stop": [1]}, "stop is [1]"),
        (CHAT, {"stop": ["x"] * 17}, "expected at most 16"),
        (COMPLETIONS, {"logprobs": -1}, "expected 0 to 20"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "or a list of those"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "at most 128 choices"),
        (COMPLETIONS, {"prompt": ["a", [99999]]}, "99999"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": "\ud800"}, "expected UTF-8"),
        (COMPLETIONS, {"prompt": [99999]}, "99999"),
        (COMPLETIONS, {"prompt": [2**64]}, "an id in prompt"),
    ],
)
def test_bad_parameter(server, path, change, message):
    good = {"max_tokens": 1} | ({"messages": MESSAGES} if path == CHAT else {"prompt": "Hi"})
    status, error = server.ask(path, good | change)
    assert (status, error.type) == (400, "invalid_request_error")
    assert message in error.message
    assert server.ask(path, good)[0] == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"top_p": NaN}', b'"\xff"', b"[" * 100_000], ids=lambda b: b[:16]
)
def test_bad_json(server, body):
    status, error = server.ask(CHAT, body)
    assert status == 400
    assert error.message.startswith("the body is")


def test_repeated_key_loses_no_text(server):
    assert (
        "gives prompt twice" in server.ask(COMPLETIONS, b'{"prompt":"a","prompt":"b"}')[1].message
    )
    assert server.ask(COMPLETIONS, b'{"prompt":"a","prompt":"a"}')[0] == 200


def test_unknown_route_and_method(server):
    assert server.ask("/v1/embeddings", {})[0] == 404
    assert server.ask(CHAT)[0] == 405


def test_size_of_a_body(server):
    full = b'{"prompt": "Hi", "max_tokens": 1}'.ljust(MAX_BODY)
    assert server.ask(COMPLETIONS, full)[0] == 200
    assert server.ask(COMPLETIONS, iter([full, b" "]))[1].code == "request_too_large"
    # A declared length is refused without waiting for the body.
    assert server.ask(COMPLETIONS, b"", headers={"Content-Length": MAX_BODY + 1})[0] == 413


def test_length_of_a_prompt(server):
    _, answer = server.ask(COMPLETIONS, {"prompt": [1] * (CACHE - 1), "ignore_eos": True})
    assert answer["usage"]["total_tokens"] == CACHE
    assert answer["choices"][0]["finish_reason"] == "length"
    for path, body in [
        (COMPLETIONS, {"prompt": [1] * CACHE}),
        (COMPLETIONS, {"prompt": "word " * 1_000_000}),
        (CHAT, {"messages": MESSAGES * 100, "stream": True}),
    ]:
        status, error = server.ask(path, body)
        assert (status, error.code) == (400, "context_length_exceeded")
        assert f"expected fewer than {CACHE}" in error.message


@pytest.mark.parametrize("by_option", [True, False])
def test_api_key(by_option):
    env = os.environ | {"SWITCHGLU_API_KEY": "other" if by_option else "k"}
    with serving(QWEN, *["--api-key", "k"] * by_option, env=env) as server:
        assert server.text() == TEXT
        assert server.ask("/health")[0] == 200
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="other").models.list()
        assert server.ask(CHAT, {"messages": MESSAGES})[0] == server.ask("/metrics")[0] == 401
        assert server.ask("/v1/models", headers={"x-api-key": "k"})[0] == 200
        assert server.ask("/v1/models", headers={"x-api-key": "other"})[0] == 401
        for value in ("k", "Basic k", "Bearer", "Bearer kk", "Bearer \xe9"):
            assert server.ask("/v1/models", headers={"Authorization": value})[0] == 401


@pytest.mark.parametrize("stream", [True, False])
def test_full_queue_and_clients_that_hang_up(tmp_path, stream):
    endless = ENDLESS_REQUEST | {"stream": stream}
    with serving_endlessly(tmp_path) as server, ExitStack() as first:
        first.enter_context(server.send(COMPLETIONS, endless))
        server.wait_for(running=1)
        with server.send(COMPLETIONS, endless):
            server.wait_for(waiting=1)
            with pytest.raises(openai.RateLimitError, match="the queue is full"):
                server.chat()
        server.wait_for(running=1, waiting=0, open=1)

        with server.send(CHAT, {"messages": MESSAGES, "max_tokens": 32}) as second:
            server.wait_for(waiting=1)
            first.close()
            assert read(second)[1]["choices"][0]["message"]["content"] == TEXT

        # So do a stop string, and a client that leaves in the middle of its body.
        assert server.text(stop=TEXT[10:20], max_tokens=None, extra_body={"ignore_eos": True})
        with server.send(CHAT, b"{", headers={"Content-Length": 100}):
            server.wait_for(open=0)
        server.wait_for(running=0, waiting=0, open=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=str)
def test_signal_fails_the_open_requests_and_ends_it(tmp_path, number):
    with serving_endlessly(tmp_path) as server:
        stream = server.chat(stream=True, max_tokens=None, extra_body={"ignore_eos": True})
        with server.send(COMPLETIONS, ENDLESS_REQUEST) as waiting:
            server.wait_for(running=1, waiting=1)
            server.process.send_signal(number)
            assert read(waiting)[0] == 503
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(PATIENCE) == 0


def test_logits_that_are_not_finite_fail_only_the_request(tmp_path):
    with serving(texts.overflowing(tmp_path)) as server:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.chat()
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.chat(stream=True))
        server.wait_for(running=0, open=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "absent"], "absent does not exist"),
        (["--api-key", ""], "the API key is empty"),
        (["--host", ""], "expected an address"),
        (["--allow-origin", "chat.example"], "--allow-origin is 'chat.example'"),
        (["--allow-host", "http://llm.example"], "--allow-host is 'http://llm.example'"),
        (["--max-sequences", 0], "--max-sequences"),
    ],
)
def test_error_is_one_line(arguments, message):
    result = texts.run("serve", "-m", QWEN, "--port", 0, *arguments, timeout=PATIENCE)
    assert message in texts.error_line(result)


def test_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = texts.run("serve", "-m", QWEN, "--port", taken.getsockname()[1], timeout=PATIENCE)
    assert "cannot listen on '127.0.0.1'" in texts.error_line(result)
