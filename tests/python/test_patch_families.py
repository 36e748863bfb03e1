"""`patch` on the experts module of every family on transformers' experts interface."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import switchglu
import tiny_models as tiny
from tiny_models import transformers
from with_torch import torch

pytestmark = pytest.mark.filterwarnings("error:switchglu")

EXPERTS, HIDDEN, WIDTH, LIMIT = 4, 64, 48, 2.0
DECORATED = re.compile(r"^@use_experts_implementation[^\n]*\n(?:[@ )].*\n)*class (\w+)", re.M)
CLASSES = {
    name: f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in DECORATED.findall(path.read_text())
}
DECLINED = {
    "ErgoExperts": "no gate projection",
    "Inkling2Experts": "its activation, Inkling2Experts._apply_gate, is not",
    "Inkling2LoopExperts": "its activation, Inkling2LoopExperts._apply_gate, is not",
    "MuseSparkExperts": "has_post_expert_norm set",
    "NemotronHExperts": "no gate projection",
}


class Config:
    """Answers for any family's names of the sizes."""

    _experts_implementation = property(
        lambda self: vars(self).get("_experts_implementation_internal", "eager")
    )
    swiglu_limit, swiglu_alpha, swiglu_limits, moe_latent_size = LIMIT, 1.3, None, None

    def __getattr__(self, name):
        for pattern, value in [
            (r"per_tok|top_?k|moe_k", 2),
            (r"_act", "silu"),
            (r"intermediate|ffn|expert_dim", WIDTH),
            (r"experts", EXPERTS),
            (r"hidden|d_model", HIDDEN),
            (r"eps|cap|beta", 1.0),
        ]:
            if re.search(pattern, name):
                return value
        raise AttributeError(name)


def experts_of(name):
    kind = getattr(importlib.import_module(CLASSES[name]), name)
    _, *parameters = inspect.signature(kind).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty]
    experts = kind(Config(), *(0 if "idx" in p else getattr(Config(), p) for p in required))
    torch.manual_seed(0)
    for weight in experts.parameters():
        weight.data.normal_(0, 0.1)
    return experts


@pytest.mark.parametrize("name", CLASSES)
@torch.no_grad()
def test_a_family_keeps_its_results_or_is_left_for_a_true_reason(name):
    experts = experts_of(name)
    if name in DECLINED:
        assert DECLINED[name] in switchglu.can_fuse(experts).reason
        return
    # The tokens are large enough to reach any clamp.
    arguments = (
        8 * torch.randn(9, HIDDEN),
        torch.rand(9, EXPERTS).argsort()[:, :2],
        torch.rand(9, 2),
    )
    expected, state = experts(*arguments), experts.state_dict()
    assert switchglu.patch(experts) == 1
    tiny.assert_close(experts(*arguments), expected)
    torch.testing.assert_close(experts.state_dict(), state, rtol=0, atol=0)


@pytest.mark.skipif("Step3p7Experts" not in CLASSES, reason="needs a newer transformers")
def test_a_clamp_after_the_activation_is_left():
    experts = experts_of("Step3p7Experts")
    assert switchglu.can_fuse(experts)
    experts.limit = LIMIT
    assert "clamps the gate after the activation" in switchglu.can_fuse(experts).reason
