"""Which members of a smallest failing group are at fault, and which only set the scene or trip over them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.graph.index import Graph, Origin

# Inputs from this slot on are parameters (a shape, axes, a count), which converters want to know early.
FIRST_PARAMETER = dict.fromkeys(("Range", "ConstantOfShape"), 0) | dict.fromkeys(
    """Reshape Expand Tile Slice Pad Resize Upsample Split TopK Squeeze Unsqueeze OneHot CumSum Trilu Col2Im
    CenterCropPad AffineGrid DFT STFT""".split(),
    1,
)
SIZED_BY_DATA = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})


def actors(graph: Graph, group: Sequence[int]) -> list[int]:
    """The group without the shape arithmetic and the constants that only feed it."""
    inside = set(group)
    scenery = _parameter_makers(graph, group)
    found = [
        at
        for at in group
        if graph.node_origin(at) == Origin.DATA
        or (at not in scenery and _has_computed_parameter(graph, at, inside))
    ]
    return found or [group[-1]]


def without_onlookers(graph: Graph, cast: Sequence[int], spoilt: Sequence[str]) -> list[int]:
    """Without members that lead to nothing wrong, and are there only to keep a tensor from being an output."""
    leading = {graph.producer[name] for name in spoilt}
    for at in reversed(cast):
        if at in leading:
            leading.update(graph.parents(at))
    shared = {
        name
        for at in leading.intersection(cast)
        for name in graph.reads[at]
        if graph.producer.get(name) in cast
    }
    return [at for at in cast if at in leading or shared.isdisjoint(graph.reads[at])]


def may_lose_shape(graph: Graph, at: int, group: Sequence[int]) -> bool:
    """Whether the shape of this node's output depends on more than its inputs' shapes and plain constants."""
    parameters = [name for name in _parameters(graph, at) if name]
    if graph.ops[at] == "Squeeze" and not parameters:
        return graph.attribute(at, "axes") is None
    unknown = any(graph.origin[name] == Origin.DATA for name in parameters)
    return unknown or graph.ops[at] in SIZED_BY_DATA or _has_computed_parameter(graph, at, set(group))


def _has_computed_parameter(graph: Graph, at: int, inside: set[int]) -> bool:
    names = _parameters(graph, at)
    from_shapes = graph.node_origin(at) == Origin.SHAPE and any(
        graph.origin.get(n) == Origin.SHAPE for n in names
    )
    return from_shapes or any(graph.producer.get(name) in inside for name in names)


def downstream(graph: Graph, sources: Sequence[int], group: Sequence[int]) -> list[int]:
    reached = set(sources)
    for at in sorted(group):
        if not reached.isdisjoint(graph.parents(at)):
            reached.add(at)
    return sorted(reached.difference(sources))


def _parameters(graph: Graph, at: int) -> list[str]:
    op, inputs = graph.ops[at], graph.nodes[at].input
    return list(inputs[FIRST_PARAMETER.get(op, 1 if op.startswith("Reduce") else len(inputs)) :])


def _parameter_makers(graph: Graph, group: Sequence[int]) -> set[int]:
    """Nodes whose values, not just their shapes, end up in a parameter of another member."""
    makers: set[int] = set()
    for at in reversed(group):
        passes_on = at in makers and graph.ops[at] not in ("Shape", "Size")
        names = graph.reads[at] if passes_on else _parameters(graph, at)
        makers.update(graph.producer[name] for name in names if name in graph.producer)
    return makers
