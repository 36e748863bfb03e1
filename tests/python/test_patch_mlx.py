"""`patch` and `can_fuse` on mlx-lm's models."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import warnings

import numpy as np
import pytest

import oracle
import samples
import switchglu

os.environ["MLX_ENABLE_TF32"] = "0"  # On a GPU, MLX would round the operands of float32 products.
mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")
tree_flatten = pytest.importorskip("mlx.utils").tree_flatten
utils = pytest.importorskip("mlx_lm.utils")
layers = pytest.importorskip("mlx_lm.models.switch_layers")
activations = pytest.importorskip("mlx_lm.models.activations")
gemma = pytest.importorskip("mlx_lm.models.gemma4_text")
generate_step = pytest.importorskip("mlx_lm.generate").generate_step
lora = pytest.importorskip("mlx_lm.tuner.lora")
eager = pytest.importorskip("switchglu.integrations.mlx_lm.eager")
experts = pytest.importorskip("switchglu.integrations.mlx_lm.experts")
extension = pytest.importorskip("switchglu.integrations.mlx_lm.extension")
lazy = pytest.importorskip("switchglu.integrations.mlx_lm.lazy")

pytestmark = pytest.mark.filterwarnings("error:switchglu")


@pytest.fixture(scope="module")
def cache_home(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, params=["cpu", "lazy cpu", "cuda"])
def way(request, monkeypatch, cache_home):
    """With "lazy cpu", the CPU stands in for a GPU behind the compiled extension."""
    monkeypatch.setenv("XDG_CACHE_HOME", cache_home)
    if request.param == "lazy cpu":
        monkeypatch.setattr(experts, "runner_for", lambda device: lazy)
    if request.param == "cuda" and not mx.cuda.is_available():
        pytest.skip("needs MLX's CUDA back end and a GPU")
    with mx.stream(mx.gpu if request.param == "cuda" else mx.cpu):
        yield request.param


def only(*ways):
    return pytest.mark.parametrize("way", ways, indirect=True)


lazily = only("lazy cpu", "cuda")


def stock(width=64, **options):
    mx.random.seed(0)
    module = layers.SwitchGLU(128, width, 4, **options)
    for linear in (module.gate_proj, module.up_proj, module.down_proj):
        if "bias" in linear:
            linear.bias = mx.random.normal(linear.bias.shape)
    return module


def quantized(module=None, **form):
    module = stock() if module is None else module
    for name in ("gate_proj", "up_proj", "down_proj"):
        module[name] = module[name].to_quantized(**form)
    return module


def inputs(leading=(2, 3)):
    x, indices, _ = samples.inputs(leading)
    return 8 * mx.array(x), mx.array(indices.astype(np.uint32))


def on_cpu(module, *arrays):
    """MLX's CPU back end has every format, and is the reference on a GPU too."""
    with mx.stream(mx.cpu):
        y = module(*arrays)
        mx.eval(y)
    return y


def assert_close(actual, expected):
    oracle.assert_close(eager.to_numpy(actual), np.array(expected))


