"""One model and all of its samples, from what the user passed to a Result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxdbg.graph.inputs import prepare_samples
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import Model
from onnxdbg.graph.opset import fit_versions
from onnxdbg.locate.conclude import Inspector, conclude
from onnxdbg.locate.lab import Lab
from onnxdbg.locate.merge import culprits
from onnxdbg.locate.nested import investigate, prepare
from onnxdbg.locate.verdicts import Verdicts
from onnxdbg.records import Result
from onnxdbg.runner.store import Stored


def load(lab: Lab, source: Any, inputs: Any) -> tuple[Model, list[dict[str, Stored]]]:
    lab.tell("loading the model")
    model = load_model(source, lab.workspace.path, lab.notes)
    samples = [lab.workspace.store(sample) for sample in prepare_samples(model, inputs, lab.notes)]
    facts = lab.reference.facts
    return fit_versions(model, facts.get("max_opset"), facts.get("max_ir_version"), lab.notes), samples


def compare_with_target(
    lab: Lab, model: Model, samples: Sequence[dict[str, Stored]], inspectors: Sequence[Inspector]
) -> Result:
    each: list[Verdicts] = []
    for feeds in samples:
        each.append(investigate(prepare(lab, model, feeds), culprits(each)))
    return conclude(lab, model, each, inspectors)
