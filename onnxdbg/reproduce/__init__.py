"""Writing a finding's minimal case: the graph, its data, a script that shows the fault and a bug report."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from pathlib import Path

import onnx

from onnxdbg.errors import OnnxdbgError
from onnxdbg.records import Case, Finding, Result
from onnxdbg.render.refusals import write_refusal
from onnxdbg.reproduce.bug_report import bug_report, title
from onnxdbg.reproduce.data_set import FOLDER, DataSet
from onnxdbg.reproduce.folder import REPORT, earlier_case, move_in, sign
from onnxdbg.reproduce.script import script
from onnxdbg.reproduce.trial import try_script


def write_case(about: Result, finding: Finding, folder: Path) -> Path:
    """Write all of the case or none of it, and return the folder."""
    assert finding._case is not None
    folder = folder.expanduser()
    made: list[Path] = []
    try:
        if folder.exists() and not folder.is_dir():
            raise OnnxdbgError(f"{folder} is a file. Name a folder for the case.")
        earlier_case(folder)
        case = finding._case()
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
    files = {"model.onnx": case.model, "reproduce.py": script(case, data, title(about, finding)).encode()}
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
