"""Checkpoints that other quantizers wrote: each is read exactly, or refused by name."""

import functools
import json
import os
import re
import shutil

import numpy as np
import pytest

import oracle
import samples
import schemes
import tiny_models
from schemes import (
    IRREGULAR,
    SCHEMES,
    VARIANTS,
    read_tensors,
    set_quantization,
    with_fp8,
    with_modelopt,
    with_preset,
)
from switchglu import Model, MoeBlock, SwitchGLU, _core
from with_torch import to_array, to_tensor, torch

PREFIX = "model.layers.1.mlp.experts"
DOWN = f"{PREFIX}.2.down_proj"
NAMES = ("gate_proj", "up_proj", "down_proj")
PROMPT = tiny_models.PROMPT[0].tolist()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its experts are a block and a half wide."""
    folder = tmp_path_factory.mktemp("source")
    model = tiny_models.build("qwen3_moe", hidden_size=256, moe_intermediate_size=192)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    @functools.cache
    def written(scheme):
        folder = tmp_path_factory.mktemp("quantized")
        return folder, schemes.write_quantized(source, folder, VARIANTS.get(scheme, scheme))

    return written


@pytest.fixture
def write(written, tmp_path):
    """Puts a checkpoint in `tmp_path`, and returns the tensors that it stands for."""

    def write(scheme):
        folder, meant = written(scheme)
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        return meant

    return write


def change_tensors(folder, changes):
    """None removes a tensor, and a function changes it."""
    tensors = read_tensors(folder)
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    schemes.write_tensors(folder, {name: t for name, t in tensors.items() if t is not None})


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_layer(folder, meant, device="cpu", is_fused=True):
    stacks = {
        f"{PREFIX}.{name}.weight": to_array(
            torch.stack([meant[f"{PREFIX}.{expert}.{name}.weight"] for expert in range(4)])
        )
        for name in NAMES
    }
    layer = SwitchGLU.load(folder, PREFIX, device=device)
    for tokens in (1, 5, 150):
        arguments = samples.inputs((tokens,), hidden=layer.hidden_size)
        y = layer(*(to_tensor(argument, device) for argument in arguments))
        oracle.assert_close(to_array(y), oracle.switch_glu(stacks, PREFIX, *arguments))
        assert layer.plan(tokens, 2).path == "fused" or not is_fused


def assert_model(folder, source, meant, device):
    plain = folder / "plain"
    plain.mkdir()
    (plain / "config.json").write_bytes((source / "config.json").read_bytes())
    schemes.write_tensors(plain, meant)
    theirs = tiny_models.transformers.AutoModelForCausalLM.from_pretrained(plain)
    expected = to_array(tiny_models.logits(theirs)[0, -1])
    logits = Model.load(folder, device=device, dtype="float32").logits(PROMPT)
    assert np.linalg.norm(logits - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("scheme", VARIANTS)
def test_weights_keep_their_values(write, tmp_path, scheme):
    meant = write(scheme)
    # The product of NVFP4's two scales is rounded, and so is the reciprocal of a divisor.
    rounding = 2**-22 if scheme.startswith(("nvfp4", "fp8-inverse")) else 0
    checkpoint = _core.Checkpoint(bytes(tmp_path))
    read = {name: checkpoint.read(name) for name in checkpoint.tensors()}
    for prefix in checkpoint.layers():
        for expert in range(4):
            matrices = checkpoint.read_expert(prefix, expert)
            read |= {f"{prefix}.{expert}.{name}": matrix for name, matrix in matrices.items()}
    assert read.keys() == meant.keys()
    for name, values in read.items():
        np.testing.assert_allclose(values, to_array(meant[name]), rtol=rounding, err_msg=name)


@pytest.mark.parametrize("scheme", IRREGULAR)
def test_act_order_and_mixed_formats_run(write, source, tmp_path, scheme, device):
    meant = write(scheme)
    assert_layer(tmp_path, meant, device, is_fused=False)
    assert_model(tmp_path, source, meant, device)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_layers_and_models_run(write, source, tmp_path, scheme, device):
    meant = write(scheme)
    assert_layer(tmp_path, meant, device)
    assert_model(tmp_path, source, meant, device)
    assert MoeBlock.load(tmp_path, "model.layers.1.mlp").weight_bytes < 4 * 3 * 256 * 192 * 1.5


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", with_fp8([32, 64])),
        (
            "gpt_oss",
            with_modelopt("NVFP4", schemes.transposed_stacks(schemes.nvfp4), schemes.STACK),
        ),
        (
            "gpt_oss",
            with_modelopt("FP8", schemes.transposed_stacks(schemes.tensor_fp8), schemes.STACK),
        ),
        ("qwen3_moe", with_fp8([32, 64])),
    ],
)
def test_gate_and_up_in_one_tensor(family, scheme, tmp_path, device):
    source, folder = tmp_path / "source", tmp_path / "quantized"
    model = tiny_models.build(family, intermediate_size=192, moe_intermediate_size=192)
    model.save_pretrained(source, save_original_format=False)
    assert_model(folder, source, schemes.write_quantized(source, folder, scheme), device)


def test_openai_s_own_names(tmp_path):
    source, hub, own = (tmp_path / name for name in ("source", "hub", "own"))
    tiny_models.build("gpt_oss", swiglu_limit=7.0).save_pretrained(source)
    schemes.write_quantized(source, hub, "mxfp4")
    tensors = read_tensors(hub)
    ends = {"_blocks": "_weight.blocks", "_scales": "_weight.scales", "_bias": "_bias"}
    own.mkdir()
    schemes.write_tensors(
        own,
        {
            f"block.1.mlp.{stack}{own_end}": tensors[f"{PREFIX}.{name}{end}"]
            for name, stack in (("gate_up_proj", "mlp1"), ("down_proj", "mlp2"))
            for end, own_end in ends.items()
        },
    )
    (own / "config.json").write_text('{"experts_per_token": 2, "rope_ntk_alpha": 1}')
    arguments = samples.inputs()
    expected = SwitchGLU.load(hub, PREFIX)(*arguments)
    np.testing.assert_array_equal(SwitchGLU.load(own, "block.1.mlp")(*arguments), expected)


@pytest.mark.parametrize(
    ("scheme", "name", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64.0, "sym": True}),
        ("gptq-v2", "quantize_config.json", {"desc_act": False, "format": "gptq_v2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("nvfp4-modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_a_quantizer_s_own_file_as_people_save_it(write, tmp_path, scheme, name, content):
    meant = write(scheme)
    set_quantization(tmp_path, None)
    text = json.dumps(content | {"unused": [np.nan, -np.inf], "dynamic": None}, indent=2)
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_layer(tmp_path, meant)


def test_the_hub_s_cache_in_a_folder_with_any_name(source, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "mes modèles" / "模型 (1)"
    meant = schemes.write_quantized(source, blobs, "awq")
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(blobs.iterdir())):
        blob = path.rename(blobs / f"{number:040x}")
        (snapshot / path.name).symlink_to(os.path.relpath(blob, snapshot))
    assert_layer(snapshot, meant)


def test_compressed_tensors_act_order(write, source, tmp_path, device):
    """Rolling the columns by half a group is a reordering that needs no new codes."""
    meant = write("pack-quantized")
    changes = {}
    for name in filter(schemes.PROJECTION.fullmatch, list(meant)):
        meant = meant | {name: meant[name].roll(16, 1)}
        changes[f"{name}_packed"] = lambda words: words.roll(2, 1)
        changes[f"{name}_g_idx"] = (torch.arange(meant[name].shape[1]) // 32).roll(16).int()
    change_tensors(tmp_path, changes)
    assert_layer(tmp_path, meant, device)
    assert_model(tmp_path, source, meant, device)


def test_what_quantizers_leave_behind_changes_nothing(write, source, tmp_path):
    meant = write("pack-quantized")
    attention = "model.layers.0.self_attn"
    change_tensors(
        tmp_path,
        {
            f"{DOWN}.weight_g_idx": torch.full((192,), -1, dtype=torch.int32),
            f"{DOWN}.input_scale": torch.ones(1),
            f"{DOWN}.input_zero_point": torch.zeros(1, dtype=torch.int8),
            f"{attention}.k_scale": torch.ones(1),
            f"{attention}.v_proj.v_scale": torch.ones(1, dtype=torch.float64),
            f"{attention}.rotary_emb.inv_freq": torch.ones(32),
        },
    )
    folded = {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}
    set_quantization(tmp_path, quantization_of(tmp_path) | {"transform_config": folded})
    assert_layer(tmp_path, meant)
    assert_model(tmp_path, source, meant, "cpu")


@pytest.mark.parametrize(
    "stray", ["alpha", "2.act_fn.scales", "2.norm.weight", "2.down_proj.lora_A.weight"]
)
def test_a_tensor_that_may_change_the_function_is_refused(write, tmp_path, stray):
    write("awq")
    change_tensors(tmp_path, {f"{PREFIX}.{stray}": torch.ones(4)})
    for load in (lambda: SwitchGLU.load(tmp_path, PREFIX), lambda: Model.load(tmp_path)):
        with pytest.raises(ValueError, match=re.escape(f"{PREFIX}.{stray}")):
            load()
    assert SwitchGLU.load(tmp_path, "model.layers.0.mlp.experts").num_experts == 4


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes"'),
        ("gptq", {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        ("gptq", {"is_marlin_format": True}, "Marlin's layout"),
        ("gptq", {"rotation": "hadamard"}, 'rotation is "hadamard"'),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "holds the zero point 7, but sym means 8"),
        ("gptq", {"group_size": 128}, "has 4 scales for 256"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, "g_idx is not part of an AWQ"),
        ("awq", {"bits": 8}, "bits is 8: expected 4"),
        ("awq", {"version": "gemv"}, 'version is "gemv"'),
        ("awq", {"backend": "llm-awq"}, 'backend is "llm-awq"'),
        ("awq", {"quant_method": "gptq"}, "qzeros has shape"),
        ("awq", {"quant_method": None}, "only a quant_method in config.json tells which"),
        ("fp8", {"weight_block_size": [64, 64]}, "expected blocks of 64"),
        ("fp8", {"weight_block_size": [128]}, "expected [rows, columns]"),
        ("pack-quantized", {"format": "marlin-24"}, 'format is "marlin-24"'),
        ("pack-quantized", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (
            "pack-quantized",
            {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}},
            "transformed inputs are not supported",
        ),
        ("auto-round", {"packing_format": "auto_round:marlin"}, "other than Marlin's"),
        ("auto-round", {"data_type": "mx_int"}, 'data_type is "mx_int"'),
        ("fp8", {"weight_scale_semantics": "log"}, 'weight_scale_semantics is "log"'),
        ("gptq", {"adapter": {"name": "lora"}}, "adapters are not supported"),
        ("nvfp4-modelopt", {"quant_algo": "W4A8_AWQ"}, 'quant_algo is "W4A8_AWQ"'),
    ],
)
def test_a_wrong_or_unsupported_setting_is_named(write, tmp_path, scheme, changes, message):
    write(scheme)
    assert SwitchGLU.load(tmp_path, PREFIX).num_experts == 4
    set_quantization(tmp_path, quantization_of(tmp_path) | changes)
    for load in (lambda: SwitchGLU.load(tmp_path, PREFIX), lambda: Model.load(tmp_path)):
        with pytest.raises(ValueError, match=re.escape(message)):
            load()


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (with_preset("W7A16", group_size=32), "7 bits"),
        (with_preset("W4A16", group_size=16), "groups of 16"),
    ],
)
def test_an_unsupported_scheme_is_named(write, tmp_path, scheme, message):
    write(scheme)
    with pytest.raises(ValueError, match=message):
        SwitchGLU.load(tmp_path, PREFIX)


def in_each_expert(projection, **changes):
    return {f"{PREFIX}.{e}.{projection}.{s}": c for e in range(4) for s, c in changes.items()}


def columns(count):
    return lambda tensor: tensor[..., :count]


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("gptq", {f"{DOWN}.qzeros": None}, "qzeros is missing"),
        (
            "pack-quantized-asymmetric",
            in_each_expert("up_proj", weight_zero_point=None),
            "weight_zero_point is missing",
        ),
        ("pack-quantized", {f"{DOWN}.weight_shape": lambda shape: shape - 1}, "gives 191 columns"),
        ("nvfp4-compressed", {f"{DOWN}.weight_global_scale": torch.zeros(1)}, "expected a divisor"),
        ("nvfp4-modelopt", {f"{DOWN}.weight": columns(95)}, "has 190 columns: expected 192"),
        (
            "nvfp4-modelopt",
            in_each_expert("down_proj", weight=columns(64), weight_scale=columns(8)),
            "has 128 columns: expected 192",
        ),
        (
            "float-quantized",
            {f"{DOWN}.weight": columns(176)},
            "rows of 176: expected multiples of 32",
        ),
        ("gptq-act-order", {f"{DOWN}.g_idx": lambda groups: groups.clamp(max=4)}, f"{DOWN}.g_idx"),
    ],
)
def test_wrong_tensors_are_named(write, tmp_path, scheme, changes, message):
    write(scheme)
    assert SwitchGLU.load(tmp_path, PREFIX).num_experts == 4
    change_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        SwitchGLU.load(tmp_path, PREFIX)


def test_mxfp4_is_never_transposed(tmp_path):
    def write(**shapes):
        tensors = {}
        for name, shape in shapes.items():
            tensors[f"{PREFIX}.{name}_proj_blocks"] = np.zeros((2, *shape, 16), np.uint8)
            tensors[f"{PREFIX}.{name}_proj_scales"] = np.full((2, *shape), 127, np.uint8)
            tensors[f"{PREFIX}.{name}_proj_bias"] = np.zeros((2, shape[0]), np.float32)
        return samples.write_model(tmp_path, tensors, model_type="gpt_oss")

    assert SwitchGLU.load(write(gate_up=(64, 3), down=(96, 1)), PREFIX).hidden_size == 96
    with pytest.raises(ValueError, match="has groups along its outputs"):
        SwitchGLU.load(write(gate_up=(96, 2), down=(32, 3)), PREFIX)


def with_nan(tensor):
    return torch.full_like(tensor.float(), torch.nan).to(tensor.dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_tensor_of_a_module_is_checked(write, tmp_path, scheme):
    write(scheme)
    tensors = {name: t for name, t in read_tensors(tmp_path).items() if name.startswith(PREFIX)}
    damage = [{f"{DOWN}.pre_quant_scale": torch.ones(192)}]
    for name, tensor in tensors.items():
        if name.startswith(DOWN) and "input_" not in name:
            damage += [
                {name: torch.cat([tensor.flatten()] * 2)},
                {name: tensor.to(torch.uint8 if "shape" in name else torch.int64)},
            ]
            damage += [] if name.endswith(("g_idx", "weight_shape")) else [{name: None}]
            damage += [{name: with_nan}] if tensor.is_floating_point() else []
    for changes in damage:
        schemes.write_tensors(tmp_path, tensors)
        change_tensors(tmp_path, changes)
        with pytest.raises(ValueError, match=DOWN):
            SwitchGLU.load(tmp_path, PREFIX)
        assert SwitchGLU.load(tmp_path, PREFIX, experts=range(2)).num_experts == 2
