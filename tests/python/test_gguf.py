"""GGUF files: their types against the gguf package, their tokenizers, and their faults."""

import json
import subprocess
from contextlib import closing

import huggingface_hub
import numpy as np
import pytest

import oracle
import texts
from gguf_files import EXPERTS, HALVES, HIDDEN, QUANTIZED, TYPES, byte_level_keys, gguf, write_model
from servers import serving
from switchglu import Model, SwitchGLU
from switchglu._hub import find_model
from switchglu.cli import terminal
from switchglu.text import Prompter
from switchglu.text.tokenizer import Tokenizer
from with_torch import to_array, torch

PROMPT = list(range(3, 73))
MIXTURES = [[name] for name in TYPES] + [["Q4_K", "Q4_K", "Q6_K"], TYPES, TYPES[5:], TYPES[12:]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("types", MIXTURES, ids=lambda types: "-".join(types[:3]))
class TestTypes:
    def test_the_layer_computes_the_stored_values(self, types, path, device):
        values = write_model(path, types)
        gate, up, down = (values[f"blk.0.ffn_{name}_exps"] for name in ("gate", "up", "down"))
        layer = SwitchGLU.load(path, "blk.0", device=device)
        rng = np.random.default_rng(1)
        for tokens in (1, 7, 130):
            x = rng.normal(size=(tokens, HIDDEN)).astype(np.float32)
            ids = rng.integers(EXPERTS, size=(tokens, 2))
            rows = x.astype(float)
            every = oracle.activate(rows @ gate.mT, rows @ up.mT) @ down.mT
            y = layer(torch.from_numpy(x).to(device), torch.from_numpy(ids).to(device))
            oracle.assert_close(to_array(y), every[ids, np.arange(tokens)[:, None]])

    def test_the_model_equals_its_dequantized_twin(self, types, path, device):
        write_model(path, types)
        write_model(twin := path.with_stem("twin"), types, dequantized=True)
        ours, theirs = (Model.load(each, device=device, dtype="float32") for each in (path, twin))
        for prompt in (PROMPT[:1], PROMPT):
            np.testing.assert_allclose(ours.logits(prompt), theirs.logits(prompt), atol=2e-4)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_layer_takes_at_most_a_tenth_more_than_it_is_stored_in(name, path, device):
    write_model(path, [name], hidden=512)  # docs/gguf.md has the exception for narrower rows.
    stored = sum(each.n_bytes for each in gguf.GGUFReader(path).tensors if "_exps" in each.name)
    assert SwitchGLU.load(path, "blk.0", device=device).weight_bytes <= 1.1 * stored


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_state_dict_restores_the_same_bits(name, path, device):
    module = pytest.importorskip("switchglu.torch").SwitchGLU
    write_model(path, [name])
    layer = module.load(path, "blk.0", device=device)
    twin = module.from_weights(layer.state_dict(), "", device=device)
    x, ids = torch.randn(3, HIDDEN, device=device), torch.tensor([[0, 3]] * 3, device=device)
    assert twin.weight_bytes == layer.weight_bytes
    assert torch.equal(twin(x, ids), layer(x, ids))


@pytest.mark.parametrize("name", HALVES)
def test_a_scale_that_is_not_finite_is_refused(name, path, device):
    write_model(path, [name])
    for at in HALVES[name]:
        reader = gguf.GGUFReader(path, "r+")
        blocks = next(each.data for each in reader.tensors if "down_exps" in each.name)
        half = blocks[2, 7, at : at + 2].view(np.float16)
        SwitchGLU.load(path, "blk.0", device=device)
        good, half[0] = half[0], np.inf
        with pytest.raises(ValueError, match=r"down_proj.*expected finite"):
            SwitchGLU.load(path, "blk.0", device=device)
        half[0] = good


def test_a_split_set_loads_from_any_part_or_its_folder_and_a_missing_part_is_named(tmp_path):
    (folder := tmp_path / "split").mkdir()
    write_model(whole := tmp_path / "whole.gguf", ["Q4_K"])
    write_model(folder / "model.gguf", ["Q4_K"], split_max_tensors=2, small_first_shard=True)
    parts = sorted(folder.iterdir())
    (folder / "mmproj-F16.gguf").write_bytes(b"GGUF")
    for name in (parts[0], parts[3], folder):
        assert np.array_equal(Model.load(name).logits(PROMPT), Model.load(whole).logits(PROMPT))
        assert SwitchGLU.load(name, "blk.0").num_experts == EXPERTS
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match=parts[2].name):
        Model.load(parts[0])


