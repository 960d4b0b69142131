"""A verdict for each node of a run, in order, and for the nodes inside each If, Loop, Scan and function."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.bodies import Container
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.results import GraphResult, NodeResult, describe_failure, make_finding
from onnxdbg.graph.index import Origin
from onnxdbg.graph.model import Model
from onnxdbg.measure.statistics import FLOAT16_MAX, as_floats, is_text, largest_finite, mask_bound
from onnxdbg.search.trace.run import Run, flat, holds, is_finite, run_exposed

# Each element of the output belongs to the elements of the inputs that broadcast to its place.
ELEMENTWISE = frozenset(
    """Add Sub Mul Div Pow Mod Sum Mean Max Min Where Neg Abs Exp Log Sqrt Reciprocal Cast Sinh Cosh Asin Acos
    Acosh Atanh Softplus CastLike""".split()
)
# These turn a mask into weights of zero; Exp does so in a Softmax that is written out.
MASK_READERS = frozenset("Softmax LogSoftmax Exp ReduceLogSumExp Attention MultiHeadAttention".split())
MOST_OPERANDS = 4


@dataclass
class Scope:
    """What is known of the tensors that a graph's nodes can read."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    nonfinite: set[str] = field(default_factory=set)  # hold NaN or infinity that is already accounted for


def judge_graph(run: Run, *, failure_is_real: bool) -> GraphResult:
    """For the model itself. `failure_is_real` says that it fails as the user runs it, too."""
    weights = {name: run.uncompared(name) for name in run.graph.initializers if name in run.graph.consumers}
    return Judge(run, Scope(weights, set(filter(run.is_nonfinite_input, run.feeds))), failure_is_real).judge()


class Judge:
    """Follows NaN and infinity through one graph."""

    def __init__(self, run: Run, scope: Scope, failure_is_real: bool) -> None:
        self.run, self.graph, self.scope, self.failure_is_real = run, run.graph, scope, failure_is_real
        self.result = GraphResult([], [], [], outputs_explained=True)
        # Weights and constants with NaN or infinity that looks like an accident, by the one that first held it.
        constants = (name for name in self.graph.initializers if name in self.graph.consumers)
        self.stored = {
            name: name for name in constants if name not in scope.nonfinite and self._is_damaged(name)
        }

    def judge(self) -> GraphResult:
        graph, result, nodes = self.graph, self.result, []
        for at in range(len(graph)):
            node = self._describe(at)
            result.nodes.append(node)
            node.decision = self._decide(at, node)
            nodes += [node, *(Body(self, at).open() if graph.is_container(at) else ())]
            if node.verdict in ("diverged", "inherited"):
                self.scope.nonfinite.update(self._nonfinite_outputs(at))
        result.nodes, result.outputs = nodes, [self.run.uncompared(name) for name in graph.outputs]
        result.inputs = [self.run.uncompared(name) for name in self.run.feeds]
        result.outputs_explained = not any(
            name in self.scope.nonfinite or name in self.stored for name in graph.outputs
        )
        return result

    def _describe(self, at: int) -> NodeResult:
        run, node = (
            self.run,
            NodeResult(self.graph.nodes[at], Reason.NO_OUTPUT(), ran=bool(self.graph.writes[at])),
        )
        node.outputs = [run.uncompared(name) for name in self.graph.writes[at]]
        node.operands = [
            self.scope.weights[name] for name in self.graph.reads[at] if name in self.scope.weights
        ]
        node.placement, node.lowered = run.hints.placement.get(node.name), run.hints.lowered.get(node.name)
        node.fallback = node.name in run.hints.fallback
        return node

    def _decide(self, at: int, node: NodeResult) -> Decision:
        run, reads = self.run, self.graph.reads[at]
        if not node.outputs:
            return Reason.NO_OUTPUT()
        if run.stop and at > run.stop[0]:
            return Reason.AFTER_STOP(self.graph.label(run.stop[0]))
        if run.stop and at == run.stop[0] and self.failure_is_real:
            failure = run.stop[1]
            return self._blame(
                at, failure.kind, None, [describe_failure(failure, "It"), *self._input_types(at)]
            )
        if any(tensor.actual_dtype is None for tensor in node.outputs):
            return Reason.CANNOT_EXPOSE()
        source = next((name for name in reads if name in self.scope.nonfinite), None)
        names = self._nonfinite_outputs(at)
        if not names:
            return Reason.FINITE_AGAIN(source) if source else Reason.WITHIN_LIMIT()
        if source:
            facts = _facts_if_made(run, at, run.uncompared(names[0]), inherits=True)
            return self._blame(at, "nonfinite", names[0], facts) if facts else Reason.INPUT_NOT_FINITE(source)
        stored = next((self.stored[name] for name in reads if name in self.stored), None)
        is_literal = node.op_type in ("Constant", "ConstantOfShape")
        if is_literal or (stored and self.graph.node_origin(at) != Origin.DATA):
            # A constant NaN is harmless until data meets it: often it fills the side of a Where that is not taken.
            self.stored |= {name: stored or name for name in names if stored or self._is_damaged(name)}
            return Reason.CONSTANT_NOT_FINITE()
        if stored:
            facts = [
                f'The constant "{stored}" holds {holds(run.uncompared(stored))}, and this node passes that on.'
            ]
            return self._blame(
                at, "nonfinite", names[0], [*facts, "Check the weights, and how they were exported."]
            )
        for name in names:
            if facts := _facts_if_made(run, at, run.uncompared(name)):
                return self._blame(at, "nonfinite", name, facts)
        return Reason.CARRIES_MASK()

    def _blame(self, at: int, kind: str, tensor: str | None, facts: list[str]) -> Decision:
        name, op_type = self.graph.names[at], self.graph.ops[at]
        self.result.findings.append(make_finding([(name, op_type)], kind, tensor, facts, f"{kind} {op_type}"))
        return Reason.AT_FAULT(facts[0])

    def _input_types(self, at: int) -> list[str]:
        inputs = [tensor for tensor in map(self.run.uncompared, self.graph.reads[at]) if tensor.actual_dtype]
        types = [
            f'"{t.name}" {t.actual_dtype}[{",".join(map(str, t.actual_shape or ()))}]' for t in inputs[:8]
        ]
        return [f"Its inputs are {', '.join(types)}."] if types else []

    def _nonfinite_outputs(self, at: int) -> list[str]:
        return [name for name in self.graph.writes[at] if not is_finite(self.run.uncompared(name))]

    def _is_damaged(self, name: str) -> bool:
        tensor = self.run.uncompared(name)
        return not is_finite(tensor) and not _is_intended(tensor)


