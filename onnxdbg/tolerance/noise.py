"""Whether rounding explains the difference of a group. Each rule gives its reason, or None."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from onnxdbg.base.records import Difference, Limit
from onnxdbg.base.thresholds import (
    GROUP_DRAWS,
    KERNEL_NOISE,
    MOST_GROUP_DRAWS,
    NOISE_MARGIN,
    REDUCED_KERNEL_NOISE,
    SMALLEST_MASK,
    SPREAD_FACTOR,
    WIDEST_USEFUL_BOUND,
)
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.subgraphs import SubgraphRun
from onnxdbg.graph import ops
from onnxdbg.graph.edit import Editor, rename_writes
from onnxdbg.graph.index import Graph, Origin
from onnxdbg.graph.model import Model
from onnxdbg.measure.distance import measure
from onnxdbg.measure.precision import Precision, is_real_float
from onnxdbg.tolerance.error_bound import error_bound, offset_bound
from onnxdbg.tolerance.mismatch import gap
from onnxdbg.tolerance.rounding import is_round

FIRST_OPSET = 7  # Sin, and broadcasting
if TYPE_CHECKING:
    from onnxdbg.tolerance.groups import GroupMismatch

MOST_PERTURBED = 1000
PERTURBED_TYPES = ("float16", "float32", "float64")


def within_error_bound(group: GroupMismatch) -> str | None:
    if _limit(group).allows(_measurable(group)):
        return "it is within the error bound of its nodes"
    return None


def within_noise(group: GroupMismatch) -> str | None:
    """Whether the reference moves as far when every node of the group rounds a little differently."""
    difference, trace, nodes = _measurable(group), group.trace, group.run.nodes
    if difference is None:
        return None
    # One draw that flips a comparison must not excuse everything, so as a rule most must agree.
    needed, most = (1, MOST_GROUP_DRAWS) if group.criteria.any_draw else (GROUP_DRAWS // 2 + 1, GROUP_DRAWS)
    steps = (
        max(1, trace.limit(nodes).l2 / trace.precision(nodes).rounding) if group.criteria.whole_limit else 1
    )
    limit, margin, excusing = _limit(group), NOISE_MARGIN * steps, 0
    spread = _gross_spread(group)
    for draw in range(most):
        noise, moved = _effect(trace, group.run, draw).get(group.tensor.name, (None, 0))
        if noise and spread <= SPREAD_FACTOR * moved and difference.unequal:
            excusing += difference.l2 <= margin * noise.l2
        elif noise and spread <= SPREAD_FACTOR * moved:
            excusing += (
                difference.l2 <= limit.l2 + margin * noise.l2
                and difference.peak <= limit.peak + margin * noise.peak
            )
        if excusing >= needed or excusing + most - draw - 1 < needed:
            break
    return "rounding adds up as far on the reference" if excusing >= needed else None


def _gross_spread(group: GroupMismatch) -> int:
    """How many elements are far off, if many are. Noise that flips one element must not excuse all the others."""
    tensor = group.tensor
    is_codes = tensor.expected_dtype in ("int8", "uint8", "int16", "uint16")
    if group.criteria.whole_limit or is_codes or (tensor.error or 0) <= WIDEST_USEFUL_BOUND:
        return 0
    count = _count_moved(tensor.expected, tensor.actual, WIDEST_USEFUL_BOUND)
    return count if count > WIDEST_USEFUL_BOUND * math.prod(tensor.expected_shape or ()) else 0


def _count_moved(expected: object, actual: object, share: float) -> int:
    """The elements that differ; for floats, by more than this share of the typical one."""
    if (
        not isinstance(expected, np.ndarray)
        or not isinstance(actual, np.ndarray)
        or expected.shape != actual.shape
    ):
        return 0
    if not is_real_float(expected.dtype) or not expected.size:
        return int(np.count_nonzero(expected != actual))
    with np.errstate(all="ignore"):
        return int(
            np.count_nonzero(
                gap(expected, actual) > share * np.nanmedian(np.abs(expected.astype(np.float64)))
            )
        )


def _measurable(group: GroupMismatch) -> Difference | None:
    difference = group.tensor.difference
    # The least noise changes every number that was turned into text, so it would excuse anything there.
    return (
        None
        if difference is None or difference.nonfinite or group.tensor.expected_dtype == "string"
        else difference
    )


def _limit(group: GroupMismatch) -> Limit:
    trace, run, name = group.trace, group.run, group.tensor.name
    if trace.session.tolerance is not None:
        return trace.limit(run.nodes)
    if (key := f"bound {name}") not in run.memo:
        ordinary, offset = error_bound(trace, group.nodes)[0], offset_bound(trace, group.nodes, {})
        run.memo[key] = offset if ordinary.l2 < offset.l2 <= WIDEST_USEFUL_BOUND else ordinary
    return run.memo[key]


def _effect(trace: ReferenceTrace, run: SubgraphRun, draw: int) -> dict[str, tuple[Difference | None, int]]:
    """How far one draw of noise moves each output, and how many of its elements."""
    if (key := f"noise {draw}") not in run.memo:
        run.memo[key] = {}
        noises = _noises(trace, trace.graph.all_writes(run.nodes))
        if noises and trace.graph.opset >= FIRST_OPSET:
            subgraph = trace.cutter.cut(
                run.nodes, [n for n in run.outputs if n in trace.graph.producer], static=True
            )
            outcome = trace.session.reference.run(
                perturb_floats(subgraph.model, noises, draw), subgraph.feeds
            )
            for name, value in outcome.values.items():
                expected, noisy = trace.array(name), value.read()
                run.memo[key][name] = (
                    measure(expected, noisy),
                    _count_moved(expected, noisy, WIDEST_USEFUL_BOUND / NOISE_MARGIN),
                )
            outcome.discard()
    return run.memo[key]


def rounded_outputs(trace: ReferenceTrace, precision: Precision) -> list[dict[str, Any]]:
    """A few draws of the reference's final outputs, when its inputs and all its nodes round to `precision`."""
    graph, session = trace.graph, trace.session
    if graph.random or graph.opset < FIRST_OPSET:
        return []
    noises = _noises(replace(trace, fixed_precision=precision), graph.all_writes(range(len(graph))))
    floats = {name: value.read() for name, value in trace.feeds.items() if value.dtype in PERTURBED_TYPES}
    with np.errstate(over="ignore"):
        feeds = {**trace.feeds, **session.workspace.store({n: precision.round(v) for n, v in floats.items()})}
    runs = (session.reference.run(perturb_floats(graph.model, noises, n), feeds) for n in range(GROUP_DRAWS))
    return [{name: value.read() for name, value in run.values.items()} for run in runs]


