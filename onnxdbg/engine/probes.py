"""One-node models with nothing of the user's, which show what a target does to any model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.engine.cases import CaseRun, RunnableCase
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.worker.outcome import Failure, same_fault

HARMLESS_OPS = (
    "Identity",
    "Max",
)  # two, so that a fault in one of them is not taken for a trait of the target
InputKind = tuple[str, int, bool]  # the dtype, the rank, and whether it is empty
ORDINARY_INPUTS = {("float32", rank, False) for rank in (1, 2, 3, 4)}


def input_kind(value: Stored) -> InputKind:
    return value.dtype, len(value.shape), not value.size


class Probes:
    """What a target does to any model is no fault of the user's nodes."""

    def __init__(self, trace: ReferenceTrace) -> None:
        self.trace, self.worker = trace, trace.session.target

    def fails_on_anything(self, failure: Failure) -> bool:
        return all(same_fault(failure, self._run(op).outcome.failure) for op in HARMLESS_OPS)

    def refused_inputs(self, feeds: Mapping[str, Stored], failure: Failure) -> dict[str, Stored]:
        """The inputs with which even a model that does nothing fails in this way."""
        kinds = {
            n: input_kind(value) for n, value in feeds.items() if is_array(value) and value.dtype != "string"
        }
        odd = {name: kind for name, kind in kinds.items() if kind not in ORDINARY_INPUTS}
        return {name: feeds[name] for name, kind in odd.items() if same_fault(failure, self._refusal(kind))}

    def _refusal(self, kind: InputKind) -> Failure | None:
        known, (dtype, rank, empty) = self.trace.session.refusals, kind
        if kind not in known:
            shape = (0 if empty else 2,) * rank
            found = self._run("Identity", dtype, shape).outcome.failure
            again = found and self._run("And" if dtype == "bool" else "Max", dtype, shape).outcome.failure
            known[kind] = (
                found if found and same_fault(found, again) and not self._run().outcome.failure else None
            )
        return known[kind]

    def runs_no_other_model(self) -> bool:
        """Whether the target is bound to one model, as a function that calls a compiled file is."""
        given = self._case().feeds["~x"].read()
        results = (self._run(op).outcome.values.get("~y") for op in HARMLESS_OPS)
        return not any(
            y and y.shape == given.shape and np.allclose(y.read(), given, atol=0.5) for y in results
        )

    def needs_output_sizes(self) -> bool:
        """Whether the target refuses outputs whose sizes are left open, as ours are."""
        return bool(self._run(sized=False).outcome.failure) and not self._run().outcome.failure

    def changes_any_output(self, like: Stored, *, or_fails: bool) -> bool:
        """Whether ordinary values of this dtype and shape come back changed from a model that does nothing."""
        if not is_array(like) or like.dtype == "string":
            return False
        runs = (self._run(op, like.dtype, like.shape) for op in HARMLESS_OPS)
        return all(or_fails if run.outcome.failure else run.mismatch for run in runs)

    def recover(self, failure: Failure) -> None:
        """Replace a worker that this error leaves broken for every later model, as some of CUDA's do."""
        if failure.kind != "error" or failure.is_before_running:
            return
        known = self.trace.session.lasting_errors
        lasts = next((lasts for earlier, lasts in known if same_fault(earlier, failure)), None)
        if lasts is None:
            lasts = False
            if self._case().run(self.worker).outcome.failure:
                self.worker.restart()
                lasts = not self._case().run(self.worker).outcome.failure
            known.append((failure, lasts))
        elif lasts:
            self.worker.restart()

    def _run(self, *arguments: Any, **keywords: Any) -> CaseRun:
        run = self._case(*arguments, **keywords).run(self.worker)
        if run.outcome.failure:
            self.recover(run.outcome.failure)
        return run

    def _case(
        self,
        op: str = "Identity",
        dtype: str = "float32",
        shape: tuple[int, ...] = (2, 3),
        *,
        sized: bool = True,
    ) -> RunnableCase:
        """A model whose output is its input."""
        session, source = self.trace.session, self.trace.graph.model.proto
        values = np.random.default_rng(0).uniform(0, 7, shape).astype(numpy_dtype(dtype))
        value = session.workspace.store({"~x": values})["~x"]
        result = value_info("~y", value, None if sized else [None] * len(shape))
        node = onnx.helper.make_node(op, ["~x"] * (1 if op == "Identity" else 2), ["~y"], name="~control")
        body = onnx.helper.make_graph([node], "control", [value_info("~x", value)], [result])
        proto = onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import, graph=body)
        limit = session.precision([dtype]).limit(session.tolerance)
        return RunnableCase(Model(proto), {"~x": value}, {"~y": value}, limit)
