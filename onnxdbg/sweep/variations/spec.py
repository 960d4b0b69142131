"""What an operator's schemas and node tests say about the values that it takes."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.defs import OpSchema

from onnxdbg.sweep.node_tests import NodeTest, node_tests
from onnxdbg.sweep.variations.variation import Variation

OLDEST_OPSET = 7  # onnxruntime runs nothing older
OPTIONAL = OpSchema.FormalParameterOption.Optional
VARIADIC = OpSchema.FormalParameterOption.Variadic
_NEGATIVE = re.compile(r"(?<!non-)(?<!non )\bnegative\b|\[-|\b(?:be|is|of) -1\b| < 0\b", re.IGNORECASE)
_CHOICE = re.compile(r"""["'`]([\w-]{2,})["'`]|\b([A-Z][A-Z_]{2,})\b""")
_SCALAR = re.compile(r"\bscalar|\b0-?D\b", re.IGNORECASE)
_VECTOR = re.compile(
    r"\b1-?D\b|\brank 1\b|\b1-dimensional|\blist of (?!tensors)|\bsingle.element", re.IGNORECASE
)
_HIGHER = re.compile(r"\b[2-9N]-?D\b|broadcast|same (rank|shape|as)")
_COUNT = re.compile(r"axis|group$|size|num|batch_dims|start|end|^.$")


@functools.cache
def tests_of(op_type: str) -> list[NodeTest]:
    return node_tests([op_type])


@functools.cache
def versions(op_type: str) -> list[OpSchema]:
    found = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.name == op_type]
    return sorted(found, key=lambda schema: schema.since_version)


def opsets(variation: Variation) -> list[int]:
    """One opset for each version of the operator."""
    oldest = 1 if variation.domain else OLDEST_OPSET
    return sorted({max(s.since_version, oldest) for s in versions(variation.op_type) if not s.deprecated})


def allowed_types(schema: OpSchema, formal: OpSchema.FormalParameter) -> list[str]:
    """Such as "tensor(float)"."""
    for constraint in schema.type_constraints:
        if constraint.type_param_str == formal.type_str:
            return list(constraint.allowed_type_strs)
    return [formal.type_str]


def allowed_dtypes(schema: OpSchema, formal: OpSchema.FormalParameter) -> list[np.dtype]:
    return [element_dtype(text) for text in allowed_types(schema, formal) if text.startswith("tensor(")]


def element_dtype(text: str) -> np.dtype:
    """The dtype inside "seq(tensor(float))" and the like."""
    name = text.rstrip(")").rpartition("(")[2]
    return helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name.upper()))


def is_index(schema: OpSchema, formal: OpSchema.FormalParameter) -> bool:
    return formal.name == "indices" or set(allowed_types(schema, formal)) <= {
        "tensor(int32)",
        "tensor(int64)",
    }


def default(schema: OpSchema, name: str) -> Any:
    value = schema.attributes[name].default_value
    return helper.get_attribute_value(value) if value.type else None


@functools.cache
def tested_values(op_type: str, name: str) -> list[Any]:
    """The distinct values that the node tests give this attribute."""
    found: list[Any] = []
    for test in tests_of(op_type):
        values = [helper.get_attribute_value(a) for a in test.node.attribute if a.name == name]
        found += [value for value in values if value not in found]
    return found


@functools.cache
def tests_hold(op_type: str, special: str) -> bool:
    """Whether a node test feeds "nan" or "inf", so that the operator's answer to it is settled."""
    check = np.isnan if special == "nan" else np.isinf
    arrays = [v for test in tests_of(op_type) for v in test.inputs.values() if isinstance(v, np.ndarray)]
    return any(array.dtype.kind == "f" and check(array).any() for array in arrays)


@functools.cache
def allows_rank(op_type: str, name: str, description: str, rank: int) -> bool:
    """Runtimes take a scalar for a list of one, and the reverse, where the spec asks for just one of them."""
    named = {rank for rank, word in enumerate((_SCALAR, _VECTOR)) if word.search(description)}
    if not named or rank in named or (rank > 1 and _HIGHER.search(description)):
        return True
    for test in tests_of(op_type):
        schema = onnx.defs.get_schema(op_type, domain=test.node.domain)
        for formal, given in zip(schema.inputs, test.node.input, strict=False):
            if formal.name == name and getattr(test.inputs.get(given), "ndim", None) == rank:
                return True
    return False


def choices(schema: OpSchema, name: str) -> list[bytes]:
    """The words that a string attribute's description quotes or capitalises."""
    words = [a or b for a, b in _CHOICE.findall(schema.attributes[name].description)]
    return [word.encode() for word in dict.fromkeys(words) if word not in schema.attributes]


def is_closed_set(schema: OpSchema, name: str) -> bool:
    """Whether an integer attribute is a flag or a code, so that only the known values mean anything."""
    known = {*tested_values(schema.name, name), default(schema, name)} - {None}
    return name.endswith("mode") or (known <= {0, 1} and not _COUNT.search(name))


def may_be_negative(schema: OpSchema, name: str) -> bool:
    """Runtimes take negative axes and indices in every opset; the spec does only where it says so."""
    if name in schema.attributes:
        description = schema.attributes[name].description
    else:
        description = " ".join(formal.description for formal in schema.inputs if formal.name == name)
    if _NEGATIVE.search(f"{description} {schema.doc or ''}"):
        return True
    tested = [value for value in tested_values(schema.name, name) if isinstance(value, int)]
    return schema.since_version == versions(schema.name)[-1].since_version and min(tested, default=0) < 0


def is_of_another_version(schema: OpSchema, name: str, word: bytes) -> bool:
    """Whether only other versions of the operator list this choice. The checker reads no string attribute."""
    pattern = re.compile(rf"\b{re.escape(word.decode('utf-8', 'replace'))}\b")
    having = [s for s in versions(schema.name) if name in s.attributes]
    listing = [s.since_version for s in having if pattern.search(s.attributes[name].description)]
    return bool(listing) and schema.since_version not in listing
