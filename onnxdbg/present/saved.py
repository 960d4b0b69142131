"""A report in one file: a zip archive of its records as JSON, and of the bytes that they point into.

Records are written and read by their annotations, so that a file can hold nothing but records.
"""

from __future__ import annotations

import functools
import io
import json
import math
import shutil
import typing
import zipfile
import zlib
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import IO, Any, BinaryIO, Literal, cast, get_args, get_origin

import numpy as np

from onnxdbg.base.errors import OnnxdbgError, ResourceError, is_full, write_refusal
from onnxdbg.base.records import Case, Result, Source, Tensor, saved_keys
from onnxdbg.base.store import Stored, append_value, numpy_dtype
from onnxdbg.base.version import __version__
from onnxdbg.base.workspace import Workspace
from onnxdbg.base.writing import SAVED_REPORT, expand, writing
from onnxdbg.present.data import plain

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


@functools.cache
def _members(record: type) -> dict[str, tuple[str, Any]]:
    """For each key, the attribute and its annotation."""
    hints = typing.get_type_hints(record)
    return {key: (name, hints[name]) for key, name in saved_keys(record).items()}


@functools.cache
def _split(hint: Any) -> tuple[Any, tuple[Any, ...], bool]:
    """The kind of an annotation, its arguments, and whether it allows None."""
    if get_origin(hint) in (UnionType, typing.Union):
        (inner,) = (option for option in get_args(hint) if option is not NoneType)
        return *_split(inner)[:2], True
    return get_origin(hint) or hint, get_args(hint), False


class Encoder:
    """Arrays and bytes go to `data`, each once."""

    def __init__(self, data: IO[bytes], keeps: Callable[[Tensor], bool]) -> None:
        self._data, self._keeps = _Counted(data), keeps
        self._places: dict[Hashable, dict[str, Any]] = {}

    def encode(self, value: Any, hint: Any) -> Any:
        kind, arguments, _ = _split(hint)
        if value is None:
            return None
        if kind in (Source, bytes):
            return self._place(value)
        if kind is Callable:
            return self._encode_case(value)
        if kind in (list, tuple):
            return [self.encode(item, arguments[0]) for item in value]
        if kind is dict:
            return {key: self.encode(item, arguments[1]) for key, item in value.items()}
        if kind is Tensor and not self._keeps(value):
            value = replace(value, expected_source=None, actual_source=None)
        if isinstance(kind, type) and is_dataclass(kind):
            return {
                key: self.encode(getattr(value, name), hint) for key, (name, hint) in _members(kind).items()
            }
        return plain(kind(value)) if kind in (float, int, bool) else value

    def _encode_case(self, make: Callable[[], Case]) -> Any:
        try:
            return self.encode(make(), Case)
        except ResourceError:
            raise
        except OnnxdbgError:
            return None  # the finding has no case to give, saved or not

    def _place(self, value: Source | bytes) -> dict[str, Any]:
        key = value if isinstance(value, Hashable) else object()
        if key not in self._places:
            content = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value.read()
            self._places[key] = _describe(append_value(cast(BinaryIO, self._data), "", content))
        return self._places[key]


class _Counted:
    """A member of a zip archive cannot tell its position."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0

    def write(self, data: bytes) -> None:
        self._position += self._stream.write(data)

    def tell(self) -> int:
        return self._position


def _describe(stored: Stored) -> dict[str, Any]:
    if stored.items is not None:
        return {"dtype": stored.dtype, "items": [_describe(item) for item in stored.items]}
    return {"dtype": stored.dtype, "shape": stored.shape, "offset": stored.offset, "bytes": stored.nbytes}


class Decoder:
    """Raises TypeError, ValueError or KeyError for data that does not fit the records."""

    def __init__(self, data: Path, workspace: Workspace) -> None:
        self._data, self._size, self._workspace = str(data), data.stat().st_size, workspace

    def decode(self, value: Any, hint: Any) -> Any:
        kind, arguments, optional = _split(hint)
        if value is None and optional:
            return None
        if kind is Source:
            return self._workspace.keep(self._stored(value))
        if kind is bytes:
            return self._stored(value).read().tobytes()
        if kind is Callable:
            case = self.decode(value, Case)
            return lambda: case
        if kind in (list, tuple):
            return kind(self.decode(item, arguments[0]) for item in _expect(value, list))
        if kind is dict:
            return {key: self.decode(item, arguments[1]) for key, item in _expect(value, dict).items()}
        if isinstance(kind, type) and is_dataclass(kind):
            given, members = _expect(value, dict), _members(kind).items()
            return kind(
                **{name: self.decode(given[key], hint) for key, (name, hint) in members if key in given}
            )
        if kind is Literal:
            if value not in arguments:
                raise ValueError(f"{value!r} is not one of {arguments}")
            return value
        return float(value) if kind is float else _expect(value, kind)

    def _stored(self, place: dict[str, Any]) -> Stored:
        dtype = _expect(place["dtype"], str)
        if "items" in place:
            items = tuple(map(self._stored, place["items"]))
            return Stored(self._data, dtype, (len(items),), nbytes=sum(i.nbytes for i in items), items=items)
        offset, nbytes, *shape = (_expect(n, int) for n in (place["offset"], place["bytes"], *place["shape"]))
        fits = min(offset, nbytes, *shape) >= 0 and offset + nbytes <= self._size
        if fits and dtype not in ("string", "none"):
            element = numpy_dtype(dtype)
            fits = not element.hasobject and nbytes == math.prod(shape) * element.itemsize
        if not fits:
            raise ValueError("a tensor does not fit its data")
        return Stored(self._data, dtype, tuple(shape), offset, nbytes)


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"found {type(value).__name__} where {kind.__name__} belongs")
    return value
