"""Which tensor each array of a dump is. Tools change names to fit a file system, each in its own way."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from urllib.parse import unquote

import onnx

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.search.dumps.values import Entry

# From the most faithful. The first that makes a name fit anything decides.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    lambda name: re.sub(r"[^0-9A-Za-z]", "_", name),
    lambda name: re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_"),
    lambda name: re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_").lower(),
)
_DECORATION = re.compile(r"(?:_native|[:_]0)$")  # QNN's mark for the device's own type, and TensorFlow's port


def pair(found: Sequence[Entry], graph: onnx.GraphProto, given: Mapping[str, str | None]) -> dict[str, Entry]:
    """Tensor -> its array. A name that fits two tensors, or two arrays that fit one, is refused."""
    names = _Names(graph)
    stated = _stated(found, given, names.tensors)
    candidates = {entry: names.candidates(entry, len(found)) for entry in found if entry not in stated}
    certain = {entry: tensor for entry, tensor in stated.items() if tensor}
    certain |= {entry: tensors[0] for entry, tensors in candidates.items() if len(tensors) == 1}
    taken = set(certain.values())
    for entry, tensors in candidates.items():
        if len(left := [tensor for tensor in tensors if tensor not in taken]) == 1:
            certain[entry] = left[0]
        elif len(tensors) > 1:
            raise OnnxdbgError(
                f"{entry.label} in the dump could be the tensor {' or '.join(map(repr, tensors))}. "
                f"Say which with names={{{entry.label!r}: {tensors[0]!r}}}, or give None to leave it out."
            )
    paired: dict[str, Entry] = {}
    for entry, tensor in certain.items():
        if (other := paired.setdefault(tensor, entry)) is not entry:
            raise OnnxdbgError(
                f"Both {other.label} and {entry.label} in the dump are the tensor {tensor!r}. "
                f"Name the folder of one sample, or leave one out with names={{{entry.label!r}: None}}."
            )
    return paired


class _Names:
    """The names that a graph's tensors may go by."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        weights = [tensor.name for tensor in graph.initializer]
        self.inputs = [value.name for value in graph.input if value.name not in weights]
        self.outputs = [value.name for value in graph.output]
        self.tensors = {
            *weights,
            *self.inputs,
            *(name for node in graph.node for name in node.output if name),
        }
        by_node = {node.name: node.output[0] for node in graph.node if len(node.output) == 1}
        self._tables = [_table({name: name for name in self.tensors}), _table(by_node)]

    def candidates(self, entry: Entry, count: int) -> list[str]:
        name = entry.name
        # The file a_b.npy may also be the tensor a/b. But no tool writes a tensor a_b as a.b.npy.
        if name in self.tensors and (entry.is_verbatim or _SPELLINGS[0](name) != name):
            return [name]
        if (spelt := unquote(name)) != name and spelt in self.tensors:
            return [spelt]
        for table in self._tables:
            for text in (spelt, _DECORATION.sub("", spelt)):
                for level, spell in enumerate(_SPELLINGS):
                    if fitting := table.get((level, spell(text))):
                        return sorted(fitting)
        return self._by_position(entry, count)

    def _by_position(self, entry: Entry, count: int) -> list[str]:
        if numbered := re.fullmatch(r"(input|output|arr)_(\d+)", entry.name):
            slots = self.inputs if numbered[1] == "input" else self.outputs
            fits = numbered[1] != "arr" or count == len(slots)
            return slots[int(numbered[2]) :][:1] if fits else []
        return self.outputs if count == len(self.outputs) == 1 and not entry.is_verbatim else []


def _table(tensors: Mapping[str, str]) -> dict[tuple[int, str], set[str]]:
    table = defaultdict(set)
    for name, tensor in tensors.items():
        for level, spell in enumerate(_SPELLINGS):
            if spelt := spell(name):
                table[level, spelt].add(tensor)
    return table


def _stated(
    found: Sequence[Entry], given: Mapping[str, str | None], tensors: set[str]
) -> dict[Entry, str | None]:
    known = {entry.name: entry for entry in found} | {entry.label: entry for entry in found}
    for label, tensor in given.items():
        if label not in known:
            raise OnnxdbgError(
                f"names= has {label!r}, but the dump has no such file or key.{_hint(label, set(known))}"
            )
        if tensor is not None and str(tensor) not in tensors:
            raise OnnxdbgError(
                f"names= has {tensor!r}, but the model has no such tensor.{_hint(str(tensor), tensors)}"
            )
    return {known[label]: None if tensor is None else str(tensor) for label, tensor in given.items()}


def _hint(name: str, known: set[str]) -> str:
    return "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, known, n=1))
