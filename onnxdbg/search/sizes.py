"""Dynamic shapes: which axes the samples vary, which faults need them, and what that leaves of a match."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxdbg.base.errors import OnnxdbgError, ResourceError
from onnxdbg.base.phrases import some
from onnxdbg.base.records import Finding, Shape
from onnxdbg.base.status import FAILURES, WRONG_OUTPUT
from onnxdbg.base.store import Stored
from onnxdbg.engine.cases import RunnableCase
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.session import Session
from onnxdbg.graph.model import Model, varying_inputs
from onnxdbg.graph.types import is_array
from onnxdbg.inputs.signature import signature
from onnxdbg.targets.prepare import fix_shapes, forget_symbols
from onnxdbg.worker.runner import OutOfTimeError, Runner
from onnxdbg.worker.target import Target

Feeds = Mapping[str, Stored]
Shapes = Mapping[str, Shape]


def varied_samples(samples: Sequence[Feeds]) -> list[Feeds]:
    """A few samples that show all that varies, and which axes vary apart. None if all have the same shapes."""
    distinct = list({tuple(shapes_of(feeds).items()): feeds for feeds in reversed(samples)}.values())[::-1]

    def patterns(some: Sequence[Feeds]) -> tuple[int, int]:
        varied = [
            sizes
            for axes in _sizes(list(map(shapes_of, some))).values()
            for sizes in axes
            if len(set(sizes)) > 1
        ]
        return len(varied), len(set(varied))

    chosen = distinct[:1]
    for feeds in distinct[1:]:
        if patterns([*chosen, feeds]) > patterns(chosen):
            chosen.append(feeds)
    # A strided tensor may be as long for two inputs as for their neighbours, so take in the extremes.
    extremes = (pick(distinct, key=lambda feeds: sum(v.size for v in feeds.values())) for pick in (min, max))
    return [*chosen, *(feeds for feeds in extremes if feeds not in chosen)] if len(chosen) > 1 else []


def mark_varying(session: Session, model: Model, samples: Sequence[Feeds]) -> Model:
    """`with_varying_axes`, for a target that has a use for that."""
    if session.target is session.reference or is_converted_for_each_size(session.target.target):
        return model
    return with_varying_axes(session, model, samples)


def with_varying_axes(session: Session, model: Model, samples: Sequence[Feeds]) -> Model:
    """The model with the record of `graph.model.varying`. Axes that agree on every sample share a symbol."""
    if not samples:
        return model
    try:
        with session.unrecorded():
            seen = [shapes_of(run_reference(session, model, feeds).expected) for feeds in samples]
    except ResourceError:
        raise
    except OnnxdbgError:  # the search says why
        seen = list(map(shapes_of, samples))
    sizes, symbols = _sizes(seen), dict[tuple[int, ...], str]()
    for value in signature(model.proto.graph):
        for dim, each in zip(value.dims or (), sizes.get(value.name, ()), strict=False):
            if (
                isinstance(dim, str)
                and len(set(each)) > 1
                and dim.isidentifier()
                and dim not in symbols.values()
            ):
                symbols.setdefault(each, dim)

    def symbol(each: tuple[int, ...]) -> str:
        return symbols.setdefault(each, f"size_{len(symbols)}") if len(set(each)) > 1 else ""

    record = {name: list(map(symbol, axes)) for name, axes in sizes.items()}
    return model.with_varying({name: axes for name, axes in record.items() if any(axes)})


def size_limit(model: Model, samples: Sequence[Shapes], target: Target) -> str:
    """For the headline of a match: what it does not say about other sizes."""
    sizes, alike, varies = _sizes(samples), dict[str, int](), False
    for value in signature(model.proto.graph):
        for axis, each in enumerate(sizes.get(value.name, ())):
            dim = value.dims and value.dims[axis]
            if len(set(each)) > 1:
                varies = True
            elif not isinstance(dim, int):
                alike.setdefault(str(dim or f"{value.name}[{axis}]"), each[0])
    listed = some([f"{name}={size}" for name, size in alike.items()], 3)
    if not varies:
        return listed and f"checked at one size only ({listed})"
    if is_converted_for_each_size(target):
        return "converted anew for each size"
    return listed and f"checked only with {listed}"


def is_converted_for_each_size(target: Target) -> bool:
    return target.dynamic is False and target.converts_once


def with_dynamic_shapes_tried(findings: Sequence[Finding], model: Model, target: Runner) -> list[Finding]:
    """A finding says so if its minimal case is right once its sizes are fixed."""
    if not (target.target.dynamic or varying_inputs(model.proto)) or is_converted_for_each_size(
        target.target
    ):
        return list(findings)
    facts: dict[object, str] = {}
    with contextlib.suppress(OutOfTimeError):
        for finding in findings:
            if (key := finding.repeat_key or finding) not in facts:
                facts[key] = _needs_dynamic_shapes(finding, target)
    return [
        replace(one, message=f"{one.message}\n{fact}") if (fact := facts.get(one.repeat_key or one)) else one
        for one in findings
    ]


def _needs_dynamic_shapes(finding: Finding, target: Runner) -> str:
    if (
        finding.make_case is None
        or finding.kind not in (*WRONG_OUTPUT, *FAILURES)
        or finding.kind == "timeout"
    ):
        return ""
    try:
        made = finding.make_case()
    except OnnxdbgError:  # too large for one protobuf
        return ""
    if made.converted:
        return ""
    case = RunnableCase.of(made, target.workspace)
    fixed = Model(case.model.with_varying({}).with_weights())
    shapes = fix_shapes(fixed.proto, {name: value for name, value in case.feeds.items() if is_array(value)})
    forget_symbols(fixed.proto)
    if not shapes or case.run(target, fixed).kind or not case.run(target).kind:
        return ""
    sizes = some([f'"{name}" at {shape}' for name, shape in shapes.items()], 2)
    return f"It needs dynamic shapes: the target is right when it is converted with {sizes}."


def shapes_of(values: Feeds) -> dict[str, Shape]:
    return {name: value.shape for name, value in values.items() if is_array(value)}


def _sizes(samples: Sequence[Shapes]) -> dict[str, list[tuple[int, ...]]]:
    """By tensor and axis, the size on each sample. A tensor that is not always there with one rank is left out."""
    shapes = {name: [one.get(name) for one in samples] for name in samples[0]}
    return {
        name: list(zip(*filter(None, each), strict=True))
        for name, each in shapes.items()
        if all(each) and len({len(shape or ()) for shape in each}) == 1
    }