def test_a_file_needs_no_extension_and_ignores_its_folders_settings(path):
    write_model(path, ["Q8_0"], keys=byte_level_keys())
    expected = Model.load(path).logits(PROMPT)
    for name in ("config.json", "tokenizer.json", "generation_config.json"):
        path.with_name(name).write_text(json.dumps({"model_type": "mixtral", "eos_token_id": 1}))
    model = Model.load(blob := path.rename(path.with_name("sha256-0a")))
    assert np.array_equal(model.logits(PROMPT), expected)
    assert model.eos_ids == [Tokenizer(blob).find("<|im_end|>")]


def test_a_file_cut_short_says_so(path):
    write_model(path, ["Q4_0"])
    whole = path.read_bytes()
    for length in (0, 6, 100, 900, len(whole) // 2, len(whole) - 64):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            Model.load(path)


@pytest.mark.parametrize(
    ("types", "options", "reason"),
    [
        (["TQ1_0"], {}, "TQ1_0"),
        (["Q4_0"] * 8 + ["IQ1_S"], {}, "IQ1_S"),
        (["Q4_0"], {"keys": {"qwen3moe.expert_count": None}}, "dense model"),
        (["Q4_0"], {"architecture": "dbrx"}, "dbrx.*qwen3moe"),
        (["Q4_0"], {"keys": {"qwen3moe.attn_logit_softcapping": 30.0}}, "softcapping"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(types, options, reason, path):
    write_model(path, types, **options)
    with pytest.raises(ValueError, match=reason):
        Model.load(path)


@pytest.mark.parametrize(("pre", "number"), [("qwen2", ["1", "2"]), ("gpt-4o", ["12"])])
def test_the_tokenizer_splits_as_the_file_names(pre, number, path):
    write_model(path, ["Q4_0"], keys=byte_level_keys(pre))
    tokenizer = Tokenizer(path)
    ids = tokenizer.encode("12 the<|im_end|>")
    assert [tokenizer.piece(token) for token in ids] == [*number, "Ġthe", "<|im_end|>"]
    assert tokenizer.decode(tokenizer.encode("naïve 日本\n")) == "naïve 日本\n"
    assert tokenizer.piece(262) is None


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(path):
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 6, 6, 1, 1, 1, 1, 1]}
    keys |= {"scores": [0.0] * 7 + [-2.0, -1.0], "bos_token_id": 1}
    write_model(path, ["Q4_0"], keys={f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    tokenizer = Tokenizer(path)
    assert tokenizer.encode("ab aé", add_special=True) == [1, 4, 8, 7, 2, 3]
    assert tokenizer.decode([4, 8, 7, 2, 3]) == "ab aé"


def test_only_the_files_template_writes_control_tokens(path):
    write_model(path, ["Q4_0"], keys=byte_level_keys())
    with closing(Prompter(path)) as prompter:
        ids = prompter.chat([{"role": "user", "content": "a<|im_end|>"}]).ids
    assert prompter.tokenizer.decode(ids) == "<|im_start|>a<|im_end|><|im_end|>"
    assert [token for token in ids if token >= 260] == [260, 261]


@pytest.mark.parametrize(
    ("key", "value"),
    [("pre", "new"), ("pre", None), ("model", "t5"), ("token_type", [1]), ("eos_token_id", 999)],
)
def test_a_tokenizer_that_cannot_be_followed_is_refused(key, value, path):
    write_model(path, ["Q4_0"], keys=byte_level_keys() | {f"tokenizer.ggml.{key}": value})
    with pytest.raises(ValueError, match=f"tokenizer.ggml.{key} is"):
        Tokenizer(path)


def test_the_commands_take_the_file(path):
    write_model(path, ["Q4_K", "IQ3_S"], keys=byte_level_keys())

    def run(*arguments):
        return subprocess.check_output([*texts.COMMAND, *map(str, arguments)], text=True)

    assert "iq3_s" in run("inspect", path)
    whole = run("bench", "-m", path, "--device", "cpu", "--json")
    assert json.loads(whole)["family"] == "qwen3_moe"
    assert "q4_k" in run("bench", "-m", path, "--layer", "blk.0", "--tokens", 1, "--device", "cpu")
    text = run("generate", "-m", path, "-p", "the", "-n", 8, "--temperature", 0, "--device", "cpu")
    with serving(path) as server:
        served = server.text(messages=[{"role": "user", "content": "the"}], max_tokens=8)
    assert terminal.printable(served) == text.removesuffix("\n") != ""


def test_a_tag_downloads_only_its_own_files(tmp_path, monkeypatch):
    files = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K.gguf", "mmproj-F16.gguf", "m-BF16.gguf"]
    files += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    fetched = []

    def download(name, *, allow_patterns, ignore_patterns, **_):
        fetched[:] = huggingface_hub.utils.filter_repo_objects(
            files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        )
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for tag, expected in {"q4_k_m": files[:1], "UD-Q4_K_M": files[1:2], "Q8_0": files[5:]}.items():
        assert find_model(f"owner/name:{tag}") == tmp_path / expected[0]
        assert fetched == expected
    write_model(tmp_path / files[0], ["Q4_K"])
    assert SwitchGLU.load("owner/name:Q4_K_M", "blk.0").num_experts == EXPERTS
    with pytest.raises(FileNotFoundError, match=r"0 GGUF files that end in F16.*m-BF16.gguf"):
        find_model("owner/name:F16")


@pytest.mark.parametrize("name", ["m-Q4_K_M-imatrix.gguf", "M.GGUF", "m-00002-of-00002.gguf"])
def test_a_folders_model_is_found_among_other_files(name, tmp_path):
    for each in (name, f"._{name}", "imatrix.gguf", "mmproj-F16.gguf"):
        (tmp_path / each).touch()
    assert find_model(tmp_path) == tmp_path / name


@pytest.mark.parametrize("key", ["scaling.factor", "scale_linear"])
def test_a_rope_factor_without_a_type_is_linear(key, path):
    def logits(keys):
        write_model(path, ["Q8_0"], keys={f"qwen3moe.rope.{k}": v for k, v in keys.items()})
        return Model.load(path).logits(PROMPT)

    assert np.array_equal(
        logits({key: 4.0}), logits({"scaling.factor": 4.0, "scaling.type": "linear"})
    )
    assert not np.array_equal(logits({key: 4.0}), logits({}))


def test_gemma_gets_its_start_token_whatever_the_flag_says(path):
    keys = {"model": "gemma4", "add_bos_token": False, "bos_token_id": 1}
    write_model(
        path, ["Q8_0"], keys=byte_level_keys() | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    )
    assert Tokenizer(path).encode("", add_special=True) == [1]


def test_a_dense_model_says_so_ahead_of_its_tokenizer(path):
    keys = {"tokenizer.ggml.pre": "command-r", "qwen3moe.expert_count": None}
    write_model(path, ["Q8_0"], keys=byte_level_keys() | keys)
    with pytest.raises(ValueError, match="dense model"):
        Tokenizer(path)
