"""Reading one file of tensors: numpy's, ONNX's protobuf, or bytes with no header. Nothing is ever unpickled."""

from __future__ import annotations

import math
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.graph.model import LFS_POINTER, LFS_REMEDY
from onnxdbg.inputs.signature import Input, type_text

FORMS = "Pass an .npz, .npy, .pb, .raw or .json file, an input_list.txt, or a folder of such files."
NUMPY_MAGIC = b"\x93NUMPY"
RAW_SUFFIXES = (".raw", ".bin")
TENSOR_SUFFIXES = (".npy", ".pb", *RAW_SUFFIXES)


def read_file(path: Path, count: int = -1) -> bytes:
    """The first `count` bytes of a user's file, or all of them, or a refusal."""
    try:
        with path.open("rb") as file:
            data = file.read(count)
    except FileNotFoundError:
        raise OnnxdbgError(f"The inputs file {path} does not exist. {FORMS}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OnnxdbgError(f"Cannot read the inputs file {str(path)[:300]}: {reason}.") from None
    if data.startswith(LFS_POINTER):
        raise OnnxdbgError(f"{path} is a Git LFS pointer, not the inputs. {LFS_REMEDY}")
    return data


def read_tensor(path: Path, declared: Input, notes: list[str]) -> Any:
    """The value of one input. A file that is not numpy's or a .pb is taken to have no header."""
    suffix = path.suffix.lower()
    if suffix == ".pb":
        return read_proto(path, declared)[1]
    if suffix not in (".npy", ".npz") and not read_file(path, 64).startswith(NUMPY_MAGIC):
        array = read_raw(path, declared)
        notes.append(
            f"The input {declared.name!r} came with no header, and was read as "
            f"{type_text(array.dtype, array.shape)} in the model's own order of axes."
        )
        return array
    loaded = read_numpy(path)
    if not isinstance(loaded, dict):
        return loaded
    if declared.name not in loaded and len(loaded) != 1:
        raise OnnxdbgError(
            f"{path} has no array named {declared.name!r}, only {list(loaded)}. Pass an .npy file."
        )
    return loaded.get(declared.name, next(iter(loaded.values())))


def read_numpy(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    start = read_file(path, 64)
    if not start.startswith((b"PK", NUMPY_MAGIC)):
        what = (
            "empty" if not start else "a pickle, which is never loaded" if start[0] == 0x80 else "not numpy's"
        )
        raise OnnxdbgError(f"The inputs file {path} is {what}. {FORMS}")
    with path.open("rb") as file:
        return load_numpy(file, str(path))


def load_numpy(file: BinaryIO, label: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = {name: loaded[name] for name in loaded.files}
    except Exception as error:  # numpy, zipfile, zlib and tokenize each raise their own
        if "allow_pickle" in str(error):
            raise OnnxdbgError(
                f"{label} holds pickled objects, which are never loaded. Save plain arrays with "
                "numpy.savez(path, **inputs), and strings with dtype=str."
            ) from None
        detail = "" if isinstance(error, zipfile.BadZipFile) else f" ({error})"
        raise OnnxdbgError(
            f"The inputs file {label} is truncated or damaged{detail}. Save it again."
        ) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise OnnxdbgError(
            f"{label} is a zip archive that numpy did not write, perhaps by torch.save. {FORMS}"
        )
    return arrays


def read_proto(path: Path, declared: Input | None = None) -> tuple[str, Any]:
    """The name in the file, and its value. Only `declared` can tell a sequence or an optional from a tensor."""
    kind: Any = onnx.TensorProto
    if declared and (declared.optional or declared.sequence):
        kind = onnx.OptionalProto if declared.optional else onnx.SequenceProto
    try:
        proto = kind.FromString(read_file(path))
    except DecodeError:
        raise OnnxdbgError(f"{path} is truncated, or is not a {kind.__name__}. Save it again.") from None
    return proto.name, _to_value(proto, path)


def _to_value(proto: Any, file: Path) -> Any:
    if isinstance(proto, onnx.OptionalProto):
        held = [field for field in ("tensor_value", "sequence_value") if proto.HasField(field)]
        return _to_value(getattr(proto, held[0]), file) if held else None
    if isinstance(proto, onnx.SequenceProto):
        return [_to_value(tensor, file) for tensor in proto.tensor_values]
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise OnnxdbgError(
            f"{file} keeps its data in another file, which is not read. Save it with its data."
        )
    try:
        return numpy_helper.to_array(proto)
    except (KeyError, TypeError, ValueError) as error:
        raise OnnxdbgError(f"{file} does not hold a whole tensor ({error}). Save it again.") from None


def read_raw(path: Path, declared: Input) -> np.ndarray:
    """Values in C order, of the declared type. The file's size may settle one dynamic dimension, and no more."""
    data = read_file(path)

    def refusal(problem: str) -> OnnxdbgError:
        return OnnxdbgError(
            f"{path} has no header, and cannot be read as {declared.name!r} ({declared}): {problem}"
        )

    if declared.sequence or declared.dtype == object:
        raise refusal("only numbers in one tensor can. Pass a .pb or .json file.")
    if data.startswith(b"PK\x03\x04"):
        raise refusal("it is a zip archive, perhaps from torch.save. Save it with numpy.save.")
    dims = declared.dims
    if dims is None or sum(not isinstance(dim, int) for dim in dims) > 1:
        example = "x".join(str(dim) if isinstance(dim, int) else "N" for dim in dims or (None, None))
        raise refusal(
            f"its {len(data):,} bytes leave the shape ambiguous. "
            f"Give it with --shape {declared.name}={example} (shapes=), with a number for each N."
        )
    fixed = math.prod(dim for dim in dims if isinstance(dim, int))
    step, is_static = fixed * declared.dtype.itemsize, all(isinstance(dim, int) for dim in dims)
    if len(data) != step if is_static else not (data and step) or len(data) % step:
        hint = "Check that it was written with that type and shape."
        if is_static and len(data) == 4 * fixed:
            hint = f"That is 4 bytes for each value, as QNN's tools write by default. Convert it to {declared.dtype}."
        raise refusal(
            f"expected {'' if is_static else 'a multiple of '}{step:,} bytes, got {len(data):,}. {hint}"
        )
    if _holds_floats(data, declared.dtype):
        raise refusal(
            "its values look like float32, which QNN's tools write by default. "
            f"Convert it to {declared.dtype}, or save it with numpy.save."
        )
    if declared.dtype == bool and data.translate(None, b"\0\1"):
        raise refusal("it has bytes other than 0 and 1. Write one byte for each value.")
    return np.frombuffer(data, declared.dtype).reshape([dim if isinstance(dim, int) else -1 for dim in dims])


def _holds_floats(data: bytes, dtype: np.dtype) -> bool:
    """Whole numbers stored as float32 read as integers of a billion or more, and often fit the size."""
    if dtype.kind not in "iu" or dtype.itemsize < 4:
        return False
    floats = np.frombuffer(data, np.float32)
    with np.errstate(all="ignore"):
        return bool(floats.any() and (floats == np.round(floats)).all() and np.abs(floats).max() < 2**24)
