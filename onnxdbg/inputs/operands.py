"""Values for generated inputs that steer an operator: indices, shapes, axes, counts and lengths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxdbg.inputs.usage import Usage, Use

# (operator, slot of the indices) -> (slot of the table, the attribute that names its axis, default axis)
INDEXED = {
    **{(kind, 1): (0, "axis", 0) for kind in ("Gather", "GatherElements", "Scatter", "ScatterElements")},
    ("GatherBlockQuantized", 1): (0, "gather_axis", 0),
    ("EmbedLayerNormalization", 0): (2, "", 0),
    ("EmbedLayerNormalization", 1): (4, "", 0),
    ("EmbedLayerNormalization", 8): (3, "", 0),
    ("NegativeLogLikelihoodLoss", 1): (0, "", 1),
    ("SoftmaxCrossEntropyLoss", 1): (0, "", 1),
    ("RoiAlign", 2): (0, "", 0),
}
FIXED = {
    **dict.fromkeys([("Slice", 1), ("Range", 0), ("Trilu", 1), ("Dropout", 2), ("Clip", 1)], 0),
    **dict.fromkeys(
        [("SequenceAt", 1), ("SequenceErase", 1), ("SequenceInsert", 2), ("TensorScatter", 2)], 0
    ),
    **dict.fromkeys([("Slice", 4), ("Range", 2), ("Loop", 1), ("SplitToSequence", 1)], 1),
    **dict.fromkeys([("Slice", 2), ("Tile", 1), ("Clip", 2)], 2),
    **dict.fromkeys([("Loop", 0), ("NonMaxSuppression", 2)], 3),
    **dict.fromkeys([("Range", 1), ("OneHot", 1)], 5),
    **dict.fromkeys([("HannWindow", 0), ("HammingWindow", 0), ("BlackmanWindow", 0), ("DFT", 1)], 8),
    ("DFT", 2): -2,
    **dict.fromkeys([("Dropout", 1), ("NonMaxSuppression", 3), ("NonMaxSuppression", 4)], 0.5),
}


def indices(uses: Sequence[Use], shape: tuple[int, ...], usage: Usage, random: np.random.Generator) -> Any:
    """Values within every table that they index, or None if they index none."""
    ranges = [(use.offset, size) for use in uses if (size := _table_size(use, usage)) is not None]
    if ranges:
        low = max(0, *(-int(offset) for offset, _ in ranges))
        high = max(low + 1, min(size - int(offset) for offset, size in ranges))
        scatter = next((use for use in uses if use.key in (("Scatter", 1), ("ScatterElements", 1))), None)
        if scatter and -len(shape) <= (axis := scatter.attribute("axis", 0)) < len(shape):
            # Writing one place twice has no defined result.
            ranks = random.random(shape).argsort(axis) + random.integers(high - low)
            return low + ranks % (high - low)
        return random.integers(low, high, shape)
    for use in uses:
        if use.key in (("GatherND", 1), ("ScatterND", 1)) and shape and shape[-1]:
            first = use.attribute("batch_dims", 0)
            sizes = [usage.size(use.node, 0, first + axis) or 1 for axis in range(shape[-1])]
            count, places = math.prod(shape[:-1]), math.prod(sizes)
            flat = random.choice(places, count, replace=count > places)
            return np.stack(np.unravel_index(flat, sizes), -1).reshape(shape)
    return None


def _table_size(use: Use, usage: Usage) -> int | None:
    if use.key in INDEXED:
        slot, attribute, default = INDEXED[use.key]
        return usage.size(use.node, slot, use.attribute(attribute, default)) or 1
    if use.key == ("OneHot", 0):
        return int(usage.scalar(use.node.input[1]) or FIXED["OneHot", 1])
    if use.key == ("RotaryEmbedding", 1 if use.node.domain == "com.microsoft" else 3):
        return usage.size(use.node, 2, 0) or 1
    return None


def operand(use: Use, length: int | None, usage: Usage) -> list[float] | None:
    """The values of a shape, axes or count with `length` items (None: any), or None for any other use."""
    kind, slot = use.key
    known = usage.shape(use.node)
    data = [size or 1 for size in known or ()]
    per_axis = length or len(data) or 1
    if use.key == ("Pad", 1):
        reflects = use.attribute("mode", b"") == b"reflect" and length in (None, 2 * len(data))
        return [int(size > 1) for size in data * 2] if reflects else [1] * (length or 2 * per_axis)
    if use.key in FIXED:
        return [FIXED[use.key]] * (length or (per_axis if kind == "Tile" else 1))
    if use.key == ("Reshape", 1):
        count = length or 2
        lead = (data if known and None not in known else [])[: count - 1]
        return [*lead, *[1] * (count - 1 - len(lead)), -1]
    if use.key == ("Expand", 1):
        padded = ([1] * per_axis + list(known or ()))[-per_axis:]
        return [1 if known is None or size is None else 3 if size == 1 else size for size in padded]
    if use.key == ("ConstantOfShape", 0):
        return [2 + axis % 3 for axis in range(length or 2)]
    if use.key == ("TopK", 1):
        return [min(3, usage.size(use.node, 0, use.attribute("axis", -1)) or 1)]
    if use.key == ("Split", 1):
        total, parts = usage.size(use.node, 0, use.attribute("axis", 0)) or 0, len(use.node.output)
        return [total // parts + (part < total % parts) for part in range(parts)]
    if use.key == ("Squeeze", 1):
        ones = [axis for axis, size in enumerate(known or (1,)) if size == 1]
        return [*ones[: length or 1]] or [0]
    if (kind.startswith("Reduce") and slot == 1) or use.key in (("CumSum", 1), ("CumProd", 1)):
        return [max(len(data) - (length or 1), 0) + axis for axis in range(length or 1)]
    if use.key in (("Unsqueeze", 1), ("Slice", 3), ("Pad", 3)):
        return list(range(length or 1))
    if kind in ("Resize", "Upsample") and slot and (slot > 1 or len(use.node.input) == 2):
        axes = use.attribute("axes", range(per_axis))
        scales = [1 if axis % max(per_axis, len(data)) < 2 < len(data) else 2 for axis in axes]
        if slot < 3:
            return [*scales]
        return [
            scale * (usage.size(use.node, 0, axis) or 1) for axis, scale in zip(axes, scales, strict=True)
        ]
    if use.key == ("OneHot", 2):
        return [0, 1]
    return None


def longest(use: Use, usage: Usage) -> int | None:
    """The length of the sequences, where this use is as their lengths."""
    if use.key == ("ReverseSequence", 1):
        return usage.size(use.node, 0, use.attribute("time_axis", 0)) or 1
    if use.key == ("Attention", 6):
        return usage.size(use.node, 1, -2) or 1
    if use.key in (("LSTM", 4), ("GRU", 4), ("RNN", 4)):
        return usage.size(use.node, 0, use.attribute("layout", 0)) or 1
    return None