def noisy_values(run: SubgraphRun, name: str, margin: float) -> Iterator[np.ndarray]:
    """A few draws of one output on the reference, with noise that reaches its smallest values too.

    The caller allows `margin` times their effect, so what a node may get wrong outright is divided by that.
    """
    trace, graph = run.trace, run.trace.graph
    noises = _noises(trace, graph.all_writes(run.nodes)) if graph.opset >= FIRST_OPSET else {}
    for written, noise in noises.items():
        at = graph.producer[written]
        precision, bound = trace.precision([at]), error_bound(trace, [at])[0].l2
        floor = (
            2 * precision.rounding if graph.ops[at] in ops.APPROXIMATED | ops.MULTI_STEP else precision.tiny
        )
        floor += bound * noise.typical if bound > precision.l2 else 0
        noises[written] = replace(noise, absolute=max(noise.absolute, 2 * floor / margin))
    subgraph, precision = trace.cutter.cut(run.nodes, [name], static=True), trace.precision(run.nodes)
    floats = {n: value.read() for n, value in subgraph.feeds.items() if value.dtype in PERTURBED_TYPES}
    for draw in range(GROUP_DRAWS):
        random = np.random.default_rng(draw)
        moved = {
            n: (v * (1 + precision.rounding * random.uniform(-1, 1, v.shape) * (v != np.rint(v)))).astype(
                v.dtype
            )
            for n, v in floats.items()
        }
        feeds = subgraph.feeds | trace.session.workspace.store(moved)
        outcome = trace.session.reference.run(perturb_floats(subgraph.model, noises, draw), feeds)
        yield from (value.read() for value in outcome.values.values())


