"""Inputs for a user who brings none: seeded, and chosen by how the graph consumes each one."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from onnxdbg.base.phrases import some
from onnxdbg.graph.limits import check_generated
from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import STANDARD
from onnxdbg.inputs.signature import Input, is_called, is_float, type_text
from onnxdbg.inputs.sizes import GivenShapes, Shapes, choose_shapes
from onnxdbg.inputs.usage import KEEP_VALUES, Usage, Use

GENERATED = "Inputs were generated from a fixed seed"
SEQUENCE_ITEMS = 3
SHOWN_IN_NOTE = 6
WORDS = ("the", "graph", "Node", "runs", "twice", "on", "every", "target")
POSITIVE = {
    *[
        ("Div", 1),
        ("Mod", 1),
        ("Reciprocal", 0),
        ("Log", 0),
        ("Log1p", 0),
        ("Sqrt", 0),
        ("Pow", 0),
        ("Pow", 1),
    ],
    *[("BitShift", 1), ("BatchNormalization", 4), ("ReduceLogSum", 0), ("QuantizeLinear", 1)],
    *[
        ("DequantizeLinear", 1),
        *((kind, slot) for kind in ("QLinearConv", "QLinearMatMul") for slot in (1, 4, 6)),
    ],
}
DOMAINS = {
    "Acos": (-0.9, 0.9),
    "Asin": (-0.9, 0.9),
    "Atanh": (-0.9, 0.9),
    "Acosh": (1.1, 3),
    "Bernoulli": (0, 1),
}
POSITIVE_NAMES = r"scales?|speed|temperature|sigma|std|var|variance"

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


def generate_sample(
    model: Model, declared: Sequence[Input], given: GivenShapes, notes: list[str]
) -> dict[str, Any]:
    inputs = [value for value in declared if not value.has_default or value.name in given.inputs]
    if not inputs:
        return {}
    _check_size(inputs, {v.name: tuple(d for d in v.dims or () if isinstance(d, int)) for v in inputs})
    usage = Usage(model.proto, inputs)
    shapes = choose_shapes(usage, given)
    _check_size(inputs, shapes)
    sample: dict[str, Any] = {}
    for value in inputs:
        # Seeded by name, so that an input keeps its values when another is added or moved.
        random = np.random.default_rng(zlib.crc32(value.name.encode()))
        count = SEQUENCE_ITEMS if value.sequence else 1
        sized = given.applied(value)  # so that a shape or axes operand keeps the length that was asked for
        arrays = [np.asarray(_values(sized, shapes, usage, random), order="C") for _ in range(count)]
        arrays = [array.astype(value.dtype, copy=False) for array in arrays]
        sample[value.name] = arrays if value.sequence else arrays[0]
    notes.append(f"{GENERATED}: {_listing(sample)}. Real inputs may show faults that these do not.")
    return sample


def advice_on_generated(notes: Sequence[str]) -> str | None:
    """What to tell a user whose model the reference cannot run, if the notes say that we made up its inputs."""
    note = next((note for note in notes if note.startswith(GENERATED)), None)
    return note and (
        f"No inputs were given, so onnxdbg generated them, and they may not suit this model: "
        f"{note.removeprefix(GENERATED + ': ').rpartition('. ')[0]}.\n"
        "Pass real ones with --inputs (inputs=), or choose their sizes with --shape NAME=2x16 (shapes=)."
    )


def _listing(sample: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return (
            f"{len(value)} x {text(value[0])}"
            if isinstance(value, list)
            else type_text(value.dtype, value.shape)
        )

    return some([f"{name} {text(value)}" for name, value in sample.items()], SHOWN_IN_NOTE)


def _check_size(inputs: Sequence[Input], shapes: Shapes) -> None:
    sizes = {
        v: math.prod(shapes[v.name]) * v.dtype.itemsize * (SEQUENCE_ITEMS if v.sequence else 1)
        for v in inputs
    }
    largest = max(sizes, key=sizes.__getitem__)
    check_generated(sum(sizes.values()), f"{largest.name!r}, {largest}")


def _values(value: Input, shapes: Shapes, usage: Usage, random: np.random.Generator) -> Any:
    shape = shapes[value.name]
    if value.dtype == object:
        return random.choice(WORDS, shape)
    uses = list(usage.uses(value.name))
    if (parameter := _parameter(value, shape, usage)) is not None:
        return parameter
    if is_called(value, "masks?") and shape:
        return _mask(shape, inverted=value.dtype == bool and is_called(value, "padding"))
    if value.dtype == bool:
        return random.random(shape) < 0.5 if math.prod(shape) > 1 else np.ones(shape, bool)
    if (picked := _indices(uses, shape, usage, random)) is not None:
        if is_called(value, "position_ids") and shape:
            return np.broadcast_to(np.arange(shape[-1]) % (picked.max(initial=0) + 1), shape)
        return picked if is_float(value.dtype) else np.minimum(picked, ml_dtypes.iinfo(value.dtype).max)
    if is_float(value.dtype):
        return _floats(value, shape, uses, random)
    return _integers(value, shapes, uses, usage, random)


def _parameter(value: Input, shape: tuple[int, ...], usage: Usage) -> np.ndarray | None:
    if len(shape) > 1 and math.prod(shape) > 1 and value.dims is not None:
        return None
    is_fixed = value.dims is not None and all(isinstance(dim, int) for dim in value.dims)
    for use in usage.uses(value.name, KEEP_VALUES):
        items = _parameter_items(use, math.prod(shape) if is_fixed else None, usage)
        if items is not None:
            return np.resize(items, shape) if is_fixed else np.array(items)
    return None


def _mask(shape: tuple[int, ...], inverted: bool) -> np.ndarray:
    """As for a batch whose last item is padded, so that masking has an effect and no row is empty."""
    mask = np.ones(shape, bool)
    if len(shape) > 1 and shape[0] > 1:
        mask[-1, ..., shape[-1] - shape[-1] // 3 :] = False
    return mask != inverted


def _floats(value: Input, shape: tuple[int, ...], uses: Sequence[Use], random: np.random.Generator) -> Any:
    width = np.float64 if value.dtype.itemsize > 4 else np.float32
    bounds = next((DOMAINS[use.node.op_type] for use in uses if use.node.op_type in DOMAINS), None)
    needs_positive = any(use.key in POSITIVE for use in uses) or value.dtype.name.endswith("e8m0fnu")
    if bounds is None and (needs_positive or is_called(value, POSITIVE_NAMES)):
        bounds = (0.5, 1.5)
    if bounds is not None:
        return bounds[0] + (bounds[1] - bounds[0]) * random.random(shape, width)
    real = random.standard_normal(shape, width)
    return real + 1j * random.standard_normal(shape, width) if value.dtype.kind == "c" else real


def _integers(
    value: Input, shapes: Shapes, uses: Sequence[Use], usage: Usage, random: np.random.Generator
) -> Any:
    shape, info = shapes[value.name], ml_dtypes.iinfo(value.dtype)
    longest = min((size for use in uses if (size := _sequence_length(use, usage))), default=None)
    if longest is None and len(shape) <= 1 and is_called(value, "lens?|lengths?"):
        longest = _padded_length(value, shapes, usage)
    if longest is not None:
        # The first is full, since models take the padded length from the largest.
        shortened = np.arange(math.prod(shape)).reshape(shape) * max(longest // 4, 1)
        return np.maximum(longest - shortened, max(longest // 2, 1))
    if is_called(value, "position_ids") and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if is_called(value, "sr|sampl(e|ing)_rate"):
        return np.full(shape, min(16000, info.max))
    if any(use.key in POSITIVE or _parameter_items(use, None, usage) for use in uses):
        low, high = 2, 4  # a divisor, an exponent, or one item of a shape
    elif info.bits <= 8:
        low, high = info.min, info.max  # pixels or quantised values
    elif any(use.node.domain not in STANDARD for use in uses):
        low, high = 0, 1  # an operator that we do not know may index with it
    else:
        low, high = 0, 9
    small = np.int8 if info.min < 0 else np.uint8
    return random.integers(min(low, info.max), min(high, info.max), shape, small, endpoint=True)


def _padded_length(lengths: Input, shapes: Shapes, usage: Usage) -> int | None:
    """The time axis of the input that these lengths describe: the one named most like them."""
    padded = [value for value in usage.inputs if len(value.dims or ()) > 1]
    if not padded:
        return None
    value = max(padded, key=lambda value: len(value.name) if lengths.name.startswith(value.name) else 0)
    dynamic = [axis for axis, dim in enumerate(value.dims or ()) if axis and not isinstance(dim, int)]
    return shapes[value.name][dynamic[-1] if dynamic else 1]


def _indices(uses: Sequence[Use], shape: tuple[int, ...], usage: Usage, random: np.random.Generator) -> Any:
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


def _parameter_items(use: Use, length: int | None, usage: Usage) -> list[float] | None:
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


def _sequence_length(use: Use, usage: Usage) -> int | None:
    """The length of the sequences, where this use is as their lengths."""
    if use.key == ("ReverseSequence", 1):
        return usage.size(use.node, 0, use.attribute("time_axis", 0)) or 1
    if use.key == ("Attention", 6):
        return usage.size(use.node, 1, -2) or 1
    if use.key in (("LSTM", 4), ("GRU", 4), ("RNN", 4)):
        return usage.size(use.node, 0, use.attribute("layout", 0)) or 1
    return None
