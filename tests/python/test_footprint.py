"""What loading and running a layer need of the machine."""

import os
import subprocess
import sys

import numpy as np
import pytest

from samples import BLOCK, DOWN, GATE, PREFIX, UP, write_file, write_model

EXPERTS, WIDTH = 32, 1024

# RLIMIT_DATA counts private memory, and not the mapped file, whose pages the kernel can drop.
PROGRAM = """
import re, resource, sys
import numpy as np
import switchglu

path, prefix, allowance = sys.argv[1], sys.argv[2], int(sys.argv[3])
used = int(re.search(r"VmData:\\s*(\\d+) kB", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + allowance,) * 2)
layer = switchglu.SwitchGLU.load(path, prefix)
print(layer(np.ones((1, layer.hidden_size), np.float32), [[31]], [[1.0]])[0, -1])
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Every weight is 1 / WIDTH, so an input of ones gives silu(1)."""
    groups = (EXPERTS, WIDTH, WIDTH // 64)
    parts = {
        "weight": np.full((EXPERTS, WIDTH, WIDTH // 8), 0x11111111, np.uint32),
        "scales": np.full(groups, 1 / WIDTH, np.float16),
        "biases": np.zeros(groups, np.float16),
    }
    weights = {f"{m}.{name}": part for m in (GATE, UP, DOWN) for name, part in parts.items()}
    return write_file(tmp_path_factory.mktemp("large") / "model.safetensors", weights)


def run_with(checkpoint, share_of_weights):
    """Without a home to write to, or a compiler to find."""
    allowance = int(share_of_weights * checkpoint.stat().st_size)
    return subprocess.run(
        [sys.executable, "-c", PROGRAM, checkpoint, PREFIX, str(allowance)],
        env=os.environ
        | {"HOME": "/proc", "PATH": "", "OMP_NUM_THREADS": "2", "OMP_STACKSIZE": "256K"},
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_tenth_more_than_the_weights_is_enough(checkpoint):
    result = run_with(checkpoint, 1.1)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(1 / (1 + np.exp(-1)), rel=1e-5)


def test_less_than_the_weights_is_a_memory_error(checkpoint):
    assert "MemoryError" in run_with(checkpoint, 0.9).stderr


@pytest.mark.parametrize("desc_act", [False, True])
def test_importing_gptq_takes_under_a_fifth_more_than_its_file(tmp_path, desc_act):
    """The layer is 200 MB, and its weights are those of `checkpoint`."""
    groups = np.arange(WIDTH, dtype=np.int32) // 128
    parts = {
        "qweight": np.full((WIDTH // 8, WIDTH), 0x99999999, np.uint32),
        "qzeros": np.full((WIDTH // 128, WIDTH // 8), 0x77777777, np.uint32),
        "scales": np.full((WIDTH // 128, WIDTH), 1 / WIDTH, np.float16),
        "g_idx": np.random.default_rng(0).permutation(groups) if desc_act else groups,
    }
    modules = [f"{BLOCK}.experts.{e}.{n}_proj" for e in range(122) for n in ("gate", "up", "down")]
    weights = {f"{module}.{name}": part for module in modules for name, part in parts.items()}
    write_model(tmp_path, weights, quantization_config={"quant_method": "gptq", "sym": False})
    result = run_with(tmp_path / "model.safetensors", 1.2)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(1 / (1 + np.exp(-1)), rel=1e-5)


def test_fused_stacks_of_awq_take_a_tenth_more_than_their_file(tmp_path):
    """The layer is 200 MB. Gate and up are converted together, and each keeps only its half."""
    weights = {}
    for module, rows in {"gate_up_proj": 2 * WIDTH, "down_proj": WIDTH}.items():
        parts = {
            "qweight": np.full((128, WIDTH, rows // 8), 0x99999999, np.uint32),
            "qzeros": np.full((128, WIDTH // 128, rows // 8), 0x88888888, np.uint32),
            "scales": np.full((128, WIDTH // 128, rows), 1 / WIDTH, np.float16),
        }
        weights |= {f"{PREFIX}.{module}.{name}": part for name, part in parts.items()}
    config = {"model_type": "qwen3_moe", "quantization_config": {"quant_method": "awq"}}
    result = run_with(write_model(tmp_path, weights, **config) / "model.safetensors", 1.1)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(1 / (1 + np.exp(-1)), rel=1e-5)


FORKING_PROGRAM = """
import os, signal, sys
import numpy as np
import switchglu

layer = switchglu.SwitchGLU.load(*sys.argv[1:])
x = np.ones((4, layer.hidden_size), np.float32)
before = layer(x, [[0]] * 4)
child = os.fork()
signal.alarm(60)
assert (layer(x, [[0]] * 4) == before).all()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
"""


def test_both_sides_of_a_fork_can_call_a_layer(checkpoint):
    command = [sys.executable, "-c", FORKING_PROGRAM, checkpoint, PREFIX]
    result = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=False)
    assert result.returncode == 0


THREADS_PROGRAM = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv.pop())])
import numpy as np
import switchglu

before = len(os.listdir("/proc/self/task"))
layer = switchglu.SwitchGLU.load(*sys.argv[1:])
layer(np.ones((4, layer.hidden_size), np.float32), [[0]] * 4)
print(len(os.listdir("/proc/self/task")) - before + 1)
"""


@pytest.mark.parametrize(("variables", "threads"), [({}, 1), ({"OMP_NUM_THREADS": "3"}, 3)])
def test_threads_follow_the_affinity_unless_they_are_given(checkpoint, variables, threads):
    others = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", THREADS_PROGRAM, checkpoint, PREFIX, "1"]
    assert int(subprocess.check_output(command, env=others | variables)) == threads
