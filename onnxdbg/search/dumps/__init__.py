"""Compares a model with tensors that were dumped elsewhere: `Recorded`, as the target or as the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import TargetInfo
from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.base.thresholds import FLOAT16_L2, MAX_ERROR, WIDEST_USEFUL_BOUND
from onnxdbg.engine.found import Found, Inspector, gather
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.results import GraphResult
from onnxdbg.engine.session import Session
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import Model
from onnxdbg.inputs.signature import signature
from onnxdbg.inputs.tensor_files import read_raw
from onnxdbg.measure.compare import mismatch
from onnxdbg.measure.parts import worst_part
from onnxdbg.measure.precision import FLOAT16
from onnxdbg.search.dumps.names import pair
from onnxdbg.search.dumps.search import DumpResults, DumpSearch
from onnxdbg.search.dumps.values import Entry, Reader, entries
from onnxdbg.search.regions.judge import RegionCheck
from onnxdbg.search.target import search_graph
from onnxdbg.targets import Recorded

__all__ = ["compare_with_dump", "dumped_inputs"]


def compare_with_dump(
    session: Session,
    model: Model,
    samples: Sequence[dict[str, Stored]],
    inspectors: Sequence[Inspector],
    dump: Recorded,
) -> Found:
    """The dump is the target if the session has none besides its reference, and else takes the reference's place."""
    if len(samples) != 1:
        raise OnnxdbgError(
            f"A dump is of one sample, but the inputs hold {len(samples)}. Give the one that was dumped."
        )
    paired = _paired(session, model, dump)
    trace = run_reference(session, model, samples[0])
    session.tell("reading the dump")
    reader = Reader(dump, trace)
    dumped = reader.read({name: entry for name, entry in paired.items() if name in trace.expected})
    trusted, info = session.target is not session.reference, TargetInfo(dump.name, "", reader.precision)
    search = DumpSearch(replace(trace, dumped_in=reader.precision), dumped, trusted=trusted)
    _check_inputs(search, paired)
    with session.reference_within_budget():
        search.run()
    results = DumpResults(search, dump)
    small = sum(_fits_16_bits(fault.check) for fault in results.faults)
    if small > len(results.faults) / 2 and reader.precision == "float32":
        session.note(
            'These errors are no larger than rounding in 16 bits. If the device computes so, give precision="float16".'
        )
    if not trusted:
        return replace(gather(session, model, [results.graph_result()], inspectors), target=info)
    result = _combine(search, results.graph_result(), search_graph(SubgraphRunner(trace), set()))
    return replace(gather(session, model, [result], inspectors), reference=info)


def _fits_16_bits(check: RegionCheck) -> bool:
    """In every part, since large values can hide that the small ones are all wrong."""
    parts = (worst_part(tensor.expected, tensor.actual, FLOAT16) for tensor in check.own.values())
    return check.error <= FLOAT16_L2 and all(error <= MAX_ERROR for _, error in filter(None, parts))


def _paired(session: Session, model: Model, dump: Recorded) -> dict[str, Entry]:
    found, graph = entries(Path(dump.path)), model.proto.graph
    paired = pair(found, graph, dump.names)
    used = set(paired.values())
    others = [
        entry.label
        for entry in found
        if entry not in used and dump.names.keys().isdisjoint((entry.label, entry.name))
    ]
    computed = [name for node in graph.node for name in node.output if name]
    if paired.keys().isdisjoint(computed):
        raise OnnxdbgError(
            f"Nothing in the dump {dump.path} is named after a tensor that the model computes. It has "
            f"{[entry.label for entry in found[:3]]}, and the model's last are {computed[-3:]}. "
            "Check that it is this model's dump, or pair them with names={file: tensor}."
        )
    session.note(
        f"The dump has {len(paired.keys() & computed):,} of the {len(computed):,} tensors that the model computes."
    )
    if others:
        listed = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if others[3:] else "")
        session.note(
            f"Left out of the dump, since no tensor has such a name: {listed}. names= can pair them."
        )
    return paired


