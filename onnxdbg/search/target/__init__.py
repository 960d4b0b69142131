"""From a model, its inputs and a target to the nodes at fault. docs/verdicts.md explains the method."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence

from onnxdbg.base.store import Stored
from onnxdbg.engine.found import Found, Inspector, gather
from onnxdbg.engine.reference_run import out_of_time, run_reference
from onnxdbg.engine.results import GraphResult, blamed_nodes
from onnxdbg.engine.session import Session
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.graph.model import Model
from onnxdbg.search.target.bodies import search_graph
from onnxdbg.worker.runner import OutOfTimeError

__all__ = ["compare_with_target", "search_graph"]


def compare_with_target(
    session: Session,
    model: Model,
    samples: Sequence[Mapping[str, Stored]],
    inspectors: Sequence[Inspector],
    blamed: Collection[str] = (),
) -> Found:
    """`blamed` names the nodes that other samples have shown to be at fault."""
    each: list[GraphResult] = []
    for feeds in samples:
        trace = None
        if not session.out_of_time:
            with contextlib.suppress(OutOfTimeError):
                trace = run_reference(session, model, feeds)
        known = {*blamed, *blamed_nodes(each)}
        each.append(
            search_graph(SubgraphRunner(trace), known) if trace else out_of_time(session, model, feeds)
        )
    return gather(session, model, each, inspectors)
