"""Sizes for dynamic dimensions: those that `shapes=` gives, by input or by name, and a choice for the others.

No chosen size is 1, at which a wrong axis passes, and different symbols differ, so that swapped axes show.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.inputs.signature import Input, is_called, type_text
from onnxdbg.inputs.usage import KEEP_AXES, Usage, Use

Shapes = dict[str, tuple[int, ...]]

BATCH = 2
SMALL = (7, 5, 3, 11, 13, 4, 6, 8, 9, 10, 12)
# By the number of spatial axes. Networks halve them many times; 224 is what vision transformers expect.
SPATIAL = {1: (4096,), 2: (96, 64), 3: (16, 32, 48)}
SQUARE_IMAGE = 224
CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv", "FusedConv")

CACHE_NAMES = r"past|cache[ds]?|kv"
ENCODER_NAMES = r"encoder|cross|memory|src|image|pixel"
ATTENTIONS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
Axis = tuple[Input, int]

EXAMPLE = 'such as {"input_ids": (2, 16)} or {"batch": 2} (--shape input_ids=2x16, --shape batch=2)'


@dataclass
class GivenShapes:
    """What `shapes=` said, checked against the model."""

    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    symbols: dict[str, int] = field(default_factory=dict)  # named as such
    implied: dict[str, int] = field(default_factory=dict)  # by the shape of an input that has the symbol

    def stated(self, value: Input, axis: int) -> int | None:
        """The size that was given for this very input or for its dimension."""
        if value.name in self.inputs:
            return self.inputs[value.name][axis]
        return self.symbols.get(str((value.dims or ())[axis]))

    def size(self, value: Input, axis: int) -> int | None:
        stated = self.stated(value, axis)
        return self.implied.get(str((value.dims or ())[axis])) if stated is None else stated

    def applied(self, value: Input) -> Input:
        """The input with every size that is known from here filled in."""
        if value.name in self.inputs or value.dims is None:
            return replace(value, dims=self.inputs.get(value.name))
        sizes = [None if isinstance(d, int) else self.size(value, axis) for axis, d in enumerate(value.dims)]
        return replace(
            value, dims=tuple(d if s is None else s for d, s in zip(value.dims, sizes, strict=True))
        )

    def check(self, value: Input, array: Any) -> None:
        """Refuse an array that was passed in with another shape, rather than ignore either."""
        if not isinstance(array, np.ndarray):
            return
        axes = range(len(value.dims or ()))
        if self.inputs.get(value.name, array.shape) != array.shape or any(
            self.stated(value, axis) not in (None, array.shape[axis]) for axis in axes
        ):
            raise OnnxdbgError(
                f"Input {value.name!r}: shapes= asks for {self.applied(value)}, but "
                f"{type_text(array.dtype, array.shape)} was passed in. shapes= (--shape) is for generated inputs "
                "and files with no header, so leave out one of the two."
            )


def read_shapes(shapes: Any, declared: Sequence[Input]) -> list[GivenShapes]:
    """One for each sample that is asked for. Lists of sizes go together, place by place."""
    if not isinstance(shapes := {} if shapes is None else shapes, Mapping):
        raise OnnxdbgError(f"shapes must be a dict by input or by dimension, {EXAMPLE}.")
    lists = {name: list(sizes) for name, sizes in shapes.items() if _is_list(name, sizes, declared)}
    if len(lengths := {len(sizes) for sizes in lists.values()} - {1}) > 1 or 0 in lengths:
        counts = some([f"{name!r} has {len(sizes)}" for name, sizes in lists.items()])
        raise OnnxdbgError(
            f"shapes: a list gives one size for each sample, but {counts}. Give lists of one length, and none empty."
        )
    return [
        _read_one({**shapes, **{name: sizes[at % len(sizes)] for name, sizes in lists.items()}}, declared)
        for at in range(max(lengths, default=1))
    ]


def _is_list(name: str, sizes: Any, declared: Sequence[Input]) -> bool:
    """Numbers for an input are its shape, so an input's list holds shapes."""
    if not isinstance(sizes, (list, tuple, range)) and not (isinstance(sizes, np.ndarray) and sizes.ndim):
        return False
    if any(value.name == name for value in declared):
        return len(sizes) > 0 and all(isinstance(each, (list, tuple, np.ndarray)) for each in sizes)
    return True


