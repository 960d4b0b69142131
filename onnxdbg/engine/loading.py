"""From what the user passed to a model that the reference can run, and its samples."""

from __future__ import annotations

from typing import Any

from onnxdbg.base.store import Stored
from onnxdbg.engine.session import Session
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions
from onnxdbg.inputs.samples import prepare_samples


def load(
    session: Session, source: Any, inputs: Any, shapes: Any = None
) -> tuple[Model, list[dict[str, Stored]]]:
    session.tell("loading the model")
    model = load_model(source, session.workspace.path, session.notes)
    samples = [
        session.workspace.store(sample) for sample in prepare_samples(model, inputs, session.notes, shapes)
    ]
    facts = session.reference.facts
    return fit_versions(model, facts.get("max_opset"), facts.get("max_ir_version"), session.notes), samples
