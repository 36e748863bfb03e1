"""`Model`'s arguments, the hub, and `switchglu generate`."""

import hashlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

import samples
import texts
from switchglu import Model
from texts import QWEN, expected, question

PROMPT, GREEDY, TEXT = (expected()[key] for key in ("prompt_ids", "greedy_ids", "greedy_text"))


def generate(folder, *arguments, prompt=None, **keywords):
    fixed = ["-m", folder, "-p", prompt or question(), "-n", 32, "--device", "cpu"]
    result = texts.run("generate", *fixed, *arguments, **keywords)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def model():
    return Model.load(QWEN)


def test_import_is_light():
    heavy = {"aiohttp", "huggingface_hub", "jinja2", "tokenizers", "torch"}
    program = f"import sys, switchglu.cli; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"\n"


def test_prompt_may_be_a_list_or_an_array(model):
    for prompt in (PROMPT, tuple(PROMPT), np.array(PROMPT, np.uint16), np.array([PROMPT])):
        assert model.generate(prompt, 4, temperature=0) == GREEDY[:4]
        logits = model.logits(prompt)
        assert (logits.dtype, logits.shape) == (np.float32, (model.vocab_size,))
        assert logits.argmax() == GREEDY[0]


def test_prompt_may_be_a_tensor(model, device):
    prompt = pytest.importorskip("torch").tensor([PROMPT], device=device)
    assert model.generate(prompt, 4) == GREEDY[:4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt_ids": "Hello"}, "expected a sequence of token ids"),
        ({"prompt_ids": [[1], [2]]}, "holds 2 sequences"),
        ({"prompt_ids": [1.5]}, "an id in prompt_ids is 1.5"),
        ({"prompt_ids": [2**40]}, "an id in prompt_ids is 1099511627776"),
        ({"prompt_ids": []}, "prompt"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": None}, "max_tokens is None"),
        ({"temperature": "hot"}, "temperature is 'hot'"),
        ({"top_p": float("nan")}, "top_p is nan"),
        ({"seed": 2**64}, "seed is"),
    ],
)
def test_bad_argument(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**{"prompt_ids": PROMPT} | arguments)


def test_end_token_is_the_last_id(tmp_path):
    model = Model.load(
        texts.variant(tmp_path, {"generation_config.json": {"eos_token_id": GREEDY[2]}})
    )
    assert model.generate(PROMPT, 8) == GREEDY[:3]
    assert model.generate(PROMPT, 8, ignore_eos=True) == GREEDY[:8]


def test_context_ends_a_generation(tmp_path):
    folder = texts.with_context(tmp_path, len(PROMPT) + 3)
    assert Model.load(folder).generate(PROMPT, 2**31 - 1) == GREEDY[:3]
    assert "Cut off by the end of the context" in generate(folder).stderr


def test_logits_that_are_not_finite_are_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="logits are not finite"):
        Model.load(texts.overflowing(tmp_path)).generate(PROMPT)


@pytest.mark.parametrize("name", ["absent", "./owner/name", "/absent/name", "a/b/c"])
def test_mistyped_folder(name):
    with pytest.raises(FileNotFoundError, match="does not exist: expected a folder"):
        Model.load(name)


