"""Limits far above what real models need, so that a runaway one is refused at once and not after an hour."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import onnx

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.graph.model import subgraphs

MAX_NODES = 1_000_000  # with each call of a local function counted as its body
MAX_NESTING = 24  # protobuf itself reads only about 30 levels of subgraphs
MAX_GENERATED_BYTES = 2 * 2**30  # generated inputs; also sparse tensors once they are dense
MAX_DISK_BYTES = 256 * 2**30
DISK_VARIABLE = "ONNXDBG_MAX_DISK_GB"
DISK_RESERVE_BYTES = 64 * 2**20

TOO_DEEP = (
    f"The model nests subgraphs and functions more than {MAX_NESTING} deep, which is the limit. "
    "Flatten it, or diff an inner graph on its own."
)

FunctionKey = tuple[str, str, str]


def size_text(count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TB"


def check_structure(proto: onnx.ModelProto) -> None:
    """Refuse too many nodes, too deep a nesting, and a function that calls itself."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    measured: dict[FunctionKey, tuple[int, int] | None] = {}  # None while it is being measured

    def measure_call(key: FunctionKey, level: int) -> tuple[int, int]:
        if key not in measured:
            measured[key] = None
            measured[key] = measure(functions[key].node, level)
        known = measured[key]
        if known is None:
            raise OnnxdbgError(
                f"The local function {key[1]!r} calls itself, which ONNX forbids. Write it as a Loop."
            )
        return known

    def measure(nodes: Iterable[onnx.NodeProto], level: int) -> tuple[int, int]:
        """The number of nodes, and of levels below them."""
        if level > MAX_NESTING:
            raise OnnxdbgError(TOO_DEEP)
        count = depth = 0
        for node in nodes:
            inner = [measure(graph.node, level + 1) for graph in subgraphs(node).values()]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                inner.append(measure_call(key, level + 1))
            count += 1
            for inner_count, inner_depth in inner:
                count, depth = count + inner_count, max(depth, inner_depth + 1)
            if count > MAX_NODES:
                raise OnnxdbgError(
                    f"The model has more than {MAX_NODES:,} nodes, counting those in subgraphs and function "
                    "calls, which is the limit. Cut out a part with onnx.utils.extract_model and diff that."
                )
        return count, depth

    if measure(proto.graph.node, 0)[1] > MAX_NESTING:
        raise OnnxdbgError(TOO_DEEP)


def check_generated(needed_bytes: int, largest: str) -> None:
    if needed_bytes > MAX_GENERATED_BYTES:
        raise OnnxdbgError(
            f"Generated inputs would take {size_text(needed_bytes)} (the largest is {largest}), and the "
            f"limit is {size_text(MAX_GENERATED_BYTES)}. Pass your own inputs."
        )


def check_disk(needed_bytes: int, folder: Path) -> None:
    """Refuse, before writing, what is over the limit or would fill the disk that holds `folder`."""
    setting = os.environ.get(DISK_VARIABLE)
    try:
        limit = float(setting) * 2**30 if setting else MAX_DISK_BYTES
    except ValueError:
        raise OnnxdbgError(f"{DISK_VARIABLE} must be a number of gigabytes, not {setting!r}.") from None
    needs = f"This comparison needs {size_text(needed_bytes)} of disk for its tensors"
    if needed_bytes > limit:
        raise ResourceError(
            f"{needs}, and the limit is {size_text(limit)}. Use smaller inputs, or raise {DISK_VARIABLE}."
        )
    free = shutil.disk_usage(folder).free
    if needed_bytes + DISK_RESERVE_BYTES > free:
        raise ResourceError(
            f"{needs}, and the disk that holds {folder} has {size_text(free)} free. "
            "Free some space, use smaller inputs, or set TMPDIR to a larger disk."
        )
