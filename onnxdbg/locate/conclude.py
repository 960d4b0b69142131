"""From the verdicts of all samples to a Result, by way of the user's own inspectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxdbg.errors import OnnxdbgError
from onnxdbg.graph.model import Model
from onnxdbg.inspectors._compare import BUILT_IN
from onnxdbg.locate.lab import Lab
from onnxdbg.locate.merge import merge
from onnxdbg.locate.verdicts import Verdicts
from onnxdbg.records import Finding, Result, Status, Step, Tensor

Inspector = Callable[[Step, Tensor], str | None]


def conclude(lab: Lab, model: Model, each: Sequence[Verdicts], inspectors: Sequence[Inspector]) -> Result:
    for sample, one in enumerate(each):
        _inspect(one, [inspector for inspector in inspectors if inspector not in BUILT_IN])
        for finding in one.findings:
            finding.sample = sample
    merged = merge(each)
    order = {step.node: at for at, step in enumerate(merged.steps)}
    findings = sorted(merged.findings, key=lambda finding: order[finding.nodes[0]] if finding.nodes else -1)
    ran = [step for step in merged.steps if step._ran and step.op_type != "Constant"]
    checked = sum(step.verdict != "unchecked" for step in ran)
    status: Status = "match" if checked == len(ran) and merged.outputs_explained else "inconclusive"
    return Result(
        status="diverged" if findings else status,
        target=lab.target.info,
        reference=lab.reference.info,
        coverage=checked / len(ran) if ran else float(merged.outputs_explained),
        findings=findings,
        steps=merged.steps,
        outputs=merged.outputs,
        notes=lab.notes,
        log=lab.log,
        _inputs=merged.inputs,
        _unexplained=not merged.outputs_explained,
        _sample_outputs=[one.outputs for one in each],
        _graph=model.proto.SerializeToString(),
    )


def _inspect(one: Verdicts, inspectors: Sequence[Inspector]) -> None:
    """An inherited step is left alone: it differs only because its input does."""
    for step in one.steps if inspectors else ():
        compared = [
            t for t in step.outputs if t.actual_dtype and step.verdict not in ("inherited", "unchecked")
        ]
        for inspector in inspectors:
            kind = (
                getattr(inspector, "__name__", None) or getattr(inspector, "func", type(inspector)).__name__
            )
            for tensor in compared:
                if message := _ask(inspector, kind, step, tensor):
                    if step.verdict != "diverged":
                        step.verdict, step.reason = "diverged", message
                    finding = Finding(
                        [step.node], [step.op_type], kind, tensor.name, message, 0, step.iteration
                    )
                    finding._repeat_key, finding._case = f"{kind} {step.op_type}", one.case_of(step.node)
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
