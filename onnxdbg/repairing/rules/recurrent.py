"""RNN, GRU and LSTM, written out step by step."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxdbg.repairing.builder import Builder, require
from onnxdbg.repairing.rules.elementwise import clamp
from onnxdbg.repairing.rules.layout import take
from onnxdbg.repairing.rules.table import Level, expansion

MOST_STEPS = 256
ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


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


@expansion("RNN GRU LSTM", "step by step", Level.TABULATE)
def unroll(b: Builder, x: str, *_: str) -> list[str]:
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
        sequence = b.concat([b.unsqueeze(outputs[time], [0, 1]) for time in range(length)], 0)
        results.append([sequence, *(b.unsqueeze(state, [0]) for state in states)])
    return [b.concat(parts, int(slot == 0)) for slot, parts in enumerate(zip(*results, strict=True))]
