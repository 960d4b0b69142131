"""Values on disk, so that they cross between processes without a pickle and cost no memory until read."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxdbg.base.disk import check_disk


class Untyped(np.ndarray):
    """A value that a converter keeps as a shape or a plain number, so that its dtype says nothing."""


def numpy_dtype(name: str) -> np.dtype:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))


@dataclass(frozen=True)
class Stored:
    """An array, a sequence (`items`) or an empty optional (dtype "none") in a file."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    nbytes: int = 0
    items: tuple[Stored, ...] | None = None
    untyped: bool = False
    holder: object = field(default=None, compare=False, repr=False)  # the file lasts as long as this does

    def read(self) -> Any:
        if self.items is not None:
            return [item.read() for item in self.items]
        if self.dtype == "none":
            return None
        raw = np.empty(self.nbytes, np.uint8)
        with open(self.path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than a small read)
            file.seek(self.offset)
            done = 0
            while done < self.nbytes:  # one read stops at 2 GB
                count = file.readinto(raw[done:].data)
                if not count:
                    raise OSError(f"{self.path} is cut short")
                done += count
        if self.dtype == "string":
            return np.array(json.loads(raw.tobytes()), dtype=object).reshape(self.shape)
        return raw.view(numpy_dtype(self.dtype)).reshape(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to_json(self) -> list[Any]:
        items = None if self.items is None else [item.to_json() for item in self.items]
        return [self.path, self.dtype, self.shape, self.offset, self.nbytes, items, self.untyped]

    @classmethod
    def from_json(cls, fields: list[Any]) -> Stored:
        path, dtype, shape, offset, nbytes, items, untyped = fields
        items = None if items is None else tuple(map(cls.from_json, items))
        return cls(path, dtype, tuple(shape), offset, nbytes, items, untyped)


def write_values(path: Path, values: Mapping[str, Any]) -> dict[str, Stored]:
    size = sum(map(byte_count, values.values()))
    check_disk(size, path.parent)
    with path.open("wb") as file:
        file.truncate(size)  # so that another worker's check counts all of it at once
        stored = {name: _write(file, str(path), value) for name, value in values.items()}
        file.truncate()
    return stored


def append_value(file: BinaryIO, path: str, value: Any) -> Stored:
    """`path` is "" for a file that is not temporary, to which the disk limit does not apply."""
    if path:
        check_disk(byte_count(value), Path(path).parent)
    return _write(file, path, value)


def byte_count(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return sum(map(byte_count, value))
    if value is None:
        return 0
    array = np.asarray(value)
    return len(_as_json(array)) if array.dtype.kind in "OUS" else array.nbytes


def _write(file: BinaryIO, path: str, value: Any) -> Stored:
    if value is None:
        return Stored(path, "none", ())
    if isinstance(value, (list, tuple)):
        items = tuple(_write(file, path, item) for item in value)
        dtype = f"sequence({items[0].dtype})" if items else "sequence"
        return Stored(path, dtype, (len(items),), nbytes=sum(item.nbytes for item in items), items=items)
    array, offset = np.asarray(value), file.tell()
    if array.dtype.kind in "OUS":
        dtype = "string"
        file.write(_as_json(array))
    else:
        dtype = array.dtype.name
        native = np.ascontiguousarray(array, dtype=None if array.dtype.isnative else dtype)
        file.write(native.reshape(-1).view(np.uint8).data)
    return Stored(path, dtype, array.shape, offset, file.tell() - offset, untyped=isinstance(value, Untyped))


def _as_json(strings: np.ndarray) -> bytes:
    items = strings.ravel().tolist()
    return json.dumps(
        [s.decode("utf-8", "replace") if isinstance(s, bytes) else str(s) for s in items]
    ).encode()
