"""The last resort: an option of the target. Each is tried on the minimal case, as an edit is."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import platformdirs

from onnxdbg import targets
from onnxdbg.base.writing import FileKind, writing
from onnxdbg.repairing.problems import Problem
from onnxdbg.worker.target import Target

DISABLED_RULES = "optimization.disable_specified_optimizers"
PRECISION_HINT = "INFERENCE_PRECISION_HINT"
AFFINITY = FileKind("list of operators", "affinity.json", lambda file: b'"op_type"' in file.read(20))


@dataclass(frozen=True)
class Setting:
    """Keywords of the target's class, and the target that has them."""

    options: dict[str, Any]
    target: Target
    left_to_cpu: Sequence[str] = ()


def settings(
    target: Target, precision: str, problem: Problem, ops: Sequence[str], on_cpu: Sequence[str]
) -> Iterator[Setting]:
    """The narrowest first. `ops` are the problem's operators, and `on_cpu` those that were moved before."""
    if isinstance(target, targets.OpenVINO) and precision != "float32":
        yield _with(target, "properties", {PRECISION_HINT: "f32"})
    if problem.kind in ("accuracy", "fallback"):
        return
    if getattr(target, "dynamic", False) and isinstance(target, (targets.TVM, targets.OpenVINO)):
        yield _with(target, None, {"dynamic": False})
    if isinstance(target, targets.ORT) and target.optimize:
        if problem.cause and problem.cause.stage == "optimize":
            names = [*filter(None, target.options.get(DISABLED_RULES, "").split(";")), *problem.cause.names]
            yield _with(target, "options", {DISABLED_RULES: ";".join(dict.fromkeys(names))})
        levels = [True, "extended", "basic", False]
        for level in levels[levels.index(target.optimize) + 1 :]:
            yield _with(target, None, {"optimize": level})
    if isinstance(target, targets.QNN) and ops and (on_cpu or "op_affinity" not in target.options):
        moved = sorted({*on_cpu, *ops})
        setting = _with(target, "options", {"op_affinity": _affinity_file(moved)})
        yield Setting(setting.options, setting.target, moved)


def _with(target: Target, table: str | None, options: dict[str, Any]) -> Setting:
    changed = copy.copy(target)
    vars(changed).update({table: {**getattr(target, table), **options}} if table else options)
    return Setting(options, changed)


def _affinity_file(ops: Sequence[str]) -> str:
    """QNN takes this option only as a file, which must outlive the repair."""
    text = json.dumps({"op_type": dict.fromkeys(ops, "cpu")}).encode()
    path = (
        platformdirs.user_cache_path("onnxdbg")
        / "options"
        / f"affinity-{hashlib.sha256(text).hexdigest()[:12]}.json"
    )
    with writing(path, AFFINITY) as file:
        file.write(text)
    return str(path)
