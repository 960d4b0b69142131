"""Takes out of graphs and texts what a file promises not to hold: values, local paths, doc strings, stack traces.

A converter may quote any of these in a message or in its lowered code. docs/sharing.md has the promises.
"""

from __future__ import annotations

import itertools
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from functools import cached_property, partial
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from onnxdbg.base.records import Finding, Result, Step
from onnxdbg.graph.model import VARYING, varying
from onnxdbg.graph.source import short_path

LARGEST_CONSTANT = 16  # elements: enough for shapes, axes and scalars, which explain a node
LONGEST_SHAPE = (
    6  # where no value may stay, a list of integers up to this long is taken for a shape or an index
)
LONGEST_TEXT = 200  # bytes of a string attribute; a compiled context or a vocabulary is longer
SHORTEST_NOTE = 12  # a shorter doc string, such as "input", is also an ordinary word
LEFT_OUT = "(left out)"

DATA_FIELDS = "raw_data float_data double_data int32_data int64_data uint64_data string_data"
_TENSOR_TEXT = re.compile(r"\w+\[([\d,]*)\](?= \[)")
_QUOTED = r'\\?"(?:[^"\\\n]|\\.)*"?'  # a message that was cut short may lack the closing quote
_IN_PROTOBUF_TEXT = re.compile(
    rf"(?:\b(?:doc_string|{DATA_FIELDS.replace(' ', '|')}|floats): (?:{_QUOTED}|[^\s}}]+)\s*"
    rf"|\b(?:metadata_props|external_data) \{{\s*(?:\w+: {_QUOTED}\s*)*\}}?\s*)+"
)
_ESCAPE = r"\\(?:[0-7]{3}|x[0-9a-f]{2})"
_BYTES = re.compile(
    rf"{_ESCAPE}(?:(?:[^\\\n]|\\[^0-7x\n]){{0,12}}{_ESCAPE}){{3,}}"  # escaped
    r"|\b(?:0x)?[0-9A-Fa-f]{32,}|(?<![\w+/])(?=[A-Za-z/]*[\d+])[A-Za-z0-9+/]{64,}={0,2}"  # hexadecimal, base64
)
_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:0x[0-9a-f]+|(?:\d+(?:\.(?!\.)\d*)?|\.\d+)(?:e[-+]?\d+)?[fh]?|inf|nan|true|false)(?!\w|\.\d)",
    re.IGNORECASE,
)
_LONGEST_GAP = 40  # characters between two numbers of one list
_WORST_ELEMENT = re.compile(r"(?<=\]): expected .*, got .*(?=\.)")
_STACK = re.compile(
    r'(?:Traceback \(most recent call (?:last|first)\):|Stack trace:|File "[^"\n]*", line \d+|\S+\.py\(\d+\): )'
    r"(?:(?!\b[\w.]*(?:Error|Exception): ).|\n(?=[ \t]))*"
)
_START = r"(?:file://)?(?:[A-Za-z]:[\\/]|\\\\|~?/|\.\.?[\\/])"
_PART = r"[^\s\\/'\"`<>|:;,()\[\]{}]+"
_PATH = re.compile(
    rf"(?<=['\"`]){_START}[\\/]*\w[^'\"`\n:,]*[\\/][^'\"`\n:,]*(?=['\"`])"  # in quotes it may have spaces
    rf"|(?:(?<![\w/\\.<)\]*-])|(?<=-[ILo])|(?<=\\n)){_START}\\*(?:{_PART}(?: (?![~.-]){_PART})?[\\/]+)+(?:{_PART})?"
)
_URL = re.compile(r"\bhttps?://\S+")


def without_notes(serialized: bytes) -> bytes:
    """A model without doc strings and metadata, in which exporters leave stack traces and owners anything."""

    def clear(model: onnx.ModelProto) -> None:
        symbols = varying(model)  # they decide how a case is converted
        _clear_notes(model)
        if symbols:
            model.metadata_props.add(key=VARYING, value=json.dumps(symbols))

    return _edited(serialized, clear)


def without_weights(serialized: bytes, largest: int = LARGEST_CONSTANT) -> bytes:
    """A model without its notes, and without the values of constants that have more than `largest` elements."""
    return _edited(serialized, _clear_notes, partial(_clear_weights, largest=largest))


