"""A checkpoint that another program changes while it is being read."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import samples
import switchglu
from switchglu import _core
from switchglu._layers import load_options
from switchglu._model import load_decoder
from switchglu.cli.quantize import quantize as command
from switchglu.convert.shards import Shards

SOURCE = samples.DATA / "models" / "gpt_oss"
BLOCK = "model.layers.1.mlp"
CHANGED = "changed while it was being read"


def truncate(folder):
    os.truncate(folder / "model.safetensors", 0)


def overwrite(folder):
    """In place, and with the modification time put back, as `rsync --inplace -t` may do."""
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(folder):
    shutil.copyfile(folder / "model.safetensors", folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def edit_config(folder):
    with (folder / "config.json").open("a") as file:
        file.write("\n")


@pytest.fixture
def source(tmp_path):
    folder = shutil.copytree(SOURCE, tmp_path / "source", copy_function=shutil.copyfile)
    # File times are as coarse as the kernel's tick, so a change has to come in a later one.
    while (tmp_path.stat().st_ctime_ns) <= max(p.stat().st_ctime_ns for p in folder.iterdir()):
        os.utime(tmp_path)
    return folder


@pytest.fixture(params=[truncate, overwrite, replace, edit_config], ids=lambda f: f.__name__)
def change(request, source):
    return lambda: request.param(source)


def test_quantize(source, change, tmp_path, monkeypatch):
    append, calls = Shards.append, []

    def append_and_change(*arguments):
        calls.append(append(*arguments))
        if len(calls) == 20:
            change()

    monkeypatch.setattr(Shards, "append", append_and_change)
    with pytest.raises(ValueError, match=CHANGED):
        command(str(source), tmp_path / "out", group_size=32)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("layers_done", [1, 2])
def test_a_model(source, change, layers_done, device):
    def load(progress):
        return load_decoder(source, device, None, None, None, None, False, None, progress)

    assert load(None).family == "gpt_oss"
    with pytest.raises(ValueError, match=CHANGED):
        load(lambda done, layers: change() if done == layers_done else None)


@pytest.mark.parametrize("kind", ["layer", "block"])
def test_a_layer_and_a_block(source, change, kind):
    memory = np.empty(1 << 23, np.uint8)

    def allocate(size):
        """Runs after the tensors were checked, and before they are packed."""
        change()
        return -(-memory.ctypes.data // 4096) * 4096

    options = load_options()
    options.set_allocator(allocate)
    load = {
        "layer": lambda path: _core.Layer.load(path, f"{BLOCK}.experts", options),
        "block": lambda path: _core.Block.load(path, BLOCK, None, options),
    }[kind]
    with pytest.raises(ValueError, match=CHANGED):
        load(os.fsencode(source))


@pytest.mark.parametrize("change", [truncate, replace], indirect=True)
@pytest.mark.parametrize("reader", ["read", "spec"])
def test_from_pretrained(source, change, reader, monkeypatch):
    """`read` gives a tensor to transformers, and `spec` comes before each layer of experts."""
    pytest.importorskip("transformers")
    original, calls = getattr(_core.Checkpoint, reader), []

    def change_and_read(*arguments):
        calls.append(None)
        if len(calls) == 3:
            change()
        return original(*arguments)

    monkeypatch.setattr(_core.Checkpoint, reader, change_and_read)
    with pytest.raises(ValueError, match=f"{CHANGED}|cut short"):
        switchglu.from_pretrained(source)


# Faults in a mapping of its own while a checkpoint is open.
OWN_FAULT = """
import faulthandler, mmap, resource, sys, tempfile
from switchglu import _core

def is_caught():
    mask = next(line for line in open("/proc/self/status") if line.startswith("SigCgt"))
    return bool(int(mask.split()[1], 16) >> 6 & 1)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
path, order = sys.argv[1].encode(), sys.argv[2]
_core.Checkpoint(path)
assert not is_caught()
if order == "before":
    faulthandler.enable()
checkpoint = _core.Checkpoint(path)
assert is_caught()
if order == "after":
    faulthandler.enable()
    del checkpoint
    checkpoint = _core.Checkpoint(path)
with tempfile.TemporaryFile() as file:
    file.truncate(4096)
    pages = mmap.mmap(file.fileno(), 4096)
    file.truncate(0)
    pages[0]
"""


@pytest.mark.parametrize("order", ["never", "before", "after"])
def test_other_faults_reach_the_handler_of_the_program(order):
    arguments = [sys.executable, "-c", OWN_FAULT, SOURCE, order]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
    assert result.returncode == -signal.SIGBUS, result.stderr
    assert result.stderr.count("Fatal Python error: Bus error") == (order != "never")
