"""A report in one file: a zip archive of its records as JSON, and of the bytes that they point into."""

from __future__ import annotations

import io
import json
import math
import shutil
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from onnxdbg.base.errors import OnnxdbgError, ResourceError, is_full, write_refusal
from onnxdbg.base.records import Result, Tensor
from onnxdbg.base.version import __version__
from onnxdbg.base.workspace import Workspace
from onnxdbg.base.writing import SAVED_REPORT, expand, writing
from onnxdbg.present.codec import Decoder, Encoder

FORMAT = 1
RECORDS, DATA = "report.json", "data.bin"
MAX_RECORDS_BYTES = 2 * 2**30
SPARE_BYTES = 2**20
MOST_PACKED_ELEMENTS = 100_000_000  # 800 MB of float32, on both sides
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError),
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)


def save(result: Result, path: Path, tensors: str = "findings") -> Path:
    """Write the whole file or nothing. `tensors` is "findings", "all" or "none"."""
    keeps = _choose_tensors(result, tensors)
    with writing(path, SAVED_REPORT, result.reads) as file:
        _write(result, keeps, file)
    return expand(path)


def pack(result: Result) -> bytes:
    """The saved report in memory, with all of its tensors unless they are too large for that."""
    tensors = [*result.inputs, *result.outputs, *(t for step in result.steps for t in step.outputs)]
    elements = sum(math.prod(tensor.expected_shape or ()) for tensor in tensors)
    if elements <= MOST_PACKED_ELEMENTS:
        keeps = _choose_tensors(result, "all")
    else:
        at_fault, final = _choose_tensors(result, "findings"), set(result.outputs)
        keeps = lambda tensor: tensor in final or at_fault(tensor)  # noqa: E731
    file = io.BytesIO()
    _write(result, keeps, file)
    return file.getvalue()


def unpack(data: bytes) -> Result:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return _read(archive, "The pickled report")


def _choose_tensors(result: Result, tensors: str) -> Callable[[Tensor], bool]:
    if tensors not in ("findings", "all", "none"):
        raise OnnxdbgError(f'tensors must be "findings", "all" or "none", not {tensors!r}.')
    if tensors != "findings":
        return lambda tensor: tensors == "all"
    culprits = {node for finding in result.findings for node in finding.nodes}
    names = {finding.tensor for finding in result.findings}
    for step in result.steps:
        if step.node in culprits:
            names.update(step.inputs, (tensor.name for tensor in step.outputs))
    return lambda tensor: tensor.name in names


def _write(result: Result, keeps: Callable[[Tensor], bool], file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(DATA, "w", force_zip64=True) as data:
            records = Encoder(data, keeps).encode(replace(result, saved_status=result.status), Result)
        document = {"format": FORMAT, "written_by": f"onnxdbg {__version__}", "report": records}
        archive.writestr(
            zipfile.ZipInfo(RECORDS), json.dumps(document, allow_nan=False), zipfile.ZIP_DEFLATED
        )


def load(path: Path) -> Result:
    """Tensors are copied to a temporary folder, so that the report outlives the file."""
    path = expand(path)
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise OnnxdbgError(f"The saved report {path} does not exist. Check the path.") from None
    except OSError as error:
        raise OnnxdbgError(f"Cannot read the saved report {path}: {error.strerror}.") from None
    with file:
        # The name of the first member follows its 30-byte header, and survives a truncation.
        start = file.read(30 + len(DATA))
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, path)
        except DAMAGE as error:
            if is_full(error):
                raise write_refusal(error, f"the tensors of {path} to the temporary folder") from None
            if start and not (start.endswith(DATA.encode()) or (start.startswith(b"PK") and len(start) < 38)):
                raise OnnxdbgError(
                    f"{path} is not a saved report, or is damaged. Pass a file from report.save() or --save."
                ) from None
            raise OnnxdbgError(
                f"The saved report {path} is truncated or damaged ({error}). Copy or save it again."
            ) from None


def _read(archive: zipfile.ZipFile, path: Path | str) -> Result:
    if archive.getinfo(RECORDS).file_size > MAX_RECORDS_BYTES:
        raise ValueError("its records are impossibly large")
    document = json.loads(archive.read(RECORDS))
    if document["format"] > FORMAT:
        raise OnnxdbgError(
            f"{path} has format {document['format']}, which is newer than the format {FORMAT} that onnxdbg "
            f"{__version__} reads. Upgrade with `pip install --upgrade onnxdbg`."
        )
    member = archive.getinfo(DATA)
    workspace = Workspace()
    try:
        if member.file_size + SPARE_BYTES > shutil.disk_usage(workspace.path).free:
            raise ResourceError(
                f"The tensors of {path} take {member.file_size:,} bytes, more than is free in "
                f"{workspace.path.parent}. Free some space, or set TMPDIR to a larger disk."
            )
        data = Path(archive.extract(member, workspace.path))  # this checks the CRC
        result: Result = Decoder(data, workspace).decode(document["report"], Result)
    except BaseException:
        workspace.remove()
        raise
    return result