def _read_one(shapes: Mapping[str, Any], declared: Sequence[Input]) -> GivenShapes:
    given = GivenShapes()
    inputs = {value.name: value for value in declared}
    symbols = list(dict.fromkeys(dim for v in declared for dim in v.dims or () if isinstance(dim, str)))
    for name, sizes in shapes.items():
        is_one = isinstance(sizes, Integral)
        if name in symbols and (is_one or name not in inputs):
            if not is_one:
                raise OnnxdbgError(
                    f"shapes: {name!r} is a dimension, so it takes one number or a list of them, not {sizes!r}."
                )
            (given.symbols[name],) = _sizes(name, [sizes])
        elif name in inputs:
            given.inputs[name] = _fitted(inputs[name], _sizes(name, [sizes] if is_one else sizes))
        else:
            named = f"Its named dimensions are {some(symbols, 8)}" if symbols else "It has no named dimension"
            raise OnnxdbgError(
                f"shapes: the model has no input or dimension {name!r}. "
                f"It takes {some([f'{value.name} {value}' for value in declared], 8) or 'no inputs'}. {named}."
            )
    for name, shape in given.inputs.items():
        for dim, size in zip(inputs[name].dims or (), shape, strict=False):
            if isinstance(dim, str):
                given.implied.setdefault(dim, size)
                if given.symbols.get(dim, size) != size:
                    raise OnnxdbgError(
                        f"shapes gives {dim!r} as {given.symbols[dim]}, but as {size} in {name!r}. Keep one of them."
                    )
    return given


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    items: list[Any] = list(sizes) if isinstance(sizes, (list, tuple)) or np.ndim(sizes) == 1 else [None]
    if not all(
        isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0 for size in items
    ):
        raise OnnxdbgError(
            f"shapes: {name!r} takes whole numbers of 0 or more, not {sizes!r}. Give sizes {EXAMPLE}."
        )
    return tuple(map(int, items))


def _fitted(value: Input, shape: tuple[int, ...]) -> tuple[int, ...]:
    dims = shape if value.dims is None else value.dims
    if len(dims) != len(shape) or any(
        isinstance(d, int) and d != s for d, s in zip(dims, shape, strict=True)
    ):
        raise OnnxdbgError(
            f"shapes: the input {value.name!r} is {value}, which {list(shape)} does not fit. "
            "Give a size for every axis, and keep those that the model fixes."
        )
    return shape


def choose_shapes(usage: Usage, given: GivenShapes) -> Shapes:
    """The most varied sizes that shape inference accepts. `usage` then knows the shapes that follow."""
    groupings: list[Callable[[Input, int], Hashable]] = [
        lambda value, axis: _symbol(value, axis) or (axis, len(value.dims or ())),
        lambda value, axis: axis,
        lambda value, axis: axis - len(value.dims or ()),
        lambda value, axis: "all",
    ]
    decoder = _find_decoder(usage)
    batch = 1 if decoder and decoder.one_sequence else BATCH
    tried: list[Shapes] = []
    for grouping in groupings:
        plain = _assign(usage, given, grouping, batch, varied=not tried)
        for shapes in (decoder.fit(plain, given), plain) if decoder else (plain,):
            if shapes not in tried:
                if usage.infer(shapes, strict=True):
                    return shapes
                tried.append(shapes)
    usage.infer(tried[0], strict=False)  # inference objects to something other than our sizes
    return tried[0]


def _symbol(value: Input, axis: int) -> str | None:
    dim = (value.dims or ())[axis]
    # Exporters number the dimensions that they know nothing about, equal or not.
    return dim if isinstance(dim, str) and not re.fullmatch(r"unk__\d+|.*_dynamic_axes_\d+", dim) else None


