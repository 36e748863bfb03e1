"""Delta-nets, indexed attention, hyper-connections and Gemma's layers, against transformers."""

import json
import shutil

import numpy as np
import pytest

import decoder_models
import samples
from decoder_models import END, FAMILIES, PROMPT, error, logits_of
from switchglu import Model, _core
from switchglu._model import Sampling
from with_torch import torch

each_family = pytest.mark.parametrize("family", FAMILIES)
TABLE = "model.language_model.layers.0.ple.ple_embedding"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns a family's model, and the folder that has it as it is published."""
    made = {}

    def get(family):
        if family not in made:
            made[family] = decoder_models.build(family), tmp_path_factory.mktemp(family)
            made[family][0].save_pretrained(made[family][1])
        return made[family]

    return get


def assert_same(ours, theirs, lengths=(1, 3, 66, 150), new_tokens=40):
    """The prompts' logits, and the greedy ids after the last."""
    prompt = PROMPT[: lengths[-1]]
    new = ours.generate(prompt, new_tokens, temperature=0, ignore_eos=True)
    expected = logits_of(theirs, prompt + new[:-1])
    for length in lengths:
        assert error(ours.logits(prompt[:length]), expected[length - 1]) < 1e-4, length
    assert expected[len(prompt) - 1 :].argmax(1).tolist() == new


@each_family
def test_prompts_on_both_sides_of_every_window_page_and_budget(family, saved, device):
    theirs, folder = saved(family)
    ours = Model.load(folder, device=device, dtype="float32")
    assert ours.family == family
    assert_same(ours, theirs, (1, 2, 5, 6, 7, 62, 63, 64, 65, 70, 71, 96, 99, 100, 101, 135, 300))
    assert_same(ours, theirs, (2,), 140)


@each_family
def test_a_prompt_of_several_chunks(family, saved, device):
    theirs, folder = saved(family)
    chunk = 512 if device.type == "cpu" else 4096
    ours = Model.load(folder, device=device, dtype="float32")
    assert_same(ours, theirs, (chunk, chunk + 1, chunk + 2, chunk + 90), 8)


@pytest.mark.parametrize("isa", ["portable", "avx2"])
@pytest.mark.parametrize("family", ["qwen4_exp", "gemma4"])
def test_narrower_instruction_sets(family, isa, saved, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_ISA", isa)
    theirs, folder = saved(family)
    assert_same(Model.load(folder), theirs)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "partial_rotary_factor": 0.25}
YARN |= {"original_max_position_embeddings": 64}
SMALL_HEADS = {"linear_key_head_dim": 48, "linear_value_head_dim": 80, "linear_conv_kernel_dim": 2}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_next", SMALL_HEADS | {"linear_num_value_heads": 6, "attention_bias": True}),
        ("qwen3_5_moe", {"rope_parameters": YARN, "tie_word_embeddings": True}),
        ("qwen3_5_moe", {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 1}),
        ("qwen4_moe", {"output_gate_type": None, "ple_layer_ids": None, "hc_count": 3}),
        ("qwen4_moe", {"indexer_compress_ratio": 16, "indexer_n_heads": 5, "ngram_size": 5}),
        ("qwen4_moe", {"indexer_compress_ratio": 1, "indexer_budget": 5, "num_key_value_heads": 1}),
        ("qwen4_moe", {"hidden_size": 1032, "hc_count": 8, "ple_embed_dim": 128}),
        ("gemma4", {"hidden_size": 1088}),
        ("gemma4", {"attention_k_eq_v": False, "tie_word_embeddings": False, "sliding_window": 3}),
        ("gemma4", {"enable_moe_block": False, "final_logit_softcapping": None}),
        ("glm4_moe", {"use_qk_norm": False, "attention_bias": False, "n_shared_experts": 2}),
        ("minimax_m2", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6}}),
    ],
)
def test_other_settings_as_a_text_model(family, changes, device, tmp_path):
    theirs = decoder_models.build(family, text_only=True, **changes)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert_same(Model.load(tmp_path, device=device, dtype="float32"), theirs)


