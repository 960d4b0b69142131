"""What computes a paired tensor from the nearest paired tensors, on both sides."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnxdbg.graph.index import Graph, Origin
from onnxdbg.search.rewrite.nodes import alike, is_constant, unchanged
from onnxdbg.search.rewrite.pairs import Pairs, data_inputs

PASS_THROUGH = ("Constant", "Identity", "Dropout")


@dataclass(frozen=True)
class Region:
    """Regions overlap where an unpaired tensor has several consumers. Tensors go by the original's names."""

    outputs: tuple[str, ...]  # all of one node
    nodes: tuple[int, ...]  # in the original
    others: tuple[int, ...]  # in the rewrite
    inputs: tuple[str, ...]  # that the original reads
    other_inputs: tuple[str, ...]  # that the rewrite reads


class GraphAlignment:
    """The two graphs under one pairing."""

    def __init__(self, ours: Graph, theirs: Graph, pairs: Pairs) -> None:
        self.ours = ours
        self.theirs = theirs
        self.pairs = pairs
        self.owners = {counterpart.name: name for name, counterpart in pairs.items()}

    def regions(self) -> list[Region]:
        paired = ([name for name in names if name in self.pairs] for names in self.ours.writes)
        return [self.region(outputs) for outputs in paired if outputs]

    def region(self, outputs: Sequence[str]) -> Region:
        ours, theirs = self.ours, self.theirs
        nodes = ours.producers_of(outputs, self.pairs)
        others = theirs.producers_of(self.their_names(outputs), self.owners)
        inputs = dict.fromkeys(n for at in nodes for n in ours.reads[at] if n in self.pairs)
        theirs_read = dict.fromkeys(
            self.owners[n] for at in others for n in theirs.reads[at] if n in self.owners
        )
        return Region(tuple(outputs), nodes, others, tuple(inputs), tuple(theirs_read))

    def their_names(self, names: Sequence[str]) -> list[str]:
        return [self.pairs[name].name for name in names]

    def data_nodes(self, region: Region) -> list[int]:
        """The original's nodes that work on data."""
        found = [at for at in region.nodes if self.ours.node_origin(at) == Origin.DATA]
        return found or [region.nodes[-1]]

    def replacements(self, region: Region) -> list[str]:
        return [self.theirs.names[at] for at in region.others if self.theirs.ops[at] != "Constant"]

    def namesake(self, region: Region, at: int) -> int | None:
        """The rewrite's node of the same form, where there is no doubt which it is."""
        ours, theirs = self.ours, self.theirs
        candidates = [other for other in region.others if theirs.ops[other] == ours.ops[at]]
        named = [other for other in candidates if theirs.names[other] == ours.names[at]]
        if named or len(candidates) != 1:
            return named[0] if named else None
        return candidates[0] if sum(ours.ops[node] == ours.ops[at] for node in region.nodes) == 1 else None

    def suspects(self, region: Region, cleared: Collection[int]) -> list[int]:
        """The nodes of a faulty region that neither lie in a sound one nor are still there as they were."""
        ours = self.ours
        nodes = [at for at in region.nodes if at not in cleared and ours.ops[at] not in PASS_THROUGH]
        spare, touched = list(region.others), []
        for at in nodes:
            twin = next((other for other in spare if self._is_twin(at, other)), None)
            touched.append(at) if twin is None else spare.remove(twin)
        on_data = [at for at in touched if ours.node_origin(at) == Origin.DATA]
        return on_data or touched or [region.nodes[-1]]

    def _is_twin(self, at: int, other: int) -> bool:
        ours, theirs = self.ours, self.theirs
        if not alike(ours, at, theirs, other):
            return False
        mine = [name for name in ours.nodes[at].input if name and not is_constant(ours, name)]
        for name, twin in zip(mine, data_inputs(theirs, other, self.owners), strict=False):
            if name in self.pairs and self.owners.get(twin) != name:
                return False
            if name not in self.pairs and twin in self.owners and self._is_bypassed(name, at):
                return False
        return not ours.is_container(at) and unchanged(ours, at, theirs, other)

    def _is_bypassed(self, name: str, reader: int) -> bool:
        """Whether the reader was rewired past this tensor's node, rather than that node being taken out."""
        ours, skipped = self.ours, self.ours.producer.get(name)
        if skipped is None or ours.ops[skipped] in PASS_THROUGH:
            return False
        return name in self.theirs.producer or ours.ops[skipped] == ours.ops[reader]
