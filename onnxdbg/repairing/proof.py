"""Checks an edit against the original nodes on the reference, and then on the target at the edges of its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from onnxdbg.base.store import numpy_dtype
from onnxdbg.engine.cases import RunnableCase
from onnxdbg.graph import ops
from onnxdbg.graph.cut import Cutter, Subgraph
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model, walk
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.measure.precision import coarsest, is_real_float
from onnxdbg.repairing import fresh
from onnxdbg.repairing.builder import GIVE_BOOL
from onnxdbg.repairing.edges import Edges, Example, arrays_of
from onnxdbg.repairing.facts import Facts, Needs
from onnxdbg.repairing.patch import Patch, patched
from onnxdbg.repairing.runs import Runs, Values

# Operators that no form of their kind can avoid: the second operand to try each with, and those that it stands for.
BASIC = {
    "Add": (0, ""),
    "Mul": (1, "Mul"),
    "Div": (1, "Div"),
    "Less": (0, "Less LessOrEqual"),
    "Greater": (0, "Greater GreaterOrEqual"),
    "Equal": (0, "Equal"),
    "Exp": (None, "Exp"),
}
APPROXIMATED = ops.APPROXIMATED | {"Exp", "Pow", "Tan", "Atan"}
GATED = {"Mish", "Swish", "Gelu", "BiasGelu", "FastGelu", "QuickGelu"}  # x times such a kernel
MOST_FAILURES = 2  # on the target, after which it is taken to refuse these nodes alone
MOST_ATTRIBUTE_ITEMS = (
    16  # of a constant that may act like an attribute, as an exponent or a list of pads does
)


class _Example(NamedTuple):
    """The original nodes as a model, with feeds and the results that they give."""

    model: Model
    feeds: Values
    expected: Values


class Prover:
    """Uses every sample, and values drawn anew at the edit's own inputs."""

    def __init__(self, runs: Runs, facts: Facts) -> None:
        self.runs = runs
        self.facts = facts
        self.left_out: set[str] = set()  # values on which a form that passed is wrong, as is the target's Add
        self._cutters = [Cutter(facts.graph, trace) for trace in facts.traces]
        self._examples: dict[tuple[int, ...], list[_Example]] = {}
        self._verdicts: dict[Hashable, str | None] = {}
        self._probed: dict[Hashable, list[float]] = {}

    def objection(self, patch: Patch) -> str | None:
        """Why the patch is not shown to be equivalent, or None if it is."""
        graph = self.facts.graph
        nodes = tuple(sorted(graph.position[name] for name in patch.replaced))
        outputs = [name for name in graph.boundary(nodes) if name in self.facts.used]
        if not outputs:
            return None
        if nodes not in self._examples:
            self._examples[nodes] = list(self._make_examples(nodes, outputs))
        if len(self._examples[nodes]) < len(self._cutters):
            return "the reference cannot run these nodes alone"
        for model, feeds, expected in self._examples[nodes]:
            if found := self._differs(patched(model, [patch])[0], feeds, expected):
                return found
        return None

    def objection_to_model(self, model: Model) -> str | None:
        """The same for a change of the whole model."""
        graph = self.facts.graph
        for trace in self.facts.traces:
            expected = {} if graph.random else {name: trace[name] for name in graph.outputs}
            if found := self._differs(model, trace, expected):
                return found
        return None

    def objection_at_edges(self, patch: Patch, case: RunnableCase, facts: Facts) -> str | None:
        """The same for extreme values and for other sizes, fed to the replaced nodes themselves.

        `case` holds those nodes, and `facts` are of their own graph, which may be a body.
        """
        return self._at_edges(patch, case, facts, on_target=False)

    def objection_on_target(self, patch: Patch, case: RunnableCase, facts: Facts) -> str | None:
        """Where the target gets the form silently wrong, among the values that it can hold at all."""
        return self._at_edges(patch, case, facts, on_target=True)

    def _at_edges(self, patch: Patch, case: RunnableCase, facts: Facts, *, on_target: bool) -> str | None:
        original = _replaced_nodes(patch, case, facts)
        if original is None:
            return None
        feeds = {name: value for name, value in original.feeds.items() if is_array(value)}

        def is_free(needs: Needs) -> bool:
            return needs is None or not needs <= patch.assumptions

        free = [name for name in feeds if is_free(facts.value_needs.get(name))]
        axes = [
            (name, axis)
            for name, value in feeds.items()
            for axis in range(len(value.shape))
            if name in facts.shape_needs and is_free(facts.size_needs(name, axis))
        ]
        form = patched(original.model, [patch])[0]
        places = {name: place for place, name in enumerate(feeds)}
        varied = (*map(places.get, free), *((places[name], axis) for name, axis in axes))
        key = (on_target and id(self.runs.target), varied, _outline(original.model), _outline(form))
        if key not in self._verdicts:  # a model repeats its layers, and so their faults
            runtime = self.runs.runner(self.runs.target if on_target else self.runs.reference).info.precision
            results = (facts.values[value.name].dtype for value in original.model.proto.graph.output)
            precision = coarsest([runtime, *(value.dtype for value in feeds.values()), *results])
            if on_target and self.runs.tolerance is not None:
                precision = replace(precision, l2=max(precision.l2, self.runs.tolerance))
            edges = Edges(self.runs, original, free, axes, precision)
            check = self._wrong_on_target if on_target else self._wrong_on_reference
            self._verdicts[key] = check(edges, form, patch)
        return self._verdicts[key]

    def _wrong_on_reference(self, edges: Edges, form: Model, patch: Patch) -> str | None:
        for example, actual in _results(edges, form, fresh.Reach.of, on_target=False):
            # To fail is loud. It is allowed on an empty tensor, and where a size may be tied to a fixed one.
            if actual is None and not example.is_empty and not (example.is_resized and patch.assumptions):
                return f"the reference cannot run it on {example.label}"
            if actual is not None and (found := _difference(example, actual, patch, example.wrong)):
                return f"it differs from the original on the reference, {found}"
        return None

    def _wrong_on_target(self, edges: Edges, form: Model, patch: Patch) -> str | None:
        """First on all that the target's precision holds. If that fails, on what its basic operators can carry."""
        used = {node.op_type for node in walk(patch.nodes)}
        basic = ["Add", *(op for op, (_, standing_for) in BASIC.items() if used & set(standing_for.split()))]
        reaches = [partial(self._reach, edges, probes) for probes in ((), basic)]
        found = _wrong_within(edges, form, patch, reaches[0])
        dtypes = {edges.arrays[name].dtype for name in edges.free}
        narrower = [reaches[1](dtype) for dtype in dtypes if found and reaches[0](dtype) != reaches[1](dtype)]
        if narrower and not (found := _wrong_within(edges, form, patch, reaches[1])):
            self.left_out.update(
                "NaN and infinities" if one.rounding else "large integers" for one in narrower
            )
        return found

    def _reach(self, edges: Edges, probes: Sequence[str], dtype: np.dtype) -> fresh.Reach:
        """No form can be right beyond this, as on an int64 that the target cuts to 32 bits."""
        reach = fresh.Reach.of(dtype)
        if is_real_float(dtype):
            runtime = self.runs.runner(self.runs.target).info.precision
            narrow = fresh.Reach.of(numpy_dtype(coarsest([runtime]).name))
            highest = min(reach.highest, narrow.highest) / 4  # so that its reciprocal is a normal number
            smallest = max(reach.smallest, narrow.smallest)
            special = reach.special
            if not edges.ops & {"IsInf", "IsNaN"}:  # which are there for nothing else
                lost = [str(one) for op in probes for one in self._lost(op, (1, -1, *special), dtype)]
                special = tuple(one for one in special if str(one) not in lost)  # as text, for NaN and -0
            return fresh.Reach(-highest, highest, smallest, max(reach.rounding, narrow.rounding), special)
        if dtype.itemsize == 1:
            return reach
        sizes = [abs(one) for op in probes if op != "Exp" for one in self._lost(op, reach.edges, dtype)]
        held = [one for one in reach.edges if abs(one) < min(sizes, default=math.inf)]
        return fresh.Reach(min(held), max(held))

    def _lost(self, op: str, values: Sequence[float], dtype: np.dtype) -> list[float]:
        """The values on which the target gets this operator wrong. There are none if it does not even get 1 right."""
        key = (id(self.runs.target), op, dtype)
        if key not in self._probed:
            row, other = np.array([values], dtype), BASIC[op][0]
            arrays = {"x": row} if other is None else {"x": row, "other": np.full_like(row, other)}
            if op == "Add" and is_real_float(
                dtype
            ):  # adding 0 may just copy bits that mean nothing to the target
                arrays["other"] = -row
            feeds = self.runs.workspace.store(arrays)
            model = _one_node(self.facts.graph.model.proto, op, feeds)
            expected, actual = (
                arrays_of(run(model, feeds).values).get("y")
                for run in (self.runs.on_reference, self.runs.on_target)
            )
            self._probed[key] = []
            if expected is not None and actual is not None and actual.shape == row.shape:
                same = np.isclose(actual, expected, 0.1, 1e-30, True) if op == "Exp" else actual == expected
                same |= (actual != actual) & (expected != expected)
                if same[row == 1].all():
                    self._probed[key] = [one for one, kept in zip(values, same[0], strict=True) if not kept]
        return self._probed[key]

    def _differs(self, model: Model, feeds: Values, expected: Values) -> str | None:
        outcome = self.runs.on_reference(model, feeds)
        if outcome.failure:
            return "the reference cannot run it"
        limit = self.runs.limit([*expected.values(), *feeds.values()], on_target=False)
        found = RunnableCase(model, feeds, expected, limit).judge(
            {name: outcome.values[name] for name in expected}, self.runs.workspace
        )
        outcome.discard()
        return found and "it differs from the original on the reference"

    def _make_examples(self, nodes: tuple[int, ...], outputs: list[str]) -> Iterator[_Example]:
        subgraphs = [cutter.cut(nodes, outputs, static=True) for cutter in self._cutters]
        for subgraph in subgraphs:
            outcome = self.runs.on_reference(subgraph.model, subgraph.feeds)
            if outcome.failure:
                return
            yield _Example(subgraph.model, subgraph.feeds, outcome.values)
        model = subgraphs[0].model
        for draw in (fresh.signed, fresh.round_numbers) if subgraphs[0].feeds else ():
            feeds = fresh.varied(subgraphs[0].feeds, self.facts.is_data, draw, self.runs.workspace)
            outcome = self.runs.on_reference(model, feeds)
            if not outcome.failure:  # else these values are not valid for the nodes
                yield _Example(model, feeds, outcome.values)


