"""`Model` on MLX's checkpoints: MLX's results, the paths, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest

import samples
from switchglu import Model, _core
from switchglu._model import Sampling
from switchglu.cli.bench_model import Source
from switchglu.cli.shapes import MODELS

GPT_OSS = samples.REFERENCE / "models" / "gpt_oss"
LAYER = "model.layers.1"
each_model = pytest.mark.parametrize("folder", samples.MODELS, ids=lambda path: path.name)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Unlike the shared one, it needs PyTorch only for a GPU."""
    return "cpu" if request.param == "cpu" else str(request.getfixturevalue("gpu"))


def expected_of(folder):
    return json.loads((folder / "expected.json").read_text())


def changed(tmp_path, weights=None, **config):
    """gpt-oss, where None removes a tensor or a key."""
    tensors = samples.read_file(GPT_OSS / "model.safetensors") | (weights or {})
    settings = json.loads((GPT_OSS / "config.json").read_text()) | config
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return samples.write_model(tmp_path, kept, **settings)


@each_model
@pytest.mark.parametrize("dtype", [None, "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("fused", ["1", "0"])
def test_the_results_are_mlxs(folder, dtype, fused, device, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_FUSED", fused)
    expected = expected_of(folder)
    prompt, ids = expected["prompt_ids"], expected["greedy_ids"]
    model = Model.load(folder, device=device, dtype=dtype)
    assert model.generate(prompt, 32, temperature=0) == ids
    step_logits = samples.read_file(folder / "expected.safetensors")["step_logits"]
    for step in (0, 31):
        error = np.linalg.norm(model.logits(prompt + ids[:step]) - step_logits[step])
        assert error / np.linalg.norm(step_logits[step]) < (
            1e-4 if model.dtype == "float32" else 3e-2
        )


@each_model
@pytest.mark.parametrize(("most_width", "path"), [("", "fused"), ("8", "gather_qmm")])
def test_each_decoding_step_is_traced(folder, most_width, path, device, monkeypatch, capfd):
    model = Model.load(folder, device=device)
    monkeypatch.setenv("SWITCHGLU_FUSED_MAX_DFF", most_width)
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")
    model.generate([1, 2, 3], 5, ignore_eos=True)
    lines = re.findall(r"path=\w+ tokens=\d+", capfd.readouterr().err)
    assert lines == [f"path={path} tokens=3"] * 2 + [f"path={path} tokens=1"] * 8


def test_the_defaults_come_from_generation_config(tmp_path):
    prompt, ids = (expected_of(GPT_OSS)[key] for key in ("prompt_ids", "greedy_ids"))
    folder = changed(tmp_path)

    def load(**settings):
        (folder / "generation_config.json").write_text("\ufeff" + json.dumps(settings))
        return Model.load(folder)

    hot = load(do_sample=True, temperature=20, top_k=None)
    assert hot.generate(prompt, 8, seed=1) == hot.generate(prompt, 8, seed=1) != ids[:8]
    assert hot.generate(prompt, 8) != hot.generate(prompt, 8)
    assert hot.generate(prompt, 8, temperature=0) == ids[:8]
    for cold in ({"do_sample": False}, {"top_k": 1.0}, {"top_p": 1e-6}, {"min_p": 1}):
        assert load(**{"do_sample": True, "temperature": 20} | cold).generate(prompt, 8) == ids[:8]

    ending = load(eos_token_id=[3000, ids[4]])
    assert ending.eos_ids == [3000, ids[4], 437]
    assert ending.generate(prompt, 32) == ids[: ids.index(ids[4]) + 1]
    assert ending.generate(prompt, 32, ignore_eos=True) == ids
    with pytest.raises(ValueError, match=r"generation_config.json: top_p is 2"):
        load(top_p=2)


def test_the_defaults_come_from_the_config_without_that_file(tmp_path):
    prompt, ids = (expected_of(GPT_OSS)[key] for key in ("prompt_ids", "greedy_ids"))
    folder = changed(tmp_path, do_sample=True, temperature=20)
    assert Model.load(folder).generate(prompt, 8, seed=1) != ids[:8]
    (folder / "generation_config.json").write_text("{}")
    assert Model.load(folder).generate(prompt, 8, seed=1) == ids[:8]


def test_the_context_bounds_a_sequence(tmp_path):
    model = Model.load(
        changed(tmp_path, max_position_embeddings=70, rope_scaling={"type": "default"})
    )
    assert len(model.generate([1] * 60, 1000, ignore_eos=True)) == 10
    assert len(model.generate([1] * 69, 1000)) == 1
    with pytest.raises(ValueError, match="has 70 tokens, but there is room for at most 69"):
        model.generate([1] * 70)


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([1, 448], {}, "the id 448 at position 1: expected 0 to 447"),
        ([-1], {}, "the id -1"),
        ([1], {"max_tokens": 0}, "max_tokens is 0"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"temperature": 101}, "from 0 to 100"),
        ([1], {"top_k": -1}, "top_k is -1"),
        ([1], {"top_p": 1.5}, "top_p is 1.5"),
        ([1], {"min_p": 2}, "min_p is 2"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty is 0: expected a number from 0.01"),
    ],
)
def test_a_bad_request_is_refused(prompt, keywords, message):
    model = Model.load(GPT_OSS)
    assert len(model.generate([0, 447], 1, temperature=100, top_k=10**9, top_p=0, min_p=1)) == 1
    with pytest.raises(ValueError, match=message):
        model.generate(prompt, **keywords)


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        ({}, {"model_type": "llama"}, '"llama": expected one of gemma4, .*, mixtral'),
        ({}, {"model_type": None}, "no config.json with a model_type"),
        ({}, {"num_hidden_layers": 3, "layer_types": None}, "model.layers.2 is missing"),
        ({}, {"num_hidden_layers": 1, "layer_types": None}, "layers.1.* has no place in a gpt_oss"),
        ({}, {"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({}, {"vocab_size": 447}, "embed_tokens.weight has 448 rows: expected 447"),
        ({}, {"hidden_size": 256}, "embed_tokens"),
        ({}, {"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ({}, {"num_attention_heads": 2}, "q_proj.weight has 256 rows: expected 128"),
        ({}, {"head_dim": 24}, "a multiple of 16 up to 512"),
        ({}, {"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ({}, {"sliding_window": 0}, "sliding_window is 0"),
        ({}, {"layer_types": ["full_attention", "linear"]}, r"layer_types.1 is .linear"),
        ({}, {"rope_scaling": {"rope_type": "llama3"}}, "default, mrope, linear or yarn"),
        ({}, {"layer_types": ["full_attention"]}, "expected 2 entries"),
        ({}, {"layer_types": "full_attention"}, "expected a list"),
        ({}, {"hidden_size": 190}, "a multiple of 8"),
        ({}, {"rope_theta": 1, "rope_scaling": {"type": "default"}}, "a number above 1"),
        ({"model.embed_tokens.bias": np.ones(448, np.float32)}, {}, "no place in an embedding"),
        ({}, {"rope_scaling": None}, "rope_scaling is null"),
        ({}, {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({f"{LAYER}.self_attn.sinks": None}, {}, "self_attn.sinks is missing"),
        ({f"{LAYER}.self_attn.q_norm.weight": np.ones(64, np.float32)}, {}, "q_norm.weight has no"),
        (
            {"model.norm.weight": np.full(192, np.nan, np.float32)},
            {},
            "model.norm.weight holds nan",
        ),
        (
            dict.fromkeys(f"lm_head.{p}" for p in ("weight", "scales", "biases")),
            {},
            "lm_head.weight is missing",
        ),
    ],
)
def test_a_bad_checkpoint_is_refused(weights, config, message, tmp_path):
    assert Model.load(changed(tmp_path)).family == "gpt_oss"
    with pytest.raises(ValueError, match=message):
        Model.load(changed(tmp_path, weights, **config))


def test_logits_that_overflow_are_an_error_and_not_a_token(device, tmp_path):
    folder = changed(tmp_path, {"model.norm.weight": np.full(192, 1e6, np.float32)})
    assert len(Model.load(folder, device=device, dtype="float32").generate([1], 1)) == 1
    with pytest.raises(RuntimeError, match="not finite"):
        Model.load(folder, device=device, dtype="float16").generate([1], 1)


def test_a_model_outlives_its_files(tmp_path):
    folder = shutil.copytree(GPT_OSS, tmp_path / "copy", copy_function=shutil.copyfile)
    model = Model.load(folder)
    (folder / "model.safetensors").write_bytes(b"")
    assert (model.logits([5, 6]) == Model.load(GPT_OSS).logits([5, 6])).all()


def random_model(name, device, dtype=None, **sizes):
    format = ("affine", 4, 64)
    config = json.dumps(MODELS[name] | {"vocab_size": 500, "num_hidden_layers": 2} | sizes)
    return _core.Model.of_seed(config, device, dtype, format, format, False, None, None)


SHRUNKEN = {"hidden_size": 128, "moe_intermediate_size": 128, "intermediate_size": 128}


@pytest.mark.parametrize("name", MODELS)
def test_a_random_model_spreads_its_tokens(name, device, monkeypatch):
    model = random_model(name, device, **SHRUNKEN, num_hidden_layers=4)
    monkeypatch.setenv("SWITCHGLU_PROFILE", "1")
    batcher = _core.Batcher(model, 512, 1)
    batcher.submit(Sampling(2).request(list(range(400))))
    assert [len(batcher.step()) for _ in range(3)] == [1, 1, 0]
    prefill, decode = (batcher.profile()[phase] for phase in ("prefill", "decode"))
    assert (prefill["tokens"], decode["tokens"]) == (400, 1)
    assert prefill["distinct_experts"] > 0.95 * MODELS[name]["num_experts"]
    assert decode["distinct_experts"] == MODELS[name]["num_experts_per_tok"]
    assert all(decode[stage] > 0 for stage in ("attention", "router", "experts", "head"))


@pytest.mark.parametrize("name", MODELS)
def test_a_random_model_of_full_depth_stays_spread_and_finite(name, device, monkeypatch):
    """Routing at random, 64 tokens would use nearly all of 32 experts."""
    sizes = {"num_hidden_layers": MODELS[name]["num_hidden_layers"], "num_experts": 32}
    model = random_model(name, device, "float16", **SHRUNKEN | sizes)
    monkeypatch.setenv("SWITCHGLU_PROFILE", "1")
    batcher = _core.Batcher(model, 256, 1)
    batcher.submit(Sampling(4, temperature=0, ignore_eos=True).request(list(range(64))))
    assert [batcher.step()[0][2] for _ in range(4)] == [None, None, None, "length"]
    assert batcher.profile()["prefill"]["distinct_experts"] > 0.8 * 32


def test_a_random_model_with_a_tied_head_does_not_repeat_a_token(device):
    batcher = _core.Batcher(random_model("gemma-4-26b-a4b", device, **SHRUNKEN), 256, 1)
    following = []
    for token in range(20):
        batcher.submit(Sampling(1, temperature=0, ignore_eos=True).request([token]))
        following.append(batcher.step()[0][1])
    assert sum(token == new for token, new in enumerate(following)) <= 2
    assert len(set(following)) > 15


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
@pytest.mark.parametrize("name", ["qwen4-35b-a3b", "gemma-4-26b-a4b", "glm-4.5-air"])
def test_the_bench_command_loads_a_random_model_by_name(name, mode, monkeypatch):
    sizes = SHRUNKEN | {"num_hidden_layers": 4, "vocab_size": 500}
    monkeypatch.setitem(MODELS, name, MODELS[name] | sizes)
    model = Source(name.upper(), "cpu", None, None, None, mode, False, None).load()
    assert model.family == MODELS[name]["model_type"]


def test_what_does_not_fit_is_refused_with_the_numbers(device):
    what = "weights" if device == "cpu" else "experts that do not fit on the GPU"
    with pytest.raises(
        ValueError, match=rf"{what} would take 8\d\d\.\d\d GB, but cpu has .* GB free"
    ):
        random_model("mixtral-8x7b", device, num_hidden_layers=1024)
    model = random_model("mixtral-8x7b", device, hidden_size=128, moe_intermediate_size=128)
    assert _core.Batcher(model, 2**10, 1).max_length == 2**10
    with pytest.raises(ValueError, match=r"a cache of 1073741824 tokens .* would take .* GB"):
        _core.Batcher(model, 2**30, 1)
