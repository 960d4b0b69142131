"""Runs a few recorded operations again in PyTorch, without the module."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch
from torch.utils import _pytree as pytree

from onnxdbg.measure.distance import measure
from onnxdbg.search.pytorch.recording import Call, Value, to_numpy, to_torch


class Replay(torch.nn.Module):
    """Recorded calls as a module. It takes those of `sources` that they read, and returns each of `results`."""

    def __init__(self, calls: Sequence[Call], sources: Collection[Value], results: Sequence[Value]) -> None:
        super().__init__()
        self.calls, self.results = calls, results
        made = {value for call in calls for value in call.outputs}
        read = dict.fromkeys(_first(value, {*sources, *made}) for call in calls for value in call.inputs)
        self.inputs = [value for value in read if value in sources]
        self.constants = [value for value in read if value not in made and value not in sources]
        for at, value in enumerate(self.constants):
            self.register_buffer(f"constant_{at}", _tensor(value))
        self.eval()

    def arguments(self) -> tuple[torch.Tensor, ...]:
        """As they were recorded."""
        return tuple(map(_tensor, self.inputs))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        held = {value: getattr(self, f"constant_{at}") for at, value in enumerate(self.constants)}
        held |= dict(zip(self.inputs, tensors, strict=True))
        if writes := any(call.op._schema.is_mutable for call in self.calls):
            held = {value: tensor.clone() for value, tensor in held.items()}
        kept = {}
        for call in self.calls:
            args, kwargs = pytree.tree_map_only(
                Value, lambda v: held[_first(v, held)], (call.args, call.kwargs)
            )
            outputs = [leaf for leaf in pytree.tree_leaves(call.op(*args, **kwargs)) if torch.is_tensor(leaf)]
            for value, tensor in zip(call.outputs, outputs, strict=True):
                held[value], kept[value] = tensor, tensor.clone() if writes else tensor
        return tuple(kept[value] if value in kept else held[_first(value, held)] for value in self.results)


def movement(calls: Sequence[Call], sources: Collection[Value], result: Value, step: float) -> float:
    """The relative L2 distance that a result moves when its inputs are rounded differently; infinite if unknown."""
    generator = torch.Generator().manual_seed(0)

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        noise = step * torch.randn(tensor.shape, generator=generator)
        return (tensor * (1 + noise)).to(tensor.dtype) if tensor.is_floating_point() else tensor

    try:
        replay = Replay(calls, sources, [result])
        (again,) = replay(*map(moved, replay.arguments()))
    except (RuntimeError, KeyError):  # they need more than was recorded, or their device
        return math.inf
    difference = measure(result.stored and result.stored.read(), to_numpy(again))
    return difference.l2 if difference and not difference.nonfinite else math.inf


def _first(value: Value, among: Collection[Value]) -> Value:
    """A tensor that was changed through a view is the same object as before."""
    while value not in among and value.previous:
        value = value.previous
    return value


def _tensor(value: Value) -> torch.Tensor:
    if value.stored:
        return to_torch(value.stored.read())
    if value.held is None:
        raise RuntimeError("the tensor was not recorded")
    return value.held.detach().cpu().clone()
