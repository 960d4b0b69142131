"""Which of PyTorch's values each ONNX tensor stands for, by the exporter's metadata. It never looks at a number.

The exporter names a tensor after the operation of the exported program that made it, and describes that operation
on its nodes. Once an operation is matched with a recorded call, its result and its arguments are paired too. The
legacy exporter tells only the module of each node, so there the tensors that enter and leave a module are paired.
"""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.source import frames, legacy_scope, metadata, name_scopes, source_line
from onnxdbg.search.pytorch.arguments import ORIGINAL_NAME
from onnxdbg.search.pytorch.recording import AtenCall, ModuleCall, Recording, TorchValue, plain_name

FX_NODE = "pkg.torch.onnx.fx_node"
_FX_CALL = re.compile(r"%(\w+) : .*?call_function\[target=([\w.]+)\]\(args = (.*), kwargs = .*\)", re.DOTALL)
_PROMOTION = "convert_element_type"  # the exporter puts these casts before an operation that mixes dtypes
# Operations that the exported program spells otherwise than the module, with the same first argument and result.
_SPELLINGS = {
    **dict.fromkeys(("reshape", "reshape_as", "view_as", "flatten", "unflatten", "_unsafe_view"), "view"),
    **dict.fromkeys(("_native_batch_norm_legit_no_training", "native_batch_norm"), "batch_norm"),
    **dict.fromkeys(("_to_copy", "type_as"), "to"),
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
}


@dataclass
class Pairing:
    """PyTorch's value for some of the tensors that nodes write."""

    values: dict[str, TorchValue] = field(default_factory=dict)
    by_module: set[str] = field(default_factory=set)  # those that only a module's boundary paired
    translated: set[AtenCall] | None = (
        None  # the calls that have nodes; None where the metadata does not tell
    )
    matched_nodes: set[int] = field(default_factory=set)  # the nodes of those calls


@dataclass
class _Operation:
    """One operation of the exported program."""

    name: str
    op: str
    args: list[Any]  # the name of each earlier operation that is an argument, in the arguments' own nesting
    module: str | None
    place: tuple[str | None, int | None]  # file and line
    nodes: list[int]


def pair(graph: Graph, recording: Recording) -> Pairing:
    pairs = Pairing()
    operations = _operations(graph, recording)
    if operations:
        _pair_operations(graph, recording, operations, pairs)
    owners = _owners(graph, recording) if operations else _legacy_owners(graph, recording)
    for name, value in (_rankings(graph, recording, owners) | _boundaries(graph, recording, owners)).items():
        if name not in pairs.values:
            pairs.values[name] = value
            pairs.by_module.add(name)
    pairs.values = {name: value for name, value in pairs.values.items() if value.stored}
    return pairs


def _operations(graph: Graph, recording: Recording) -> list[_Operation]:
    found: dict[str, _Operation] = {}
    for at, node in enumerate(graph.nodes):
        match, scopes = _FX_CALL.fullmatch(metadata(node).get(FX_NODE, "")), name_scopes(node)
        if match and match[1] not in found:
            module = recording.names.get(scopes[-2] if len(scopes) > 1 else "")
            source = source_line("", frames(node))
            assert source
            op = _spelling(plain_name(match[2]))
            found[match[1]] = _Operation(
                match[1], op, _arguments(match[3]), module, (source.file, source.line), []
            )
        if match:
            found[match[1]].nodes.append(at)
    return list(found.values())


def _spelling(op: str) -> str:
    return _SPELLINGS.get(op, op)


