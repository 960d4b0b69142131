"""Inputs that no edit was made for, on which the repaired model must be right or fail loudly."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from onnxdbg.base.phrases import some
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array
from onnxdbg.inputs.assumptions import Assumption, assumed, has_shape, has_value
from onnxdbg.inputs.signature import dims_of
from onnxdbg.repairing import fresh
from onnxdbg.repairing.runs import Runs, Values, graph_of

MOST_OTHER_SIZES = 2  # each costs a conversion of the whole model
MOST_OTHER_INTEGERS = 4


class Example(NamedTuple):
    """Inputs, and the reference's outputs for them: none where they are random."""

    feeds: Values
    expected: Values
    change: str = ""  # from the first sample, such as `x is [3,8]`


class UnseenInputs:
    """Drawn from the first sample, and kept only where the model before the repair takes them."""

    def __init__(self, runs: Runs, model: Model, feeds: Values, fix: Collection[str]) -> None:
        self.runs = runs
        self.model = model
        self.feeds = feeds
        self.facts = runs.facts(model, [feeds], fix)
        self._arrays = {name: value for name, value in feeds.items() if is_array(value) and name not in fix}
        self._resized: dict[object, tuple[Values, str]] = {}

    @cached_property
    def similar(self) -> Example | None:
        """Other values of the same kind and size."""
        draws = (fresh.similar, fresh.rescaled)
        drawn = (fresh.varied(self.feeds, self.facts.is_data, draw, self.runs.workspace) for draw in draws)
        return next(filter(None, map(self._example, drawn)), None)

    @cached_property
    def steering(self) -> list[str]:
        """The inputs that decide shapes or branches, and that may not be frozen."""
        return [name for name in self._arrays if self.facts.steers(name)]

    @cached_property
    def other_integers(self) -> list[Example]:
        """Each steering input changed, so that another branch is taken, or a loop runs longer or not at all."""
        found: list[Example] = []
        for name in self.steering[:MOST_OTHER_INTEGERS]:
            array = self.feeds[name].read()
            for others in (
                ([~array],) if array.dtype == bool else ([array + 1, array * 2, array // 2], [-array - 1])
            ):
                changed = (np.asarray(other, array.dtype) for other in others if (other != array).any())
                examples = (self._example(self._with({name: one}), has_value(name, one)) for one in changed)
                found += islice(filter(None, examples), 1)
        return found

    def other_sizes(self, fixed: Collection[str]) -> Iterator[Example]:
        """Valid inputs with other sizes on the dynamic axes, apart from those of the `fixed` inputs."""
        dimensions = [
            axes for axes in self._dimensions if all(n in self._arrays and n not in fixed for n, _ in axes)
        ]
        together = [axis for axes in dimensions for axis in axes]
        changes = [(together, 1), (together, 2), *((axes, 1) for axes in dimensions[1:] + dimensions[:1])]
        examples = (self._example(*self._longer(*change)) for change in changes if together)
        return islice(filter(None, examples), MOST_OTHER_SIZES)

    def breaking(self, fixed: Collection[str]) -> Iterator[tuple[Values, str]]:
        """Inputs of which at least one of the `fixed` has another size."""
        dimensions = [axes for axes in self._dimensions if any(name in fixed for name, _ in axes)]
        return (self._longer(axes, 1) for axes in dimensions[: 2 * MOST_OTHER_SIZES])

    def dynamic_axes(self, name: str) -> list[int]:
        return sorted(axis for axes in self._dimensions for other, axis in axes if other == name)

    @cached_property
    def _dimensions(self) -> list[list[tuple[str, int]]]:
        """Each dynamic dimension as its (input, axis) pairs. Those without a name go together by their size."""
        found: dict[object, list[tuple[str, int]]] = {}
        for name, value in self.feeds.items():
            if not is_array(value):
                continue
            # Of a size that an earlier repair fixed, the axes that were dynamic are no longer known.
            was_fixed = Assumption("shape", name) in assumed(self.model.proto)
            declared = None if was_fixed else dims_of(self.facts.graph.inputs[name].type.tensor_type)
            for axis, size in enumerate(value.shape):
                if not isinstance(dim := declared and declared[axis], int):
                    found.setdefault((dim, size), []).append((name, axis))
        return list(found.values())

    def _longer(self, axes: list[tuple[str, int]], more: int) -> tuple[Values, str]:
        """Values repeat, so that token ids and masks stay valid. The same change gives the same feeds."""
        if (key := (tuple(axes), more)) in self._resized:
            return self._resized[key]
        arrays: dict[str, np.ndarray] = {}
        for name, axis in axes:
            array = arrays[name] if name in arrays else self.feeds[name].read()
            widths = [(0, 0)] * array.ndim
            widths[axis] = (0, more)
            arrays[name] = np.pad(array, widths, "wrap" if array.shape[axis] else "constant")
        self._resized[key] = (
            self._with(arrays),
            some([has_shape(n, one.shape) for n, one in arrays.items()], 2),
        )
        return self._resized[key]

    def _with(self, arrays: dict[str, np.ndarray]) -> Values:
        return {**self.feeds, **self.runs.workspace.store(arrays)}

    def _example(self, feeds: Values, change: str = "") -> Example | None:
        outcome = self.runs.on_reference(self.model, feeds)
        if outcome.failure:
            return None
        return Example(feeds, {} if graph_of(self.model, feeds).random else outcome.values, change)