class Body(Container):
    """Shows the first iteration or, where the container is at fault, the first in which a node inside is."""

    def __init__(self, judge: Judge, at: int) -> None:
        super().__init__(judge.run, at, judge.result)
        self.judge = judge
        self.exhausted = False  # every iteration was seen, and no node was at fault in any

    def run_body(self, model: Model, feeds: Mapping[str, Stored]) -> ReferenceTrace:
        return run_exposed(self.trace.session, model, feeds, self.judge.run.on_reference)

    def compare_body(self, path: str, body: onnx.GraphProto) -> GraphResult:
        if self.result.verdict == "unchecked":
            return self.uniform(body, self.result.decision)
        if not self.is_taken(path):
            return self.uniform(body, Reason.BRANCH_NOT_TAKEN(), ran=False)
        first, deadline = None, time.monotonic() + self.trace.session.timeout
        searching = self.own is not None and self.own.kind != "timeout"
        try:
            for one in self.each_iteration(body, lambda run, given: self._judge(cast(Run, run), body, given)):
                first = first or one
                if one.findings or any(node.verdict == "unchecked" and node.ran for node in one.nodes):
                    return one
                if not searching or time.monotonic() > deadline:
                    return first
        except ResourceError:
            raise
        except OnnxdbgError:
            return self.uniform(body, Reason.CANNOT_RUN_APART(self.node.name))
        self.exhausted = True
        return first or self.uniform(body, Reason.NO_ITERATION(), ran=False)

    def review(self, inner: list[NodeResult]) -> None:
        if self.result.reason is Reason.DIFFERS_INSIDE:
            self.result.decision = Reason.FAULT_INSIDE()
        elif (
            self.own and self.own.kind == "nonfinite" and self.exhausted and self.result.verdict == "diverged"
        ):
            outputs = self.result.outputs
            if not any(tensor.statistics and tensor.statistics.nan for tensor in outputs):
                self.withdraw_finding(Reason.CARRIES_MASK())

    def _judge(self, run: Run, body: onnx.GraphProto, arguments: Mapping[str, Any]) -> GraphResult:
        outer, function = self.judge.scope, self.graph.function(self.node)
        # What each name that the body takes from outside is called there.
        names = dict(zip(function.input, self.node.input, strict=False)) if function else {}
        names = names or {name: name for name in self.graph.reads[self.at] if name not in arguments}
        scope = Scope(
            {inner: outer.weights[name] for inner, name in names.items() if name in outer.weights},
            {inner for inner, name in names.items() if name in outer.nonfinite},
        )
        scope.weights |= {weight.name: run.uncompared(weight.name) for weight in body.initializer}
        if outer.nonfinite.intersection(self.node.input):
            scope.nonfinite.update(filter(run.is_nonfinite_input, arguments))
        failed = self.own is not None and self.own.kind != "nonfinite"
        return Judge(run, scope, failure_is_real=failed).judge()


