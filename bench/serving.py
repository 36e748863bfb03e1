"""`python -m bench.serving`: what a client of the server waits for, through HTTP."""

import argparse
import asyncio
import multiprocessing
import os
import random
import socket
import statistics
import time
from contextlib import closing
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import aiohttp

from switchglu import _core, server
from switchglu._hub import find_model
from switchglu.cli.bench_model import Settings, Source, Workload
from switchglu.cli.options import choose_device
from switchglu.cli.shapes import is_random_model
from switchglu.text import Prompter
from switchglu.text.guide import Guides

STAND_IN = Path(__file__).parents[1] / "tests/data/models/qwen3_vl_moe"
"""A model of seeded weights borrows this one's tokenizer and template."""
TURNS, OPENING_TOKENS, ANSWER_TOKENS = 6, 1500, 32
LONG_TOKENS = 8000
STREAMS, STREAM_PROMPT = 32, 128
CACHE_TOKENS = 32768
PARTS = ("streams", "conversation", "queue")
GREEDY = {"temperature": 0, "ignore_eos": True}
WORDS = ("the", "sky", "is", "blue", "and", "light", "of", "sun", "water", "air")

Json = dict[str, Any]


def streams_without_http(model: _core.Model, new_tokens: int) -> None:
    """It decodes as `switchglu bench` does."""
    settings = Settings(max_tokens=new_tokens, ignore_eos=True)
    workload = Workload(model, settings, STREAMS, STREAM_PROMPT)
    batcher = workload.batcher("fused")
    workload.run(batcher, 2)
    _, rate = workload.run(batcher, new_tokens)
    print(f"{STREAMS} streams without HTTP: {rate:,.1f} tokens a second", flush=True)


def serve(arguments: argparse.Namespace, listener: socket.socket, ready: Event) -> None:
    device = choose_device(arguments.device)
    source = Source(arguments.model, device, bits=arguments.bits, act_bits=arguments.act_bits)
    model = source.load()
    if "streams" in arguments.parts:
        streams_without_http(model, arguments.new_tokens)

    def start() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The log of requests would bury the figures.
        ready.set()

    sequences = STREAMS if "streams" in arguments.parts else 2
    batcher = _core.Batcher(
        model, CACHE_TOKENS, sequences, caches_prefixes=True, has_log_probs=True
    )
    folder = STAND_IN if is_random_model(source.name) else find_model(source.name)
    with closing(Prompter(folder)) as prompter:
        guides = Guides(prompter.tokenizer, model.vocab_size, model.eos_ids)
        settings = server.Settings(source.name, sequences, STREAMS, stall_seconds=600)
        access = server.Access(None, [], None)
        server.run(listener, batcher, prompter, guides, settings, access, start)


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session, self._random = session, random.Random(0)

    async def post(self, path: str, body: Json) -> Json:
        async with self._session.post(path, json=body, raise_for_status=True) as response:
            answer: Json = await response.json()
            return answer

    async def timed(self, path: str, body: Json) -> tuple[float, Json]:
        began = time.perf_counter()
        answer = await self.post(path, body | GREEDY)
        return time.perf_counter() - began, answer

    def ids(self, count: int) -> list[int]:
        return self._random.choices(range(256), k=count)

    async def text(self, tokens: int) -> str:
        words = self._random.choices(WORDS, k=tokens)
        count = (await self.post("/tokenize", {"prompt": " ".join(words)}))["count"]
        return " ".join(words[: tokens * tokens // count])

    async def conversation(self) -> None:
        """A request for one token times the first, and a second one gets the whole answer."""
        path, waits = "/v1/chat/completions", []
        messages = [{"role": "system", "content": await self.text(OPENING_TOKENS)}]
        for turn in range(TURNS):
            messages.append({"role": "user", "content": f"Tell me more, in part {turn}."})
            waits.append((await self.timed(path, {"messages": messages, "max_tokens": 1}))[0])
            _, answer = await self.timed(path, {"messages": messages, "max_tokens": ANSWER_TOKENS})
            messages.append(
                {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}
            )
        first, *later = waits
        print(
            f"First token of the first turn: {first:.3f} s; of later ones: "
            f"{statistics.median(later):.3f} s, and at most {max(later):.3f} s"
        )

    async def short_behind_long(self) -> None:
        def ask(tokens: int) -> Any:
            return self.timed("/v1/completions", {"prompt": self.ids(tokens), "max_tokens": 1})

        long = asyncio.ensure_future(ask(LONG_TOKENS))
        waits = []
        while not long.done():
            await asyncio.sleep(self._random.random() / 100)
            waits.append((await ask(8))[0])
        print(
            f"Short requests during {LONG_TOKENS:,} tokens, which take {long.result()[0]:.3f} s: "
            f"{statistics.median(waits):.3f} s, and at most {max(waits):.3f} s"
        )

    async def streams(self, new_tokens: int) -> None:
        """It takes the difference of two lengths, which leaves the prompts' time out."""

        async def stream(tokens: int) -> None:
            body = {"prompt": self.ids(STREAM_PROMPT), "max_tokens": tokens, "stream": True}
            async with self._session.post(
                "/v1/completions", json=body | GREEDY, raise_for_status=True
            ) as response:
                async for _ in response.content.iter_any():
                    pass

        seconds = []
        for tokens in (2, 2, 2 + new_tokens):
            began = time.perf_counter()
            await asyncio.gather(*(stream(tokens) for _ in range(STREAMS)))
            seconds.append(time.perf_counter() - began)
        rate = STREAMS * new_tokens / (seconds[2] - seconds[1])
        print(f"{STREAMS} streams through HTTP: {rate:,.1f} tokens a second")


async def measure(port: int, arguments: argparse.Namespace) -> None:
    timeout = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", timeout=timeout) as session:
        client = Client(session)
        if "streams" in arguments.parts:
            await client.streams(arguments.new_tokens)
        if "conversation" in arguments.parts:
            await client.conversation()
        if "queue" in arguments.parts:
            await client.short_behind_long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True, help="as for switchglu bench")
    parser.add_argument("--device")
    parser.add_argument("--bits", type=int)
    parser.add_argument("--act-bits", type=int, choices=[8])
    parser.add_argument("-n", "--new-tokens", type=int, default=256, help="of each stream")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=serve, args=(arguments, listener, ready))
        process.start()
        try:
            while not ready.wait(1):
                if not process.is_alive():
                    raise SystemExit("the server did not start")
            asyncio.run(measure(listener.getsockname()[1], arguments))
        finally:
            process.terminate()
            process.join()


if __name__ == "__main__":
    main()
