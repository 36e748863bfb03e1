"""`python -m bench.offload.hit_rate`: trained Granite's cache of experts, beside fixed placements.

Placement depends on no timing, so the CPU gives the hit rates that a GPU would have.
"""

import argparse
import os
from contextlib import ExitStack, closing
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from switchglu import _core
from switchglu._hub import find_model
from switchglu._model import Generation, Sampling
from switchglu.cli import options
from switchglu.cli.bench_model import Source
from switchglu.text import Prompter

from ..speculation import NEW_TOKENS
from ..speculation import TASKS as DRAFTED_TASKS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TASKS = DRAFTED_TASKS | {
    "Explaining physics": "Explain in detail why the sky is blue and sunsets are red.",
    "Answering in German": "Beschreibe ausführlich, wie man Brot backt.",
}


def decode(model: _core.Model, prompt: list[int]) -> tuple[list[int], float]:
    """Returns the greedy tokens, and the share of hits after the prompt."""
    generation = Generation(model, prompt, Sampling(NEW_TOKENS, temperature=0))
    tokens, counts = [], []
    for token, _ in generation:
        tokens.append(token)
        if cache := generation.batcher.expert_cache():
            counts.append((cache.hits, cache.hits + cache.fetched + cache.on_cpu))
    if not counts:
        return tokens, 1
    return tokens, (counts[-1][0] - counts[0][0]) / (counts[-1][1] - counts[0][1])


def count_uses(model: Any, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """Returns [layer, expert]: how many of the new tokens transformers routes there."""
    logits = []

    def keep_logits(router: Any, inputs: tuple[torch.Tensor]) -> None:
        logits.append(inputs[0].flatten(0, -2) @ next(router.parameters()).T)

    with torch.no_grad(), ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(
                layer.block_sparse_moe.router.register_forward_pre_hook(keep_logits)
            )
        model.model(torch.tensor([prompt + tokens[:-1]]))
    chosen = torch.stack(logits)[:, len(prompt) :].topk(model.config.num_experts_per_tok).indices
    return torch.nn.functional.one_hot(chosen, logits[0].shape[-1]).sum((1, 2))


def fixed_hit_rate(uses: torch.Tensor, profile: torch.Tensor, slots: int) -> float:
    return float(uses.gather(1, profile.topk(slots).indices).sum() / uses.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--cached", type=int, default=33, help="in percent")
    arguments = parser.parse_args()
    source = Source(MODEL, options.choose_device(arguments.device), options.DType.float32)
    path = find_model(MODEL)
    with closing(Prompter(path)) as prompter:
        prompts = [
            prompter.chat([{"role": "user", "content": task}]).ids for task in TASKS.values()
        ]

    model = source.load()
    expected = [decode(model, prompt)[0] for prompt in prompts]
    os.environ["SWITCHGLU_EXPERT_CACHE"] = str(arguments.cached)
    model = source.load()
    results = [decode(model, prompt) for prompt in prompts]
    theirs = AutoModelForCausalLM.from_pretrained(path)
    uses = [count_uses(theirs, *pair) for pair in zip(prompts, expected, strict=True)]
    experts = uses[0].shape[1]
    slots = round(experts * arguments.cached / 100)

    print(
        f"| {slots} of {experts} experts | Same text | Cache | The first | The hottest elsewhere |"
    )
    print("| --- | --- | ---: | ---: | ---: |")
    for name, right, (tokens, hits), own in zip(TASKS, expected, results, uses, strict=True):
        first = float(own[:, :slots].sum() / own.sum())
        hottest = fixed_hit_rate(own, torch.stack(uses).sum(0) - own, slots)
        same = "yes" if tokens == right else "no"
        print(f"| {name} | {same} | {hits:.0%} | {first:.0%} | {hottest:.0%} |")


if __name__ == "__main__":
    main()
