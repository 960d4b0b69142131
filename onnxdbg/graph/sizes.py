"""Sizes for the dynamic dimensions of generated inputs.

No size is 1, at which a wrong axis passes, and different symbols differ, so that swapped axes show.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable

from onnxdbg.graph.signature import Input
from onnxdbg.graph.usage import KEEP_AXES, Usage

Shapes = dict[str, tuple[int, ...]]

BATCH = 2
SMALL = (7, 5, 3, 11, 13, 4, 6, 8, 9, 10, 12)
# By the number of spatial axes. Networks halve them many times; 224 is what vision transformers expect.
SPATIAL = {1: (4096,), 2: (96, 64), 3: (16, 32, 48)}
SQUARE_IMAGE = 224
CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv", "FusedConv")


def choose_shapes(usage: Usage) -> Shapes:
    """The most varied sizes that shape inference accepts. `usage` then knows the shapes that follow."""
    groupings: list[Callable[[Input, int], Hashable]] = [
        lambda value, axis: _symbol(value, axis) or (axis, len(value.dims or ())),
        lambda value, axis: axis,
        lambda value, axis: axis - len(value.dims or ()),
        lambda value, axis: "all",
    ]
    tried: list[Shapes] = []
    for grouping in groupings:
        shapes = _assign(usage, grouping, varied=not tried)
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


def _assign(usage: Usage, group: Callable[[Input, int], Hashable], varied: bool) -> Shapes:
    inputs = usage.inputs
    dynamic = [(v, axis) for v in inputs for axis, dim in enumerate(v.dims or ()) if not isinstance(dim, int)]
    demands = {value.name: _demands(value, usage, varied) for value in inputs}
    sizes: dict[Hashable, int] = {}
    for value, axis in dynamic:
        if axis in demands[value.name] and _symbol(value, axis):
            sizes.setdefault(_symbol(value, axis), demands[value.name][axis])
    by_group: dict[Hashable, int] = {}
    for value, axis in dynamic:
        if axis in demands[value.name]:
            by_group.setdefault(group(value, axis), demands[value.name][axis])
    fresh = itertools.chain(SMALL, itertools.cycle(range(14, 33)))
    chosen = {}
    for value, axis in dynamic:
        key, symbol = group(value, axis), _symbol(value, axis)
        if key not in by_group:
            is_batch = axis == 0 and len(value.dims or ()) > 1 and BATCH not in by_group.values()
            by_group[key] = BATCH if is_batch else next(fresh)
        size = demands[value.name].get(axis, by_group[key])
        chosen[value.name, axis] = sizes.setdefault(symbol, size) if symbol else size
    named = {symbol: size for symbol, size in sizes.items() if isinstance(symbol, str)}
    for value, axis in dynamic:
        if (symbol := _symbol(value, axis)) and (derived := _derive(symbol, named)):
            chosen[value.name, axis] = derived
    return {
        value.name: (BATCH, SMALL[0])
        if value.dims is None
        else tuple(
            dim if isinstance(dim, int) else chosen[value.name, axis] for axis, dim in enumerate(value.dims)
        )
        for value in inputs
    }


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