def _noises(trace: ReferenceTrace, names: list[str]) -> dict[str, Noise]:
    """In a large graph a sample of the tensors is moved further, since independent errors add up as squares."""
    known = trace.memo.setdefault("noises", {})
    known.update({name: _noise(trace, name) for name in names if name not in known})
    noises = {name: noise for name in names if (noise := known[name])}
    stride = math.ceil(len(noises) / MOST_PERTURBED)
    return {
        name: replace(noise, relative=noise.relative * math.sqrt(stride))
        for at, (name, noise) in enumerate(noises.items())
        if noise.absolute or at % stride == 0
    }


def _ends_a_kernel(graph: Graph, at: int) -> bool:
    """Whether the node is a QuantizeLinear that a target may fuse into an integer kernel.

    Two quantize and dequantize pairs in a row do not count: the rule `merged_quantization` judges those.
    """
    if graph.ops[at] != "QuantizeLinear" or any(
        graph.ops[p] == "DequantizeLinear" for p in graph.parents(at)
    ):
        return False
    return all(
        graph.ops[after] != "QuantizeLinear" for pair in graph.children(at) for after in graph.children(pair)
    )


def _noise(trace: ReferenceTrace, name: str) -> Noise | None:
    graph, stored = trace.graph, trace.expected[name]
    if graph.origin[name] != Origin.DATA or stored.dtype not in PERTURBED_TYPES or not stored.size:
        return None
    at = graph.producer[name]
    quantizers = [graph.nodes[q] for q in graph.consumers.get(name, ()) if _ends_a_kernel(graph, q)]
    if graph.ops[at] in ops.KEEPS_MAGNITUDES and graph.parents(at) and not quantizers:
        return None
    values, precision = stored.read(), trace.precision([at])
    magnitudes = np.abs(values)
    if not np.isfinite(values).all() or (stored.dtype != "float16" and is_round(values, precision).all()):
        return None
    if values.min() <= -SMALLEST_MASK and magnitudes.max() >= 0.5 * np.finfo(values.dtype).max:
        return None
    # An integer kernel that takes the place of a quantization rounds some values to the next step.
    step = max(
        (float(np.max(trace.array(q.input[1]))) for q in quantizers if q.input[0] == name), default=0.0
    )
    return Noise(
        stored.dtype,
        max(float(magnitudes.mean(dtype=np.float64)), 1e-30),
        precision.rounding,
        step * (REDUCED_KERNEL_NOISE if precision.reduced else KERNEL_NOISE),
    )


@dataclass(frozen=True)
class Noise:
    """How much is added to one tensor."""

    dtype: str
    typical: float  # the tensor's typical magnitude
    relative: float
    absolute: float = 0.0


def perturb_floats(model: Model, noises: Mapping[str, Noise], draw: int) -> Model:
    """The noise is a function of the value, so that ties stay ties and no shape has to be known."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    graph = proto.graph
    del graph.node[:]
    random = np.random.default_rng(draw)
    editor = Editor(graph, {name for node in model.proto.graph.node for name in (node.name, *node.output)})
    for node in model.proto.graph.node:
        graph.node.append(node)
        exact = {name: editor.fresh(f"{name}~exact") for name in node.output if name in noises}
        rename_writes(graph.node[-1:], exact)
        for name in exact:
            _add_noise(editor, exact[name], name, noises[name], random.uniform(1e3, 3e3))
    return Model(proto, model.weights)


def _add_noise(editor: Editor, exact: str, name: str, noise: Noise, frequency: float) -> None:
    wide = np.dtype("float64" if noise.dtype == "float64" else "float32")

    def by(op: str, source: str, number: float) -> str:
        return editor.add(op, source, editor.constant(np.array(number, wide)))

    if noise.dtype != wide.name:
        exact = editor.add("Cast", exact, to=onnx.TensorProto.FLOAT)
    wave, size = (
        editor.add("Sin", by("Mul", exact, frequency / noise.typical)),
        by("Mul", exact, noise.relative),
    )
    added = editor.add("Mul", wave, by("Add", size, noise.absolute) if noise.absolute else size)
    if noise.dtype == wide.name:
        editor.add("Add", exact, added, output=name)
    else:
        editor.add("Cast", editor.add("Add", exact, added), output=name, to=onnx.TensorProto.FLOAT16)