@pytest.mark.parametrize("folder", samples.MODELS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_the_greedy_ids_are_the_same(folder, dtype, capfd, monkeypatch):
    expected = json.loads((folder / "expected.json").read_text())
    model, _ = utils.load_model(folder)
    if dtype:
        model.set_dtype(getattr(mx, dtype))
    assert switchglu.can_fuse(model)
    assert switchglu.patch(model) == 2
    assert switchglu.patch(model) == 0
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")
    stream = mx.default_stream(mx.default_device())
    steps = generate_step(mx.array(expected["prompt_ids"]), model, max_tokens=32, stream=stream)
    assert [token for token, _ in steps] == expected["greedy_ids"]
    assert capfd.readouterr().err.count("path=fused tokens=1 ") >= 2 * 31


@pytest.mark.parametrize(
    ("options", "form"),
    [
        ({}, {}),
        ({}, {"bits": 3, "group_size": 32}),
        ({}, {"mode": "mxfp8", "bits": 8, "group_size": 32}),
        ({}, {"mode": "nvfp4", "group_size": 16}),
        ({"activation": gemma.GeGLU()}, {"bits": 8}),
        (
            {"activation": activations.SwigluOAI(1.3, 4.0), "bias": True},
            {"mode": "mxfp4", "group_size": 32},
        ),
    ],
)
@pytest.mark.parametrize("leading", [(1,), (2, 20)])
def test_a_layer_computes_what_it_did(options, form, leading):
    # The reference has weights of its own, since the CPU moves what it reads to managed memory.
    module, theirs = (quantized(stock(**options), **form) for _ in range(2))
    expected = on_cpu(theirs, *inputs(leading))
    assert switchglu.patch(module) == 1
    assert_close(module(*inputs(leading)), expected)


def test_nvfp4_with_global_scales():
    """MLX runs these only on a GPU."""
    module = quantized(mode="nvfp4", group_size=16, global_scale=True)
    weights = {f"m.{name}": np.array(array) for name, array in tree_flatten(module.parameters())}
    assert "m.up_proj.global_scale" in weights
    switchglu.patch(module)
    assert_close(module(*inputs()), oracle.switch_glu(weights, "m", *map(np.array, inputs())))


def test_an_unquantized_layer_stays_so_without_a_format():
    module = stock(width=96, bias=True)
    expected = on_cpu(module, *inputs())
    assert "not whole groups of 64" in switchglu.can_fuse(module, bits=4).reason
    assert switchglu.patch(module) == 1
    assert_close(module(*inputs()), expected)


@pytest.mark.parametrize("is_patched", [False, True])
def test_an_unquantized_layer_is_quantized_as_asked(is_patched):
    module, theirs = stock(bias=True), stock(bias=True)
    if is_patched:
        switchglu.patch(module)
    for linear in (theirs.gate_proj, theirs.up_proj, theirs.down_proj):
        stored = switchglu.quantize(np.array(linear.weight), 32, 3)
        linear.weight = mx.array(switchglu.dequantize(*stored, 32, 3))
    assert switchglu.patch(module, bits=3, group_size=32) == 1
    assert switchglu.patch(module, bits=8) == 0
    assert_close(module(*inputs()), on_cpu(theirs, *inputs()))


def test_bfloat16():
    module = quantized()
    module.set_dtype(mx.bfloat16)
    theirs = copy.deepcopy(module)
    theirs.set_dtype(mx.float32)
    x, indices = inputs()
    x = x.astype(mx.bfloat16)
    switchglu.patch(module)
    y = module(x, indices)
    assert y.dtype == mx.bfloat16
    assert_close(y, on_cpu(theirs, x.astype(mx.float32), indices))


def memory_in_use(way, *modules):
    """MLX accounts for the packed weights only where it calls the layer."""
    mx.synchronize()
    layers = [module._layer for module in modules if getattr(module, "_layer", None)]
    return mx.get_active_memory() + (way == "cpu") * sum(layer.weight_bytes for layer in layers)


def test_the_weights_are_held_once(way):
    model = nn.Sequential(stock(width=1024))
    (module,), size = model.layers, 4 * 3 * 128 * 1024 * 4
    mx.eval(model.parameters())
    once = pytest.approx(memory_in_use(way), abs=size / 8)
    switchglu.patch(model)
    repr(model.eval())
    assert module._layer.weight_bytes >= size
    assert memory_in_use(way, module) == once
    mx.eval(model.parameters())
    assert module._layer is None
    assert memory_in_use(way, module) == once
    assert not tree_flatten(model.unfreeze().trainable_parameters())
    mx.eval(module(*inputs()))
    assert module._layer is not None
    assert memory_in_use(way, module) == once


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_inputs_may_be_slices_and_of_any_integers(dtype):
    module, (x, indices) = quantized(), inputs()
    expected = on_cpu(module, x, indices)
    switchglu.patch(module)
    x = mx.concatenate([x[..., :1], x], axis=-1)[..., 1:]
    indices = mx.concatenate([indices, indices], axis=-1).astype(getattr(mx, dtype))
    indices = indices[..., indices.shape[-1] // 2 :]
    assert_close(module(x, indices), expected)
    assert_close(module(x[1, 2], indices[1, 2]), expected[1, 2])
    assert module(x[:0], indices[:0]).shape == (0, *expected.shape[1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, ids: (x[..., 1:], ids), "x has shape"),
        (lambda x, ids: (x, ids[1:]), "x has shape"),
        (lambda x, ids: (x.astype(mx.int32), ids), "int32"),
        (lambda x, ids: (x, ids.astype(mx.float16)), "indices is float16"),
        (lambda x, ids: (x[0, 0], ids[0, 0, 0]), "indices has shape"),
        (lambda x, ids: (x, mx.tile(ids, 33)), "top_k"),
    ],
)
def test_a_bad_call_is_refused_before_it_is_evaluated(change, message):
    module = quantized()
    expected = on_cpu(module, *inputs())
    switchglu.patch(module)
    with pytest.raises(ValueError, match=message):
        module(*change(*inputs()))
    assert_close(module(*inputs()), expected)


@lazily
def test_nothing_runs_until_mlx_evaluates_it(capfd, monkeypatch):
    module = quantized()
    expected = on_cpu(module, *inputs())
    switchglu.patch(module)
    monkeypatch.setenv("SWITCHGLU_TRACE", "1")
    with mx.stream(mx.new_stream(mx.default_device())):
        y = module(*inputs())
    del module  # The call keeps the weights alive.
    mx.clear_cache()
    assert "path=" not in capfd.readouterr().err
    assert_close(y + 0, expected)
    assert capfd.readouterr().err.count("path=fused") == 1


class Doubling(layers.SwitchGLU):
    def __call__(self, x, indices):
        return 2 * super().__call__(x, indices)


class OwnSwiGLU(layers.SwiGLU):
    def __call__(self, x, gate):
        return x * gate


def with_adapter():
    module = quantized()
    module.up_proj = lora.LoRASwitchLinear.from_base(module.up_proj)
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(128, 64, 4), "__call__ is overridden"),
        (lambda: stock(activation=OwnSwiGLU()), "OwnSwiGLU, is not one"),
        (lambda: stock(activation=lambda x, gate: x * gate), "is not one"),
        (with_adapter, "up_proj is a LoRASwitchLinear"),
        (lambda: layers.SwitchMLP(128, 64, 4), "no gate projection"),
    ],
)
def test_a_declined_module_is_left_as_it_was(make, reason):
    model = nn.Sequential(make(), stock())
    module = model.layers[0]
    expected = module(*inputs())
    assert reason in switchglu.can_fuse(module).reason
    assert not switchglu.can_fuse(model)
    with pytest.warns(UserWarning, match=f"left 1 of 2 .*layers.0: .*{reason}"):
        assert switchglu.patch(model) == 1
    assert mx.array_equal(module(*inputs()), expected)