def _wrong_within(
    edges: Edges, form: Model, patch: Patch, reach: Callable[[np.dtype], fresh.Reach]
) -> str | None:
    """On the target. A failure is no objection here: it is loud."""
    approximates = any(node.op_type in APPROXIMATED for node in walk(patch.nodes))
    least = 4 * edges.precision.rounding if approximates else 0  # such kernels are accurate next to 1

    def wrong(example: Example, name: str, got: np.ndarray) -> np.ndarray:
        expected, operands = example.expected[name], list(example.arrays.values())
        is_gated = edges.ops <= GATED and operands[0].shape == expected.shape
        slack = least * np.fmax(1, np.abs(operands[0].astype(np.float64))) if is_gated else least
        mask = example.wrong(name, got, slack, on_target=True)
        if mask.any() and (expected.dtype.kind in "iu" or is_real_float(expected.dtype)):
            mask = mask & ~_beyond(reach(expected.dtype), expected, got)
        return mask & ~_kept_nodes_fail(example, form, mask.shape) if mask.any() else mask

    failures = 0
    for example, actual in _results(edges, form, reach, on_target=True):
        if actual is not None and (found := _difference(example, actual, patch, partial(wrong, example))):
            return f"it is wrong on the target, {found}"
        if (failures := failures + (actual is None)) == MOST_FAILURES:
            break
    return None


