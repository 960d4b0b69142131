"""What a search found on all samples, by way of the user's own inspectors. Each front end returns one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Call, Finding, Site, Step, TargetInfo, Tensor
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.results import GraphResult, make_finding, merge
from onnxdbg.engine.session import Session
from onnxdbg.graph.model import Model
from onnxdbg.measure.compare import BUILT_IN

Inspector = Callable[[Step, Tensor], str | None]


@dataclass(frozen=True)
class Measured:
    """The final error of one sample, and that of each output unless a metric judges."""

    error: float | None = None
    by_output: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    """What `conclude` makes a Result of. It has no status yet."""

    model: Model
    target: TargetInfo
    reference: TargetInfo
    findings: list[Finding]
    steps: list[Step]
    inputs: list[Tensor]
    outputs: list[Tensor]  # of the sample that is shown
    sample_outputs: list[list[Tensor]]
    outputs_explained: bool
    each: Sequence[GraphResult]  # of the last stage, by sample
    notes: list[str]
    log: str
    out_of_time: bool
    sites: list[Site] = field(default_factory=list)
    converted_graph: bytes | None = None
    traced: bool = False
    shares_draws: bool = True  # whether both sides had the same values for each random node
    numbers: Sequence[int] = ()  # of the samples in `each`, unless it has all in order
    measured: Sequence[Measured] = ()  # of all samples, or of the calls with the target's own state
    calls: Sequence[Call] = ()
    size_limit: str = ""
    changes: Sequence[str] = ()

    def number(self, place: int) -> int:
        """What the user calls the sample at this place in `each`."""
        return self.numbers[place] if self.numbers else place

    @property
    def coverage(self) -> float:
        ran = [step for step in self.steps if step.ran and step.op_type != "Constant"]
        checked = sum(step.verdict != "unchecked" for step in ran)
        return checked / len(ran) if ran else float(self.outputs_explained)


def gather(
    session: Session, model: Model, each: Sequence[GraphResult], inspectors: Sequence[Inspector]
) -> Found:
    for sample, one in enumerate(each):
        _inspect(one, [inspector for inspector in inspectors if inspector not in BUILT_IN])
        one.findings = [replace(finding, sample=sample) for finding in one.findings]
    merged = merge(each)
    steps = [node.step() for node in merged.nodes]
    return Found(
        model=model,
        target=session.target.info,
        reference=session.reference.info,
        findings=in_order(merged.findings, steps),
        steps=steps,
        inputs=merged.inputs,
        outputs=merged.outputs,
        sample_outputs=[one.outputs for one in each],
        outputs_explained=merged.outputs_explained,
        each=each,
        notes=list(session.notes),
        log=session.log,
        out_of_time=session.out_of_time,
    )


def in_order(findings: Sequence[Finding], steps: Sequence[Step]) -> list[Finding]:
    order = {step.node: at for at, step in enumerate(steps)}
    return sorted(findings, key=lambda finding: order[finding.nodes[0]] if finding.nodes else -1)


def _inspect(one: GraphResult, inspectors: Sequence[Inspector]) -> None:
    """An inherited step is left alone: it differs only because its input does."""
    for node in one.nodes if inspectors else ():
        compared = [
            t for t in node.outputs if t.actual_dtype and node.verdict not in ("inherited", "unchecked")
        ]
        for inspector in inspectors:
            kind = (
                getattr(inspector, "__name__", None) or getattr(inspector, "func", type(inspector)).__name__
            )
            for tensor in compared:
                if message := _ask(inspector, kind, node.step(), tensor):
                    if node.verdict != "diverged":
                        node.decision = Reason.AT_FAULT(message)
                    culprit, key = [(node.name, node.op_type)], f"{kind} {node.op_type}"
                    finding = make_finding(culprit, kind, tensor.name, [message], key, one.case_of(node.name))
                    one.findings.append(replace(finding, iteration=node.iteration))
                    break


def _ask(inspector: Inspector, kind: str, step: Step, tensor: Tensor) -> str | None:
    try:
        message = inspector(step, tensor)
    except Exception as error:
        raise OnnxdbgError(
            f'The inspector {kind} raised {type(error).__name__} on "{tensor.name}" of {step.node}: {error}'
        ) from error
    if message is not None and not isinstance(message, str):
        raise OnnxdbgError(
            f"The inspector {kind} must return a message or None, not {type(message).__name__}."
        )
    return message
