"""Each node's own error: its outputs on the target against the reference's, on the very same inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from onnxdbg.inspectors._compare import Mismatch, mismatch
from onnxdbg.inspectors._precision import is_float
from onnxdbg.locate import rounding, unspecified
from onnxdbg.locate.bench import Bench
from onnxdbg.locate.exhibit import Exhibit
from onnxdbg.locate.trace import parts
from onnxdbg.records import Difference, Tensor
from onnxdbg.runner.store import Stored


@dataclass
class Ruling:
    """One node's verdict in one run, where "pending" means that its inputs were too wrong to judge it by."""

    verdict: Literal["match", "tolerated", "suspect", "pending"]
    reason: str = ""
    mismatch: Mismatch | None = None
    tensors: list[Tensor] = field(default_factory=list)  # against the reference run: accumulated error
    own_errors: dict[str, float | None] = field(default_factory=dict)

    @property
    def differs(self) -> bool:
        """Whether later nodes may differ because of this one."""
        return self.reason != unspecified.SLICE_BOUND and mismatch(*self.tensors) is not None


def judge_alone(bench: Bench, at: int, values: Mapping[str, Stored], run: str = "isolated") -> Ruling:
    """A node that was given the reference's inputs."""
    limit = bench.limit([at])
    tensors = [bench.compare(name, values[name], limit, run) for name in bench.graph.writes[at]]
    return _rule(bench, at, {}, tensors, tensors)


def judge(
    bench: Bench, nodes: Sequence[int], seen: Mapping[str, Stored], run: str = "exposed"
) -> dict[int, Ruling]:
    """Nodes that ran together. Those whose inputs had drifted are replayed on the reference with those inputs."""
    graph = bench.graph
    written = set(graph.all_writes(nodes))
    tensors = {
        name: bench.compare(name, seen[name], bench.limit([graph.producer[name]]), run)
        for name in written.union(name for at in nodes for name in graph.reads[at] if name in seen)
    }
    drifted = {name: seen[name] for name, tensor in tensors.items() if tensor._difference != Difference()}
    misfits = {
        name for name, t in tensors.items() if t._difference is None or t.actual_dtype != t.expected_dtype
    }
    rulings: dict[int, Ruling] = {}
    to_replay = []
    for at in nodes:
        outputs = [tensors[name] for name in graph.writes[at]]
        if not misfits.isdisjoint(graph.reads[at]):
            rulings[at] = Ruling("pending", tensors=outputs)
        elif drifted.keys().isdisjoint(graph.reads[at]):
            rulings[at] = _rule(bench, at, {}, outputs, outputs)
        else:
            to_replay.append(at)
    for part in parts(to_replay, bench.written_bytes):
        _replay(bench, part, seen, drifted, tensors, rulings)
    rulings = dict(sorted(rulings.items()))
    for at, ruling in rulings.items():
        _notice_flip(bench, at, ruling, tensors)
    return rulings


def _replay(
    bench: Bench,
    nodes: Sequence[int],
    seen: Mapping[str, Stored],
    drifted: Mapping[str, Stored],
    tensors: Mapping[str, Tensor],
    rulings: dict[int, Ruling],
) -> None:
    graph = bench.graph
    outcome = bench.on_reference(nodes, graph.all_writes(nodes), drifted, apart=True)
    if outcome.failure and len(nodes) > 1:
        for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
            _replay(bench, half, seen, drifted, tensors, rulings)
        return
    for at in nodes:
        outputs = [tensors[name] for name in graph.writes[at]]
        if outcome.failure:
            rulings[at] = Ruling("pending", tensors=outputs)
            continue
        limit = bench.limit([at])
        own = [bench.compare(t.name, seen[t.name], limit, "exposed", outcome.values[t.name]) for t in outputs]
        given = {name: drifted[name] for name in graph.reads[at] if name in drifted}
        rulings[at] = _rule(bench, at, given, own, outputs)
    outcome.discard()


def _rule(
    bench: Bench, at: int, given: Mapping[str, Stored], own: list[Tensor], tensors: list[Tensor]
) -> Ruling:
    ruling = Ruling("match", tensors=tensors, own_errors={tensor.name: tensor.error for tensor in own})
    found = mismatch(*own)
    if found and found.kind in ("dtype", "shape"):
        ruling.verdict, ruling.mismatch = "suspect", found
    elif found:
        for tensor in own:
            if not (found := mismatch(tensor)):
                continue
            reason = _excuse(Exhibit(bench, at, given, tensor, own))
            if reason is None:
                ruling.verdict, ruling.reason, ruling.mismatch = "suspect", "", found
                break
            ruling.verdict, ruling.reason = "tolerated", reason
    return ruling


def _excuse(exhibit: Exhibit) -> str | None:
    if not isinstance(exhibit.expected, np.ndarray) or exhibit.expected.dtype.kind in "Oc":
        return None
    rules = [*unspecified.RULES, *rounding.FLIP_RULES]
    if exhibit.bench.lab.tolerance is None:
        rules += rounding.SIZE_RULES
    elif _jumps(exhibit.op, exhibit.tensor):
        rules.append(rounding.sensitive)
    with np.errstate(all="ignore"):
        return next((reason for rule in rules if (reason := rule(exhibit))), None)


def _notice_flip(bench: Bench, at: int, ruling: Ruling, tensors: Mapping[str, Tensor]) -> None:
    """A node that is right on its inputs can still turn their rounding into a different answer."""
    found = mismatch(*ruling.tensors) if ruling.verdict == "match" else None
    if found is None:
        return
    op = bench.graph.ops[at]
    inputs = mismatch(*(tensors[name] for name in bench.graph.reads[at] if name in tensors))
    only_rounded = inputs is None or (inputs.kind == "values" and is_float(str(inputs.tensor.actual_dtype)))
    if only_rounded and (found.kind != "values" or _jumps(op, found.tensor)):
        ruling.verdict, ruling.reason = "tolerated", rounding.FLIP.format(op=op)


def _jumps(op: str, tensor: Tensor) -> bool:
    return op in rounding.JUMPING or not is_float(str(tensor.expected_dtype).removeprefix("sequence("))
