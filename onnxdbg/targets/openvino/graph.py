"""What OpenVINO made of each ONNX node."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx

MOST_OPERATIONS = 40
MOST_ELEMENTS = 8


def operations(model: onnx.ModelProto, network: Any) -> dict[str, list[Any]]:
    """For each node, the operations between its inputs and its outputs, which keep their ONNX names."""
    owners = {
        output: (index, node.name) for index, node in enumerate(model.graph.node) for output in node.output
    }
    made: dict[str, list[Any]] = {node.name: [] for node in model.graph.node}
    needed_by: dict[int, tuple[int, str]] = {}
    for operation in reversed(network.get_ordered_ops()):
        named = [owners[name] for port in operation.outputs() for name in port.names if name in owners]
        owner = min(named, default=needed_by.get(operation.get_instance_id()))
        kind = operation.get_type_name()
        if owner is None or kind in ("Parameter", "Result", "Constant"):
            continue
        made[owner[1]].append(operation)
        for value in operation.input_values():
            source = value.get_node().get_instance_id()
            needed_by[source] = min(owner, needed_by.get(source, owner))
    return {name: found[::-1] for name, found in made.items()}


def lowered(made: dict[str, list[Any]]) -> dict[str, str]:
    return {name: _statements(found) for name, found in made.items()}


def _statements(found: list[Any]) -> str:
    numbers: dict[tuple[int, int], str] = {}

    def label(port: Any) -> str:
        node = port.get_node()
        if port.names:
            return str(min(port.names))
        if node.get_type_name() != "Constant":
            return numbers.setdefault((node.get_instance_id(), port.get_index()), f"%{len(numbers)}")
        if math.prod(port.get_shape()) > MOST_ELEMENTS:
            return f"const({_type(port)})"
        values = ", ".join(node.get_value_strings())
        shown = f"[{values}]" if len(port.get_shape()) else values
        return f"const({shown}, {port.get_element_type().get_type_name()})"

    lines = ["# earlier operations are left out"] * (len(found) > MOST_OPERATIONS)
    for operation in found[-MOST_OPERATIONS:]:
        arguments = [label(port) for port in operation.input_values()] + _attributes(operation)
        results = ", ".join(f"{label(port)}: {_type(port)}" for port in operation.outputs())
        lines.append(f"{results} = {operation.get_type_name()}({', '.join(arguments)})")
    return "\n".join(lines) or "# a constant, or no operation"


def _type(port: Any) -> str:
    return f"{port.get_element_type().get_type_name()}{port.get_partial_shape()}"


def _attributes(operation: Any) -> list[str]:
    try:
        attributes = operation.get_attributes()
    except (RuntimeError, TypeError):  # those of If and Loop have no Python form
        return []
    plain = {key: value for key, value in attributes.items() if isinstance(value, (str, int, float, list))}
    return [
        f"{key}={value!s:.80}" for key, value in plain.items() if (key, value) != ("auto_broadcast", "numpy")
    ]


def add_kernels(told: dict[str, str], made: dict[str, list[Any]], runtime: Any) -> None:
    """Say which kernel of the compiled model does each node's work, and with which other nodes."""
    owners = {operation.get_friendly_name(): name for name, found in made.items() for operation in found}
    for kernel in runtime.get_ordered_ops():
        facts = {key: value.astype(str) for key, value in kernel.get_rt_info().items()}
        layers = facts.get("originalLayersNames", "").split(",")
        names = list(dict.fromkeys(owners[layer] for layer in layers if layer in owners))
        if facts.get("layerType") in ("Const", "Input", "Output", "Reorder"):
            continue
        for name in names:
            others = [other for other in names[:13] if other != name]
            line = f"\n# runs as {facts.get('layerType')} ({facts.get('primitiveType')})"
            line += f" with {', '.join(others)}" if others else ""
            told[name] += "" if line in told[name] else line
