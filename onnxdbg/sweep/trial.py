"""The work that an executor is given. Only values go in and come out, so no folder need be shared."""

from __future__ import annotations

import re
import sys
import tempfile
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import onnx

from onnxdbg.api.diff import diff
from onnxdbg.api.report import Report
from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.records import Finding, TargetInfo
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.present.summary import unchecked
from onnxdbg.sweep.cases import CaseRequest, Column, SweepCase, outcome_of, refusal_words
from onnxdbg.sweep.variations.validation import agree
from onnxdbg.worker.runner import Runner
from onnxdbg.worker.target import Target

NODE_TEST_TOLERANCE = 1e-3
# Saving parses the target's source for its script, and two threads in Python 3.11's `ast.parse` can fail.
_packing = threading.Lock()


@dataclass(frozen=True)
class PickledTarget:
    """A target on its way to wherever a case runs."""

    pickled: bytes
    home: str  # the sender's interpreter, which another machine replaces with its own

    @classmethod
    def of(cls, target: Target) -> PickledTarget:
        try:
            return cls(cloudpickle.dumps(target), sys.executable)
        except Exception as error:
            raise OnnxdbgError(
                f"The target {target.name!r} cannot be sent to a worker process: {error}. "
                "Create sessions, files and locks inside the function, not around it."
            ) from None

    def open(self) -> Target:
        target: Target = cloudpickle.loads(self.pickled)
        if target.python == self.home:
            target.python = sys.executable
        return target


def identify(target: PickledTarget) -> TargetInfo:
    """Load the target once, so that a missing converter is one refusal and not a thousand skipped cases."""
    runner = Runner(target.open(), Workspace())
    try:
        return runner.info
    finally:
        runner.close()


def compare(
    request: CaseRequest,
    target: PickledTarget,
    column: Column,
    reference: PickledTarget,
    limits: dict[str, Any],
) -> SweepCase:
    case = SweepCase(request.name, request.op_type, column, "inconclusive", description=request.description)
    try:
        report = diff(
            request.model,
            request.inputs,
            target.open(),
            reference=reference.open(),
            progress=False,
            max_error=None,  # a sweep judges nodes, and some of its inputs make every output NaN on purpose
            **limits,
        )
    except ResourceError as error:
        return replace(case, reason=str(error))
    except OnnxdbgError as error:
        return replace(case, status="skipped", reason=str(error))
    if request.outputs is not None and not _reference_passes(request, report):
        return replace(
            case, status="skipped", reason=f"{report.reference.name} does not pass this test itself."
        )
    report = replace(report, all_nan=[])
    return replace(
        case,
        status=report.status,
        findings=[replace(finding, make_case=None, write_case=None) for finding in report.findings],
        reason="; ".join(unchecked(report) or report.notes) if report.status == "inconclusive" else "",
        summary=str(report).partition("\n\n  report.explore()")[0],
        saved=_pack(report),
        symptoms=[_symptom(finding) for finding in report.findings],
    )


def _reference_passes(request: CaseRequest, report: Report) -> bool:
    if agree([tensor.expected for tensor in report.outputs], request.outputs, NODE_TEST_TOLERANCE):
        return True
    # A test's random numbers are numpy's, which no runtime draws.
    return bool(Graph(Model(onnx.ModelProto.FromString(request.model)), request.inputs).random)


def _pack(report: Report) -> bytes:
    with _packing, tempfile.TemporaryDirectory(prefix="onnxdbg-") as folder:
        return report.save(Path(folder, "case.onnxdbg"), tensors="all").read_bytes()


def _symptom(finding: Finding) -> str:
    """Equal for findings that look like one fault."""
    if outcome_of(finding) == "refused":
        return refusal_words(finding.message)
    if outcome_of(finding) == "crashed":
        return finding.kind
    kind = "values" if finding.kind == "nonfinite" else finding.kind
    return kind if kind != "dtype" else f"{kind} {re.sub(r'_[0-9]+$', '', finding.tensor or '')}"
