"""A draft changes when tokens come, and nothing else."""

import random

import pytest

import texts
from servers import CHAT, serving
from switchglu import Model, _core
from switchglu._model import Sampling
from test_prefix_cache import FAMILIES, FOLDER, words

# Among three tokens, matches abound, and drafts are both accepted and rejected.
FEW = {1: 100, 2: 100, 3: 100}
SAMPLINGS = {
    "one token": {"logit_bias": {1: 100}},
    "greedy": {"temperature": 0, "logit_bias": FEW},
    "sampled": {"temperature": 1, "logit_bias": FEW | {1: 98, 2: 98}},
    "penalized": {"logit_bias": FEW, "frequency_penalty": 0.02, "repetition_penalty": 1.1},
}


# The last, and Qwen4, draft with their MTP heads.
@pytest.fixture(params=[*FAMILIES, "glm4_moe"])
def model(request, device, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_DRAFT_COST", "0")  # A tiny model's head would cost too much.
    return Model.load(FOLDER / f"{request.param}.gguf", device=device, batch_invariant=True)


def run(batcher, prompts, max_tokens, **settings):
    """Gives each prompt's tokens and log-probabilities, and the steps and drafts that they took."""
    sampling = Sampling(max_tokens, seed=1, ignore_eos=True, log_probs=2, **settings)
    results = {batcher.submit(sampling.request(prompt)): ([], []) for prompt in prompts}
    steps = drafts = 0
    while batcher.running or batcher.waiting:
        for number, token, _ in batcher.step():
            results[number][0].append(token)
        for number, (_, log_probs) in batcher.details().items():
            results[number][1].extend(log_probs)
        steps += 1
        drafts += sum(len(batcher.draft(number)) for number in results)
    return [*results.values()], steps, drafts


def batcher_of(model, speculate, cache_tokens=4096, sequences=3):
    return _core.Batcher(
        model._inner, cache_tokens, sequences, speculate > 0, None, True, speculate
    )


@pytest.mark.parametrize("name", SAMPLINGS)
@pytest.mark.parametrize(("speculate", "cache_tokens"), [(3, 4096), (15, 320)])
def test_the_tokens_and_their_log_probabilities_keep_their_bits(
    model, name, speculate, cache_tokens
):
    prompts = [words(n, length) for n, length in enumerate((3, 60, 64, 70))]
    batcher = batcher_of(model, speculate, cache_tokens)
    for max_tokens in (130, 9):
        results, _, drafts = run(batcher, prompts, max_tokens, **SAMPLINGS[name])
        assert results == run(batcher_of(model, 0), prompts, max_tokens, **SAMPLINGS[name])[0]
        assert drafts > 0
        # The next turn resumes from what the drafts have left in the cache.
        prompts = [prompt + tokens for prompt, (tokens, _) in zip(prompts, results, strict=True)]


@pytest.mark.parametrize("name", ["greedy", "sampled", "penalized"])
def test_running_ahead_between_drafts_changes_no_bits(model, name, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", "1")
    monkeypatch.setenv("SWITCHGLU_DRAFT_COST", "70")
    prompts = [words(0, 3), words(1, 60)]
    batcher = _core.Batcher(model._inner, 4096, 3, False, None, True, 3)
    results, _, drafts = run(batcher, prompts, 130, **SAMPLINGS[name])
    assert results == run(batcher_of(model, 0), prompts, 130, **SAMPLINGS[name])[0]
    assert drafts > 0


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
@pytest.mark.parametrize(("cost", "steps"), [("0", 1), ("100", 2)])
def test_it_runs_ahead_unless_it_wants_a_draft(family, cost, steps, device, monkeypatch):
    """A new request has to wait for a pass that has run ahead."""
    monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", "1")
    monkeypatch.setenv("SWITCHGLU_DRAFT_COST", cost)
    batcher = batcher_of(Model.load(FOLDER / f"{family}.gguf", device=device), 3)
    batcher.submit(Sampling(99, ignore_eos=True, **SAMPLINGS["one token"]).request([1] * 9))
    for _ in range(3):
        batcher.step()
    late = batcher.submit(Sampling(1).request([2, 3]))
    has_answer = [late in {number for number, _, _ in batcher.step()} for _ in range(steps)]
    assert has_answer == [False] * (steps - 1) + [True]


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe"])
def test_a_model_that_keeps_snapshots_pays_for_no_pause(family, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_DRAFT_COST", "30")
    model = Model.load(FOLDER / f"{family}.gguf")

    def steps_and_drafts(runs_ahead):
        monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", runs_ahead)
        return run(batcher_of(model, 3), [[1, 2]], 200, temperature=5, logit_bias=FEW)[1:]

    assert steps_and_drafts("1") == steps_and_drafts("0")


def test_accepted_drafts_save_steps(model):
    _, steps, _ = run(batcher_of(model, 7), [[5]], 200, **SAMPLINGS["one token"])
    assert steps < 200 / 4


def test_it_backs_off_from_drafts_that_are_rejected(model, monkeypatch):
    """Most pairs of its eight tokens have occurred, and no draft is better than chance."""
    prompt = random.Random(0).choices(range(8), k=70)
    temperature = 0 if model._inner.has_mtp_head else 5
    settings = {"temperature": temperature, "logit_bias": dict.fromkeys(range(8), 100)}

    def time_lost():
        _, steps, drafts = run(batcher_of(model, 7), [prompt], 180, **settings)
        return drafts / 2 + steps - 180

    assert time_lost() > 0.1 * 180
    monkeypatch.setenv("SWITCHGLU_DRAFT_COST", "50")
    assert 0 < time_lost() <= 0.05 * 180


def test_generate_takes_it_and_refuses_too_many(model):
    expected = model.generate([1, 2, 1, 2, 1], 80, temperature=0)
    assert model.generate([1, 2, 1, 2, 1], 80, temperature=0, speculate=4) == expected
    with pytest.raises(ValueError, match="speculate is 16: expected 0 to 15"):
        model.generate([1], speculate=16)


def test_a_server_gives_the_same_answers_under_a_grammar():
    item = {"enum": ["the same words again", "the same words at last"]}
    schema = {"type": "array", "items": item, "minItems": 6, "maxItems": 6}
    request = {
        "messages": [{"role": "user", "content": "?"}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "logprobs": True,
        "n": 2,
        "seed": 1,
        "temperature": 0.3,
    }
    answers = []
    for speculate in (0, 7):
        with serving(texts.QWEN, "--batch-invariant", "--speculate", speculate) as server:
            answers.append(server.ask(CHAT, request)[1]["choices"])
    assert answers[0] == answers[1]
    assert answers[0][0]["message"]["content"].count("the same words") == 6
