"""Real vLLM on the plug-in, against transformers: `pytest -m vllm`.

The cases run on vLLM's own platform. On a GPU they use CUDA graphs, and skip where they need more
GPUs than there are.
"""

import importlib.util

import pytest

pytestmark = pytest.mark.vllm
if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)

import safetensors.torch  # noqa: E402

import vllm_models  # noqa: E402
import vllm_runs  # noqa: E402
from with_torch import torch  # noqa: E402

# The experts move the log-probabilities by about 1.5, and FP8 activations change them by up to 7%.
TOLERANCES = {"float16": 0.01, "bfloat16": 0.08, "8 bits": 0.2}
ALL_TAKEN = "switchglu runs 2 of 2 expert layers\n"
# Compiling takes most of the time of a start on a GPU, so only some cases do it.
GRAPHS_ONLY = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}

# With more tokens in a step, a GPU would round the activations of FP8 layers to 8 bits.
EXACT_FP8 = {"max_num_batched_tokens": 24}

QWEN = "qwen3_moe"
# The tests of 8-bit activations have these.
WITH_8_BITS = ["int4-fp8", "int8-int8", "mxfp4-fp8"]
ONE_RANK = [
    *(
        (QWEN, form, "float16")
        for form in vllm_models.FORMATS
        if form not in ("mxfp4", *WITH_8_BITS)
    ),
    ("gpt_oss", "mxfp4", "bfloat16"),
    ("gpt_oss", "unquantized", "bfloat16"),
    ("qwen3_5_moe_text", "int4", "bfloat16"),
    ("deepseek_v3", "int4", "bfloat16"),
    ("mixtral", "int4", "float16"),
    ("nemotron_h", "nvfp4-modelopt", "bfloat16"),
    ("nemotron_h", "fp8-modelopt", "bfloat16"),
    ("gemma4_text", "unquantized", "float16"),
    ("olmoe", "unquantized", "float16"),  # vLLM runs this one through transformers' own model.
]
# Two ranks cut a width of 384 inside a group of 128, and a width of 160 inside a group of 32.
TWO_RANKS = [
    (QWEN, "unquantized", "float16", 128),
    (QWEN, "awq", "float16", 384),
    (QWEN, "gptq", "float16", 384),
    (QWEN, "int4-asymmetric", "float16", 384),
    (QWEN, "fp8-blocks", "float16", 384),
    (QWEN, "nvfp4-modelopt", "float16", 128),
    ("gpt_oss", "mxfp4", "bfloat16", 160),
    ("qwen3_5_moe_text", "int4", "bfloat16", 256),
    ("deepseek_v3", "int4", "bfloat16", 256),
    ("mixtral", "int4", "float16", 256),
    ("nemotron_h", "int4", "bfloat16", 384),
]


def assert_matches(sequences, model, dtype):
    """The control shows that the experts matter by much more than the tolerance."""
    error, control = (vllm_runs.error(sequences, m) for m in (model, vllm_models.negated(model)))
    print(f"error {error:.4f}, and {control:.4f} with the experts negated")
    assert error < TOLERANCES[dtype] < control / 4


def assert_ran(run):
    assert ALL_TAKEN in run.log
    assert "path=fused" in run.log
    assert run.parameters == []
    assert run.cache_key.count("experts") == 2


@pytest.mark.parametrize(("family", "form", "dtype"), ONE_RANK)
def test_one_rank(tmp_path, family, form, dtype):
    model = vllm_models.write(tmp_path, family, form)
    options = EXACT_FP8 if "fp8" in form else {}
    run = vllm_runs.run(tmp_path, dtype=dtype, compilation_config=GRAPHS_ONLY, **options)
    assert_ran(run)
    assert ("Graph capturing finished" in run.log) == torch.cuda.is_available()
    assert_matches(run.sequences, model, dtype)


@pytest.mark.parametrize("form", ["fp8-blocks", *WITH_8_BITS])
def test_declared_8_bit_activations(tmp_path, form):
    """A step has all the prompts, which are tokens enough for 8 bits to pay with every format."""
    is_gpu = torch.cuda.is_available()
    if form == "int4-fp8" and not is_gpu:
        pytest.skip("vLLM reads this format only on Hopper")
    model = vllm_models.write(tmp_path, QWEN, form, 256, hidden_size=256)
    options = {"max_num_batched_tokens": 512, "max_num_seqs": len(vllm_runs.PROMPTS)}
    run = vllm_runs.run(
        tmp_path, "always", dtype="bfloat16", compilation_config=GRAPHS_ONLY, **options
    )
    assert_ran(run)
    # Only the CPU has an 8-bit kernel for int8 weights, and only a GPU has one for FP8 weights.
    has_kernel = form != ("int8-int8" if is_gpu else "fp8-blocks")
    assert ("act_bits=8 quantizes" in run.log) == has_kernel
    assert_matches(run.sequences, model, "8 bits" if has_kernel else "bfloat16")


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize("split", ["tensor", "expert"])
@pytest.mark.parametrize(("family", "form", "dtype", "width"), TWO_RANKS)
def test_two_ranks(tmp_path, family, form, dtype, width, split):
    model = vllm_models.write(tmp_path, family, form, width)
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": split == "expert"}
    options = ranks | (EXACT_FP8 if "fp8" in form else {})
    run = vllm_runs.run(tmp_path, dtype=dtype, compilation_config=GRAPHS_ONLY, **options)
    assert_ran(run)
    assert run.log.count(ALL_TAKEN) == 2
    assert_matches(run.sequences, model, dtype)


@pytest.mark.parametrize(("family", "form"), [(QWEN, "int4"), ("gpt_oss", "mxfp4")])
def test_the_default_compilation_and_a_reload(tmp_path, family, form):
    first = vllm_models.write(tmp_path / "first", family, form)
    second = vllm_models.write(tmp_path / "second", family, form, negate=True)
    options = {"dtype": "bfloat16", "enforce_eager": not torch.cuda.is_available()}
    run = vllm_runs.run(tmp_path / "first", reload_from=tmp_path / "second", **options)
    assert_ran(run)
    assert_matches(run.sequences, first, "bfloat16")
    assert_matches(run.after_reload, second, "bfloat16")


def test_a_missing_scale_stops_the_start(tmp_path):
    vllm_models.write(tmp_path, QWEN, "fp8-rows")
    (path,) = tmp_path.glob("*.safetensors")
    tensors = safetensors.torch.load_file(path)
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight_scale"]
    safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, path)
    with pytest.raises(AssertionError, match=r"layers\.1.*gate_up_proj\[3\].*checkpoint lacks"):
        vllm_runs.run(tmp_path, dtype="bfloat16", enforce_eager=True)


@pytest.mark.parametrize("plugin", ["", "1"], ids=["off", "declined"])
def test_vllm_keeps_its_own_kernel(tmp_path, monkeypatch, plugin):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    model = vllm_models.write(tmp_path, QWEN, "unquantized")
    run = vllm_runs.run(tmp_path, plugin, dtype="bfloat16", enforce_eager=True)
    line = "switchglu runs 0 of 2 expert layers; vLLM keeps 2 because VLLM_RELOAD_MODE is direct"
    assert run.log.count("switchglu runs") == run.log.count(line) == bool(plugin)
    assert "path=fused" not in run.log
    assert len(run.parameters) == 4
    assert not run.cache_key
    assert_matches(run.sequences, model, "bfloat16")
