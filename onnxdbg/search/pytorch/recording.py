"""One run of a PyTorch module: each operation with the values on both sides of it, and a few of them run again."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import linecache
import math
import os
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.store import Stored, append_value, numpy_dtype
from onnxdbg.graph.source import Frame, short_path
from onnxdbg.measure.distance import measure

_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_GENERATED = "<eval_with_key>"  # the code that torch.fx writes for a graph
# These return their argument's values, and an exported program may leave them out or put them in.
_COPIES = frozenset({"alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy"})


@dataclass(eq=False)
class TorchValue:
    """What one tensor held at one moment."""

    stored: Stored | None  # None for a weight, which `held` has, and for what numpy cannot hold
    call: AtenCall | None = None
    held: torch.Tensor | None = None
    # For a tensor that was changed through one of its views: what it held before, and the calls that changed it.
    previous: TorchValue | None = None
    writes: list[AtenCall] = field(default_factory=list)


@dataclass(eq=False)
class AtenCall:
    """One ATen operation. In `args` and `kwargs` a TorchValue stands for each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: str
    stack: tuple[Frame, ...]  # innermost first, without torch's own
    number: int
    outputs: list[TorchValue] = field(default_factory=list)
    random: bool = False

    @property
    def name(self) -> str:
        """Such as `add`, for `aten.add_.Tensor` too."""
        return plain_name(str(self.op))

    @property
    def frame(self) -> Frame | None:
        return self.stack[0] if self.stack else None

    def is_under(self, file: str | None, line: int | None) -> bool:
        """The exporter keeps only the frames of forward(), so its line may be a caller's of the innermost one."""
        return any((frame.file, frame.line) == (file, line) for frame in self.stack)

    @property
    def trains(self) -> bool:
        """Whether it drops values at random or updates running statistics, as in training mode."""
        slots = (slot.name for slot in self.op._schema.arguments)
        given = dict(zip(slots, self.args, strict=False)) | self.kwargs
        updates = given.get("running_mean") is not None and (
            given.get("training") or given.get("use_input_stats")
        )
        return bool(updates or (self.random and "dropout" in self.name))

    @property
    def inputs(self) -> list[TorchValue]:
        return [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, TorchValue)]


@dataclass(eq=False)
class ModuleCall:
    """One call of a submodule, or of the module itself."""

    name: str
    parent: ModuleCall | None
    inputs: list[TorchValue]  # the positional ones
    outputs: list[TorchValue] = field(default_factory=list)


@dataclass
class Recording:
    """One run of the module."""

    calls: list[AtenCall]
    modules: list[ModuleCall]  # in the order in which they began
    names: dict[str, str]  # each path to a submodule -> the first, which calls use
    inputs: dict[str, TorchValue]  # by the names of the ONNX inputs
    outputs: list[
        tuple[str | None, TorchValue | None]
    ]  # with its key, if it has one; None stands for a number
    numbers: list[Any]


def calls_behind(value: TorchValue, stops: Collection[TorchValue]) -> list[AtenCall]:
    """The calls that lead from `stops` to the value, in order."""
    calls: set[AtenCall] = set()
    seen, pending = {value}, [value]
    while pending:
        current = pending.pop()
        made = [current.call] if current.call else current.writes
        calls.update(made)
        for source in (current.previous, *(each for call in made for each in call.inputs)):
            if source and source not in seen and source not in stops:
                seen.add(source)
                pending.append(source)
    return sorted(calls, key=lambda call: call.number)


def plain_name(op: str) -> str:
    return op.removeprefix("torch.ops.").split(".")[1].rstrip("_") if "." in op else op


def record(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], fed: Mapping[str, Any], file: Path
) -> Recording:
    """The run is in evaluation mode, and leaves the module as it was. `fed` names the tensors among the arguments."""
    failure = None
    # Some modules do not run in inference mode, or while watched. Their boundaries can still be seen.
    for watch_operations in (True, False):
        copies = {id(tensor): tensor.clone() for tensor in fed.values() if isinstance(tensor, torch.Tensor)}
        given = pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))  # noqa: B023
        with file.open("wb") as stream:
            recorder = _Recorder(module, stream)
            try:
                with _restored(module), recorder.watching(watch_operations):
                    inputs = {
                        n: recorder.value(copies[id(t)], keep=True) for n, t in fed.items() if id(t) in copies
                    }
                    leaves = flatten(module(*given[0], **given[1]))
                    outputs = [
                        (key, recorder.value(leaf, keep=True) if isinstance(leaf, torch.Tensor) else None)
                        for key, leaf in leaves
                    ]
            except (OSError, MemoryError, ResourceError):
                raise
            except Exception as error:
                failure = error
                continue
        numbers = [leaf for _, leaf in leaves if not isinstance(leaf, torch.Tensor)]
        return Recording(recorder.calls, recorder.modules, recorder.paths, inputs, outputs, numbers)
    raise OnnxdbgError(
        f"The PyTorch module fails on these inputs: {type(failure).__name__}: {failure}\n"
        "Pass the inputs as you would call it: a tuple of arguments, or a dict by the names in its forward()."
    ) from failure


