"""A finished search as steps and findings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from onnxdbg.graph.describe import blank_step
from onnxdbg.inspectors._compare import expected_only, mismatch
from onnxdbg.locate.bench import Bench
from onnxdbg.locate.cases import case_maker
from onnxdbg.locate.ledger import Blame, Ledger
from onnxdbg.locate.unspecified import SLICE_BOUND
from onnxdbg.records import Case, Finding, Step, Tensor, Verdict

FELL_BACK = "fell back to the CPU"
KNOWN = "at fault on another sample"


@dataclass
class Verdicts:
    """What is known of one graph on one sample, or on several merged."""

    steps: list[Step]
    findings: list[Finding]
    outputs: list[Tensor]
    outputs_explained: bool
    inputs: list[Tensor] = field(default_factory=list)
    case_of: Callable[[str], Callable[[], Case] | None] = lambda node: None  # that node alone


def verdicts(bench: Bench, ledger: Ledger) -> Verdicts:
    graph = bench.graph
    blamed = {at: blame for blame in ledger.blames for at in blame.nodes}
    spoilt: set[str] = set()  # tensors that differ by more than rounding

    def differs(at: int) -> bool:
        return (
            mismatch(*(ledger.first_seen[name] for name in graph.writes[at] if name in ledger.first_seen))
            is not None
        )

    steps = []
    for at, node in enumerate(graph.nodes):
        step = blank_step(node)
        step.placement, step.lowered = ledger.placement.get(step.node), bench.lowered.get(step.node)
        step._fallback = step.node in ledger.fallback
        step.outputs = [_tensor(bench, ledger, at, name, blamed.get(at)) for name in graph.writes[at]]
        source = next((name for name in graph.reads[at] if name in spoilt), None)
        if at in blamed:
            step.verdict, step.reason = "diverged", _blame_reason(bench, at, blamed[at])
        else:
            step.verdict, step.reason = _verdict(bench, ledger, at, step, source, differs)
        if step.reason != SLICE_BOUND and (step.verdict in ("diverged", "inherited", "tolerated") or source):
            spoilt.update(name for name in graph.writes[at] if at in blamed or differs(at))
        steps.append(step)
    findings = [_finding(bench, blame) for blame in sorted(ledger.blames, key=lambda blame: blame.nodes)]
    inputs = [expected_only(name, value, bench.lab.workspace) for name, value in bench.feeds.items()]

    def case_of(node: str) -> Callable[[], Case] | None:
        at = graph.position.get(node)
        return None if at is None else case_maker(bench, [at], graph.writes[at])

    return Verdicts(steps, findings, ledger.outputs, ledger.outputs_explained, inputs, case_of)


def _verdict(
    bench: Bench, ledger: Ledger, at: int, step: Step, source: str | None, differs: Callable[[int], bool]
) -> tuple[Verdict, str]:
    ruling = ledger.rulings.get(at)
    if step._fallback:
        return "unchecked", FELL_BACK
    if at in ledger.unchecked:
        return "unchecked", ledger.unchecked[at]
    if not step.outputs:
        step._ran = False
        return "unchecked", "it has no output"
    if ruling is None or ruling.verdict == "suspect":
        return "unchecked", KNOWN if at in ledger.retired else "the search ended before it was compared"
    if at in ledger.victims:
        return "inherited", f"it only trips over what {bench.graph.label(ledger.victims[at])} produced"
    if source and differs(at):
        return "inherited", f'right in itself, but its input "{source}" differs'
    if ruling.verdict == "tolerated":
        return "tolerated", ruling.reason
    if not ruling.reason and differs(at):
        return "match", "its own error is within the limit; the rest is rounding carried from earlier nodes"
    return "match", ruling.reason


def _blame_reason(bench: Bench, at: int, blame: Blame) -> str:
    others = [bench.graph.names[other] for other in blame.nodes if other != at]
    return f"At fault together with {', '.join(others)}. {blame.facts[0]}" if others else blame.facts[0]


def _tensor(bench: Bench, ledger: Ledger, at: int, name: str, blame: Blame | None) -> Tensor:
    """A culprit shows the run that convicted it; any other node the first run in which it was seen."""
    first = ledger.first_seen.get(name)
    if blame and name in blame.trial.values:
        own = bench.compare(name, blame.trial.values[name], bench.limit(blame.trial.nodes), "isolated")
        seen = first.error if first and mismatch(first) else own.error
        return replace(own, error=seen, own_error=own.error)
    if first is None:
        return expected_only(name, bench.expected[name], bench.lab.workspace)
    return replace(first, own_error=ledger.rulings[at].own_errors.get(name) if at in ledger.rulings else None)


def _finding(bench: Bench, blame: Blame) -> Finding:
    return Finding(
        nodes=[bench.graph.names[at] for at in blame.nodes],
        op_types=[bench.graph.ops[at] for at in blame.nodes],
        kind=blame.kind,
        tensor=blame.tensor.name if blame.tensor else None,
        message="\n".join(blame.facts),
        _repeat_key=blame.repeat_key,
        _case=case_maker(bench, blame.trial.nodes, blame.trial.outputs),
    )
