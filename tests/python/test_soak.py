"""Many clients at once, of which some misbehave: no wrong answer, no lost request, flat memory."""

import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import texts
from servers import CHAT, COMPLETIONS, serving

CLIENTS = 64
# Fewer pages than the running sequences could fill, so that some wait and some are preempted.
LIMITS = ["--cache-tokens", 1024, "--max-sequences", 32, "--max-queue", 4 * CLIENTS]
REQUESTS = [
    {
        "messages": [{"role": "user", "content": texts.question() + " and then" * words}],
        "max_tokens": tokens,
        "temperature": temperature,
        "seed": words,
        "ignore_eos": tokens > 100,
    }
    for words, tokens in [(0, 32), (1, 3), (9, 240), (40, 16)]
    for temperature in (0, 2)
]
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, "b", None]}, "c": {"type": "boolean"}},
}
_SCHEMA |= {"required": ["a"], "additionalProperties": False}
_TOOL = {"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}
REQUESTS += [
    REQUESTS[7] | {"max_tokens": 90} | more
    for more in (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
        {"tools": [_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        {"frequency_penalty": 2, "logprobs": True},
    )
]
TEMPLATE = "{{ tools | map(attribute='function.name') | join if tools }}{# <tool_call> #}"
BAD_BODIES = [b"{", {"prompt": [99999]}, {"prompt": [1] * 4096}, {"prompt": "Hi", "n": 0}]


def whole(server, request):
    status, answer = server.ask(CHAT, request)
    assert status == 200, answer
    return said(answer["choices"][0]["message"])


def said(message):
    calls = (call["function"]["arguments"] for call in message.get("tool_calls", []))
    return (message.get("content") or "") + "".join(f"call {each}" for each in calls)


def streamed(server, request):
    with server.send(CHAT, request | {"stream": True}) as connection:
        *events, last = connection.getresponse().read().removesuffix(b"\n\n").split(b"\n\n")
    assert last == b"data: [DONE]"
    deltas = [json.loads(event.removeprefix(b"data: "))["choices"][0]["delta"] for event in events]
    return "".join(map(said, deltas))


def hang_up_at_once(server, rng):
    with server.send(CHAT, rng.choice(REQUESTS)):
        pass


def hang_up_in_the_body(server, rng):
    with server.send(CHAT, b"{", headers={"Content-Length": 100}):
        time.sleep(rng.random() / 10)


def hang_up_in_the_answer(server, rng):
    endless = {"stream": True, "max_tokens": 200, "ignore_eos": True}
    with server.send(CHAT, rng.choice(REQUESTS) | endless) as connection:
        assert len(connection.getresponse().read(rng.randrange(1, 500))) > 0


def ask_badly(server, rng):
    assert server.ask(COMPLETIONS, rng.choice(BAD_BODIES))[0] == 400


MISCHIEF = [hang_up_at_once, hang_up_in_the_body, hang_up_in_the_answer, ask_badly]


def crowd(server, answers, seconds):
    """How often each thing was done. Every client does each at least once."""
    deadline = time.monotonic() + seconds

    def client(seed):
        rng, done = random.Random(seed), Counter()
        while not done or time.monotonic() < deadline:
            for act in rng.sample([whole, streamed, *MISCHIEF], 2 + len(MISCHIEF)):
                if act in MISCHIEF:
                    act(server, rng)
                else:
                    number = rng.randrange(len(REQUESTS))
                    assert act(server, REQUESTS[number]) == answers[number]
                done[act.__name__] += 1
        return done

    with ThreadPoolExecutor(CLIENTS) as pool:
        done = sum(pool.map(client, range(CLIENTS)), Counter())
    server.wait_for(running=0, waiting=0, open=0)
    return done


def resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+) kB", status)[1]) * 1024


@pytest.mark.parametrize("seconds", [0, pytest.param(300, marks=pytest.mark.long)])
def test_sixty_four_clients(seconds, tmp_path, device):
    template = TEMPLATE + (texts.QWEN / "chat_template.jinja").read_text()
    folder = texts.variant(tmp_path, {"chat_template.jinja": template})
    with serving(folder, "--batch-invariant", "--device", device, *LIMITS) as server:
        answers = [whole(server, request) for request in REQUESTS]
        assert len(set(answers)) == len(answers)
        assert answers[-2].startswith("call {")
        crowd(server, answers, seconds / 10)
        warm = resident_bytes(server)
        done = crowd(server, answers, seconds)
        growth = resident_bytes(server) - warm
        with server.send("/metrics") as connection:
            metrics = connection.getresponse().read().decode()
    for name in ("preemptions", "cached_tokens"):
        assert float(re.search(rf"^switchglu_{name}_total (.*)", metrics, re.M)[1]) > 0, name
    print(f"{dict(done)}: {warm:,} bytes grew by {growth:,}")
    assert growth < 8 << 20