def _arguments(text: str) -> list[Any]:
    def names(node: ast.expr) -> Any:
        if isinstance(node, (ast.List, ast.Tuple)):
            return [names(item) for item in node.elts]
        is_name = isinstance(node, ast.Name) and node.id.startswith("fx_")
        return node.id.removeprefix("fx_") if is_name else None  # type: ignore[attr-defined]

    try:
        parsed = names(ast.parse(text.replace("%", "fx_"), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return parsed if isinstance(parsed, list) else []


def _pair_operations(
    graph: Graph, recording: Recording, operations: list[_Operation], pairs: Pairing
) -> None:
    declared = (*graph.inputs.values(), *graph.outputs.values())
    original = {value.name: metadata(value).get(ORIGINAL_NAME, value.name) for value in declared}
    known = {original[name]: value for name, value in recording.inputs.items()}
    matched: dict[str, AtenCall] = {}
    calls: dict[tuple[str | None, str], list[AtenCall]] = defaultdict(list)
    for call in recording.calls:
        calls[call.module, _spelling(call.name)].append(call)
    peers = _groups(operations, lambda each: (each.module, each.op, each.place))
    taken = pairs.translated = set()

    def choose(operation: _Operation) -> AtenCall | None:
        alike = calls[operation.module, operation.op]
        # The lines decide only while they fit: the file may have been edited since the export.
        on_line = [call for call in alike if call.is_under(*operation.place)] or alike
        free = [call for call in on_line if call not in taken]
        fits = {call: _agreement(operation, call, known) for call in free}
        if len(linked := [call for call in free if fits[call]]) == 1:
            return linked[0]
        group = sorted(peers[operation.module, operation.op, operation.place], key=_serial)
        if len(group) == len(on_line) and fits.get(call := on_line[group.index(operation)]) is not None:
            return call
        return None

    pending = operations
    while pending:
        for operation in pending:
            if chosen := choose(operation):
                call = chosen
                matched[operation.name] = call
                taken.add(call)
                pairs.matched_nodes.update(operation.nodes)
                for name, value in _argument_values(operation.args, call.args):
                    known.setdefault(name, value)
                if len(call.outputs) == 1:
                    known[operation.name] = call.outputs[0]
                    continue
                written = graph.nodes[operation.nodes[-1]].output
                if len(written) == len(
                    call.outputs
                ):  # such as TopK, whose results are named after later operations
                    known |= {
                        original.get(name, name): v for name, v in zip(written, call.outputs, strict=True)
                    }
        left = [operation for operation in pending if operation.name not in matched]
        pending = left if len(left) < len(pending) else []
    pairs.values = {name: known[key] for name in graph.producer if (key := original.get(name, name)) in known}


def _serial(operation: _Operation) -> int:
    """The exported program numbers operations of one kind in order: `add`, `add_1`, `add_7`."""
    number = operation.name.rpartition("_")[2]
    return int(number) if number.isdecimal() else 0


def _agreement(operation: _Operation, call: AtenCall, known: Mapping[str, TorchValue]) -> int | None:
    """How many arguments are known to be the same on both sides. None if one is known not to be."""
    same = [
        known[name] is value for name, value in _argument_values(operation.args, call.args) if name in known
    ]
    return len(same) if all(same) else None


def _argument_values(names: Any, given: Any) -> Iterable[tuple[str, TorchValue]]:
    if isinstance(names, str) and isinstance(given, TorchValue) and not names.startswith(_PROMOTION):
        yield names, given
    elif isinstance(names, list) and isinstance(given, (list, tuple)):
        for name, item in zip(names, given, strict=False):
            yield from _argument_values(name, item)


def _owners(graph: Graph, recording: Recording) -> dict[int, ModuleCall]:
    """For each node, the innermost module around it that was called only once."""
    calls = _groups(recording.modules, lambda call: call.name)
    owners = {}
    for at, node in enumerate(graph.nodes):
        around = [calls.get(recording.names.get(scope), []) for scope in name_scopes(node)[:-1]]
        if once := [each[0] for each in around if len(each) == 1]:
            owners[at] = once[-1]
    return owners


def _legacy_owners(graph: Graph, recording: Recording) -> dict[int, ModuleCall]:
    """For each node, the call of a module that made it."""
    paths: dict[ModuleCall | None, str] = {None: ""}
    by_scope: dict[str, ModuleCall] = {}
    counts: Counter[str] = Counter()
    for call in recording.modules:
        own = re.search(r"[^.]*(\.\d+)*$", call.name)  # a numbered child keeps its parent's name
        path = paths[call] = f"{paths[call.parent]}/{own[0] if own else ''}".strip("/")
        by_scope.setdefault(f"{path}_{counts[path]}" if counts[path] else path, call)
        counts[path] += 1
    scopes = {at: legacy_scope(name) for at, name in enumerate(graph.names)}
    return {at: by_scope[scope] for at, scope in scopes.items() if scope in by_scope and scope is not None}


def _boundaries(
    graph: Graph, recording: Recording, owners: Mapping[int, ModuleCall]
) -> dict[str, TorchValue]:
    """Where one tensor leaves a module that returns one, or enters a module that takes one, they are the same."""
    members: dict[ModuleCall, set[int]] = defaultdict(set)
    for at, owner in owners.items():
        call: ModuleCall | None = owner
        while call:
            members[call].add(at)
            call = call.parent
    folded = _folded_norms(recording, {call.name for call in members})
    found: dict[str, TorchValue] = {}

    def add(names: Iterable[str], values: list[TorchValue], *, leaving: bool) -> None:
        data = [name for name in dict.fromkeys(names) if graph.origin[name] == Origin.DATA]
        if len(data) != 1 or len(set(values)) != 1 or data[0] not in graph.producer:
            return
        # Where modules share a node that each would compute, the tensor at the boundary is an inner one.
        value, owner = values[0], owners.get(graph.producer[data[0]])
        if not (value.call and owner) or f"{value.call.module}.".startswith(f"{owner.name}.".lstrip(".")):
            found.setdefault(data[0], folded.get(value, value) if leaving else value)

    inner = {call: nodes for call, nodes in members.items() if call.parent}
    for call, nodes in inner.items():
        add(graph.boundary(sorted(nodes)), call.outputs, leaving=True)
    for call, nodes in inner.items():
        written = set(graph.all_writes(nodes))
        if set(call.inputs).isdisjoint(found.values()):
            add(
                (name for at in nodes for name in graph.reads[at] if name not in written),
                call.inputs,
                leaving=False,
            )
    return found


def _rankings(graph: Graph, recording: Recording, owners: Mapping[int, ModuleCall]) -> dict[str, TorchValue]:
    """Each TopK's indices. PyTorch orders equal values as it likes, so their readers must get its own."""
    nodes = _groups([at for at in owners if graph.ops[at] == "TopK"], lambda at: owners[at].name)
    calls = _groups(
        [c for c in recording.calls if c.name in ("topk", "sort", "argsort")], lambda call: call.module
    )
    return {
        graph.writes[at][-1]: call.outputs[-1]
        for module in nodes
        if len(nodes[module]) == len(calls[module])
        for at, call in zip(nodes[module], calls[module], strict=True)
    }


def _folded_norms(recording: Recording, with_nodes: set[str]) -> dict[TorchValue, TorchValue]:
    """A batch normalization that has no node was folded into the node before it, which now gives its result."""
    return {
        call.inputs[0]: call.outputs[0]
        for call in recording.calls
        if _spelling(call.name) == "batch_norm" and call.module not in with_nodes
    }


def _groups(items: Sequence[Any], key: Any) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
