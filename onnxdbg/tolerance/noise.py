"""Whether rounding explains the difference of a group. Each rule gives its reason, or None."""

from __future__ import annotations

import math
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.subgraphs import SubgraphRun
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.inspectors._measure import measure
from onnxdbg.records import Difference, Limit
from onnxdbg.tolerance.error_bound import error_bound
from onnxdbg.tolerance.perturb import FIRST_OPSET, Noise, is_round, perturb_floats
from onnxdbg.tolerance.thresholds import NOISE_MARGIN, SMALLEST_MASK

if TYPE_CHECKING:
    from onnxdbg.tolerance.groups import GroupMismatch

DRAWS, MOST_DRAWS = 3, 7
MOST_PERTURBED = 1000
PERTURBED_TYPES = ("float16", "float32", "float64")
_NOISES: weakref.WeakKeyDictionary[ReferenceTrace, dict[str, Noise | None]] = weakref.WeakKeyDictionary()


def within_error_bound(group: GroupMismatch) -> str | None:
    difference, limit = _measurable(group), _limit(group)
    if difference and not difference.unequal and difference.l2 <= limit.l2 and difference.peak <= limit.peak:
        return "it is within the error bound of its nodes"
    return None


def within_noise(group: GroupMismatch) -> str | None:
    """Whether the reference moves as far when every node of the group rounds a little differently."""
    difference, trace, nodes = _measurable(group), group.trace, group.run.nodes
    if difference is None:
        return None
    # One draw that flips a comparison must not excuse everything, so as a rule most must agree.
    needed, most = (1, MOST_DRAWS) if group.criteria.any_draw else (DRAWS // 2 + 1, DRAWS)
    steps = (
        max(1, trace.limit(nodes).l2 / trace.precision(nodes).rounding) if group.criteria.whole_limit else 1
    )
    limit, margin, excusing = _limit(group), NOISE_MARGIN * steps, 0
    for draw in range(most):
        noise = _effect(trace, group.run, draw).get(group.tensor.name)
        if noise is not None and difference.unequal:
            excusing += difference.l2 <= margin * noise.l2
        elif noise is not None:
            excusing += (
                difference.l2 <= limit.l2 + margin * noise.l2
                and difference.peak <= limit.peak + margin * noise.peak
            )
        if excusing >= needed or excusing + most - draw - 1 < needed:
            break
    return "rounding adds up as far on the reference" if excusing >= needed else None


def _measurable(group: GroupMismatch) -> Difference | None:
    difference = group.tensor._difference
    # The least noise changes every number that was turned into text, so it would excuse anything there.
    return (
        None
        if difference is None or difference.nonfinite or group.tensor.expected_dtype == "string"
        else difference
    )


def _limit(group: GroupMismatch) -> Limit:
    trace, run, name = group.trace, group.run, group.tensor.name
    if trace.session.tolerance is not None:
        return trace.limit(run.nodes)
    if (key := f"bound {name}") not in run.memo:
        run.memo[key] = error_bound(trace, trace.graph.ancestors(trace.graph.producer[name], run.nodes), {})[
            0
        ]
    return run.memo[key]


def _effect(trace: ReferenceTrace, run: SubgraphRun, draw: int) -> dict[str, Difference | None]:
    """How far one draw of noise moves each output."""
    if (key := f"noise {draw}") not in run.memo:
        run.memo[key] = {}
        noises = _noises(trace, trace.graph.all_writes(run.nodes))
        if noises and trace.graph.opset >= FIRST_OPSET:
            piece = trace.cutter.cut(
                run.nodes, [n for n in run.outputs if n in trace.graph.producer], static=True
            )
            outcome = trace.session.reference.run(perturb_floats(piece.model, noises, draw), piece.feeds)
            run.memo[key] = {n: measure(trace.array(n), value.read()) for n, value in outcome.values.items()}
            outcome.discard()
    return run.memo[key]


def _noises(trace: ReferenceTrace, names: list[str]) -> dict[str, Noise]:
    """In a large graph a sample of the tensors is moved further, since independent errors add up as squares."""
    known = _NOISES.setdefault(trace, {})
    known.update({name: _noise(trace, name) for name in names if name not in known})
    noises = {name: noise for name in names if (noise := known[name])}
    stride = math.ceil(len(noises) / MOST_PERTURBED)
    return {
        name: replace(noise, relative=noise.relative * math.sqrt(stride))
        for at, (name, noise) in enumerate(noises.items())
        if noise.absolute or at % stride == 0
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


def _noise(trace: ReferenceTrace, name: str) -> Noise | None:
    graph, stored = trace.graph, trace.expected[name]
    if graph.origin[name] != Origin.DATA or stored.dtype not in PERTURBED_TYPES or not stored.size:
        return None
    at = graph.producer[name]
    quantizers = [graph.nodes[q] for q in graph.consumers.get(name, ()) if _ends_a_kernel(graph, q)]
    if graph.ops[at] in ops.KEEPS_MAGNITUDES and graph.parents(at) and not quantizers:
        return None
    values, precision = stored.read(), trace.precision([at])
    magnitudes = np.abs(values)
    if not np.isfinite(values).all() or (stored.dtype != "float16" and is_round(values, precision).all()):
        return None
    if values.min() <= -SMALLEST_MASK and magnitudes.max() >= 0.5 * np.finfo(values.dtype).max:
        return None
    # An integer kernel that takes the place of a quantization rounds some values to the next step.
    step = max(
        (float(np.max(trace.array(q.input[1]))) for q in quantizers if q.input[0] == name), default=0.0
    )
    return Noise(
        stored.dtype,
        max(float(magnitudes.mean(dtype=np.float64)), 1e-30),
        precision.rounding,
        step / (2 if precision.reduced else 64),
    )
