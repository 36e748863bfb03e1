"""The examples of the README and the docs, run as they stand.

The model that they would download is a tiny one here, in a folder with the name of its id.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import texts
from servers import serving

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"
PACKAGES = ["torch", "transformers", "mlx_lm"]

# What the excerpts take as given.
GIVEN_IN_PYTHON = {
    "parallel.md": """
import os
from datetime import timedelta
import torch, switchglu.torch
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
backend, device = "gloo", "cpu"
path, prefix = "tests/data/models/gpt_oss", "model.layers.0.mlp.experts"
x = torch.ones(1, switchglu.SwitchGLU.load(path, prefix).hidden_size)
indices, scores = torch.tensor([[0, 3]]), torch.ones(1, 2)
"""
}
GIVEN_IN_CPP = """const char* folder, void* x, void* ids, void* scores, void* y, void* stream,
    long tokens, long max_tokens, long hidden, int top_k, void (*deliver)(...)"""
# These take minutes or never end, so only their options are checked.
TOO_LONG = re.compile(r"^serve |^bench (?!-m tests/data/\S+( --ignore-eos)?$)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = re.findall(
        r"^(?:\w+=\w+ )?(?:switchglu|scripts/run) (.*)", "".join(blocks(page, "sh")), re.M
    )
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    import tiny_models  # It skips without transformers.

    folder = tmp_path_factory.mktemp("granite")
    tiny_models.build("granitemoe", vocab_size=1024, max_position_embeddings=512).save_pretrained(
        folder
    )
    for path in [*texts.QWEN.glob("tokenizer*"), texts.QWEN / "chat_template.jinja"]:
        shutil.copy(path, folder)
    return folder


@pytest.fixture
def checkout(tmp_path, page, request, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    if HUB_ID in page.read_text():
        shutil.copytree(request.getfixturevalue("granite"), tmp_path / HUB_ID)
    if "model.gguf" in page.read_text():
        import gguf_files  # It skips without gguf.

        gguf_files.write_model(tmp_path / "model.gguf", ["Q4_K"], keys=gguf_files.byte_level_keys())
    (tmp_path / "text.txt").write_text("The sky is blue. ")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def assert_succeeds(command, **keywords):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    assert result.returncode == 0, (command, result.stderr)


@pages_with(commands)
def test_commands(page, checkout):
    for words in commands(page):
        assert_succeeds(
            [*texts.COMMAND, *words, *["--help"] * bool(TOO_LONG.match(" ".join(words)))]
        )


@pages_with(lambda page: blocks(page, "python"))
def test_python(page, checkout):
    program = GIVEN_IN_PYTHON.get(page.name, "") + "".join(blocks(page, "python"))
    for package in PACKAGES:
        if package in program:
            pytest.importorskip(package)
    if "granite-4bit" in program:
        assert_succeeds([*texts.COMMAND, "quantize", HUB_ID, "granite-4bit"])
    if "OpenAI" in program:
        with serving(HUB_ID) as server:
            assert_succeeds([sys.executable, "-c", program.replace(":8000", f":{server.port}")])
    else:
        assert_succeeds([sys.executable, "-c", program])


@pages_with(lambda page: blocks(page, "cpp"))
def test_cpp_compiles(page):
    for block in blocks(page, "cpp"):
        includes, body = block.split("\n\n", 1)
        compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-xc++"]
        source = f"{includes}\nvoid example({GIVEN_IN_CPP}) {{ if (true) {{\n{body}}} }}\n"
        assert_succeeds([*compiler, f"-I{ROOT / 'include'}", "-"], input=source)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