def _assign(
    usage: Usage, given: GivenShapes, group: Callable[[Input, int], Hashable], batch: int, varied: bool
) -> Shapes:
    inputs = usage.inputs
    dynamic = [(v, axis) for v in inputs for axis, dim in enumerate(v.dims or ()) if not isinstance(dim, int)]
    demands = {value.name: _demands(value, usage, varied) for value in inputs}
    fixed = {(v.name, axis): size for v, axis in dynamic if (size := given.size(v, axis)) is not None}
    sizes: dict[Hashable, int] = {}
    by_group: dict[Hashable, int] = {}
    for value, axis in sorted(dynamic, key=lambda place: (place[0].name, place[1]) not in fixed):
        if (size := fixed.get((value.name, axis), demands[value.name].get(axis))) is not None:
            by_group.setdefault(group(value, axis), size)
            if symbol := _symbol(value, axis):
                sizes.setdefault(symbol, size)
    least: dict[Hashable, int] = {}
    for value, axis in dynamic:
        least[group(value, axis)] = max(least.get(group(value, axis), 0), _least(value, axis, usage))
    fresh = itertools.chain(SMALL, itertools.cycle(range(14, 33)))
    chosen, has_batch = {}, BATCH in by_group.values()
    for value, axis in dynamic:
        key, symbol = group(value, axis), _symbol(value, axis)
        if key not in by_group:
            is_batch = axis == 0 and len(value.dims or ()) > 1 and not has_batch
            by_group[key] = max(batch if is_batch else next(fresh), least[key])
            has_batch |= is_batch
        size = demands[value.name].get(axis, by_group[key])
        chosen[value.name, axis] = sizes.setdefault(symbol, size) if symbol else size
    named = {symbol: size for symbol, size in sizes.items() if isinstance(symbol, str)}
    for value, axis in dynamic:
        if (symbol := _symbol(value, axis)) and (derived := _derive(symbol, named)):
            chosen[value.name, axis] = derived
    chosen |= fixed

    def shape(value: Input) -> tuple[int, ...]:
        if value.dims is not None:
            return tuple(
                d if isinstance(d, int) else chosen[value.name, axis] for axis, d in enumerate(value.dims)
            )
        table = replace(value, dims=(None, None))  # the likeliest rank, where none is declared
        width = _demands(table, usage, varied).get(1) or max(SMALL[0], _least(table, 1, usage))
        return given.inputs.get(value.name, (BATCH, width))

    return {value.name: shape(value) for value in inputs}


def _derive(symbol: str, sizes: dict[str, int]) -> int | None:
    """The size of a symbol that is a formula of others, such as "2*s0 + 1"."""
    past = next((size for name, size in sizes.items() if re.fullmatch(r"past_\w*seq\w*", name)), 0)
    new = next((size for name, size in sizes.items() if re.fullmatch(r"(decoder_)?seq\w*", name)), 0)
    # A language model's mask covers the cached tokens and the new ones, however its exporter spelt that.
    if new and re.fullmatch(r"total_seq\w*|past_\w*seq\w* \+ 1", symbol):
        return past + new
    if not re.search(r"[+*-]", symbol):
        return None
    total = 0
    for term in symbol.replace(" ", "").replace("-", "+-").split("+"):
        product = -1 if term.startswith("-") else 1
        for factor in term.removeprefix("-").split("*"):
            if not factor.isdecimal() and (factor not in sizes or factor == symbol):
                return None
            product *= int(factor) if factor.isdecimal() else sizes[factor]
        total += product
    return total if total > 0 else None


def _demands(value: Input, usage: Usage, varied: bool) -> dict[int, int]:
    """Sizes, by axis, that the weights and windows of the first layers call for."""
    rank = len(value.dims or ())
    demands: dict[int, int] = {}
    for use in usage.uses(value.name, KEEP_AXES) if rank else ():
        if not use.slot and (features := _features(use)):
            demands.setdefault(rank - 1, features)
        weight = usage.shape(use.node, 3 if use.node.op_type == "QLinearConv" else 1)
        if use.slot or not weight or None in weight or use.node.input[1] == value.name:
            continue
        first, second = (int(size or 0) for size in (*weight, 0)[:2])
        if use.node.op_type in CONVOLUTIONS and len(weight) == rank and rank - 2 in SPATIAL:
            demands.setdefault(1, second * use.attribute("group", 1))
            in_patches = rank == 4 and use.attribute("strides", [1])[0] >= 8
            spatial = SPATIAL[rank - 2] if rank > 3 or second == 1 else (64,)
            for axis, size in enumerate(spatial, 2):
                demands.setdefault(axis, SQUARE_IMAGE if in_patches else size if varied else spatial[-1])
        elif use.node.op_type == "ConvTranspose" and len(weight) == rank:
            demands.setdefault(1, first)
        elif use.node.op_type in ("MatMul", "MatMulInteger") and len(weight) == 2:
            demands.setdefault(rank - 1, first)
        elif use.node.op_type == "Gemm" and len(weight) == 2:
            demands.setdefault(
                1 - use.attribute("transA", 0), second if use.attribute("transB", 0) else first
            )
        elif use.node.op_type in ("LayerNormalization", "LSTM", "GRU", "RNN"):
            demands.setdefault(rank - 1, int(weight[-1] or 0))
    return demands


def _features(use: Use) -> int:
    """The number of features that a classical model was fitted to, or 0 where the node does not tell."""

    def length(name: str) -> int:
        return len(use.attribute(name, ()))

    kind = use.node.op_type
    if kind in ("Scaler", "Imputer"):
        longest = max(map(length, ("offset", "scale", "imputed_value_floats", "imputed_value_int64s")))
        return longest if longest > 1 else 0
    if kind in ("LinearClassifier", "LinearRegressor"):
        return length("coefficients") // (length("intercepts") or use.attribute("targets", 1) or 1)
    if kind in ("SVMClassifier", "SVMRegressor"):
        vectors = use.attribute("n_supports", 0) or sum(use.attribute("vectors_per_class", ()))
        return length("support_vectors") // vectors if vectors else 0
    return 0


