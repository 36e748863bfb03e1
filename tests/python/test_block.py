"""Loading and calling a `MoeBlock`."""

import json
import re

import numpy as np
import pytest

import oracle
import samples
from samples import BLOCK, HIDDEN, inputs
from switchglu import MoeBlock, RoutingRule, SwitchGLU

RULE = RoutingRule(2)
WEIGHTS = samples.block(shared_width=128)
SHARED = f"{BLOCK}.shared_expert"
NARROW_SHARED = {
    name: tensor[0]
    for part in ("gate", "up", "down")
    for name, tensor in samples.projection(f"{SHARED}.{part}_proj", 64, 64).items()
}


def expected_y(weights, prefix, x, rule, **activation):
    """For softmax without groups."""
    alone = {name: tensor[None] for name, tensor in weights.items()}

    def having(*children):
        modules = (f"{prefix}.{child}" for child in children)
        return next((m for m in modules if any(n.startswith(f"{m}.") for n in weights)), None)

    def project(module):
        bias = np.asarray(weights.get(f"{module}.bias", 0), float)
        return x @ oracle.dequantize(alone, module, x.shape[-1])[0].T + bias

    odds = np.exp(project(having("gate", "router")))
    indices = np.argsort(-odds)[:, : rule.top_k]
    scores = np.take_along_axis(odds, indices, -1)
    scores /= (scores if rule.normalize else odds).sum(-1, keepdims=True)
    y = oracle.switch_glu(
        weights, having("switch_mlp", "experts"), x, indices, scores, **activation
    )
    if shared := having("shared_expert"):
        gate = 1 / (1 + np.exp(-project(f"{shared}_gate")))
        y += oracle.switch_glu(alone, shared, x, np.zeros_like(gate, int), gate)
    return y


@pytest.mark.parametrize("folder", samples.MODELS, ids=lambda folder: folder.name)
def test_checkpoints_that_mlx_wrote(folder):
    weights = {}
    for path in folder.glob("model*.safetensors"):
        weights |= samples.read_file(path)
    prefix = next(m[1] for n in weights if (m := re.match(r"(.*)\.(switch_mlp|experts)\.", n)))
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    rule = RoutingRule(
        config["num_experts_per_tok"],
        normalize=config.get("norm_topk_prob", folder.name != "qwen2_moe"),
    )
    block = MoeBlock.load(folder, prefix)
    assert block.rule == rule
    x = inputs(hidden=block.hidden_size)[0]
    activation = "clipped_swiglu" if folder.name == "gpt_oss" else "swiglu"
    assert (block.activation, block.swiglu_limit) == (
        activation,
        7 if "clip" in activation else None,
    )
    oracle.assert_close(block(x), expected_y(weights, prefix, x, rule, activation=activation))


def test_a_block_is_its_routes_through_its_layer():
    weights, x = samples.block(), inputs((2, 3))[0]
    block = MoeBlock.from_weights(weights, BLOCK, RULE)
    layer = SwitchGLU.from_weights(weights, samples.PREFIX)
    assert np.array_equal(block(x), layer(x, *block.route(x)))
    assert block(x[:0]).shape == (0, 3, HIDDEN)
    assert block(x[0, 0]).shape == (HIDDEN,)
    assert repr(block).startswith(
        "MoeBlock(num_experts=4, hidden_size=128, rule=RoutingRule(top_k=2"
    )


def test_batch_invariance_covers_router_and_shared_expert():
    block = MoeBlock.from_weights(WEIGHTS, BLOCK, RULE, batch_invariant=True)
    x = inputs((300,))[0]
    assert np.array_equal(block(x)[7], block(x[7]))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (samples.without(WEIGHTS, ".gate."), "there is no router"),
        (samples.without(WEIGHTS, "shared_expert."), "but no shared expert"),
        (samples.without(WEIGHTS, "shared_expert.up"), "up_proj"),
        (WEIGHTS | {f"{BLOCK}.norm.weight": np.ones(1, "f4")}, "norm.weight is not part of"),
        (WEIGHTS | {f"{BLOCK}.switch_mlp.scale": np.ones(4, "f4")}, "scale is not part of"),
        (WEIGHTS | {f"{BLOCK}.shared_expert.n.weight": np.ones(1, "f4")}, "weight is not part of"),
        (WEIGHTS | {f"{BLOCK}.gate.tid2eid": np.ones((9, 2), "i8")}, "tid2eid"),
        (WEIGHTS | {f"{BLOCK}.gate.e_score_correction_bias": np.ones(3, "f4")}, "4 floats"),
        (WEIGHTS | {f"{BLOCK}.gate.e_score_correction_bias": np.ones(4, "f4")}, "softmax"),
        ({n: t[:3] if ".gate." in n else t for n, t in WEIGHTS.items()}, "3 rows: expected 4"),
        (
            samples.without(WEIGHTS, "_expert.") | {f"{SHARED}.x.weight": np.ones(1, "f4")},
            "gate_proj.weight is missing",
        ),
        (WEIGHTS | NARROW_SHARED, "shared_expert has 64 inputs: expected 128"),
        ({}, "no tensor's name starts with"),
    ],
)
def test_wrong_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        MoeBlock.from_weights(weights, BLOCK, RULE)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "or a routing rule given by the caller"),
        ({"model_type": "phimoe", "num_experts_per_tok": 2}, "phimoe"),
        ({"model_type": "deepseek_v2"}, "num_experts_per_tok"),
        ({"model_type": "mixtral", "num_experts_per_tok": 2, "norm_topk_prob": False}, "norm_topk"),
        ({"model_type": "mixtral", "num_experts_per_tok": 2, "norm_topk_prob": 1}, "true or false"),
        ({"model_type": "mixtral", "num_experts_per_tok": 2, "scoring_func": "sigmoid"}, "softmax"),
        ({"model_type": "deepseek_v2", "num_experts_per_tok": 2, "topk_method": "best"}, "greedy"),
    ],
)
def test_a_rule_is_never_guessed(tmp_path, config, message):
    samples.write_model(tmp_path, WEIGHTS, **config)
    with pytest.raises(ValueError, match=message):
        MoeBlock.load(tmp_path, BLOCK)


def test_the_familys_defaults_complete_a_rule(tmp_path):
    samples.write_model(tmp_path, WEIGHTS, model_type="qwen2_moe")
    rule = MoeBlock.load(tmp_path, BLOCK).rule
    assert (rule.top_k, rule.normalize) == (4, False)
    x = inputs()[0]
    oracle.assert_close(
        MoeBlock.load(tmp_path, BLOCK, RULE)(x), expected_y(WEIGHTS, BLOCK, x, RULE)
    )


def test_a_wrong_prefix_gets_a_right_one(tmp_path):
    samples.write_model(tmp_path, WEIGHTS)
    assert MoeBlock.load(tmp_path, BLOCK, RULE).num_experts == 4
    with pytest.raises(ValueError, match=f"expected a prefix such as '{BLOCK}'"):
        MoeBlock.load(tmp_path, "model.layers.0", RULE)


def test_wrong_x():
    block = MoeBlock.from_weights(WEIGHTS, BLOCK, RULE)
    for call in (block, block.route):
        with pytest.raises(ValueError, match=r"x has shape \[5, 64\]: expected \[..., 128\]"):
            call(inputs(hidden=64)[0])
        with pytest.raises(ValueError, match="int32"):
            call(inputs(dtype=np.int32)[0])
