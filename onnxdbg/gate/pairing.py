"""Which node of an earlier report is which node now.

Names are not enough: exporters number nodes and tensors, so an edit renames all that follow it. Neighbours are
not enough either, since an edit may be next to the node. So a node is known by either. Both are kept in one
short line, its fingerprint, so that an accepted file needs no copy of the graph.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

Steps = Sequence[Mapping[str, Any]]
BOTH, NAME, PLACE = 0, 1, 2  # what two nodes share, from the best evidence down
# How many nodes back and ahead each view of a node's surroundings reaches, the widest first.
VIEWS = ((4, 4), (2, 2), (4, 0), (0, 4), (1, 1), (1, 0), (0, 1))
NO_VIEW = "-"
# A digest of the name, then for each view its digest and the node's rank among those that share it.
FINGERPRINT = re.compile(rf"\w+(?: (?:{NO_VIEW}|\w+:\d+/\d+)){{{len(VIEWS)}}}")


class Places:
    """The names and surroundings of a list of steps, as `to_dict()` gives them."""

    def __init__(self, steps: Steps) -> None:
        kinds = {step["node"]: _kind(step) for step in steps}
        self._names = {step["node"]: _digest(kinds[step["node"]], *_name(step)) for step in steps}
        self._named = {name: node for node, name in self._names.items()}
        # Whether a constant is a node or an initializer changes with every optimiser.
        computed = [step for step in steps if step["op_type"] != "Constant"]
        producers = {tensor["name"]: step["node"] for step in computed for tensor in step["outputs"]}
        sources = {step["node"]: [producers.get(name, "") for name in step["inputs"]] for step in steps}
        readers = defaultdict(list)
        for node, nodes in sources.items():
            for source in nodes:
                readers[source].append(node)
        before, after = [kinds], [kinds]
        for _ in range(max(map(max, VIEWS))):
            before.append({n: _digest(kinds[n], *(before[-1].get(s, "") for s in sources[n])) for n in kinds})
            after.append({n: _digest(kinds[n], *sorted(after[-1][r] for r in readers[n])) for n in kinds})
        self._views: dict[str, list[str]] = defaultdict(list)
        self._sharing: dict[str, list[str]] = defaultdict(list)
        for node in kinds:
            for back, ahead in VIEWS:
                # A view in only one direction says nothing where there is no node to see.
                is_empty = (not ahead and not any(sources[node])) or (not back and not readers[node])
                view = NO_VIEW if is_empty else _digest(back, ahead, before[back][node], after[ahead][node])
                self._views[node].append(view)
                self._sharing[view].append(node)

    def fingerprint(self, node: str) -> str:
        views = [
            view
            if view == NO_VIEW
            else f"{view}:{self._sharing[view].index(node)}/{len(self._sharing[view])}"
            for view in self._views[node]
        ]
        return " ".join([self._names[node], *views])

    def candidates(self, fingerprint: str) -> dict[str, int]:
        """The nodes that the one with this earlier fingerprint may be, each with its evidence."""
        name, *views = fingerprint.split()
        namesake = self._named.get(name)
        placed = next(filter(None, (self._at(view, namesake) for view in views if view != NO_VIEW)), None)
        if placed and namesake and placed != namesake:
            # A number has passed to another node if its earlier owner is elsewhere and no neighbour is the same.
            nearest = {view.partition(":")[0] for view in views[-2:]} - {NO_VIEW}
            namesake = None if nearest.isdisjoint(self._views[namesake]) else namesake
        found = {namesake: BOTH} if namesake == placed else {namesake: NAME, placed: PLACE}
        return {node: evidence for node, evidence in found.items() if node is not None}

    def _at(self, view: str, namesake: str | None) -> str | None:
        """Equally many nodes in equal places, as in repeated layers, pair by name or else in order."""
        digest, rank, count = re.split("[:/]", view)
        nodes = self._sharing.get(digest, [])
        if len(nodes) != int(count) or int(rank) >= len(nodes):
            return None
        return namesake if namesake in nodes else nodes[int(rank)]


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=4).hexdigest()


def _name(step: Mapping[str, Any]) -> tuple[str, ...]:
    """An unnamed node is called `Relu#12` after its position, so its outputs name it better."""
    unnumbered = re.sub(r"#\d+'*", "#", step["node"])
    outputs = [re.sub(r"#\d+'*", "#", tensor["name"]) for tensor in step["outputs"]]
    return (unnumbered, *outputs) if unnumbered != step["node"] else (unnumbered,)


def _kind(step: Mapping[str, Any]) -> str:
    """A body's size is left out, since an edit inside it says nothing about the node that holds it."""
    attributes = ((name, str(text)) for name, text in step["attributes"].items())
    return _digest(
        step["op_type"], *sorted(pair for pair in attributes if not pair[1].startswith("graph of "))
    )
