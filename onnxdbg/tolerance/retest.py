"""Running nodes again on kinder inputs, where the user's allow a difference that could hide a fault."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxdbg.base.store import numpy_dtype
from onnxdbg.base.thresholds import CLEARLY_WRONG_FACTOR, MOST_FLIPPED_SHARE
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.subgraphs import Rerun
from onnxdbg.graph.index import Origin
from onnxdbg.measure.distance import HALF_MAX, measure
from onnxdbg.measure.precision import REAL_FLOATS, Precision, is_float
from onnxdbg.tolerance.error_bound import error_bound

POSITIVE_SHARE = 0.75  # both signs, and a mean that a normalization has to remove


def passes_retest(trace: ReferenceTrace, rerun: Rerun | None, nodes: Sequence[int], name: str) -> bool | None:
    """Whether the output `name` is right on values of ordinary size. None if no such run could be made."""
    key = ("retest", rerun is None, tuple(nodes), name)
    if key not in trace.memo:
        # Constants are replaced only second, since a fault may depend on them.
        tiers = (_ordinary_inputs(trace, nodes, constants=constants) for constants in (False, True))
        answer = None
        for candidates in tiers:
            answers = (
                is_right_on(trace, rerun, nodes, name, changed, need_signal=True) for changed in candidates
            )
            if answer := next((found for found in answers if found is not None), answer):
                break
        trace.memo[key] = answer
    return trace.memo[key]


def is_right_on(
    trace: ReferenceTrace,
    rerun: Rerun | None,
    nodes: Sequence[int],
    name: str,
    changed: Mapping[str, np.ndarray],
    *,
    need_signal: bool = False,
) -> bool | None:
    """None if either side fails or, with `need_signal`, if the result is too odd to show a fault."""
    if rerun is None:
        return None
    given = trace.session.workspace.store(changed)
    expected = trace.replay(nodes, [name], given).values.get(name) if given else None
    if expected is None or (need_signal and not _has_signal(expected.read(), trace.precision(nodes))):
        return None
    actual = rerun(given, nodes, [name]).get(name)
    if actual is None:
        return None
    if actual.dtype != expected.dtype:
        return False
    difference, bound = measure(expected.read(), actual.read(), masks=False), error_bound(trace, nodes)[0]
    if difference is None or difference.nonfinite:
        return False
    if difference.unequal:  # fresh floats can lie on a boundary too
        return need_signal and difference.unequal <= MOST_FLIPPED_SHARE * expected.size
    return difference.l2 <= CLEARLY_WRONG_FACTOR * bound.l2


def _ordinary_inputs(
    trace: ReferenceTrace, nodes: Sequence[int], *, constants: bool
) -> Iterator[dict[str, np.ndarray]]:
    """Of both signs, then for operators with a smaller domain positive, and above 1."""
    graph, random = trace.graph, np.random.default_rng(0)
    read = {name for at in nodes for name in graph.reads[at]}.difference(graph.all_writes(nodes))
    floats = [
        n
        for n in sorted(read)
        if trace.dtype(n) in REAL_FLOATS and (constants or graph.origin[n] == Origin.DATA)
    ]
    if constants and all(graph.origin[name] == Origin.DATA for name in floats):
        return
    drawn = {}
    for name in floats:
        shape = trace.shape(name)
        drawn[name] = random.uniform(0.25, 0.9, shape) * np.where(
            random.random(shape) < POSITIVE_SHARE, 1, -1
        )
    for change in (np.asarray, np.abs, lambda values: 1 + np.abs(values)):
        yield {
            name: np.asarray(change(values)).astype(numpy_dtype(trace.dtype(name)))
            for name, values in drawn.items()
        }


def _has_signal(values: object, precision: Precision) -> bool:
    if not isinstance(values, np.ndarray) or not is_float(values.dtype.name):
        return True
    largest = float(np.abs(values.astype(np.float64)).max(initial=0))
    return precision.tiny / precision.l2 < largest < (HALF_MAX if precision.name == "float16" else np.inf)
