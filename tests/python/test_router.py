"""`route`: its order, its ties and its refusals. test_transformers.py has the models' rules."""

import numpy as np
import pytest

from switchglu import RoutingRule, route
from with_torch import torch

RULES = [
    RoutingRule(8),
    RoutingRule(32, normalize=False),
    RoutingRule(6, groups=8, top_groups=3),
    RoutingRule(8, scoring="sigmoid", groups=4, top_groups=2, scale=2.5),
    RoutingRule(1, scoring="sigmoid", normalize=False),
    RoutingRule(6, scoring="sqrt_softplus"),
]


def expected_routes(logits, rule, bias):
    """In float64, and with stable sorts."""
    logits = logits.double()
    scores = {
        "softmax": logits.softmax(-1),
        "sigmoid": logits.sigmoid(),
        "sqrt_softplus": torch.nn.functional.softplus(logits).sqrt(),
    }[rule.scoring]
    ranks = (scores if bias is None else scores + bias).unflatten(-1, (rule.groups, -1))
    worth = ranks.topk(1 if rule.scoring == "softmax" else 2).values.sum(-1)
    places = worth.argsort(descending=True, stable=True).argsort()
    ranks = ranks.masked_fill((places >= rule.top_groups)[..., None], -np.inf).flatten(-2)
    indices = ranks.argsort(descending=True, stable=True)[..., : rule.top_k]
    scores = scores.gather(-1, indices)
    return indices, scores / (scores.sum(-1, True) if rule.normalize else 1) * rule.scale


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("experts", [40, 128, 896, 4096])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_of_equals_the_lower_id_wins(device, rule, experts, dtype):
    torch.manual_seed(0)
    logits = (torch.randint(-12, 9, (3, 11, experts)) / 4).to(getattr(torch, dtype))
    # All negative, so that a rejected group would win if it were given zeros.
    bias = None if rule.scoring == "softmax" else torch.randint(-9, -6, (experts,)) / 2
    indices, scores = route(logits.to(device), rule, None if bias is None else bias.to(device))
    expected = expected_routes(logits, rule, bias)
    assert (indices.dtype, scores.dtype) == (torch.int32, torch.float32)
    assert torch.equal(indices.cpu().long(), expected[0])
    torch.testing.assert_close(scores.cpu().double(), expected[1], rtol=1e-5, atol=0)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_near_ties_break_alike_on_both_devices(gpu, rule):
    torch.manual_seed(0)
    logits = 3 * torch.randn(70000, 1) + 1e-6 * torch.randn(70000, 64)
    bias = None if rule.scoring == "softmax" else (1e-7 * torch.randn(64)).tolist()
    assert torch.equal(route(logits.to(gpu), rule, bias)[0].cpu(), route(logits, rule, bias)[0])


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_rows_that_are_not_finite_still_get_distinct_experts(device, rule):
    torch.manual_seed(0)
    logits = torch.randn(5, 64, device=device)
    clean = route(logits, rule)
    logits[0, 9], logits[1], logits[2], logits[3, ::2] = np.nan, np.nan, -np.inf, np.inf
    indices, scores = route(logits, rule)
    assert all(len({*row} & {*range(64)}) == rule.top_k for row in indices.tolist())
    assert indices[0, 0] == 9
    assert scores[:2, 0].isnan().all()
    assert torch.equal(indices[4], clean[0][4])
    assert torch.equal(scores[4], clean[1][4])


def test_numpy_and_no_tokens():
    indices, scores = route(np.float32([0, 2, -np.inf, 2]), RoutingRule(2))
    assert (indices.tolist(), scores.tolist()) == ([1, 3], [0.5, 0.5])
    assert route(np.empty((0, 4), np.float16), RoutingRule(3))[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("rule", "bias", "message"),
    [
        (RoutingRule(0), None, "top_k is 0"),
        (RoutingRule(-1), None, "top_k is -1"),
        (RoutingRule(9), None, "top_k is 9"),
        (RoutingRule(1.5), None, "top_k is 1.5"),
        (RoutingRule(2, scoring="tanh"), None, "tanh"),
        (RoutingRule(2, groups=3), None, "groups"),
        (RoutingRule(2, groups=2, top_groups=3), None, "top_groups is 3"),
        (RoutingRule(5, groups=2), None, "top_k is 5"),
        (RoutingRule(2, scale=np.nan), None, "scale is nan"),
        (RoutingRule(2), [0.0] * 8, "bias"),
        (RoutingRule(2, scoring="sigmoid"), [0.0] * 7, "bias has shape"),
        (RoutingRule(1, scoring="sigmoid", groups=8), None, "by its best two experts"),
        (2, None, "expected a RoutingRule"),
    ],
)
def test_wrong_argument(rule, bias, message):
    with pytest.raises(ValueError, match=message):
        route(np.zeros((3, 8), np.float32), rule, bias)


def test_the_most_experts():
    assert route(np.arange(4096, dtype=np.float32), RoutingRule(1))[0].tolist() == [4095]
    with pytest.raises(ValueError, match="logits for 4097 experts"):
        route(np.zeros(4097, np.float32), RoutingRule(1))
