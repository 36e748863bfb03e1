"""Decoding steps take kernels of their own, which are as right as those that read a prompt."""

import numpy as np
import pytest

from switchglu import Model, _core
from test_prefix_cache import FOLDER, words
from test_speculation import FEW, run

NEW_TOKENS = 40
FLOORS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
# The streams, the drafts, and the prompts' lengths. Further prompts start while others decode, and
# a context of more than 2,048 tokens has other launches.
CASES = [
    (1, 0, [150]),
    (1, 15, [150]),
    (2, 0, [150, 2, 16, 60]),
    (12, 0, [150, 2, 16, 60] * 4),
    (1, 3, [2030]),
    (3, 3, [2030, 2, 16, 60, 9]),
]


def in_one_pass(model, prompt, tokens):
    """Gives the tokens' log-probabilities."""
    reader = _core.LogitReader(model._inner, prompt + tokens[:-1], len(prompt) - 1)
    logits = np.asarray(reader.next(), float).reshape(len(tokens), -1)
    return logits[np.arange(len(tokens)), tokens] - np.logaddexp.reduce(logits, 1)


@pytest.mark.parametrize("dtype", FLOORS)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe"])
def test_streams_and_drafts_give_the_log_probabilities_of_one_pass(family, dtype, device):
    path = FOLDER / f"{family}.gguf"
    exact = Model.load(path, device="cpu", dtype="float32")
    model = Model.load(path, device=device, dtype=dtype)
    room = model.context_length - NEW_TOKENS
    for streams, speculate, lengths in CASES:
        prompts = [words(n, min(length, room)) for n, length in enumerate(lengths)]
        batcher = _core.Batcher(model._inner, 8192, streams, False, None, True, speculate)
        results, _, drafts = run(batcher, prompts, NEW_TOKENS, temperature=0, logit_bias=FEW)
        assert (drafts > 0) == (speculate > 0)
        steps, passes = [], []
        for prompt, (tokens, log_probs) in zip(prompts, results, strict=True):
            expected = in_one_pass(exact, prompt, tokens)
            steps.append(abs([each for each, _ in log_probs] - expected))
            passes.append(abs(in_one_pass(model, prompt, tokens) - expected))
        # Rounding may give a few tokens other experts.
        share = 1 if dtype == "float32" else 0.9
        bound = 3 * np.quantile(passes, share) + FLOORS[dtype]
        assert np.quantile(steps, share) < bound, (streams, speculate, lengths)
