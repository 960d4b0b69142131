"""How a rule is declared. Rules are tried by their level, and within a level in the order of their definition."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce
from typing import Any, TypeVar

import onnx

from onnxdbg.graph.opset import STANDARD
from onnxdbg.repairing.builder import Builder, NotApplicableError
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.patch import Patch

Function = TypeVar("Function", bound=Callable[..., Any])


class Level(IntEnum):
    """How much a rule intrudes."""

    FOLD = 0
    TYPE = 1  # the node stays wrong, and its result is put right
    OPERANDS = 2
    BARRIER = 3
    EXPAND = 4
    PRECISION = 5
    TABULATE = 6  # forms whose size or cost grows with the tensors


@dataclass(frozen=True)
class Place:
    """The nodes of a minimal case, in order, and those of them that are blamed."""

    facts: Facts
    nodes: Sequence[onnx.NodeProto]
    culprits: Sequence[onnx.NodeProto]
    kind: str
    alike: bool = False  # the culprits have one fault each, not one together, so a form is for all of them


@dataclass(frozen=True)
class Rule:
    """Yields equivalent forms of a place."""

    name: str
    level: Level
    patches: Callable[[Place], Iterable[Patch]]
    kinds: Collection[str] | None = None  # of the findings that it can help with


RULES: list[Rule] = []


def group_rule(
    name: str, level: Level, kinds: Collection[str] | None = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.append(Rule(name, level, function, kinds))
        return function

    return register


def node_rule(
    name: str, level: Level, ops: str | None, description: str, kinds: Collection[str] | None = None
) -> Callable[[Function], Function]:
    """The function takes a Builder and the node's inputs, and returns the tensors that replace its outputs.

    `ops` are operators between spaces, `domain:Name` outside the standard; None is every operator.
    """

    def register(function: Function) -> Function:
        def patches(place: Place) -> list[Patch]:
            found = list(each(place))
            return [reduce(Patch.then, found)] if found and place.alike else found

        def each(place: Place) -> Iterator[Patch]:
            for node in place.culprits:
                label = node.op_type if node.domain in STANDARD else f"{node.domain}:{node.op_type}"
                if ops is not None and label not in ops.split():
                    continue
                builder = Builder(place.facts, node)
                try:
                    results = function(builder, *node.input)
                    patch = builder.finish(name, description.format(op=node.op_type), results)
                    corrects = frozenset((node.name, kind) for kind in kinds or () if level == Level.TYPE)
                    yield replace(patch, corrects=corrects)
                except NotApplicableError:
                    continue

        RULES.append(Rule(name, level, patches, kinds))
        return function

    return register


def expansion(ops: str, into: str, level: Level = Level.EXPAND) -> Callable[[Function], Function]:
    return node_rule("expand", level, ops, f"Computes {{op}} {into}.")
