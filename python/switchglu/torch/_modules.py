"""The layer and the block as `nn.Module`s, with their buffers, `state_dict` and pickle."""

from __future__ import annotations

import copy
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from .. import _core, _layers
from .._layers import Keywords, Loaded, load_options
from ..ops import call

if TYPE_CHECKING:
    from typing_extensions import Self

Tensors: TypeAlias = dict[str, torch.Tensor]


def check_stays(fn: Callable[[torch.Tensor], torch.Tensor], device: object) -> None:
    """Refuses what `Module._apply` is given if it would move a tensor off `device`."""
    probe = torch.empty(0, dtype=torch.uint8, device=device)
    if (target := fn(probe).device) != probe.device:
        raise ValueError(
            f"the weights are packed for {device}, and cannot move to {target}: "
            "choose the device when loading them"
        )


def resolve_device(device: object) -> str:
    """As in PyTorch, a number is a GPU and "cuda" is the current one."""
    if str(device) == "cuda" and torch.cuda.is_available():
        device = torch.cuda.current_device()
    return f"cuda:{device}" if isinstance(device, int) else str(device)


def _allocate_in_torch(options: _core.LoadOptions) -> list[torch.Tensor]:
    """Makes loading take its buffer from PyTorch, and returns the list that it will be put in."""
    device, buffers = options.device, []

    def allocate(size: int) -> int:
        buffers.append(torch.empty(size, dtype=torch.uint8, device=device))
        if buffers[0].is_cuda:
            # Work on this stream may still use the memory, and packing has a stream of its own.
            torch.cuda.current_stream(device).synchronize()
        return int(buffers[0].data_ptr())

    options.set_allocator(allocate)
    return buffers


class Packed(torch.nn.Module):  # type: ignore[misc]
    """Keeps the repacked weights in a buffer from PyTorch's allocator.

    The buffer's layout belongs to one device and one release, so a `state_dict` or a pickle holds
    the weights unpacked, as a checkpoint does.
    """

    packed: torch.Tensor
    _inner: Any
    _metadata: dict[str, Any]
    _share: range | None = None  # The `experts` that it was loaded with.
    _batch_invariant = False
    _act_bits: int | None = None

    def __init__(self, inner: _core.Layer | _core.Block, packed: torch.Tensor = None) -> None:
        torch.nn.Module.__init__(self)
        super(torch.nn.Module, self).__init__(inner)
        self.register_buffer("packed", packed, persistent=False)
        self.layout = inner.add_layout()

    @staticmethod
    def _options(keywords: Keywords) -> _core.LoadOptions:
        return load_options(**keywords | {"device": resolve_device(keywords.get("device", "cpu"))})

    @classmethod
    def _make(cls, build: Callable[[_core.LoadOptions], Any], keywords: Keywords) -> Self:
        options = cls._options(keywords)
        buffers = _allocate_in_torch(options)
        inner = build(options)
        module = cls(inner, *buffers)
        module._share = keywords.get("experts")
        module._batch_invariant = bool(keywords.get("batch_invariant"))
        module._act_bits = keywords.get("act_bits")
        return module

    def _update(self, tensors: Tensors, prefix: str, options: _core.LoadOptions) -> None:
        _allocate_in_torch(options)
        self._inner.update(self.packed, tensors, prefix, options)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Casts and `to_empty` leave the weights as they are."""
        check_stays(fn, self.packed.device)
        return self

    def _unpack(self) -> Tensors:
        """A copy of the weights in host memory, under their names in a `state_dict`."""
        self._synchronize()
        tensors = {}
        for name, (data, dtype, shape) in self._inner.unpack(self.packed).items():
            # Packed words are int32, because PyTorch's collectives and plain pickles reject uint32.
            element_type = getattr(torch, dtype.replace("uint32", "int32"))
            tensors[name] = torch.from_numpy(data).view(element_type).view(shape)
        return tensors

    def _pack(self, tensors: Tensors, keywords: Keywords) -> Packed:
        """Builds a new module from tensors like those of `_unpack`."""
        raise NotImplementedError

    def _settings(self) -> Keywords:
        """The keywords that build this module again from its tensors."""
        return Keywords(
            activation=self.activation,
            swiglu_alpha=self.swiglu_alpha,
            swiglu_limit=self.swiglu_limit,
            batch_invariant=self._batch_invariant,
            act_bits=self._act_bits,
            device=self.packed.device,
        )

    def _replace_weights(self, tensors: Tensors) -> None:
        """Changes nothing if the tensors are refused."""
        new = self._pack(tensors, self._settings())
        if new.layout == self.layout:
            # A captured CUDA graph holds the buffer's address. Only inference mode may write a
            # buffer that was made in it.
            with torch.inference_mode():
                self.packed.copy_(new.packed)
            self._synchronize()
        else:
            self._inner, self._metadata = new._inner, new._metadata
            self.packed, self.layout = new.packed, new.layout

    def _synchronize(self) -> None:
        """Unpacking has a stream of its own, and a call may read the buffer early under PDL."""
        if self.packed.is_cuda:
            torch.cuda.current_stream(self.packed.device).synchronize()

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._unpack().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # The base class runs the hooks. It knows none of the keys, so it must not be strict.
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, False, missing_keys, unexpected_keys, error_msgs
        )
        own = self._unpack()
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        missing_keys += [prefix + name for name in own if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in own]
        if not own.keys() & given.keys():
            return
        try:
            _check_fit(given, own, prefix)
            self._replace_weights({name: given.get(name, kept) for name, kept in own.items()})
        except ValueError as error:
            error_msgs.append(f"{prefix[:-1] or type(self).__name__} was left as it was: {error}")

    def __getstate__(self) -> dict[str, Any]:
        # The tensors go as bytes, because PyTorch cannot unpickle one of float8.
        tensors = self._unpack()
        data = [tensor.flatten().view(torch.uint8) for tensor in tensors.values()]
        header = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
        return super().__getstate__() | {  # type: ignore[no-any-return]
            "_inner": (header, data, _checksum(data)),
            # This empty tensor carries the device, so that `map_location` can change it.
            "_buffers": self._buffers | {"packed": self.packed.new_empty(0)},
            "layout": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        header, data, checksum = state["_inner"]
        # PyTorch's legacy file format fills in the tensors only after this method has run.
        if _checksum(data) != checksum:
            raise ValueError("the pickled weights are damaged, or in torch.save's legacy format")
        pairs = zip(header, data, strict=True)
        self._replace_weights(
            {name: t.view(dtype).view(shape) for (name, dtype, shape), t in pairs}
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies the buffer as it is, without unpacking."""
        twin: Self = memo.setdefault(id(self), object.__new__(type(self)))
        twin.__dict__.update(copy.deepcopy(super().__getstate__(), memo))
        return twin

    __repr__ = Loaded.__repr__


