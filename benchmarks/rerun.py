"""Runs a repaired model without onnxdbg, at other sizes, with other integers and with extreme values."""

import pickle
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import onnxdbg
from benchmarks.models import Feeds
from onnxdbg.targets.resolve import by_name

# It follows the target's reproducer code. A trial that is started and leaves no result has failed loudly.
SCRIPT = """
import pathlib, pickle, sys, numpy, onnx
for trial in sorted(pathlib.Path().glob("*.in")):
    given = pickle.loads(trial.read_bytes())
    trial.unlink()
    feeds = {name: numpy.frombuffer(data, dtype).reshape(shape).copy() for name, (data, dtype, shape) in given.items()}
    try:
        outputs = [numpy.asarray(value) for value in run(onnx.load("repaired.onnx"), feeds)]
    except Exception:
        continue
    assert "onnxdbg" not in sys.modules
    trial.with_suffix(".out").write_bytes(pickle.dumps([(one.tobytes(), one.dtype.name, one.shape) for one in outputs]))
"""
SAME_KIND, NOT_FINITE = "other values", "infinities and NaN"


def trials(feeds: Feeds, model: onnx.ModelProto, huge: float) -> Iterator[tuple[str, Feeds]]:
    random = np.random.default_rng(7)

    def changed(kinds: str, change: Any) -> Feeds:
        return {k: np.array(change(v), v.dtype) if v.dtype.kind in kinds else v for k, v in feeds.items()}

    def normal(value: np.ndarray) -> np.ndarray:
        return random.normal(size=value.shape)

    def with_few(*values: float) -> Feeds:
        return changed(
            "f", lambda v: np.where(random.random(v.shape) < 0.2, np.resize(values, v.shape), normal(v))
        )

    yield SAME_KIND, changed("f", lambda value: np.where(np.isfinite(value), normal(value), value))
    if any(value.dtype.kind == "f" for value in feeds.values()):
        yield "tiny values", changed("f", lambda value: normal(value) / huge)
        yield "huge values", changed("f", lambda value: normal(value) * huge)
        yield "zeros and ties", changed("f", lambda value: np.round(normal(value) * 2) / 2)
        yield NOT_FINITE, with_few(np.inf, -np.inf, np.nan)
    if any(value.dtype.kind in "iub" for value in feeds.values()):
        yield "integers reversed", changed("iub", np.flip)
        yield "integers negated", changed("ib", lambda value: ~value)
        yield "integers halved", changed("iu", lambda value: value // 2)
    axes: dict[str, dict[str, int]] = {}
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value"):
                axes.setdefault(dim.dim_param or f"axis {axis}", {})[value.name] = axis
    for names in [[name] for name in axes] + [list(axes)] * (len(axes) > 1):
        for more in (1, 3):
            longer = dict(feeds)
            for name, axis in (pair for one in names for pair in axes[one].items() if pair[0] in feeds):
                size = feeds[name].shape[axis]
                longer[name] = (
                    longer[name].take(range(size + more), axis, mode="wrap") if size else longer[name]
                )
            yield f"{' and '.join(names)} longer by {more}", longer


def is_right(expected: np.ndarray, actual: np.ndarray, limit: float, flags_range: bool) -> bool:
    """A model that states a range may answer with NaN."""
    if expected.size != actual.size or (expected.ndim and expected.shape != actual.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected.ravel(), actual.ravel())
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    close = np.isclose(actual, expected, limit, limit * largest, equal_nan=True)
    return bool((close | (np.isnan(actual) & flags_range)).all())


def rerun(repair: onnxdbg.Repair, original: Any, feeds: Feeds, target: Any) -> Counter[str]:
    """How many valid inputs gave a right result, a loud failure, or a difference; prints each difference.

    A `diff` of the original against the repaired model on those inputs tells what a difference is. It is "allowed"
    with no finding, as for NaN through Relu, and "lost NaN" where the target mishandles NaN or infinity already
    in an operator that the model had before the repair. It is "stated" where the repair's headline excludes those
    values. All else is "wrong".
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(original, options)
    model = (
        onnx.load(original, load_external_data=False)
        if isinstance(original, Path)
        else onnx.load_from_string(original)
    )
    is_single = repair.report.target.precision == "float32"
    limit, flags_range = 1e-3 if is_single else 5e-2, any(" is within " in one for one in repair.assumes)
    target = by_name(target.name, python=target.python, **repair.options) if repair.options else target
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder, valid = Path(name), []
        saved = onnx.load(repair.save(folder / "repaired.onnx"), load_external_data=False)
        frozen = feeds.keys() - {value.name for value in saved.graph.input}  # so they cannot be given
        for label, values in trials(feeds, model, 1e12 if is_single else 30):
            values |= {key: feeds[key] for key in frozen}
            try:
                expected = session.run(None, values)
            except Exception:  # not a valid input
                continue
            packed = {k: (v.tobytes(), v.dtype.name, v.shape) for k, v in values.items() if k not in frozen}
            (folder / f"{len(valid)}.in").write_bytes(pickle.dumps(packed))
            valid.append((label, values, expected))
        (folder / "run.py").write_text(target.code(saved) + SCRIPT, "utf-8")
        for _ in valid:  # a crash ends the script, and the next one goes on
            if any(folder.glob("*.in")):
                subprocess.run([target.python, "run.py"], cwd=folder, capture_output=True)
        for number, (label, values, expected) in enumerate(valid):
            if not (result := folder / f"{number}.out").exists():
                outcome = "wrong" if label == SAME_KIND else "loud"
            else:
                actual = [
                    np.frombuffer(data, kind).reshape(shape)
                    for data, kind, shape in pickle.loads(result.read_bytes())
                ]
                right = all(
                    is_right(*pair, limit, flags_range) for pair in zip(expected, actual, strict=True)
                )
                is_excluded = label == NOT_FINITE and "NaN and infinities" in repair.not_for
                outcome = (
                    "right"
                    if right
                    else "stated"
                    if is_excluded
                    else _difference(original, repair, values, target)
                )
            outcomes[outcome] += 1
            if outcome not in ("right", "loud"):
                print(f"  {outcome} on {label}", flush=True)
    return outcomes


def _difference(original: Any, repair: onnxdbg.Repair, values: Feeds, target: Any) -> str:
    try:
        report = onnxdbg.diff(
            original, values, target, converted=repair.model, max_error=None, progress=False
        )
    except onnxdbg.OnnxdbgError:  # the inputs break what the model assumes, so the target should have failed
        return "wrong"
    before = {step.op_type for step in report.steps}
    brought = {node.name for node in repair.model.graph.node if node.op_type not in before}
    faults = [one for one in report.findings if one.kind != "dtype"]  # which the outputs no longer show
    for finding in faults:
        print(f"  {finding.kind} at {finding.replaced_by or finding.nodes} {finding.op_types}")
    if any(one.kind != "nonfinite" for one in faults) or (faults and brought & set(faults[0].replaced_by)):
        return "wrong"
    return "lost NaN" if faults else "allowed"