def test_an_altered_activation_is_declined(monkeypatch):
    assert switchglu.can_fuse(stock())
    monkeypatch.setattr(layers, "swiglu", lambda gate, x: nn.silu(mx.minimum(gate, 100)) * x)
    assert "does not give the values of swiglu" in switchglu.can_fuse(stock()).reason


@only("cpu")
def test_metal_is_declined(monkeypatch):
    module = quantized()
    assert switchglu.can_fuse(module)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="Metal"):
        assert switchglu.patch(module) == 0


@only("cpu")
@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["no-such-compiler"], "cannot be built or loaded: .*no-such-compiler"),
        (["c++", "no-such-file.cpp"], "(?s)does not compile.*no-such-file"),
    ],
)
def test_a_gpu_is_declined_where_the_extension_does_not_build(command, reason, monkeypatch):
    module = quantized()
    expected = on_cpu(module, *inputs())
    with monkeypatch.context() as gpu:
        gpu.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
        gpu.setattr(mx, "device_count", lambda kind: 1)
        gpu.setattr(mx.cuda, "is_available", lambda: True)
        gpu.setattr(switchglu._core, "check_device", lambda name: None)
        gpu.setattr(extension, "compile_command", lambda has_cuda: command)
        gpu.setattr(extension, "_load_once", extension._load_once.__wrapped__)
        with pytest.warns(UserWarning, match=reason):
            assert switchglu.patch(module) == 0
    assert mx.array_equal(module(*inputs()), expected)


@only("cpu")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_extension_compiles_for_cuda(tmp_path):
    command = [*extension.compile_command(has_cuda=True), "-o", tmp_path / "extension.so"]
    subprocess.run([*command, "-Xcompiler=-Wall,-Wno-unused,-Werror"], check=True)
    assert b"add_kernel_node_raw" in (tmp_path / "extension.so").read_bytes()


def test_a_model_without_experts_warns():
    with pytest.warns(UserWarning, match="Linear has no experts module"):
        assert switchglu.patch(nn.Linear(4, 4)) == 0


def test_mixed_formats_take_the_unfused_path_with_one_warning():
    module = quantized()
    module.up_proj = stock().up_proj.to_quantized(bits=8)
    expected = on_cpu(module, *inputs())
    switchglu.patch(module)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(module(*inputs()), expected)
    (warning,) = heard
    assert "differ in format" in str(warning.message)


def test_a_derivative_is_refused_not_zero():
    module, (x, indices) = quantized(), inputs()
    gradient = mx.grad(lambda x: module(x, indices).sum())
    assert gradient(x).any()
    switchglu.patch(module)
    with pytest.raises(RuntimeError, match="no derivative"):
        gradient(x)
    with pytest.raises(RuntimeError, match="no derivative"):
        mx.jvp(lambda x: module(x, indices), [x], [x])


@lazily
def test_mx_compile_keeps_two_layers_apart():
    first, second = quantized(), quantized(stock(bias=True))
    expected = on_cpu(first, *inputs()) - 2 * on_cpu(second, *inputs())
    assert switchglu.patch(nn.Sequential(first, second)) == 2
    compiled = mx.compile(lambda x, indices: first(x, indices) - 2 * second(x, indices))
    for _ in range(2):
        assert_close(compiled(*inputs()), expected)