def _least(value: Input, axis: int, usage: Usage) -> int:
    """The smallest size that has every position which the first nodes pick, such as the features of a tree."""
    rank, picked = len(value.dims or ()), [0]
    for use in usage.uses(value.name, KEEP_AXES):
        kind = use.node.op_type
        if use.slot or axis != (use.attribute("axis", 0) if kind == "Gather" else -1) % rank:
            continue
        if kind.startswith("TreeEnsemble"):
            picked.append(max(use.attribute("nodes_featureids", ()), default=0))
        elif kind in ("Gather", "ArrayFeatureExtractor") and len(use.node.input) > 1:
            indices = usage.constant(use.node.input[1])
            if indices is not None and indices.dtype.kind == "i":
                picked += [int(indices.max(initial=0)), -1 - int(indices.min(initial=0))]
    return max(picked) + 1


@dataclass(frozen=True)
class Decoder:
    """The axes of a decoder with a KV cache that hold the number of cached tokens, of new tokens, and of both.

    Exporters name these three lengths as they please, so they are found by how the graph uses its inputs.
    """

    past: list[Axis]
    new: Axis
    total: list[Axis]
    one_sequence: bool  # onnxruntime's GroupQueryAttention continues only a batch of one by several tokens

    def fit(self, shapes: Shapes, given: GivenShapes) -> Shapes:
        """The same shapes, with the masks as long as they must be or, if one's was given, the caches."""
        sizes = {name: list(shape) for name, shape in shapes.items()}
        past, new = (shapes[value.name][axis] for value, axis in (self.past[0], self.new))
        wanted = next((shapes[v.name][axis] for v, axis in self.total if not _is_free(v, axis, given)), None)
        if wanted is not None and _is_free(*self.past[0], given):
            past = max(wanted - new, 0)
        for axes, size in ((self.past, past), (self.total, past + new)):
            for value, axis in axes:
                if _is_free(value, axis, given):
                    sizes[value.name][axis] = size
        return {name: tuple(shape) for name, shape in sizes.items()}


def _find_decoder(usage: Usage) -> Decoder | None:
    own = [value for value in usage.inputs if value.dims and not is_called(value, ENCODER_NAMES)]
    masks = [value for value in own if is_called(value, "masks?")]
    past = [(v, axis) for v in own if v not in masks and (axis := _cached_axis(v, usage)) is not None]
    if is_named := any(is_called(value, CACHE_NAMES) for value, _ in past):
        past = [(value, axis) for value, axis in past if is_called(value, CACHE_NAMES)]
    rest = [v for v in own if len(v.dims or ()) > 1 and v not in masks and v not in dict(past)]
    if not past or not rest:
        return None
    tokens = next((value for value in rest if is_called(value, "ids|tokens?|embeds?")), rest[0])
    others = {dim for value in usage.inputs if value not in masks for dim in value.dims or ()}

    def covers_both(mask: Input) -> bool:
        length = (mask.dims or ())[-1]
        if isinstance(length, str) and length not in others:
            return True
        # Some exporters leave the length unnamed, or name it as that of the new tokens.
        return is_named and (length is None or is_called(mask, "attention|attn"))

    total = [(mask, len(mask.dims or ()) - 1) for mask in masks if covers_both(mask)]
    grouped = any(use.node.op_type == "GroupQueryAttention" for use in usage.uses(past[0][0].name, KEEP_AXES))
    return Decoder(past, (tokens, 1), total, grouped)


def _cached_axis(value: Input, usage: Usage) -> int | None:
    dims = value.dims or ()
    if len(dims) < 3:
        return None
    for use in usage.uses(value.name, KEEP_AXES):
        if use.node.op_type == "Concat" and use.slot == 0 and (axis := use.attribute("axis", 0) % len(dims)):
            return axis
        if use.node.op_type in ATTENTIONS and use.slot > 2 and is_called(value, CACHE_NAMES):
            return len(dims) - 2
    dynamic = [axis for axis, dim in enumerate(dims) if axis and not isinstance(dim, int)]
    return dynamic[-1] if dynamic and is_called(value, CACHE_NAMES) else None


def _is_free(value: Input, axis: int, given: GivenShapes) -> bool:
    return not isinstance((value.dims or ())[axis], int) and given.stated(value, axis) is None
