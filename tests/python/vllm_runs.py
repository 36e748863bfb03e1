"""Runs real vLLM in a process of its own, and compares its log-probabilities with transformers'.

As a script, it is that process. It takes one argument, the JSON of `run`'s settings.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# A near tie at the start of a prompt disturbs the tokens after it, so no prompt is a large share.
PROMPTS = [np.random.default_rng(n).integers(100, size=n).tolist() for n in range(4, 52, 3)]
NEW_TOKENS = 8
VOCABULARY = 128
# Many of these engines fit on one GPU, since none of them sizes its cache by the free memory.
SMALL = {
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,
    "kv_cache_memory_bytes": 2**28,
    "gpu_memory_utilization": 0.02,
    "max_logprobs": VOCABULARY,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "additional_config": {
        "gdn_prefill_backend": "triton"
    },  # FlashInfer's takes minutes to compile.
}


@dataclass
class Run:
    log: str
    # Each has the tokens of a prompt and its answer, and the log-probabilities after each token.
    sequences: list
    after_reload: list
    # These are the names of the experts' stacks that vLLM still holds, on all the ranks.
    parameters: list
    # This is the plug-in's part of the key of vLLM's compiled graphs.
    cache_key: str | None


def run(folder, plugin="1", reload_from=None, **options):
    """`plugin` is the value of SWITCHGLU_VLLM, and `options` are those of `vllm.LLM`."""
    output = folder / "output.json"
    settings = {"output": str(output), "reload_from": reload_from and str(reload_from)}
    settings["options"] = SMALL | {"model": str(folder)} | options
    variables = {"SWITCHGLU_VLLM": plugin, "SWITCHGLU_TRACE": "1", "HF_HUB_OFFLINE": "1"}
    variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # This spares a process and its imports.
    with (folder / "log").open("w+") as log:
        process = subprocess.Popen(
            [sys.executable, __file__, json.dumps(settings)],
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            process.wait(timeout=540)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        text = log.read()
    assert process.returncode == 0, text
    return Run(text, **json.loads(output.read_text()))


def error(sequences, model):
    """Returns the RMS error of the log-probabilities that nine tokens in ten stay under.

    The other tenth allows for near ties in a router, which 16 bits can break the other way.
    """
    import torch

    errors = []
    for tokens, actual in sequences:
        with torch.no_grad():
            expected = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1).numpy()
        assert np.isfinite(actual).all()
        errors += [*np.sqrt(np.mean((actual - expected) ** 2, axis=-1))]
    return np.quantile(errors, 0.9)


class Worker:
    """vLLM adds this to each of its workers."""

    def expert_parameters(self):
        parameters = self.get_model().named_parameters()
        return [name for name, each in parameters if ".routed_experts." in name and each.ndim > 2]

    def cache_key(self):
        from vllm import envs

        return envs.compile_factors().get("SWITCHGLU_VLLM")


def _generate(llm):
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0,
        max_tokens=NEW_TOKENS,
        logprobs=VOCABULARY,
        prompt_logprobs=VOCABULARY,
        detokenize=False,
    )
    sequences = []
    for result in llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling):
        answer = result.outputs[0]
        steps = [*result.prompt_logprobs[1:], *answer.logprobs]
        table = [[step[token].logprob for token in range(VOCABULARY)] for step in steps]
        sequences.append(([*result.prompt_token_ids, *answer.token_ids], table))
    return sequences


def _main(output, reload_from, options):
    from vllm import LLM

    llm = LLM(**options, worker_extension_cls="vllm_runs.Worker")
    results = {"sequences": _generate(llm), "after_reload": []}
    if reload_from:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload_from})
        results["after_reload"] = _generate(llm)
    ranks = llm.collective_rpc("expert_parameters")
    results["parameters"] = [name for names in ranks for name in names]
    results["cache_key"] = llm.collective_rpc("cache_key")[0]
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    _main(**json.loads(sys.argv[1]))
