"""Sizes for a decoder with a KV cache, whose attention mask covers the cached tokens and the new ones.

Exporters name these three lengths as they please, so they are found by how the graph uses its inputs.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxdbg.inputs.given_shapes import GivenShapes
from onnxdbg.inputs.signature import Input, is_called
from onnxdbg.inputs.usage import KEEP_AXES, Usage

CACHE_NAMES = r"past|cache[ds]?|kv"
ENCODER_NAMES = r"encoder|cross|memory|src|image|pixel"
ATTENTIONS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
Axis = tuple[Input, int]


@dataclass(frozen=True)
class Decoder:
    """The axes that hold the number of cached tokens, of new tokens, and of both."""

    past: list[Axis]
    new: Axis
    total: list[Axis]
    one_sequence: bool  # onnxruntime's GroupQueryAttention continues only a batch of one by several tokens

    def fit(self, shapes: dict[str, tuple[int, ...]], given: GivenShapes) -> dict[str, tuple[int, ...]]:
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


def find_decoder(usage: Usage) -> Decoder | None:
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
