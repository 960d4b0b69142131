"""Writing out what repeats a known number of times: loops, recurrent layers and the items of a sequence."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx

from onnxdbg.graph.model import subgraphs
from onnxdbg.repairing.builder import Builder, NotApplicableError, Place, require
from onnxdbg.repairing.facts import Facts
from onnxdbg.repairing.patch import Patch
from onnxdbg.repairing.rules.bodies import splice
from onnxdbg.repairing.rules.elementwise import clamp
from onnxdbg.repairing.rules.layout import take

MOST_STEPS = 256
ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
MAKERS = ("SequenceConstruct", "SequenceEmpty", "SplitToSequence", "SequenceInsert", "SequenceErase")
READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")


def unroll_loop(b: Builder, count: str, condition: str = "", *initial: str) -> list[str]:
    body = subgraphs(b.node)["body"]
    # Runtimes heed the body's condition even where the Loop is given none.
    require(count and _goes_on(body) and (not condition or b.value(condition).item()))
    carried, stacks = list(initial), list[Sequence[str]]()
    for number in range(b.value(count).item()):
        given = [b.constant(number), b.constant(True), *carried]
        results = splice(b, body, {value.name: name for value, name in zip(body.input, given, strict=True)})[
            1:
        ]
        carried = results[: len(carried)]
        stacks.append(results[len(carried) :])
    require(stacks)
    return [*carried, *(_stack(b, items, 0) for items in zip(*stacks, strict=True))]


def unroll_scan(b: Builder, *inputs: str) -> list[str]:
    require(b.opset >= 9)
    body, count = subgraphs(b.node)["body"], b.get("num_scan_inputs")
    carried, scanned = list(inputs[:-count]), inputs[-count:]
    axes, backwards = b.get("scan_input_axes", [0] * count), b.get("scan_input_directions", [0] * count)
    length, stacks = b.size(scanned[0], axes[0]), list[Sequence[str]]()
    require(length)
    for number in range(length):
        items = [
            b.Gather(name, np.int64(length - 1 - number if back else number), axis=axis)
            for name, axis, back in zip(scanned, axes, backwards, strict=True)
        ]
        results = splice(b, body, {v.name: n for v, n in zip(body.input, [*carried, *items], strict=True)})
        carried = results[: len(carried)]
        stacks.append(results[len(carried) :])
    zeros = [0] * len(stacks[0])
    columns = zip(
        zip(*stacks, strict=True),
        b.get("scan_output_axes", zeros),
        b.get("scan_output_directions", zeros),
        strict=True,
    )
    return [*carried, *(_stack(b, items[::-1] if back else items, axis) for items, axis, back in columns)]


def _stack(b: Builder, items: Sequence[str], axis: int) -> str:
    return b.concat([b.unsqueeze(item, [axis]) for item in items], axis)


def _goes_on(body: onnx.GraphProto) -> bool:
    """Whether the body hands its condition on unchanged, or returns a constant true."""
    name, makers = body.output[0].name, {node.output[0]: node for node in body.node}
    while name in makers and makers[name].op_type == "Identity":
        name = makers[name].input[0]
    constants = {tensor.name: tensor for tensor in body.initializer}
    constants |= {n: node.attribute[0].t for n, node in makers.items() if node.op_type == "Constant"}
    return name == body.input[1].name or (
        name in constants and bool(onnx.numpy_helper.to_array(constants[name]).all())
    )


class _Cell:
    """One direction of a recurrent node. Its states are [h], or [h, c] in an LSTM."""

    def __init__(self, b: Builder, side: int) -> None:
        self.b, self.width = b, b.size(b.input(2), 2)
        count = len(ACTIVATIONS[b.op])
        given = {one.name for one in b.node.attribute}
        names = (b.get("activations") if "activations" in given else ACTIVATIONS[b.op] * 2)[side * count :][
            :count
        ]
        require(set(names) <= {"Sigmoid", "Tanh", "Relu", "Softsign"} and not b.get("input_forget"))
        self.activations: list[Callable[[str], str]] = [getattr(b, name) for name in names]
        self.weights, self.recurrence = (b.transpose(take(b, b.input(s), 0, side), [1, 0]) for s in (1, 2))
        bias, total = b.input(3) and take(b, b.input(3), 0, side), b.size(b.input(2), 1)
        self.biases = [b.slice(bias, 0, start, start + total) if bias else "" for start in (0, total)]
        self.peepholes = b.input(7) and take(b, b.input(7), 0, side)

    def step(self, entering: str, states: list[str]) -> list[str]:
        b, (f, *rest), h = self.b, self.activations, states[0]
        returning = self.affine(h, self.recurrence, 1)
        total = b.Add(entering, returning)
        if b.op == "RNN":
            return [f(self._clipped(total))]
        if b.op == "GRU":
            update, reset = (f(self._clipped(self._gate(total, gate))) for gate in (0, 1))
            if b.get("linear_before_reset"):
                kept = b.Mul(reset, self._gate(returning, 2))
            else:
                kept = self._gate(self.affine(b.Mul(reset, h), self.recurrence, 1), 2)
            new = rest[0](self._clipped(b.Add(self._gate(entering, 2), kept)))
            return [b.Add(b.Mul(b.Sub(1, update), new), b.Mul(update, h))]

        def gate(number: int, cell: str) -> str:
            value = self._gate(total, number)
            peeped = (
                b.Add(value, b.Mul(cell, self._gate(self.peepholes, number, 0))) if self.peepholes else value
            )
            return f(self._clipped(peeped))

        new = rest[0](self._clipped(self._gate(total, 3)))
        cell = b.Add(b.Mul(gate(2, states[1]), states[1]), b.Mul(gate(0, states[1]), new))
        return [b.Mul(gate(1, cell), rest[1](cell)), cell]

    def affine(self, x: str, weights: str, bias: int) -> str:
        product = self.b.MatMul(x, weights)
        return self.b.Add(product, self.biases[bias]) if self.biases[bias] else product

    def _gate(self, name: str, number: int, axis: int = 1) -> str:
        return self.b.slice(name, axis, number * self.width, (number + 1) * self.width)

    def _clipped(self, name: str) -> str:
        limit = self.b.get("clip")
        return name if limit is None else clamp(self.b, name, -limit, limit)


def unroll_recurrent(b: Builder, x: str, *_: str) -> list[str]:
    require(not b.get("layout"))
    length, lengths = b.size(x, 0), b.input(4) and b.unsqueeze(b.input(4), [1])
    require(0 < length <= MOST_STEPS)
    sides = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[b.get("direction")]
    results = []
    for side, direction in enumerate(sides):
        cell, outputs = _Cell(b, side), {}
        states = [
            take(b, b.input(slot), 0, side)
            if b.input(slot)
            else b.constant(np.zeros((1, cell.width), b.dtype(x)))
            for slot in ((5, 6) if b.op == "LSTM" else (5,))
        ]
        entering = cell.affine(x, cell.weights, 0)
        for time in range(length)[::direction]:
            new = cell.step(take(b, entering, 0, time), states)
            outputs[time] = new[0]
            if lengths:
                running = b.Greater(lengths, time)
                outputs[time] = b.Where(running, new[0], 0)
                new = [b.Where(running, *pair) for pair in zip(new, states, strict=True)]
            states = new
        if lengths:  # a sequence of no steps ends in zeros, not in its initial state
            states = [b.Where(b.Greater(lengths, 0), state, 0) for state in states]
        sequence = b.concat([b.unsqueeze(outputs[time], [0, 1]) for time in range(length)], 0)
        results.append([sequence, *(b.unsqueeze(state, [0]) for state in states)])
    return [b.concat(parts, int(slot == 0)) for slot, parts in enumerate(zip(*results, strict=True))]


def without_sequences(place: Place) -> Iterator[Patch]:
    graph = place.facts.graph
    linked = {
        graph.position[n.name]
        for n in place.culprits
        if n.op_type in MAKERS + READERS and n.name in graph.position
    }
    pending = list(linked)
    while pending:
        at = pending.pop()
        near = graph.children(at) if graph.ops[at] in MAKERS else []
        near += [other for other in graph.parents(at) if graph.ops[other] in MAKERS]
        pending += set(near) - linked
        linked.update(near)
    try:
        require(
            linked
            and graph.outputs.keys().isdisjoint(graph.all_writes(a for a in linked if graph.ops[a] in MAKERS))
        )
        yield _unpacked(place.facts, [graph.nodes[at] for at in sorted(linked)])
    except NotApplicableError:
        return


def _unpacked(facts: Facts, nodes: list[onnx.NodeProto]) -> Patch:
    items: dict[str, list[str]] = {}
    patch = Patch("unpack-sequence", "Passes the items of a sequence as plain tensors.", {})
    for node in nodes:
        b = Builder(facts, node)
        if node.op_type in MAKERS:
            items[node.output[0]] = _items(b, items)
            for new in b.nodes:
                new.name = facts.new_name(f"{node.name}_{new.op_type}")
            part = Patch("", "", {node.name: b.nodes}, b.constants, b.assumptions)
        else:
            require(node.op_type in READERS and node.input[0] in items)
            part = b.finish("", "", _read(b, items[node.input[0]]))
        patch = patch.then(part, named=False)
    return patch


def _items(b: Builder, known: dict[str, list[str]]) -> list[str]:
    if b.op in ("SequenceConstruct", "SequenceEmpty"):
        return list(b.node.input)
    x = b.input(0)
    if b.op == "SplitToSequence":
        axis, sizes = b.axis(x), b.get("split")
        if sizes is None and not b.get("keepdims"):
            return [take(b, x, axis, place) for place in range(b.size(x, axis))]
        if not isinstance(sizes, list):
            sizes = [sizes or 1] * -(-b.size(x, axis) // (sizes or 1))
        return [
            b.slice(x, axis, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))
        ]
    require(x in known)
    items = list(known[x])
    if b.op == "SequenceInsert":
        items.insert(b.value(b.input(2)).item() if b.input(2) else len(items), b.input(1))
    else:
        del items[b.value(b.input(1)).item() if b.input(1) else -1]
    return items


def _read(b: Builder, items: list[str]) -> str:
    if b.op == "SequenceLength":
        return b.constant(len(items))
    if b.op == "SequenceAt":
        return items[b.value(b.input(1)).item()]
    axis = b.axis(b.result)
    return b.concat([b.unsqueeze(item, [axis]) for item in items] if b.get("new_axis") else items, axis)
