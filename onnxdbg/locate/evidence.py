"""The facts that go with a finding of wrong outputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxdbg.inspectors._compare import Mismatch, mismatch, worst_element
from onnxdbg.inspectors._measure import HALF_MAX
from onnxdbg.locate.bench import Bench, Trial
from onnxdbg.locate.exhibit import evaluate
from onnxdbg.locate.ledger import Blame

SMALL, SMALL_REPEATS = 64, 4  # a graph of this many nodes is worth running this often
UNSTABLE = "The target's answer changes between runs on the same inputs."


def labels(bench: Bench, nodes: Sequence[int], most: int = 5) -> str:
    rest = f" and {len(nodes) - most} more" if len(nodes) > most else ""
    return ", ".join(map(bench.graph.label, nodes[:most])) + rest


def wrong_output(bench: Bench, nodes: Sequence[int], found: Mismatch, trial: Trial, *facts: str) -> Blame:
    """`trial` holds just the nodes that are needed to show `found`."""
    lines = [found.message]
    if found.kind in ("values", "nonfinite"):
        lines += filter(None, [worst_element(found.tensor), _overflow(bench, found)])
    lines += facts
    if context := [at for at in trial.nodes if at not in nodes]:
        lines.append(f"It shows only together with {labels(bench, context)}.")
    if bench.graph.unused.issuperset(nodes):
        lines.append("No output of the model depends on it.")
    lines += filter(None, [_second_opinion(bench, trial, found)])
    key = f"{found.kind} {[bench.graph.ops[at] for at in nodes]}"
    if found.kind == "dtype":
        key += found.message
    return Blame(list(nodes), found.kind, lines, trial, found.tensor, key)


def changes_between_runs(bench: Bench, trial: Trial) -> bool:
    again, limit = bench.repeat(trial), bench.limit(trial.nodes)
    pairs = (bench.compare(n, value, limit, "isolated", trial.values[n]) for n, value in again.values.items())
    changed = bool(again.failure) != bool(trial.failure) or mismatch(*pairs) is not None
    if changed:
        bench.lab.note(UNSTABLE)
    return changed


def turns_out_unstable(bench: Bench, trial: Trial) -> bool:
    """Whether it is only now found that the target's answer changes; the round must then start again."""
    repeats = SMALL_REPEATS if len(trial.nodes) <= SMALL else 1
    if bench.unstable or not any(changes_between_runs(bench, trial) for _ in range(repeats)):
        return False
    bench.expect_instability()
    return True


def _second_opinion(bench: Bench, trial: Trial, found: Mismatch) -> str | None:
    lab, name = bench.lab, found.tensor.name
    if "evaluator" in (lab.target.target.name, lab.reference.target.name):
        return None
    opinion = evaluate(bench, bench.cutter.cut(trial.nodes, [name], static=True)).get(name)
    if opinion is None:
        return "onnx.reference cannot run this, so it gives no second opinion."
    limit = bench.limit(trial.nodes)
    if not mismatch(bench.compare(name, opinion, limit, "isolated")):
        return f"onnx.reference sides with the reference ({lab.reference.target.name})."
    if not mismatch(bench.compare(name, trial.values[name], limit, "isolated", opinion)):
        return (
            f"onnx.reference sides with the target ({lab.target.target.name}), so check the operator's spec."
        )
    return "onnx.reference sides with neither."


def _overflow(bench: Bench, found: Mismatch) -> str | None:
    if bench.lab.target.info.precision != "float16" or found.tensor.expected_dtype != "float32":
        return None
    if (abs(found.tensor.expected) > HALF_MAX).any():
        return "The expected values are beyond the range of float16, in which the target computes."
    return None