class Hub(BaseHTTPRequestHandler):
    """The routes that `snapshot_download` uses, for owner/tiny and for owner/llama."""

    COMMIT = "1" * 40
    EXTRA = ("consolidated.safetensors", "model/model.safetensors", "pytorch_model.bin")

    def files(self):
        files = {path.name: path.read_bytes() for path in QWEN.iterdir()}
        files |= dict.fromkeys(self.EXTRA, b"unneeded")
        if "/owner/llama/" in self.path:
            files["config.json"] = b'{"model_type": "llama"}'
        return files

    def do_HEAD(self):
        files = self.files()
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        name = unquote(self.path.partition(f"/resolve/{self.COMMIT}/")[2])
        if name:
            body = files[name]
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in ids]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps(
                {"id": "owner/tiny", "sha": self.COMMIT, "siblings": siblings}
            ).encode()

        is_known = "/owner/absent/" not in self.path
        self.send_response(200 if is_known else 404)
        headers = {"ETag": ids.get(name), "X-Repo-Commit": self.COMMIT, "Content-Length": len(body)}
        for header in (headers if is_known else {"X-Error-Code": "RepoNotFound"}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def test_hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        try:
            assert generate("owner/tiny", env=env).stdout == f"{TEXT}\n"
            absent = texts.run("generate", "-m", "owner/absent", "-p", "Hi", env=env)
            other = texts.run("generate", "-m", "owner/llama", "-p", "Hi", env=env)
            assert "2 layers of experts" in texts.run("inspect", "owner/tiny", env=env).stdout
        finally:
            hub.shutdown()
    assert "gpt_oss, granitemoe" in other.stderr
    assert [path.name for path in tmp_path.glob("hub/*llama/snapshots/*/*")] == ["config.json"]
    assert "owner/absent is not a folder, and the hub has no such model" in texts.error_line(absent)
    (snapshot,) = tmp_path.glob("hub/*tiny/snapshots/*")
    needed = {path.name for path in QWEN.iterdir() if path.stem != "expected"}
    assert {path.name for path in snapshot.iterdir()} == needed

    env["HF_HUB_OFFLINE"] = "1"
    assert generate("owner/tiny", env=env).stdout == f"{TEXT}\n"
    absent = texts.run("generate", "-m", "owner/absent", "-p", "Hi", env=env)
    assert "neither whole in the hub's cache" in texts.error_line(absent)


INDEX = "model.safetensors.index.json"
QUANTIZERS_FILES = ["hf_quant_config.json", "quantization_config.json", "quantize_config.json"]
# For each repository: the shards that its index names, the ones to download, and the others.
LAYOUTS = {
    "named": (["layers-0", "outside"], ["layers-0", "outside"], ["model", "layers-1"]),
    "nested": (["a/w[0]", "./b"], ["a/w[0]", "b"], ["a/w0", "c/b"]),
    "stale": (["model-00001-of-00001"], ["model"], ["consolidated"]),
    "unindexed": ([], ["model-1", "model-2"], ["adapter_model", "model/model"]),
    "renamed": ([], ["weights.00", "gptq_model-4bit"], ["original/model"]),
}


class HubOfLayouts(Hub):
    def files(self):
        indexed, needed, others = LAYOUTS[re.search(r"/owner/(\w+)", self.path)[1]]
        files = {f"{name}.safetensors": name.encode() for name in needed + others}
        if indexed:
            weight_map = {name: f"{name}.safetensors" for name in indexed}
            files[INDEX] = json.dumps({"weight_map": weight_map}).encode()
        return files | dict.fromkeys(["config.json", *QUANTIZERS_FILES], b"{}")


def test_hub_gives_the_files_that_the_loader_would_read(tmp_path):
    program = (
        "import sys; from switchglu._hub import find_model\n"
        "for name in sys.argv[1:]: print(find_model(f'owner/{name}', whole=False))"
    )
    command = [sys.executable, "-c", program, *LAYOUTS]
    with ThreadingHTTPServer(("127.0.0.1", 0), HubOfLayouts) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        try:
            found = subprocess.check_output(command, env=env, text=True)
        finally:
            hub.shutdown()
    assert subprocess.check_output(command, env=env | {"HF_HUB_OFFLINE": "1"}, text=True) == found
    for folder, (_, needed, _) in zip(map(Path, found.splitlines()), LAYOUTS.values(), strict=True):
        shards = {str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")}
        assert shards == {f"{name}.safetensors" for name in needed}
        assert all((folder / name).is_file() for name in QUANTIZERS_FILES)


@pytest.mark.parametrize("folder", samples.MODELS, ids=lambda folder: folder.name)
def test_reference_text(folder, device):
    reference = expected(folder)
    arguments = ["-t", 0, "--print-token-ids", "--device", device]
    result = generate(folder, *arguments, prompt=question(folder))
    assert result.stdout == f"{reference['greedy_text']}\n{reference['greedy_ids']}\n"
    rate = r"tokens at [\d,.]+ tokens/s"
    closing = f"prefill: {len(reference['prompt_ids'])} {rate}; decode: 31 {rate}"
    assert re.fullmatch(closing, result.stderr.splitlines()[-1])


def test_raw_prompt_from_standard_input():
    assert (
        generate(QWEN, "--raw", prompt="-", input=expected()["prompt_text"]).stdout == f"{TEXT}\n"
    )


@pytest.mark.parametrize(("size", "message"), [(10**7, "more than 4096"), (40 << 20, "33554432")])
def test_long_standard_input_is_refused_before_any_weight_is_read(tmp_path, size, message):
    folder = texts.variant(tmp_path, {path.name: None for path in QWEN.glob("model*")})
    result = texts.run("generate", "-m", folder, "-p", "-", input="word " * (size // 5))
    assert message in texts.error_line(result)


def test_system_message(tmp_path):
    source = "{{ raise_exception(messages | map(attribute='content') | join('+')) }}"
    folder = texts.variant(tmp_path, {"chat_template.jinja": source})
    result = texts.run("generate", "-m", folder, "-p", "Hi", "--system", "Be brief")
    assert texts.error_line(result).endswith("Be brief+Hi")


def test_stop_strings():
    result = generate(QWEN, "--stop", "absent", "--stop", TEXT[10:20])
    assert result.stdout == f"{TEXT[:10]}\n"
    assert "Cut off" not in result.stderr


def test_sampling_options_reach_the_model(model):
    keywords = {"temperature": 9, "top_k": 50, "top_p": 0.8, "min_p": 0.3, "seed": -5}
    keywords["repetition_penalty"] = 50
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in keywords.items()]
    last = generate(QWEN, *arguments, "--ignore-eos", "--print-token-ids").stdout.splitlines()[-1]
    assert json.loads(last) == model.generate(PROMPT, 32, ignore_eos=True, **keywords) != GREEDY


def test_generation_config_is_followed_or_named_in_a_warning(tmp_path, model):
    settings = {"repetition_penalty": 50, "no_repeat_ngram_size": 2, "bad_words_ids": [[1]]}
    folder = texts.variant(tmp_path, {"generation_config.json": settings})
    penalized = model.generate(PROMPT, 32, repetition_penalty=50)
    assert penalized != GREEDY
    for arguments, ids in [([], penalized), (["--repetition-penalty", 1], GREEDY)]:
        result = generate(folder, "--print-token-ids", *arguments)
        assert result.stdout.endswith(f"\n{ids}\n")
        assert re.match(
            "switchglu: warning: .* bad_words_ids, no_repeat_ngram_size\n", result.stderr
        )


# It leaves the command so little memory after loading that the cache has one page.
SHORT_OF_MEMORY = """
import re, resource
from switchglu.cli import main, models

def load(*arguments, load=models.load):
    model = load(*arguments)
    used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (12 << 20), resource.RLIM_INFINITY))
    return model

models.load = load
main()
"""


def test_answer_that_memory_cuts_off_says_so():
    arguments = ["-m", QWEN, "-p", question(), "--ignore-eos", "--device", "cpu", "--threads", "1"]
    command = [sys.executable, "-c", SHORT_OF_MEMORY, "generate", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "the free memory holds a KV cache of only 64 tokens" in result.stderr
    assert "Cut off by" not in result.stderr


def test_reasoning_goes_aside_and_no_control_code_gets_out(tmp_path):
    pieces = [
        "<think>",
        "\x1b]0;hm\x07",
        "</think>",
        "[bold]\x1b[2J\x9b\r",
        "\t👩\u200d🔬\n",
        "end",
    ]
    result = generate(texts.scripted(tmp_path, pieces))
    assert result.stdout == "[bold]\\x1b[2J\\x9b\\r\t👩\u200d🔬\nend\n"
    assert result.stderr.startswith("\\x1b]0;hm\\x07\n")


def test_text_survives_an_ascii_terminal(tmp_path):
    result = generate(
        texts.scripted(tmp_path, ["é"]), env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert result.stdout == "\\xe9\n"


def test_terminal_sees_progress_and_a_profile():
    ours, theirs = pty.openpty()
    command = [*texts.COMMAND, "generate", "-m", QWEN, "-p", question(), "-n", "4"]
    env = os.environ | {"SWITCHGLU_PROFILE": "1", "COLUMNS": "200"}
    shown = b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=env) as process:
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
            while data := terminal.read(4096):
                shown += data
    assert process.returncode == 0
    assert b"Loading: 2 of 2 layers" in shown
    assert re.search(rb"attention.*router.*experts.*head.*\n.*prefill.*\n.*decode", shown)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, None], ids=str)
def test_signal_or_a_closed_pipe_ends_it_quietly(tmp_path, ending):
    arguments = ["-m", texts.with_context(tmp_path, 100_000), "-p", "Hi", "-n", "100000"]
    command = [*texts.COMMAND, "generate", *arguments, "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        if ending is None:
            process.stdout.close()
        else:
            process.send_signal(ending)
        assert process.stderr.read() == b""
    assert process.returncode == (1 if ending is None else -ending)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "absent"], "absent does not exist"),
        (["-m", ""], "expected a folder or a Hugging Face id"),
        (["--raw", "--system", "x"], "--system does not apply to --raw"),
        (["--raw", "-p", ""], "prompt"),
        (["-p", "\x01" * 5000], "expected fewer than 4096"),
        (["-p", "caf\udce9"], "expected UTF-8"),
        (["--stop", ""], "a stop string has 0 characters"),
        (["-n", "0"], "--max-tokens"),
        (["-t", "nan"], "temperature"),
        (["--mode", "int3"], "int3"),
        (["--device", "cuda:99"], "cuda"),
    ],
)
def test_error_is_one_line(arguments, message):
    assert message in texts.error_line(texts.run("generate", "-m", QWEN, "-p", "Hi", *arguments))
