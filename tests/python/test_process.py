"""The process beside others: its threads, its memory and its exit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import samples
from switchglu import _core
from switchglu.cli import app, options

GPT_OSS = samples.REFERENCE / "models" / "gpt_oss"


def run(program, *arguments, **variables):
    """A variable of None is removed."""
    env = {name: value for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(
        command, env=env, capture_output=True, text=True, check=False, timeout=120
    )


DAEMON_PROGRAM = """
import sys, threading, time
import numpy as np
import switchglu

folder, kind = sys.argv[1:]
prefix = "model.layers.0.mlp.experts"
layer, model = switchglu.SwitchGLU.load(folder, prefix), switchglu.Model.load(folder)
x, ids = np.ones((8, layer.hidden_size), np.float32), np.zeros((8, 2), np.int32)
if kind == "torch":
    import torch
    x, ids = torch.from_numpy(x), torch.from_numpy(ids)
calls = {
    "model": [
        lambda: model.generate([1, 2], 50),
        lambda: model.logits([1] * 50),
        lambda: switchglu.Model.load(folder),
        lambda: switchglu.SwitchGLU.load(folder, prefix),
    ],
}.get(kind, [lambda: layer(x, ids), lambda: switchglu.swiglu(x)] * 2)

def repeat(call):
    call()
    started.release()
    while True:
        call()

class Slow:
    # It keeps the interpreter finalizing until the threads have asked for the GIL.
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

sys.modules["slow"] = Slow()
sys.setswitchinterval(1e-5)  # so that threads also wait in the Python code that a call runs
started = threading.Semaphore(0)
for call in calls:
    threading.Thread(target=repeat, args=[call], daemon=True).start()
for call in calls:
    started.acquire()
sys.exit(7)
"""


@pytest.mark.parametrize("kind", ["numpy", "torch", "model"])
def test_a_program_keeps_its_status_while_daemon_threads_are_in_calls(kind):
    if kind == "torch":
        pytest.importorskip("torch")
    result = run(DAEMON_PROGRAM, GPT_OSS, kind)
    assert (result.returncode, result.stderr) == (7, "")


LIMITED_PROGRAM = """
import json, re, resource, sys, warnings
import switchglu
from switchglu import _core
from switchglu._model import Generation, Sampling

def used(key):
    return int(re.search(key + r":\\s*(\\d+) kB", open("/proc/self/status").read())[1]) * 1024

def limit(allowance):
    resource.setrlimit(getattr(resource, name), (used(key) + allowance, resource.RLIM_INFINITY))

config, name, key = sys.argv[1:]
format = ("affine", 4, 64)
model = _core.Model.of_seed(config, "cpu", None, format, format, False, None, None)
report = {}

limit(200 << 20)
report["serve"] = _core.Batcher(model, None, 32).cache_bytes
resident = used("VmRSS")
generation = Generation(model, [1, 2, 3], Sampling(10**6, ignore_eos=True))
next(iter(generation))
report |= {"generate": generation.batcher.cache_bytes, "resident": used("VmRSS") - resident}
del generation

limit(24 << 20)
with warnings.catch_warnings(record=True) as caught:
    report["whole"] = len(list(Generation(model, [1, 2, 3], Sampling(20, ignore_eos=True))))
    report["cut"] = len(list(Generation(model, [1, 2, 3], Sampling(10**6, ignore_eos=True))))
report["warnings"] = [str(warning.message) for warning in caught]
try:
    Generation(model, [1] * 10**4, Sampling(1))
except ValueError as error:
    report["refusal"] = str(error)
print(json.dumps(report))
"""
# A token takes 32 kB of cache, and the whole context 32 GB.
LONG_CONTEXT = {
    "model_type": "qwen3_moe",
    "hidden_size": 64,
    "vocab_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "max_position_embeddings": 2**20,
}


@pytest.mark.parametrize("limit", [("RLIMIT_DATA", "VmData"), ("RLIMIT_AS", "VmSize")])
def test_the_cache_is_what_fits_under_a_limit(limit):
    result = run(LIMITED_PROGRAM, json.dumps(LONG_CONTEXT), *limit, OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert 80 << 20 < report["serve"] <= 100 << 20
    assert 100 << 20 < report["generate"] < 200 << 20
    assert report["resident"] < 30 << 20
    assert report["whole"] == 20
    (warning,) = report["warnings"]
    assert warning.endswith(f"KV cache of only {report['cut'] + 3} tokens")
    assert "would take" in report["refusal"]


CONTENDED_PROGRAM = """
import os, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import numpy as np
import switchglu

def threads():
    return len(os.listdir("/proc/self/task"))

alone = threads()
layer = switchglu.SwitchGLU.load(sys.argv[1], "model.layers.0.mlp.experts")
x, ids = np.ones((8, layer.hidden_size), np.float32), np.zeros((8, 2), np.int32)
expected = layer(x, ids)
busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
try:
    # Besides the team's second thread, a backoff has its own and one that is idle.
    deadline = time.monotonic() + float(sys.argv[2])
    while threads() < alone + 3 and time.monotonic() < deadline:
        assert (layer(x, ids) == expected).all()
    print(threads() >= alone + 3, flush=True)
    child = os.fork()
    assert (layer(x, ids) == expected).all()
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
finally:
    for process in busy:
        process.kill()
"""


@pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists() or len(os.sched_getaffinity(0)) < 2,
    reason="needs two cores, and a kernel that counts run-queue delay",
)
@pytest.mark.parametrize(("policy", "seconds"), [(None, 60), ("active", 0.5)])
def test_threads_back_off_from_busy_cores_unless_a_policy_is_set(policy, seconds):
    result = run(CONTENDED_PROGRAM, GPT_OSS, seconds, OMP_WAIT_POLICY=policy, OMP_NUM_THREADS="2")
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{policy is None}\n"


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "-p", "hi", "-m", "/missing"],
        ["serve", "--port", "0", "-m", "/missing"],
        ["bench", "-m", "/missing"],
        ["quantize", "/missing", "/missing-too"],
    ],
    ids=lambda command: command[0],
)
def test_each_command_sets_the_threads_before_it_loads(command):
    usual = _core.cpu_threads()
    try:
        result = CliRunner().invoke(app, [*command, "--threads", str(usual + 1)])
        assert "/missing" in str(result.exception)
        assert _core.cpu_threads() == usual + 1
        assert CliRunner().invoke(app, [*command, "--threads", "0"]).exit_code == 2
    finally:
        options.use_threads(None)


def test_the_default_device_is_the_first_that_has_kernels(monkeypatch):
    def check_device(device):
        if device == "cuda:0":
            raise ValueError("cuda:0 has no kernels")

    monkeypatch.setattr(_core, "check_device", check_device)
    for count, expected in [(2, "cuda:1"), (1, "cpu")]:
        monkeypatch.setattr(_core, "cuda_device_count", lambda count=count: count)
        with pytest.warns(UserWarning, match="cuda:0 has no kernels, so it is not used"):
            assert options.choose_device(None) == expected
