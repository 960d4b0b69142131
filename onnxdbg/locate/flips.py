"""Rounding that adds up over many nodes and tips one decision, such as a Ceil that sets a length.

No small group shows such a difference, and exposing tensors changes the rounding that causes it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxdbg.graph.index import Origin
from onnxdbg.inspectors._precision import is_float
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.exhibit import Exhibit
from onnxdbg.locate.judge import judge_alone
from onnxdbg.locate.ledger import Ledger
from onnxdbg.locate.rounding import EXACT, FLIP, JUMPING, MOVING_OPS
from onnxdbg.locate.shrink import Shows, first_showing
from onnxdbg.locate.symptom import boundary_tensors

LARGEST_FUSION = 63


def pin_flip(bench: Bench, ledger: Ledger, nodes: Sequence[int], shows: Shows) -> bool:
    """Retire the deciding nodes that are right in themselves and whose standing in ends the symptom.

    A fault upstream of them is not lost: their inputs are compared in the next round.
    """
    deciders = [at for at in nodes if decides(bench, at)]

    def cures(pinned: Sequence[int]) -> bool:
        return not shows(sorted(set(nodes).difference(pinned)))

    if not deciders or not cures(deciders):
        return False
    pinned = deciders[: first_showing(deciders, cures)]
    trial = bench.expose(pinned, apart=True)
    rulings = {} if trial.failure else {at: judge_alone(bench, at, trial.values) for at in pinned}
    if not rulings or any(ruling.mismatch for ruling in rulings.values()):
        return False
    flipped = rulings[pinned[-1]]
    flipped.verdict, flipped.reason = "tolerated", FLIP.format(op=bench.graph.ops[pinned[-1]])
    for at, ruling in rulings.items():
        ledger.retire(at, ruling)
    return True


def is_on_the_boundary(bench: Bench, at: int, trial: Trial) -> bool:
    """Whether each answer of this node is one that it gives when a computed input moves by a rounding step."""
    graph = bench.graph
    rounded = [
        name
        for name in graph.reads[at]
        if graph.producer.get(name) in trial.nodes
        and graph.ops[graph.producer[name]] not in EXACT | MOVING_OPS
        and is_float(bench.expected[name].dtype)
    ]
    if not rounded or not decides(bench, at):
        return False
    step = 2 * bench.precision([at]).rounding
    tensors = [boundary_tensors(bench, trial)[name] for name in graph.writes[at]]
    for tensor in tensors:
        exhibit = Exhibit(bench, at, {}, tensor, tensors)
        if tensor._difference is None or tensor.actual_dtype != tensor.expected_dtype:
            return False
        moved = ({n: bench.array(n) * (1 + sign * step)} for n in rounded for sign in (-1, 1))
        answers = [
            answer == exhibit.actual for answer in map(exhibit.on_reference, moved) if answer is not None
        ]
        if not np.logical_or.reduce([exhibit.expected == exhibit.actual, *answers]).all():
            return False
    return True


def decides(bench: Bench, at: int) -> bool:
    graph = bench.graph
    if graph.node_origin(at) != Origin.DATA:
        return False
    rounded = any(
        graph.origin[n] == Origin.DATA and is_float(bench.expected[n].dtype) for n in graph.reads[at]
    )
    discrete = any("float" not in bench.expected[name].dtype for name in graph.writes[at])
    return rounded and (discrete or graph.ops[at] in JUMPING)