def flatten(value: Any, key: str | None = None) -> list[tuple[str | None, Any]]:
    """The tensors and numbers in nested outputs, in the exporters' order, each with the key that holds it."""
    if isinstance(value, (torch.Tensor, bool, int, float)):
        return [(key, value)]
    if isinstance(value, Mapping):
        return [leaf for name, item in value.items() for leaf in flatten(item, str(name))]
    if dataclasses.is_dataclass(value):
        return flatten({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    items = value if isinstance(value, (list, tuple)) else pytree.tree_leaves(value)
    return [leaf for item in items if item is not value for leaf in flatten(item)]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():  # as the exporter lays it out
        tensor = torch.view_as_real(tensor)
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        bits = tensor.contiguous().view(torch.int16 if tensor.element_size() == 2 else torch.int8)
        return bits.numpy().view(numpy_dtype(str(tensor.dtype).removeprefix("torch.")))
    return tensor.numpy()


def to_torch(array: np.ndarray) -> torch.Tensor:
    if array.dtype.isbuiltin == 2:  # a type that numpy itself lacks
        bits = array.view(np.int16 if array.itemsize == 2 else np.int8)
        return torch.from_numpy(bits.copy()).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array.copy())


@contextlib.contextmanager
def _restored(module: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode, and afterwards every attribute as it was: a forward() may count its calls or fill a cache."""
    attributes = [(each, dict(vars(each))) for each in module.modules()]
    containers = [
        (item, copy.copy(item))
        for _, saved in attributes
        for item in saved.values()
        if isinstance(item, (dict, list, set))
    ]
    training = [(each, each.training) for each in module.modules()]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        for each, _ in training:
            each.training = False
        torch.backends.mha.set_fastpath_enabled(False)  # one opaque kernel, which no export uses
        with (
            torch.random.fork_rng(devices=[]),
            torch.compiler.set_stance("force_eager"),
            torch.jit.optimized_execution(False),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for each, saved in attributes:
            vars(each).clear()
            vars(each).update(saved)
        for container, content in containers:
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)
        for each, was in training:
            each.training = was


class _Recorder(TorchDispatchMode):
    """In inference mode it sees operations whole, such as `linear`, as the exporter does."""

    supports_higher_order_operators = True

    def __init__(self, module: torch.nn.Module, stream: BinaryIO) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []
        self.modules: list[ModuleCall] = []
        self._names = {id(each): name for name, each in module.named_modules()}
        self.paths = {
            name: self._names[id(each)] for name, each in module.named_modules(remove_duplicate=False)
        }
        self._stream = stream
        self._open: list[ModuleCall] = []
        self._busy = self._sees_writes = False
        self._values = (
            torch.utils.weak.WeakIdKeyDictionary()
        )  # tensor -> its Value, and the writes seen by then
        self._writes: dict[int, list[AtenCall]] = {}  # by storage
        self._written: list[torch.Tensor] = []  # kept alive, so that no other storage takes their address
        state = [*module.parameters(), *module.buffers()]
        state += [v for each in module.modules() for v in vars(each).values() if isinstance(v, torch.Tensor)]
        self._state = {_storage(tensor) for tensor in state} - {0}
        self._buffers = list(module.buffers())
        self._undo: list[tuple[torch.Tensor, torch.Tensor]] = []

    @contextlib.contextmanager
    def watching(self, operations: bool) -> Iterator[None]:
        self._sees_writes = operations
        # All buffers, since batch_norm does not declare that it writes its running statistics.
        self._undo = [(buffer, buffer.detach().clone()) for buffer in self._buffers]
        try:
            with (
                register_module_forward_pre_hook(self._enter),
                register_module_forward_hook(self._leave, always_call=True),
                torch.inference_mode() if operations else torch.no_grad(),
                self if operations else contextlib.nullcontext(),
            ):
                yield
        finally:
            with torch.inference_mode():
                for tensor, content in reversed(self._undo):
                    if tensor.layout != torch.strided or not torch.equal(tensor, content):
                        tensor.copy_(content)

    def value(self, tensor: torch.Tensor, *, keep: bool = False) -> TorchValue:
        """With `keep`, even a weight is stored."""
        with self._unwatched():
            known, seen = self._values.get(tensor, (None, 0))
            writes = self._writes.get(_storage(tensor), [])
            if (
                known is None
                or seen < len(writes)
                or (keep and known.stored is None)
                or not self._sees_writes
            ):
                previous, known = known, self._new(tensor, None, keep=keep)
                if self._sees_writes:
                    known.previous, known.writes = previous, writes[seen:]
        return known

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._busy or not hasattr(op, "_schema"):  # control flow has none, and its results count as given
            return op(*args, **kwargs)
        positional, named = pytree.tree_map_only(torch.Tensor, self.value, (args, kwargs))
        module = self._open[-1].name if self._open else ""
        call = AtenCall(op, positional, named, module, _user_stack(), len(self.calls))
        written = _written(op, args, kwargs)
        self._undo += [(tensor, tensor.clone()) for tensor in written if _storage(tensor) in self._state]
        seed = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **kwargs)
        call.random = seed is not None and not torch.equal(seed, torch.get_rng_state())
        if "empty" in call.name and isinstance(result, torch.Tensor):
            result.zero_()  # as the export does; what it holds is arbitrary
        for tensor in written:
            self._writes.setdefault(_storage(tensor), []).append(call)
            self._written.append(tensor)
        outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        returns_argument = len(outputs) == 1 and args and outputs[0] is args[0] and not op._schema.is_mutable
        if returns_argument or call.name in _COPIES:
            self._values[outputs[0]] = call.inputs[0], len(self._writes.get(_storage(outputs[0]), []))
        else:
            call.outputs = [self._new(tensor, call) for tensor in outputs]
            self.calls.append(call)
        return result

    def _new(self, tensor: torch.Tensor, call: AtenCall | None, *, keep: bool = False) -> TorchValue:
        storage = _storage(tensor)
        value = TorchValue(None, call)
        if storage in self._state and storage not in self._writes and not keep:
            value.held = tensor
        else:
            with contextlib.suppress(TypeError, RuntimeError):  # sparse, nested or quantized
                value.stored = append_value(self._stream, self._stream.name, to_numpy(tensor))
        self._values[tensor] = value, len(self._writes.get(storage, []))
        return value

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        was, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was

    def _tensors(self, nested: Any) -> list[TorchValue]:
        return [self.value(leaf) for _, leaf in flatten(nested) if isinstance(leaf, torch.Tensor)]

    def _enter(self, module: torch.nn.Module, args: Any) -> None:
        if id(module) in self._names and not torch.compiler.is_compiling():
            parent = self._open[-1] if self._open else None
            self._open.append(ModuleCall(self._names[id(module)], parent, self._tensors(args)))
            self.modules.append(self._open[-1])

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if id(module) in self._names and not torch.compiler.is_compiling():
            self._open.pop().outputs = self._tensors(output)


def _storage(tensor: torch.Tensor) -> int:
    return (
        tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and not tensor.is_nested else 0
    )


def _written(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    if not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    slots = op._schema.arguments
    given = {slot.name: value for slot, value in zip(slots, args, strict=False)} | dict(kwargs)
    changed = [given.get(slot.name) for slot in slots if slot.alias_info and slot.alias_info.is_write]
    return [leaf for leaf in pytree.tree_leaves(changed) if isinstance(leaf, torch.Tensor)]


def _user_stack() -> tuple[Frame, ...]:
    stack = []
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is record.__code__:
            break
        if (file := frame.f_code.co_filename) != __file__ and not file.startswith(
            (_TORCH_FOLDER, _GENERATED)
        ):
            stack.append(_frame(file, line))
    return tuple(stack)


def _frame(file: str, line: int) -> Frame:
    return Frame(short_path(file), line, linecache.getline(file, line).strip() or None)


class Replay(torch.nn.Module):
    """Recorded calls as a module. It takes those of `sources` that they read, and returns each of `results`."""

    def __init__(
        self, calls: Sequence[AtenCall], sources: Collection[TorchValue], results: Sequence[TorchValue]
    ) -> None:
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
                TorchValue, lambda v: held[_first(v, held)], (call.args, call.kwargs)
            )
            outputs = [leaf for leaf in pytree.tree_leaves(call.op(*args, **kwargs)) if torch.is_tensor(leaf)]
            for value, tensor in zip(call.outputs, outputs, strict=True):
                held[value], kept[value] = tensor, tensor.clone() if writes else tensor
        return tuple(kept[value] if value in kept else held[_first(value, held)] for value in self.results)


def movement(
    calls: Sequence[AtenCall], sources: Collection[TorchValue], result: TorchValue, step: float
) -> float:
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


def _first(value: TorchValue, among: Collection[TorchValue]) -> TorchValue:
    """A tensor that was changed through a view is the same object as before."""
    while value not in among and value.previous:
        value = value.previous
    return value


def _tensor(value: TorchValue) -> torch.Tensor:
    if value.stored:
        return to_torch(value.stored.read())
    if value.held is None:
        raise RuntimeError("the tensor was not recorded")
    return value.held.detach().cpu().clone()
