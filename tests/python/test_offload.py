"""Models and layers whose experts are in host memory. Without a GPU, the CPU stands in for one."""

import gc
import json
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

from switchglu import Model, MoeBlock, SwitchGLU, _core
from switchglu._arguments import to_bytes
from switchglu._model import Sampling
from switchglu.cli import app
from test_gguf_families import FOLDER, LOGITS, PROMPT, error
from test_prefix_cache import words
from test_speculation import SAMPLINGS, batcher_of, run

QWEN = FOLDER / "qwen3_moe.gguf"


@pytest.fixture
def offloaded(monkeypatch, device):
    def load(path=QWEN, percent=34, **keywords):
        with monkeypatch.context() as patch:
            patch.setenv("SWITCHGLU_EXPERT_CACHE", str(percent))
            model = Model.load(path, device=device, dtype="float32", **keywords)
        assert 0 < model.host_bytes < model.weight_bytes
        return model

    monkeypatch.setenv("SWITCHGLU_FETCH_COST", "100")
    return load


@pytest.mark.parametrize("family", LOGITS)
@pytest.mark.parametrize("percent", [0, 67])
def test_every_family_gives_the_results_of_a_model_that_fits(family, percent, offloaded, device):
    ours = offloaded(FOLDER / f"{family}.gguf", percent)
    resident = Model.load(FOLDER / f"{family}.gguf", device=device, dtype="float32")
    assert error(ours.logits(PROMPT), LOGITS[family]) < 1e-4
    settings = {"temperature": 1, "seed": 0, "ignore_eos": True}
    assert ours.generate(PROMPT, 30, **settings) == resident.generate(PROMPT, 30, **settings)


def test_decoding_uses_the_cache_the_link_and_the_cpu_and_repeats_its_bits(offloaded):
    model = offloaded(percent=34)
    batcher = batcher_of(model, 0)
    results = run(batcher, [[1, 2], words(0, 190)], 60, temperature=1)[0]
    cache = batcher.expert_cache()
    assert (cache.slots, cache.experts) == (2, 6)
    assert min(cache.hits, cache.fetched, cache.on_cpu) > 0
    assert run(batcher_of(model, 0), [[1, 2], words(0, 190)], 60, temperature=1)[0] == results


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4", "qwen4_exp"])
def test_batch_invariance_holds_with_batches_cached_prefixes_and_drafts(
    family, offloaded, monkeypatch
):
    monkeypatch.setenv("SWITCHGLU_DRAFT_COST", "0")
    models = [offloaded(FOLDER / f"{family}.gguf", n, batch_invariant=True) for n in (67, 0)]
    prompts = [words(n, length) for n, length in enumerate((3, 70, 190))]
    expected = [
        run(batcher_of(models[1], 0), [each], 30, **SAMPLINGS["sampled"])[0][0] for each in prompts
    ]
    batcher = batcher_of(models[0], 3)
    for _ in range(2):
        results, _, drafts = run(batcher, prompts, 30, **SAMPLINGS["sampled"])
        assert (results, drafts > 0) == (expected, True)


def test_running_ahead_changes_no_bits(offloaded, monkeypatch):
    model = offloaded()

    def decode(runs_ahead):
        monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", runs_ahead)
        batcher = batcher_of(model, 0)
        results = run(batcher, [[1, 2], words(0, 70)], 60, temperature=1)[0]
        return results, batcher.expert_cache().on_cpu

    assert decode("1") == decode("0")


def test_an_end_token_leaves_no_pass_running_ahead(offloaded, monkeypatch):
    monkeypatch.setenv("SWITCHGLU_RUN_AHEAD", "1")
    model = offloaded(FOLDER.parent / "models" / "gpt_oss", 0)
    batcher = batcher_of(model, 0)
    batcher.submit(Sampling(50, temperature=0, logit_bias={model.eos_ids[0]: 100}).request([1]))
    assert [token for _, token, _ in batcher.step()] == model.eos_ids[:1]
    assert batcher.running == 0
    # A thread that is on call wakes a thousand times a second, as it does for any lone layer.
    gc.collect()
    time.sleep(0.1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    time.sleep(0.3)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before < 100


def test_threads_share_a_model(offloaded):
    model = offloaded()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: model.generate(PROMPT, 20, temperature=0), range(8)))
    assert answers == [answers[0]] * 8


def test_an_idle_batcher_takes_no_processor(offloaded):
    batcher = batcher_of(offloaded(), 0)
    run(batcher, [[1, 2]], 9)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


