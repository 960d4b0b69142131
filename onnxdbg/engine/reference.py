"""The reference's value of every tensor, and what follows from those values."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Limit, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.engine.session import Session
from onnxdbg.graph import ops
from onnxdbg.graph.bodies import bodies
from onnxdbg.graph.cut import Cutter, Subgraph
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import walk
from onnxdbg.measure.compare import compare, expected_only
from onnxdbg.measure.precision import TF32, Precision, coarsest, is_real_float
from onnxdbg.worker.outcome import Outcome


@dataclass(frozen=True, eq=False)
class ReferenceTrace:
    """One graph as the reference computed it for one sample. It never changes, and never runs the target."""

    session: Session
    graph: Graph
    feeds: Mapping[str, Stored]
    expected: Mapping[str, Stored]  # every input and every node's outputs
    in_body: bool = False  # whether the graph is the body of a node of the user's model
    outputs_may_be_masks: bool = False  # of such a body
    pinned: frozenset[int] = frozenset()  # nodes that look random, and were made not to be
    dumped_in: str | None = None  # the precision of a dump that is judged in the target's place
    fixed_precision: Precision | None = None  # for all nodes, where it is not that of their own tensors

    @cached_property
    def memo(self) -> dict[object, Any]:
        """The results of experiments that are not to be repeated."""
        return {}

    @cached_property
    def cutter(self) -> Cutter[Stored]:
        return Cutter(self.graph, self.expected)

    @cached_property
    def random(self) -> set[int]:
        """The nodes that are random on this sample."""
        return set(filter(self._draws, self.graph.random)) - self.pinned

    @cached_property
    def masks(self) -> set[str]:
        """The tensors that could hold an attention mask, since they lead to a Softmax or its like."""
        graph, found = self.graph, set(self.graph.outputs if self.outputs_may_be_masks else ())
        for at in reversed(range(len(graph))):
            inner = [*bodies(graph, graph.nodes[at]).values()] if graph.is_container(at) else []
            all_ops = {graph.ops[at], *(node.op_type for body in inner for node in walk(body.node))}
            carries = (inner or graph.ops[at] in ops.CARRIES_MASK) and not found.isdisjoint(graph.writes[at])
            if carries or all_ops & ops.EXPONENTIALS:
                found.update(graph.reads[at])
        return found

    def _draws(self, at: int) -> bool:
        node = self.graph.nodes[at]
        if node.op_type == "Dropout":
            return bool(self.array(node.input[2]).any())
        if node.op_type == "If" and not self.graph.function(node):
            taken = self.graph.attribute(
                at, "then_branch" if self.array(node.input[0]).item() else "else_branch"
            )
            return any(map(self.graph.is_random, taken.node))
        return True

    def replay(
        self,
        nodes: Sequence[int],
        outputs: Iterable[str],
        given: Mapping[str, Stored],
        *,
        apart: bool = False,
    ) -> Outcome:
        """What the reference makes of these nodes when `given` replaces some of their inputs."""
        subgraph = self.cutter.cut(nodes, outputs, self.overlaid(given), apart=apart, static=True)
        return self.session.reference.run(subgraph.model, subgraph.feeds)

    def overlaid(self, given: Mapping[str, Stored]) -> Mapping[str, Stored]:
        return ChainMap(dict(given), self.expected)  # type: ignore[arg-type]

    def array(self, name: str, given: Mapping[str, Stored] | None = None) -> Any:
        """The value of any tensor, initializers included."""
        value = (given or {}).get(name) or self.expected.get(name)
        return self.graph.initializer_value(name) if value is None else value.read()

    def shape(self, name: str) -> tuple[int, ...]:
        value = self.expected.get(name)
        return tuple(self.graph.initializers[name].dims) if value is None else value.shape

    def dtype(self, name: str) -> str:
        if name in self.expected:
            return self.expected[name].dtype
        return onnx.helper.tensor_dtype_to_np_dtype(self.graph.initializers[name].data_type).name

    def written_bytes(self, at: int) -> int:
        return sum(self.expected[name].nbytes for name in self.graph.writes[at])

    def precision(self, nodes: Iterable[int]) -> Precision:
        nodes = list(nodes)
        names = (name for at in nodes for name in (*self.graph.reads[at], *self.graph.writes[at]))
        sides = self.dumped_in or self.session.target.info.precision, self.session.reference.info.precision
        precision = self.fixed_precision or coarsest({*sides, *map(self.dtype, names)})
        if "tf32" in sides:
            multiplies = any(
                self.graph.ops[at] in ops.PRODUCTS or self.graph.is_container(at) for at in nodes
            )
            return max(precision, TF32) if multiplies else precision
        return precision

    def limit(self, nodes: Iterable[int]) -> Limit:
        return self.precision(nodes).limit(self.session.tolerance)

    def limit_at(self, name: str, nodes: Sequence[int]) -> Limit:
        """For one output of these nodes: a narrow type in an unrelated branch must not widen it."""
        at = self.graph.producer.get(name)
        return self.limit([] if at is None else self.graph.ancestors(at, nodes))

    def compare(
        self, name: str, actual: Stored, limit: Limit, run: str = "isolated", expected: Stored | None = None
    ) -> Tensor:
        limit = replace(limit, masks=name in self.masks)
        return compare(name, expected or self.expected[name], actual, limit, run, self.session.workspace)

    def uncompared(self, name: str) -> Tensor:
        return expected_only(name, self.expected[name], self.session.workspace)


def evaluate(trace: ReferenceTrace, subgraph: Subgraph[Stored]) -> dict[str, Stored]:
    """The outputs; none where onnx.reference cannot run the subgraph."""
    with contextlib.suppress(OnnxdbgError):
        return trace.session.evaluator.run(subgraph.model, subgraph.feeds).values
    return {}


def in_float64(
    trace: ReferenceTrace,
    nodes: Sequence[int],
    name: str,
    given: Mapping[str, Stored] | None = None,
    also: Collection[str] = (),
) -> np.ndarray | None:
    """One output of these nodes, with all floats and `also` widened."""
    nodes = [at for at in nodes if trace.graph.ops[at] != "Constant" or name in trace.graph.writes[at]]
    inside = set(trace.graph.all_writes(nodes))
    arrays = {n: trace.array(n, given) for at in nodes for n in trace.graph.reads[at] if n not in inside}
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        return None
    arrays = {
        n: a.astype(np.float64) if n in also or is_real_float(a.dtype) else a for n, a in arrays.items()
    }
    model = trace.cutter.cut(nodes, [], static=True).model
    body = model.proto.graph
    for cast in (attribute for node in body.node if node.op_type == "Cast" for attribute in node.attribute):
        if (
            cast.name == "to"
            and len(nodes) > 1
            and cast.i in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
        ):
            cast.i = onnx.TensorProto.DOUBLE
    del body.initializer[:], body.input[:]
    body.input.extend(onnx.ValueInfoProto(name=read) for read in arrays)
    body.output.add(name=name)
    value = evaluate(trace, Subgraph(model, trace.session.workspace.store(arrays))).get(name)
    return None if value is None else value.read()
