"""Making a model's inputs keep to what its edits assume: frozen ones go, and other sizes fail on the target."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx

from onnxdbg.engine.cases import RunnableCase
from onnxdbg.graph.edit import keep_only, rename_reads, rename_writes
from onnxdbg.graph.model import Model, reads
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.inputs.assumptions import Assumption
from onnxdbg.repairing.builder import Builder, NotApplicableError, require
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.runs import Runs, Values

GUARD = "guard-size"
GUARDED = "Makes the model fail on an input of another size, which the target would otherwise accept."
# Returns the input again, and a tensor that is never empty. Both are computed only for the right size.
GuardForm = Callable[[Builder, str, Sequence[int], Sequence[int]], tuple[str, str]]


def declare(graph: onnx.GraphProto, facts: Facts, assumed: frozenset[Assumption]) -> None:
    """Remove each input whose value is assumed, and declare each size that is."""
    trace, listed = facts.traces[0], {value.name for value in graph.input}
    freeze(graph, {name: trace[name] for kind, name in assumed if kind == "value" and name in listed})
    unlist(graph, {name for kind, name in assumed if kind == "default"})
    for value in (*graph.input, *graph.output, *graph.value_info):
        needs, seen = facts.shape_needs.get(value.name), trace.get(value.name)
        if needs and needs <= assumed and seen and is_array(seen) and value.type.HasField("tensor_type"):
            value.type.CopyFrom(value_info(value.name, seen).type)


def freeze(graph: onnx.GraphProto, values: Values) -> None:
    """Turn these inputs into constants."""
    used = {*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output)}
    keep_only(graph.initializer, lambda tensor: tensor.name not in values)
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value.read()), name)
        for name, value in values.items()
        if name in used
    )
    unlist(graph, set(values))


def unlist(graph: onnx.GraphProto, names: set[str]) -> None:
    keep_only(graph.input, lambda value: value.name not in names)


def _by_reshapes(b: Builder, x: str, shape: Sequence[int], axes: Sequence[int]) -> tuple[str, str]:
    """A Reshape checks only the number of items, so each but the last fixes one axis and copies the others."""
    require(all(shape))
    for axis in axes[:-1]:
        x = b.Reshape(x, shape=[size if at == axis else 0 for at, size in enumerate(shape)])
    x = b.Reshape(x, shape=list(shape))
    return x, x


def _by_concat(b: Builder, x: str, shape: Sequence[int], axes: Sequence[int]) -> tuple[str, str]:
    """A Concat checks all axes but its own, and a Reshape then checks that one."""
    axis = shape.index(0) if 0 in shape else int(np.argmax(shape))
    extra, longer = (
        [size if at == axis else n for at, n in enumerate(shape)] for size in (1, shape[axis] + 1)
    )
    require(all(longer))
    padded = b.Reshape(b.Concat(x, np.zeros(extra, b.dtype(x)), axis=axis), shape=longer)
    return b.slice(padded, axis, 0, shape[axis]), padded


def _by_sum(b: Builder, x: str, shape: Sequence[int], axes: Sequence[int]) -> tuple[str, str]:
    """For an empty input, whose other axes a Concat may not check. Its sum has them, and is not empty."""
    require(shape.count(0) == 1)
    padded = b.Concat(x, b.ReduceSum(x, axes=[shape.index(0)], keepdims=1), axis=shape.index(0))
    return x, _by_reshapes(b, padded, [size or 1 for size in shape], axes)[1]


FORMS: Sequence[GuardForm] = (_by_reshapes, _by_concat, _by_sum)


class Guards:
    """Adds nodes that fail on other sizes, for a target that does not hold an input to its declared size."""

    def __init__(self, runs: Runs, dynamic_axes: Callable[[str], Sequence[int]]) -> None:
        self.runs = runs
        self.dynamic_axes = dynamic_axes  # of each input, before the repair
        self._added: dict[str, set[str]] = defaultdict(set)  # by input: the last node of each guard of it
        self._forms: dict[object, GuardForm | None] = {}

    def add(self, graph: onnx.GraphProto, facts: Facts, name: str) -> list[str] | None:
        """Guard the input if it needs that and a form works on the target. Returns the nodes that changed."""
        if not facts.knows(name) or any(node.name in self._added[name] for node in graph.node):
            return None
        readers = [node for node in graph.node if name in reads(node)]
        # A guard that nothing depends on is dropped by converters.
        is_read = bool(readers) and all(facts.shape(name))
        key = (id(self.runs.target), facts.dtype(name), facts.shape(name), *self.dynamic_axes(name), is_read)
        if key not in self._forms:
            needed = not self._refuses_other_sizes(None, facts, name, is_read)
            working = (form for form in FORMS if self._refuses_other_sizes(form, facts, name, is_read))
            self._forms[key] = next(working, None) if needed else None
        if (form := self._forms[key]) is None:
            return None
        try:
            last, changed = self._insert(graph, form, facts, name, is_read)
        except NotApplicableError:
            return None
        self._added[name].add(last)
        return changed

    def _insert(
        self, graph: onnx.GraphProto, form: GuardForm, facts: Facts, name: str, is_read: bool
    ) -> tuple[str, list[str]]:
        """The guard feeds the input's readers or, without any, picks between two copies of an output."""
        made = {result: node for node in graph.node for result in node.output}
        tensors = (value.name for value in graph.output if value.type.HasField("tensor_type"))
        output = next((result for result in tensors if result in made), "")
        require(is_read or output)
        result = facts.new_name(f"{name}_checked") if is_read else output
        b = Builder(
            facts, onnx.helper.make_node("Identity", [name], [result], facts.new_name(f"{name}_guard"))
        )
        same, witness = form(b, name, facts.shape(name), self.dynamic_axes(name))
        if is_read:
            changed = [node for node in graph.node if name in reads(node)]
            rename_reads(changed, {name: result})
        else:
            unchecked, changed = b.new_tensor("unchecked"), [made[output]]
            rename_writes(changed, {output: unchecked})
            rename_reads(graph.node, {output: unchecked})
            first = b.Reshape(b.slice(b.Reshape(witness, shape=[-1]), 0, 0, 1), shape=[])
            same = b.Where(b.cast(first, bool), unchecked, unchecked)
        patch, nodes, needed = b.finish(GUARD, GUARDED, same), [], {result}
        for node in reversed(patch.nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(node.input)
        place = 0 if is_read else len(graph.node)
        for node in nodes:
            graph.node.insert(place, node)
        graph.initializer.extend(tensor for tensor in patch.constants.values() if tensor.name in needed)
        return nodes[0].name, [node.name for node in changed]

    def _refuses_other_sizes(self, form: GuardForm | None, facts: Facts, name: str, is_read: bool) -> bool:
        """Tried on a model of one node, since only the guard is in question."""
        runs, array = self.runs, facts.array(name)
        source = facts.graph.model.proto
        other, result = facts.new_name("other"), facts.new_name("result")
        feeds = runs.workspace.store({name: array, other: np.arange(3, dtype=np.float32)})
        read = name if is_read else other
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node("Concat", [read, read], [result], result, axis=0)],
            "guard",
            [value_info(one, feeds[one]) for one in dict.fromkeys([name, read])],
            [value_info(result, feeds[read], [None] * len(feeds[read].shape))],
        )
        try:
            if form:
                self._insert(graph, form, facts, name, is_read)
        except NotApplicableError:
            return False
        model = Model(
            onnx.helper.make_model(
                graph, opset_imports=source.opset_import, ir_version=max(source.ir_version, 4)
            )
        )
        expected, limit = runs.on_reference(model, feeds).values, runs.limit(feeds.values(), on_target=True)
        run = runs.try_case(RunnableCase(model, feeds, expected, limit))
        if not expected or run.kind or run.outcome.fallback:
            return False
        others = (
            np.zeros(shape, array.dtype) for shape in _other_shapes(array.shape, self.dynamic_axes(name))
        )
        return all(
            runs.on_target(model, {**feeds, **runs.workspace.store({name: one})}).failure for one in others
        )


def _other_shapes(shape: Sequence[int], axes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Longer, shorter and broadcastable on each axis, and with the same number of items."""
    changes = [{axis: size} for axis in axes for size in (shape[axis] + 1, max(shape[axis] - 1, 1), 1)]
    changes += [{into: shape[into] * shape[axis], axis: 1} for into, axis in itertools.permutations(axes, 2)]
    found = (tuple(change.get(axis, size) for axis, size in enumerate(shape)) for change in changes)
    return (other for other in dict.fromkeys(found) if other != tuple(shape))
