"""Models with their text files, changed copies of them, and the command that runs them."""

import json
import subprocess
import sys

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import samples

QWEN = samples.REFERENCE / "models" / "qwen3_vl_moe"
COMMAND = [sys.executable, "-m", "switchglu"]


def expected(folder=QWEN):
    return json.loads((folder / "expected.json").read_text())


def question(folder=QWEN):
    return expected(folder)["messages"][0]["content"]


def run(*arguments, **keywords):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False, **keywords)


def error_line(result):
    assert result.returncode != 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("switchglu: error: ")
    assert line.isprintable()
    return line


def variant(folder, files):
    """QWEN with other `files`: text, bytes, a value for JSON, or None to leave one out."""
    folder.mkdir(exist_ok=True)
    for name, content in (
        {path.name: path.read_bytes() for path in QWEN.iterdir()} | files
    ).items():
        if content is not None:
            data = content if isinstance(content, str | bytes) else json.dumps(content)
            (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def with_context(folder, length):
    config = json.loads((QWEN / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = length
    return variant(folder, {"config.json": config})


def overflowing(folder):
    """Its weights are finite, and its logits are not."""
    name = "language_model.model.norm.weight"
    index = json.loads((QWEN / "model.safetensors.index.json").read_text())
    shard = variant(folder, {}) / index["weight_map"][name]
    weights = samples.read_file(shard)
    samples.write_file(shard, weights | {name: np.full_like(weights[name], 3e38)})
    return folder


def scripted(folder, pieces, prompt_end="\n"):
    """QWEN with its tokens renamed, so that it greedily answers any chat with `pieces`, and ends.

    The template gives the ids of the reference prompt, as a text that ends with `prompt_end`. The
    tokenizer skips the message that the template writes before it.
    """
    prompt, answer = expected()["prompt_ids"], expected()["greedy_ids"][: len(pieces) + 1]
    names = {number: f"w{number}" for number in range(max(prompt + answer) + 1)}
    names |= dict(zip([prompt[-1], *answer], [prompt_end, *pieces, "<end>"], strict=True))
    assert [names[number] for number in answer] == [*pieces, "<end>"]

    tokenizer = Tokenizer(models.WordLevel({name: n for n, name in names.items()}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"«[^»]*»|\|"), "removed")
    tokenizer.decoder = decoders.Fuse()
    text = "|".join(names[number] for number in prompt)
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"eos_token": "<end>"},
        "chat_template.jinja": "«{{ messages[0].content }}»{{ " + json.dumps(text) + " }}",
    }
    return variant(folder, files)
