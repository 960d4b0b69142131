"""A small model with its expected outputs: as a record for a reproducer, and as something to try variants of."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Case, Limit
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.measure.compare import Mismatch, compare, mismatch
from onnxdbg.worker.code import with_widening
from onnxdbg.worker.outcome import Outcome
from onnxdbg.worker.runner import Runner

MOST_BYTES = 1900 << 20  # one protobuf holds 2 GB
# A target parses its own source for its script, and two threads in Python 3.11's `ast.parse` can fail.
_parsing = threading.Lock()


@dataclass(frozen=True)
class CaseRun:
    """How a case, or a variant of it, did on a target."""

    outcome: Outcome
    mismatch: Mismatch | None

    @property
    def kind(self) -> str | None:
        """As for a finding; None if nothing went wrong."""
        wrong = self.outcome.failure or self.mismatch
        return wrong.kind if wrong else None


@dataclass(frozen=True)
class RunnableCase:
    """Runs a small model or a variant of it, and judges the outputs by the limit alone: no tolerance rule applies."""

    model: Model
    feeds: Mapping[str, Stored]
    expected: Mapping[str, Stored]  # at least the model's outputs
    limit: Limit

    @classmethod
    def of(cls, case: Case, workspace: Workspace) -> RunnableCase:
        feeds, expected = (
            workspace.store({name: source.read() for name, source in side.items()})
            for side in (case.inputs, case.expected)
        )
        return cls(Model(onnx.ModelProto.FromString(case.model)), feeds, expected, case.limit)

    def run(self, worker: Runner, variant: Model | None = None, **options: Any) -> CaseRun:
        """A variant has the same outputs and needs no other inputs. `options` are those of `Runner.run`."""
        model = variant or self.model
        inputs = {value.name for value in model.proto.graph.input}
        outcome = worker.run(model, {n: value for n, value in self.feeds.items() if n in inputs}, **options)
        return CaseRun(outcome, self.judge(outcome.values, worker.workspace))

    def judge(self, actual: Mapping[str, Stored], workspace: Workspace) -> Mismatch | None:
        typed = with_types(actual, self.expected, workspace).items()
        return mismatch(
            *(compare(n, self.expected[n], value, self.limit, "isolated", workspace) for n, value in typed)
        )


def with_types(
    values: Mapping[str, Stored], expected: Mapping[str, Stored], workspace: Workspace
) -> dict[str, Stored]:
    """A shape object or a plain number has no dtype or rank of its own, so it takes the expected ones."""
    typed = {}
    for name, value in values.items():
        like = expected.get(name)
        if not value.untyped or like is None or not is_array(like) or like.dtype == "string":
            continue
        if (value.dtype, value.shape) != (like.dtype, like.shape):
            array = value.read()
            cast = array.astype(numpy_dtype(like.dtype))
            array = cast if "float" in like.dtype or np.array_equal(cast, array) else array
            typed[name] = array.reshape(like.shape) if array.size == like.size == 1 else array
    return {**values, **(workspace.store(typed) if typed else {})}


def case_maker(
    worker: Runner,
    build: Callable[[], tuple[RunnableCase, onnx.ModelProto | None]],
    versions: Mapping[str, str] | None = None,
) -> Callable[[], Case]:
    """For `Finding.make_case`. The Case is built on demand, since it copies weights, and holds no worker.

    `build` gives the case, and the rewritten model that the worker's target is to run in its place, if any.
    """
    target, facts, timeout, workspace = worker.target, worker.facts, worker.timeout, worker.workspace

    def make() -> Case:
        case, converted = build()
        proto = with_weights(case.model)
        expected = {output.name: case.expected[output.name] for output in proto.graph.output}
        for output, value in zip(proto.graph.output, expected.values(), strict=False):
            if not output.type.tensor_type.HasField("shape") and is_array(value):
                output.CopyFrom(value_info(output.name, value, [None] * len(value.shape)))
        with _parsing:
            code = with_widening(target.code(converted or proto), converted or proto, facts["narrows"])
        return Case(
            model=proto.SerializeToString(),
            inputs={name: workspace.keep(value) for name, value in case.feeds.items()},
            expected={name: workspace.keep(value) for name, value in expected.items()},
            code=code,
            versions={**(versions or {}), **facts["versions"]},
            limit=case.limit,
            timeout=timeout,
            python=target.python,
            page=target.page(converted or proto),
            converted=converted.SerializeToString() if converted else None,
        )

    return make


def with_weights(model: Model) -> onnx.ModelProto:
    if model.weight_bytes() > MOST_BYTES:
        raise OnnxdbgError(
            "The smallest graph that shows this fault has over 2 GB of weights, too many for one file."
        )
    return model.with_weights()
