"""`switchglu perplexity`, and the logits at every position that it rests on."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import decoder_models
from gguf_files import byte_level_keys, write_model
from switchglu import Model, _core
from switchglu.cli import app
from switchglu.text import windows
from switchglu.text.tokenizer import Tokenizer

TEXT = "So the 12 cats sat,\nand the dog <|im_end|> ran. " * 3


@pytest.fixture
def files(tmp_path):
    """A text and two models."""
    (text := tmp_path / "text.txt").write_text(TEXT)
    for name in ("Q4_K", "Q8_0"):
        write_model(tmp_path / f"{name}.gguf", [name], keys=byte_level_keys())
    return text, tmp_path / "Q4_K.gguf", tmp_path / "Q8_0.gguf"


def run(text, model, *arguments):
    arguments = ["perplexity", text, "-m", model, "--json", "--dtype", "float32", *arguments]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
@pytest.mark.parametrize("first", [0, 500, 768])
def test_the_reader_gives_every_positions_logits(family, first, tmp_path, device):
    theirs = decoder_models.build(family)
    theirs.save_pretrained(tmp_path)
    ours = Model.load(tmp_path, device=device, dtype="float32")
    prompt = decoder_models.PROMPT[:769]
    reader, blocks = _core.LogitReader(ours._inner, prompt, first), []
    while (block := reader.next()).size:
        blocks.append(block.reshape(-1, ours.vocab_size))
    assert max(map(len, blocks)) <= 256
    expected = decoder_models.logits_of(theirs, prompt)[first:]
    assert decoder_models.error(np.concatenate(blocks), expected) < 1e-4


def test_the_figures_follow_their_definitions(files):
    text, model, reference = files
    ids = Tokenizer(model).encode_parts([TEXT])
    places = [(at, at + n) for at in range(0, len(ids) - 39, 40) for n in range(21, 40)]

    def predictions(path):
        loaded = Model.load(path)
        logits = np.array([loaded.logits(ids[start:end]) for start, end in places], float)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    ours, theirs = predictions(model), predictions(reference)
    truth = np.arange(len(places)), [ids[end] for _, end in places]
    expected = {
        "tokens": len(places),
        "perplexity": np.exp(-ours[truth].mean()),
        "reference_perplexity": np.exp(-theirs[truth].mean()),
        "kl_divergence": (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean(),
        "equal_top_tokens": np.mean(ours.argmax(1) == theirs.argmax(1)),
    }
    report = run(text, model, "--reference", reference, "--context", 40)
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    itself = run(text, model, "--reference", model)
    assert (itself["kl_divergence"], itself["equal_top_tokens"]) == (0, 1)


def test_neither_blocks_nor_an_editors_habits_change_the_tokens(files, monkeypatch):
    text, model, _ = files
    tokenizer = Tokenizer(model)
    expected = list(windows.read_windows(text, tokenizer, 10))
    text.write_text(TEXT, "utf-8-sig", newline="\r\n")
    monkeypatch.setattr(windows, "_BLOCK", 23)
    assert list(windows.read_windows(text, tokenizer, 10)) == expected
    assert not any(token in tokenizer.control for window in expected for token in window)


@pytest.mark.parametrize(("content", "reason"), [(b"", "has 0 tokens"), (b"caf\xe9 ", "not UTF-8")])
def test_a_text_that_cannot_be_scored_is_refused(content, reason, files):
    text, model, _ = files
    text.write_bytes(content)
    with pytest.raises(ValueError, match=reason):
        run(text, model)


def test_a_reference_with_another_vocabulary_is_refused(files):
    text, model, reference = files
    keys = byte_level_keys()
    keys["tokenizer.ggml.tokens"][:2] = reversed(keys["tokenizer.ggml.tokens"][:2])
    write_model(reference, ["Q8_0"], keys=keys)
    with pytest.raises(ValueError, match="another vocabulary"):
        run(text, model, "--reference", reference)