def edited(source, folder, without=(), tensors=None, **settings):
    """Copies a checkpoint, and changes its text model's settings and its tensors."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    for key in without:
        text.pop(key, None)
    text.update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        stored = samples.read_file(folder / "model.safetensors")
        tensors(stored)
        samples.write_file(folder / "model.safetensors", stored)
    return folder


OLD_GEMMA = {"global_head_dim": 512, "num_global_key_value_heads": 1}
OLD_MINIMAX = {"rotary_dim": 64, "rope_theta": 5e6, "scoring_func": "sigmoid"}
OLD_MINIMAX |= {"layernorm_mlp_beta": 1.0, "sliding_window": None}
ROPE = ["rope_parameters", "partial_rotary_factor"]


@pytest.mark.parametrize(
    ("family", "without", "settings"),
    [
        ("qwen3_next", ["layer_types", *ROPE], {"full_attention_interval": 2, "rope_theta": 1e4}),
        ("qwen3_5_moe", [*ROPE, "head_dim", "linear_key_head_dim"], {"output_gate_type": "swish"}),
        ("qwen4_exp", [], {"layer_types": ["linear_attention", "full_attention"] * 2}),
        ("qwen4_exp", ["hc_count", "ngram_size"], {"eos_token_id": [END, 9]}),
        ("gemma4", ["per_layer_config", *ROPE], OLD_GEMMA),
        ("glm4_moe", ROPE, {}),
        ("minimax_m2", ROPE, OLD_MINIMAX),
    ],
)
def test_older_spellings_and_defaults(family, without, settings, saved, tmp_path):
    theirs, folder = saved(family)
    assert_same(Model.load(edited(folder, tmp_path, without, **settings)), theirs, (150,), 2)


@pytest.mark.parametrize(
    ("family", "name"),
    [("glm4_moe", "model.layers.4.eh_proj.weight"), ("qwen3_5_moe", "mtp.fc.weight")],
)
def test_a_draft_head_is_skipped(family, name, saved, tmp_path):
    theirs, folder = saved(family)
    add = lambda tensors: tensors.update({name: np.ones((8, 8), np.float32)})  # noqa: E731
    assert_same(Model.load(edited(folder, tmp_path, tensors=add)), theirs, (20,), 2)


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("qwen3_5_moe", {"linear_key_head_dim": 40}, "linear heads of size 40"),
        ("qwen3_5_moe", {"linear_value_head_dim": 256}, "linear_value_head_dim is 256"),
        ("qwen3_5_moe", {"linear_num_value_heads": 3}, "a multiple of linear_num_key_heads"),
        ("qwen3_5_moe", {"linear_conv_kernel_dim": 3}, r"conv1d\.weight is float32 of shape"),
        ("qwen3_5_moe", {"output_gate_type": "sigmoid"}, "output_gate_type .* expected silu"),
        ("qwen3_5_moe", {"layer_types": ["mamba"] * 4}, "full_attention or linear_attention"),
        ("qwen3_5_moe", {"layer_types": ["full_attention"] * 4}, "linear_attn.* has no place"),
        ("qwen4_exp", {"indexer_compress_ratio": 3}, "a divisor of 64"),
        ("qwen4_exp", {"indexer_budget": 98}, "a multiple of indexer_compress_ratio"),
        ("qwen3_5_moe", {"linear_conv_kernel_dim": 5}, "a whole number from 1 to 4"),
        ("qwen4_exp", {"indexer_budget": None}, "indexer_budget is null"),
        ("gemma4", {"sliding_window": None}, "sliding_window is null"),
        ("qwen4_exp", {"indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        ("qwen4_exp", {"eos_token_id": None}, "at which the n-grams restart"),
        ("qwen4_exp", {"ple_layer_ids": [1]}, r"layers\.2\.ple.* has no place"),
        ("qwen4_exp", {"ple_layer_ids": [5]}, "ple_layer_ids"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input is 256"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers is 2"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 9}}}, "only the heads may differ"),
        ("gemma4", {"top_k_experts": 7}, "top_k"),
        ("glm4_moe", {"num_hidden_layers": 2}, r"layers\.3\..* has no place"),
        ("glm4_moe", {"use_qk_norm": False}, "k_norm.weight has no place"),
        ("glm4_moe", {"model_type": "llama4"}, "SWITCHGLU_VLLM=1.*from_pretrained"),
    ],
)
def test_a_setting_that_is_refused(family, settings, words, saved, tmp_path):
    with pytest.raises(ValueError, match=words):
        Model.load(edited(saved(family)[1], tmp_path, **settings))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@each_family
def test_16_bits_are_no_worse_than_transformers(family, dtype, saved, device, tmp_path):
    """A near tie in a router or an indexer spoils single tokens, so medians are compared."""
    narrow = type(saved(family)[0]).from_pretrained(saved(family)[1], dtype=getattr(torch, dtype))
    narrow.save_pretrained(tmp_path)
    exact = type(narrow).from_pretrained(tmp_path, dtype=torch.float32)
    expected, rounded = (logits_of(model, PROMPT[:200]) for model in (exact, narrow))
    ours = Model.load(tmp_path, device=device, dtype=dtype)
    lengths = range(8, 201, 8)
    our_error = np.median([error(ours.logits(PROMPT[:n]), expected[n - 1]) for n in lengths])
    assert our_error <= np.median([error(rounded[n - 1], expected[n - 1]) for n in lengths])


def batched(model, prompts, new_tokens, cache_tokens, sequences):
    """Returns each prompt's sampled ids, and whether a sequence was preempted."""
    batcher = _core.Batcher(model._inner, cache_tokens, sequences)
    sampling = Sampling(new_tokens, temperature=1.0, seed=1, ignore_eos=True)
    results = {batcher.submit(sampling.request(prompt)): [] for prompt in prompts}
    was_preempted = False
    while batcher.waiting + batcher.running:
        waiting = batcher.waiting
        for number, token, _ in batcher.step():
            results[number].append(token)
        was_preempted |= batcher.waiting > waiting
    return list(results.values()), was_preempted


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_exp", "gemma4"])
def test_batching_and_preemption_keep_each_sequences_state(family, dtype, saved, device):
    model = Model.load(saved(family)[1], device=device, dtype=dtype, batch_invariant=True)
    prompts = [PROMPT[n : 2 * n] for n in (1, 430, 3, 125, 190, 61, 2)]
    alone, _ = batched(model, prompts, 150, 1024, 1)
    assert batched(model, prompts, 150, 4096, 7) == (alone, False)
    assert batched(model, prompts, 150, 1024, 4) == (alone, True)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_exp", "gemma4"])
