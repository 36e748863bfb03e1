"""A forward pass that starts before the host has seen its tokens changes no result."""

import random

import pytest

from switchglu import Model, _core
from switchglu._model import Sampling
from test_prefix_cache import FOLDER, words

END = 5


@pytest.fixture(params=["qwen3_moe", "gemma4", "qwen3_5_moe"])
def model(request, device):
    return Model.load(FOLDER / f"{request.param}.gguf", device=device, batch_invariant=True)._inner


def converse(batcher, seed):
    """Returns each request's tokens and log-probabilities. Requests come and go at random."""
    chance, results, live = random.Random(seed), {}, {}

    def submit(turn, prompt):
        sampling = Sampling(
            40, 1, seed=turn, ignore_eos=True, log_probs=2, frequency_penalty=0.1 * (turn % 2)
        )
        live[batcher.submit(sampling.request(prompt))] = turn, prompt
        results[turn] = [], []

    waiting = [(turn, words(turn, length)) for turn, length in enumerate((1, 50, 63, 70))]
    while waiting or live:
        if waiting and chance.random() < 0.1:
            submit(*waiting.pop())
        outputs, details = batcher.step(), batcher.details()
        for number, token, finish in outputs:
            turn, prompt = live[number]
            tokens, log_probs = results[turn]
            tokens.append(token)
            log_probs += details[number][1]
            if finish or (token == END and len(tokens) > 9):
                batcher.cancel(number)
                del live[number]
                if turn < 8:  # Its next turn resumes from what it has left in the cache.
                    waiting.append((turn + 4, [*prompt, *tokens, 1]))
            elif token % 3 == 0:
                batcher.allow(number, b"\x0f" * 4)
    return results


@pytest.mark.parametrize(("cache_tokens", "caches"), [(256, False), (256, True), (4096, True)])
def test_penalties_masks_cancelling_and_cached_prefixes(model, cache_tokens, caches, monkeypatch):
    def batcher(runs_ahead):
        monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", runs_ahead)
        return _core.Batcher(model, cache_tokens, 3, caches, None, True)

    expected = converse(batcher("0"), 0)
    for seed in range(3):
        assert converse(batcher("1"), seed) == expected


@pytest.mark.parametrize(("runs_ahead", "steps"), [("0", 1), ("1", 2)])
def test_a_new_request_waits_only_for_the_pass_that_has_started(
    model, runs_ahead, steps, monkeypatch
):
    monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", runs_ahead)
    batcher = _core.Batcher(model, 1024, 2)
    batcher.submit(Sampling(50, ignore_eos=True).request([1]))
    batcher.step()
    batcher.submit(Sampling(1).request([2, 3]))
    assert [len(batcher.step()) for _ in range(steps)] == [1] * (steps - 1) + [2]


def test_the_next_turn_resumes_though_it_spells_the_last_token_otherwise(model, monkeypatch):
    def cached_tokens(runs_ahead):
        monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", runs_ahead)
        batcher, ids = _core.Batcher(model, 4096, 2, True, None, True), words(0, 80)
        number = batcher.submit(Sampling(150, 1, seed=0, ignore_eos=True).request(ids))
        for _ in range(120):
            ids += [token for _, token, _ in batcher.step()]
        batcher.cancel(number)
        batcher.step()
        number = batcher.submit(Sampling(1).request([*ids[:-1], ids[-1] ^ 1, 1]))
        batcher.step()
        return batcher.details()[number][0]

    assert cached_tokens("1") == cached_tokens("0") >= 192
