"""Files that MLX wrote."""

import json

import pytest

import oracle
import samples
from switchglu import SwitchGLU


@pytest.mark.parametrize("path", samples.LAYERS, ids=lambda path: path.stem)
def test_layer_gives_what_mlx_gave(path):
    tensors = samples.read_file(path)
    layer = SwitchGLU.load(path, "switch_mlp")
    x, indices = tensors["x"], tensors["indices"]
    oracle.assert_close(layer(x, indices, tensors["scores"]), tensors["expected"])
    oracle.assert_close(layer(x, indices), tensors["expected_experts"])


@pytest.mark.parametrize("folder", samples.MODELS, ids=lambda folder: folder.name)
def test_every_layer_of_a_model_loads(folder):
    weights = {}
    for shard in folder.glob("model*.safetensors"):
        weights |= samples.read_file(shard)
    prefixes = {
        name.removesuffix(".up_proj.weight") for name in weights if ".up_proj.weight" in name
    }
    prefixes = [prefix for prefix in prefixes if "shared_expert" not in prefix]
    is_gpt_oss = json.loads((folder / "config.json").read_text())["model_type"] == "gpt_oss"

    assert len(prefixes) == 2
    for prefix in prefixes:
        samples.assert_computes(
            SwitchGLU.load(folder, prefix),
            weights,
            prefix,
            activation="clipped_swiglu" if is_gpt_oss else "swiglu",
        )