def _check_fit(given: dict[str, Any], own: Tensors, prefix: str) -> None:
    for name in sorted(given.keys() & own.keys()):
        key, tensor = prefix + name, given[name]
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{key} is a {type(tensor).__name__}: expected a tensor")
        if tensor.shape != own[name].shape:
            raise ValueError(
                f"size mismatch for {key}: it has shape {[*tensor.shape]}, "
                f"expected {[*own[name].shape]}"
            )
    # With other scales or offsets than their own, a projection's codes would mean other weights.
    expected = _encodings(own)
    for projection, suffixes in _encodings(given).items():
        if suffixes != expected.get(projection, suffixes):
            raise ValueError(
                f"{prefix}{projection} comes as {sorted(suffixes)}: "
                f"expected {sorted(expected[projection])}"
            )


def _encodings(names: Iterable[str]) -> dict[str, set[str]]:
    """The suffixes of the tensors that together encode each projection's weights."""
    encodings = defaultdict(set)
    for projection, _, suffix in (name.rpartition(".") for name in names):
        if projection and not suffix.endswith("bias"):
            encodings[projection].add(suffix)
    return encodings


def _checksum(data: list[torch.Tensor]) -> list[int]:
    return [zlib.crc32(tensor.cpu().numpy()) for tensor in data]


class SwitchGLU(Packed, _layers.SwitchGLU):
    """`switchglu.SwitchGLU` as a module, which torch.compile takes as one operator."""

    def forward(
        self,
        x: torch.Tensor,
        indices: Any,
        scores: Any = None,
        *,
        out: torch.Tensor | None = None,
        expert_map: Any = None,
    ) -> torch.Tensor:
        # `self.packed` is a slower way to say the same.
        arguments = x, indices, scores, self._buffers["packed"], self.layout, expert_map
        if out is None:
            return call("switch_glu", *arguments)
        if isinstance(x, torch.Tensor) and not isinstance(out, torch.Tensor):
            raise ValueError(f"out is a {type(out).__name__}: expected a tensor, like x")
        call("switch_glu_out", *arguments, out)
        return out

    def _pack(self, tensors: Tensors, keywords: Keywords) -> Packed:
        return SwitchGLU.from_weights(tensors, "", **keywords)


class MoeBlock(Packed, _layers.MoeBlock):
    """`switchglu.MoeBlock` as a module, which torch.compile takes as one operator."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return call("moe_block", x, self._buffers["packed"], self.layout)

    def route(self, x: Any) -> tuple[Any, Any]:
        indices, scores = call("moe_block_route", x, self._buffers["packed"], self.layout)
        return indices, scores

    def _pack(self, tensors: Tensors, keywords: Keywords) -> Packed:
        return MoeBlock.from_weights(tensors, "", self.rule, **keywords)
