"""`torch.ops.switchglu` and the modules: opcheck, torch.compile, gradients, streams and graphs."""

import copy
import io
import subprocess
import sys
from functools import partial

import pytest
from ml_dtypes import bfloat16

import samples
import switchglu
from samples import BLOCK, HIDDEN, PREFIX, WIDTH
from with_torch import to_tensor, torch

modules = pytest.importorskip("switchglu.torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
ops = torch.ops.switchglu
RULE = switchglu.RoutingRule(2)
WEIGHTS = samples.block(shared_width=96)


class Everything(torch.nn.Module):
    """Each step is named after the operator that it comes down to."""

    def __init__(self, device):
        super().__init__()
        self.layer = modules.SwitchGLU.from_weights(WEIGHTS, PREFIX, device=device)
        self.block = modules.MoeBlock.from_weights(WEIGHTS, BLOCK, RULE, device=device)
        parts = ("weight", "scales", "biases")
        self.gate = [to_tensor(WEIGHTS[f"{samples.GATE}.{part}"], device) for part in parts]

    def forward(self, x):
        indices, scores = switchglu.route(x[:, :4], RULE)
        rows, experts, inv_order = switchglu.gather_sort(x[:, None, None], indices)
        up = switchglu.gather_qmm(rows, *self.gate, rhs_indices=experts)
        hidden = switchglu.fused_gate_qmv_silu_mul(rows, *self.gate, experts, up)
        return {
            "gated_activation": switchglu.clipped_swiglu(x),
            "route": scores,
            "gather_sort": rows,
            "gather_qmm": up,
            "fused_gate_qmv_silu_mul": hidden,
            "scatter_unsort": switchglu.scatter_unsort(hidden, inv_order, indices.shape),
            "quantize": switchglu.quantize(x)[1],
            "dequantize": switchglu.dequantize(*switchglu.quantize(x, bits=3), bits=3),
            "switch_glu": self.layer(x, indices, scores),
            "moe_block": self.block(x),
            "moe_block_route": self.block.route(x)[1],
        }


def tokens(device, count=5):
    return to_tensor(samples.inputs((count,), dtype=bfloat16)[0], device)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_opcheck(device):
    model, x = Everything(device), tokens(device)
    layer, block = (
        (model.layer.packed, model.layer.layout),
        (model.block.packed, model.block.layout),
    )
    indices, scores = ops.route(x[:, :4], None, 2)
    up = x.new_ones(5, 2, 1, WIDTH)
    for operator, *arguments in [
        (ops.clamped_swiglu, x, 3.0),
        (ops.gather_qmm, x[:, None, None], *model.gate, None, indices),
        (ops.gather_qmm, x, *model.gate),
        (ops.fused_gate_qmv_silu_mul, x[:, None, None], *model.gate, indices, up),
        (ops.gather_sort, x[:, None, None], indices.short()),
        (ops.scatter_unsort, x, indices),
        (ops.quantize, x),
        (ops.quantize, x, None, None, "nvfp4", 9.0),
        (ops.quantize, x, None, None, "fp8"),
        (ops.dequantize, *model.gate, 32, 4, "affine", None, "float16"),
        (ops.route, x, x[0], 3, "sigmoid", False, 4, 2, 2.5),
        (ops.switch_glu, x, indices, scores, *layer),
        (ops.switch_glu, x, indices, None, *layer),
        (ops.moe_block, x, *block),
        (ops.moe_block_route, x, *block),
    ]:
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_any_number_of_tokens(device, backend):
    model = Everything(device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    first = tokens(device)
    torch._dynamo.mark_dynamic(first, 0)
    assert_same(compiled(first), model(first))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(tokens(device, 70)), model(tokens(device, 70)))


def test_the_modules_compute_what_the_plain_classes_do(device):
    model, x = Everything(device), tokens(device)
    block = switchglu.MoeBlock.from_weights(WEIGHTS, BLOCK, RULE, device=device)
    layer = switchglu.SwitchGLU.from_weights(WEIGHTS, PREFIX, device=device)
    assert_same(model.block(x), block(x))
    assert_same(model.layer(x, [[0, 3]] * 5), layer(x, [[0, 3]] * 5))
    assert model.block.plan(5) == block.plan(5)
    assert repr(model.layer) == repr(layer)
    assert model.layer.packed.numel() == layer.weight_bytes


def test_asking_for_a_gradient_names_the_operator(device):
    x = tokens(device).requires_grad_()
    results = Everything(device)(x)
    results.pop("gated_activation").sum().backward()
    assert x.grad.any()
    for name, y in results.items():
        with pytest.raises(RuntimeError, match=f"switchglu.{name} has no backward pass"):
            y.sum().backward()


def test_a_compiled_call_refuses_only_when_asked():
    block, x = Everything("cpu").block, tokens("cpu").requires_grad_()
    y = torch.compile(block, fullgraph=True, backend="aot_eager")(x)
    assert_same(y, block(x))
    with pytest.raises(RuntimeError, match="moe_block has no backward pass"):
        y.sum().backward()


def test_a_module_is_copied_and_cast_but_not_moved(device):
    block, x = Everything(device).block, tokens(device)
    expected, twin = block(x), copy.deepcopy(block).half().to_empty(device=device)
    block.packed.zero_()
    assert_same(twin(x), expected)
    with pytest.raises(ValueError, match="cannot move to meta"):
        twin.to("meta")
    with pytest.raises(ValueError, match="packed has 64 bytes"):
        ops.moe_block(x, twin.packed[:64], twin.layout)
    with pytest.raises(ValueError, match="no module of this process has the layout"):
        ops.moe_block(x, twin.packed, "other")


def test_properties_can_be_compiled():
    block, x = Everything("cpu").block, tokens("cpu")

    def forward(x):
        return switchglu.route(block(x.view(-1, block.hidden_size)), block.rule)

    assert_same(torch.compile(forward, fullgraph=True, backend="eager")(x[None]), forward(x))


def test_an_exported_program_runs_after_saving():
    block, x, file = Everything("cpu").block, tokens("cpu"), io.BytesIO()
    torch.export.save(torch.export.export(block, (x,)), file)
    assert_same(torch.export.load(file).module()(x), block(x))
    shifted = torch.cat([block.packed[:16], block.packed])[16:]
    assert_same(ops.moe_block(x, shifted, block.layout), block(x))


def test_nothing_escapes_a_tracer_or_loses_a_tangent():
    module, x = Everything("cpu").block, tokens("cpu")
    assert_same(make_fx(module)(x)(2 * x), module(2 * x))
    plain = switchglu.MoeBlock.from_weights(WEIGHTS, BLOCK, RULE)
    with pytest.raises(ValueError, match=r"use switchglu\.torch"):
        make_fx(lambda x: plain(x))(x)
    for function in (module, switchglu.swiglu):
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))


