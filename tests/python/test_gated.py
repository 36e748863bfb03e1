"""The gated activations, against NumPy and against PyTorch's autograd in float64.

The tests run on the extension's kernels, and on the Triton kernel that other devices take.
"""

import re
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import oracle
import switchglu
from switchglu import _core, _dispatch

NAMES = ["swiglu", "geglu", "clipped_swiglu", "clamped_swiglu"]
IN_TRITON = ["triton_interpreter", "triton_cuda"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def triton_module(torch):
    pytest.importorskip("triton")
    from switchglu import _triton

    return _triton


@pytest.fixture(params=["cpu", "cuda", *IN_TRITON])
def device(request, monkeypatch):
    """Where the tensors go, or None for NumPy. In Triton's cases it stands for another device."""
    if request.param == "numpy":
        yield None
        return
    torch = request.getfixturevalue("torch")
    device = request.getfixturevalue("gpu") if "cuda" in request.param else torch.device("cpu")
    if request.param not in IN_TRITON:
        yield device
        return
    module = request.getfixturevalue("triton_module")
    if device.type == "cpu":
        from triton.runtime.interpreter import InterpretedFunction

        # TRITON_INTERPRET would hold for the whole process, and so for the GPU's cases too.
        monkeypatch.setattr(module, "kernel", InterpretedFunction(module.kernel.fn))
    monkeypatch.setattr(_dispatch, "needs_triton", lambda _: True)
    monkeypatch.setattr(module, "dense_tensor", Mock(wraps=module.dense_tensor))
    with np.errstate(all="ignore"):  # The interpreter computes in NumPy.
        yield device
    assert module.dense_tensor.called, "the call did not go to Triton"


numpy_and_triton = pytest.mark.parametrize("device", ["numpy", *IN_TRITON], indirect=True)
only_triton = pytest.mark.parametrize("device", IN_TRITON, indirect=True)


def activate(name, gate_up, device, **options):
    """Runs on a NumPy array, or on a tensor with the same strides if there is a device."""
    if device is None:
        return getattr(switchglu, name)(gate_up, **options)
    from with_torch import to_array, to_tensor

    return to_array(getattr(switchglu, name)(to_tensor(gate_up, device), **options))


def eager(torch, name, gate_up, interleaved=False):
    gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if interleaved else gate_up.chunk(2, -1)
    functional = torch.nn.functional

    # `clamp` passes the gradient at the limit itself in some releases, and not in others.
    def cap(values, limit):
        return torch.where(values > limit, limit, values)

    def clamp(values, limit):
        return -cap(-cap(values, limit), limit)

    if name == "clipped_swiglu":
        gate = cap(gate, 7)
        return (clamp(up, 7) + 1) * gate * torch.sigmoid(1.702 * gate)
    if name == "clamped_swiglu":
        return functional.silu(cap(gate, 10)) * clamp(up, 10)
    if name == "geglu":
        return functional.gelu(gate, approximate="tanh") * up
    return functional.silu(gate) * up


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


@numpy_and_triton
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_any_strides(device, name, dtype):
    gate_up = np.random.default_rng(0).normal(0, 6, (74, 2, 3)).astype(dtype).T
    y = activate(name, gate_up, device)
    assert (type(y), y.dtype, y.shape) == (np.ndarray, dtype, (3, 2, 37))
    expected = oracle.activate(*np.split(gate_up.astype(np.float64), 2, -1), name)
    bound = oracle.BOUNDS[np.dtype(dtype).name]
    assert np.linalg.norm(y.astype(np.float64) - expected) < bound * np.linalg.norm(expected)


@numpy_and_triton
def test_alpha_and_limit(device):
    gate_up = np.array([20, -20], np.float32)
    y = activate("clipped_swiglu", gate_up, device, swiglu_alpha=0.5, swiglu_limit=3)
    assert y == pytest.approx([3 / (1 + np.exp(-1.5)) * (-3 + 1)])
    y = activate("clamped_swiglu", gate_up, device, swiglu_limit=3)
    assert y == pytest.approx([3 / (1 + np.exp(-3)) * -3])


@numpy_and_triton
@pytest.mark.parametrize(("shape", "expected"), [((0, 8), (0, 4)), ((3, 0), (3, 0))])
def test_empty(device, shape, expected):
    assert activate("swiglu", np.empty(shape, np.float16), device).shape == expected


@numpy_and_triton
@pytest.mark.parametrize(
    ("gate_up", "options", "message"),
    [
        (np.ones((2, 7), np.float32), {}, r"shape \[2, 7\]: expected an even last dimension"),
        (np.float32(1), {}, r"shape \[\]"),
        (np.ones(2), {}, "gate_up is float64"),
        (np.ones(2, np.int32), {}, "gate_up is int32"),
        (np.ones(2, np.float32), {"swiglu_limit": 0}, "swiglu_limit is 0"),
        (np.ones(2, np.float32), {"swiglu_alpha": np.nan}, "swiglu_alpha is nan"),
    ],
)
def test_wrong_argument(device, gate_up, options, message):
    with pytest.raises(ValueError, match=message):
        activate("clipped_swiglu", gate_up, device, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_both_passes_match_autograd(torch, device, name, dtype, interleaved):
    torch.manual_seed(0)
    values = 6 * torch.randn(3, 5, 144, device=device)
    values[0, :2] = torch.tensor([[7.0], [10.0]])  # At the limits, which pass the gradient.
    gate_up = values.to(getattr(torch, dtype)).requires_grad_()
    exact = gate_up.detach().double().requires_grad_()
    y_gradient = torch.randn(72, 5, 3, device=device).to(gate_up.dtype).permute(2, 1, 0)

    y = getattr(switchglu, name)(gate_up, interleaved=interleaved)
    expected = eager(torch, name, exact, interleaved)
    y.backward(y_gradient)
    expected.backward(y_gradient.double())
    assert error(y.detach(), expected.detach()) < oracle.BOUNDS[dtype]
    assert error(gate_up.grad, exact.grad) < oracle.BOUNDS[dtype]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_nan_and_infinity_pass_as_in_pytorch(torch, device, name, dtype):
    values = torch.tensor([np.nan, np.inf, -np.inf, 0, 2, 6e4, -6e4], device=device)
    gate_up = torch.cartesian_prod(values, values).to(getattr(torch, dtype))
    expected = eager(torch, name, gate_up.float()).to(gate_up.dtype)
    y = getattr(switchglu, name)(gate_up)
    torch.testing.assert_close(y, expected, equal_nan=True)


def test_the_operators_pass_opcheck(torch, device):
    import switchglu.torch  # noqa: F401

    operators = torch.ops.switchglu
    gate_up = torch.randn(4, 32, device=device)
    settings = "clipped_swiglu", 1.5, 2.0, True
    for operator, arguments in [
        (operators.gated_activation, (gate_up.clone().requires_grad_(), *settings)),
        (
            operators.gated_activation_backward,
            (gate_up, torch.randn(4, 16, device=device), *settings),
        ),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_compiles_as_one_graph(torch, device):
    compiled = torch.compile(switchglu.clipped_swiglu, fullgraph=True, backend="aot_eager")
    gate_up = torch.randn(4, 32, device=device, requires_grad=True)
    ours, theirs = compiled(gate_up), eager(torch, "clipped_swiglu", gate_up)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(y.sum(), gate_up) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_a_second_derivative_is_refused(torch, device):
    gate_up = torch.randn(8, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(switchglu.swiglu(gate_up).sum(), gate_up, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


def test_a_wrong_gradient_is_refused(torch, device):
    import switchglu.torch  # noqa: F401

    gate_up = torch.ones(2, 8, device=device)
    for y_gradient in (gate_up, gate_up[:, :4].half()):
        with pytest.raises(ValueError, match="y_gradient"):
            torch.ops.switchglu.gated_activation_backward(
                gate_up, y_gradient, "swiglu", 1, 1, False
            )


def assert_like_the_extension(torch, gate_up, y_gradient, name, interleaved):
    """Compares both passes with those of the CPU's kernel, element by element."""
    settings = name, 1.702, 2.0, interleaved
    for operator, tensors in {
        "gated_activation": [gate_up],
        "gated_activation_backward": [gate_up, y_gradient],
    }.items():
        expected = getattr(_core, operator)(*(each.cpu() for each in tensors), *settings)
        actual = _dispatch.run(operator, *tensors, *settings)
        torch.testing.assert_close(actual.cpu(), expected, equal_nan=True)


@only_triton
@pytest.mark.parametrize("name", NAMES)
def test_triton_has_the_extensions_special_values(torch, device, name):
    at_limit = [2, -2, 2.0000002, -2.0000002]
    values = torch.tensor([np.nan, np.inf, -np.inf, 0, 1, 6e4, -6e4, *at_limit], device=device)
    cases = torch.cartesian_prod(values, values, values[:5])
    assert_like_the_extension(torch, cases[:, :2], cases[:, 2:], name, False)


@only_triton
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(129, 1), (33, 255), (5, 2064)])
def test_triton_in_several_unaligned_launches(
    torch, device, triton_module, monkeypatch, dtype, interleaved, rows, columns
):
    monkeypatch.setattr(triton_module, "MAX_PROGRAMS", 2)
    torch.manual_seed(0)
    values = torch.randn(1 + 3 * rows * columns, device=device).to(getattr(torch, dtype))
    gate_up, y_gradient = (part.view(rows, -1) for part in values[1:].split(2 * rows * columns))
    assert_like_the_extension(torch, gate_up, y_gradient, "clipped_swiglu", interleaved)


@only_triton
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("shape", [(2**20 + 4, 2048), (1, 2**31 + 2048)])
def test_triton_past_32_bit_offsets(torch, device, triton_module, monkeypatch, interleaved, shape):
    if device.type == "cpu":
        # The interpreter runs only the last tile, so the other pages are never touched.
        monkeypatch.setattr(triton_module, "grids", lambda x, y: [((x - 1, y - 1), (1, 1))])
    gate_up = torch.empty(shape, dtype=torch.float16, device=device)
    gate_up[-1, -2 if interleaved else shape[1] // 2 - 1] = 20
    gate_up[-1, -1] = 3
    assert switchglu.swiglu(gate_up, interleaved=interleaved)[-1, -1] == 60


def test_tiles_and_grids_are_within_ascends_limits(triton_module):
    assert all(rows * columns <= 4096 for rows, columns in triton_module.TILES[2])
    assert all(rows * width <= 2048 and width <= 1024 for rows, width in triton_module.TILES[4])
    for across, down in [(1, 65536), (12, 8192), (70000, 3)]:
        programs = [x * y for _, (x, y) in triton_module.grids(across, down)]
        assert max(programs) <= 65535
        assert sum(programs) == across * down


def test_which_devices_take_triton(torch, monkeypatch):
    def taken():
        for kind in ("cpu", "meta", "cuda", "npu"):
            tensor = Mock(is_cpu=kind == "cpu", is_meta=kind == "meta", is_cuda=kind == "cuda")
            if _dispatch.needs_triton(tensor):
                yield kind

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert [*taken()] == ["npu"]
    monkeypatch.setattr(torch.version, "cuda", None)  # As on ROCm.
    assert [*taken()] == ["cuda", "npu"]


def test_a_missing_triton_is_named(torch, monkeypatch):
    monkeypatch.setattr(_dispatch, "needs_triton", lambda _: True)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match="gate_up is on cpu, where the activations need Triton"):
        switchglu.swiglu(torch.ones(2))


def compile_ahead(module, target, element, backward, interleaved, cubic):
    """Compiles the widest tile as a launch with aligned tensors specializes it."""
    import triton
    from triton.backends.compiler import GPUTarget

    tile_rows, tile_columns = module.choose_tile(int(element[2:]) // 8, 4096, backward)
    constants = {"cubic": cubic, "interleaved": interleaved}
    constants |= {"tile_rows": tile_rows, "tile_columns": tile_columns}
    constants |= {} if backward else {"y_gradient": None}
    names = module.kernel.arg_names
    types = [f"*{element}"] * 3 + ["i32"] * 5 + ["fp32"] * 3
    signature = dict(zip(names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    aligned = ["gate_up", "out", "columns", "width", *["y_gradient"] * backward]
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = triton.compiler.ASTSource(module.kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget(*target)).asm


@pytest.mark.parametrize(
    ("target", "language", "access", "wide"),
    [
        (("cuda", 90, 32), "ptx", r"(?:ld|st)\.global\S*", ".v4.b32"),
        (("hip", "gfx942", 64), "amdgcn", r"(?:global|buffer)_(?:load|store)\S*", "dwordx4"),
    ],
    ids=["sm_90", "gfx942"],
)
@pytest.mark.parametrize("variant", [("bf16", False, False, 0.0), ("fp32", True, True, 0.07)])
def test_triton_compiles_to_128_bit_accesses(
    triton_module, monkeypatch, tmp_path, target, language, access, wide, variant
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    accesses = re.findall(access, compile_ahead(triton_module, target, *variant)[language])
    assert accesses
    assert [each for each in accesses if not each.endswith(wide)] == []
