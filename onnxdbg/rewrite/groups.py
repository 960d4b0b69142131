"""A statically quantized rewrite on a target, compared from one quantization to the next.

A target runs each dequantize, operator and quantize group as one integer kernel. Exposing the floats inside
would test other kernels than the user's, and slow ones, so only the codes are exposed here. The search gets
just the groups that this leaves in doubt.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable

import numpy as np

from onnxdbg.graph.index import Graph, Origin
from onnxdbg.inspectors._compare import mismatch
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.ledger import Ledger
from onnxdbg.locate.nested import investigate
from onnxdbg.locate.symptom import symptom
from onnxdbg.locate.verdicts import FELL_BACK, KNOWN, Verdicts, verdicts
from onnxdbg.rewrite.pairs import CONVERSIONS, ancestors
from onnxdbg.rewrite.stand import run_severed
from onnxdbg.runner.runner import OutOfTimeError
from onnxdbg.runner.store import Stored

COMPARABLE = 3  # two honest roundings of one model differ by about this factor at most
MOST_BIAS = 0.25  # in steps
IN_A_GROUP = "compared inside its quantized group"


def search_by_groups(bench: Bench, known: Collection[str]) -> Verdicts:
    graph = bench.graph
    quantizers = (at for at, op in enumerate(graph.ops) if op == "QuantizeLinear")
    codes = graph.all_writes(at for at in quantizers if graph.node_origin(at) == Origin.DATA)
    groups = _Groups(bench, codes)
    if codes and not graph.random and not any(map(graph.is_container, range(len(graph)))):
        with contextlib.suppress(OutOfTimeError):
            groups.compare()
    if groups.whole and len(groups.sound) == len(graph):
        found = verdicts(bench, Ledger(len(graph), outputs_explained=True))
    else:
        found = investigate(bench, {*known, *(graph.names[at] for at in groups.sound)})
    groups.fill_in(found)
    with contextlib.suppress(OutOfTimeError):
        groups.check_unseen(found)
    return found


class _Groups:
    def __init__(self, bench: Bench, codes: list[str]) -> None:
        self.bench = bench
        self.graph = bench.graph
        self.codes = codes
        self.whole: Trial | None = None
        self.sound: set[int] = set()
        self.seen: dict[str, Stored] = {}

    def compare(self) -> None:
        bench, graph, everything = self.bench, self.graph, range(len(self.graph))
        bench.lab.tell("comparing every quantized group")
        whole = bench.untouched()
        if whole.failure or (exposed := bench.run(everything, self.codes)).failure:
            return
        if _working(graph, exposed.outcome.fallback - whole.outcome.fallback) or not self._alike(
            whole, exposed
        ):
            return
        if any(value.dtype != bench.expected[name].dtype for name, value in exposed.values.items()):
            return
        decoders = (
            at for name in self.codes for at in graph.consumers[name] if graph.ops[at] == "DequantizeLinear"
        )
        decoded, reference = graph.all_writes(decoders), bench.lab.reference
        given = {**bench.feeds, **{name: exposed.values[name] for name in self.codes}}
        replay = run_severed(
            graph, everything, [*exposed.values, *decoded], given, lambda p: reference.run(p.model, p.feeds)
        )
        if replay.failure:
            return
        doubted = [n for n, value in exposed.values.items() if not self._agrees(n, value, replay.values[n])]
        self.sound = set(everything).difference(ancestors(graph, doubted, self.codes))
        self.whole, self.seen = whole, {name: replay.values[name] for name in decoded} | exposed.values

    def fill_in(self, found: Verdicts) -> None:
        bench, whole = self.bench, self.whole
        if whole is None:
            return
        limit = bench.limit(whole.nodes)
        for note in whole.outcome.notes:
            bench.lab.note(note)
        found.outputs = [bench.compare(n, value, limit, "untouched") for n, value in whole.values.items()]
        for at in self.sound:
            step = found.steps[at]
            step.placement, step._fallback = (
                whole.outcome.placement.get(step.node),
                step.node in whole.outcome.fallback,
            )
            step.verdict, step.reason = ("unchecked", FELL_BACK) if step._fallback else ("match", IN_A_GROUP)
            step.outputs = [
                bench.compare(t.name, self.seen[t.name], limit, "exposed") if t.name in self.seen else t
                for t in step.outputs
            ]

    def check_unseen(self, found: Verdicts) -> None:
        """What the search could not watch alone gets another run, inside its group."""
        bench, graph = self.bench, self.graph
        steps = {
            step.node: step for step in found.steps if step.verdict == "unchecked" and step.reason != KNOWN
        }
        for name in (
            (*self.codes, *graph.outputs) if self.codes and all(f.nodes for f in found.findings) else ()
        ):
            group = ancestors(graph, [name], self.codes)
            unseen = [s for at in group if (s := steps.get(graph.names[at])) and not s._fallback]
            if not unseen or (trial := bench.run(group)).failure or _working(graph, trial.outcome.fallback):
                continue
            for step in () if symptom(bench, trial) else unseen:
                step.verdict, step.reason = "match", IN_A_GROUP

    def _alike(self, whole: Trial, exposed: Trial) -> bool:
        """Whether the exposed run accounts for the user's own."""
        bench, limit = self.bench, self.bench.limit(whole.nodes)
        for name, value in whole.values.items():
            ours, theirs = (
                bench.compare(name, v, limit, "") for v in (value, exposed.values.get(name, value))
            )
            found = mismatch(ours)
            if found and (found.kind != "values" or (ours.error or 0) > COMPARABLE * (theirs.error or 0)):
                return False
        return True

    def _agrees(self, name: str, actual: Stored, expected: Stored) -> bool:
        bench = self.bench
        if not mismatch(bench.compare(name, actual, bench.limit([self.graph.producer[name]]), "", expected)):
            return True
        if name not in self.codes or actual.shape != expected.shape or "int" not in actual.dtype:
            return False
        gap = actual.read().astype(np.int64) - expected.read().astype(np.int64)
        return bool(np.abs(gap).max() <= 1 and abs(gap.mean()) <= MOST_BIAS)


def _working(graph: Graph, names: Iterable[str]) -> list[str]:
    return [name for name in names if graph.ops[graph.position[name]] not in CONVERSIONS]
