"""Second opinions from onnx.reference."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.store import Stored
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph.cut import Subgraph
from onnxdbg.measure.precision import is_real_float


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
