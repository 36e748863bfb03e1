"""`switchglu quantize` as a command: its report, its refusals, and what it leaves behind."""

import contextlib
import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import numpy as np
import pytest
from ml_dtypes import bfloat16

import samples
import texts
from switchglu import Model, convert, dequantize, quantize
from switchglu.cli.quantize import quantize as command
from switchglu.convert import conversion, shards
from test_generate import Hub
from texts import QWEN

BODY = "language_model.model"
NORM = f"{BODY}.norm.weight"
PROMPT = [5, 17, 300, 2, 41]

# Runs the command, which sends itself a signal once it has written some tensors.
INTERRUPTED = """
import os, sys
from switchglu import cli
from switchglu.convert.shards import Shards

number, append, calls = int(sys.argv.pop()), Shards.append, []
def interrupted(*arguments):
    calls.append(append(*arguments))
    if len(calls) == 20:
        os.kill(os.getpid(), number)
Shards.append = interrupted
cli.main()
"""


def tensors_of(folder):
    files = folder.glob("model*.safetensors")
    return {name: tensor for path in files for name, tensor in samples.read_file(path).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def weight_of(folder, tensors, module):
    if f"{module}.scales" not in tensors:
        return tensors[f"{module}.weight"].astype(np.float32)
    declared = config_of(folder)["quantization"]
    how = declared.get(module, declared)
    parts = (tensors.get(f"{module}.{suffix}") for suffix in ("weight", "scales", "biases"))
    return dequantize(*parts, how["group_size"], how["bits"], how.get("mode", "affine"))


def changed(folder, tensors=None, **text_config):
    """QWEN with other tensors, of which None leaves one out, and other settings."""
    config = config_of(QWEN)
    config["text_config"] |= text_config
    weights = {name: t for name, t in (tensors_of(QWEN) | (tensors or {})).items() if t is not None}
    folder.mkdir()
    return str(samples.write_model(folder, weights, **config))


def test_the_other_commands_load_the_result(tmp_path):
    out = tmp_path / "new folder" / "模型"
    result = texts.run("quantize", QWEN, out, "--bits", "8", "--group-size", "32")
    assert (result.returncode, result.stderr) == (0, "")
    assert [path.name for path in tmp_path.iterdir()] == ["new folder"]
    assert {path.name for path in out.iterdir()} == {
        *("config.json", "model.safetensors", "model.safetensors.index.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    assert "affine 8-bit, group 32" in texts.run("inspect", out).stdout
    arguments = ["-p", texts.question(), "-n", 4, "--print-token-ids", "--device", "cpu"]
    ids = texts.run("generate", "-m", out, *arguments).stdout.splitlines()[-1]
    assert json.loads(ids) == texts.expected()["greedy_ids"][:4]


def test_the_report_gives_the_error_of_the_files(tmp_path, capsys):
    command(str(QWEN), tmp_path, bits=3)
    before, after = tensors_of(QWEN), tensors_of(tmp_path)
    modules = [name.removesuffix(".scales") for name in after if name.endswith(".scales")]
    exact = {module: weight_of(QWEN, before, module).astype(float) for module in modules}
    noise = {m: ((weight_of(tmp_path, after, m) - exact[m]) ** 2).sum() for m in modules}

    def error(*chosen):
        return (sum(noise[m] for m in chosen) / sum((exact[m] ** 2).sum() for m in chosen)) ** 0.5

    report = capsys.readouterr().out
    experts = error(*(module for module in modules if "switch_mlp" in module))
    assert 0.1 < experts < 0.25
    assert re.search(rf"experts +affine 3-bit, group 64 +786,432 +{experts:.2%}", report)
    assert f"Largest error: {max(map(error, modules)):.2%}, in {max(modules, key=error)}" in report


def test_bfloat16_needs_no_framework(tmp_path):
    script = "import sys; sys.modules.update(torch=None, safetensors=None, mlx=None)"
    script += "; from switchglu import cli; cli.main()"
    subprocess.run([sys.executable, "-c", script, "quantize", QWEN, tmp_path], check=True)
    written, module = tensors_of(tmp_path), f"{BODY}.layers.1.mlp.switch_mlp.up_proj"
    expected = quantize(weight_of(QWEN, tensors_of(QWEN), module).astype(bfloat16))
    for suffix, part in zip(("weight", "scales", "biases"), expected, strict=True):
        np.testing.assert_array_equal(written[f"{module}.{suffix}"], part, strict=True)


def test_rounding_to_bfloat16():
    bits = np.random.default_rng(0).integers(0x7F7F0000, size=5000, dtype=np.uint32)
    values = np.concatenate([bits, bits & 0xFFFF0000 | 0x80008000]).view(np.float32)
    assert conversion.narrow(values, "bfloat16").tobytes() == values.astype(bfloat16).tobytes()
    for dtype, largest in [("bfloat16", 0x7F7F7FFF), ("float16", 0x477FEFFF)]:
        fits, overflows = np.uint32([[largest], [largest + 1]]).view(np.float32)
        assert np.isfinite(conversion.narrow(fits, dtype).view(dtype).astype(float))
        with pytest.raises(ValueError, match=f"not finite as {dtype}"):
            conversion.narrow(overflows, dtype)


def test_shards_and_pieces_change_no_tensor(tmp_path, monkeypatch):
    command(str(QWEN), tmp_path / "one")
    monkeypatch.setattr(shards, "MAX_SHARD_BYTES", 200_000)
    monkeypatch.setattr(convert.conversion, "_CHUNK", 1000)
    command(str(QWEN), tmp_path / "many")
    one, many = (tensors_of(tmp_path / name) for name in ("one", "many"))
    assert {n: t.tobytes() for n, t in one.items()} == {n: t.tobytes() for n, t in many.items()}
    index = json.loads((tmp_path / "many" / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in many.values())
    assert len(set(index["weight_map"].values())) > 2
    logits = (Model.load(tmp_path / name).logits(PROMPT) for name in ("one", "many"))
    np.testing.assert_array_equal(*logits)


def test_memory_does_not_grow_with_the_model(tmp_path):
    # The kernel's own count would include the pages of the process that started this one.
    script = "import atexit; from switchglu import cli\n"
    script += "atexit.register(lambda: print(open('/proc/self/status').read())); cli.main()"

    def peak(experts):
        mlp = f"{BODY}.layers.1.mlp"
        tensors = {name: None for name in tensors_of(QWEN) if name.startswith(mlp)}
        tensors[f"{mlp}.gate.weight"] = np.ones((experts, 128), bfloat16)
        for name, shape in {"gate": (1024, 128), "up": (1024, 128), "down": (128, 1024)}.items():
            tensors[f"{mlp}.switch_mlp.{name}_proj.weight"] = np.ones((experts, *shape), bfloat16)
        source = changed(tmp_path / str(experts), tensors)
        arguments = [sys.executable, "-c", script, "quantize", source, f"{source}-out"]
        status = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024

    # The second has 88 MB more to read, and 25 MB more to write.
    assert peak(128) - peak(16) < 12e6


def test_a_bar_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    arguments = [*texts.COMMAND, "quantize", QWEN, tmp_path]
    with subprocess.Popen(arguments, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", 0) as file, contextlib.suppress(OSError):  # Once it ends.
            while piece := file.read(4096):
                shown += piece
    assert process.returncode == 0
    assert b"Quantizing" in shown
    assert shown.index(b"\x1b[?25h") < shown.index(b"100%")  # The cursor stays visible.


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "XCPU", "KILL"])
def test_an_interruption(name, tmp_path):
    def prepare():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for ignored in (signal.SIGHUP, signal.SIGQUIT):
            signal.signal(ignored, signal.SIG_DFL)

    number = signal.Signals[f"SIG{name}"]
    out = tmp_path / "a" / "out"
    arguments = [sys.executable, "-c", INTERRUPTED, "quantize", QWEN, out, str(int(number))]
    result = subprocess.run(arguments, capture_output=True, preexec_fn=prepare)
    assert (result.returncode, result.stderr) == (-number, b"")
    left = [path.name[:17] for path in tmp_path.iterdir()]
    assert left == (["switchglu-partial"] if number == signal.SIGKILL else [])
    command(str(QWEN), out)
    assert Model.load(out).family == "qwen3_vl_moe"


def test_nohup_is_respected(tmp_path):
    arguments = ["nohup", sys.executable, "-c", INTERRUPTED, "quantize", QWEN, tmp_path, "1"]
    subprocess.run(arguments, capture_output=True, check=True)
    assert Model.load(tmp_path).family == "qwen3_vl_moe"


def test_a_write_that_fails(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    result = texts.run("quantize", QWEN, tmp_path, preexec_fn=limit)
    assert "nothing was kept: File too large" in texts.error_line(result)
    assert not [*tmp_path.iterdir()]


def test_a_disk_that_is_too_small(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=520_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="and its disk has 520,000 free"):
        command(str(QWEN), tmp_path)
    command(str(QWEN), tmp_path, bits=2)
    assert (tmp_path / "model.safetensors").stat().st_size < 520_000


def test_nothing_is_overwritten(tmp_path):
    source = texts.variant(tmp_path / "source", {})
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("absent")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for out, message in [
        ("source", "already holds"),
        ("file", "exists and is no folder"),
        ("link", "exists and is no folder"),
        ("file/below", "file is no folder"),
    ]:
        with pytest.raises(OSError, match=message):
            command(str(source), tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("name", [".", "new"])
def test_a_file_that_appears_meanwhile_is_kept(name, tmp_path):
    def write():
        with convert.staged(tmp_path / name, 0) as folder:
            (folder / "config.json").write_text("ours")
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "config.json").write_text("mine")

    with pytest.raises(OSError, match="already holds config"):
        write()
    assert [path.read_text() for path in tmp_path.rglob("*.json")] == ["mine"]


def test_the_current_folder_as_the_result(tmp_path):
    inode = tmp_path.stat().st_ino
    assert texts.run("quantize", QWEN, ".", cwd=tmp_path).returncode == 0
    assert tmp_path.stat().st_ino == inode
    assert not any(path.is_dir() for path in tmp_path.iterdir())
    assert Model.load(tmp_path).family == "qwen3_vl_moe"


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"mode": "fp8"}, "mode is 'fp8': expected one that MLX reads"),
        ({"mode": "none"}, "mode is 'none'"),
        ({"bits": 7}, "7"),
        ({"mode": "mxfp4", "group_size": 64}, "64"),
        ({"group_size": 128}, "rows of 64 weights, which are not whole groups of 128"),
    ],
)
def test_bad_options(how, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        command(str(QWEN), tmp_path / "out", **how)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({NORM: None}, {}, "has no model.norm.weight"),
        ({NORM: np.full(128, np.nan, bfloat16)}, {}, "norm.weight.* (finite|NaN)"),
        ({"model.norm.weight": np.ones(128, bfloat16)}, {}, "are both model.norm.weight"),
        ({f"{BODY}.layers.0.adapter.weight": np.ones(2, bfloat16)}, {}, "adapter.weight has no"),
        ({}, {"num_hidden_layers": 1}, "has no place in a qwen3_vl_moe model of 1 layers"),
        ({}, {"num_hidden_layers": 3}, "has no model.layers.2.input_layernorm.weight"),
        ({}, {"num_hidden_layers": 10**9}, "expected at most 1024"),
        (
            {},
            {"num_key_value_heads": 64},
            r"k_proj.weight has shape .* num_key_value_heads \* head",
        ),
        ({}, {"attention_bias": True}, "has no .*_proj.bias, which its model needs"),
        ({}, {"mlp_only_layers": 1}, "mlp_only_layers is 1: expected a list"),
        ({"lm_head.bias": np.ones(2, bfloat16)}, {}, "lm_head.bias has no place"),
        ({}, {"hidden_size": None}, "hidden_size is None"),
        ({}, {"rope_scaling": "yarn"}, "rope_scaling is 'yarn': expected an object"),
    ],
)
def test_a_bad_model(tensors, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        command(changed(tmp_path / "source", tensors, **settings), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_companion_that_cannot_be_read_is_named(tmp_path):
    source = texts.variant(tmp_path / "source", {"tokenizer.json": None})
    (source / "tokenizer.json").symlink_to("absent")
    with pytest.raises(OSError, match=r"No such file.*source/tokenizer\.json"):
        command(str(source), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_lone_file_is_no_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder with a config"):
        command(str(samples.LAYERS[0]), tmp_path)


def test_settings_that_mlx_lm_ignores_are_named(tmp_path, capsys):
    command(changed(tmp_path / "usual"), tmp_path / "first")
    assert capsys.readouterr().err == ""
    yarn = {"rope_type": "yarn", "factor": 4.0}
    command(changed(tmp_path / "long", rope_scaling=yarn), tmp_path / "second")
    assert "mlx-lm does not follow this model's rope_scaling" in capsys.readouterr().err
    assert Model.load(tmp_path / "second").context_length == 4 * 4096


def test_files_as_editors_save_them(tmp_path):
    config = config_of(QWEN) | {"unused": float("inf")}
    config["text_config"] |= {"num_experts": 16.0, "hidden_size": 128.0, "mlp_only_layers": None}
    files = {"config.json": config, "generation_config.json": {"eos_token_id": 7}}
    saved = {n: "\ufeff" + json.dumps(v, indent=1).replace("\n", "\r\n") for n, v in files.items()}
    source = texts.variant(tmp_path / "source", saved | {"LICENSE": b"\xa9", "notes.txt": ""})
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.json").symlink_to(QWEN.resolve() / "tokenizer.json")
    command(str(source), out := tmp_path / "out")

    text = config_of(out)["text_config"]
    assert repr([text[key] for key in ("num_experts", "hidden_size", "mlp_only_layers")]) == (
        "[16, 128, []]"
    )
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": 7}
    assert (out / "LICENSE").read_bytes() == b"\xa9"
    assert not (out / "notes.txt").exists()
    assert not (out / "tokenizer.json").is_symlink()
    assert 7 in Model.load(out).eos_ids


def test_a_hub_id(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        try:
            known = texts.run("quantize", "owner/tiny", tmp_path / "tiny", env=env)
            other = texts.run("quantize", "owner/llama", tmp_path / "llama", env=env)
        finally:
            hub.shutdown()
    assert known.returncode == 0, known.stderr
    assert Model.load(tmp_path / "tiny").family == "qwen3_vl_moe"
    assert "model_type 'llama': expected one of deepseek_v2" in other.stderr
    assert [path.name for path in tmp_path.glob("hub/*llama/snapshots/*/*")] == ["config.json"]
