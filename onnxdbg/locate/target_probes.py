"""One-node models with nothing of the user's, which show what a target does to any model."""

from __future__ import annotations

import numpy as np
import onnx

from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.cut import Piece
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.inspectors._compare import mismatch
from onnxdbg.runner.outcome import Failure, same_fault
from onnxdbg.runner.store import Stored, numpy_dtype

HARMLESS_OPS = ("Identity", "Max")  # two, so that a fault in one of them is not taken for a habit


def fails_on_anything(runner: SubgraphRunner, failure: Failure) -> bool:
    value = _plain(runner, "float32", (2, 3))
    return all(same_fault(failure, _pass_through(runner, op, value).failure) for op in HARMLESS_OPS)


def needs_output_sizes(runner: SubgraphRunner) -> bool:
    """Whether the target refuses outputs whose sizes are left open, as ours are."""
    value = _plain(runner, "float32", (2, 3))
    if not _pass_through(runner, "Identity", value, sized=False).failure:
        return False
    return not _pass_through(runner, "Identity", value).failure


def changes_any_output(runner: SubgraphRunner, name: str, *, or_fails: bool) -> bool:
    """Whether ordinary values of this tensor's dtype and shape come back changed from a model that does nothing."""
    like = runner.trace.expected[name]
    if not is_array(like) or like.dtype == "string":
        return False
    value = _plain(runner, like.dtype, like.shape)
    limit = runner.session.precision([like.dtype]).limit(runner.session.tolerance)

    def is_changed(run: SubgraphRun) -> bool:
        if run.failure:
            return or_fails
        return mismatch(runner.trace.compare(name, run.values["~y"], limit, "isolated", value)) is not None

    return all(is_changed(_pass_through(runner, op, value)) for op in HARMLESS_OPS)


def _plain(runner: SubgraphRunner, dtype: str, shape: tuple[int, ...]) -> Stored:
    values = np.random.default_rng(0).uniform(0, 7, shape).astype(numpy_dtype(dtype))
    return runner.session.workspace.store({"~x": values})["~x"]


def _pass_through(runner: SubgraphRunner, op: str, value: Stored, *, sized: bool = True) -> SubgraphRun:
    source = runner.graph.model.proto
    result = value_info("~y", value, None if sized else [None] * len(value.shape))
    node = onnx.helper.make_node(op, ["~x"] * (2 if op == "Max" else 1), ["~y"], name="~control")
    body = onnx.helper.make_graph([node], "control", [value_info("~x", value)], [result])
    proto = onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import, graph=body)
    return runner.submit([], ["~y"], Piece(Model(proto), {"~x": value}))
