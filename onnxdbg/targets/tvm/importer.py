"""Follows either of TVM's importers from node to node, and tells the statements that each node became.

Both importers keep a table from tensor names to nested expressions, and TVM's printer would show each with
all that leads to it. So we walk back from a node's outputs, only as far as its inputs.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from onnxdbg.targets.log import stage
from onnxdbg.worker.execution import Job

MOST_STATEMENTS = 40
MOST_ELEMENTS = 8
_CONSTANTS = ("Constant", "GenericConst")
_COMPOUND = ("Call", "TupleGetItem", "If")
_RUN_TIME = ("Tuple", "Var", "DataflowVar", "Let", "Function")


def _kind(expression: Any) -> str:
    return type(expression).__name__


class _Printer:
    """Called with each node just after it was imported."""

    def __init__(self, importer: Any) -> None:
        self.importer = importer

    def key(self, expression: Any) -> Hashable:
        return hash(expression)  # its address: `==` builds an expression

    def resolve(self, expression: Any) -> Any:
        return expression

    def foreign(self, expression: Any) -> str | None:
        """A name for an expression that an earlier node made."""
        return None

    def annotation(self, expression: Any) -> str:
        return ""

    def operator(self, call: Any) -> str:
        return str(getattr(call.op, "name", None) or getattr(call.op, "name_hint", "function"))

    def attributes(self, call: Any) -> list[str]:
        raise NotImplementedError

    def __call__(self, node: Any) -> str:
        table = self.importer._nodes
        self.node, self.room, self.temporaries = node, MOST_STATEMENTS, 0
        self.lines: list[str] = []
        self.held = [self.resolve(table[name]) for name in node.input if name]  # keeps addresses unique
        self.names = {self.key(e): name for e, name in zip(self.held, filter(None, node.input), strict=True)}
        for name in node.output:
            if name in table:
                self.output(name, self.resolve(table[name]))
        text = "\n".join(["# earlier statements are left out"] * (self.room < 0) + self.lines)
        return re.sub(r"\bT\.int64\((-?\d+)\)", r"\1", text)

    def output(self, name: str, expression: Any) -> None:
        known, kind = self.names.get(self.key(expression)), _kind(expression)
        if known:
            self.lines.append(f"{name} = {known}  # no statement")
        elif kind in _COMPOUND and self.is_computed(expression):
            self.statement(expression, name)
        else:
            folded = kind not in _RUN_TIME and self.node.op_type != "Constant"
            self.lines.append(f"{name} = {self.operand(expression)}{'  # folded at import' * folded}")

    def is_computed(self, expression: Any) -> bool:
        return True

    def operand(self, expression: Any) -> str:
        if isinstance(expression, (str, int, float)):
            return repr(expression)
        expression = self.resolve(expression)
        kind = _kind(expression)
        if name := self.names.get(self.key(expression)):
            return name
        if kind in _CONSTANTS:
            return _constant(expression.data if hasattr(expression, "data") else expression.value)
        if kind == "Tuple":
            return f"({', '.join(map(self.operand, expression.fields))})"
        if kind == "ShapeExpr":
            return f"shape({list(expression.values)})"
        if kind == "SeqExpr":
            return self.operand(expression.body)
        if kind in _COMPOUND and self.is_computed(expression):
            return self.foreign(expression) or self.statement(expression, None)
        if kind.endswith("Var"):
            return str(getattr(expression, "name_hint", None) or expression.name)
        if kind in ("Function", "Let"):
            return "<function>"
        return " ".join(str(getattr(expression, "value", expression)).split())[:80]

    def statement(self, expression: Any, name: str | None) -> str:
        self.room -= 1
        if self.room < 0 and name is None:
            return "..."
        kind = _kind(expression)
        if kind == "Call":
            arguments = [*map(self.operand, expression.args), *self.attributes(expression)]
            text = f"{self.operator(expression)}({', '.join(arguments)})"
        elif kind == "TupleGetItem":
            text = f"{self.operand(expression.tuple_value)}[{expression.index}]"
        else:
            test, yes, no = map(
                self.operand, (expression.cond, expression.true_branch, expression.false_branch)
            )
            text = f"{yes} if {test} else {no}"
        if name is None:
            name, self.temporaries = f"%{self.temporaries}", self.temporaries + 1
        self.held.append(expression)
        self.names[self.key(expression)] = name
        self.lines.append(f"{name}{self.annotation(expression)} = {text}")
        return name


def _constant(tensor: Any) -> str:
    shape = [int(size) for size in tensor.shape]
    if math.prod(shape) > MOST_ELEMENTS:
        return f"const({tensor.dtype}{shape})".replace(" ", "")
    import numpy as np

    values = np.array2string(tensor.numpy(), separator=", ", formatter={"all": str})
    return f"const({' '.join(values.split())}, {tensor.dtype})"


class RelaxPrinter(_Printer):
    def __init__(self, importer: Any) -> None:
        super().__init__(importer)
        self.casts: dict[int, Any] = {}  # the builder looks up every binding but these
        with contextlib.suppress(AttributeError):
            match_cast = importer.bb.match_cast

            def recorded(value: Any, *args: Any, **keywords: Any) -> Any:
                variable = match_cast(value, *args, **keywords)
                self.casts[hash(variable)] = value
                return variable

            importer.bb.match_cast = recorded

    def resolve(self, expression: Any) -> Any:
        """A call is bound to a variable only when a later one reads it; the two are the same value."""
        while _kind(expression) in ("Var", "DataflowVar"):
            bound = self.casts.get(hash(expression), self.importer.bb.lookup_binding(expression))
            if bound is None:
                break
            expression = bound
        return expression

    def is_computed(self, expression: Any) -> bool:
        return _kind(expression) != "Call" or _kind(_type_of(expression)) != "PrimType"

    def annotation(self, expression: Any) -> str:
        kind = _type_of(expression)
        if not _kind(kind).startswith("Tensor"):
            return ""
        if _kind(kind.shape) == "ShapeExpr":
            return f": {kind.dtype}[{','.join(str(getattr(d, 'value', d)) for d in kind.shape.values)}]"
        return f": {kind.dtype}[{','.join('?' * kind.ndim) if kind.ndim >= 0 else '...'}]"

    def operator(self, call: Any) -> str:
        return super().operator(call).replace("relax.", "R.", 1)

    def attributes(self, call: Any) -> list[str]:
        inside = "" if call.attrs is None else " ".join(str(call.attrs).split()).partition("(")[2][:-1]
        return [inside[:300]] if inside else []


def _type_of(expression: Any) -> Any:
    return expression.ty if hasattr(expression, "ty") else expression.struct_info_  # renamed in 0.26


class RelayPrinter(_Printer):
    """Relay copies a node's whole past to fold it, so only spans, which name nodes, tell whose a call is."""

    def key(self, expression: Any) -> Hashable:
        if _kind(expression) == "TupleGetItem" and self.foreign(expression.tuple_value):
            return self.foreign(expression.tuple_value), int(expression.index)
        if _kind(expression) in _COMPOUND:
            return self.foreign(expression) or hash(expression)
        return hash(expression)

    def foreign(self, expression: Any) -> str | None:
        span = getattr(expression, "span", None)
        name = str(span.source_name.name) if span else None
        return None if name == self.node.name or name in self.node.output else name

    def attributes(self, call: Any) -> list[str]:
        keys = call.attrs.keys() if hasattr(call.attrs, "keys") else ()
        values = {key: " ".join(str(call.attrs[key]).split()) for key in keys}
        return [f"{key}={value[:80]}" for key, value in values.items() if value not in ("", "None")]


