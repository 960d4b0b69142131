"""What the explorer and the page say of a repair: what was wrong, and each edit's nodes before and after."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from html import escape
from math import prod
from typing import Any, Literal

import onnx

from onnxdbg.base.phrases import count, some
from onnxdbg.base.records import Result
from onnxdbg.graph.describe import attribute_texts
from onnxdbg.graph.model import reads, subgraphs
from onnxdbg.present.redaction import LARGEST_CONSTANT
from onnxdbg.present.ui.assets import dtype_name

MOST_LINES, MOST_LISTED = 40, 25
SIGNS = {"repaired": "✓", "unneeded": "✓", "partial": "◐", "failed": "✕"}
COLOURS = {"repaired": "#2f9e5b", "unneeded": "#2f9e5b", "partial": "#c98a12", "failed": "#e5484d"}
GUARD_INFIX = "_guard"  # in the name of each node of a size guard


@dataclass(frozen=True)
class OriginalFault:
    """A distinct fault of the model as it was given."""

    nodes: list[str]  # at all its places
    title: str
    message: str


@dataclass(frozen=True)
class ShownEdit:
    """An edit writes nodes in another "form", adds a "guard" for a size, or does a "restore" in a rewrite."""

    kind: Literal["form", "guard", "restore"]
    nodes: list[str]
    replaced: list[str]  # the same nodes, as a rewrite names them
    rule: str
    description: str
    conditions: list[str]  # sentences on what it assumes or, as a guard, checks


@dataclass(frozen=True)
class RepairSummary:
    """What the check of a repair cannot tell by itself."""

    status: str
    headline: str
    faults: list[OriginalFault]
    edits: list[ShownEdit]
    facts: list[tuple[str, str]]  # a label and a sentence for each limit, option and note
    rewrite_graph: bytes | None  # where it was a rewrite that was repaired

    def redacted(self, redact: Callable[[str], str]) -> RepairSummary:
        """Of the texts that may quote a converter."""
        faults = [replace(fault, message=redact(fault.message)) for fault in self.faults]
        return replace(self, faults=faults, facts=[(label, redact(text)) for label, text in self.facts])


def repair_of(result: Result) -> RepairSummary | None:
    """Only the `report` of a repair has one."""
    return getattr(result, "repair_summary", None)


def repair_html(repair: RepairSummary, *, on_page: bool = False) -> str:
    """`on_page` is for the offline page, which has edits to link to."""

    def section(heading: str, items: list[str], tag: str = "ul") -> str:
        rest = [f"and {count(len(items) - MOST_LISTED, 'other')}"] if len(items) > MOST_LISTED else []
        listed = "".join(f"<li>{item}</li>" for item in [*items[:MOST_LISTED], *rest])
        top = f'<p style="margin:8px 0 2px"><b>{heading}</b></p>'
        return f'{top}<{tag} style="margin:0">{listed}</{tag}>' if items else ""

    faults = [f"{escape(fault.title)}. {escape(fault.message)}" for fault in repair.faults]
    edits = [
        escape(" ".join([f"{some(edit.nodes, 3) or 'The model'}:", edit.description, *edit.conditions]))
        + (f' <a href="#edit-{place}">Show it</a>' if on_page else "")
        for place, edit in enumerate(repair.edits)
    ]
    parts = [
        f'<p style="margin:4px 0"><b>{SIGNS[repair.status]} {escape(repair.headline)}</b></p>',
        section("What was wrong with the original", faults),
        section("What was changed", edits, "ol"),
        *(f'<p style="margin:8px 0 0"><b>{label}:</b> {escape(text)}</p>' for label, text in repair.facts),
    ]
    return framed(repair.status, parts)


def framed(status: str, parts: Iterable[str]) -> str:
    style = f"border-left:4px solid {COLOURS[status]};padding:2px 0 2px 12px;overflow-wrap:anywhere"
    # The classes keep MathJax from typesetting a name that has dollar signs.
    classes, body = "onnxdbg-summary tex2jax_ignore mathjax_ignore", "\n".join(filter(None, parts))
    return f'<div class="{classes}" style="{style}">\n{body}\n</div>'


def repair_data(repair: RepairSummary, check: Result, graphs: list[onnx.ModelProto]) -> dict[str, Any]:
    """For the browser. `graphs` are without weights: the original, the repaired model, and any rewrite."""
    original, repaired, *rewrite = [_Nodes(model) for model in graphs] if repair.edits else [_Nodes()] * 2
    start = rewrite[0] if rewrite else original
    counterparts = {step.node: step.replaced_by for step in check.steps}
    edits = []
    for edit in repair.edits:
        after = None if edit.kind == "restore" else _written_by(edit, start, repaired)
        if after is None:
            after = {name for node in edit.nodes for name in counterparts.get(node, ())}, set()
        nodes, folded = after
        readers = original.in_order(set(original.readers(edit.nodes)) - set(edit.nodes))
        near = {*edit.nodes, *readers} if edit.kind != "guard" else set()
        edits.append(
            {
                **vars(edit),
                "faults": [
                    place for place, fault in enumerate(repair.faults) if near.intersection(fault.nodes)
                ],
                "readers": readers,
                "written": repaired.in_order(nodes),
                "before": start.lines(edit.replaced, set(), original),
                "after": repaired.lines(nodes, folded, start),
            }
        )
    faults = list(map(vars, repair.faults))
    return {"status": repair.status, "faults": faults, "edits": edits, "facts": repair.facts}


def _written_by(edit: ShownEdit, start: _Nodes, repaired: _Nodes) -> tuple[set[str], set[str]] | None:
    """The nodes and the constants that now make the outputs of the edit's nodes. None where these were renamed.

    An edit keeps the name of each tensor that the rest of the graph reads, so the walk goes back from those.
    """
    own = {tensor for name in edit.nodes for tensor in start.writes.get(name, ())}
    waiting, nodes = list(own), set()
    for tensor in waiting:
        name = repaired.writer.get(tensor)
        if name is None or name in nodes:
            continue
        if edit.kind == "guard" or GUARD_INFIX not in name or name in start.nodes:
            nodes.add(name)
            waiting += [read for read in repaired.reads[name] if read not in start.writer]
    folded = own & repaired.constants.keys()
    return (nodes, folded) if nodes or folded else None


class _Nodes:
    """A graph's nodes under the names that steps have. In a body, a tensor's name starts with the body's path too."""

    def __init__(self, model: onnx.ModelProto | None = None) -> None:
        self.nodes: dict[str, onnx.NodeProto] = {}
        self.reads: dict[str, list[str]] = {}
        self.writes: dict[str, list[str]] = {}
        self.constants: dict[str, onnx.TensorProto] = {}
        if model:
            self._add(model.graph, "")
        self.writer = {tensor: name for name, tensors in self.writes.items() for tensor in tensors}
        self._places = {name: place for place, name in enumerate(self.nodes)}
        self._readers: dict[str, list[str]] = {}
        for name, tensors in self.reads.items():
            for tensor in tensors:
                self._readers.setdefault(tensor, []).append(name)

    def _add(self, graph: onnx.GraphProto, path: str) -> None:
        self.constants.update((path + tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            name = path + node.name
            self.nodes[name] = node
            self.reads[name] = [path + tensor for tensor in reads(node)]
            self.writes[name] = [path + tensor for tensor in node.output if tensor]
            for attribute, body in subgraphs(node).items():
                self._add(body, f"{name}/{attribute}/")

    def in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(self._places.keys() & set(names), key=self._places.__getitem__)

    def readers(self, names: Iterable[str]) -> Iterator[str]:
        for tensor in (tensor for name in names for tensor in self.writes.get(name, ())):
            yield from self._readers.get(tensor, ())

    def lines(self, names: Iterable[str], constants: set[str], earlier: _Nodes) -> list[list[str]]:
        """Each as three texts, of which the middle one is the operator. Constants that are new are written out."""

        def operand(name: str) -> str:
            is_new = name in self.constants and name not in earlier.constants and name not in earlier.writer
            return _constant_text(self.constants[name]) if is_new else name

        lines = [[f"{name} = ", "", _constant_text(self.constants[name])] for name in sorted(constants)]
        for node in map(self.nodes.__getitem__, self.in_order(names)):
            arguments = [*map(operand, node.input), *map(_attribute_text, node.attribute)]
            lines.append([f"{', '.join(node.output)} = ", node.op_type, f"({', '.join(arguments)})"])
        rest = [["", "", f"and {count(len(lines) - MOST_LINES, 'more line')}"]]
        return lines if len(lines) <= MOST_LINES else lines[:MOST_LINES] + rest


def _attribute_text(attribute: onnx.AttributeProto) -> str:
    if attribute.HasField("t"):
        return f"{attribute.name}={_constant_text(attribute.t)}"
    if attribute.name == "to" and attribute.i in onnx.helper.get_all_tensor_dtypes():
        return f"to={dtype_name(attribute.i)}"
    return f"{attribute.name}={attribute_texts(onnx.NodeProto(attribute=[attribute]))[attribute.name]}"


def _constant_text(tensor: onnx.TensorProto) -> str:
    if prod(tensor.dims) <= LARGEST_CONSTANT:
        with contextlib.suppress(ValueError):  # its values were in a file
            array = onnx.numpy_helper.to_array(tensor)
            items = ", ".join(map(str, array.ravel()))
            return f"[{items}]" if array.ndim else items
    return f"<constant [{','.join(map(str, tensor.dims))}]>"
