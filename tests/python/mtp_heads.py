"""Random MTP heads under their published names, and what transformers makes of them."""

import json
import re
from unittest import mock

import numpy as np
import pytest

import samples
from decoder_models import stable_topk, transformers
from with_torch import to_array, torch


def stack_experts(tensors, prefix, count):
    gate, up, down = (
        np.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(count)])
        for part in ("gate", "up", "down")
    )
    tensors[f"{prefix}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
    tensors[f"{prefix}.down_proj"] = down


def add_head(folder, model):
    """Gives a saved model a head, whose layer is the last one with its rows shuffled."""
    config = model.config.get_text_config()
    hidden, streams = config.hidden_size, getattr(config, "hc_count", 1)
    generator = np.random.default_rng(0)
    is_glm = config.model_type == "glm4_moe"

    def norm(size):
        return is_glm + 0.3 * generator.standard_normal(size)

    def matrix(columns):
        return generator.standard_normal((hidden, columns)) * columns**-0.5

    if is_glm:
        module = layer = f"model.layers.{config.num_hidden_layers}"
        head = {"enorm": norm(hidden), "hnorm": norm(hidden), "eh_proj": matrix(2 * hidden)}
        head["shared_head.norm"] = norm(hidden)
    else:
        module, layer = "mtp", "mtp.layers.0"
        head = {"pre_fc_norm_embedding": norm(hidden), "pre_fc_norm_hidden": norm(streams * hidden)}
        if streams > 1:
            head |= {"fc_embedding": matrix(hidden), "fc_hidden": matrix(hidden)}
        else:
            head |= {"fc": matrix(2 * hidden), "norm": norm(hidden)}
    head = {f"{module}.{name}.weight": values for name, values in head.items()}

    tensors = samples.read_file(folder / "model.safetensors")
    for name, values in tensors.items():
        if own := re.search(rf"\.layers\.{config.num_hidden_layers - 1}\.(.*)", name):
            head[f"{layer}.{own[1]}"] = generator.permutation(values)
        elif own := re.search(r"hyper_connection_mixer\..*", name):
            head[f"mtp.{own[0]}"] = generator.permutation(values)
    if "text" in config.model_type:  # These families' heads are published with stacked experts.
        stack_experts(head, f"{layer}.mlp.experts", config.num_experts)
    for name, values in head.items():
        tensors[name] = to_array(torch.tensor(values).bfloat16().float())
    samples.write_file(folder / "model.safetensors", tensors)

    settings = json.loads((folder / "config.json").read_text())
    key = "num_nextn_predict_layers" if is_glm else "mtp_num_hidden_layers"
    settings.get("text_config", settings)[key] = 1
    (folder / "config.json").write_text(json.dumps(settings))


class TheirHead:
    def __init__(self, folder, model_class):
        if not hasattr(transformers.modeling_layers, "MtpLayerHC"):
            pytest.skip("needs a transformers that loads every family's MTP head")
        self.model = model_class.from_pretrained(folder, dtype=torch.float32).eval()
        config = self.model.config.get_text_config()
        config.num_mtp_layers = 1
        if getattr(config, "layer_types", None):
            config.mtp_layer_types = config.layer_types[-1:]
        # It finds a head by these patterns, which for GLM name the published models' layers.
        self.model._keys_to_ignore_on_load_unexpected = [
            r"^mtp\.",
            rf"model\.layers\.{config.num_hidden_layers}\.",
        ]
        self.head = transformers.modeling_layers.MtpModel.from_pretrained(self.model).eval()

    def _last_hidden_states(self, body, run):
        """Returns what `run` does, and the streams that it has mixed, or else the same again."""
        mixer = getattr(body, "hyper_connection_mixer", None)
        if mixer is None:
            return (result := run()), result
        streams = []
        with mixer.register_forward_pre_hook(lambda _, given: streams.append(given[0])):
            return run(), streams[0]

    @torch.no_grad()
    @mock.patch.object(torch.Tensor, "topk", stable_topk)
    def logits(self, ids, count=1):
        """Returns the logits of `count` greedy drafts to follow `ids`."""
        ids, body, logits = torch.tensor([ids]), self.model.get_decoder(), []
        _, hidden = self._last_hidden_states(
            body, lambda: body(ids[:, :-1], use_cache=False).last_hidden_state
        )
        for _ in range(count):
            positions = torch.arange(1, ids.shape[1])[None]
            if "qwen3_next" not in body.config.model_type and "qwen" in body.config.model_type:
                positions = positions[None]
            given = (0, hidden, positions, None, ids[:, 1:])
            result, own = self._last_hidden_states(
                self.head.layers[0], lambda given=given: self.head.forward_layer(*given)
            )
            logits.append(self.model.lm_head(result[0, -1]))
            hidden = torch.cat([hidden, own[:, -1:]], 1)
            ids = torch.cat([ids, logits[-1].argmax().view(1, 1)], 1)
        return to_array(torch.stack(logits))