def test_streams_that_decode_together_match_transformers(family, saved, device):
    theirs, folder = saved(family)
    batcher = _core.Batcher(Model.load(folder, device=device, dtype="float32")._inner, 2048, 3)
    greedy = Sampling(30, temperature=0, ignore_eos=True)
    prompts = [PROMPT[n : 2 * n] for n in (2, 330, 85, 140)]
    results = {batcher.submit(greedy.request(prompt)): [] for prompt in prompts}
    while batcher.waiting + batcher.running:
        for number, token, _ in batcher.step():
            results[number].append(token)
    for prompt, new in zip(prompts, results.values(), strict=True):
        assert logits_of(theirs, prompt + new[:-1])[len(prompt) - 1 :].argmax(1).tolist() == new


def test_the_cache_grows_only_in_the_layers_that_see_everything(saved):
    def growth(family):
        model = Model.load(saved(family)[1])._inner
        small, large = (_core.Batcher(model, tokens, 2).cache_bytes for tokens in (2048, 4096))
        return (large - small) / 2048 / 4  # floats for each token

    assert growth("glm4_moe") == 4 * (2 * 2 * 128)
    assert growth("gemma4") == 2 * (2 * 1 * 512)
    assert growth("qwen3_5_moe") == 2 * (2 * 2 * 256)
    assert growth("qwen4_exp") == 2 * (2 * 2 * 256 + 128 / 4)


