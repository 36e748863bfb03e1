"""The `switchglu` command, run as a user runs it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import oracle
import samples
import switchglu
from samples import PREFIX, write_model

SHARDED = samples.REFERENCE / "models" / "qwen3_vl_moe"


def run(*arguments):
    command = [sys.executable, "-m", "switchglu", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def output(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_version_and_help():
    assert output("--version") == f"switchglu {switchglu.__version__}\n"
    assert "inspect" in output()


def test_inspect_gives_the_plan_of_the_loaded_layer():
    arguments = ["--tokens", "1,64", "--device", "cpu", "--json"]
    layers = json.loads(output("inspect", SHARDED, *arguments))["layers"]
    assert [layer["prefix"] for layer in layers] == [
        f"language_model.model.layers.{number}.mlp.switch_mlp" for number in (0, 1)
    ]
    loaded = switchglu.SwitchGLU.load(SHARDED, layers[0]["prefix"])
    assert layers[0]["weight_bytes"] == 16 * 3 * 128 * 64 * 4.5 / 8
    assert layers[0]["plans"] == [
        {"tokens": n, "top_k": 8, **vars(loaded.plan(n, 8, "bfloat16"))} for n in (1, 64)
    ]


def test_inspect_explains_a_declined_path(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_FUSED_MAX_DFF", "32")
    text = output("inspect", SHARDED)
    assert "affine 4-bit, group 64" in text
    assert "gather_qmm" in text
    assert "the intermediate size 64 is above SWITCHGLU_FUSED_MAX_DFF=32" in text


def test_inspect_says_when_only_the_layers_run(tmp_path):
    assert "Only its layers" not in output("inspect", SHARDED)
    model = shutil.copytree(SHARDED, tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"model_type": "other_moe"}
    config["text_config"].pop("model_type", None)
    (model / "config.json").write_text(json.dumps(config))
    assert "Only its layers" in output("inspect", model)
    assert "other_moe" in json.loads(output("inspect", model, "--json"))["decoder_refusal"]


def test_inspect_reads_no_values(tmp_path, weights):
    name = f"{samples.UP}.bias"
    write_model(tmp_path, weights | {name: weights[name] * np.nan})
    assert PREFIX in output("inspect", tmp_path)
    assert f"{name} holds" in run("bench", "-m", tmp_path, "--tokens", "1").stderr


def test_names_are_neither_markup_nor_control_codes(tmp_path, weights):
    prefix, shown = "[/bold]:smile:\x1b[2J\x9b\n", r"[/bold]:smile:\x1b[2J\x9b\n"
    write_model(tmp_path, {name.replace(PREFIX, prefix): w for name, w in weights.items()})
    assert shown in output("inspect", tmp_path)
    assert shown in output("bench", "-m", tmp_path, "--tokens", "1")
    assert shown in run("bench", "-m", tmp_path, "--layer", "other").stderr


def test_bench_of_a_models_layer():
    arguments = ["--tokens", "1,3", "--dtype", "float32", "--json"]
    report = json.loads(output("bench", "-m", SHARDED, *arguments))
    assert report["top_k"] == 8
    assert [(row["tokens"], row["path"]) for row in report["results"]] == [
        (tokens, path) for tokens in (1, 3) for path in ("fused", "gather_qmm")
    ]
    for row in report["results"]:
        assert 0 < row["error"] < oracle.BOUNDS["float32"]
        assert row["share_of_floor"] == pytest.approx(row["floor_seconds"] / row["seconds"])


def test_bench_of_a_whole_model():
    arguments = ["--streams", "1,3", "--prompt-tokens", "70", "-n", "5", "--ignore-eos", "--json"]
    report = json.loads(output("bench", "-m", SHARDED, "--warmup-tokens", "2", *arguments))
    assert (report["family"], report["runs"]) == ("qwen3_vl_moe", 3)
    assert 0 < report["token_bytes"] < report["weight_bytes"]
    assert [(row["streams"], row["path"]) for row in report["results"]] == [
        (streams, path) for streams in (1, 3) for path in ("fused", "gather_qmm")
    ]
    for row in report["results"]:
        for rates in (row["prefill"], row["decode"]):
            assert 0 < rates["min"] <= rates["median"] <= rates["max"]
    one, three = (report["results"][i]["distinct_experts"]["decode"] for i in (0, 2))
    assert one == 8 < three <= 16


def test_bench_times_the_steps_in_which_all_streams_decode(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")
    arguments = ["--streams", "9", "--prompt-tokens", "600", "-n", "3", "--ignore-eos"]
    trace = run("bench", "-m", SHARDED, *arguments).stderr
    assert [n for n in range(1, 10) if f" tokens={n} " in trace] == [9]


def test_bench_names_the_path_that_a_model_took(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_FUSED_MAX_DFF", "32")
    rows = [line.split() for line in output("bench", "-m", SHARDED, "-n", "3").splitlines()]
    assert [row[2] for row in rows if row[:2] == ["1", "128"]] == ["gather_qmm"] * 2


@pytest.mark.parametrize("subject", [["-m", SHARDED], ["--shape", "qwen1.5-moe"]])
def test_bench_loads_a_batch_invariant_layer(subject, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_ISA", "avx2")  # whose kernel for one token is not invariant

    def kernel(*flags):
        arguments = ["--tokens", "1", "--device", "cpu", "--json", *flags]
        report = json.loads(output("bench", *subject, *arguments))
        assert report["batch_invariant"] == bool(flags)
        assert report["results"][0]["error"] < oracle.BOUNDS["bfloat16"]
        return report["results"][0]["kernel"]

    if kernel() != "fixed_point/avx2":
        pytest.skip("needs AVX2")
    assert kernel("--batch-invariant") == "tiled/avx2"


def test_bench_of_the_default_shape():
    lines = output("bench", "--tokens", "1").splitlines()
    assert lines[0] == "qwen3-30b-a3b: 128 experts, hidden 2048, width 768, swiglu, 340 MB"
    (fused,) = (line.split() for line in lines if line.split()[:2] == ["1", "fused"])
    assert float(fused[-1]) < 3e-3


def test_bench_of_another_width():
    report = json.loads(output("bench", "--width", "128", "--tokens", "1", "--json"))
    assert report["layer"]["intermediate_size"] == 128
    assert report["results"][0]["weight_bytes"] == 8 * 3 * 2048 * 128 * 4.5 / 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent"], "absent does not exist"),
        (["inspect", __file__], "is not a safetensors file"),
        (["inspect"], "Missing argument"),
        (["bench", "--shape", "gpt-5"], "expected one of qwen3-30b-a3b"),
        (["bench", "--tokens", "1,,2"], "--tokens is '1,,2'"),
        (["bench", "--tokens", "1,200000"], "expected counts from 1 to 131072"),
        (["bench", "--tokens", "0"], "--tokens is '0'"),
        (["bench", "--bits", "7"], "7-bit"),
        (["bench", "--width", "100"], "a width of 100 cannot be stored in groups of 64"),
        (["bench", "--dtype", "int8"], "--dtype"),
        (["bench", "--device", "cuda:99"], "cuda"),
        (["bench", "-m", "gpt-oss-20b", "--tokens", "1"], "give --shape gpt-oss-20b"),
        (["bench", "-m", "Qwen3-30B-A3B", "--tokens", "1"], "give --shape Qwen3-30B-A3B"),
        (["bench", "--layer", "x"], "--layer needs --model"),
        (["bench", "-m", SHARDED, "--tokens", "1", "--bits", "8"], "do not apply to --model"),
        (["bench", "-m", SHARDED, "--bits", "8"], "is already quantized"),
        (["bench", "-m", SHARDED, "--tokens", "1", "--runs", "4"], "but --tokens is for one layer"),
        (["bench", "--ignore-eos"], "--ignore-eos is for a whole model, but there is no --model"),
        (["bench", "-m", SHARDED, "--runs", "2"], "--runs"),
        (["bench", "-m", SHARDED, "--streams", "0"], "--streams is '0'"),
        (["bench", "-m", SHARDED, "-n", "5000"], "but the model's context has 4096"),
        (["bench", "--\x1b[2J"], "No such option"),
    ],
)
def test_error_is_one_line(arguments, message):
    result = run(*arguments)
    assert result.returncode != 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("switchglu: error: ")
    assert line.isprintable()
    assert message in line
