"""The gated activations, against NumPy and against PyTorch's autograd in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import oracle
import switchglu

NAMES = ["swiglu", "geglu", "clipped_swiglu", "clamped_swiglu"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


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


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_numpy_of_any_strides(name, dtype):
    gate_up = np.random.default_rng(0).normal(0, 6, (74, 2, 3)).astype(dtype).T
    y = getattr(switchglu, name)(gate_up)
    assert (type(y), y.dtype, y.shape) == (np.ndarray, dtype, (3, 2, 37))
    expected = oracle.activate(*np.split(gate_up.astype(np.float64), 2, -1), name)
    bound = oracle.BOUNDS[np.dtype(dtype).name]
    assert np.linalg.norm(y.astype(np.float64) - expected) < bound * np.linalg.norm(expected)


def test_alpha_and_limit():
    gate_up = np.array([20, -20], np.float32)
    y = switchglu.clipped_swiglu(gate_up, swiglu_alpha=0.5, swiglu_limit=3)
    assert y == pytest.approx([3 / (1 + np.exp(-1.5)) * (-3 + 1)])
    y = switchglu.clamped_swiglu(gate_up, swiglu_limit=3)
    assert y == pytest.approx([3 / (1 + np.exp(-3)) * -3])


@pytest.mark.parametrize(("shape", "expected"), [((0, 8), (0, 4)), ((3, 0), (3, 0))])
def test_empty(shape, expected):
    assert switchglu.swiglu(np.empty(shape, np.float16)).shape == expected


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
def test_wrong_argument(gate_up, options, message):
    with pytest.raises(ValueError, match=message):
        switchglu.clipped_swiglu(gate_up, **options)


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


def test_a_second_derivative_is_refused(torch):
    gate_up = torch.randn(8, requires_grad=True)
    (gradient,) = torch.autograd.grad(switchglu.swiglu(gate_up).sum(), gate_up, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()
