"""A layer that holds only a range of its experts."""

import re

import numpy as np
import pytest

import samples
from samples import BLOCK, DOWN, EXPERTS, GATE, PREFIX, UP
from switchglu import MoeBlock, RoutingRule, SwitchGLU

PLAIN = samples.layer(mode="none")
LAYOUTS = {
    "stacked": samples.layer(bias=True),
    "unstacked": samples.unstacked(samples.layer(bias=True)),
    "global-scales": samples.layer(mode="nvfp4", group_size=16)
    | {f"{DOWN}.global_scale": np.float32([100, 200, 400, 800])},
    "joint": {
        f"{BLOCK}.experts.gate_up_proj": np.hstack([PLAIN[f"{n}.weight"] for n in (GATE, UP)]),
        f"{BLOCK}.experts.down_proj": PLAIN[f"{DOWN}.weight"],
    },
}
LAYOUTS["transposed"] = {name: stack.swapaxes(1, 2) for name, stack in LAYOUTS["joint"].items()}


@pytest.mark.parametrize("share", [range(1), range(1, 3), range(3, 4), range(4)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_share_gives_its_experts_rows(layout, share, tmp_path):
    folder = samples.write_model(tmp_path, LAYOUTS[layout], model_type="qwen3_moe")
    whole, part = (SwitchGLU.load(folder, PREFIX, experts=which) for which in (None, share))
    assert part.num_experts == len(share)
    assert part.weight_bytes * EXPERTS == pytest.approx(whole.weight_bytes * len(share), rel=0.05)

    x, indices, _ = samples.inputs((20,))
    expected = whole(x, np.where(np.isin(indices, share), indices, -1))
    assert expected.any()
    np.testing.assert_array_equal(part(x, indices - share.start), expected)


def test_the_others_values_are_not_read():
    weights = samples.layer()
    weights[f"{UP}.scales"][3, 0, 0] = np.nan
    assert SwitchGLU.from_weights(weights, PREFIX, experts=range(3)).num_experts == 3
    with pytest.raises(ValueError, match=f"{UP}.scales"):
        SwitchGLU.from_weights(weights, PREFIX, experts=range(2, 4))


@pytest.mark.parametrize("layout", ["stacked", "unstacked"])
@pytest.mark.parametrize(
    ("share", "message"),
    [
        (range(5), "from 0 up to 5: expected at least one of the 4"),
        (range(-1, 2), "from -1 up to 2"),
        (range(2, 2), "from 2 up to 2"),
        (range(0, 4, 2), "expected a range with a step of 1"),
        ([0, 1], "expected a range"),
        (range(2**70), "experts"),
    ],
)
def test_a_range_that_is_not_among_the_experts(layout, share, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        SwitchGLU.from_weights(LAYOUTS[layout], PREFIX, experts=share)


def test_a_block_takes_no_range():
    weights, rule = samples.block(), RoutingRule(top_k=2)
    assert MoeBlock.from_weights(weights, BLOCK, rule).num_experts == EXPERTS
    with pytest.raises(ValueError, match="only a layer takes a range"):
        MoeBlock.from_weights(weights, BLOCK, rule, experts=range(2))
