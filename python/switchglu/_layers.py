"""`SwitchGLU` and `MoeBlock`, and what they share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypedDict, TypeVar

from . import _core
from ._arguments import dtype_name, json_object, text, to_int
from ._arrays import is_on, to_host
from ._hub import find_layers
from .ops import RoutingRule, fields_of

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Inner = TypeVar("Inner", _core.Layer, _core.Block)


@dataclass(frozen=True)
class Plan:
    """What a call will do, and why."""

    path: Literal["fused", "gather_qmm"]
    kernel: str
    reason: str
    workspace_bytes: int


@dataclass(frozen=True)
class Verdict:
    """The answer to a check, with its reason. It is true if `ok` is."""

    ok: bool
    reason: str

    def __bool__(self) -> bool:
        return self.ok


class Keywords(TypedDict, total=False):
    """Those of `SwitchGLU.from_weights`."""

    group_size: int | None
    bits: int | None
    mode: str | None
    activation: str | None
    swiglu_alpha: float | None
    swiglu_limit: float | None
    device: object
    batch_invariant: bool
    act_bits: int | None
    experts: range | None
    quantization_config: Any
    interleaved: bool | None
    cached_experts: int | None


class Loaded(Generic[Inner]):
    _SHOWN: ClassVar[tuple[str, ...]]

    def __init__(self, inner: Inner) -> None:
        if not isinstance(inner, _core.Layer | _core.Block):
            name = type(self).__name__
            raise TypeError(f"make one with {name}.load or {name}.from_weights")
        self._inner: Inner = inner
        # Copied out, since torch.compile cannot look into the extension.
        self._metadata: dict[str, Any] = {
            name: getattr(inner, name)
            for name, member in vars(type(inner)).items()
            if isinstance(member, property)
        }

    @staticmethod
    def _options(keywords: Keywords) -> _core.LoadOptions:
        return load_options(**keywords)

    @classmethod
    def _make(cls, build: Callable[[_core.LoadOptions], Inner], keywords: Keywords) -> Self:
        return cls(build(cls._options(keywords)))

    @staticmethod
    def _names_in(weights: Mapping[str, Any], prefix: str) -> list[str]:
        """Returns the names of the tensors that `from_weights` reads."""
        raise NotImplementedError

    def update(self, weights: Mapping[str, Any], prefix: str, **keywords: Unpack[Keywords]) -> None:
        """Overwrites the weights at their address, so a captured CUDA graph computes with the new.

        The arguments are those of `from_weights`. The device, the activation and the other settings
        stay as they are, and so need not be given. It waits for the device, and no call may start
        before it returns.

        Raises:
            ValueError: The weights are refused, or would need other kernels. Nothing has changed.
        """
        names = self._names_in(weights, text("prefix", prefix))
        keywords.setdefault("device", self.device)
        options = self._options(keywords)
        if options.device != self.device:
            raise ValueError(f"device is {options.device}, but the weights are on {self.device}")
        self._update(_readable(weights, names, options), prefix, options)

    def _update(self, tensors: dict[str, Any], prefix: str, options: _core.LoadOptions) -> None:
        self._inner.update(None, tensors, prefix, options)

    @property
    def num_experts(self) -> int:
        """E, the experts that tokens are routed to."""
        return int(self._metadata["num_experts"])

    @property
    def hidden_size(self) -> int:
        """H, the length of a token's input and output."""
        return int(self._metadata["hidden_size"])

    @property
    def activation(self) -> str:
        """One of "swiglu", "geglu", "clipped_swiglu", "clamped_swiglu" and "relu2"."""
        return str(self._metadata["activation"])

    @property
    def swiglu_alpha(self) -> float | None:
        """None unless the activation is clipped SwiGLU."""
        return (
            float(self._metadata["swiglu_alpha"]) if self.activation == "clipped_swiglu" else None
        )

    @property
    def swiglu_limit(self) -> float | None:
        """None unless the activation is clipped or clamped SwiGLU."""
        has_limit = self.activation in ("clipped_swiglu", "clamped_swiglu")
        return float(self._metadata["swiglu_limit"]) if has_limit else None

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return str(self._metadata["device"])

    @property
    def weight_bytes(self) -> int:
        """The size of the repacked weights."""
        return int(self._metadata["weight_bytes"])

    def __repr__(self) -> str:
        names = ["num_experts", "hidden_size", *self._SHOWN, "device", "weight_bytes"]
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({fields})"


def _readable(
    weights: Mapping[str, Any], names: Iterable[str], options: _core.LoadOptions
) -> dict[str, Any]:
    """If all the tensors are on the layer's GPU, they are packed there, and else on the host."""
    tensors = {name: weights[name] for name in names}
    stay = all(is_on(tensor, options.device) for tensor in tensors.values())
    return {name: each.detach() if stay else to_host(each) for name, each in tensors.items()}


