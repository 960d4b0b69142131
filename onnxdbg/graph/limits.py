"""Limits far above what real models need, so that a runaway one is refused at once and not after an hour."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import size_text
from onnxdbg.graph.model import subgraphs

MAX_NODES = 1_000_000  # with each call of a local function counted as its body
MAX_NESTING = 24  # protobuf itself reads only about 30 levels of subgraphs
MAX_GENERATED_BYTES = 2 * 2**30  # generated inputs; also sparse tensors once they are dense

TOO_DEEP = (
    f"The model nests subgraphs and functions more than {MAX_NESTING} deep, which is the limit. "
    "Flatten it, or diff an inner graph on its own."
)

FunctionKey = tuple[str, str, str]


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