def _check_inputs(search: DumpSearch, paired: Mapping[str, Entry]) -> None:
    trace = search.trace
    for tensor in filter(None, map(search.accumulated, trace.feeds)):
        name = tensor.name
        # The device may have rounded or quantized an input, and the replay starts from what it had.
        if (found := mismatch(tensor)) and not (
            found.kind == "values"
            and "float" in trace.dtype(name)
            and (found.tensor.error or 0) <= WIDEST_USEFUL_BOUND
        ):
            raise OnnxdbgError(
                f"The dump was made with other inputs: {paired[name].label} is not the {name!r} that was given. "
                f"{found.message} Give the device's inputs, or none if they are all in the dump."
            )


def _combine(search: DumpSearch, replayed: GraphResult, searched: GraphResult) -> GraphResult:
    """The dump judges onnxruntime, and onnxruntime then judges the target, since it has every tensor."""
    trace, session = search.trace, search.session
    target = replace(trace, dumped_in=None)
    limit = max((side.limit(range(len(trace.graph))) for side in (trace, target)), key=lambda each: each.l2)
    recorded = [tensor for tensor in searched.outputs if tensor.name in search.pairs and tensor.actual_source]
    actual = session.workspace.store({tensor.name: tensor.actual for tensor in recorded})
    direct = {
        name: trace.compare(name, value, limit, "untouched", search.pairs[name])
        for name, value in actual.items()
    }
    searched.outputs = [direct.get(tensor.name, tensor) for tensor in searched.outputs]
    if (
        replayed.findings
        and searched.findings
        and len(direct) == len(searched.outputs)
        and not mismatch(*direct.values())
    ):
        session.note(
            "The target gives the recorded outputs and onnxruntime does not, so only those were compared."
        )
        for node in searched.nodes:
            node.decision = node.decision if node.fallback or not node.ran else Reason.THROUGH_READERS()
        return replace(searched, findings=[], outputs_explained=True)
    session.note("The recording was compared with onnxruntime, and the target with onnxruntime's tensors.")
    verdicts = {
        node.name: node.decision for node in replayed.nodes if node.verdict in ("diverged", "unchecked")
    }
    for node in searched.nodes:
        if node.verdict != "diverged" and node.op_type != "Constant":
            node.decision = verdicts.get(node.name, node.decision)
    searched.findings += replayed.findings
    searched.outputs_explained &= replayed.outputs_explained
    return searched


def dumped_inputs(session: Session, source: Any, dump: Recorded) -> dict[str, Any]:
    """The model's inputs as the dump has them, for when none are given: generated ones would not be the device's."""
    graph = load_model(source, session.workspace.path, []).proto.graph
    paired, declared = pair(entries(Path(dump.path)), graph, dump.names), signature(graph)
    if missing := [value.name for value in declared if value.name not in paired and not value.has_default]:
        raise OnnxdbgError(
            f"The dump {dump.path} lacks the input {missing[0]!r}, so it cannot be replayed. "
            "Give the inputs that it was made with, as inputs= or --inputs."
        )
    found = {}
    for value in (value for value in declared if not value.has_default):
        entry, dims = paired[value.name], value.dims or ()
        layout = dump.layout.get(value.name) or dump.layout.get("*", "")
        is_moved = layout.endswith("C") and len(layout) == len(dims)
        held = numpy_dtype(dump.narrows.get(value.dtype.name, value.dtype.name))
        as_dumped = replace(value, dtype=held, dims=(dims[0], *dims[2:], dims[1]) if is_moved else value.dims)
        array = entry.read() if entry.read else read_raw(entry.raw or Path(), as_dumped)
        found[value.name] = array.transpose(0, -1, *range(1, len(dims) - 1)) if is_moved else array
    return found