def seeded(gpu_memory, device):
    """It has 64 experts of 0.44 MB."""
    config = {"model_type": "qwen3_moe", "hidden_size": 512, "moe_intermediate_size": 512}
    config |= {"num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 2}
    config |= {"num_attention_heads": 4, "vocab_size": 64, "max_position_embeddings": 32768}
    form = ("affine", 4, 64)
    return _core.Model.of_seed(
        json.dumps(config), str(device), None, form, form, False, None, None, gpu_memory
    )


def test_the_cache_takes_what_a_cap_leaves_and_gives_it_back(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_EXPERT_CACHE", "100")
    model = seeded(cap := 40_000_000, "cpu")
    for _ in range(2):
        batcher = _core.Batcher(model, 128, 1)
        cache = batcher.expert_cache()
        taken = model.weight_bytes - model.host_bytes + batcher.cache_bytes + batcher.scratch_bytes
        assert 0 < cache.slots < cache.experts
        assert 0.9 * cap < taken + cache.bytes <= cap
        with pytest.raises(ValueError, match=r"two layers of experts, .* is left of the 40\.0 MB"):
            _core.Batcher(model, 128, 1)
        del batcher
    with pytest.raises(ValueError, match="only two layers of its experts, would take"):
        seeded(15_000_000, "cpu")


def test_a_model_is_offloaded_only_where_it_does_not_fit(device):
    if device.type == "cpu":
        with pytest.raises(
            ValueError, match="gpu_memory is given, but the model is to run on the CPU"
        ):
            Model.load(QWEN, gpu_memory="1GiB")
        return
    on_device, on_host, spare = _core.Model.place(bytes(QWEN), str(device), 2**32)
    assert on_host == Model.load(QWEN, device=device, gpu_memory="4GiB").host_bytes == 0
    overhead = 2**32 - spare - on_device
    assert seeded(overhead + 60_000_000, device).host_bytes == 0
    assert seeded(overhead + 34_000_000, device).host_bytes > 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [("12GiB", 12 * 2**30), ("7.5 gb", 7_500_000_000), ("512MiB", 2**29), (9, 9)],
)
def test_sizes(given, expected):
    assert to_bytes("gpu_memory", given) == expected


@pytest.mark.parametrize("given", ["12", "0GB", "", "-1GB", "GiB", "1e9GB", 0, -5, 1.5, 2**70])
def test_what_is_no_size(given):
    with pytest.raises(ValueError, match=r"gpu_memory is .*: expected a size such as 12GiB"):
        Model.load(QWEN, gpu_memory=given)


def test_inspect_says_what_goes_where(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_EXPERT_CACHE", "100")
    command = ["inspect", str(QWEN), "--device", "cpu", "--gpu-memory", "1GB"]
    assert "of experts stay in host memory" in CliRunner().invoke(app, command).output
    placement = json.loads(CliRunner().invoke(app, [*command, "--json"]).output)["placement"]
    assert placement["host_bytes"] == 2 * 3 * 3 * 32 * 32 * 2
    assert placement["device_bytes"] + placement["spare_bytes"] == 10**9


def test_a_lone_layer_takes_an_expert_map_and_refuses_what_it_cannot_do():
    resident, layer = (SwitchGLU.load(QWEN, "blk.0", cached_experts=n) for n in (None, 1))
    call = (np.ones((2, 32), np.float32), [[0, 3], [1, 2]], [[0.5, 1.0], [2.0, 3.0]])
    mapped = np.array([2, -1, 0, 1], np.int32)
    assert error(layer(*call, expert_map=mapped), resident(*call, expert_map=mapped)) < 1e-5
    cache = layer.expert_cache()
    assert (cache.slots, cache.hits, cache.fetched + cache.on_cpu) == (1, 1, 2)
    assert resident.expert_cache() is None
    assert "the cache holds 1 of the experts" in layer.plan(1, 2).reason
    with pytest.raises(ValueError, match="cached_experts is 4: expected 0 to 3"):
        SwitchGLU.load(QWEN, "blk.0", cached_experts=4)
    with pytest.raises(ValueError, match="a MoeBlock does not take it"):
        MoeBlock.load(QWEN, "blk.0", cached_experts=1)


def test_the_default_kv_cache_leaves_room_for_the_experts_passage(monkeypatch):
    monkeypatch.setenv("SWITCHGLU_EXPERT_CACHE", "100")
    assert 64 <= _core.Batcher(seeded(22_000_000, "cpu"), None, 1).max_length < 32768


def test_a_forked_child_gets_a_thread_for_its_experts():
    program = f"""
import os, numpy as np, switchglu
os.environ["SWITCHGLU_FETCH_COST"] = "10000"
layer = switchglu.SwitchGLU.load({str(QWEN)!r}, "blk.0", cached_experts=0)
call = lambda: layer(np.ones((1, 32), np.float32), [[0, 2]], [[1.0, 1.0]])
expected = call()
if os.fork() == 0:
    os._exit(0 if np.array_equal(call(), expected) and layer.expert_cache().on_cpu == 4 else 1)
assert os.wait()[1] == 0 and np.array_equal(call(), expected)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
