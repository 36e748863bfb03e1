"""Tiny models of each family, as llama.cpp's converter wrote them. See make_gguf_models.py."""

import json
from pathlib import Path

import numpy as np
import pytest

from gguf_files import byte_level_keys, gguf, write_model
from switchglu import Model, _core
from switchglu.cli.quantize import quantize
from switchglu.text.tokenizer import Tokenizer

FOLDER = Path(__file__).parents[1] / "data" / "gguf"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
PROMPT, LOGITS = EXPECTED["prompt"], EXPECTED["logits"]


def error(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def logits_of(path, device="cpu"):
    return Model.load(path, device=device, dtype="float32").logits(PROMPT)


def rewrite(source, path, change):
    """Copies a file, with the stored form and type that `change(name, values)` gives a tensor."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        stored, kind = change(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        writer.add_tensor(tensor.name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_every_architecture_has_a_file():
    # The text of Qwen3-VL is Qwen3's.
    assert {family.name for family in _core.families() if family.gguf} == {*LOGITS, "qwen3_vl_moe"}


@pytest.mark.parametrize("family", LOGITS)
def test_the_logits_are_those_of_transformers(family, device):
    assert error(logits_of(FOLDER / f"{family}.gguf", device), LOGITS[family]) < 1e-4


@pytest.mark.parametrize("family", LOGITS)
def test_quantize_restores_the_models_own_layout(family, tmp_path):
    quantize(str(FOLDER / f"{family}.gguf"), tmp_path / "out", bits=8, group_size=32)
    ours = logits_of(tmp_path / "out")
    assert error(ours, LOGITS[family]) < 0.05  # Any tensor out of order gives more than 0.1.
    if family != "qwen4_exp":
        mx = pytest.importorskip("mlx.core")
        model, _ = pytest.importorskip("mlx_lm").utils.load_model(tmp_path / "out")
        model.set_dtype(mx.float32)
        assert error(np.array(model(mx.array([PROMPT]))[0, -1]), ours) < 1e-2


def test_quantize_writes_the_tokenizer_and_the_template(tmp_path):
    write_model(path := tmp_path / "model.gguf", ["Q6_K"], keys=byte_level_keys())
    quantize(str(path), out := tmp_path / "out")
    before, after = Tokenizer(path), Tokenizer(out)
    assert after.encode("12 the<|im_end|>é") == before.encode("12 the<|im_end|>é")
    assert after.config["chat_template"] == before.config["chat_template"]
    assert Model.load(out).eos_ids == Model.load(path).eos_ids == [261]


@pytest.mark.parametrize("name", ["Q8_0", "Q4_1"])
def test_an_ngram_table_is_read_from_its_blocks(name, tmp_path):
    kind = gguf.GGMLQuantizationType[name]

    def with_table(path, change):
        return rewrite(
            FOLDER / "qwen4_exp.gguf",
            tmp_path / path,
            lambda name, values: change(values) if "per_layer" in name else (values, None),
        )

    blocks = with_table("blocks.gguf", lambda table: (gguf.quantize(table, kind), kind))
    twin = with_table("twin.gguf", lambda t: (gguf.dequantize(gguf.quantize(t, kind), kind), None))
    assert (
        error(logits_of(blocks), logits_of(twin))
        < 1e-6
        < error(logits_of(twin), LOGITS["qwen4_exp"])
    )
