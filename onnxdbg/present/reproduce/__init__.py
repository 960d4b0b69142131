"""Writing a finding's minimal case: the graph, its data, a script that shows the fault and a bug report."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx

from onnxdbg.base.errors import write_refusal
from onnxdbg.base.records import Case, Finding, Result
from onnxdbg.base.writing import expand
from onnxdbg.present.reproduce.bug_report import bug_report, title
from onnxdbg.present.reproduce.data_set import DataSet
from onnxdbg.present.reproduce.folder import (
    FOLDER,
    REPORT,
    check_folder,
    earlier_case,
    further_folders,
    move_in,
    remove_case,
    sign,
)
from onnxdbg.present.reproduce.script import script, try_script
from onnxdbg.present.summary import repeats


def write_cases(result: Result, folder: Path) -> Iterator[str]:
    """Replace the cases in a folder with one for each distinct fault, and tell what was done.

    The first goes into the folder itself, and each further one into `fault-2` and so on inside it.
    """
    reads = result.reads
    check_folder(folder, reads)
    written: list[Path] = []
    for finding, *_ in repeats(result):
        if finding.make_case is None:
            yield f"the {finding.kind} finding has no minimal case to write"
            continue
        written.append(finding.reproduce(folder / f"fault-{len(written) + 1}" if written else folder))
        yield f"wrote a minimal case to {written[-1]}"
    if not written:
        if earlier_case(folder):
            yield f"there is no case to write, so the one in {folder} is still that of an earlier run"
        return
    try:
        for stale in further_folders(folder).values():
            if stale not in written:
                remove_case(stale, reads)
    except OSError as error:
        raise write_refusal(error, f"the cases to {folder}") from None


def write_case(about: Result, finding: Finding, folder: Path) -> Path:
    """Write all of the case or none of it, and return the folder."""
    assert finding.make_case is not None
    folder = expand(folder)
    made: list[Path] = []
    try:
        earlier_case(folder, about.reads)
        case = finding.make_case()
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        # The script is tried here too, so that whatever a converter drops beside it is swept up.
        with tempfile.TemporaryDirectory(prefix=".onnxdbg-", dir=folder, ignore_cleanup_errors=True) as name:
            staging = Path(name).absolute()
            move_in(staging, folder, _stage(about, finding, case, staging))
    except OSError as error:
        raise write_refusal(error, f"the case to {folder}") from None
    finally:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()  # succeeds only where nothing was written
    return folder


def _stage(about: Result, finding: Finding, case: Case, staging: Path) -> list[str]:
    model = onnx.ModelProto.FromString(case.model)
    data = DataSet(case, model.graph)
    files = {
        "model.onnx": case.model,
        "reproduce.py": script(case, data, title(about, finding, case)).encode(),
    }
    if case.converted:
        files["converted.onnx"] = case.converted
    (staging / FOLDER).mkdir()
    names = []
    for name, content in itertools.chain(files.items(), data.files()):
        (staging / name).write_bytes(content)
        names.append(name)
    trial = try_script(case.python, staging / "reproduce.py", case.timeout) if case.python else None
    (staging / REPORT).write_bytes(sign(bug_report(about, finding, case, model, data, trial), staging, names))
    return names
