"""What a target does to any model, which is then no fault of the user's nodes."""

from __future__ import annotations

import numpy as np

from onnxdbg.base.store import Stored
from onnxdbg.engine.probes import pass_through, plain_values
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.types import is_array
from onnxdbg.measure.compare import mismatch
from onnxdbg.worker.outcome import Failure, same_fault

HARMLESS_OPS = ("Identity", "Max")  # two, so that a fault in one of them is not taken for a habit


def fails_on_anything(runner: SubgraphRunner, failure: Failure) -> bool:
    value = plain_values(runner.trace)
    return all(same_fault(failure, _pass_through(runner, op, value).failure) for op in HARMLESS_OPS)


def runs_no_other_model(runner: SubgraphRunner) -> bool:
    """Whether the target is bound to one model, as a function that calls a compiled file is."""
    value = plain_values(runner.trace)
    results = (_pass_through(runner, op, value).values.get("~y") for op in HARMLESS_OPS)
    return not any(
        y and y.shape == value.shape and np.allclose(y.read(), value.read(), atol=0.5) for y in results
    )


def needs_output_sizes(runner: SubgraphRunner) -> bool:
    """Whether the target refuses outputs whose sizes are left open, as ours are."""
    value = plain_values(runner.trace)
    if not _pass_through(runner, "Identity", value, sized=False).failure:
        return False
    return not _pass_through(runner, "Identity", value).failure


def changes_any_output(runner: SubgraphRunner, name: str, *, or_fails: bool) -> bool:
    """Whether ordinary values of this tensor's dtype and shape come back changed from a model that does nothing."""
    like = runner.trace.expected[name]
    if not is_array(like) or like.dtype == "string":
        return False
    value = plain_values(runner.trace, like.dtype, like.shape)
    limit = runner.session.precision([like.dtype]).limit(runner.session.tolerance)

    def is_changed(run: SubgraphRun) -> bool:
        if run.failure:
            return or_fails
        return mismatch(runner.trace.compare(name, run.values["~y"], limit, "isolated", value)) is not None

    return all(is_changed(_pass_through(runner, op, value)) for op in HARMLESS_OPS)


def _pass_through(runner: SubgraphRunner, op: str, value: Stored, *, sized: bool = True) -> SubgraphRun:
    return runner.submit([], ["~y"], pass_through(runner.trace, op, value, sized=sized))
