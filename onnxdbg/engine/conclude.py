"""From the verdicts of all samples to a Result, by way of the user's own inspectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Result, Status, Step, Tensor
from onnxdbg.engine.final_outputs import outputs_warning
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.results import GraphResult, make_finding, merge
from onnxdbg.engine.session import Session
from onnxdbg.graph.model import Model
from onnxdbg.measure.compare import BUILT_IN

Inspector = Callable[[Step, Tensor], str | None]


def conclude(
    session: Session, model: Model, each: Sequence[GraphResult], inspectors: Sequence[Inspector]
) -> Result:
    for sample, one in enumerate(each):
        _inspect(one, [inspector for inspector in inspectors if inspector not in BUILT_IN])
        for finding in one.findings:
            finding.sample = sample
    merged = merge(each)
    order = {node.name: at for at, node in enumerate(merged.nodes)}
    findings = sorted(merged.findings, key=lambda finding: order[finding.nodes[0]] if finding.nodes else -1)
    ran = [node for node in merged.nodes if node.ran and node.op_type != "Constant"]
    checked = sum(node.verdict != "unchecked" for node in ran)
    status: Status = "match" if checked == len(ran) and merged.outputs_explained else "inconclusive"
    warning = outputs_warning(each) if status == "match" and not findings else ""
    notes = (
        [warning] if warning else [one.outputs_note for one in each if one.outputs_note and not findings][:1]
    )
    return Result(
        status="diverged" if findings else status,
        target=session.target.info,
        reference=session.reference.info,
        coverage=checked / len(ran) if ran else float(merged.outputs_explained),
        findings=findings,
        steps=[node.step() for node in merged.nodes],
        outputs=merged.outputs,
        notes=[*notes, *session.notes],
        log=session.log,
        _out_of_time=session.out_of_time,
        _outputs_warning=warning,
        _inputs=merged.inputs,
        _unexplained=not merged.outputs_explained,
        _sample_outputs=[one.outputs for one in each],
        _model_name=model.proto.graph.name,
        _graph=model.proto.SerializeToString(),
    )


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
                    finding.iteration = node.iteration
                    one.findings.append(finding)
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
