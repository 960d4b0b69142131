"""A report in one file: a zip archive of its records as JSON, and of the bytes that they point into.

Records are written and read by their annotations, so that a file can hold nothing but records.
"""

from __future__ import annotations

import functools
import io
import json
import math
import typing
import warnings
import zipfile
import zlib
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import IO, Any, BinaryIO, Literal, cast, get_args, get_origin

import numpy as np

from onnxdbg.base.disk import check_disk
from onnxdbg.base.errors import OnnxdbgError, ResourceError, is_full, write_refusal
from onnxdbg.base.records import Case, Result, Source, Tensor, fixed, saved_keys
from onnxdbg.base.store import Stored, append_value, numpy_dtype
from onnxdbg.base.version import __version__
from onnxdbg.base.workspace import Workspace
from onnxdbg.base.writing import SAVED_REPORT, expand, writing, written
from onnxdbg.present.cases import ALLOW_LARGE, Weights, case_weights, holdings, objection, shareable
from onnxdbg.present.data import plain
from onnxdbg.present.redaction import Redactor, without_weights
from onnxdbg.present.summary import title

FORMAT = 1
RECORDS, DATA = "report.json", "data.bin"
MAX_RECORDS_BYTES = 2 * 2**30
LARGEST_SAVED_CONSTANT = 1024  # elements
MOST_PACKED_ELEMENTS = 100_000_000  # 800 MB of float32, on both sides
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError),
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)


def save(result: Result, path: Path, tensors: str = "findings", allow_large: bool = False) -> Path:
    """Write the whole file or nothing. `tensors` is "findings", "all" or "none"."""
    keeps, whole = _choose_tensors(result, tensors), Weights.of(result.model_graph)
    with writing(path, SAVED_REPORT, result.reads) as file:
        result, cases, left_out = _to_share(result, whole, tensors == "none", allow_large)
        size = _write(result, keeps, file)
    names = [t.name for t in _tensors(result) if keeps(t) and (t.expected_source or t.actual_source)]
    weights = Weights.of(result.model_graph).inside | Weights.of(result.converted_graph).inside
    weights |= {name: whole.sizes[name] for name in names if name in whole.sizes}
    for case in cases:
        weights |= case_weights(case)
        names += [*case.inputs, *case.expected]
    return written(path, "a report", " ".join([holdings(result, weights, names), *left_out]), size)


def _to_share(
    result: Result, whole: Weights, without_values: bool, allow_large: bool
) -> tuple[Result, list[Case], list[str]]:
    """The result as it is saved, the cases in it, and a sentence for each case that is too large."""
    if without_values:
        result = Redactor(result, largest=0).result()
        return replace(result, findings=[replace(one, make_case=None) for one in result.findings]), [], []
    findings, cases, left_out = [], [], []
    for finding in result.findings:
        case = _case_of(finding.make_case)
        if case and not allow_large and (reason := objection(case, whole)):
            case = None
            left_out.append(
                f"The case of {title(finding)} was not saved, since it {reason}. To keep it, {ALLOW_LARGE}."
            )
        cases += [shareable(case)] if case else []
        findings.append(replace(finding, make_case=fixed(cases[-1]) if case else None))
    shared = replace(
        result,
        findings=findings,
        notes=[*result.notes, *left_out],
        model_graph=without_weights(result.model_graph, LARGEST_SAVED_CONSTANT),
        converted_graph=result.converted_graph
        and without_weights(result.converted_graph, LARGEST_SAVED_CONSTANT),
    )
    return shared, cases, left_out


def _case_of(make: Callable[[], Case] | None) -> Case | None:
    try:
        return make() if make else None
    except ResourceError:
        raise
    except OnnxdbgError as error:
        warnings.warn(f"A finding is saved without its minimal case. {error}", stacklevel=2)
        return None


def pack(result: Result) -> bytes:
    """The saved report in memory, with all of its tensors unless they are too large for that."""
    elements = sum(math.prod(t.expected_shape or t.actual_shape or ()) for t in _tensors(result))
    if elements <= MOST_PACKED_ELEMENTS:
        keeps = _choose_tensors(result, "all")
    else:
        at_fault, final = _choose_tensors(result, "findings"), set(result.outputs)
        keeps = lambda tensor: tensor in final or at_fault(tensor)  # noqa: E731
        note = (
            f"This report has {elements:,} elements, too many for a pickle, which keeps only the tensors of the "
            'findings and the final outputs. To keep all, use report.save(path, tensors="all") before pickling.'
        )
        if any(not keeps(t) and (t.expected_source or t.actual_source) for t in _tensors(result)):
            warnings.warn(note, stacklevel=3)
            result = replace(result, notes=[*result.notes, note])
    file = io.BytesIO()
    _write(result, keeps, file)
    return file.getvalue()


def _tensors(result: Result) -> list[Tensor]:
    of_steps = (tensor for step in result.steps for tensor in (*step.operands, *step.outputs))
    return list(dict.fromkeys([*result.inputs, *result.outputs, *of_steps]))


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


def _write(result: Result, keeps: Callable[[Tensor], bool], file: BinaryIO) -> int:
    """Returns the size of the members."""
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open(DATA, "w", force_zip64=True) as data:
            records = Encoder(data, keeps).encode(replace(result, saved_status=result.status), Result)
        document = {"format": FORMAT, "written_by": f"onnxdbg {__version__}", "report": records}
        archive.writestr(
            zipfile.ZipInfo(RECORDS), json.dumps(document, allow_nan=False), zipfile.ZIP_DEFLATED
        )
        return sum(member.compress_size for member in archive.infolist())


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
        check_disk(member.file_size, workspace.path)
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
            return self.encode(_case_of(value), Case)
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
        if kind is float:
            return plain(_number(value))
        return kind(value) if kind in (int, bool) else value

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
            return fixed(self.decode(value, Case))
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
        return _number(value) if kind is float else _expect(value, kind)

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


def _number(value: Any) -> float:
    """An integer stays one, as the range of an integer tensor must. JSON holds NaN and infinity as text."""
    number = float(value)
    return value if type(value) is int else number


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"found {type(value).__name__} where {kind.__name__} belongs")
    return value
