"""A model that says what a test tells it to, behind the real text layer and the real server."""

import asyncio
import json
import os
import random
import socket
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from aiohttp import web
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from servers import Server
from switchglu._model import Sampling
from switchglu.server import Access, Settings, app
from switchglu.server.engine import Engine
from switchglu.server.monitor import Monitor
from switchglu.server.routes import Routes
from switchglu.text import Prompter, Reply, join
from switchglu.text.guide import Guides

_QWEN = "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call>"
# Each family's published template, as llama.cpp names it, and its control tokens, the end first.
FAMILIES = {
    "qwen3": ("Qwen-Qwen3-0.6B", _QWEN),
    "qwen2": ("Qwen-Qwen2.5-7B-Instruct", "<|im_end|> <|im_start|> <tool_call> </tool_call>"),
    "qwen3_coder": ("Qwen3-Coder", _QWEN),
    "qwen3_5": ("Qwen3.5-4B", _QWEN),
    "glm4": (
        "GLM-4.6",
        "<|observation|> <|user|> <|assistant|> <think> </think> <tool_call> </tool_call> "
        "<arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "minimax": (
        "MiniMax-M2",
        "[e~[ ]~b] <think> </think> <minimax:tool_call> </minimax:tool_call>",
    ),
    "gemma4": (
        "google-gemma-4-31B-it",
        '<|tool_response> <turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
    ),
    "gpt_oss": (
        "openai-gpt-oss-120b",
        "<|call|> <|return|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
    ),
    "granite": (
        "ibm-granite-granite-3.3-2B-Instruct",
        "<|end_of_text|> <|start_of_role|> <|end_of_role|> <|tool_call|>",
    ),
    "mixtral": (
        "mistralai-Mistral-Nemo-Instruct-2407",
        "</s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS]",
    ),
}


def prompter_of(family, folder, template=None):
    """Without a `template` it takes the family's own, from the folder SWITCHGLU_TEMPLATES."""
    name, tokens = FAMILIES[family]
    if template is None:
        if "SWITCHGLU_TEMPLATES" not in os.environ:
            pytest.skip("needs SWITCHGLU_TEMPLATES")
        template = (Path(os.environ["SWITCHGLU_TEMPLATES"]) / f"{name}.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([AddedToken(token, normalized=False) for token in tokens.split()])
    inner.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": tokens.split()[0], "bos_token": "", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return closing(Prompter(folder))


def guides_of(prompter):
    return Guides(prompter.tokenizer, prompter.tokenizer.size, [])


def hear(prompter, prompt, form, ids, finish="stop", stops=()):
    """Gives the reply to which the model wrote `ids`, and its text."""
    reply = Reply(prompter.tokenizer, prompt, stops, False, prompter.call_finder(form))
    deltas = []
    for count, token in enumerate([*ids, *[prompter.tokenizer.eos_id] * (finish == "stop")], 1):
        if reply.finish is None:
            deltas.append(
                reply.add(token, "length" if finish == "length" and count == len(ids) else None)
            )
    return reply, join(*deltas)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def babble(prompter, guide, seed):
    """Writes at random whatever the guide allows. It likes what ends a text, so that it ends."""
    rng, tokenizer = random.Random(seed), prompter.tokenizer
    endings = [
        tokenizer.encode(text) for text in ('"', "]", "}", ",", "</parameter>", "<tool_call>")
    ]
    endings += [[token] for token in tokenizer.control]
    ids, wished, mask = [], [], guide.mask()
    while True:
        choices = allowed(mask)
        if not wished and rng.random() < 0.3:
            wished = list(rng.choice([each for each in endings if each[0] in choices] or [[]]))
        token = (
            wished.pop(0)
            if wished and wished[0] in choices
            else (wished.clear() or rng.choice(choices))
        )
        if token == tokenizer.eos_id:
            return ids
        ids.append(token)
        mask = guide.mask(after=token)


class Script:
    """It stands for a batcher. Each request gets the next of `replies`, and then the end token."""

    max_length, waiting, cache_usage, preemptions = 1 << 16, 0, 0, 0

    def __init__(self, tokenizer):
        self.replies, self.prompts = [], []
        self._tokenizer, self._open, self._masks = tokenizer, {}, {}

    @property
    def running(self):
        return len(self._open)

    def submit(self, request):
        prompt, mask, max_tokens = request
        number = len(self.prompts)
        self.prompts.append(self._tokenizer.decode(prompt))
        self._masks[number] = mask
        self._open[number] = [*self._tokenizer.encode(self.replies.pop(0)), self._tokenizer.eos_id][
            :max_tokens
        ]
        return number

    def step(self):
        outputs = []
        for number, ids in list(self._open.items()):
            token, mask = ids.pop(0), self._masks.pop(number, b"")
            assert not mask or token in allowed(mask), self._tokenizer.decode([token, *ids])
            outputs.append((number, token, None if ids else "length"))
            if not ids:
                self.cancel(number)
        return outputs

    def allow(self, number, mask):
        self._masks[number] = mask

    def cancel(self, number):
        self._open.pop(number, None)

    def draft(self, number):
        return []

    def details(self):
        return {}


@contextmanager
def serving_script(prompter):
    """Gives a `Server` in this process, whose `script` says what it answers."""
    script, loop = Script(prompter.tokenizer), asyncio.new_event_loop()
    listener = socket.create_server(("127.0.0.1", 0))

    async def start():
        engine, monitor = Engine(script), Monitor(script)
        routes = Routes(engine, prompter, guides_of(prompter), Settings("scripted", 8, 8, 60))
        runner = web.AppRunner(app.application(routes, Access(None, [], None), monitor))
        await runner.setup()
        await web.SockSite(runner, listener).start()
        return engine, monitor, runner

    server = Server.__new__(Server)
    server.script, server.port = script, listener.getsockname()[1]
    server.connect_to(f"http://127.0.0.1:{server.port}/v1")
    engine, monitor, runner = loop.run_until_complete(start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    plain = mock.patch.object(
        Sampling, "request", lambda self, ids, mask: (ids, mask, self.max_tokens)
    )
    try:
        with plain, server.client:
            yield server
    finally:
        for end in (engine.close, runner.cleanup):
            asyncio.run_coroutine_threadsafe(end(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
        monitor.close()