def _is_intended(tensor: Tensor) -> bool:
    """For a weight or a constant: a mask of minus infinity, or a bound that is nothing but infinity."""
    values = as_floats(flat(tensor.actual))
    return bool((values < np.inf).all() or np.isinf(values).all())


def _facts_if_made(run: Run, at: int, output: Tensor, *, inherits: bool = False) -> list[str]:
    """What to say of a node that made NaN or infinity. There is nothing to say where it only passes on a mask.

    Where it `inherits` some from an input, only the elements whose own operands are finite count.
    """
    if inherits and run.graph.ops[at] not in ELEMENTWISE:
        return []
    inputs = {name: run.uncompared(name) for name in run.graph.reads[at]}
    value = output.actual
    result = as_floats(value if isinstance(value, np.ndarray) else flat(value))
    operands = _aligned_operands(run, at, inputs, result.shape)
    if operands:
        masked = _masked_elements(run, at, operands, result)
    else:
        masked = np.asarray(not all(map(is_finite, inputs.values())))
    nan, infinite = np.isnan(result), np.isinf(result) & ~masked
    if inherits:
        own = np.full(result.shape, bool(operands))
        for array in operands.values():
            own &= np.isfinite(as_floats(array))
        nan, infinite = nan & own, infinite & own
    if not nan.any() and not infinite.any():
        return []
    index = tuple(map(int, np.unravel_index(np.argmax(nan if nan.any() else infinite), result.shape)))
    made = " and ".join(kind for kind, where in (("NaN", nan), ("infinity", infinite)) if where.any())
    first = f"Makes {made} in {np.count_nonzero(nan | infinite):,} of {result.size:,} elements"
    masks = [name for name, tensor in inputs.items() if not is_finite(tensor) and not inherits]
    facts = [
        f'{first}; its input "{masks[0]}" holds {holds(inputs[masks[0]])}.'
        if masks
        else f"{first}, from finite inputs."
    ]
    if operands:
        given = [
            f'"{name}" is {np.broadcast_to(array, result.shape)[index]!s}' for name, array in operands.items()
        ]
        facts.append(f"At {list(index)}: {' and '.join(given[:MOST_OPERANDS])}, which gives {result[index]}.")
    else:
        facts += [
            f"The first is at {list(index)}.",
            *filter(None, map(_range, list(inputs.values())[:MOST_OPERANDS])),
        ]
    if masks and run.graph.ops[at] in MASK_READERS:
        facts.append(
            "A row that is masked entirely gives NaN. Leave one position unmasked, or use a finite mask."
        )
    elif infinite.any() and output.actual_dtype == "float16":
        facts.append(
            f"float16 holds at most {FLOAT16_MAX:.0f}. If the result is merely larger, keep this node in float32."
        )
    return facts


def _aligned_operands(
    run: Run, at: int, inputs: dict[str, Tensor], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    op_type, node = run.graph.ops[at], run.graph.nodes[at]
    if (
        op_type not in ELEMENTWISE | {"LogSoftmax"}
        or node.domain not in ("", "ai.onnx")
        or run.graph.function(node)
    ):
        return {}
    arrays = {name: inputs[name].actual for name in node.input[: 1 if op_type == "CastLike" else None]}
    try:
        fits = np.broadcast_shapes(*(array.shape for array in arrays.values())) == shape
    except ValueError:  # an opset before 7 broadcasts in its own way
        fits = False
    return arrays if fits and not any(map(is_text, arrays.values())) else {}


def _masked_elements(run: Run, at: int, operands: dict[str, np.ndarray], result: np.ndarray) -> np.ndarray:
    """Where an infinity was there already, or is a finite mask that overflowed or the logarithm of a 0/1 mask.

    Only a type's lowest value is surely a mask. Anything milder must show that it is one, by being used as one.
    """
    used = _reaches_mask_reader(run, at)
    masked = np.zeros(result.shape, bool)
    for array in operands.values():
        values = as_floats(array)
        finite_mask = values <= -largest_finite(array)
        if used:
            finite_mask = finite_mask | (values <= mask_bound(array))
        if used and run.graph.ops[at] == "Log" and np.isin(values, (0, 1)).all():
            finite_mask = values == 0
        masked |= np.isinf(values) | (finite_mask & (result < 0))
    return masked


def _reaches_mask_reader(run: Run, at: int) -> bool:
    graph, seen, pending = run.graph, {at}, [at]
    while pending:
        carried = [name for name in graph.writes[pending.pop()] if not is_finite(run.uncompared(name))]
        readers = {reader for name in carried for reader in graph.consumers.get(name, ())} - seen
        if any(graph.ops[reader] in MASK_READERS for reader in readers):
            return True
        seen |= readers
        pending += readers
    return False


def _range(tensor: Tensor) -> str | None:
    measured = tensor.statistics
    if measured is None or measured.min is None:
        return None
    return f'"{tensor.name}" lies between {measured.min:.4g} and {measured.max:.4g}.'
