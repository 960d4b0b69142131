"""What the buttons of a finding's card do in the kernel. Each answer is JSON data."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import Finding, Result
from onnxdbg.base.writing import expand
from onnxdbg.present.reproduce import LargeCaseError
from onnxdbg.present.reproduce.folder import earlier_case
from onnxdbg.present.summary import headline, title
from onnxdbg.present.ui.repairs import repair_of

# For the whole kernel, since the faults of two reports must not be offered one folder either.
_offered: WeakKeyDictionary[Finding, str] = WeakKeyDictionary()


class Actions:
    """Writes reproducers and tries the repair, for one report."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._written: dict[Path, Finding] = {}
        self._repair: Any = None

    def folders(self) -> list[str | None]:
        """For each finding that has a minimal case, a folder that is neither on disk nor on offer elsewhere."""
        taken = set(_offered.values())
        for number, finding in enumerate(self._result.findings, 1):
            if finding.make_case and finding not in _offered:
                subject = re.sub(r"\W", "", "".join(finding.op_types[:1])).lower() or "model"
                _offered[finding] = _unused(f"bug-{number}-{subject}", "", taken)
        return [_offered.get(finding) for finding in self._result.findings]

    def reproduce(
        self, finding: int, path: str, replace: bool = False, large: bool = False
    ) -> dict[str, Any]:
        chosen, folder = self._result.findings[finding], _named(path, "a folder for the reproducer")
        # This refuses a folder with files that are not ours to replace, so that the user is not asked in vain.
        earlier = earlier_case(folder, self._result.reads)
        if earlier and self._written.get(folder.resolve()) is not chosen and not replace:
            return {"occupied": f"{folder} already holds a reproducer."}
        try:
            written = chosen.reproduce(folder, allow_large=large)
        except LargeCaseError as error:
            return {"large": f"This case {error.reason}."}
        self._written[written.resolve()] = chosen
        return {"wrote": repr(written)}

    def repair(self) -> dict[str, Any]:
        report: Any = self._result
        self._repair = repair = self._repair or report.repair(progress=False)
        summary = repair_of(repair.report)
        return {
            "status": repair.status,
            "edits": list(map(vars, summary.edits)) if summary else [],
            "facts": summary.facts if summary else [],
            "remaining": [title(finding) for finding in repair.remaining],
            "check": headline(repair.report),
            "checked": repair.report.status,
            "path": _unused(self._repaired_stem, ".onnx", set()),
        }

    def save_repair(self, path: str, replace: bool = False) -> dict[str, Any]:
        file = _named(path, "a file for the repaired model")
        if file.is_dir() or path.strip().endswith(("/", os.sep)):
            file /= f"{self._repaired_stem}.onnx"
        self._repair.check_destination(file)
        if file.is_file() and not replace:
            return {"occupied": f"{file} already exists."}
        return {"wrote": repr(self._repair.save(file))}

    @property
    def _repaired_stem(self) -> str:
        return f"{Path(self._result.model_name or 'model').stem}.repaired"


def _named(path: str, what: str) -> Path:
    if not path.strip():
        raise OnnxdbgError(f"Name {what}.")
    return expand(path.strip())


def _unused(stem: str, suffix: str, taken: set[str]) -> str:
    names = (f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
    return next(name for name in names if name not in taken and not os.path.lexists(name))