class _Nodes(list[Any]):
    """A graph's nodes, which tell when a loop takes the next."""

    def __init__(self, nodes: Any, job: Job, describe: Callable[[Any], str] | None) -> None:
        super().__init__(nodes)
        self.job, self.describe = job, describe

    def __iter__(self) -> Iterator[Any]:
        for node in super().__iter__():
            self.job.enter("import", node.name)
            yield node
            if self.describe and node.name not in self.job.lowered:
                with contextlib.suppress(Exception):  # it reads TVM's private parts
                    self.job.lowered[node.name] = self.describe(node)
        self.job.enter("import")


class _Graph:
    def __init__(self, graph: Any, nodes: _Nodes) -> None:
        self._graph, self.node = graph, nodes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph, name)


@contextlib.contextmanager
def watched_import(job: Job, importer: Any, printer: Callable[[Any], Callable[[Any], str]]) -> Iterator[None]:
    """The import stage, with a hint at each node if the class `importer` still has the loop that we know."""
    construct = getattr(importer, "_construct_nodes", None)

    def watched(self: Any, *args: Any, **keywords: Any) -> Any:
        importer._construct_nodes = construct  # subgraphs, which Relay sends here too, belong to their node
        if args and hasattr(args[0], "node"):
            nodes = _Nodes(args[0].node, job, printer(self) if job.explain else None)
            args = (_Graph(args[0], nodes), *args[1:])
        return self._construct_nodes(*args, **keywords)

    if construct:
        importer._construct_nodes = watched
    try:
        with stage(job, "import"):
            yield
    finally:
        if construct:
            importer._construct_nodes = construct
