"""Checkpoints on disk: safetensors, shards and their index."""

import contextlib
import json
import os
import re
import resource

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samples
from samples import DOWN, PREFIX, UP, assert_computes, file_bytes, write_file
from switchglu import SwitchGLU

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
TENSOR = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}


@pytest.fixture
def folder(tmp_path, weights):
    """Two shards that split every projection between them, known to load."""
    folder = tmp_path / "my modèle 模型"
    folder.mkdir()
    weight_map = {name: SHARDS[number % 2] for number, name in enumerate(weights)}
    for shard in SHARDS:
        write_file(folder / shard, {n: weights[n] for n in weights if weight_map[n] == shard})
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_computes(SwitchGLU.load(folder, PREFIX), weights)
    return folder


def assert_refused(path, message, error=ValueError):
    with pytest.raises(error, match=re.escape(message)):
        SwitchGLU.load(path, PREFIX)


def test_the_index_and_then_model_safetensors_win_over_other_copies(folder, weights):
    other = samples.layer(bias=False)
    write_file(folder / "model.safetensors", other)
    assert_computes(SwitchGLU.load(folder, PREFIX), weights)
    (folder / INDEX).unlink()
    write_file(folder / "model.fp16.safetensors", weights)
    assert_computes(SwitchGLU.load(folder, PREFIX), other)


def test_index_may_be_named_or_absent(folder, weights):
    assert_computes(SwitchGLU.load(folder / INDEX, PREFIX), weights)
    (folder / INDEX).unlink()
    (folder / "adapter.safetensors").write_text("not part of the model")
    assert_computes(SwitchGLU.load(str(folder), PREFIX), weights)


def test_index_whose_shards_one_file_has_replaced(folder, weights):
    write_file(folder / "model.safetensors", weights)
    (folder / SHARDS[0]).unlink()
    assert_refused(folder, f"{SHARDS[0]} does not exist", FileNotFoundError)
    (folder / SHARDS[1]).unlink()
    assert_computes(SwitchGLU.load(folder, PREFIX), weights)
    assert_refused(folder / INDEX, f"{SHARDS[0]} does not exist", FileNotFoundError)


def test_index_that_a_converter_copied_from_its_source(folder, weights):
    weight_map = {"model.other.weight": "model-00001-of-00009.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_computes(SwitchGLU.load(folder, PREFIX), weights)


def test_index_may_name_a_module_that_was_dropped_but_not_a_tensor_of_the_layer(folder, weights):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    weight_map["lm_head.weight"] = SHARDS[0]
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_computes(SwitchGLU.load(folder, PREFIX), weights)
    kept = {name: t for name, t in weights.items() if name != f"{UP}.bias"}
    for shard in SHARDS:
        write_file(folder / shard, {n: kept[n] for n in kept if weight_map[n] == shard})
    assert_refused(folder, f"puts {UP}.bias in {weight_map[f'{UP}.bias']}, which does not have it")


def test_links_of_the_hub_cache(folder, tmp_path, weights):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")
    assert_computes(SwitchGLU.load(folder, PREFIX), weights)

    (folder / "config.json").symlink_to("../blobs/never-downloaded")
    assert_refused(folder, "config.json does not exist", FileNotFoundError)


def test_layer_outlives_its_file(tmp_path, weights):
    path = write_file(tmp_path / os.fsdecode(b"not-utf-8-\xff"), weights)
    layer = SwitchGLU.load(path, PREFIX)
    path.write_bytes(b"")
    assert_computes(layer, weights)
    assert_refused(path, r"not-utf-8-\xff is cut short")


def test_missing_path(tmp_path):
    assert_refused("", "path is empty", FileNotFoundError)
    assert_refused(tmp_path / "absent", "absent does not exist", FileNotFoundError)
    assert_refused(tmp_path, "has no .safetensors files", FileNotFoundError)


@pytest.mark.parametrize("shard", SHARDS)
def test_missing_shard(folder, shard):
    (folder / shard).unlink()
    assert_refused(folder, f"{shard} does not exist", FileNotFoundError)
    (folder / INDEX).unlink()
    assert_refused(folder, f"{shard} does not exist", FileNotFoundError)


@pytest.mark.parametrize("kept", [0, 7, 100, -1])
def test_file_cut_short(folder, kept):
    shard = folder / SHARDS[1]
    shard.write_bytes(shard.read_bytes()[:kept])
    assert_refused(folder, f"{SHARDS[1]} is cut short")


def test_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    assert_refused(tmp_path, "is not a regular file")


def entry(**fields):
    return file_bytes({"t": TENSOR | fields}, b"1234")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
        (b"<!DOCTYPE html>", "is not a safetensors file"),
        (file_bytes(b'{"t": \xff'), "is not valid JSON"),
        (file_bytes([]), "holds a JSON array"),
        (file_bytes(b'{"t":' + b"[" * 100_000), "nests more than 64 levels"),
        (file_bytes({"t": 1}), "t is 1: expected an object"),
        (entry(dtype=None), "t.dtype is null"),
        (entry(shape=[4.5]), "t.shape is [4.5]: expected a list of whole numbers"),
        (entry(shape=[-4]), "t.shape is [-4]"),
        (entry(shape=[2**40, 2**40]), "t.shape is"),
        (entry(shape=[5]), "t.data_offsets is [0,4]: expected 5 bytes"),
        (entry(data_offsets=[4, 0]), "t.data_offsets is [4,0]"),
        (entry(data_offsets=[-4, 0]), "t.data_offsets is [-4,0]"),
        (entry(data_offsets=[0]), "t.data_offsets is [0]"),
        (entry(data_offsets=[2**64 - 4, 2**64]), "t.data_offsets is"),
        (entry(data_offsets=[1, 5]), "t ends at 5"),
        (entry() + b"5", "no tensor holds byte 4"),
        (entry(shape=[3], data_offsets=[1, 4]), "no tensor holds byte 0"),
        (file_bytes(dict.fromkeys("tu", TENSOR), b"1234"), "more than one tensor holds byte 0"),
        # A sound file gets as far as the missing tensors.
        (entry(), "which does not have it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsound_shard(folder, content, message):
    (folder / SHARDS[0]).write_bytes(content)
    assert_refused(folder, message)


def test_index_stays_inside_its_folder(folder, weights):
    outside = write_file(folder.parent / "outside.safetensors", weights)
    for name in ["../outside.safetensors", str(outside), "x/../../outside.safetensors", "", "a\0"]:
        (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(weights, name)}))
        assert_refused(folder, "expected a file inside the checkpoint's folder")


