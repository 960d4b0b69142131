"""The facts that go with a finding of wrong outputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.base.thresholds import WIDEST_USEFUL_BOUND
from onnxdbg.engine.reference import ReferenceTrace, evaluate
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph import ops
from onnxdbg.graph.ops import default_attributes
from onnxdbg.measure.compare import Mismatch, mismatch, worst_element
from onnxdbg.measure.distance import HALF_MAX
from onnxdbg.measure.precision import is_float
from onnxdbg.search.target.state import Blame

SMALL, SMALL_REPEATS = 64, 4  # a graph of this many nodes is worth running this often
UNSTABLE = "The target's answer changes between runs on the same inputs."


def wrong_output(
    runner: SubgraphRunner, nodes: Sequence[int], found: Mismatch, run: SubgraphRun, *facts: str
) -> Blame:
    """`run` holds just the nodes that are needed to show `found`."""
    lines = [found.message]
    if found.kind in ("values", "nonfinite") and mismatch(found.tensor):
        lines += filter(None, [worst_element(found.tensor), _overflow(runner, found)])
    lines += facts
    if context := [at for at in run.nodes if at not in nodes]:
        lines.append(f"It shows only together with {runner.graph.labels(context)}.")
    if runner.graph.unused.issuperset(nodes):
        lines.append("No output of the model depends on it.")
    opinion, doubtful = _second_opinion(runner, run, found) if mismatch(found.tensor) else (None, False)
    lines += filter(None, [opinion])
    graph, name = runner.graph, found.tensor.name
    slot = graph.writes[graph.producer[name]].index(name)
    if found.kind == "dtype":
        key = f"{[graph.ops[at] for at in nodes]} {found.message}"
    else:
        size = (
            "slight"
            if (found.tensor.error or 1) < WIDEST_USEFUL_BOUND and is_float(str(found.tensor.expected_dtype))
            else "gross"
        )
        key = f"{[code_path(runner.trace, at) for at in nodes]} {[graph.ops[at] for at in context]} {size}"
    return Blame(list(nodes), found.kind, lines, run, found.tensor, f"{found.kind} {slot} {key}", doubtful)


def code_path(trace: ReferenceTrace, at: int) -> str:
    """The operator with the types, modes and flags that choose its code in a converter, but not its axes and sizes."""
    graph, modes = trace.graph, dict[str, object]()
    defaults = default_attributes(graph.ops[at], graph.opset)
    for attribute in graph.nodes[at].attribute:
        name, value = attribute.name, attribute.s or attribute.i
        if name in ("pads", "strides", "dilations", "output_padding", "group"):
            neutral = 0 if "pad" in name else 1
            if any(item != neutral for item in attribute.ints or [attribute.i]):
                modes[name] = True
        elif attribute.type in (attribute.STRING, attribute.INT) and name not in ops.SIZE_ATTRIBUTES:
            is_default = name in defaults and value == (defaults[name].s or defaults[name].i)
            modes |= {} if is_default else {name: value}
    dtypes = list(dict.fromkeys(map(trace.dtype, graph.reads[at])))
    return f"{graph.ops[at]}{sorted(modes.items()) or ''}{dtypes}"


def changes_between_runs(runner: SubgraphRunner, run: SubgraphRun) -> bool:
    again, limit = runner.repeat(run), runner.trace.limit(run.nodes)
    pairs = (
        runner.trace.compare(n, value, limit, "isolated", run.values[n]) for n, value in again.values.items()
    )
    changed = bool(again.failure) != bool(run.failure) or mismatch(*pairs) is not None
    if changed:
        runner.session.note(UNSTABLE)
    return changed


def turns_out_unstable(runner: SubgraphRunner, run: SubgraphRun) -> bool:
    """Whether it is only now found that the target's answer changes; the round must then start again."""
    repeats = SMALL_REPEATS if len(run.nodes) <= SMALL else 1
    if runner.unstable or not any(changes_between_runs(runner, run) for _ in range(repeats)):
        return False
    runner.expect_instability()
    return True


def _second_opinion(runner: SubgraphRunner, run: SubgraphRun, found: Mismatch) -> tuple[str | None, bool]:
    """A sentence, and whether it speaks against the reference."""
    session, trace, name = runner.session, runner.trace, found.tensor.name
    if "evaluator" in (session.target.target.name, session.reference.target.name):
        return None, False
    opinion = evaluate(trace, trace.cutter.cut(run.nodes, [name], static=True)).get(name)
    if opinion is None:
        return "onnx.reference cannot run this, so it gives no second opinion.", False
    limit = trace.limit(run.nodes)
    if not mismatch(trace.compare(name, opinion, limit)):
        return f"onnx.reference sides with the reference ({session.reference.target.name}).", False
    if not mismatch(trace.compare(name, run.values[name], limit, expected=opinion)):
        return (
            f"onnx.reference sides with the target ({session.target.target.name}), so check the operator's spec.",
            True,
        )
    return "onnx.reference sides with neither.", False


def _overflow(runner: SubgraphRunner, found: Mismatch) -> str | None:
    if runner.session.target.info.precision != "float16" or found.tensor.expected_dtype != "float32":
        return None
    if (abs(found.tensor.expected) > HALF_MAX).any():
        return "The expected values are beyond the range of float16, in which the target computes."
    return None
