"""Where each node came from in a PyTorch model, read from what the exporter left in the file. It needs no torch."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from onnxdbg.base.records import Case, Finding, Result, SourceLine
from onnxdbg.graph.model import all_nodes, subgraphs

SCOPES = "pkg.torch.onnx.name_scopes"
STACK = "pkg.torch.onnx.stack_trace"
# Python's own format, outermost frame first; and TorchScript's, innermost first, in a node's doc_string.
_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line (?P<line>\d+)[^\n]*(?:\n {4}(?P<code>[^\n]*))?')
_LEGACY_FRAME = re.compile(r"^(?P<file>[^\n]+\.py)\((?P<line>\d+)\): \S+$", re.MULTILINE)
_SCOPED_NAME = re.compile(r"/(?:(?P<scope>.+)/)?[A-Z][^/]*")
_INSTALLED = ("site-packages", "dist-packages")


class Frame(NamedTuple):
    """One line of a stack trace."""

    file: str
    line: int
    code: str | None


def with_sources(result: Result) -> Result:
    """With the source of each step and finding, and without absolute paths in any graph that it holds."""
    graph = without_paths(result.model_graph)
    try:
        found = sources(onnx.ModelProto.FromString(graph))
    except DecodeError:  # in a saved report, where the explorer says so
        found = {}
    producers = {tensor.name: step.node for step in result.steps for tensor in step.outputs}

    def located(finding: Finding) -> Finding:
        writer = producers.get(finding.tensor or "")
        nodes = sorted(finding.nodes, key=lambda node: node != writer)
        return replace(
            finding,
            source=finding.source or next((found[node] for node in nodes if node in found), None),
            make_case=finding.make_case and functools.partial(_case_without_paths, finding.make_case),
        )

    return replace(
        result,
        model_graph=graph,
        converted_graph=result.converted_graph and without_paths(result.converted_graph),
        steps=[replace(step, source=step.source or found.get(step.node)) for step in result.steps],
        findings=list(map(located, result.findings)),
    )


def sources(model: onnx.ModelProto) -> dict[str, SourceLine]:
    """By the names that steps have."""
    nodes = list(_named_nodes(model, model.graph.node, "", ()))
    legacy = legacy_modules(model, [node.name for _, node in nodes])
    found = {}
    for name, node in nodes:
        scopes = name_scopes(node)
        if source := source_line(scopes[-2] if len(scopes) > 1 else legacy.get(node.name), frames(node)):
            found[name] = source
    return found


def source_line(module: str | None, stack: list[Frame]) -> SourceLine | None:
    """The innermost frame that is not torch's own."""
    if not stack:
        return None if module is None else SourceLine(module, None, None, None)
    frame = next((frame for frame in reversed(stack) if not frame.file.startswith(("torch/", "<eval"))), None)
    return SourceLine(module, *(frame or stack[-1]))


def metadata(holder: onnx.NodeProto | onnx.ValueInfoProto | onnx.GraphProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in holder.metadata_props}


def name_scopes(node: onnx.NodeProto) -> list[str]:
    """The modules around a node, outermost first, and then the name of its operation in the exported program."""
    try:
        scopes = ast.literal_eval(metadata(node).get(SCOPES, "[]"))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return []
    return scopes if isinstance(scopes, list) and all(isinstance(each, str) for each in scopes) else []


def frames(node: onnx.NodeProto) -> list[Frame]:
    """Outermost first."""
    if stack := metadata(node).get(STACK):
        return parse_stack(stack)
    found = _LEGACY_FRAME.finditer(node.doc_string) if isinstance(node.doc_string, str) else ()
    return [Frame(short_path(match["file"]), int(match["line"]), None) for match in found][::-1]


def parse_stack(stack: str) -> list[Frame]:
    return [
        Frame(short_path(match["file"]), int(match["line"]), (match["code"] or "").strip() or None)
        for match in _FRAME.finditer(stack if isinstance(stack, str) else "")
    ]


def legacy_scope(node_name: str) -> str | None:
    """The legacy exporter names a node after the modules around it, as in `/encoder/layer.0/norm/Add_1`."""
    match = _SCOPED_NAME.fullmatch(node_name)
    return match and (match["scope"] or "")


def legacy_modules(model: onnx.ModelProto, node_names: Iterable[str]) -> dict[str, str]:
    scopes = {name: scope for name in node_names if (scope := legacy_scope(name)) is not None}
    known = set(scopes.values())
    with_weights = {tensor.name.rpartition(".")[0] for tensor in model.graph.initializer}

    def module(scope: str) -> str:
        # A module's second call gets `_1` after its name, and its third `_2`.
        base, _, call = scope.rpartition("_")
        if call.isdecimal() and base in known and _dotted(scope) not in with_weights:
            earlier = f"{base}_{int(call) - 1}" if int(call) > 1 else base
            return _dotted(base if earlier in known else scope)
        return _dotted(scope)

    modules = {scope: module(scope) for scope in known}
    return {name: modules[scope] for name, scope in scopes.items()}


def _dotted(scope: str) -> str:
    """`layers/layers.0/conv` is `layers.0.conv`: a numbered child repeats its parent's name."""
    parts = scope.split("/")
    kept = [
        part for part, child in zip(parts, [*parts[1:], ""], strict=True) if not child.startswith(f"{part}.")
    ]
    return ".".join(kept)


@functools.cache
def short_path(path: str) -> str:
    """The path inside an installed package, or else the file's name: nothing that tells of its owner's machine."""
    parsed = PureWindowsPath(path)  # which takes both separators
    parts = parsed.parts
    if installed := [at for at, part in enumerate(parts) if part in _INSTALLED]:
        return "/".join(parts[installed[-1] + 1 :])
    if not parsed.anchor:
        return parsed.as_posix()
    return "<notebook cell>" if parsed.parent.name.startswith("ipykernel_") else parsed.name


def without_paths(model: bytes) -> bytes:
    if STACK.encode() not in model and b".py(" not in model:
        return model
    try:
        proto = onnx.ModelProto.FromString(model)
    except DecodeError:
        return model
    for node in all_nodes(proto):
        if node.doc_string and isinstance(node.doc_string, str):
            node.doc_string = _LEGACY_FRAME.sub(_shortened, node.doc_string)
        for entry in node.metadata_props:
            if entry.key == STACK and isinstance(entry.value, str):
                entry.value = _FRAME.sub(_shortened, entry.value)
    return proto.SerializeToString()


def _shortened(frame: re.Match[str]) -> str:
    return frame[0].replace(frame["file"], short_path(frame["file"]), 1)


def _case_without_paths(make: Callable[[], Case]) -> Case:
    case = make()
    return replace(
        case, model=without_paths(case.model), converted=case.converted and without_paths(case.converted)
    )


def _named_nodes(
    model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto], prefix: str, callers: tuple[tuple[str, str], ...]
) -> Iterator[tuple[str, onnx.NodeProto]]:
    functions = {(function.domain, function.name): function for function in model.functions}
    for node in nodes:
        name, key = f"{prefix}{node.name}", (node.domain, node.op_type)
        yield name, node
        if key in functions and key not in callers:
            yield from _named_nodes(model, functions[key].node, f"{name}/", (*callers, key))
        for attribute, graph in subgraphs(node).items():
            yield from _named_nodes(model, graph.node, f"{name}/{attribute}/", callers)