@only("cpu")
def test_mx_compile_is_refused_on_the_cpu():
    module = quantized()
    switchglu.patch(module)
    with pytest.raises(ValueError, match="during function transformations"):
        mx.compile(module)(*inputs())


def parameters(model):
    return dict(tree_flatten(model.parameters()))


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert actual[name].dtype == array.dtype, name
        assert mx.array_equal(actual[name], array), name


MODULES = {
    "unquantized": lambda: stock(bias=True),
    "affine": lambda: quantized(stock(bias=True), bits=3),
    "mxfp4": lambda: quantized(mode="mxfp4", group_size=32),
    "nvfp4": lambda: quantized(mode="nvfp4", group_size=16),
    "global scales": lambda: quantized(mode="nvfp4", group_size=16, global_scale=True),
}


@pytest.mark.parametrize("extension", ["safetensors", "npz"])
@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
@pytest.mark.parametrize("kind", MODULES)
def test_a_save_has_the_bits_of_the_unpatched_models(kind, dtype, extension, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), MODULES[kind]())
    theirs = copy.deepcopy(model)
    switchglu.patch(model)
    files = [str(tmp_path / f"{name}.{extension}") for name in ("ours", "theirs")]
    for each in (model, theirs) if dtype else ():
        each.set_dtype(getattr(mx, dtype))
    model.layers[1](*inputs())  # This packs the weights again.
    model.save_weights(files[0])
    theirs.save_weights(files[1])
    assert_same_arrays(*map(mx.load, files))


@pytest.mark.parametrize("form", [{}, {"bits": 3}, {"mode": "nvfp4"}, {"mode": "fp8"}], ids=str)
@pytest.mark.parametrize("how", ["load_weights", "update", "pickle", "deepcopy"])
def test_weights_go_from_one_patched_model_to_another(form, how):
    source, target = nn.Sequential(stock(bias=True)), nn.Sequential(stock(bias=True))
    target.apply(lambda array: -array)
    for model in (source, target):
        switchglu.patch(model, **form)
    expected = source.layers[0](*inputs())
    assert not mx.array_equal(target.layers[0](*inputs()), expected)
    target = {
        "load_weights": lambda: target.load_weights([*parameters(source).items()]),
        "update": lambda: target.update(source.parameters()),
        "pickle": lambda: pickle.loads(pickle.dumps(source)),
        "deepcopy": lambda: copy.deepcopy(source),
    }[how]()
    for model in (source, target):
        assert mx.array_equal(model.layers[0](*inputs()), expected)
        model.set_dtype(mx.bfloat16)
        assert mx.isfinite(model.layers[0](*inputs())).all()


def test_an_update_of_one_tensor_is_followed_and_a_bad_one_named():
    module, theirs = quantized(), quantized()
    switchglu.patch(module)
    module.update(theirs.parameters())
    scales = theirs.up_proj.scales
    module.update({"up_proj": {"scales": scales * mx.nan}})
    with pytest.raises(ValueError, match=r"up_proj\.scales"):
        module(*inputs())
    for each in (module, theirs):
        each.update({"up_proj": {"scales": 2 * scales}})
    assert_close(module(*inputs()), on_cpu(theirs, *inputs()))


@pytest.mark.parametrize("folder", samples.MODELS, ids=lambda folder: folder.name)
def test_mlx_lm_loads_what_it_saved_of_a_patched_model(folder, tmp_path):
    (model, _), (theirs, _) = utils.load_model(folder), utils.load_model(folder)
    assert switchglu.patch(model) == 2
    utils.save_model(tmp_path, model, donate_model=True)
    shutil.copy(folder / "config.json", tmp_path)
    assert_same_arrays(parameters(utils.load_model(tmp_path)[0]), parameters(theirs))


def test_mlx_lm_quantizes_and_dequantizes_the_experts_of_a_patched_model():
    ours, theirs = nn.Sequential(stock()), nn.Sequential(stock())
    switchglu.patch(ours)
    for change in (lambda model: utils.quantize_model(model, {}, 64, 4), utils.dequantize_model):
        for model in (ours, theirs):
            change(model)
        assert_same_arrays(parameters(ours), parameters(theirs))
        assert_close(ours.layers[0](*inputs()), on_cpu(theirs.layers[0], *inputs()))


def test_a_save_that_its_config_would_contradict_is_refused(tmp_path):
    model = nn.Sequential(stock())
    switchglu.patch(model, bits=4)
    with pytest.raises(ValueError, match="config no longer describes"):
        utils.save_model(tmp_path, model)
    assert not list(tmp_path.iterdir())
    utils.save_model(tmp_path, utils.dequantize_model(model))
    assert (tmp_path / "model.safetensors").exists()
