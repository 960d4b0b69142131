"""Compares a model with tensors that were dumped elsewhere: `Recorded`, as the target or as the reference."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.base.records import TargetInfo
from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import WIDEST_USEFUL_BOUND
from onnxdbg.engine.found import Found, Inspector, gather
from onnxdbg.engine.reasons import Reason
from onnxdbg.engine.reference import ReferenceTrace
from onnxdbg.engine.reference_run import run_reference
from onnxdbg.engine.session import Session
from onnxdbg.engine.subgraphs import SubgraphRunner
from onnxdbg.graph.model import Model
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.dumps.as_reference import combine
from onnxdbg.search.dumps.files import Entry, entries
from onnxdbg.search.dumps.inputs import dumped_inputs
from onnxdbg.search.dumps.names import pair
from onnxdbg.search.dumps.replay import Replay
from onnxdbg.search.dumps.results import graph_result
from onnxdbg.search.dumps.values import Reader
from onnxdbg.search.target import search_graph
from onnxdbg.targets import Recorded
from onnxdbg.worker.outcome import Failure, Outcome

__all__ = ["compare_with_dump", "dumped_inputs"]


class NoRuns:
    """Stands where a target's Runner would. A rule that wants a node tried again gets no answer from it."""

    runs, log, timeout, deadline = 0, "", math.inf, math.inf

    def __init__(self, dump: Recorded, precision: str) -> None:
        self.target, self.info = dump, TargetInfo(dump.name, "", precision)
        # What made the dump is not known, so it may have used the fast convolution.
        self.facts = {"version": "", "versions": {}, "precision": precision, "narrows": {}, "winograd": True}

    def run(self, *arguments: Any, **keywords: Any) -> Outcome:
        return Outcome(failure=Failure("unsupported", "dump", "a dump runs no model"))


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
    target, stand_in = session.target, NoRuns(dump, reader.precision)
    session.target = stand_in  # type: ignore[assignment]
    try:
        replay = _replay(trace, dumped, paired)
        result = graph_result(replay, is_reference=target is not session.reference)
        if target is session.reference:
            return gather(session, model, [result], inspectors)
    finally:
        session.target = target
    result = combine(replay, result, search_graph(SubgraphRunner(trace), set()))
    return replace(gather(session, model, [result], inspectors), reference=stand_in.info)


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


def _replay(trace: ReferenceTrace, dumped: Mapping[str, Stored], paired: Mapping[str, Entry]) -> Replay:
    replay, session = Replay(trace, dumped), trace.session
    for name in dumped.keys() & trace.feeds:
        # The device may have rounded or quantized an input, and the replay starts from what it had.
        if (found := mismatch(replay.tensors[name])) and not (
            found.kind == "values"
            and "float" in trace.dtype(name)
            and (found.tensor.error or 0) <= WIDEST_USEFUL_BOUND
        ):
            raise OnnxdbgError(
                f"The dump was made with other inputs: {paired[name].label} is not the {name!r} that was given. "
                f"{found.message} Give the device's inputs, or none if they are all in the dump."
            )
    for region in replay.regions:
        session.tell("replaying the dump")
        if time.monotonic() < session.deadline:
            replay.check(region)
        else:
            session.note_out_of_time()
            region.decision = Reason.OUT_OF_TIME()
    return replay
