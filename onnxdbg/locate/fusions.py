"""Groups that differ when fused and are still no fault. Each rule gives its reason, or None."""

from __future__ import annotations

import numpy as np

from onnxdbg.inspectors._measure import measure
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.exhibit import in_float64
from onnxdbg.locate.flips import decides, is_on_the_boundary
from onnxdbg.locate.judge import judge
from onnxdbg.locate.rounding import FLIP, MOVING_OPS
from onnxdbg.locate.symptom import symptom
from onnxdbg.records import Tensor

QUANTIZING_OPS = frozenset({"QuantizeLinear", "DequantizeLinear"})
MOST_REQUANTIZED_SHARE = 1 / 3


def magnified_rounding(bench: Bench, trial: Trial, wrong: Tensor) -> str | None:
    """The last node is right on what the others, still fused, give it."""
    *others, last = trial.nodes
    writes = bench.graph.writes[last]
    if not others or wrong.name not in writes or not trial.values.keys() >= set(writes):
        return None
    with bench.scrutiny(ignored=bench.ignored, lenient=True):
        if not decides(bench, last) and symptom(bench, trial, [wrong.name], sure=True):
            return None
    upstream = bench.run(others)
    if upstream.failure or symptom(bench, upstream):
        return None
    ruling = judge(bench, [last], {**upstream.values, **trial.values}, "isolated")[last]
    if ruling.verdict in ("match", "tolerated") or is_on_the_boundary(bench, last, trial):
        op = bench.graph.ops[last]
        return ruling.reason or (FLIP.format(op=op) if decides(bench, last) else f"{op} magnifies rounding")
    return None


def merged_quantization(bench: Bench, trial: Trial, wrong: Tensor) -> str | None:
    graph = bench.graph
    quantizers = [graph.nodes[at] for at in trial.nodes if graph.ops[at] == "QuantizeLinear"]
    if not quantizers or wrong._difference is None or wrong._difference.nonfinite:
        return None
    gap = np.abs(wrong.actual.astype(np.float64) - wrong.expected.astype(np.float64))
    if graph.ops[graph.producer[wrong.name]] == "QuantizeLinear":
        # An integer kernel rounds once where the spelled-out nodes round several times, but without a bias.
        few = np.count_nonzero(gap) <= max(2, MOST_REQUANTIZED_SHARE * gap.size)
        return (
            "fused with its neighbours, it rounds a few values to the next step"
            if few and gap.max() <= 1
            else None
        )
    if all(graph.ops[at] in QUANTIZING_OPS | MOVING_OPS for at in trial.nodes):
        steps = sum(float(np.max(bench.array(quantizer.input[1]))) for quantizer in quantizers)
        return (
            "merged quantize and dequantize pairs move a value by up to a step"
            if gap.max() <= steps
            else None
        )
    return None


def reference_overflows(bench: Bench, trial: Trial, wrong: Tensor) -> str | None:
    if wrong._difference is None or not wrong._difference.nonfinite or wrong._limit is None:
        return None
    exact = in_float64(bench, trial.nodes, wrong.name)
    left = None if exact is None or not np.isfinite(wrong.actual).all() else measure(exact, wrong.actual)
    if left is None or left.nonfinite or left.l2 > wrong._limit.l2:
        return None
    return "the reference overflows between these nodes, and the fused form gives what float64 does"


RULES = (merged_quantization, reference_overflows, magnified_rounding)
