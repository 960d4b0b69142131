"""Whether a group of nodes, run together, is further from the reference than rounding can carry it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.jitter import FIRST_OPSET, Jitter, jittered
from onnxdbg.inspectors._compare import Mismatch, mismatch
from onnxdbg.inspectors._measure import SMALLEST_MASK, measure
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.judge import judge_alone
from onnxdbg.locate.rounding import MARGIN, MOVING_OPS, is_round
from onnxdbg.locate.slack import slack
from onnxdbg.records import Difference, Tensor

DRAWS = 3
SURE_DRAWS = 7
MOST_JITTERED = 1000
JITTERED_TYPES = ("float16", "float32", "float64")


def boundary_tensors(bench: Bench, trial: Trial) -> dict[str, Tensor]:
    if "tensors" not in trial.memo:
        plain = bench.limit([])
        mixed = bench.limit(trial.nodes) != plain
        trial.memo["tensors"] = {
            name: bench.compare(
                name, value, bench.limit_at(name, trial.nodes) if mixed else plain, "isolated"
            )
            for name, value in trial.values.items()
        }
    return trial.memo["tensors"]


def symptom(
    bench: Bench, trial: Trial, only: Iterable[str] | None = None, *, sure: bool = False
) -> Mismatch | None:
    """The gravest difference in the trial's outputs. With `sure`, rounding gets every benefit of the doubt."""
    tensors = boundary_tensors(bench, trial)
    names = tensors if only is None else [name for name in only if name in tensors]
    differing = [
        tensors[name]
        for name in names
        if name not in bench.ignored and name in bench.graph.producer and mismatch(tensors[name])
    ]
    found = mismatch(*differing)
    if found is None or found.kind in ("dtype", "shape"):
        return found
    if len(trial.nodes) == 1 and trial.values.keys() >= set(bench.graph.writes[trial.nodes[0]]):
        return judge_alone(bench, trial.nodes[0], trial.values).mismatch
    return mismatch(*(tensor for tensor in differing if not _is_rounding(bench, trial, tensor, sure)))


def _is_rounding(bench: Bench, trial: Trial, tensor: Tensor, sure: bool) -> bool:
    difference, limit = tensor._difference, tensor._limit
    # The least noise changes every number that was turned into text, so it would excuse anything there.
    if difference is None or limit is None or difference.nonfinite or tensor.expected_dtype == "string":
        return False
    if bench.lab.tolerance is None and not difference.unequal:
        key = f"slack {tensor.name}"
        if key not in trial.memo:
            trial.memo[key] = slack(
                bench, bench.graph.ancestors(bench.graph.producer[tensor.name], trial.nodes), {}
            )[0]
        limit = trial.memo[key]
        if difference.l2 <= limit.l2 and difference.peak <= limit.peak:
            return True
    # One draw that flips a comparison must not excuse everything, so most must agree.
    needed, most = (1, SURE_DRAWS) if sure else (DRAWS // 2 + 1, DRAWS)
    precision = bench.precision(trial.nodes)
    margin = MARGIN * (max(1, bench.limit(trial.nodes).l2 / precision.rounding) if bench.lenient else 1)
    excusing = 0
    for draw in range(most):
        noise = _noise(bench, trial, draw).get(tensor.name)
        if noise is not None and difference.unequal:
            excusing += difference.l2 <= margin * noise.l2
        elif noise is not None:
            excusing += (
                difference.l2 <= limit.l2 + margin * noise.l2
                and difference.peak <= limit.peak + margin * noise.peak
            )
        if excusing >= needed or excusing + most - draw - 1 < needed:
            break
    return excusing >= needed


def largest_error(bench: Bench, trial: Trial, only: Iterable[str] | None = None) -> float:
    tensors = boundary_tensors(bench, trial)
    errors = (tensors[name].error for name in (tensors if only is None else only))
    return max((math.inf if error is None else error for error in errors), default=0.0)


def _noise(bench: Bench, trial: Trial, draw: int) -> dict[str, Difference | None]:
    """How far each output moves on the reference when every node of the group rounds a little differently."""
    key = f"noise {draw}"
    if key not in trial.memo:
        trial.memo[key] = {}
        outputs = [name for name in trial.outputs if name in bench.graph.producer]
        if "jitters" not in trial.memo:
            trial.memo["jitters"] = _jitters(bench, bench.graph.all_writes(trial.nodes))
        if trial.memo["jitters"] and bench.graph.opset >= FIRST_OPSET:
            piece = bench.cutter.cut(trial.nodes, outputs, static=True)
            outcome = bench.lab.reference.run(jittered(piece.model, trial.memo["jitters"], draw), piece.feeds)
            trial.memo[key] = {
                n: measure(bench.array(n), value.read()) for n, value in outcome.values.items()
            }
            outcome.discard()
    return trial.memo[key]


def _jitters(bench: Bench, names: list[str]) -> dict[str, Jitter]:
    """In a large graph a sample of the tensors is moved further, since independent errors add up as squares."""
    for name in names:
        if name not in bench.jitters:
            bench.jitters[name] = _make_jitter(bench, name)
    jitters = {name: jitter for name in names if (jitter := bench.jitters[name])}
    stride = math.ceil(len(jitters) / MOST_JITTERED)
    return {
        name: replace(jitter, relative=jitter.relative * math.sqrt(stride))
        for at, (name, jitter) in enumerate(jitters.items())
        if jitter.absolute or at % stride == 0
    }


def _ends_a_kernel(graph: Graph, at: int) -> bool:
    """A quantization, unless it is half of two pairs in a row, whose merging gets a verdict of its own."""
    if graph.ops[at] != "QuantizeLinear" or any(
        graph.ops[p] == "DequantizeLinear" for p in graph.parents(at)
    ):
        return False
    return all(
        graph.ops[after] != "QuantizeLinear" for pair in graph.children(at) for after in graph.children(pair)
    )


def _make_jitter(bench: Bench, name: str) -> Jitter | None:
    graph, stored = bench.graph, bench.expected[name]
    if graph.origin[name] != Origin.DATA or stored.dtype not in JITTERED_TYPES or not stored.size:
        return None
    at = graph.producer[name]
    quantizers = [graph.nodes[q] for q in graph.consumers.get(name, ()) if _ends_a_kernel(graph, q)]
    if graph.ops[at] in MOVING_OPS and graph.parents(at) and not quantizers:
        return None
    values, precision = stored.read(), bench.precision([at])
    magnitudes = np.abs(values)
    if not np.isfinite(values).all() or (stored.dtype != "float16" and is_round(values, precision).all()):
        return None
    if values.min() <= -SMALLEST_MASK and magnitudes.max() >= 0.5 * np.finfo(values.dtype).max:
        return None
    # An integer kernel that takes the place of a quantization rounds some values to the next step.
    step = max(
        (float(np.max(bench.array(q.input[1]))) for q in quantizers if q.input[0] == name), default=0.0
    )
    return Jitter(
        stored.dtype,
        max(float(magnitudes.mean(dtype=np.float64)), 1e-30),
        precision.rounding,
        step / (2 if precision.reduced else 64),
    )
