"""The facts that go with a finding of wrong outputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.engine.reference import evaluate
from onnxdbg.engine.subgraphs import SubgraphRun, SubgraphRunner
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph
from onnxdbg.graph.ops import default_attributes
from onnxdbg.measure.compare import Mismatch, mismatch, worst_element
from onnxdbg.measure.distance import HALF_MAX
from onnxdbg.search.target.state import Blame

SMALL, SMALL_REPEATS = 64, 4  # a graph of this many nodes is worth running this often
UNSTABLE = "The target's answer changes between runs on the same inputs."


def wrong_output(
    runner: SubgraphRunner, nodes: Sequence[int], found: Mismatch, run: SubgraphRun, *facts: str
) -> Blame:
    """`run` holds just the nodes that are needed to show `found`."""
    lines = [found.message]
    if found.kind in ("values", "nonfinite"):
        lines += filter(None, [worst_element(found.tensor), _overflow(runner, found)])
    lines += facts
    if context := [at for at in run.nodes if at not in nodes]:
        lines.append(f"It shows only together with {runner.graph.labels(context)}.")
    if runner.graph.unused.issuperset(nodes):
        lines.append("No output of the model depends on it.")
    opinion, doubtful = _second_opinion(runner, run, found)
    lines += filter(None, [opinion])
    key = f"{found.kind} {[operator_form(runner.graph, at) for at in nodes]}"
    if found.kind == "dtype":
        key = f"{found.kind} {[runner.graph.ops[at] for at in nodes]} {found.message}"
    return Blame(list(nodes), found.kind, lines, run, found.tensor, key, doubtful)


def operator_form(graph: Graph, at: int) -> str:
    """The operator with the modes and flags that choose its code path, but not its axes and sizes."""
    defaults = default_attributes(graph.ops[at], graph.opset)
    modes = {
        attribute.name: attribute.s or attribute.i
        for attribute in graph.nodes[at].attribute
        if attribute.type in (attribute.STRING, attribute.INT) and attribute.name not in ops.SIZE_ATTRIBUTES
        if attribute.name not in defaults
        or (attribute.s, attribute.i) != (defaults[attribute.name].s, defaults[attribute.name].i)
    }
    return f"{graph.ops[at]}{sorted(modes.items()) or ''}"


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
