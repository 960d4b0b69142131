"""Faults that belong to the model as a whole, and to none of its nodes."""

from __future__ import annotations

from onnxdbg.base.phrases import some
from onnxdbg.engine.probes import Probes, input_kind
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.results import describe_failure
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.search.target.state import Blame, SearchState
from onnxdbg.tolerance.groups import Criteria, unexplained


def blame_failure(state: SearchState, whole: SubgraphRun, remark: str) -> None:
    assert whole.failure
    state.blames.append(Blame([], whole.failure.kind, [describe_failure(whole.failure), remark], whole))


def blame_inputs(runner: SubgraphRunner, state: SearchState, run: SubgraphRun) -> bool:
    """Whether the target refuses an input of the run in any model. If so, later runs get such inputs as constants.

    That is one finding, and only if the input is the user's own, and not one that a cut has made.
    """
    failure, probes = run.failure, Probes(runner.trace)
    if not failure or failure.kind not in ("error", "unsupported") or failure.node:
        return False
    refused = probes.refused_inputs(run.feeds, failure)
    if own := [name for name in refused if name in runner.trace.feeds]:
        which = some([f'"{name}" ({refused[name].dtype}{list(refused[name].shape)})' for name in own])
        facts = [
            describe_failure(failure),
            f"No node is at fault. The target refuses an input like {which} even in a one-node Identity model.",
            "Change its type or rank, or make it a constant, as it was for checking the nodes.",
        ]
        state.blame(Blame([], failure.kind, facts, run, runner.trace.uncompared(own[0])))
    if refused:
        runner.freeze_inputs(map(input_kind, refused.values()))
    return bool(refused)


def blame_value_info(runner: SubgraphRunner, state: SearchState, run: SubgraphRun) -> bool:
    """Whether the run is right without the model's `value_info`. If so, all later runs go without it."""
    graph = runner.graph
    inner = graph.value_info if run.is_untouched else graph.all_writes(run.nodes)
    declared = [name for name in inner if name in graph.value_info and name not in run.outputs]
    if not declared or not runner.cutter.keeps_value_info:
        return False
    subgraph = runner.cutter.cut(run.nodes, [name for name in run.outputs if name in graph.producer])
    del subgraph.model.proto.graph.value_info[:]
    bare = runner.submit(run.nodes, [output.name for output in subgraph.model.proto.graph.output], subgraph)
    if bare.failure or unexplained(bare):
        return False
    found = None if run.failure else unexplained(run)
    if run.failure:
        kind, what = run.failure.kind, describe_failure(run.failure)
    elif found:
        kind, what = found.kind, found.message
    else:
        return False
    facts = [
        what,
        f'No node is at fault. The cause is the value_info that the model declares, such as for "{declared[0]}".',
        "It is right without that, so remove it: del model.graph.value_info[:]",
    ]
    state.blame(Blame([], kind, facts, run, found.tensor if found else None))
    runner.drop_value_info()
    return True


def judge_by_outputs(runner: SubgraphRunner, state: SearchState, whole: SubgraphRun) -> None:
    """For a target that runs no other model than the user's, so that only the final outputs can be compared."""
    remark = "The target runs only the whole model, so the node cannot be found. Dump its tensors for targets.Recorded."
    if whole.failure:
        blame_failure(state, whole, remark)
    elif not runner.trace.random:
        found = unexplained(whole, Criteria(whole_limit=True, any_draw=True))
        state.outputs_explained = True
        if found:
            state.blame(Blame([], found.kind, [found.message, remark], whole, found.tensor))
    for at in range(len(runner.graph)):
        state.give_up(at, Reason.WHOLE_MODEL_ONLY)
