"""Calls on PyTorch tensors, on the CPU and on a GPU."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import oracle
from samples import PREFIX, assert_computes, inputs
from switchglu import SwitchGLU
from with_torch import to_array, to_tensor, torch

needs_gpu = pytest.mark.usefixtures("gpu")


@pytest.fixture
def placed(weights, device):
    return SwitchGLU.from_weights(weights, PREFIX, device=device)


@pytest.fixture
def on_gpu(weights, gpu):
    return SwitchGLU.from_weights(weights, PREFIX, device=gpu)


def tensors(device, *shape, **options):
    return [to_tensor(array, device) for array in inputs(*shape, **options)]


def assert_right(y, weights, *arguments):
    expected = oracle.switch_glu(weights, PREFIX, *map(to_array, arguments))
    oracle.assert_close(to_array(y), expected)


@pytest.mark.parametrize("top_k", [1, 2])
def test_a_negation_that_pytorch_has_put_off(placed, weights, device, top_k):
    x, indices, scores = tensors(device, (1,))
    indices, scores = indices[:, :top_k], scores[:, :top_k]
    negated = torch.complex(scores, scores).conj().imag
    assert negated.is_neg()
    assert_right(placed(x, indices, negated), weights, x, indices, -scores)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("leading", [(), (0,), (2, 35)])
def test_result_is_like_x(placed, weights, device, dtype, leading):
    x, indices, scores = tensors(device, leading, dtype=dtype)
    for arguments in [(x, indices, scores), (x, indices, scores.to(x.dtype)), (x, indices)]:
        y = placed(*arguments)
        assert (y.dtype, y.device) == (x.dtype, x.device)
        assert_right(y, weights, *arguments)
    assert placed.plan(1, 2, x.dtype) == placed.plan(1, 2, dtype)


def test_layouts_and_conversions(placed, device):
    x, indices, scores = tensors(device)
    expected = placed(x, indices, scores)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for arguments in [
        (x.T.contiguous().T, indices.T.contiguous().T, scores.T.contiguous().T),
        (shifted, indices.to(torch.int16), scores.double()),
        (x, indices.tolist(), scores.tolist()),
        (x, to_array(indices), to_array(scores)),
    ]:
        assert torch.equal(placed(*arguments), expected)


def test_weights_on_any_device(weights, device):
    state = {name: to_tensor(array, device) for name, array in weights.items()}
    state = {
        name: torch.nn.Parameter(tensor) if tensor.is_floating_point() else tensor
        for name, tensor in state.items()
    }
    assert_computes(SwitchGLU.from_weights(state, PREFIX), weights)
    arguments = tensors(device)
    for mixed in (state, state | {name: weights[name] for name in weights if "scales" in name}):
        layer = SwitchGLU.from_weights(mixed, PREFIX, device=device)
        assert_right(layer(*arguments), weights, *arguments)


@pytest.mark.parametrize(("position", "name"), [(0, "x"), (2, "scores")])
def test_gradient_is_never_dropped_silently(placed, weights, device, position, name):
    arguments = tensors(device)
    arguments[position].requires_grad_()
    with pytest.raises(ValueError, match=f"{name} requires grad"):
        placed(*arguments)
    with torch.no_grad():
        y = placed(*arguments)
    assert_right(y, weights, *tensors(device))


def test_calls_between_pytorchs_own_parallel_work_keep_their_bits(layer):
    arguments = tensors("cpu", (300,), dtype=bfloat16)
    expected, square, before = (
        layer(*arguments),
        torch.ones(256, 256).bfloat16(),
        torch.get_num_threads(),
    )
    try:
        for threads in (1, 3, before):
            torch.set_num_threads(threads)
            assert (square @ square == 256).all()
            assert torch.equal(layer(*arguments), expected)
    finally:
        torch.set_num_threads(before)


def test_numpy_x_with_tensor_routing(layer):
    _, indices, scores = tensors("cpu")
    assert np.array_equal(layer(inputs()[0], indices, scores), layer(*inputs()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.double(), "x is float64"),
        (lambda x: x.to("meta"), "x is on meta"),
        (lambda x: x.to_sparse(), "x is sparse"),
    ],
)
def test_wrong_tensor(layer, change, message):
    x, indices, scores = tensors("cpu")
    with pytest.raises(ValueError, match=message):
        layer(change(x), indices, scores)


@needs_gpu
def test_devices_must_agree(layer, on_gpu):
    x, indices, scores = tensors("cuda")
    with pytest.raises(ValueError, match="x is on cpu, but the layer is on cuda:0"):
        on_gpu(*inputs())
    with pytest.raises(ValueError, match="indices is on cpu"):
        on_gpu(x, indices.cpu(), scores)
    with pytest.raises(ValueError, match="x is on cuda:0, but the layer is on cpu"):
        layer(x, indices, scores)


@needs_gpu
def test_call_queues_on_the_current_stream_without_waiting(on_gpu, weights):
    x, indices, scores = tensors("cuda")
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A kernel's first launch, and a stream's first allocation, may wait for the device.
        on_gpu(late.copy_(x).zero_(), indices, scores)
        torch.cuda._sleep(10**9)
        y = on_gpu(late.copy_(x), indices, scores)
    assert not stream.query()
    stream.synchronize()
    assert_right(y, weights, x, indices, scores)


@needs_gpu
def test_two_streams_share_a_layer(on_gpu):
    batches = [tensors("cuda", (tokens,), dtype=bfloat16) for tokens in (1, 300)]
    expected = [on_gpu(*batch) for batch in batches]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = []
    for turn in range(100):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(on_gpu(*batches[turn % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[turn % 2]) for turn, y in enumerate(results))


@needs_gpu
def test_graph_replays_with_new_routing_after_a_larger_call(on_gpu, weights):
    x, indices, scores = tensors("cuda", (1,), dtype=bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = on_gpu(x, indices, scores)
    on_gpu(*tensors("cuda", (4096,), dtype=bfloat16))
    for routing in ([[0, 1]], [[3, 3]]):
        indices.copy_(torch.tensor(routing))
        graph.replay()
        assert_right(y, weights, x, indices, scores)
