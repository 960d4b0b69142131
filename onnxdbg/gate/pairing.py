"""Which node of an earlier report is which node now.

Names are not enough: exporters number nodes and tensors, so an edit renames all that follow it. Neighbours are
not enough either, since an edit may be next to the node. So a node is known by either.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

Steps = Sequence[Mapping[str, Any]]
MOST_DEPTH = 4
BOTH, NAME, PLACE = 0, 1, 2  # what two nodes share, from the best evidence down


class Pairing:
    """Of two lists of steps, as `to_dict()` gives them."""

    def __init__(self, earlier: Steps, now: Steps) -> None:
        old, new = _Graph(earlier), _Graph(now)
        named = {(old.kinds[node], old.names[node]): node for node in old.kinds}
        self._by_name = {n: named[key] for n in new.kinds if (key := (new.kinds[n], new.names[n])) in named}
        self._by_place = _pair_by_place(old, new)
        # A number has passed to another node if its earlier owner is elsewhere and no neighbour is the same.
        placed = set(self._by_place.values())
        for node, namesake in list(self._by_name.items()):
            is_near = any(old.place(namesake, *way) == new.place(node, *way) for way in ((1, 0), (0, 1)))
            if namesake in placed and self._by_place.get(node) != namesake and not is_near:
                del self._by_name[node]

    def candidates(self, node: str) -> dict[str, int]:
        """The earlier nodes that this one may be, each with its evidence."""
        name, place = self._by_name.get(node), self._by_place.get(node)
        found = {name: BOTH} if name == place else {name: NAME, place: PLACE}
        return {earlier: evidence for earlier, evidence in found.items() if earlier is not None}


class _Graph:
    """Each node's name, its kind, and digests of the nodes within each distance before and after it."""

    def __init__(self, steps: Steps) -> None:
        self.names = {step["node"]: _name(step) for step in steps}
        self.kinds = {step["node"]: _kind(step) for step in steps}
        # Whether a constant is a node or an initializer changes with every optimiser.
        computed = [step for step in steps if step["op_type"] != "Constant"]
        producers = {tensor["name"]: step["node"] for step in computed for tensor in step["outputs"]}
        sources = {step["node"]: [producers.get(name) for name in step["inputs"]] for step in steps}
        readers = defaultdict(list)
        for node, nodes in sources.items():
            for source in nodes:
                readers[source].append(node)
        own: dict[Any, int] = {node: hash(kind) for node, kind in self.kinds.items()}
        self.before, self.after = [own], [own]
        for _ in range(MOST_DEPTH):
            before, after = self.before[-1], self.after[-1]
            self.before.append({n: hash((own[n], *(before.get(s, 0) for s in sources[n]))) for n in own})
            self.after.append({n: hash((own[n], *sorted(after[r] for r in readers[n]))) for n in own})
        self.has_source = {node for node in own if any(sources[node])}
        self.has_reader = {node for node in own if readers[node]}

    def place(self, node: str, back: int, ahead: int) -> Hashable | None:
        """None for a look in only one direction, in which there is no node to see."""
        if (not ahead and node not in self.has_source) or (not back and node not in self.has_reader):
            return None
        return self.before[back][node], self.after[ahead][node]


def _pair_by_place(old: _Graph, new: _Graph) -> dict[str, str]:
    """The widest surroundings first. Equally many nodes in equal places, as in repeated layers, pair in order."""
    pairs: dict[str, str] = {}
    distances = [
        (back, ahead) for back in range(MOST_DEPTH + 1) for ahead in range(MOST_DEPTH + 1) if back + ahead
    ]
    for back, ahead in sorted(distances, key=sum, reverse=True):
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, (graph, paired) in enumerate(((old, set(pairs.values())), (new, set(pairs)))):
            for node in graph.kinds:
                if node not in paired and (place := graph.place(node, back, ahead)) is not None:
                    groups[place][side].append(node)
        for earlier, now in groups.values():
            if len(earlier) == len(now):
                named = {old.names[node]: node for node in earlier}
                same_names = named.keys() == {new.names[node] for node in now}
                pairs.update(
                    zip(now, [named[new.names[n]] for n in now] if same_names else earlier, strict=True)
                )
    return pairs


def _name(step: Mapping[str, Any]) -> tuple[str, ...]:
    """An unnamed node is called `Relu#12` after its position, so its outputs name it better."""
    unnumbered = re.sub(r"#\d+'*", "#", step["node"])
    outputs = [re.sub(r"#\d+'*", "#", tensor["name"]) for tensor in step["outputs"]]
    return (unnumbered, *outputs) if unnumbered != step["node"] else (unnumbered,)


def _kind(step: Mapping[str, Any]) -> Hashable:
    """A body's size is left out, since an edit inside it says nothing about the node that holds it."""
    attributes = {
        (name, str(text))
        for name, text in step["attributes"].items()
        if not str(text).startswith("graph of ")
    }
    return step["op_type"], frozenset(attributes)
