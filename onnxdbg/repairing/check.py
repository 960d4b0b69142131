"""The check of a repair: the original against the repaired model on the target."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from onnxdbg.graph.model import Model
from onnxdbg.repairing.runs import Runs, Values
from onnxdbg.search.comparison import Compared, Comparison, run_comparison


def check(
    runs: Runs,
    first: Comparison,
    repaired: Model,
    samples: Sequence[Values],
    corrected: Collection[tuple[str, str]],
) -> Compared:
    """`first` is the user's own comparison, and `corrected` each (node, kind) that an edit puts right."""
    runs.tell("checking the repaired model")
    runs.release()
    graph = repaired.proto.graph
    kept = {value.name for value in graph.input} | {name for node in graph.node for name in node.output}
    return run_comparison(
        replace(
            first,
            inputs=[{name: value.read() for name, value in feeds.items()} for feeds in samples],
            shapes=None,
            target=runs.target,
            converted=None if repaired is first.model else repaired,
            # A restored tensor has its old name again.
            names=first.names and {old: new for old, new in first.names.items() if new in kept},
            corrected=frozenset(corrected),
        )
    )