def test_a_graph_replays_on_new_tokens(gpu):
    model, x = Everything(gpu), tokens(gpu)
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # It fails on any launch outside the current stream.
        results = model(x)
    before = model.block.route(x)[0]
    x.normal_()
    graph.replay()
    assert not torch.equal(model.block.route(x)[0], before)
    assert_same(results, model(x))


def test_a_short_call_keeps_its_workspace_only_on_the_default_stream(gpu):
    block = modules.MoeBlock.from_weights(WEIGHTS, BLOCK, RULE, device=gpu)
    x = tokens(gpu)

    def allocations():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        y = block(x)
        torch.cuda.synchronize()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before, y

    allocations()
    count, y = allocations()
    with torch.cuda.stream(torch.cuda.Stream()):
        other_count, other_y = allocations()
    assert (count, other_count) == (1, 2)
    assert torch.equal(y, other_y)


def test_all_memory_is_pytorchs(gpu):
    start = torch.cuda.memory_allocated()
    block = modules.MoeBlock.from_weights(WEIGHTS, BLOCK, RULE, device=gpu)
    assert torch.cuda.memory_allocated() - start >= block.weight_bytes
    x = torch.ones(4096, HIDDEN, device=gpu)
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    block(x)
    assert torch.cuda.max_memory_allocated() - start >= x.nbytes + block.plan(4096).workspace_bytes
    assert torch.cuda.memory_allocated() == start


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_both_devices_quantize_to_the_same_bits(gpu, mode, dtype):
    torch.manual_seed(0)
    w = (torch.randn(700, 384) * torch.logspace(-4, 2, 700)[:, None]).to(getattr(torch, dtype))
    w[0] = 0
    for bits in (2, 3, 4, 5, 6, 8) if mode == "affine" else (None,):
        quantize = partial(switchglu.quantize, bits=bits, mode=mode)
        dequantize = partial(switchglu.dequantize, bits=bits, mode=mode, dtype=dtype)
        theirs, ours = quantize(w), quantize(w.to(gpu))
        assert_same([part.cpu() for part in ours], theirs)
        assert_same(dequantize(*ours).cpu(), dequantize(*theirs))
    w[1, 0] = torch.inf
    assert dequantize(*quantize(w.to(gpu))).isnan().any(-1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize(("name", "imported"), [("switchglu", False), ("switchglu.torch", True)])
def test_pytorch_is_imported_only_on_request(name, imported):
    program = f"import sys, {name}; assert ('torch' in sys.modules) is {imported}"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
