"""Runs subgraphs of both models on one sample, and carries values between their types."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx

from onnxdbg.base.records import Limit, Tensor
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.base.thresholds import MASK_LEVEL_WIDTH, MOST_MASK_LEVELS
from onnxdbg.engine.batches import MOST_FAILURES, parts, run_together
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph.cut import Cutter, Subgraph
from onnxdbg.graph.index import Graph
from onnxdbg.graph.types import inferred_types, is_array
from onnxdbg.measure.distance import HALF_MAX, SMALLEST_MASK, mask_threshold
from onnxdbg.measure.precision import is_float
from onnxdbg.search.regions.cut import run_with_inputs_replaced
from onnxdbg.search.rewrite.load import Rewrite
from onnxdbg.search.rewrite.pairs import Counterpart, Pairs
from onnxdbg.worker.outcome import Failure, Outcome
from onnxdbg.worker.runner import Runner


class RewriteRunner:
    """Runs both models. `trace` holds the original with the reference's values, and `worker` runs the rewrite."""

    def __init__(
        self,
        trace: ReferenceTrace,
        rewrite: Rewrite,
        worker: Runner,
        extra: Mapping[str, Stored] | None = None,
    ) -> None:
        """`extra` feeds the inputs of a body that have no counterpart."""
        self.extra = dict(extra or {})
        self.trace = trace
        self.session = trace.session
        self.rewrite = rewrite
        self.worker = worker
        self.ours = trace.graph
        inputs = {value.name for value in rewrite.model.proto.graph.input}
        self.theirs = Graph(
            rewrite.model, inputs.intersection([*map(rewrite.name_of, trace.feeds), *self.extra])
        )
        self.seen: dict[str, Stored] = {}  # the rewrite's own values, with the error that has accumulated
        self.failures: dict[int, Failure] = {}  # of its nodes, in that run
        self.substituted: set[str] = set()  # in `seen`, but taken from the reference
        self._decoded: dict[tuple[str, Stored], Stored] = {}
        self._fed: dict[tuple[str, str], Stored] = {}

    def on_rewrite(
        self, nodes: Sequence[int], outputs: Iterable[str], given: Mapping[str, Stored]
    ) -> Outcome:
        return run_with_inputs_replaced(self.theirs, nodes, outputs, {**self.extra, **given}, self.submit)

    def on_original(
        self, nodes: Sequence[int], outputs: Iterable[str], given: Mapping[str, Stored]
    ) -> Outcome:
        reference, given = self.session.reference, {**self.trace.feeds, **given}
        return run_with_inputs_replaced(
            self.ours, nodes, outputs, given, lambda subgraph: reference.run(subgraph.model, subgraph.feeds)
        )

    def submit(self, subgraph: Subgraph[Stored]) -> Outcome:
        """Run a subgraph of the rewrite."""
        for tensor in subgraph.model.proto.graph.initializer if self.rewrite.dangling else ():
            if tensor.name in self.rewrite.dangling:
                message = f'the rewrite reads "{tensor.name}", which no node, input or initializer provides'
                return Outcome(failure=Failure("error", "dangling", message, "import"))
        with self.limited(self.worker):
            return self.worker.run(subgraph.model, subgraph.feeds)

    def limited(self, worker: Runner) -> contextlib.AbstractContextManager[None]:
        """The user's limits hold for the rewrite even where the reference runs it."""
        return worker.limited(timeout=self.session.timeout, deadline=self.session.deadline)

    def feeds(self, pairs: Pairs) -> dict[str, Stored]:
        return self.extra | self.all_fed((name for name in self.trace.feeds if name in pairs), pairs)

    def all_fed(self, names: Iterable[str], pairs: Pairs) -> dict[str, Stored]:
        """By the rewrite's names."""
        return {pairs[name].name: self.fed(name, pairs[name]) for name in names}

    def expose(self, pairs: Pairs) -> None:
        """Fill `seen`. The reference's values replace those of random nodes and of nodes that fail."""
        theirs, expected = self.theirs, self.trace.expected
        owners = {counterpart.name: name for name, counterpart in pairs.items()}
        pinned = {at for at in theirs.random if all(name in owners for name in theirs.writes[at])}
        self.seen.update(self.feeds(pairs))
        cutter = Cutter(theirs, self.seen)

        ready: list[int] = []  # those of the latest run whose inputs were there

        def substitute(some: Iterable[int]) -> None:
            for name in theirs.all_writes(some):
                if name in owners:
                    self.seen[name] = self.fed(owners[name], pairs[owners[name]])
                    self.substituted.add(name)

        def run(part: Sequence[int]) -> Outcome:
            ready.clear()
            made: set[str] = set()
            for at in part:
                if all(n in made or n in self.seen or n in theirs.initializers for n in theirs.reads[at]):
                    ready.append(at)
                    made.update(theirs.writes[at])
                else:
                    substitute([at])
            if not ready:
                return Outcome()
            wanted = [name for name in theirs.all_writes(ready) if name in owners] + theirs.boundary(ready)
            return self.submit(cutter.cut(ready, wanted, static=True))

        substitute(pinned)
        live = [at for at in theirs.producers_of(owners) if at not in pinned and at not in self.failures]
        for part in parts(
            live, lambda at: sum(expected[owners[n]].nbytes for n in theirs.writes[at] if n in owners)
        ):
            for _, outcome in run_together(
                part, run, lambda: len(ready) == 1 or len(self.failures) >= MOST_FAILURES
            ):
                self.seen.update(outcome.values)
                if outcome.failure:
                    self.failures[ready[0]] = outcome.failure
                    substitute(ready)

    def fed(self, name: str, other: Counterpart) -> Stored:
        """The reference's value in the type that the rewrite has there."""
        if (name, other.name) not in self._fed:
            self._fed[name, other.name] = self._convert(name, other)
        return self._fed[name, other.name]

    def decoded(self, name: str, other: Counterpart, value: Stored) -> Stored:
        """A value of the rewrite in the original's type, unless the change of type is a fault."""
        expected = self.trace.expected[name]
        if value.dtype == expected.dtype:
            return value
        if (name, value) not in self._decoded:
            converted = self._in_type_of(expected, other, value.read(), name in self.ours.outputs)
            self._decoded[name, value] = value if converted is None else self.store(converted)
        return self._decoded[name, value]

    def compare(self, name: str, other: Counterpart, value: Stored, limit: Limit, run: str) -> Tensor:
        """A value of the rewrite against the reference's, in the original's type."""
        tensor = self.trace.compare(name, self.decoded(name, other, value), limit, run)
        return _count_overflows(tensor) if value.dtype == "float16" != tensor.actual_dtype else tensor

    def store(self, value: object) -> Stored:
        return self.session.workspace.store({"": value})[""]

    def _in_type_of(self, expected: Stored, other: Counterpart, value: object, final: bool) -> object:
        if isinstance(value, list) and expected.items and is_float(expected.items[0].dtype):
            return [item.astype(numpy_dtype(expected.items[0].dtype)) for item in value]
        if not isinstance(value, np.ndarray) or not is_array(expected):
            return None
        if value.dtype == object or expected.dtype == "string":
            return None
        dtype = numpy_dtype(expected.dtype)
        if other.quant:
            with contextlib.suppress(ValueError):
                return other.quant.decode(value).astype(dtype)
        if not is_float(dtype.name) and not is_float(value.dtype.name):
            return None if final else value.astype(dtype)
        if is_float(dtype.name) != is_float(value.dtype.name):
            return None
        with np.errstate(all="ignore"):
            wide = value.astype(dtype)
            far_out = expected.shape == wide.shape and (wide <= -SMALLEST_MASK).any()
            return _with_masks_of(expected.read(), wide) if far_out else wide

    def _convert(self, name: str, other: Counterpart) -> Stored:
        expected = self.trace.expected[name]
        seen = self.seen.get(other.name)
        if other.quant:
            with contextlib.suppress(ValueError):
                return self.store(other.quant.encode(expected.read()))
        dtype = seen.dtype if seen else self._declared(other.name) or expected.dtype
        if dtype == expected.dtype or "string" in (dtype, expected.dtype):
            return expected
        if expected.items and seen and seen.items:
            return self.store([item.astype(numpy_dtype(seen.items[0].dtype)) for item in expected.read()])
        if not is_array(expected) or (seen and not is_array(seen)):
            return expected
        values = expected.read()
        with np.errstate(all="ignore"):
            narrow = values.astype(numpy_dtype(dtype))
        if is_float(dtype) and seen and seen.shape == expected.shape:
            # What the type cannot hold goes on as the rewrite has it: a mask may be -10000, -65504 or -inf.
            narrow = np.where(np.isinf(narrow) & np.isfinite(values), seen.read(), narrow)
        return self.store(narrow)

    def _declared(self, name: str) -> str | None:
        declared = self.theirs.inputs.get(name) or self._inferred.get(name)
        element = declared.type.tensor_type.elem_type if declared else 0
        if element in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
            return None
        return str(onnx.helper.tensor_dtype_to_np_dtype(element).name)

    @cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        return inferred_types(self.theirs.model.proto)


def _with_masks_of(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """`actual`, with the original's mask wherever it has a milder or an infinite one."""
    return np.where(_masked(expected) & (actual <= -SMALLEST_MASK), expected, actual)


def _count_overflows(tensor: Tensor) -> Tensor:
    """The inspectors take any huge negative number for a mask, which here could hide an overflow."""
    difference = tensor.difference
    if difference is None or difference.nonfinite or tensor.expected_dtype not in ("float32", "float64"):
        return tensor
    lost = np.isneginf(tensor.actual)
    if not lost.any() or not (count := np.count_nonzero(lost & np.isfinite(tensor.expected))):
        return tensor
    return replace(tensor, error=np.inf, difference=replace(difference, nonfinite=int(count)))


def _masked(values: np.ndarray) -> np.ndarray:
    far = np.asarray(np.isfinite(values) & (values <= min(mask_threshold(values), -HALF_MAX)))
    levels = np.unique(np.rint(np.log(-values[far].astype(np.float64)) / MASK_LEVEL_WIDTH))
    return far if len(levels) <= MOST_MASK_LEVELS else np.zeros_like(far)