def _edited(serialized: bytes, *edits: Callable[[onnx.ModelProto], None]) -> bytes:
    try:
        model = onnx.ModelProto.FromString(serialized)
    except DecodeError:  # in a damaged report, where the explorer says so
        return serialized
    for edit in edits:
        edit(model)
    return model.SerializeToString()


def _clear_weights(model: onnx.ModelProto, largest: int) -> None:
    for part in _parts(model):
        if isinstance(part, onnx.TensorProto):
            if part.data_location == onnx.TensorProto.EXTERNAL or prod(part.dims) > largest:
                _clear(part, f"{DATA_FIELDS} external_data data_location")
        elif isinstance(part, onnx.AttributeProto):
            # Constant and the classical operators also keep weights as lists or as text.
            longest = max(len(part.ints), len(part.strings))
            if len(part.floats) > largest or longest > max(largest, LARGEST_CONSTANT):
                _clear(part, "floats ints strings")
            if len(part.s) >= LONGEST_TEXT or _PATH.search(part.s.decode("latin-1")):
                _clear(part, "s")
            if not largest and part.name.startswith("value_"):
                _clear(part, "f i s ints strings")


def _clear_notes(model: onnx.ModelProto) -> None:
    _clear(model, "training_info")
    for part in _parts(model):
        _clear(
            part,
            " ".join({"doc_string", "metadata_props"}.intersection(part.DESCRIPTOR.fields_by_name.keys())),
        )


def _parts(message: Any) -> Iterator[Any]:
    """The message and all inside it but types, without reading a weight."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type and field.name != "type":
            value = getattr(message, field.name)
            inner = [value] * message.HasField(field.name) if isinstance(value, Message) else value
            for part in inner:
                yield from _parts(part)


def _clear(message: Any, names: str) -> None:
    for name in names.split():
        message.ClearField(name)


class Redactor:
    """For the texts of one report. It needs the report, since a node's name often looks like a path."""

    def __init__(self, result: Result, largest: int = LARGEST_CONSTANT) -> None:
        self._result, self._largest = result, largest
        names = [name for step in result.steps for name in (step.node, *step.inputs, *step.replaced_by)]
        names += [tensor.name for step in result.steps for tensor in step.outputs]
        names += [name for finding in result.findings for name in finding.nodes]
        self._scopes = {name.split("/")[1] for name in names if name.startswith("/")}
        self._names = set(names)
        roots = {Path.home(), Path.cwd(), Path(tempfile.gettempdir()), Path(sys.prefix)}
        roots |= {Path(read).parent for read in result.reads}
        self._spaced_roots = sorted((str(root) for root in roots if " " in str(root)), key=len, reverse=True)
        self._done: dict[str, str] = {}  # the nodes of a fused region share their lowered code

    @cached_property
    def _notes(self) -> list[str]:
        return sorted(
            set(_notes(self._result.model_graph, self._result.converted_graph)), key=len, reverse=True
        )

    def result(self) -> Result:
        """A copy that shares the tensors, and has no log: that is whatever the converter printed."""
        result = self._result
        return replace(
            Result(**{field.name: getattr(result, field.name) for field in fields(Result)}),
            steps=list(map(self._step, result.steps)),
            findings=list(map(self._finding, result.findings)),
            notes=list(map(self.text, result.notes)),
            outputs_warning=self.text(result.outputs_warning),
            log="",
            model_name=self.without_paths(result.model_name),
            model_graph=without_weights(result.model_graph, self._largest),
            converted_graph=result.converted_graph and without_weights(result.converted_graph, self._largest),
        )

    def text(self, text: str) -> str:
        if text not in self._done:
            short = text
            for note in self._notes:
                short = short.replace(note, LEFT_OUT)
            short = _STACK.sub(f"{LEFT_OUT} ", _IN_PROTOBUF_TEXT.sub(f"{LEFT_OUT} ", short))
            short = _BYTES.sub(self._unless_a_name, self.without_paths(short))
            self._done[text] = _without_numbers(short, self._largest)
        return self._done[text]

    def without_paths(self, text: str) -> str:
        """Of a file's path, its name stays, or its place inside an installed package."""
        for root in self._spaced_roots:
            text = text.replace(root, root.replace(" ", "_"))
        links = [link.span() for link in _URL.finditer(text)]

        def shortened(match: re.Match[str]) -> str:
            path = match[0].rstrip(".")
            is_name = path.startswith("/") and path.split("/")[1] in self._scopes
            if is_name or any(start <= match.start() < end for start, end in links):
                return match[0]
            short = short_path("/" + re.sub(rf"^{_START}[\\/]*", "", path))
            is_file = re.search(r"\.\w+$", short) and len(re.split(r"[\\/]+", path.strip("\\/"))) > 2
            return (short if is_file or short == "<notebook cell>" else "(path)") + match[0][len(path) :]

        return _PATH.sub(shortened, text)

    def _unless_a_name(self, match: re.Match[str]) -> str:
        return match[0] if any(match[0] in name for name in self._names) else LEFT_OUT

    def _step(self, step: Step) -> Step:
        return replace(
            step,
            attributes={name: self._attribute(name, text) for name, text in step.attributes.items()},
            reason=self.text(step.reason),
            lowered=self.text(step.lowered) if step.lowered and self._largest else None,
        )

    def _finding(self, finding: Finding) -> Finding:
        return replace(
            finding,
            message=self.text(finding.message),
            repeat_key=finding.repeat_key and sha256(ascii(finding.repeat_key).encode()).hexdigest(),
            cause=finding.cause and replace(finding.cause, evidence=self.text(finding.cause.evidence)),
        )

    def _attribute(self, name: str, text: str) -> str:
        if tensor := _TENSOR_TEXT.match(text):
            small = prod(map(int, filter(None, tensor[1].split(",")))) <= self._largest
            return text if small else f"{tensor[0]} {LEFT_OUT}"
        # A text that was cut short no longer tells how much it had.
        large = len(text) >= LONGEST_TEXT or (text.startswith("[") and text.count(",") >= LARGEST_CONSTANT)
        is_value = name.startswith("value_") or re.match(r"\[.*\d[.e]", text)
        return LEFT_OUT if large or (is_value and not self._largest) else self.without_paths(text)


