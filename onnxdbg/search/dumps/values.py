"""Reading a dump's arrays, in the model's own dtypes, shapes and order of axes. Each change is noted, none guessed."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.graph.index import Origin
from onnxdbg.graph.types import is_array
from onnxdbg.inputs.signature import Input, type_text
from onnxdbg.inputs.tensor_files import RAW_SUFFIXES, read_numpy, read_proto, read_raw
from onnxdbg.measure.distance import measure
from onnxdbg.measure.precision import is_float
from onnxdbg.targets.recorded import CHANNELS_LAST, Recorded

HALVES = ("bfloat16", "float16")  # the coarser first
UNRELATED_ERROR = 0.2  # values in the wrong order are further than this from the reference's
BETTER_FACTOR = 4
LEAST_TELLING_VALUES = 16  # so many float32 values do not all fit in 16 bits by chance
_PROTO_SUFFIXES = (".pb", ".tensorproto")  # the second is onnxruntime's, when it dumps its nodes
_SUFFIXES = (".npy", ".npz", *_PROTO_SUFFIXES, *RAW_SUFFIXES)
_FORMS = "Name an .npz file, or a folder of .npy, .pb or .raw files."


@dataclass(frozen=True, eq=False)
class Entry:
    """One array. It has either `read`, or is bytes with no header in the file `raw`."""

    label: str  # what the user sees: a path inside the folder, or a key
    name: str  # that, without the suffix
    read: Callable[[], Any] | None = None
    raw: Path | None = None
    is_verbatim: bool = False  # the name is from inside a file, so no file system has forced a change on it


def entries(path: Path) -> list[Entry]:
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _holds_tensors(file, path)]
        found = [entry for file in files for entry in _entries_of(file, file.relative_to(path).as_posix())]
    else:
        found = _entries_of(path, path.name)
    if not found:
        raise OnnxdbgError(f"The dump {path} holds no tensor. {_FORMS}")
    return found


def _holds_tensors(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    return not hidden and file.suffix.lower() in _SUFFIXES and file.is_file()


def _entries_of(file: Path, label: str) -> list[Entry]:
    suffix = file.suffix.lower()
    # qnn-net-run, SNPE and ONNX keep each sample in a folder.
    name = re.sub(r"^(?:.*/)?(?:Result|test_data_set)_\d+/", "", label[: len(label) - len(suffix)])
    if suffix in RAW_SUFFIXES:
        return [Entry(label, name, raw=file)]
    if suffix == ".npy":
        return [Entry(label, name, functools.partial(_read, read_numpy, file))]
    if suffix in _PROTO_SUFFIXES:
        inside = _read(read_proto, file)[0]
        return [Entry(label, inside or name, lambda: _read(read_proto, file)[1], is_verbatim=bool(inside))]
    if suffix != ".npz":
        raise OnnxdbgError(f"The dump {file} is of no known kind. {_FORMS}")
    arrays = _read(read_numpy, file)
    if not isinstance(arrays, dict):
        return [Entry(label, name, lambda: arrays)]
    return [Entry(key, key, functools.partial(arrays.get, key), is_verbatim=True) for key in arrays]


def _read(reader: Callable[[Path], Any], file: Path) -> Any:
    try:
        return reader(file)
    except OnnxdbgError as error:
        raise OnnxdbgError(str(error).replace("inputs file", "dump")) from None


class Reader:
    """Reads each array of a dump as the reference's tensor of that name."""

    def __init__(self, dump: Recorded, trace: ReferenceTrace) -> None:
        self.dump, self.trace, self.session = dump, trace, trace.session
        self.precision = dump.stated_precision or "float32"
        self._held_as: dict[str, set[str]] = defaultdict(set)  # the model's dtype -> those in the dump

    def read(self, paired: Mapping[str, Entry]) -> dict[str, Stored]:
        if unknown := sorted(self.dump.layout.keys() - {"*", *self.trace.expected}):
            raise OnnxdbgError(f"layout= has {unknown[0]!r}, but the model has no such tensor.")
        store = self.session.workspace.store
        values = {name: store({name: self._array(name, entry)})[name] for name, entry in paired.items()}
        for name, value in values.items():
            if (restored := self._restored(name, value)) is not None:
                values.update(store({name: restored}))
        if not self.dump.stated_precision:
            self._find_precision(values)
        return values

    def _array(self, name: str, entry: Entry) -> Any:
        like = self.trace.expected[name]
        if not is_array(like):
            raise OnnxdbgError(
                f"{entry.label} in the dump is {name!r}, which is no plain tensor but {like.dtype}. "
                f"Leave it out with names={{{entry.label!r}: None}}."
            )
        array = entry.read() if entry.read else self._raw(name, entry)
        if array.dtype.kind == "V" and array.dtype.isbuiltin != 2:  # numpy saves bfloat16 as bare bytes
            if like.dtype == "string" or array.dtype.itemsize != numpy_dtype(like.dtype).itemsize:
                raise OnnxdbgError(
                    f"{entry.label} in the dump has no dtype that numpy knows. Save it as float32."
                )
            array = array.view(numpy_dtype(like.dtype))
        if is_float(like.dtype) and array.dtype.kind in "iu":
            raise OnnxdbgError(
                f"{entry.label} in the dump is {array.dtype}, but {name!r} is {like.dtype}. "
                "If the device quantizes it, dump it dequantized."
            )
        self._held_as[like.dtype].add(array.dtype.name)
        return self._arranged(name, entry, array)

    def _raw(self, name: str, entry: Entry) -> np.ndarray:
        assert entry.raw
        like, size = self.trace.expected[name], entry.raw.stat().st_size
        held = self.dump.narrows.get(like.dtype, like.dtype)
        dtype = np.dtype(object) if held == "string" else numpy_dtype(held)
        if held != "string" and size != like.size * dtype.itemsize:
            width = size / like.size if like.size else 0
            kinds = {2: HALVES[::-1], 4: ("float32",)} if is_float(like.dtype) else {4: ("int32", "float32")}
            advice = "Check that the dump was made with this model and these inputs, and has no padding."
            if fitting := kinds.get(int(width) if width == int(width) else 0):
                advice = f"If it holds {' or '.join(fitting)}, say which: narrows={{{like.dtype!r}: {fitting[0]!r}}}."
            raise OnnxdbgError(
                f"{entry.label} in the dump has {size:,} bytes, but {name!r} as {type_text(dtype, like.shape)} "
                f"takes {like.size * dtype.itemsize:,}. {advice}"
            )
        try:
            return read_raw(entry.raw, Input(name, dtype, (like.size,)))
        except OnnxdbgError as error:
            raise OnnxdbgError(
                f"{error} Or state what it holds, as in narrows={{{like.dtype!r}: 'float32'}}."
            ) from None

    def _arranged(self, name: str, entry: Entry, array: np.ndarray) -> np.ndarray:
        """With the model's shape and order of axes, unless the dump really has another shape."""
        shape, own = self.trace.shape(name), self.dump.layout.get(name)
        last = (shape[0], *shape[2:], shape[1]) if len(shape) > 2 else shape
        layout = own or self.dump.layout.get("*")
        layout = layout if own or len(layout or "") == len(shape) else None
        if own in CHANNELS_LAST and len(own) != len(shape):
            raise OnnxdbgError(f"layout= says that {name!r} is {own}, but it has {len(shape)} axes.")
        has_no_shape = array.ndim == 1 and array.size == np.prod(shape)
        orders = {}  # whether the channels were last -> the array in the model's order
        if has_no_shape or _squeezed(array.shape) == _squeezed(shape):
            orders[False] = array.reshape(shape)
        if len(shape) > 2 and (has_no_shape or _squeezed(array.shape) == _squeezed(last)):
            orders[True] = np.moveaxis(array.reshape(last), -1, 1)
        if not orders:
            return array
        wanted = layout in CHANNELS_LAST
        # A tensor of three axes is an image only where there are convolutions.
        may_be_moved = len(shape) in (4, 5) or (len(shape) == 3 and "Conv" in self.trace.graph.ops)
        if not own and (wanted or (layout is None and may_be_moved)):
            wanted = self._checked_order(name, entry, orders, wanted)
        if wanted not in orders:
            return array
        if entry.read and array.shape != (last if wanted else shape):
            self.session.note(
                "Arrays that the dump holds flat, or with other axes of size 1, got the model's shapes."
            )
        if has_no_shape and may_be_moved and layout is None:
            self.session.note(
                "Arrays that have no shape in the dump were read in the model's own order of axes."
            )
        return orders[wanted]

    def _checked_order(self, name: str, entry: Entry, orders: dict[bool, np.ndarray], wanted: bool) -> bool:
        """`wanted`, unless the array's shape or values speak for the other order."""
        if list(orders) == [False]:
            return False  # it has the model's shape, and no other would fit
        if len(orders) == 2:
            expected = self.trace.array(name)
            errors = {key: _error(expected, array) for key, array in orders.items()}
            if errors[wanted] < UNRELATED_ERROR or errors[wanted] <= BETTER_FACTOR * errors[not wanted]:
                return wanted
        elif wanted:
            return True
        channels_last = CHANNELS_LAST[len(self.trace.shape(name)) - 3]
        channels_first = f"NC{channels_last[1:-1]}"
        seen, other = (channels_first, channels_last) if wanted else (channels_last, channels_first)
        example = {**self.dump.layout, name: seen} if wanted else seen
        raise OnnxdbgError(
            f"{entry.label} in the dump fits {name!r} as {seen}, and not as {other}. If the device keeps it so, give "
            f"layout={example!r}. If that order is itself the fault, give layout={{{name!r}: {other!r}}}."
        )

    def _restored(self, name: str, value: Stored) -> np.ndarray | None:
        """The array in the model's dtype, where the dump's is the device's usual one and not one node's doing."""
        dtype = self.trace.dtype(name)
        if value.dtype == dtype or "string" in (dtype, value.dtype):
            return None
        array = value.read()
        with np.errstate(all="ignore"):
            restored = array.astype(numpy_dtype(dtype))
        is_usual = self._held_as[dtype] == {value.dtype} or self.dump.narrows.get(dtype) == value.dtype
        if not is_float(dtype) and not (is_usual and np.array_equal(restored.astype(array.dtype), array)):
            return None
        self.session.note(f"The dump holds {dtype} tensors as {value.dtype}. Their values were compared.")
        return restored

    def _find_precision(self, values: Mapping[str, Stored]) -> None:
        """A device that computes in 16 bits leaves numbers that fit in 16 bits, whatever it writes them as."""
        graph = self.trace.graph
        names = [
            name
            for name, value in values.items()
            if name in graph.producer and graph.origin[name] == Origin.DATA and value.dtype == "float32"
        ]
        for half in HALVES:
            if half in self._held_as["float32"] or (
                all(_misfits(values[name].read(), half) == 0 for name in names)
                and sum(_misfits(self.trace.array(name), half) for name in names) >= LEAST_TELLING_VALUES
            ):
                self.precision = half
                self.session.note(
                    f"The dump's values are {half}, so the limits are those of {half}. precision= sets them."
                )
                return


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _error(expected: np.ndarray, actual: np.ndarray) -> float:
    if "O" in (expected.dtype.kind, actual.dtype.kind) or actual.dtype.kind in "US":
        return 0.0
    difference = measure(expected.astype(np.float64), actual.astype(np.float64))
    return np.inf if difference is None or difference.nonfinite else difference.l2


def _misfits(array: np.ndarray, dtype: str) -> int:
    with np.errstate(all="ignore"):
        return int(
            np.count_nonzero(
                (array.astype(numpy_dtype(dtype)).astype(array.dtype) != array) & (array == array)
            )
        )
