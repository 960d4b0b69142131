"""The smallest run that showed a fault, as a Case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Case, Limit
from onnxdbg.base.store import Stored
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.worker.code import with_widening

MOST_BYTES = 1900 << 20  # one protobuf holds 2 GB


def case_maker(
    runner: SubgraphRunner,
    nodes: Sequence[int],
    outputs: Sequence[str],
    cutter: Cutter[Stored] | None = None,
    limit: Limit | None = None,
) -> Callable[[], Case]:
    """The case is built on demand, since it copies weights. The function holds no worker."""
    cutter = cutter or runner.cutter
    expected, session = cutter.known, runner.session
    target, versions, timeout = (
        session.target.target,
        session.target.facts["versions"],
        session.target.timeout,
    )
    narrows = session.target.facts["narrows"]
    workspace = session.workspace
    limit = replace(limit or runner.trace.limit(nodes), masks=not runner.trace.masks.isdisjoint(outputs))
    names = [name for name in outputs if name in cutter.graph.producer]

    def make() -> Case:
        subgraph = cutter.cut(nodes, names)
        proto = with_weights(subgraph.model)
        for output in proto.graph.output:
            if not output.type.tensor_type.HasField("shape") and is_array(expected[output.name]):
                output.CopyFrom(
                    value_info(output.name, expected[output.name], [None] * len(expected[output.name].shape))
                )
        return Case(
            model=proto.SerializeToString(),
            inputs={name: workspace.keep(value) for name, value in subgraph.feeds.items()},
            expected={name: workspace.keep(expected[name]) for name in names},
            code=with_widening(target.code(proto), proto, narrows),
            versions=versions,
            limit=limit,
            timeout=timeout,
            python=target.python,
        )

    return make


def with_weights(model: Model) -> onnx.ModelProto:
    if model.weight_bytes() > MOST_BYTES:
        raise OnnxdbgError(
            "The smallest graph that shows this fault has over 2 GB of weights, too many for one file."
        )
    return model.with_weights()
