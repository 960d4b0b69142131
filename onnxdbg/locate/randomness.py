"""A random node is checked alone, for all but its values. All other nodes get the values that the reference drew."""

from __future__ import annotations

from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.results import describe_failure
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.inspectors._compare import mismatch
from onnxdbg.locate import evidence
from onnxdbg.locate.state import Blame, SearchState
from onnxdbg.tolerance.nodes import NodeCheck


def substitute_random_nodes(runner: SubgraphRunner, state: SearchState) -> None:
    graph = runner.graph
    for at in sorted(runner.trace.random - state.substituted):
        runner.session.note("Random operators were pinned to the values that the reference drew.")
        run = runner.expose([at])
        if run.failure:
            kind = run.failure.kind
            state.blame(
                Blame([at], kind, [describe_failure(run.failure)], run, repeat_key=f"{kind} {graph.ops[at]}")
            )
            continue
        state.placement |= run.outcome.placement
        state.fallback |= run.outcome.fallback
        tensors = list(runner.compared_outputs(run).values())
        found = mismatch(*tensors)
        if found and (found.kind == "dtype" or (found.kind == "shape" and not graph.is_container(at))):
            state.blame(evidence.wrong_output(runner, [at], found, run))
        else:
            state.substitute(at, NodeCheck(Reason.RANDOM(), tensors=tensors))
