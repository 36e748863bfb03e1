"""The server's thread, over a batcher whose device fails."""

import asyncio

import pytest

from switchglu import Model, _core
from switchglu._model import Sampling
from switchglu.server.engine import Engine, Ticket
from switchglu.server.errors import ApiError
from switchglu.server.routes import Routes, Settings
from texts import QWEN


class Faulty:
    def __init__(self, batcher):
        self.batcher, self.is_broken = batcher, False

    def __getattr__(self, name):
        return getattr(self.batcher, name)

    def step(self):
        if self.is_broken:
            raise RuntimeError("CUDA failed")
        return self.batcher.step()


def test_a_failed_step_fails_its_requests_and_the_health_check_until_one_succeeds():
    async def run():
        batcher = Faulty(_core.Batcher(Model.load(QWEN)._inner, 64, 1))
        engine = Engine(batcher)
        routes = Routes(engine, None, None, Settings("any", 1, 1, 60))

        async def ask():
            engine.submit(ticket := Ticket(), Sampling(1).request([1, 2]))
            return await ticket.take(60)

        try:
            batcher.is_broken = True
            with pytest.raises(ApiError):
                await ask()
            assert (await routes.health(None)).status == 503
            batcher.is_broken = False
            assert len(await ask()) == 1
            assert (await routes.health(None)).status == 200
        finally:
            await engine.close()

    asyncio.run(run())
