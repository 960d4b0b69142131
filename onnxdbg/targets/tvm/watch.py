"""Follows either of TVM's importers from node to node, without changing what it does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from onnxdbg.targets.prepare import stage
from onnxdbg.worker.job import Job


class _Nodes(list[Any]):
    """A graph's nodes, which tell when a loop takes the next."""

    def __init__(self, nodes: Any, job: Job, describe: Callable[[Any], str] | None) -> None:
        super().__init__(nodes)
        self.job, self.describe = job, describe

    def __iter__(self) -> Iterator[Any]:
        for node in super().__iter__():
            self.job.enter("import", node.name)
            yield node
            if self.describe:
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
