"""The one policy by which the command and `Model.load` quantize a model."""

import json

import numpy as np
import pytest

import samples
from switchglu import Model
from switchglu._quantization import Format, QuantizationPolicy
from switchglu.cli.quantize import quantize as command
from test_convert_families import CASES, PROMPT, their_model
from test_families import error
from with_torch import torch

AFFINE_4, AFFINE_8 = Format(64, 4), Format(64, 8)
MXFP4, MXFP8 = Format(32, 4, "mxfp4"), Format(32, 8, "mxfp8")


@pytest.mark.parametrize(
    ("requested", "family", "role", "columns", "expected"),
    [
        (MXFP4, "mixtral", "experts", 64, MXFP4),
        (MXFP4, "mixtral", "attention", 64, MXFP4),
        (MXFP4, "mixtral", "embedding", 64, AFFINE_8),
        (MXFP4, "mixtral", "head", 96, Format(32, 8)),
        (MXFP8, "mixtral", "head", 64, AFFINE_8),
        (AFFINE_4, "mixtral", "head", 64, AFFINE_4),
        (AFFINE_4, "mixtral", "tied_embedding", 64, AFFINE_8),
        (AFFINE_4, "mixtral", "router", 64, None),
        (AFFINE_4, "mixtral", "mlp", 96, None),
        (AFFINE_4, "granitemoe", "head", 64, AFFINE_8),
        (AFFINE_4, "granitemoe", "attention", 64, AFFINE_8),
        (Format(64, 3), "mixtral", "experts", 64, Format(64, 3)),
        (Format(64, 3), "mixtral", "attention", 64, AFFINE_4),
        (Format(64, 3), "mixtral", "embedding", 64, AFFINE_8),
        (Format(32, 8), "mixtral", "tied_embedding", 64, Format(32, 8)),
    ],
)
def test_the_format_of_a_role(requested, family, role, columns, expected):
    assert QuantizationPolicy(requested, family).format_for(role, "m", columns) == expected


@pytest.mark.parametrize(
    ("family", "dtype", "how"),
    [
        ("granitemoe", torch.bfloat16, {"mode": "mxfp4"}),
        ("gpt_oss", torch.bfloat16, {"mode": "mxfp8"}),
        ("mixtral", torch.float16, {"bits": 3, "group_size": 32}),
        ("olmoe", torch.float32, {"bits": 8, "group_size": 32}),
        ("qwen2_moe", torch.bfloat16, {"bits": 4}),
        ("qwen3_moe", torch.bfloat16, {"bits": 3}),
    ],
    ids=str,
)
def test_loading_gives_the_weights_that_the_command_writes(family, dtype, how, device, tmp_path):
    theirs = their_model(family, **dict(CASES)[family]).to(dtype)
    theirs.model.layers[0].self_attn.o_proj.float().weight.data.mul_(1.001)  # Of another type.
    theirs.save_pretrained(tmp_path)
    command(str(tmp_path), tmp_path / "out", **how)
    written = Model.load(tmp_path / "out", device=device)
    loaded = Model.load(tmp_path, device=device, **how)
    assert loaded.weight_bytes == written.weight_bytes
    np.testing.assert_array_equal(loaded.logits(PROMPT), written.logits(PROMPT))


def mixtral_with_experts_of(deviation):
    theirs = their_model("mixtral", **dict(CASES)["mixtral"])
    theirs.model.layers[1].mlp.experts.down_proj.data.normal_(0, deviation)
    return theirs


def test_nvfp4_is_refused_where_it_needs_a_global_scale(tmp_path):
    mixtral_with_experts_of(0.002).save_pretrained(tmp_path / "small")
    with pytest.raises(ValueError, match=r"down_proj would have an error of 1[45].* global scale"):
        command(str(tmp_path / "small"), tmp_path / "out", mode="nvfp4")
    assert [path.name for path in tmp_path.iterdir()] == ["small"]
    assert Model.load(tmp_path / "small", mode="nvfp4").family == "mixtral"
    mixtral_with_experts_of(0.01).save_pretrained(tmp_path / "usual")
    command(str(tmp_path / "usual"), tmp_path / "out", mode="nvfp4")


@pytest.mark.parametrize(
    ("deviation", "message"), [(1e-9, "would have an error of 100"), (1e6, "(?i)finite|inf")]
)
def test_weights_that_the_scales_cannot_represent_are_refused(deviation, message, device, tmp_path):
    theirs = mixtral_with_experts_of(deviation)
    theirs.save_pretrained(tmp_path / "float32")
    assert Model.load(tmp_path / "float32", device=device, bits=8).family == "mixtral"
    theirs.model.norm.half()  # The scales get its type.
    theirs.save_pretrained(tmp_path / "mixed")
    with pytest.raises(ValueError, match=message):
        Model.load(tmp_path / "mixed", device=device, bits=8)
    with pytest.raises(ValueError, match=message):
        command(str(tmp_path / "mixed"), tmp_path / "out", bits=8)


def test_two_bits_and_a_second_rounding_are_not_silent(tmp_path, capsys):
    mixtral_with_experts_of(0.1).save_pretrained(tmp_path)
    command(str(tmp_path), tmp_path / "first", bits=3)
    first = capsys.readouterr()
    assert ("warning" in first.err, "already quantized" in first.out) == (False, False)
    command(str(tmp_path / "first"), tmp_path / "second", bits=2)
    second = capsys.readouterr()
    assert "warning: 2 bits change" in second.err
    assert "already quantized" in second.out
    with pytest.warns(UserWarning, match="2 bits change"):
        Model.load(tmp_path, bits=2)


def test_a_checkpoint_that_release_0_1_0_wrote_gives_the_same_logits(device):
    folder = samples.DATA / "written_by_0.1.0"
    expected = json.loads((folder / "expected.json").read_text())
    model = Model.load(folder, device=device, dtype="float32")
    assert error(model.logits(expected["prompt"]), np.array(expected["logits"])) < 1e-4
