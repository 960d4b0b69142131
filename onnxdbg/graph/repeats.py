"""Other places where a group of nodes occurs again, as it does in each layer of a transformer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnxdbg.graph.index import Graph, Origin


def find_repeats(graph: Graph, group: Sequence[int], among: Iterable[int]) -> list[dict[int, int]]:
    """For each repeat, the node that corresponds to each member of `group`."""
    allowed = set(among)
    last = group[-1]
    starts = sorted(at for at in allowed if at != last and graph.ops[at] == graph.ops[last])
    found = (_overlay(graph, set(group), last, start, allowed) for start in starts)
    return [mapping for mapping in found if mapping]


def _overlay(
    graph: Graph, group: set[int], last: int, start: int, allowed: set[int]
) -> dict[int, int] | None:
    mapping, pending = {last: start}, [last]
    while pending:
        member = pending.pop()
        counterpart = mapping[member]
        if _operands(graph, member) != _operands(graph, counterpart):
            return None
        links = zip(graph.reads[member], graph.reads[counterpart], strict=False)
        pairs = [(graph.producer.get(ours), [graph.producer.get(theirs)]) for ours, theirs in links]
        pairs += [(child, [*graph.children(counterpart)]) for child in graph.children(member)]
        for ours, options in pairs:
            if ours is None or ours not in group or ours in mapping:
                continue
            free = (at for at in options if at is not None and at in allowed and at not in mapping.values())
            theirs = next((at for at in free if graph.ops[at] == graph.ops[ours]), None)
            if theirs is None:
                return None
            mapping[ours] = theirs
            pending.append(ours)
    return mapping if len(mapping) == len(group) else None


def _operands(graph: Graph, at: int) -> list[Origin | None]:
    return [graph.origin.get(name) for name in graph.nodes[at].input]