def load_options(
    *,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str | None = None,
    activation: str | None = None,
    swiglu_alpha: float | None = None,
    swiglu_limit: float | None = None,
    device: object = "cpu",
    batch_invariant: bool = False,
    act_bits: int | None = None,
    experts: range | None = None,
    quantization_config: object = None,
    interleaved: bool | None = None,
    cached_experts: int | None = None,
    **others: object,
) -> _core.LoadOptions:
    if others:
        known = ", ".join(Keywords.__annotations__)
        raise TypeError(f"unknown keyword {next(iter(others))!r}: expected some of {known}")
    return _core.LoadOptions(
        device=str(device),
        mode=None if mode is None else str(mode),
        group_size=None if group_size is None else to_int("group_size", group_size),
        bits=None if bits is None else to_int("bits", bits),
        activation=None if activation is None else str(activation),
        swiglu_alpha=None if swiglu_alpha is None else float(swiglu_alpha),
        swiglu_limit=None if swiglu_limit is None else float(swiglu_limit),
        batch_invariant=bool(batch_invariant),
        act_bits=None if act_bits is None else to_int("act_bits", act_bits),
        experts=None if experts is None else _bounds(experts),
        quantization_config=None
        if quantization_config is None
        else json_object("quantization_config", quantization_config),
        interleaved=None if interleaved is None else bool(interleaved),
        cached_experts=None if cached_experts is None else to_int("cached_experts", cached_experts),
    )


def check_act_bits(act_bits: int | None) -> None:
    """Refuses what loading would, for a caller that has much to do before it loads."""
    if not (verdict := SwitchGLU.supports(1, 1, 1, act_bits=act_bits)):
        raise ValueError(verdict.reason)


def _bounds(experts: object) -> tuple[int, int]:
    if not isinstance(experts, range) or experts.step != 1:
        raise ValueError(f"experts is {experts!r}: expected a range with a step of 1")
    return to_int("experts", experts.start, width=64), to_int("experts", experts.stop, width=64)


Array = TypeVar("Array")


class SwitchGLU(Loaded[_core.Layer]):
    """The routed experts of one Mixture-of-Experts layer, made by `load` or `from_weights`.

        y[t] = sum over j of scores[t, j] * down_e(activation(gate_e(x[t]), up_e(x[t]))),
        where e = indices[t, j]

    Only `update` changes a layer, and any number of threads and streams may call it at once.
    """

    _SHOWN = ("intermediate_size", "activation")

    @classmethod
    def load(cls, path: str | os.PathLike[str], prefix: str, **keywords: Unpack[Keywords]) -> Self:
        """Loads the layer named `prefix` from a checkpoint folder, a .safetensors or a GGUF file.

        The keywords are those of `from_weights`. What they leave as None comes from config.json
        or the file's metadata, or else from the tensors' shapes.
        """
        build = partial(_core.Layer.load, find_layers(path), text("prefix", prefix))
        return cls._make(build, keywords)

    @classmethod
    def from_weights(
        cls, weights: Mapping[str, Any], prefix: str, **keywords: Unpack[Keywords]
    ) -> Self:
        """Builds the layer named `prefix` from NumPy arrays or PyTorch tensors on any device.

        Args:
            weights: Tensors under their checkpoint names. The layer keeps its own repacked copy.
            prefix: What comes before ".gate_proj", ".gate_up_proj" or ".0.gate_proj".

        The first three keywords describe the weights, and do not quantize them.

        Keyword Args:
            group_size: Must agree with the shapes, which give it if it is None.
            bits: Must be valid for the mode, but the shapes have the last word.
            mode: "affine", "mxfp4", "mxfp8", "nvfp4", "fp8" or "none"; inferred if None.
            activation: "swiglu" (if None), "geglu", "clipped_swiglu" or "clamped_swiglu"; or
                "relu2" for experts without a gate, which compute down(relu(up(x))^2).
            swiglu_alpha: For clipped SwiGLU only; 1.702 if None.
            swiglu_limit: For clipped and clamped SwiGLU only; 7 and 10 if None.
            device: "cpu" (the default), "cuda", "cuda:N" or a `torch.device`.
            batch_invariant: Makes a token's bits independent of the other tokens and their number.
            act_bits: With 8, the experts quantize their activations where that is quicker.
            experts: Loads only this range, and reads no others' bytes. They are numbered from 0.
            quantization_config: The dict of that name in a config.json, or transformers' object.
            interleaved: Whether the rows of a fused gate_up alternate, rather than gate filling
                the first half. It must be given for a gate_up with a bias.
            cached_experts: Keeps the experts in host memory, and caches so many on the device.
                Such a layer's calls must be in one stream's order, and it has no `update`.
        """
        names = cls._names_in(weights, text("prefix", prefix))

        def build(options: _core.LoadOptions) -> _core.Layer:
            return _core.Layer.from_weights(_readable(weights, names, options), prefix, options)

        return cls._make(build, keywords)

    @classmethod
    def supports(
        cls,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        top_k: int = 1,
        dtype: Any = "bfloat16",
        **keywords: Unpack[Keywords],
    ) -> Verdict:
        """Says whether such a layer would load and run, before any of its weights exist.

        The keywords are those of `from_weights`. `dtype` is that of `x`, and of the weights unless
        the keywords give a format. The result is true or false, and has `.ok` and `.reason`.
        """
        try:
            return Verdict(
                *_core.Layer.supports(
                    to_int("num_experts", num_experts, width=64),
                    to_int("hidden_size", hidden_size, width=64),
                    to_int("intermediate_size", intermediate_size, width=64),
                    to_int("top_k", top_k),
                    dtype_name(dtype),
                    cls._options(keywords),
                )
            )
        except ValueError as error:
            return Verdict(False, str(error))

    @staticmethod
    def _names_in(weights: Mapping[str, Any], prefix: str) -> list[str]:
        ranks = {name: getattr(value, "ndim", 0) for name, value in weights.items()}
        return _core.layer_tensors(ranks, prefix)

    def __call__(
        self,
        x: Array,
        indices: Any,
        scores: Any = None,
        *,
        out: Array | None = None,
        expert_map: Any = None,
    ) -> Array:
        """Runs the layer. CUDA tensors are computed on the current stream, without waiting.

        Args:
            x: [..., H] of float32, float16 or bfloat16, on the layer's device.
            indices: [..., k] of integers. An id outside [0, E) contributes zero.
            scores: [..., k], the weight of each chosen expert.
            out: Receives the result, and is returned. It is contiguous, and overlaps no input.
            expert_map: Integers that give each id its expert in this layer, or -1 for another
                rank's. An id outside the map contributes zero.

        Returns:
            An array of `x`'s kind and type: [..., H] with scores, and [..., k, H] without.
        """
        y: Array = self._inner.forward(x, indices, scores, expert_map, out)
        return y

    def plan(self, tokens: int, top_k: int, dtype: Any = "float32") -> Plan:
        """What a call would do now. `dtype` is `x`'s: a name, or a NumPy or PyTorch type."""
        tokens, top_k = to_int("tokens", tokens, width=64), to_int("top_k", top_k)
        return Plan(**self._inner.plan(tokens, top_k, dtype_name(dtype)))

    def expert_cache(self) -> _core.ExpertCacheUsage | None:
        """With `cached_experts`, it counts the pairs that were `hits`, `fetched` or `on_cpu`."""
        return self._inner.expert_cache()

    @property
    def intermediate_size(self) -> int:
        """The size of the activations between an expert's projections."""
        return int(self._metadata["intermediate_size"])