@pytest.mark.parametrize(
    ("weight_map", "message"), [({}, "expected at least one tensor"), ([], "expected an object")]
)
def test_index_without_tensors(folder, weight_map, message):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_refused(folder, message)


def test_json_past_the_limit(folder):
    os.truncate(folder / INDEX, 64 * 2**20 + 1)
    assert_refused(folder, "expected at most 67108864")


def test_paths_that_cannot_be_read(folder):
    assert_refused(f"{folder}\0", "has a null character")
    (folder / "config.json").symlink_to("config.json")
    assert_refused(folder, "config.json cannot be read")


def test_folder_that_cannot_be_listed(folder):
    """For want of descriptors, since permissions do not stop root."""
    (folder / INDEX).unlink()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        assert_refused(folder, f"{folder} cannot be read")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_tensor_in_two_shards(folder, weights):
    stale = {name: np.zeros_like(tensor) for name, tensor in weights.items()}
    write_file(folder / SHARDS[1], stale | samples.read_file(folder / SHARDS[1]))
    assert_computes(SwitchGLU.load(folder, PREFIX), weights)
    (folder / INDEX).unlink()
    assert_refused(folder, f"{DOWN}.biases is in {folder / SHARDS[1]} and in another file")


def test_foreign_types_matter_only_to_their_layer(tmp_path, weights):
    others = {"vision.weight": np.ones(3, np.int8), "deep": np.ones((1,) * 9, np.float32)}
    path = write_file(tmp_path / "model.safetensors", weights | others)
    assert_computes(SwitchGLU.load(path, PREFIX), weights)
    write_file(path, weights | {f"{UP}.bias": weights[f"{UP}.bias"].astype(np.float64)})
    assert_refused(path, f"{UP}.bias is F64")


@given(st.data())
def test_damaged_header_is_refused_or_still_a_layer(tmp_path_factory, weights, data):
    path = write_file(tmp_path_factory.getbasetemp() / "damaged.safetensors", weights)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, 8 + int.from_bytes(content[:8], "little")))
    content[place] = data.draw(st.sampled_from(b'0123456789-.,"[]{}\0\xff'))
    path.write_bytes(content)
    with contextlib.suppress(ValueError):
        assert SwitchGLU.load(path, PREFIX)(*samples.inputs()).shape == (5, samples.HIDDEN)


def test_the_config_or_a_prefix_of_another_type_is_refused(folder):
    assert_refused(folder / "config.json", "give its folder")
    with pytest.raises(ValueError, match="prefix is 0: expected a string"):
        SwitchGLU.load(folder, 0)
