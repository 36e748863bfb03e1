"""Hopper's persistent kernel, which runs a few tokens from one mixer's core to the next one's."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import decoder_models
from decoder_models import PROMPT, error, logits_of
from switchglu import Model, _core
from switchglu._model import Sampling
from test_speculation import batcher_of, run
from with_torch import torch

TOKENS = range(1, 9)
BASE = {"model_type": "qwen3_moe", "num_hidden_layers": 4, "vocab_size": 203, "hidden_size": 512}
BASE |= {"moe_intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 4, "head_dim": 128}
BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
FLOATS, AFFINE = ("none", 0, 0), ("affine", 4, 64)
FORMATS = [("affine", bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
FORMATS += [(mode, 0, 0) for mode in ("none", "fp8", "mxfp4", "mxfp8", "nvfp4", "iq4_nl", "iq4_xs")]
FORMATS += [(f"q{bits}_k", 0, 0) for bits in range(2, 7)]
FORMATS += [(f"iq{kind}", 0, 0) for kind in ("2_xxs", "2_xs", "2_s", "3_xxs", "3_s")]
SHAPES = {
    "ragged K-tiles": {"hidden_size": 320, "moe_intermediate_size": 192, "head_dim": 48},
    "full size": {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32}
    | {"num_experts": 128, "num_experts_per_tok": 8},
    "200 experts": {"num_experts": 200, "moe_intermediate_size": 64},
    "512 experts": {"num_experts": 512, "moe_intermediate_size": 64, "num_experts_per_tok": 10},
    "biases": {"model_type": "gpt_oss", "attention_bias": True, "hidden_size": 1472}
    | {"rope_scaling": {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 256}},
}

# A delta-net's input projection then has whole N-tiles.
WHOLE_TILES = {family: {"linear_num_value_heads": 8} for family in ("qwen3_next", "qwen3_5_moe")}
QWEN4 = {"model_type": "qwen4_moe", "head_dim": 256, "shared_expert_intermediate_size": 256}
QWEN4 |= {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 8}
QWEN4 |= {"ple_layer_ids": [3], "ngram_vocab_size_base": 101, "eos_token_id": 7}
QWEN4 |= {"partial_rotary_factor": 0.25}


@pytest.fixture
def hopper(gpu):
    if torch.cuda.get_device_capability(gpu) != (9, 0):
        pytest.skip("needs Hopper")
    return gpu


@pytest.fixture
def logits(monkeypatch, capfd):
    """Returns the logits of five prompts, after checking the kernel of each layer with experts."""
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")

    def get(model, tokens, persistent):
        monkeypatch.setenv("SWITCHGLU_PERSISTENT", str(int(persistent)))
        results = [np.array(model.logits(PROMPT[10 * i :][:tokens])) for i in range(5)]
        plans = [line for line in capfd.readouterr().err.splitlines() if "kernel=" in line]
        taken = {"kernel=persistent" in line for line in plans if " top_k=1 " not in line}
        assert taken == {persistent}
        return results

    return get


def seeded(device, experts=AFFINE, others=AFFINE, **changes):
    if experts[0] == "fp8":  # Its shapes are also those of affine weights.
        changes["quantization"] = {"mode": "fp8"}
    config = json.dumps(BASE | changes)
    return _core.Model.of_seed(config, str(device), "bfloat16", experts, others, False, None, None)


def typical_error(actual, expected):
    """The median leaves out a prompt whose routing has turned on a rounding."""
    return np.median([error(*pair) for pair in zip(actual, expected, strict=True)])


def assert_like_separate_launches(model, logits, counts):
    for tokens in counts:
        results = logits(model, tokens, True)
        assert typical_error(results, logits(model, tokens, False)) < 5e-3, tokens
        assert np.array_equal(results, logits(model, tokens, True)), tokens


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_every_format(form, hopper, logits):
    assert_like_separate_launches(seeded(hopper, form, form), logits, (1, 3))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_number_of_tokens(shape, hopper, logits):
    assert_like_separate_launches(seeded(hopper, **SHAPES[shape]), logits, TOKENS)


@pytest.mark.parametrize(
    ("form", "hidden_size", "rank"),
    [(AFFINE, 2048, 320), (AFFINE, 2560, 256), (FLOATS, 256, 48), (("nvfp4", 0, 0), 512, 64)],
)
def test_hyper_connections(form, hidden_size, rank, hopper, logits):
    """Their third layer has n-grams, so the second one's chain ends with its experts."""
    model = seeded(hopper, form, form, **QWEN4, hidden_size=hidden_size, hc_lowrank=rank)
    assert_like_separate_launches(model, logits, (1,))


