"""From what the user passed to a model that the reference can run, and its samples."""

from __future__ import annotations

from itertools import islice
from typing import Any

from onnxdbg.base.store import Stored
from onnxdbg.engine.session import Session
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions
from onnxdbg.inputs.samples import each_sample


def load(
    session: Session, source: Any, inputs: Any, shapes: Any = None, *, stream: int | None = None
) -> tuple[Model, list[dict[str, Stored]]]:
    """`stream` is the most samples to read, where they are the calls of a loop."""
    session.tell("loading the model")
    model = load_model(source, session.workspace.path, session.notes)
    given = each_sample(model, inputs, session.notes, shapes, as_stream=stream is not None)
    samples = [session.workspace.store(sample) for sample in islice(given, stream)]
    facts = session.reference.facts
    return fit_versions(model, facts.get("max_opset"), facts.get("max_ir_version"), session.notes), samples
