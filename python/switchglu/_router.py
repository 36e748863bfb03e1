"""From logits to experts and their scores."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar

from ._arguments import whole
from ._dispatch import call

Array = TypeVar("Array")
RuleFields = tuple[int, str, bool, int, int, float]


@dataclass(frozen=True)
class RoutingRule:
    """How a token's logits become its experts and their scores.

    Attributes:
        top_k: How many experts a token goes to.
        scoring: The function that makes scores of logits.
        normalize: Divides the chosen scores by their sum. Softmax is then the same as one over the
            top k alone.
        groups: The experts form so many equal runs. One is as good as its best expert under
            softmax, and otherwise as the sum of its best two.
        top_groups: Experts are chosen from so many of the best groups.
        scale: Multiplies the scores last.
    """

    top_k: int
    _: KW_ONLY
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


def route(logits: Array, rule: RoutingRule, bias: Any = None) -> tuple[Array, Array]:
    """Chooses experts in one kernel.

    The same logits give the same ids on every device: of equals the lower id wins, and NaN beats
    any number.

    Args:
        logits: [..., E] of float32, float16 or bfloat16.
        bias: [E], added to the scores only to choose. Not for softmax.

    Returns:
        Indices of int32 and scores of float32, both [..., top_k] with the best first.
    """
    indices, scores = call("route", logits, bias, *fields_of(rule))
    return indices, scores


def fields_of(rule: RoutingRule) -> RuleFields:
    if not isinstance(rule, RoutingRule):
        raise ValueError(f"rule is {rule!r}: expected a RoutingRule")
    return (
        whole("top_k", rule.top_k),
        str(rule.scoring),
        bool(rule.normalize),
        whole("groups", rule.groups),
        whole("top_groups", rule.top_groups),
        float(rule.scale),
    )