class MoeBlock(Loaded[_core.Block]):
    """A router, its experts, and perhaps a shared expert with or without a gate.

        y = experts(x, *route(router(x))) + sigmoid(shared_gate(x)) * shared(x)

    It is made by `load` or `from_weights`. Their keywords describe the experts, as a `SwitchGLU`'s
    do. Only `update` changes a block, and any number of threads and streams may call it at once.
    """

    _SHOWN = ("rule",)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        rule: RoutingRule | None = None,
        **keywords: Unpack[Keywords],
    ) -> Self:
        """Loads the block `prefix`, such as "model.layers.0.mlp", from a folder or one file.

        Without a `rule`, the model's family and config.json give it.
        """
        fields = None if rule is None else fields_of(rule)
        build = partial(_core.Block.load, find_layers(path), text("prefix", prefix), fields)
        return cls._make(build, keywords)

    @classmethod
    def from_weights(
        cls,
        weights: Mapping[str, Any],
        prefix: str,
        rule: RoutingRule,
        **keywords: Unpack[Keywords],
    ) -> Self:
        """Builds the block `prefix` from NumPy arrays or PyTorch tensors on any device."""
        names = cls._names_in(weights, text("prefix", prefix))

        def build(options: _core.LoadOptions) -> _core.Block:
            tensors = _readable(weights, names, options)
            return _core.Block.from_weights(tensors, prefix, fields_of(rule), options)

        return cls._make(build, keywords)

    @staticmethod
    def _names_in(weights: Mapping[str, Any], prefix: str) -> list[str]:
        start = f"{prefix}." if prefix else ""
        names = [name for name in weights if name.startswith(start)]
        if not names:
            raise ValueError(f"no tensor's name starts with {start!r}")
        return names

    def __call__(self, x: Array) -> Array:
        """Runs the block on `x`, [..., H], and returns an array like it."""
        y: Array = self._inner.forward(x)
        return y

    def route(self, x: Array) -> tuple[Array, Array]:
        """The indices and scores that a call would use, as `switchglu.route` returns them."""
        return self._inner.route(x)

    def plan(self, tokens: int, dtype: Any = "float32") -> Plan:
        """What a call's experts would do now. See `SwitchGLU.plan`."""
        return Plan(**self._inner.plan(to_int("tokens", tokens, width=64), dtype_name(dtype)))

    @property
    def rule(self) -> RoutingRule:
        """How tokens are routed."""
        top_k, scoring, normalize, groups, top_groups, scale = self._metadata["rule"]
        return RoutingRule(
            top_k,
            scoring=scoring,
            normalize=normalize,
            groups=groups,
            top_groups=top_groups,
            scale=scale,
        )
