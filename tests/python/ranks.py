"""What the ranks of test_parallel.py run: `ranks.py FOLDER RANKS` prints their exit statuses.

Importing PyTorch takes seconds, so one set of forked processes runs every case, and each writes
down what became of them.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from ml_dtypes import bfloat16

import oracle
import samples
from samples import HIDDEN, PREFIX
from switchglu.torch import ExpertParallel, SwitchGLU
from with_torch import to_array, to_tensor, torch

EXPERTS = 7  # No number of ranks here divides it.
# Where a group's ranks are not the world's, a confusion of the two shows.
GROUPS = {"2 ranks": [1, 3], "3 ranks": [0, 2, 3], "4 ranks": [0, 1, 2, 3]}
TIMEOUT = timedelta(seconds=60)
CASES = {}


def make_weights():
    random = np.random.default_rng(1)
    # Rolling the rows makes every expert differ from the others.
    return {
        name: np.stack([np.roll(tensor[e % len(tensor)], e, axis=0) for e in range(EXPERTS)])
        for name, tensor in samples.layer(bias=True).items()
    } | {f"{samples.DOWN}.bias": random.normal(0, 0.5, (EXPERTS, HIDDEN)).astype(np.float32)}


WEIGHTS = make_weights()


class Rank:
    def __init__(self, folder, group, sharded, device="cpu"):
        self.folder, self.group, self.sharded, self.device = folder, group, sharded, device
        self.number, self.count = dist.get_rank(group), dist.get_world_size(group)
        self.whole = SwitchGLU.load(folder, PREFIX, device=device)
        self.layer = self.load()

    def load(self, **keywords):
        settings = {"sharded": self.sharded, "group": self.group, "device": self.device}
        return ExpertParallel.load(self.folder, PREFIX, **settings | keywords)

    def inputs(self, leading=(9,), top_k=3, dtype=np.float32):
        """Sharded ranks get different tokens."""
        arrays = samples.inputs((self.count, *leading), top_k, dtype, experts=EXPERTS)
        return [to_tensor(a[self.number if self.sharded else 0], self.device) for a in arrays]

    def check(self, x, indices, scores, layer=None):
        """Against float64, and against one process."""
        y = (layer or self.layer)(x, indices, scores)
        assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
        ids = to_array(indices)
        is_expert = (ids >= 0) & (ids < EXPERTS)
        chosen = np.where(is_expert, ids, 0), np.where(is_expert, to_array(scores), 0)
        exact = oracle.switch_glu(WEIGHTS, PREFIX, to_array(x), *chosen)
        oracle.assert_close(to_array(y), exact)
        oracle.assert_close(to_array(y), to_array(self.whole(x, indices, scores)).astype(float))
        return y

    def gathered(self, value):
        values = [None] * self.count
        dist.all_gather_object(values, value, group=self.group)
        return values


def case(function):
    CASES[function.__name__] = function
    return function


@case
def shares_cover_the_experts(rank):
    shares = rank.gathered(rank.layer.experts)
    assert [expert for share in shares for expert in share] == [*range(EXPERTS)]
    assert max(map(len, shares)) - min(map(len, shares)) == 1
    assert rank.layer.num_experts == EXPERTS
    assert rank.layer.layer.weight_bytes < rank.whole.weight_bytes * 0.6


@case
def only_the_share_is_read(rank):
    """Scales that are NaN are refused wherever they are seen."""
    is_foreign = ~np.isin(np.arange(EXPERTS), rank.layer.experts)
    weights = {name: tensor.copy() for name, tensor in WEIGHTS.items()}
    for module in (samples.GATE, samples.UP, samples.DOWN):
        weights[f"{module}.scales"][is_foreign] = np.nan
    path = samples.write_file(rank.folder / f"{dist.get_rank()}.safetensors", weights)
    layer = ExpertParallel.load(path, PREFIX, sharded=rank.sharded, group=rank.group)
    rank.check(*rank.inputs(), layer=layer)
    with pytest.raises(ValueError, match="scales"):
        SwitchGLU.load(path, PREFIX)


@case
def types_and_shapes(rank):
    for dtype in (np.float32, np.float16, bfloat16):
        for leading in [(), (0,), (1,), (2, 35)]:
            x, indices, scores = rank.inputs(leading, dtype=dtype)
            rank.check(x, indices, scores)
    rank.check(x, indices.to(torch.uint8), scores.to(x.dtype))
    rank.check(x.transpose(0, 1), indices.transpose(0, 1), scores.transpose(0, 1))
    rank.check(*rank.inputs(top_k=1))
    rank.check(*rank.inputs(top_k=32))


@case
def shares_of_ones_own_choosing(rank):
    last = EXPERTS if rank.number == rank.count - 1 else rank.number + 1
    share = SwitchGLU.from_weights(WEIGHTS, PREFIX, experts=range(rank.number, last))
    layer = ExpertParallel(share, sharded=rank.sharded, group=rank.group)
    assert layer.experts == range(rank.number, last)
    rank.check(*rank.inputs(), layer=layer)
    same = SwitchGLU.from_weights(WEIGHTS, PREFIX, experts=range(2))
    with pytest.raises(ValueError, match="rank 1's experts begin at 0: expected 2"):
        ExpertParallel(same, sharded=rank.sharded, group=rank.group)


@case
def keywords_override_the_configuration(rank):
    folder = rank.folder / f"gelu-{dist.get_rank()}"
    folder.mkdir(exist_ok=True)
    samples.write_model(folder, WEIGHTS, hidden_act="gelu")
    settings = {"sharded": rank.sharded, "group": rank.group}
    rank.check(*rank.inputs(), ExpertParallel.load(folder, PREFIX, activation="swiglu", **settings))


@case
def a_state_dict_loads_only_into_its_own_share(rank):
    arguments, state = rank.inputs(), rank.layer.state_dict()
    flipped = {name: tensor[::-1] for name, tensor in WEIGHTS.items()}
    share = SwitchGLU.from_weights(flipped, PREFIX, experts=rank.layer.experts)
    layer = ExpertParallel(share, sharded=rank.sharded, group=rank.group)
    before = layer(*arguments)
    with pytest.raises(RuntimeError, match=r"holds experts range.*expected this rank's"):
        layer.load_state_dict(rank.gathered(state)[rank.number - 1])
    assert torch.equal(layer(*arguments), before)
    layer.load_state_dict(state)
    assert torch.equal(layer(*arguments), rank.layer(*arguments))
    assert not torch.equal(layer(*arguments), before)


@case
def a_rank_is_sent_no_token(rank):
    x, indices, scores = rank.inputs()
    for expert in (0, EXPERTS - 1):
        rank.check(x, torch.full_like(indices, expert), scores)


@case
def ranks_bring_none_or_many(rank):
    tokens = [0, 150, 1, 0][rank.number] if rank.sharded else 150
    rank.check(*(part[:tokens] for part in rank.inputs((150,))))


@case
def ids_that_are_no_experts(rank):
    x, indices, scores = rank.inputs()
    indices[:, 1] = torch.tensor([-1, EXPERTS, -2, 4096, 2**32, 2**32 + 5, -(2**63), 2**63 - 1, 8])
    indices[4] = -1
    scores[:, 1] = torch.nan
    assert not rank.check(x, indices, scores)[4].any()
    assert not rank.check(x, torch.full_like(indices, EXPERTS), scores).any()


@case
def nan_stays_in_its_row(rank):
    x, indices, scores = rank.inputs()
    x[2, 0] = torch.nan
    is_nan = rank.layer(x, indices, scores).isnan().any(1)
    assert is_nan.tolist() == [token == 2 for token in range(9)]


@case
def bits_do_not_depend_on_the_place(rank):
    x, indices, scores = rank.inputs((61,), top_k=6)
    y = rank.layer(x, indices, scores)
    reordered = rank.layer(x.flip(0), indices.flip(0), scores.flip(0))
    assert torch.equal(rank.layer(x, indices, scores), y)
    assert torch.equal(reordered.flip(0), y)
    if not rank.sharded:
        assert len(set(rank.gathered(to_array(y).tobytes()))) == 1


@case
def batch_invariance(rank):
    """Alone or among others, and on either route."""
    layer = rank.load(batch_invariant=True)
    other_route = rank.load(batch_invariant=True, sharded=not rank.sharded)
    arguments = [to_tensor(a, rank.device) for a in samples.inputs((61,), 6, experts=EXPERTS)]
    y = layer(*arguments)
    alone = layer(*(part[40:41] for part in arguments))
    assert torch.equal(other_route(*arguments), y)
    assert torch.equal(alone, y[40:41])


@case
def parts_are_added_in_float32(rank):
    """In bfloat16, half of the last place would be lost each time that it was added."""
    tensors = {name: np.zeros_like(tensor[:1]) for name, tensor in WEIGHTS.items()}
    tensors[f"{samples.DOWN}.bias"] += 1 if rank.number == 0 else 2**-8
    share = SwitchGLU.from_weights(tensors, PREFIX)
    layer = ExpertParallel(share, sharded=rank.sharded, group=rank.group)
    indices = torch.arange(rank.count)
    y = layer(torch.ones(HIDDEN, dtype=torch.bfloat16), indices, torch.ones(rank.count))
    assert set(y.tolist()) == {float(bfloat16(1 + (rank.count - 1) * 2**-8))}


@case
def a_gradient_is_refused(rank):
    x, indices, scores = rank.inputs()
    y = rank.layer(x.requires_grad_(), indices, scores)
    assert torch.equal(y, rank.layer(x.detach(), indices, scores))
    with pytest.raises(RuntimeError, match="ExpertParallel has no backward pass"):
        (x + y).sum().backward()


@case
def bad_input_is_an_error_on_every_rank(rank):
    x, indices, scores = good = rank.inputs()
    is_at_fault = rank.number == 1 or not rank.sharded
    for bad, message in [
        ((x[:, 1:], indices, scores), r"shapes \[9, 127\]"),
        ((x, indices[1:], scores[1:]), r"\[8, 3\]: expected"),
        ((x, indices, scores[:, 1:]), r"\[9, 2\]: expected"),
        ((x, indices[:, :0], scores[:, :0]), r"\[9, 0\]: expected"),
        ((x.double(), indices, scores), "x is float64"),
        ((x, scores, scores), "indices is float32"),
        ((x, indices, None), "scores is a NoneType"),
        ((x.to("meta"), indices, scores), "x is on meta"),
    ]:
        with pytest.raises(ValueError, match=message if is_at_fault else "rank 1 was given bad"):
            rank.layer(*(bad if is_at_fault else good))
    x, indices, scores = rank.inputs(top_k=33)
    with pytest.raises(ValueError, match="top_k is 33"):
        rank.layer(x, indices * 0, scores)  # Only the first rank is sent anything.
    rank.check(*good)


@case
def ranks_that_disagree(rank):
    with pytest.raises(ValueError, match=r"sharded is \[True, False.* on the ranks"):
        rank.load(sharded=rank.number == 0)
    if rank.sharded:
        with pytest.raises(ValueError, match=r"top-k is \[1, 2"):
            rank.layer(*rank.inputs(top_k=1 + rank.number))
        with pytest.raises(ValueError, match=r"x's type is \['bfloat16', 'float16'"):
            rank.layer(*rank.inputs(dtype=np.float16 if rank.number else bfloat16))
    rank.check(*rank.inputs())


@case
def more_ranks_than_experts(rank):
    with pytest.raises(ValueError, match=f"has 1 experts for {rank.count} ranks"):
        ExpertParallel.load(rank.folder / "one", PREFIX, group=rank.group)


def name_of(case, group, sharded):
    return f"{case}, {group}, {'sharded' if sharded else 'replicated'}"


def outcome(function, *arguments):
    try:
        function(*arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "passed"


def outside(folder, group):
    with pytest.raises(ValueError, match="is not in the group"):
        ExpertParallel.load(folder, PREFIX, group=group)


def abandoned(rank, message):
    with pytest.raises(RuntimeError, match=message):
        rank.layer(*rank.inputs())


def run(folder, number, count):
    address = f"file://{folder}/rendezvous"
    dist.init_process_group("gloo", address, TIMEOUT, count, number)
    outcomes = {}
    for label, members in GROUPS.items():
        group = None if len(members) == count else dist.new_group(members, TIMEOUT)
        if number not in members:
            outcomes[f"outside, {label}"] = outcome(outside, folder, group)
            continue
        for sharded in (False, True):
            rank = Rank(folder, group, sharded)
            for name, function in CASES.items():
                outcomes[name_of(name, label, sharded)] = outcome(function, rank)

    # A failure ends a group, so each has its own. All first show that they work.
    stalling, dying = ([Rank(folder, dist.new_group(), s) for s in (False, True)] for _ in range(2))
    for rank in stalling + dying:
        rank.check(*rank.inputs())
    if number == count - 1:
        while len([*folder.glob("gave-up-*")]) < count - 1:
            time.sleep(0.05)
        (folder / f"{number}.json").write_text(json.dumps(outcomes))
        os.kill(os.getpid(), signal.SIGKILL)
    for rank in stalling:
        rank.group.set_timeout(timedelta(seconds=0.5))
        outcomes[name_of("stalls", "4 ranks", rank.sharded)] = outcome(
            abandoned, rank, "Timed out|closed"
        )
    (folder / f"gave-up-{number}").touch()
    # These groups wait for half an hour, so only noticing the death ends the call.
    for rank in dying:
        outcomes[name_of("dies", "4 ranks", rank.sharded)] = outcome(
            abandoned, rank, "closed|reset|Broken pipe"
        )
    (folder / f"{number}.json").write_text(json.dumps(outcomes))


def main(folder, count):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run, args=(folder, number, count)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print([process.exitcode for process in processes])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
