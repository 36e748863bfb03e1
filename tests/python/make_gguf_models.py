"""Writes tests/data/gguf: `python make_gguf_models.py LLAMA_CPP/convert_hf_to_gguf.py`.

It needs a transformers that has every family.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import decoder_models
import tiny_models
from mtp_heads import TheirHead, add_head
from with_torch import torch

FOLDER = Path(__file__).parents[1] / "data" / "gguf"
PROMPT = [token % 32 for token in decoder_models.PROMPT[:70]]
SMALL = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_key_value_heads": 1}
SMALL |= {"num_attention_heads": 2, "intermediate_size": 32, "num_experts_per_tok": 2}
HEADS = {"head_dim": 32}
QWEN = {"num_experts": 3, "moe_intermediate_size": 32}
LOCAL = {"num_local_experts": 3}
HYBRID = QWEN | HEADS | {"shared_expert_intermediate_size": 32}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
CHANGES = {
    "gemma4": QWEN | HEADS | {"global_head_dim": 64, "sliding_window": 20, "num_key_value_heads": 2}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "glm4_moe": HEADS | {"n_routed_experts": 3, "moe_intermediate_size": 32},
    "gpt_oss": LOCAL | HEADS | {"sliding_window": 20},
    "granitemoe": LOCAL | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    "minimax_m2": LOCAL | HEADS | {"rotary_dim": 16},
    "mixtral": LOCAL,
    "olmoe": {"num_experts": 3},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 64},
    "qwen3_5_moe": HYBRID,
    "qwen3_moe": QWEN | HEADS,
    "qwen3_next": HYBRID | {"mlp_only_layers": []},
    "qwen4_exp": HYBRID | {"hc_lowrank": 32, "ple_layer_ids": [1], "ple_embed_dim": 128}
    | {"heads_per_ngram": 2, "ngram_vocab_size_base": 23, "indexer_head_dim": 32}
    | {"indexer_budget": 16},
}  # fmt: skip
WITH_MTP_HEAD = ["glm4_moe", "qwen3_next", "qwen4_exp"]
# The converter knows no tokenizer of 32 tokens, so it is told to write none.
CONVERT = """
import pathlib, runpy, sys
sys.argv.pop(0)
root = pathlib.Path(sys.argv[0]).parent
sys.path[:0] = [str(root), str(root / "gguf-py")]
from conversion.base import TextModel
prepare = TextModel.prepare_metadata
def without_tokenizer(self, **options):
    self.set_vocab = lambda: self.gguf_writer.add_tokenizer_model("none")
    prepare(self, **options)
TextModel.prepare_metadata = without_tokenizer
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def rounded(logits):
    return [round(float(logit), 6) for logit in logits]


def convert(family, converter):
    """Returns transformers' logits after the prompt, and those of any MTP head."""
    build = decoder_models.build if family in decoder_models.FAMILIES else tiny_models.build
    model = build(family, **SMALL | CHANGES[family])
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(tensor.to(torch.bfloat16))
    with tempfile.TemporaryDirectory() as root:
        model.save_pretrained(folder := Path(root) / family)
        drafted = None
        if family in WITH_MTP_HEAD:
            add_head(folder, model)
            drafted = rounded(TheirHead(folder, type(model)).logits(PROMPT)[0])
        # Gemma's embedding is cut to the size of this vocabulary.
        vocabulary = {"model": {"vocab": {str(token): token for token in range(32)}}}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary | {"added_tokens": []}))
        options = ["--outtype", "bf16", "--outfile", FOLDER / f"{family}.gguf"]
        options += ["--no-mtp"] * (family == "qwen3_5_moe")
        subprocess.run([sys.executable, "-c", CONVERT, converter, folder, *options], check=True)
    return rounded(decoder_models.logits_of(model, PROMPT)[-1]), drafted


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    expected = {"prompt": PROMPT, "logits": {}, "draft_logits": {}}
    for family in CHANGES:
        expected["logits"][family], drafted = convert(family, sys.argv[1])
        if drafted:
            expected["draft_logits"][family] = drafted
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
