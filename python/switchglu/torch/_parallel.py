"""One layer's experts, spread over the ranks of a process group.

The ranks' parts of a token are added here, in float32 and in the order of the ranks. A library's
all-reduce adds in an order that depends on the token's place in the buffer.
"""

from __future__ import annotations

import itertools
import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .. import _core
from .._arguments import dtype_name, text
from .._layers import Keywords, load_options
from .._torch_ops import _refusal, _remember_shapes
from ._modules import SwitchGLU

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class ExpertParallel(torch.nn.Module):  # type: ignore[misc]
    """A layer of which each rank holds a share. All ranks make it, and call it, together.

    Args:
        layer: This rank's experts. The shares may differ in size, and follow the ranks' order.
        sharded: Whether each rank brings tokens of its own. Otherwise all bring the same.
        group: The default process group if None.
    """

    def __init__(self, layer: SwitchGLU, *, sharded: bool = False, group: Any = None) -> None:
        super().__init__()
        if not isinstance(layer, SwitchGLU):
            kind = f"{type(layer).__module__}.{type(layer).__name__}"
            raise TypeError(f"layer is a {kind}: expected a switchglu.torch.SwitchGLU")
        self.layer = layer
        self._sharded, self._group = bool(sharded), group
        rank, self._ranks = _place_in(group)

        first = -1 if layer._share is None else layer._share.start
        own = layer.packed.new_tensor(
            [first, layer.num_experts, layer.hidden_size, self._sharded], dtype=torch.int64
        )
        firsts, sizes, hidden, modes = self._gather(own).T.tolist()
        _check_agreed("hidden size", hidden)
        _check_agreed("sharded", [bool(mode) for mode in modes])
        bounds = list(itertools.accumulate(sizes, initial=0))
        for number, (first, expected) in enumerate(zip(firsts, bounds, strict=False)):
            if first not in (-1, expected):
                raise ValueError(
                    f"rank {number}'s experts begin at {first}: expected {expected}, where those "
                    "of the ranks before it end"
                )
        self._first, self._experts = bounds[rank], bounds[-1]
        self._bounds = own.new_tensor(bounds).view(-1, 1, 1)
        # Other ranks' experts fall outside the layer, and so contribute zero.
        self._expert_map = torch.arange(self._experts, device=own.device) - self._first

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        *,
        sharded: bool = False,
        group: Any = None,
        **keywords: Unpack[Keywords],
    ) -> Self:
        """Reads only this rank's even share. The other keywords are those of `SwitchGLU.load`."""
        if keywords.get("experts") is not None:
            raise ValueError("load chooses the experts: for other shares, pass a layer instead")
        rank, ranks = _place_in(group)
        options = load_options(**keywords | {"device": "cpu"})
        checkpoint = _core.Checkpoint(os.fsencode(path))
        experts = checkpoint.spec(text("prefix", prefix), options).num_experts
        if experts < ranks:
            raise ValueError(f"{prefix} has {experts} experts for {ranks} ranks: each needs one")
        keywords["experts"] = range(rank * experts // ranks, (rank + 1) * experts // ranks)
        return cls(SwitchGLU.load(path, prefix, **keywords), sharded=sharded, group=group)

    @property
    def num_experts(self) -> int:
        """E, the experts of all the ranks."""
        return self._experts

    @property
    def experts(self) -> range:
        """The ids of those that `layer` holds."""
        return range(self._first, self._first + self.layer.num_experts)

    def extra_repr(self) -> str:
        return f"experts={self.experts}, num_experts={self.num_experts}, sharded={self._sharded}"

    def get_extra_state(self) -> torch.Tensor:
        """A `state_dict` holds one rank's share, so it records which: first, end and total."""
        return torch.tensor([self.experts.start, self.experts.stop, self.num_experts], device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        """PyTorch calls this before it loads `layer`, which a refusal thus leaves as it was."""
        first, end, total = state.tolist()
        if (range(first, end), total) != (self.experts, self.num_experts):
            raise RuntimeError(
                f"the state_dict holds experts {range(first, end)} of {total}: "
                f"expected this rank's, {self.experts} of {self.num_experts}"
            )

    def forward(self, x: torch.Tensor, indices: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """As the whole layer's call with scores. All three are tensors on the layer's device."""
        try:
            _check(self.layer, x, indices, scores)
        except ValueError:
            if self._sharded:  # The others' input may be good, and they would wait.
                self._exchange(self._bounds.new_full([self._ranks, 3], -1))
            raise
        if torch.is_grad_enabled() and (x.requires_grad or scores.requires_grad):
            return _NoBackward.apply(x, indices, scores, self._run)
        return self._run(x, indices, scores)

    def _run(self, x: torch.Tensor, indices: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._sharded:
            return self._all_reduce(self.layer(x, indices, scores, expert_map=self._expert_map))
        # The bound keeps an id outside [0, E) there when it is narrowed.
        ids = indices.long().clamp(-1, self._experts).int()
        rows = (torch.atleast_2d(part).flatten(0, -2) for part in (x, ids, scores.float()))
        return self._dispatch(*rows).view(x.shape)

    def _all_reduce(self, part: torch.Tensor) -> torch.Tensor:
        """Each rank adds up one slice of the parts, and then all gather the sums."""
        size = part.numel()
        if size == 0:
            return part
        padded = torch.nn.functional.pad(part.flatten(), (0, -size % self._ranks))
        first, *others = self._exchange(padded.view(self._ranks, -1))
        total = first.float()
        for other in others:
            total += other
        return self._gather(total.to(part.dtype)).flatten()[:size].view(part.shape)

    def _dispatch(self, x: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A token goes once to each rank that has any of its experts, and a row comes back."""
        is_wanted = ((ids >= self._bounds[:-1]) & (ids < self._bounds[1:])).any(2)  # [ranks, T]
        sent, received = self._agree(is_wanted.sum(1), _FLOATS.index(x.dtype), ids.shape[1])
        tokens = is_wanted.nonzero()[:, 1]

        # One message costs less than three.
        parts = (x, ids, scores)
        columns = [part[tokens].contiguous().view(torch.uint8) for part in parts]
        message = self._exchange(torch.cat(columns, 1), sent, received)
        pieces = message.split([column.shape[1] for column in columns], 1)
        their_x, their_ids, their_scores = (
            piece.clone(memory_format=torch.contiguous_format).view(part.dtype)
            for piece, part in zip(pieces, parts, strict=True)
        )
        # With the map, the planner would expect most of these tokens to have no expert here.
        answers = self.layer(their_x, their_ids - self._first, their_scores)
        answers = self._exchange(answers, received, sent)

        total = x.new_zeros(x.shape, dtype=torch.float32)
        for places, rows in zip(tokens.split(sent), answers.split(sent), strict=True):
            total[places] += rows
        return total.to(x.dtype)

    def _agree(self, counts: torch.Tensor, dtype: int, top_k: int) -> tuple[list[int], list[int]]:
        """The rows to send to each rank, and to expect from it. A rank with bad input says -1."""
        own = torch.stack([counts, *(torch.full_like(counts, n) for n in (dtype, top_k))], 1)
        sent, received, dtypes, top_ks = torch.cat([own[:, :1], self._exchange(own)], 1).T.tolist()
        if -1 in received:
            raise ValueError(f"rank {received.index(-1)} was given bad input")
        _check_agreed("x's type", [dtype_name(_FLOATS[index]) for index in dtypes])
        _check_agreed("top-k", top_ks)
        return sent, received

    def _exchange(
        self, rows: torch.Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> torch.Tensor:
        """Without counts, each rank gets one row."""
        result = rows.new_empty(self._ranks if received is None else sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows, received, sent, group=self._group)
        return result

    def _gather(self, row: torch.Tensor) -> torch.Tensor:
        result = row.new_empty(self._ranks * len(row))
        dist.all_gather_into_tensor(result, row, group=self._group)
        return result.view(self._ranks, -1)


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    """Autograd does not see through a collective, and would leave the layer out of a gradient."""

    @staticmethod
    def forward(x: torch.Tensor, indices: torch.Tensor, scores: torch.Tensor, run: Any) -> Any:
        return run(x, indices, scores)

    setup_context = staticmethod(_remember_shapes)
    backward = staticmethod(_refusal("torch.ExpertParallel"))


def _place_in(group: Any) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "there is no process group: start with torchrun, and call "
            "torch.distributed.init_process_group first"
        )
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group")
    return rank, dist.get_world_size(group)


def _check(layer: SwitchGLU, x: Any, indices: Any, scores: Any) -> None:
    """Once rows are under way, no rank may refuse them alone."""
    for name, value in {"x": x, "indices": indices, "scores": scores}.items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(f"{name} is a {type(value).__name__}: expected a tensor")
        if value.device != layer.packed.device:
            raise ValueError(f"{name} is on {value.device}: expected {layer.packed.device}")
    if x.dtype not in _FLOATS:
        raise ValueError(f"x is {dtype_name(x.dtype)}: expected float32, float16 or bfloat16")
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise ValueError(f"indices is {dtype_name(indices.dtype)}: expected integers")
    if not scores.is_floating_point():
        raise ValueError(f"scores is {dtype_name(scores.dtype)}: expected floats")
    *tokens, top_k = indices.shape or [0]
    if top_k == 0 or x.shape != (*tokens, layer.hidden_size) or scores.shape != indices.shape:
        raise ValueError(
            f"x, indices and scores have shapes {[*x.shape]}, {[*indices.shape]} and "
            f"{[*scores.shape]}: expected [..., {layer.hidden_size}], [..., k] and [..., k]"
        )


def _check_agreed(what: str, values: list[Any]) -> None:
    if len(set(values)) > 1:
        raise ValueError(f"{what} is {values} on the ranks: expected the same on all")