def test_the_comparison_sees_one_expert_less(hopper, logits):
    fewer = logits(seeded(hopper, num_experts_per_tok=3, norm_topk_prob=True), 1, True)
    assert typical_error(fewer, logits(seeded(hopper, norm_topk_prob=True), 1, False)) > 5e-3


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe", "glm4_moe", "minimax_m2"])
def test_a_family_is_as_near_to_transformers(family, hopper, logits, tmp_path):
    theirs = decoder_models.build(family, **WHOLE_TILES.get(family, {})).bfloat16()
    theirs.save_pretrained(tmp_path)
    expected = np.array([logits_of(theirs.float(), PROMPT[10 * i :][:8]) for i in range(5)])
    ours = Model.load(tmp_path, device=hopper, dtype="bfloat16")
    errors = {
        persistent: [typical_error(logits(ours, n, persistent), expected[:, n - 1]) for n in TOKENS]
        for persistent in (False, True)
    }
    assert max(errors[True]) < 1.5 * max(errors[False])
    assert np.median(errors[True]) < 1.2 * np.median(errors[False])


@pytest.mark.parametrize("family", ["minimax_m2", "glm4_moe"])
def test_input_projections_of_several_formats(family, hopper, logits, tmp_path):
    theirs = decoder_models.build(family).bfloat16()
    for layer in theirs.model.layers:
        layer.self_attn.v_proj.float()
    theirs.save_pretrained(tmp_path)
    model = Model.load(tmp_path, device=hopper, dtype="bfloat16")
    for tokens in (1, 2, 5):
        assert typical_error(logits(model, tokens, True), logits(model, tokens, False)) < 1e-2


def test_streams_that_decode_at_once_neither_deadlock_nor_differ(hopper):
    model = Model(seeded(hopper, **SHAPES["full size"]))

    def decode(_):
        return run(batcher_of(model, 0), [PROMPT[:9], PROMPT[9:30]], 200, temperature=1)[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(decode, range(3))) == [decode(0)] * 3


@pytest.mark.parametrize("shape", ["ragged K-tiles", "full size", "biases"])
def test_a_cache_that_seldom_misses_joins_the_chain(shape, hopper, monkeypatch, capfd):
    changes = SHAPES[shape] | {"num_experts": 128, "num_experts_per_tok": 2, "vocab_size": 5000}
    resident = Model(seeded(hopper, **changes))
    fewer = Model(seeded(hopper, **changes | {"num_experts_per_tok": 1}))
    monkeypatch.setenv("SWITCHGLU_EXPERT_CACHE", "98")
    offloaded = Model(seeded(hopper, **changes))
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")
    monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", "0")

    def decode(model):
        """Returns each token's log probability, and whether it missed within a chain."""
        batcher, steps, on_cpu = batcher_of(model, 0), [], 0
        # The noise decides nearly every token, so that all the models take the same ones.
        number = batcher.submit(
            Sampling(300, 100, seed=0, ignore_eos=True, log_probs=0).request([1])
        )
        while batcher.step():
            before, on_cpu = on_cpu, getattr(batcher.expert_cache(), "on_cpu", 0)
            is_chained = "kernel=persistent" in capfd.readouterr().err
            steps.append((batcher.details()[number][1][0][0], is_chained and on_cpu > before))
        log_probs, missed = zip(*steps, strict=True)
        return np.array(log_probs), np.array(missed)

    (log_probs, missed), expected = decode(offloaded), decode(resident)[0]
    assert missed.sum() >= 10
    gap, control = (
        np.median(abs(each - expected)[missed]) for each in (log_probs, decode(fewer)[0])
    )
    # One expert less in each of four layers has twice the effect of one in a single layer.
    assert gap < control / 6
    assert np.array_equal(decode(offloaded)[0], log_probs)
    monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", "1")
    assert np.array_equal(decode(offloaded)[0], log_probs)


def test_a_batch_has_the_log_probabilities_of_each_stream_with_a_large_head(gpu):
    """Twelve tokens take the wide skinny GEMM, and their head the grouped one."""
    model = Model(seeded(gpu, vocab_size=48_000, **SHAPES["full size"]))
    prompts = [[token] for token in PROMPT[:12]]
    together = run(batcher_of(model, 0, sequences=12), prompts, 1, temperature=0)[0]
    alone = [run(batcher_of(model, 0), [prompt], 1, temperature=0)[0][0] for prompt in prompts]
    gaps = [abs(a[1][0][0] - b[1][0][0]) for a, b in zip(together, alone, strict=True)]
    assert max(gaps) < 0.05
