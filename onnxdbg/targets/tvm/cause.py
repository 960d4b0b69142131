"""The part of TVM that is at fault: a function of the importer, a pass that raises, or one in a user's pipeline."""

from __future__ import annotations

import contextlib
import copy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from onnxdbg.base.bisection import first_true
from onnxdbg.base.records import Cause
from onnxdbg.worker.execution import Job
from onnxdbg.worker.target import Experiments

if TYPE_CHECKING:
    import onnx

_IMPORTER_FILE = "onnx_frontend.py"
_CONVERTER = "_impl_v"  # each operator has a class, with one such method for each opset


def find_cause(target: Any, experiments: Experiments) -> Cause | None:
    finding = experiments.finding
    culprit = finding.nodes[0] if len(finding.nodes) == 1 else None
    imported = experiments.run(examine_import, until="import", culprit=culprit)
    seen, failure = imported.outcome.observed, imported.outcome.failure
    if failure:
        return _import_failure(seen, failure.node, finding.nodes) if imported.faulty else None
    converter = seen.get("converters", {}).get(culprit)
    if converter and (evidence := _wrong_declaration(experiments, seen)):
        return _blame(converter, evidence)
    if target.pipeline and experiments.run(run_pipeline_until, count=0).right:
        return _pipeline_pass(target.pipeline, experiments)
    if finding.kind in ("unsupported", "error", "crash"):
        return _raising_pass(experiments)
    if not converter or not (seen["folded"] or seen["ignored"]):
        return None
    actual = experiments.run(run_pipeline_until, count=0)
    if not actual.faulty:
        return None
    if seen["folded"]:
        return _blame(
            converter, "The importer computes the wrong result itself, and leaves nothing to compile."
        )
    without = experiments.on_reference(_without_attributes(experiments.model, str(culprit), seen["ignored"]))
    if not experiments.agree(without, actual.outcome):
        return None
    listed = ", ".join(seen["ignored"])
    return _blame(
        converter, f"It ignores {listed}: the module and the result are those of a node without that."
    )


def _blame(place: dict[str, Any], evidence: str) -> Cause:
    return Cause("import", place["names"], place["file"], place["line"], evidence)


def _import_failure(seen: dict[str, Any], at: str | None, culprits: list[str]) -> Cause | None:
    converters = seen.get("converters", {})
    if at is None or at in culprits or any(culprit.startswith(f"{at}/") for culprit in culprits):
        return _blame(seen["raised"], "The importer raises here.") if seen.get("raised") else None
    if len(culprits) == 1 and culprits[0] in converters:
        return _blame(converters[culprits[0]], f"The importer fails at {at}, on what this line returns.")
    return None


def _wrong_declaration(experiments: Experiments, seen: dict[str, Any]) -> str | None:
    name, kind = experiments.finding.tensor or "", experiments.finding.kind
    if name not in seen["declared"] or name not in experiments.expected:
        return None
    expected, (dtype, shape) = experiments.expected[name], seen["declared"][name]
    if kind == "dtype" and dtype and dtype != expected.dtype:
        return f"The imported module already declares {dtype}, before any pass has run."
    if kind == "shape" and shape is not None and tuple(shape) != expected.shape:
        return f"The imported module already declares the shape {shape}, before any pass has run."
    return None


def _pipeline_pass(pipeline: Sequence[Any], experiments: Experiments) -> Cause | None:
    whole = experiments.run(run_pipeline_until, count=sys.maxsize)
    passes = whole.outcome.observed.get("passes")
    if not whole.faulty or not passes:
        return None
    right = {0: True}

    def faulty(count: int) -> bool:
        seen = experiments.run(run_pipeline_until, count=count)
        right[count] = seen.right
        return seen.faulty

    count = first_true(len(passes), faulty)
    if not right[count - 1]:
        return None
    name, entry = passes[count - 1]
    code = None if entry is None else getattr(pipeline[entry], "__code__", None)
    evidence = "The result is right when the pipeline stops before this pass, and not when it stops after."
    return Cause("pipeline", [name], code and code.co_filename, code and code.co_firstlineno, evidence)


def _raising_pass(experiments: Experiments) -> Cause | None:
    seen = experiments.run(run_naming_passes)
    failure = seen.outcome.failure
    if seen.faulty and failure and failure.stage == "compile" and failure.node:
        return Cause("compile", [failure.node], evidence="The import succeeds, and this pass fails.")
    return None


def _without_attributes(model: onnx.ModelProto, node_name: str, names: Sequence[str]) -> onnx.ModelProto:
    changed = copy.deepcopy(model)
    for node in changed.graph.node:
        if node.name == node_name:
            kept = [attribute for attribute in node.attribute if attribute.name not in names]
            del node.attribute[:]
            node.attribute.extend(kept)
    return changed


# The rest runs in the worker.


