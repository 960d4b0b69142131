"""Writing a finding's minimal case: the graph, its data, a script that shows the fault and a bug report."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from onnxdbg.base.errors import OnnxdbgError, write_refusal
from onnxdbg.base.records import Case, Finding, Result
from onnxdbg.base.temporary import partial_path, remove_abandoned
from onnxdbg.base.writing import Written, expand, written
from onnxdbg.present.cases import ALLOW_LARGE, Weights, case_weights, holdings, objection, shareable
from onnxdbg.present.redaction import without_weights
from onnxdbg.present.reproduce.bug_report import bug_report, title
from onnxdbg.present.reproduce.folder import (
    FOLDER,
    PAGE,
    REPORT,
    SCRIPT,
    DataSet,
    check_folder,
    earlier_case,
    further_folders,
    move_in,
    remove_case,
    sign,
)
from onnxdbg.present.reproduce.script import Trial, script, try_script
from onnxdbg.present.summary import repeats
from onnxdbg.present.summary import title as finding_title


class LargeCaseError(OnnxdbgError):
    """A case is written only when asked for."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The smallest case of this fault {self.reason}, so it is not written. To write it, {ALLOW_LARGE}."


@dataclass(frozen=True)
class CaseWriter:
    """The `write_case` of a report's findings."""

    about: Result

    def __call__(self, finding: Finding, folder: Path, allow_large: bool) -> Path:
        return write_case(self.about, finding, folder, allow_large)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled finding takes along what its bug report says of the comparison, and no other tensor.
        about = self.about
        inputs = [replace(tensor, expected_source=None, actual_source=None) for tensor in about.inputs]
        graph = without_weights(about.model_graph, largest=0)
        facts = Result(
            about.target, about.reference, about.coverage, [], [], [], inputs=inputs, model_graph=graph
        )
        return CaseWriter, (facts,)


def write_cases(result: Result, folder: Path, allow_large: bool = False) -> Iterator[str]:
    """Replace the cases in a folder with one for each distinct fault, and tell what was done.

    The first goes into the folder itself, and each further one into `fault-2` and so on inside it.
    """
    reads = result.reads
    check_folder(folder, reads)
    cases: list[Written] = []
    for finding, *_ in repeats(result):
        if finding.make_case is None:
            yield f"the {finding.kind} finding has no minimal case to write"
            continue
        place = folder / f"fault-{len(cases) + 1}" if cases else folder
        try:
            cases.append(write_case(result, finding, place, allow_large))
            yield cases[-1].description
        except LargeCaseError as error:
            yield f"the case of {finding_title(finding)} {error.reason}; add --allow-large to write it"
    if not cases:
        if earlier_case(folder):
            yield f"there is no case to write, so the one in {folder} is still that of an earlier run"
        return
    try:
        for stale in further_folders(folder).values():
            if stale not in cases:
                remove_case(stale, reads)
    except OSError as error:
        raise write_refusal(error, f"the cases to {folder}") from None


def write_case(about: Result, finding: Finding, folder: Path, allow_large: bool = False) -> Written:
    """Write all of the case or none of it, and return the folder."""
    assert finding.make_case is not None
    folder = expand(folder)
    made: list[Path] = []
    try:
        earlier_case(folder, about.reads)
        case = shareable(finding.make_case())
        if not allow_large and (reason := objection(case, Weights.of(about.model_graph))):
            raise LargeCaseError(reason)
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        remove_abandoned(folder)
        # The script is tried here too, so that whatever a converter drops beside it is swept up.
        with partial_path(folder) as staging:
            names, trial = _stage(about, finding, case, staging)
            size = sum((staging / name).stat().st_size for name in (REPORT, *names))
            move_in(staging, folder, names)
    except OSError as error:
        raise write_refusal(error, f"the case to {folder}") from None
    finally:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()  # succeeds only where nothing was written
    holds = holdings(about, case_weights(case), [*case.inputs, *case.expected])
    lacks = [f"Its script says: {trial.lacks}"] if trial and trial.lacks else []
    return written(folder, "a minimal case", " ".join([holds, *lacks]), size)


def _stage(about: Result, finding: Finding, case: Case, staging: Path) -> tuple[list[str], Trial | None]:
    model = onnx.ModelProto.FromString(case.model)
    data = DataSet(case, model.graph)
    files = {"model.onnx": case.model, SCRIPT: script(case, data, title(about, finding, case)).encode()}
    if case.converted:
        files["converted.onnx"] = case.converted
    if case.page:
        files[PAGE] = case.page.encode()
    (staging / FOLDER).mkdir(parents=True)
    names = []
    for name, content in itertools.chain(files.items(), data.files()):
        (staging / name).write_bytes(content)
        names.append(name)
    trial = try_script(case.python, staging / SCRIPT, case.timeout) if case.python else None
    (staging / REPORT).write_bytes(sign(bug_report(about, finding, case, model, data, trial), staging, names))
    return names, trial
