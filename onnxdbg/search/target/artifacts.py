"""Differences that only our own cuts and exposed tensors create, and that the user's model never has."""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.base.records import Limit
from onnxdbg.base.thresholds import CLEARLY_WRONG_FACTOR
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph.index import Origin
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.distance import measure
from onnxdbg.search.target.state import SearchState


def is_artifact(runner: SubgraphRunner, state: SearchState, run: SubgraphRun, name: str) -> bool:
    """Whether the run's wrong value of `name` is not the one that its readers get in the user's model."""
    graph = runner.graph
    if name in graph.outputs:
        return False
    # An empty constant has no value to get wrong, and a converter that drops it can only return something else.
    if graph.origin[name] == Origin.CONSTANT and not runner.trace.expected[name].size:
        return True
    return (
        _outputs_contradict(runner, state, run, name)
        or is_right_when_hidden(runner, state, run, name)
        or _has_its_shape_when_read(runner, run, name)
    )


def is_right_when_hidden(runner: SubgraphRunner, state: SearchState, run: SubgraphRun, name: str) -> bool:
    """Whether the consumers get the right value: they come out right, and with the wrong one they could not."""
    graph, consumers = runner.graph, runner.graph.consumers.get(name, [])
    if name in graph.outputs or not consumers or not state.substituted.isdisjoint(consumers):
        return False
    telling = _made_wrong(runner.trace, run, name, consumers, graph.all_writes(consumers))
    if not telling:
        return False
    hidden = runner.run({*run.nodes, *consumers}, telling)
    if hidden.failure or not hidden.outcome.fallback.isdisjoint(graph.names[at] for at in hidden.nodes):
        return False
    limit = runner.trace.limit(hidden.nodes)
    return not mismatch(*(runner.trace.compare(n, hidden.values[n], limit) for n in telling))


def is_same_fault(runner: SubgraphRunner, run: SubgraphRun, larger: SubgraphRun) -> bool:
    """Whether `run` is wrong in the way that `larger` is. A cut can open the way for another fusion and its faults."""
    if run.failure or larger.failure or runner.unstable:
        return True
    wrong = [t for n, t in larger.tensors.items() if n in run.values and mismatch(t)]
    for tensor in wrong:
        between = measure(tensor.actual, run.values[tensor.name].read())
        if tensor.error is None or (between and not between.nonfinite and between.l2 <= tensor.error / 2):
            return True
    return not wrong


def _has_its_shape_when_read(runner: SubgraphRunner, run: SubgraphRun, name: str) -> bool:
    """Whether the shape is wrong only at the end of a cut, where a converter may leave its own layout."""
    readers = runner.graph.consumers.get(name)
    if runner.unstable or not readers or run.values[name].shape == runner.trace.expected[name].shape:
        return False
    read = runner.run({*run.nodes, *readers}, [name])
    return not read.failure and not mismatch(read.tensors[name])


def _outputs_contradict(runner: SubgraphRunner, state: SearchState, run: SubgraphRun, name: str) -> bool:
    """Whether the user's own outputs are right, though with this wrong value they could not be."""
    graph = runner.graph
    if (
        runner.unstable
        or mismatch(*state.outputs)
        or not all(tensor.actual_dtype for tensor in state.outputs)
    ):
        return False
    after = graph.downstream([graph.producer[name]], range(len(graph)))
    finals = [written for written in graph.all_writes(after) if written in graph.outputs]
    return bool(
        finals
        and runner.trace.random.isdisjoint(after)
        and _made_wrong(runner.trace, run, name, after, finals)
    )


def _made_wrong(
    trace: ReferenceTrace, run: SubgraphRun, name: str, nodes: Sequence[int], results: Sequence[str]
) -> list[str]:
    """Replay `nodes` on the reference with the target's value of `name`, and return the results that go wrong."""
    if not trace.expected[name].size:  # it has no values to be wrong about, so any result tells
        return list(results)
    # The reference refuses many a wrong dtype or shape, which a target may then mend or not.
    replay = trace.replay(nodes, results, {name: run.values[name]})
    limit = trace.limit([*run.nodes, *nodes])
    clear = Limit(CLEARLY_WRONG_FACTOR * limit.l2, CLEARLY_WRONG_FACTOR * limit.peak)
    telling = [n for n, value in replay.values.items() if mismatch(trace.compare(n, value, clear))]
    replay.discard()
    return telling
