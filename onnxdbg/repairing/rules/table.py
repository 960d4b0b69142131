"""The table of repair rules, in the order in which they are tried.

A new rule is one function, with its family in another file of this folder, and one row here.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce

import numpy as np
import onnx

from onnxdbg.graph.opset import STANDARD
from onnxdbg.repairing.builder import Builder, NotApplicableError, Place
from onnxdbg.repairing.patch import Patch
from onnxdbg.repairing.rules import (
    bodies,
    elementwise,
    folding,
    indexing,
    layout,
    operands,
    precision,
    products,
    reductions,
    unrolling,
    windows,
)

# Takes a Builder and the node's inputs, and returns the tensors that replace its outputs.
Form = Callable[..., str | Sequence[str]]

POOLS = "MaxPool AveragePool LpPool"
PAIRWISE = " ".join(reductions.PAIRWISE)
SHOWN_LATER = ("error", "unsupported")  # the next node may be the one that trips over it


class Level(IntEnum):
    """How much a rule intrudes."""

    FOLD = 0
    TYPE = 1  # the node stays wrong, and its result is put right
    OPERANDS = 2
    BARRIER = 3
    EXPAND = 4
    PRECISION = 5
    TABULATE = 6  # forms whose size or cost grows with the tensors


@dataclass(frozen=True)
class Rule:
    """Yields equivalent forms of a place."""

    name: str
    patches: Callable[[Place], Iterable[Patch]]
    kinds: Collection[str] | None = None  # of the findings that it can help with
    level: Level = Level.EXPAND


def node(
    name: str,
    ops: str | None,
    description: str,
    form: Form,
    kinds: Collection[str] | None = None,
    *,
    corrects: bool = False,
) -> Rule:
    """A rule for one node at a time.

    `ops` are operators between spaces, `domain:Name` outside the standard; None is every operator. With `corrects`,
    the node keeps its fault of these `kinds`, and the form makes up for it. A form that computes sizes at run time
    is offered again with those sizes fixed, for the targets that need them so.
    """

    def variants(place: Place, culprit: onnx.NodeProto) -> list[Patch]:
        found, text = list[Patch](), description.format(op=culprit.op_type)
        for fix_sizes in (False, True):
            b = Builder(place.facts, culprit, fix_sizes=fix_sizes)
            with contextlib.suppress(NotApplicableError):
                patch = b.finish(
                    name, f"{text[:-1]}, at fixed sizes." if found else text, form(b, *culprit.input)
                )
                if not found or patch.assumptions != found[0].assumptions:
                    faults = frozenset((culprit.name, kind) for kind in kinds or () if corrects)
                    found.append(replace(patch, corrects=faults))
            if not b.computes_sizes:
                break
        return found

    def patches(place: Place) -> list[Patch]:
        chosen = [one for one in place.culprits if ops is None or _label(one) in ops.split()]
        by_node = [found for culprit in chosen if (found := variants(place, culprit))]
        if not place.alike:
            return [patch for found in by_node for patch in found]
        count = max(map(len, by_node), default=0)
        return [
            reduce(Patch.then, [found[min(at, len(found) - 1)] for found in by_node]) for at in range(count)
        ]

    return Rule(name, patches, kinds)


def expand(ops: str, how: str, form: Form) -> Rule:
    """A rule that computes an operator in another way."""
    return node("expand", ops, f"Computes {{op}} {how}.", form)


def beside_the_culprits(rule: Rule) -> Rule:
    """The rule for the other nodes that a fault needs. A node that only makes an operand constant can get the blame."""

    def patches(place: Place) -> Iterable[Patch]:
        others = [one for one in place.nodes if one not in place.culprits]
        return () if place.alike else rule.patches(replace(place, culprits=others, alike=True))

    return replace(rule, patches=patches)


def _label(one: onnx.NodeProto) -> str:
    return one.op_type if one.domain in STANDARD else f"{one.domain}:{one.op_type}"


EXPAND_OPERANDS = node(
    "explicit-broadcast",
    operands.BROADCASTING,
    "Expands {op}'s operands to the shape of its result.",
    operands.same_shape,
)
TABLE: dict[Level, list[Rule]] = {
    Level.FOLD: [
        node(
            "inline-if", "If", "Keeps only the branch that the fixed condition takes.", bodies.inline_branch
        ),
        Rule("fold", folding.fold_constants),
        expand("Dropout", "as the identity that it is outside training", elementwise.dropout),
        node("fix-operand", None, "Gives {op} its sizes or axes as constants.", folding.fix_parameters),
        Rule("freeze-input", folding.freeze_inputs),
        Rule("declare-sizes", folding.declare_sizes),
        node("drop-unused", None, "Drops results of {op} that nothing reads.", folding.drop_unused),
    ],
    Level.TYPE: [
        Rule("float32", precision.overflowing_stretch, ["nonfinite"]),
        node(
            "cast-result",
            None,
            "Casts the integer result of {op} to its declared type.",
            operands.cast_integer_results,
            ["dtype"],
            corrects=True,
        ),
        node(
            "cast-result",
            None,
            "Casts the result of {op} to its declared type.",
            operands.cast_results,
            ["dtype"],
            corrects=True,
        ),
        node(
            "reshape-result",
            None,
            "Reshapes the result of {op} to its shape.",
            operands.reshape_results,
            ["shape"],
            corrects=True,
        ),
    ],
    Level.OPERANDS: [
        node(
            "inline-function",
            None,
            "Puts the body of the function {op} in its place.",
            bodies.inline_function,
        ),
        node(
            "scalar-condition",
            "Loop",
            "Makes the condition that the Loop's body returns a scalar.",
            bodies.scalar_condition,
        ),
        node(
            "non-negative-count",
            "Loop",
            "Gives the Loop a trip count of 0 in place of a negative one.",
            bodies.non_negative_count,
        ),
        node(
            "non-negative-indices",
            operands.INDEXED,
            "Counts {op}'s negative indices from the start.",
            operands.non_negative_indices,
        ),
        node("explicit-axes", None, "Lists {op}'s axes, counted from the start.", operands.explicit_axes),
        node("explicit-sizes", "Split", "Gives Split the size of each part.", operands.explicit_split),
        node(
            "explicit-sizes",
            "Slice",
            "Gives Slice bounds that lie within its operand.",
            operands.explicit_slice,
        ),
        node(
            "explicit-sizes",
            "Reshape Expand",
            "Gives {op} every size of its result.",
            operands.explicit_shape,
        ),
        node(
            "explicit-defaults",
            None,
            "Writes out the defaults of {op}'s attributes.",
            operands.explicit_defaults,
        ),
        node(
            "explicit-defaults",
            None,
            "Gives {op} the operands that it leaves to their default.",
            operands.explicit_inputs,
        ),
        node(
            "explicit-broadcast",
            operands.BROADCASTING,
            "Gives {op}'s operands the same rank.",
            operands.same_rank,
        ),
        node(
            "drop-empty",
            "Concat",
            "Leaves the empty operands out of Concat.",
            operands.without_empty_operands,
        ),
        expand(
            "Pad", "with pads for every axis, and a Slice for those that are negative", layout.pad_and_crop
        ),
        expand("NonMaxSuppression", "on the boxes' corners", indexing.boxes_by_corners),
        expand("MatMul", "on operands of one rank", products.matmul_of_matrices),
        node(
            "restore-shape",
            None,
            "States the static shape of {op}'s result.",
            operands.restore_shape,
            SHOWN_LATER,
        ),
        node(
            "restore-shape",
            None,
            "States the static shape of {op}'s operand.",
            operands.restore_operand_shape,
            SHOWN_LATER,
        ),
        node(
            "cast-indices",
            "Gather GatherElements ScatterElements",
            "Gives {op} int64 indices.",
            operands.widen_indices,
        ),
        node("expand", "CastLike", "Names the type of a CastLike in a Cast.", operands.cast_like),
        node(
            "scalar-operand",
            None,
            "Gives {op} its one-element operands as scalars.",
            operands.scalar_operands,
        ),
        node(
            "explicit-padding",
            f"Conv ConvTranspose {POOLS}",
            "Writes out {op}'s window and padding.",
            windows.explicit_window,
        ),
        node("explicit-padding", f"Conv {POOLS}", "Moves {op}'s padding into a Pad.", windows.separate_pad),
        expand("LpPool", "on magnitudes", windows.pool_magnitudes),
    ],
    Level.BARRIER: [
        Rule("break-fusion", operands.break_fusion),
    ],
    Level.EXPAND: [
        # Elementwise
        expand("Abs", "with Max and Min", elementwise.absolute),
        expand("Abs", "with Where", lambda b, x: b.Where(b.Greater(x, 0), x, b.Sub(0, x))),
        expand("Neg", "with Mul", lambda b, x: b.Mul(x, -1)),
        expand("Add", "with Sub", lambda b, x, y: b.Sub(x, b.Neg(y))),
        expand("Sub", "with Add", lambda b, x, y: b.Add(x, b.Neg(y))),
        expand(
            "Add Mul Max Min And Or Xor Equal", "with its operands swapped", lambda b, *xs: b.again(*xs[::-1])
        ),
        expand("Div", "with Reciprocal", elementwise.div_by_reciprocal),
        expand("Div", "and corrects its rounding", elementwise.div_towards_zero),
        expand("Reciprocal", "with Div", lambda b, x: b.Div(1, x)),
        expand("Sqrt", "with Pow", elementwise.sqrt_by_pow),
        expand("Exp", "with Pow", lambda b, x: b.Pow(math.e, x)),
        expand("Pow", "by multiplying", elementwise.whole_power),
        expand("Pow", "with both operands in one float type", elementwise.power_in_one_type),
        expand("Mod", "with Div", elementwise.mod_by_div),
        expand("Mod", "and sets the sign", elementwise.mod_with_sign_set),
        expand("Sign", "with Where", elementwise.sign),
        expand("Floor", "with Ceil", lambda b, x: b.Neg(b.Ceil(b.Neg(x)))),
        expand("Ceil", "with Floor", lambda b, x: b.Neg(b.Floor(b.Neg(x)))),
        expand("Round", "with Floor", elementwise.round_to_even),
        expand("IsInf", "by comparing", elementwise.is_inf),
        expand("IsNaN", "by comparing", elementwise.is_nan),
        expand("Relu", "with Max", lambda b, x: b.Max(0, x)),
        expand("Relu", "with Where", lambda b, x: b.Where(b.Less(x, 0), 0, x)),
        expand("LeakyRelu PRelu", "with Where", elementwise.leaky),
        expand("LeakyRelu PRelu", "with Relu", elementwise.leaky_by_relu),
        expand("Elu Celu Selu", "with Exp and Tanh", elementwise.elu),
        expand("ThresholdedRelu", "with Where", lambda b, x: b.Where(b.Greater(x, b.get("alpha")), x, 0)),
        expand("Shrink", "with Where", elementwise.shrink),
        expand("Sigmoid", "with Exp", elementwise.sigmoid_by_exp),
        expand("Tanh", "with Sigmoid", elementwise.tanh_by_sigmoid),
        expand("Softplus", "with Log and Exp", elementwise.softplus),
        expand("Softsign", "with Div", lambda b, x: b.Div(x, b.Add(b.Abs(x), 1))),
        expand("Mish", "with Tanh", lambda b, x: b.Mul(x, b.Tanh(elementwise.softplus(b, x)))),
        expand("HardSigmoid HardSwish", "with Max and Min", elementwise.hard_sigmoid),
        expand(
            "Gelu com.microsoft:Gelu com.microsoft:BiasGelu com.microsoft:FastGelu",
            "by its formula",
            elementwise.gelu,
        ),
        expand("com.microsoft:QuickGelu", "with Sigmoid", elementwise.quick_gelu),
        expand("Tan", "with Sin and Cos", lambda b, x: b.Div(b.Sin(x), b.Cos(x))),
        expand("Sin", "with Tan", elementwise.sin_by_tan),
        expand("Sin", "with Cos", elementwise.sin_by_cos),
        expand("Cos", "with Sin", elementwise.cos_by_sin),
        expand("Sinh", "with Exp and Tanh", lambda b, x: b.Mul(b.Tanh(x), elementwise.cosh(b, x))),
        expand("Cosh", "with Exp", elementwise.cosh),
        expand("Asin", "with Atan", lambda b, x: b.Atan(b.Div(x, b.Sqrt(b.Mul(b.Sub(1, x), b.Add(1, x)))))),
        expand("Acos", "with Atan", lambda b, x: b.Mul(b.Atan(b.Sqrt(b.Div(b.Sub(1, x), b.Add(1, x)))), 2)),
        expand("Atanh", "with Log", elementwise.atanh),
        expand("Acosh", "with Log", elementwise.acosh),
        expand("Asinh", "with Log", elementwise.asinh),
        expand("Clip", "with Max and Min", elementwise.clip),
        expand("Sum", "with Add", lambda b, *xs: reduce(b.Add, xs)),
        expand("Mean", "with Add", elementwise.mean_by_add),
        expand("Max Min", "two operands at a time", lambda b, *xs: reduce(getattr(b, b.op), xs)),
        expand("Max Min", "with Where", elementwise.extreme_by_where),
        expand("Less", "with Greater", lambda b, x, y: b.Greater(y, x)),
        expand("Greater", "with Less", lambda b, x, y: b.Less(y, x)),
        expand("LessOrEqual", "with Less and Equal", lambda b, x, y: b.Or(b.Less(x, y), b.Equal(x, y))),
        expand("GreaterOrEqual", "with Less and Equal", lambda b, x, y: b.Or(b.Less(y, x), b.Equal(x, y))),
        expand(
            "Equal", "with two comparisons", lambda b, x, y: b.And(b.LessOrEqual(x, y), b.LessOrEqual(y, x))
        ),
        expand("Not And Or", "on integers", elementwise.logic_on_integers),
        expand("Xor", "with And and Or", lambda b, x, y: b.And(b.Or(x, y), b.Not(b.And(x, y)))),
        expand("Where", "with And and Or", elementwise.where_of_booleans),
        expand("Where", "with the opposite condition", lambda b, test, x, y: b.Where(b.Not(test), y, x)),
        expand("BitShift", "with powers of two", elementwise.shift),
        expand("BitwiseNot", "with Sub", lambda b, x: b.Sub(~np.zeros((), b.dtype(x)), x)),
        expand("BitwiseOr", "with BitwiseAnd", lambda b, x, y: b.Add(b.Sub(x, b.BitwiseAnd(x, y)), y)),
        expand("BitwiseXor", "with BitwiseAnd", lambda b, x, y: b.Sub(b.BitwiseOr(x, y), b.BitwiseAnd(x, y))),
        expand("BitwiseAnd", "with BitwiseOr", lambda b, x, y: b.Sub(b.BitwiseOr(x, y), b.BitwiseXor(x, y))),
        expand("Cast", "with its rounding or its test spelled out", elementwise.cast_in_steps),
        EXPAND_OPERANDS,
        # Layout
        expand("Split", "with Slice", layout.split_by_slices),
        expand("Slice", "with Gather", layout.slice_by_gather),
        expand("Shape", "as a part of the whole shape", layout.shape_by_slice),
        expand("Size", "from the shape", layout.size_by_shape),
        expand("Flatten", "with Reshape", layout.flatten_by_reshape),
        expand("Squeeze Unsqueeze", "with Reshape", layout.squeeze_by_reshape),
        expand("Reshape", "by way of a flat tensor", layout.reshape_in_steps),
        expand("Expand", "by broadcasting", layout.expand_by_broadcast),
        expand("Expand Tile", "with Gather", layout.repeat_by_gather),
        expand("Tile", "with Concat", layout.tile_by_concat),
        expand("ConstantOfShape", "with Expand", layout.fill_by_expand),
        expand("Range", "from a constant ramp", layout.range_by_ramp),
        expand("Transpose", "one pair of axes at a time", layout.transpose_in_steps),
        expand("Concat", "two operands at a time", layout.concat_in_pairs),
        expand("DepthToSpace SpaceToDepth", "with Reshape and Transpose", layout.blocks_by_transpose),
        expand("Pad", "with Gather and Where", layout.pad_by_gather),
        expand("Trilu", "with Where", layout.triangle_by_where),
        expand("ReverseSequence", "with GatherElements", layout.reverse_by_gather),
        # Indexing
        expand("GatherElements", "with a Gather from the flat data", indexing.elements_by_gather),
        expand("GatherND", "with a Gather of rows", indexing.rows_by_gather),
        expand("Gather", "with GatherND along the first axis", indexing.gather_by_rows),
        expand("ScatterElements", "with a ScatterND into the flat data", indexing.elements_by_rows),
        expand("OneHot", "with Equal and Where", indexing.one_hot_by_equal),
        expand("ArgMax ArgMin", "with Equal and a reduction", indexing.argument_by_equal),
        expand("Hardmax", "with Equal and a reduction", indexing.hardmax_by_equal),
        expand("TopK", "along the last axis, for the largest values", indexing.top_along_last),
        expand("CumSum CumProd", "by combining shifted copies", indexing.running_by_shifts),
        # Products and quantization
        expand("Gemm com.microsoft:FusedMatMul", "with MatMul", products.gemm_by_matmul),
        expand("MatMul", "with Einsum", products.matmul_by_einsum),
        expand("DequantizeLinear", "with Sub and Mul", precision.dequantize),
        expand("QuantizeLinear", "with Div and Round", precision.quantize),
        expand("MatMulInteger", "with a MatMul of int32", precision.matmul_integer),
        expand("ConvInteger", "with Conv", precision.conv_integer),
        expand(
            "QLinearMatMul QLinearConv", "on the codes, and rescales the result", precision.product_of_codes
        ),
        # Reductions
        expand("ReduceL1", "with ReduceSum", lambda b, x, *_: reductions.over(b, "ReduceSum", b.Abs(x))),
        expand(
            "ReduceSumSquare", "with ReduceSum", lambda b, x, *_: reductions.over(b, "ReduceSum", b.Mul(x, x))
        ),
        expand("ReduceLogSum", "with ReduceSum", lambda b, x, *_: b.Log(reductions.over(b, "ReduceSum", x))),
        expand("GlobalAveragePool", "with ReduceMean", lambda b, x: reductions.over(b, "ReduceMean", x)),
        expand("GlobalMaxPool", "with ReduceMax", lambda b, x: reductions.over(b, "ReduceMax", x)),
        expand("ReduceL2 GlobalLpPool", "with ReduceSum", reductions.norm),
        expand("ReduceLogSumExp", "with ReduceSum", reductions.log_sum_exp),
        expand("ReduceMean", "with ReduceSum", reductions.mean_by_sum),
        expand("ReduceMin ReduceMax", "with its opposite", reductions.by_opposite),
        expand(f"{PAIRWISE} ReduceMean", "as the identity that it is over no axis", reductions.over_no_axis),
        expand(f"{PAIRWISE} ReduceMean", "one axis at a time", reductions.axis_by_axis),
        expand("Softmax LogSoftmax", "with Exp and ReduceSum", reductions.softmax_by_exp),
        expand("LayerNormalization", "with ReduceMean", reductions.layer_norm),
        expand("RMSNormalization SimplifiedLayerNormalization", "with ReduceMean", reductions.rms_norm),
        expand(
            "com.microsoft:SkipLayerNormalization com.microsoft:SkipSimplifiedLayerNormalization",
            "with ReduceMean",
            reductions.skip_norm,
        ),
        expand("InstanceNormalization", "with ReduceMean", reductions.instance_norm),
        expand("GroupNormalization", "with ReduceMean", reductions.group_norm),
        expand("MeanVarianceNormalization", "with ReduceMean", reductions.mean_variance_norm),
        expand("BatchNormalization", "with Mul and Add", reductions.batch_norm),
        expand("LpNormalization", "with ReduceSum", reductions.lp_norm),
        expand("LRN", "with Slice and Add", reductions.local_response),
        # Windows
        expand(
            "Resize Upsample",
            "with Gather and constant weights, one axis at a time",
            windows.resize_by_gather,
        ),
        expand("Resize Upsample", "from copies of its pixels", windows.resize_by_copies),
        expand("Conv ConvTranspose", "with its bias added afterwards", windows.separate_bias),
        expand("Conv ConvTranspose", "one group at a time", windows.group_by_group),
        expand("ConvTranspose", "with a Conv of the input spread out", windows.transposed_by_conv),
        expand(POOLS, "from shifted slices", windows.pool_by_slices),
        expand(POOLS, "with Gather and a reduction, one axis at a time", windows.pool_by_gather),
        # Sequences
        Rule("unpack-sequence", unrolling.without_sequences),
        # ONNX writes its functions for clarity, and some overflow or cancel, so they come after the forms above.
        node(
            "function-body",
            None,
            "Computes {op} by the function that defines it in ONNX.",
            bodies.function_body,
        ),
        beside_the_culprits(EXPAND_OPERANDS),
    ],
    Level.PRECISION: [
        Rule("float32", precision.group_in_float32),
        node("widen", None, "Computes {op} in a wider type.", precision.widen),
        node(
            "widen",
            precision.PICKING,
            "Computes {op} in float32, which holds these integers exactly.",
            precision.small_integers_as_floats,
        ),
    ],
    Level.TABULATE: [
        node(
            "both-branches",
            "If",
            "Computes both branches of the If, and picks with Where.",
            bodies.both_branches,
        ),
        node("unroll", "Loop", "Writes out each pass of the Loop.", unrolling.unroll_loop),
        node("unroll", "Scan", "Writes out each pass of the Scan.", unrolling.unroll_scan),
        expand("Col2Im", "with Gather and ReduceSum", layout.columns_by_gather),
        expand(
            "Scatter ScatterElements ScatterND",
            "by comparing each index with each place",
            indexing.scatter_by_comparing,
        ),
        expand("TopK", "by counting the values that come before each one", indexing.top_by_ranks),
        expand(
            "CumSum CumProd",
            "along every axis, and picks the one that is asked for",
            indexing.running_along_any_axis,
        ),
        expand("Gather", "with a Slice for each index", indexing.gather_by_slices),
        expand("MatMul", "with Mul and ReduceSum", products.matmul_by_sum),
        expand("Einsum", "with Mul and ReduceSum", products.einsum_by_sum),
        expand("DFT", "with MatMul", products.dft_by_matmul),
        expand("STFT", "with Conv", products.stft_by_conv),
        expand("RNN GRU LSTM", "step by step", unrolling.unroll_recurrent),
        expand(PAIRWISE, "term by term", reductions.term_by_term),
        expand("GridSample", "with GatherElements", windows.grid_by_gather),
        expand("Conv", "with Gather and MatMul", windows.conv_by_matmul),
        expand("Conv", "with Slice and MatMul", windows.conv_by_slices),
        expand("MaxPool", "and its indices with Gather and ArgMax", windows.pool_with_indices),
    ],
}
ORDERED = [replace(rule, level=level) for level, rules in TABLE.items() for rule in rules]
