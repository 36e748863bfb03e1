"""The settings of generation_config.json: followed as in transformers, or named in a warning."""

import json
import subprocess
import sys
import warnings

import pytest

import tiny_models
from switchglu import Model
from tiny_models import torch, transformers

PROMPT = [5, 9, 5, 70, 33, 9, 101]
NEW_TOKENS = 40


@pytest.fixture(scope="module")
def theirs():
    return tiny_models.build("qwen3_moe")


@pytest.fixture(scope="module")
def folder(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    theirs.save_pretrained(folder)
    return folder


def load(folder, settings, **keywords):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return Model.load(folder, **keywords)


def their_ids(theirs, settings):
    config = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, pad_token_id=0, **settings)
    prompt = torch.tensor([PROMPT])
    ids = theirs.generate(prompt, config, attention_mask=torch.ones_like(prompt))
    return ids[0, len(PROMPT) :].tolist()


# Each is made from the plain answer, so that it changes that.
FOLLOWED = {
    "penalty": lambda ids: {"repetition_penalty": 1.3},
    "reward": lambda ids: {"repetition_penalty": 0.5},
    "suppress": lambda ids: {"suppress_tokens": [ids[0], ids[3], ids[3], 5000]},
    "all_logits_negative": lambda ids: {
        "repetition_penalty": 1.5,
        "suppress_tokens": list(range(4, 128)),
    },
    "begin": lambda ids: {"begin_suppress_tokens": [ids[0], ids[2]]},
    "min_new_tokens": lambda ids: {"min_new_tokens": 3, "min_length": 99, "eos_token_id": ids[2]},
    "min_length": lambda ids: {"min_length": len(PROMPT) + 3, "eos_token_id": [ids[2], 5000]},
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_a_setting_is_followed_as_in_transformers(case, theirs, folder, device):
    plain = their_ids(theirs, {})
    settings = FOLLOWED[case](plain)
    expected = their_ids(theirs, settings)
    assert expected != plain[: len(expected)]
    model = load(folder, settings, device=device, dtype="float32")
    assert model.generate(PROMPT, NEW_TOKENS) == expected


def test_an_end_token_is_allowed_once_the_minimum_is_reached(theirs, folder, device):
    plain = their_ids(theirs, {})
    at = plain.index(plain[2])
    for settings in ({"min_new_tokens": at}, {"min_length": len(PROMPT) + at}):
        model = load(folder, settings | {"eos_token_id": plain[at]}, device=device, dtype="float32")
        assert model.generate(PROMPT, NEW_TOKENS) == plain[: at + 1]


def test_the_keyword_overrides_the_file_and_the_logits_stay_raw(theirs, folder):
    model = load(folder, {"repetition_penalty": 3})
    for penalty in (1.0, 1.05):
        expected = their_ids(theirs, {"repetition_penalty": penalty})
        assert model.generate(PROMPT, NEW_TOKENS, repetition_penalty=penalty) == expected
    assert (model.logits(PROMPT) == load(folder, {}).logits(PROMPT)).all()


def test_a_suppressed_token_is_never_sampled(folder, device):
    settings = {"do_sample": True, "temperature": 50, "suppress_tokens": list(range(3, 128))}
    assert set(load(folder, settings, device=device).generate(PROMPT, 60, seed=1)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("key", "neutral", "value"),
    [
        ("bad_words_ids", [], [[1, 2]]),
        ("no_repeat_ngram_size", 0, 2),
        ("typical_p", 1.0, 0.9),
        ("num_beams", 1, 4),
        ("forced_eos_token_id", None, 0),
        ("sequence_bias", None, [[[1], 2.0]]),
        ("stop_strings", None, "end"),
        ("token_healing", False, True),
        ("presence_penalty", 0, 1.5),
        ("max_length", 256, 100),
    ],
)
def test_a_setting_that_is_not_followed_is_named(key, neutral, value, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(folder, {key: neutral, "use_cache": True, "transformers_version": "5"})
    with pytest.warns(UserWarning, match=f"not followed: {key}$") as caught:
        load(folder, {key: value})
    assert caught[0].filename == __file__


def test_a_command_names_them_in_one_line(folder):
    (folder / "generation_config.json").write_text('{"typical_p": 0.5, "num_beams": 2}')
    options = ["-n", "2", "--prompt-tokens", "2", "--warmup-tokens", "0", "--device", "cpu"]
    command = [sys.executable, "-m", "switchglu", "bench", "-m", folder, *options]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    (line,) = [line for line in result.stderr.splitlines() if "followed" in line]
    assert line.startswith("switchglu: warning: ")
    assert line.endswith("num_beams, typical_p")


@pytest.mark.parametrize(
    "settings",
    [{"repetition_penalty": 0}, {"suppress_tokens": 3}, {"suppress_tokens": list(range(128))}],
)
def test_a_bad_setting_is_refused_by_name(settings, folder):
    with pytest.raises(ValueError, match=f"generation_config.json: {next(iter(settings))} is "):
        load(folder, settings)
