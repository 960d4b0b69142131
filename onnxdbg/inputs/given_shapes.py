"""`shapes=`: the sizes that a user gives for dynamic dimensions, by input or by the dimension's name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.phrases import some
from onnxdbg.inputs.signature import Input, type_text

EXAMPLE = 'such as {"input_ids": (2, 16)} or {"batch": 2} (--shape input_ids=2x16, --shape batch=2)'


@dataclass
class GivenShapes:
    """What `shapes=` said, checked against the model."""

    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    symbols: dict[str, int] = field(default_factory=dict)  # named as such
    implied: dict[str, int] = field(default_factory=dict)  # by the shape of an input that has the symbol

    def stated(self, value: Input, axis: int) -> int | None:
        """The size that was given for this very input or for its dimension."""
        if value.name in self.inputs:
            return self.inputs[value.name][axis]
        return self.symbols.get(str((value.dims or ())[axis]))

    def size(self, value: Input, axis: int) -> int | None:
        stated = self.stated(value, axis)
        return self.implied.get(str((value.dims or ())[axis])) if stated is None else stated

    def applied(self, value: Input) -> Input:
        """The input with every size that is known from here filled in."""
        if value.name in self.inputs or value.dims is None:
            return replace(value, dims=self.inputs.get(value.name))
        sizes = [None if isinstance(d, int) else self.size(value, axis) for axis, d in enumerate(value.dims)]
        return replace(
            value, dims=tuple(d if s is None else s for d, s in zip(value.dims, sizes, strict=True))
        )

    def check(self, value: Input, array: Any) -> None:
        """Refuse an array that was passed in with another shape, rather than ignore either."""
        if not isinstance(array, np.ndarray):
            return
        axes = range(len(value.dims or ()))
        if self.inputs.get(value.name, array.shape) != array.shape or any(
            self.stated(value, axis) not in (None, array.shape[axis]) for axis in axes
        ):
            raise OnnxdbgError(
                f"Input {value.name!r}: shapes= asks for {self.applied(value)}, but "
                f"{type_text(array.dtype, array.shape)} was passed in. shapes= (--shape) is for generated inputs "
                "and files with no header, so leave out one of the two."
            )


def read_shapes(shapes: Any, declared: Sequence[Input]) -> list[GivenShapes]:
    """One for each sample that is asked for. Lists of sizes go together, place by place."""
    if not isinstance(shapes := {} if shapes is None else shapes, Mapping):
        raise OnnxdbgError(f"shapes must be a dict by input or by dimension, {EXAMPLE}.")
    lists = {name: list(sizes) for name, sizes in shapes.items() if _is_list(name, sizes, declared)}
    if len(lengths := {len(sizes) for sizes in lists.values()} - {1}) > 1 or 0 in lengths:
        counts = some([f"{name!r} has {len(sizes)}" for name, sizes in lists.items()])
        raise OnnxdbgError(
            f"shapes: a list gives one size for each sample, but {counts}. Give lists of one length, and none empty."
        )
    return [
        _read_one({**shapes, **{name: sizes[at % len(sizes)] for name, sizes in lists.items()}}, declared)
        for at in range(max(lengths, default=1))
    ]


def _is_list(name: str, sizes: Any, declared: Sequence[Input]) -> bool:
    """Numbers for an input are its shape, so an input's list holds shapes."""
    if not isinstance(sizes, (list, tuple, range)) and not (isinstance(sizes, np.ndarray) and sizes.ndim):
        return False
    if any(value.name == name for value in declared):
        return len(sizes) > 0 and all(isinstance(each, (list, tuple, np.ndarray)) for each in sizes)
    return True


def _read_one(shapes: Mapping[str, Any], declared: Sequence[Input]) -> GivenShapes:
    given = GivenShapes()
    inputs = {value.name: value for value in declared}
    symbols = list(dict.fromkeys(dim for v in declared for dim in v.dims or () if isinstance(dim, str)))
    for name, sizes in shapes.items():
        is_one = isinstance(sizes, Integral)
        if name in symbols and (is_one or name not in inputs):
            if not is_one:
                raise OnnxdbgError(
                    f"shapes: {name!r} is a dimension, so it takes one number or a list of them, not {sizes!r}."
                )
            (given.symbols[name],) = _sizes(name, [sizes])
        elif name in inputs:
            given.inputs[name] = _fitted(inputs[name], _sizes(name, [sizes] if is_one else sizes))
        else:
            named = f"Its named dimensions are {some(symbols, 8)}" if symbols else "It has no named dimension"
            raise OnnxdbgError(
                f"shapes: the model has no input or dimension {name!r}. "
                f"It takes {some([f'{value.name} {value}' for value in declared], 8) or 'no inputs'}. {named}."
            )
    for name, shape in given.inputs.items():
        for dim, size in zip(inputs[name].dims or (), shape, strict=False):
            if isinstance(dim, str):
                given.implied.setdefault(dim, size)
                if given.symbols.get(dim, size) != size:
                    raise OnnxdbgError(
                        f"shapes gives {dim!r} as {given.symbols[dim]}, but as {size} in {name!r}. Keep one of them."
                    )
    return given


def _sizes(name: str, sizes: Any) -> tuple[int, ...]:
    items: list[Any] = list(sizes) if isinstance(sizes, (list, tuple)) or np.ndim(sizes) == 1 else [None]
    if not all(
        isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0 for size in items
    ):
        raise OnnxdbgError(
            f"shapes: {name!r} takes whole numbers of 0 or more, not {sizes!r}. Give sizes {EXAMPLE}."
        )
    return tuple(map(int, items))


def _fitted(value: Input, shape: tuple[int, ...]) -> tuple[int, ...]:
    dims = shape if value.dims is None else value.dims
    if len(dims) != len(shape) or any(
        isinstance(d, int) and d != s for d, s in zip(dims, shape, strict=True)
    ):
        raise OnnxdbgError(
            f"shapes: the input {value.name!r} is {value}, which {list(shape)} does not fit. "
            "Give a size for every axis, and keep those that the model fixes."
        )
    return shape