def _beyond(reach: fresh.Reach, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Where the target cannot hold the right result, or gives another sign that there is no finite one."""
    if not is_real_float(expected.dtype):
        return (expected < reach.lowest) | (expected > reach.highest)
    theirs, ours = expected.astype(np.float64), actual.astype(np.float64)
    held = np.isin(theirs, reach.special) | (np.isnan(theirs) & bool(np.isnan(reach.special).any()))
    saturated = ~(np.abs(ours) <= reach.highest) & ~(np.sign(ours) * np.sign(theirs) < 0)
    return np.asarray(~(np.abs(theirs) <= reach.highest) & (~held | saturated))


def _kept_nodes_fail(example: Example, form: Model, shape: tuple[int, ...]) -> np.ndarray:
    """Where the operators that the model had anyway are themselves wrong, which the edit has not caused."""
    edges, runs = example.edges, example.edges.runs
    feeds = {**edges.feeds, **runs.workspace.store(example.arrays)}
    form = edges.declared(form, example.arrays, feeds)
    graph, found = Graph(form, feeds), np.zeros(shape, bool)
    kept = [at for at, op in enumerate(graph.ops) if op in edges.ops]
    if not kept or runs.on_reference(form, feeds).failure:
        return found
    values = {**feeds, **runs.trace(form, feeds)}
    alone = Cutter(graph, values).cut(kept, graph.boundary(kept), static=True)
    actual = arrays_of(runs.on_target(alone.model, alone.feeds).values)
    for name, expected in arrays_of({name: values[name] for name in actual if name in values}).items():
        if actual[name].shape == expected.shape:
            with np.errstate(all="ignore"):
                differs = ~example.close(actual[name], expected, example.cancellation(expected))
            found |= differs if edges.is_elementwise and differs.shape == shape else differs.any()
    return found


def _one_node(like: onnx.ModelProto, op: str, feeds: Values) -> Model:
    result = value_info("y", feeds["x"])
    if op in GIVE_BOOL:
        result.type.tensor_type.elem_type = onnx.TensorProto.BOOL
    inputs = [value_info(name, value) for name, value in feeds.items()]
    graph = onnx.helper.make_graph([onnx.helper.make_node(op, list(feeds), ["y"], op)], op, inputs, [result])
    return Model(onnx.ModelProto(ir_version=like.ir_version, opset_import=like.opset_import, graph=graph))


def _replaced_nodes(patch: Patch, case: RunnableCase, facts: Facts) -> Subgraph | None:
    """As a model of their own. None if the patch computes nothing from data, or draws random numbers."""
    graph = Graph(case.model, case.feeds)
    nodes = sorted(graph.position[name] for name in patch.replaced)
    computed = {name for node in patch.nodes for name in node.output}
    read_inside = {name for at in nodes for name in graph.reads[at]} - set(graph.boundary(nodes))
    outputs = [name for name in graph.all_writes(nodes) if name in computed & facts.used - read_inside]
    values = {name: facts.values[name] for name in graph.origin if name in facts.values}
    values = {
        **case.feeds,
        **{name: value for name, value in values.items() if name not in graph.initializers},
    }
    needed = [*outputs, *(name for at in nodes for name in graph.reads[at] if name not in graph.initializers)]
    if not outputs or not set(needed) <= values.keys() or any(at in graph.random for at in nodes):
        return None
    original = Cutter(graph, values).cut(nodes, outputs, static=True)
    return original if original.feeds else None


def _results(
    edges: Edges, form: Model, reach: Callable[[np.dtype], fresh.Reach], *, on_target: bool
) -> Iterator[tuple[Example, dict[str, np.ndarray] | None]]:
    """Each example, with the form's outputs or None for a failure."""
    table = edges.table(reach)
    actual = table and edges.run(form, table.arrays, on_target=on_target)
    examples: Iterable[Example] = ()
    if table and actual and all(actual[name].shape == one.shape for name, one in table.expected.items()):
        yield table, actual
    else:  # the form may have the static sizes written into it
        examples = edges.values(reach)
    for example in itertools.chain(examples, edges.sizes(few=on_target)):
        yield example, edges.run(form, example.arrays, on_target=on_target)


def _difference(
    example: Example,
    actual: dict[str, np.ndarray],
    patch: Patch,
    wrong: Callable[[str, np.ndarray], np.ndarray],
) -> str | None:
    for name, expected in example.expected.items():
        got = actual.get(name)
        if got is not None and got.size == expected.size == 1:
            got = got.reshape(expected.shape)  # some targets have no scalars
        if got is None or got.shape != expected.shape:
            shape = "nothing" if got is None else list(got.shape)
            return f"on {example.label}: expected the shape {list(expected.shape)}, got {shape}"
        mask = wrong(name, got) & ~((got != got) & bool(patch.ranges))
        if mask.any():
            at, where = int(np.argmax(mask)), example.label
            operands = [one for one in example.arrays.values() if one.shape == mask.shape]
            if operands and example.edges.is_elementwise:
                where = ", ".join(str(one.flat[at]) for one in operands)
            return f"on {where}: expected {expected.flat[at]!s}, got {got.flat[at]!s}"
    return None


def _outline(model: Model) -> Hashable:
    """Equal for models that differ only in their names and weights."""
    graph, numbers = model.proto.graph, dict[str, int]()
    inputs = [value.type.SerializeToString() for value in graph.input]
    constants = [
        (tensor.data_type, *tensor.dims, onnx.numpy_helper.to_array(tensor).tobytes())
        if math.prod(tensor.dims) <= MOST_ATTRIBUTE_ITEMS and not tensor.external_data
        else (tensor.data_type, *tensor.dims)
        for tensor in graph.initializer
    ]
    nodes = [
        (node.domain, node.op_type, *(one.SerializeToString() for one in node.attribute))
        for node in graph.node
    ]
    wires = [
        numbers.setdefault(name, len(numbers))
        for node in graph.node
        for name in (*node.input, "", *node.output)
    ]
    return (*inputs, *constants, *nodes, *wires)
