"""A cached prefix changes no bit, in each kind of model and however little room there is."""

import random
from pathlib import Path

import pytest

from switchglu import Model, _core
from switchglu._model import Sampling

FOLDER = Path(__file__).parents[1] / "data" / "gguf"
# Attention, sliding windows, delta-nets, and an indexer with n-grams.
FAMILIES = ["qwen3_moe", "gemma4", "qwen3_5_moe", "qwen4_exp"]


@pytest.fixture(params=FAMILIES)
def model(request, device):
    return Model.load(FOLDER / f"{request.param}.gguf", device=device, batch_invariant=True)._inner


def run(batcher, prompts, max_tokens=5, **settings):
    """Gives each prompt's tokens with their log-probabilities, and its cached tokens."""
    sampling = Sampling(max_tokens, 1, seed=1, ignore_eos=True, log_probs=3, **settings)
    numbers = [batcher.submit(sampling.request(prompt)) for prompt in prompts]
    tokens, cached = {n: [] for n in numbers}, dict.fromkeys(numbers, 0)
    while batcher.running or batcher.waiting:
        outputs, details = batcher.step(), batcher.details()
        for number, token, _ in outputs:
            tokens[number].append((token, details[number][1]))
            cached[number] += details[number][0]
    return [*tokens.values()], [*cached.values()]


def fresh(model, prompts, *arguments, **settings):
    return run(_core.Batcher(model, 4096, 1, has_log_probs=True), prompts, *arguments, **settings)[
        0
    ]


def caching(model, cache_tokens=4096, sequences=4, snapshots=None):
    return _core.Batcher(model, cache_tokens, sequences, True, snapshots, has_log_probs=True)


def words(seed, count):
    return random.Random(seed).choices(range(32), k=count)


@pytest.mark.parametrize("dropped", [0, 3])
def test_each_turn_reads_little_more_than_what_is_new(model, dropped):
    """A template may drop the tokens that opened the last answer, and that answer's own."""
    batcher, prompt = caching(model), words(0, 140)
    for turn in range(4):
        (tokens,), (cached,) = run(batcher, [prompt], 9)
        assert [tokens] == fresh(model, [prompt], 9)
        assert cached >= 128 if turn else cached == 0
        answer = [] if dropped else [token for token, _ in tokens]
        prompt = prompt[: len(prompt) - dropped] + answer + words(turn + 1, 20)


def test_prompts_that_come_together_read_their_common_start_once(model):
    prompts = [words(0, 200) + words(n, 10) for n in range(1, 5)]
    tokens, cached = run(caching(model), prompts)
    assert (tokens, cached) == (fresh(model, prompts), [0, 192, 192, 192])


def test_the_least_recently_used_prefix_goes_first(model):
    batcher = caching(model, 4 * 64, 1, snapshots=2)

    def cached(seed, more):
        return run(batcher, [words(seed, 64 + more)], 1)[1][0]

    # Each entry takes two of the four pages.
    assert [cached(1, 1), cached(2, 1), cached(1, 2), cached(3, 1), cached(1, 3)] == [
        0,
        0,
        64,
        0,
        64,
    ]
    assert [cached(4, 1), cached(5, 1), cached(6, 1), cached(1, 4)] == [0, 0, 0, 0]


@pytest.mark.parametrize(("cache_tokens", "snapshots"), [(256, 1), (448, 3), (4096, 0), (4096, 9)])
def test_a_crowd_of_branching_prompts(model, cache_tokens, snapshots):
    rng, batcher = random.Random(cache_tokens), caching(model, cache_tokens, 4, snapshots)
    known = [words(0, 190), words(1, 128)]
    for round in range(6):
        prompts = [
            rng.choice(known)[: rng.choice([64, 65, 100, 128, 190])]
            + words(rng.random(), rng.choice([0, 1, 20]))
            for _ in range(6)
        ]
        batcher.submit(Sampling(9).request(prompts[0][:-1]))
        cancelled = batcher.submit(Sampling(9).request(prompts[1]))
        batcher.step()
        for number in (cancelled - 1, cancelled):
            batcher.cancel(number)
        settings = {"scores_prompt": round == 4, "frequency_penalty": round % 2}
        tokens, _ = run(batcher, prompts, 40, **settings)
        assert tokens == fresh(model, prompts, 40, **settings)
        known += [
            prompt + [token for token, _ in own]
            for prompt, own in zip(prompts, tokens, strict=True)
        ]
    assert batcher.cache_usage == 0
    assert batcher.preemptions > 0 or cache_tokens > 256