def _notes(*graphs: bytes | None) -> Iterator[str]:
    """The doc strings and metadata, as a message would quote them."""
    for graph in filter(None, graphs):
        try:
            parts = list(_parts(onnx.ModelProto.FromString(graph)))
        except DecodeError:
            continue
        for part in parts:
            # The exporter's own entries repeat the names of nodes and operators.
            entries = [e.value for e in getattr(part, "metadata_props", ()) if not _is_exporters(e.key)]
            for note in (getattr(part, "doc_string", ""), *entries):
                if isinstance(note, str) and len(note) >= SHORTEST_NOTE:
                    yield from (note, " ".join(note.split()))


def _is_exporters(key: str | bytes) -> bool:
    return isinstance(key, str) and (key == "namespace" or key.startswith("pkg."))


def _without_numbers(text: str, largest: int) -> str:
    if not largest:
        text = _WORST_ELEMENT.sub(f": {LEFT_OUT}", text)
    for run in reversed(list(_lists(text))):
        has_fractions = any(map(_is_fraction, (number[0] for number in run)))
        if len(run) > (largest or (1 if has_fractions else LONGEST_SHAPE)):
            text = text[: run[0].start()] + LEFT_OUT + text[run[-1].end() :]
    return "\n".join(_without_scattered_numbers(line) for line in text.split("\n"))


def _lists(text: str) -> Iterable[list[re.Match[str]]]:
    """Numbers with only punctuation between them, or always the same words, as in `np.float32(1), np.float32(2)`."""
    runs: list[list[re.Match[str]]] = []
    label: list[str] = []
    for before, number in itertools.pairwise([None, *_NUMBER.finditer(text)]):
        assert number
        gap = " ".join(text[before.end() if before else 0 : number.start()].split())
        words = re.findall(r"[^\W\d]\w*", gap)
        if before and len(gap) <= _LONGEST_GAP and (not words or words == label):
            runs[-1].append(number)
        else:
            runs.append([number])
        label = words or label
    return runs


def _without_scattered_numbers(line: str) -> str:
    """In whatever form a weight is printed, its line has many fractions."""
    if sum(map(_is_fraction, _NUMBER.findall(line))) <= LARGEST_CONSTANT:
        return line
    return _NUMBER.sub(lambda number: "…" if _is_fraction(number[0]) else number[0], line)


def _is_fraction(number: str) -> bool:
    return bool(re.search(r"\.\d|\de", number))