def examine_import(target: Any, job: Job, culprit: str | None) -> None:
    import tvm_ffi
    from tvm import relax

    untouched = copy.deepcopy(job.model)
    with _watching_converters(job):
        module = target.import_model(job)
    calls: list[bool] = []
    relax.analysis.post_order_visit(module["main"], lambda each: calls.append(isinstance(each, relax.Call)))
    job.observed["folded"] = not any(calls)
    job.observed["declared"] = dict(zip(job.output_names, _declared_types(module["main"]), strict=False))
    job.observed["ignored"] = []
    for node in untouched.graph.node:
        for attribute in node.attribute if node.name == culprit else ():
            variant = copy.copy(job)
            variant.model = _without_attributes(untouched, node.name, [attribute.name])
            with contextlib.suppress(Exception):  # the attribute is needed, so it is not ignored
                if tvm_ffi.structural_equal(module, target.import_model(variant)):
                    job.observed["ignored"].append(attribute.name)
    job.enter("compile")


def _declared_types(function: Any) -> Iterator[tuple[str | None, list[int] | None]]:
    result = function.ret_ty if hasattr(function, "ret_ty") else function.ret_struct_info  # renamed in 0.26
    for each in getattr(result, "fields", [result]):
        dtype, sizes = getattr(each, "dtype", None), getattr(getattr(each, "shape", None), "values", None)
        static = sizes is not None and all(hasattr(size, "value") for size in sizes)
        yield str(dtype or "") or None, [int(size) for size in sizes or ()] if static else None


@contextlib.contextmanager
def _watching_converters(job: Job) -> Iterator[None]:
    """Observe the line at which each node's converter returns, and the line that raises."""
    converters = job.observed["converters"] = {}
    announce, node = job.announce, None

    def follow(place: dict[str, Any]) -> None:
        nonlocal node
        node = place["node"] or node
        announce(place)

    def profile(frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and frame.f_code.co_name.startswith(_CONVERTER):
            converters[node] = _place([(frame, frame.f_lineno)])

    job.announce = follow
    sys.setprofile(profile)
    try:
        yield
    except Exception as error:
        frames = [
            each
            for each in traceback.walk_tb(error.__traceback__)
            if each[0].f_code.co_filename.endswith(_IMPORTER_FILE)
        ]
        inside = [each for each in frames if each[0].f_code.co_name.startswith(_CONVERTER)]
        if inside:
            job.observed["raised"] = _place([inside[-1], frames[-1]])
        elif frames:  # after its converter, a node fails on what that returned
            job.observed["raised"] = converters.get(node) or _place(frames[-1:])
        raise
    finally:
        sys.setprofile(None)
        job.announce = announce


def _place(frames: list[tuple[FrameType, int]]) -> dict[str, Any]:
    def name(frame: FrameType) -> str:
        owner = frame.f_locals.get("cls") or ("self" in frame.f_locals and type(frame.f_locals["self"]))
        return f"{owner.__name__}.{frame.f_code.co_name}" if owner else frame.f_code.co_name

    names = list(dict.fromkeys(name(frame) for frame, _ in frames))
    return {"names": names, "file": frames[-1][0].f_code.co_filename, "line": frames[-1][1]}


def run_pipeline_until(target: Any, job: Job, count: int) -> Sequence[Any]:
    """Run only the first `count` steps, where a step is an entry of the pipeline or a pass that it runs."""
    steps = job.observed["passes"] = []

    def may_run(name: str, entry: int | None = None) -> bool:
        steps.append([name, entry])
        return len(steps) <= count

    module = target.import_model(job)
    module = target.prepare_module(job, module)
    for at, entry in enumerate(target.pipeline):
        name = entry if isinstance(entry, str) else getattr(entry, "__name__", type(entry).__name__)
        if may_run(name, at):
            with _instrumented(should_run=lambda _, info: may_run(str(info.name))):
                module = target.apply_pass(entry, module)
    return _compile_and_run(target, job, module)


def run_naming_passes(target: Any, job: Job) -> Sequence[Any]:
    """Announce each pass in the place of a node, so that even a crash tells which was running."""
    running: list[str] = []

    def announce() -> None:
        job.enter("compile", running[-1] if running and running[-1] != "sequential" else None)

    def before(_: Any, info: Any) -> None:
        running.append(str(info.name))
        announce()

    def after(*_: Any) -> None:
        running.pop()
        announce()

    module = target.import_model(job)
    with _instrumented(run_before_pass=before, run_after_pass=after):
        module = target.prepare_module(job, module)
        for entry in target.pipeline:
            module = target.apply_pass(entry, module)
        return _compile_and_run(target, job, module)


def _compile_and_run(target: Any, job: Job, module: Any) -> Sequence[Any]:
    run = target.compile_module(job, module)
    job.enter("run")
    return list(run(job.feeds))


@contextlib.contextmanager
def _instrumented(**hooks: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Call the hooks around every pass, also in a PassContext that a pipeline opens itself."""
    import tvm

    methods = {name: staticmethod(hook) for name, hook in hooks.items()}
    instrument = tvm.ir.instrument.pass_instrument(type("Watcher", (), methods))()
    context = tvm.transform.PassContext
    enter = context.__enter__

    def enter_instrumented(self: Any) -> Any:
        entered = enter(self)
        others = [each for each in self.instruments if not each.same_as(instrument)]
        self.override_instruments([*others, instrument])
        return entered

    context.__enter__ = enter_instrumented
    try:
        with context():
            yield
    finally:
        context.__enter__ = enter
