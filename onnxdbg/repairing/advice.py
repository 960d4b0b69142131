"""What the user can do about a model that is not repaired: allow an input to be frozen, or cut the model."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence

from onnxdbg.base.phrases import count, some
from onnxdbg.engine.cases import RunnableCase
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.inputs.assumptions import VALUE
from onnxdbg.repairing.facts import SIZED_BY_DATA, Facts
from onnxdbg.repairing.problems import Problem, locate
from onnxdbg.repairing.result import Repair
from onnxdbg.repairing.rounds import History
from onnxdbg.repairing.runs import Runs
from onnxdbg.repairing.search import symptom_of

MOST_NAMED = 12
REFUSED = ("unsupported", "error", "fallback")


def may_gain_by_fixing(facts: Facts, problems: Sequence[Problem]) -> bool:
    """Whether the inputs that `facts` may freeze settle a value or a shape that some faulty node reads."""
    read = (name for at in _outer_nodes(facts.graph, problems) for name in facts.graph.reads[at])
    needs = (known.get(name) or () for name in read for known in (facts.value_needs, facts.shape_needs))
    return not all(one.nodes for one in problems) or any(
        one.kind == "value" for each in needs for one in each
    )


def what_to_fix(trial: Repair, given: Sequence[str]) -> list[str]:
    """`trial` is the same repair, where it may freeze each input that decides a shape or a branch."""
    found = filter(None, map(VALUE.fullmatch, trial.assumes))
    frozen = {one["name"]: one[0] for one in found if one["name"] not in given}
    if not frozen:
        return []
    names = [*given, *frozen]
    flags = " ".join(f"--fix {shlex.quote(name)}" for name in names)
    gain = "The model can be repaired" if trial.ok else "More of the faults can be cured"
    return [
        f"{gain} if {' and '.join(frozen.values())} for good. To allow that, add fix={json.dumps(names)} ({flags}). "
        "An input that is frozen is removed from the model."
    ]


def where_to_cut(runs: Runs, facts: Facts, problems: Sequence[Problem], history: History) -> list[str]:
    """Notes that name the first nodes of the tail and the tensors before it, once the rest has run on the target."""
    graph, stuck = facts.graph, _outer_nodes(facts.graph, problems)
    if not stuck or not any(one.kind in REFUSED for one in problems):
        return []
    # A size that the data decides makes later nodes fail, even where the target runs its own node.
    sizing = {
        at for at, op in enumerate(graph.ops) if op in SIZED_BY_DATA and stuck & _downstream(graph, {at})
    }
    starts = stuck | sizing
    roots = sorted(starts - _downstream(graph, {child for at in starts for child in graph.children(at)}))
    tail = _downstream(graph, set(roots))
    read = (name for at in sorted(tail) for name in graph.reads[at] if graph.origin[name] == Origin.DATA)
    tensors = [
        name for name in dict.fromkeys(read) if name in graph.producer and graph.producer[name] not in tail
    ]
    notes = [
        f"{_label(graph, history, at)} gives a result whose size depends on the data, and "
        f"{count(len(after), 'other node')} that the target refuses or leaves to the CPU come after it."
        for at in roots
        if at in sizing and (after := stuck & _downstream(graph, {at}) - {at})
    ]
    head = sorted({at for name in tensors for at in graph.ancestors(graph.producer[name], range(len(graph)))})
    if len(head) < len(tail) or not _runs(runs, facts, head, tensors):
        return notes
    quoted = [f'"{name}"' for name in tensors]
    return [
        *notes,
        f"Cut the model at {some(quoted, MOST_NAMED)}, for example with onnx.utils.extract_model: the target runs "
        f"the {count(len(head), 'node')} up to there. Run the {count(len(tail), 'node')} from "
        f"{some([_label(graph, history, at) for at in roots], 3)} on elsewhere, such as on onnxruntime's CPU.",
    ]


def _outer_nodes(graph: Graph, problems: Sequence[Problem]) -> set[int]:
    """Those at fault, or the containers that hold them."""
    places = [locate(graph.model.proto.graph, name) for one in problems for name in one.nodes]
    return {graph.position[path[0][0] if path else name] for path, _, name in filter(None, places)}


def _downstream(graph: Graph, sources: set[int]) -> set[int]:
    return sources.union(graph.downstream(sources, range(len(graph))))


def _label(graph: Graph, history: History, at: int) -> str:
    return f"{history.original([graph.names[at]])[0]} ({graph.ops[at]})"


def _runs(runs: Runs, facts: Facts, nodes: list[int], tensors: list[str]) -> bool:
    trace = facts.traces[0]
    subgraph = Cutter(facts.graph, trace).cut(nodes, tensors)
    limit = runs.limit(subgraph.feeds.values(), on_target=True)
    symptom = symptom_of(runs, RunnableCase(subgraph.model, subgraph.feeds, trace, limit), subgraph.model)
    return symptom is None or symptom.kind == "values"  # the check has judged the values, node by node