def shards_of(tensors):
    return [name for name in tensors if name.startswith(f"{TABLE}.ngram_embedding.shard_")]


def test_the_ngram_table_stays_in_its_file(saved, tmp_path):
    """A row that no n-gram hashes to is never read, so it may hold anything."""
    theirs, folder = saved("qwen4_exp")

    def enlarge(tensors):
        for first in [name for name in tensors if name.endswith(".shard_0.weight")]:
            stem = first.removesuffix("0.weight")
            rows = 2**17 - sum(len(tensors[f"{stem}{number}.weight"]) for number in range(4))
            tensors[f"{stem}4.weight"] = np.full((rows, 64), np.nan, np.float32)

    settings = {"make_ngram_vocab_size_divisible_by": 2**17}
    ours = Model.load(edited(folder, tmp_path, tensors=enlarge, **settings))
    assert ours.weight_bytes == Model.load(folder).weight_bytes
    (tmp_path / "model.safetensors").chmod(0o600)
    moved = (tmp_path / "model.safetensors").rename(tmp_path / "moved")
    assert_same(ours, theirs, (70,), 4)
    with moved.open("r+b") as file:
        file.truncate(1000)
    with pytest.raises(ValueError, match="was written to while it was in use"):
        ours.logits(PROMPT[:5])


def test_an_ngram_table_in_fp8(saved, tmp_path):
    def as_fp8(tensors):
        for name in shards_of(tensors):
            tensors[name] = (tensors[name] * 128).astype("float8_e4m3fn")
        tensors[f"{TABLE}.ngram_embedding.weight_scale"] = np.float32([1 / 128])

    def rounded(tensors):
        for name in shards_of(tensors):
            tensors[name] = (tensors[name] * 128).astype("float8_e4m3fn").astype(np.float32) / 128

    folder = saved("qwen4_exp")[1]
    plain, fp8, same = (
        Model.load(edited(folder, tmp_path / str(i), tensors=change)).logits(PROMPT[:40])
        for i, change in enumerate([None, as_fp8, rounded])
    )
    np.testing.assert_array_equal(fp8, same)
    assert error(fp8, plain) > 1e-3


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("ngram_embedding.shard_2.weight", None, r"shard_3\.weight has no place"),
        ("ngram_embedding.shard_3.weight", None, r"has \d+ rows in 3 parts, but its head"),
        ("ngram_embedding.shard_0.weight", lambda rows: rows[1:], "divisible_by call for"),
        ("unknown", np.ones(1, np.float32), "unknown has no place"),
        ("ngram_embedding.shard_1.weight", np.ones((5, 8), np.float32), "expected 64 columns"),
        ("layer_multipliers", None, "layer_multipliers is missing"),
        ("ngram_heads_vocab_sizes", np.zeros(16, np.int64), "its head 0 needs 0"),
        ("ngram_heads_offsets", np.full(16, -1, np.int64), "from row -1 on"),
    ],
)
def test_a_broken_ngram_table_is_refused(name, value, words, saved, tmp_path):
    def change(tensors):
        stored = tensors.pop(f"{TABLE}.{name}", None)
        if value is not None:
            tensors[f"{TABLE}.{name}"] = value(stored) if callable(value) else value

    with pytest.raises(ValueError, match=words):
        Model.load(edited(saved("qwen4_exp")[1], tmp_path, tensors=change))
