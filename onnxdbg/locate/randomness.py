"""A random node is checked alone, for all but its values. All other nodes get the values that the reference drew."""

from __future__ import annotations

from onnxdbg.inspectors._compare import mismatch
from onnxdbg.locate import evidence
from onnxdbg.locate.bench import Bench
from onnxdbg.locate.failures import describe
from onnxdbg.locate.judge import Ruling
from onnxdbg.locate.ledger import Blame, Ledger
from onnxdbg.locate.symptom import boundary_tensors
from onnxdbg.locate.unspecified import RANDOM


def pin_random_nodes(bench: Bench, ledger: Ledger) -> None:
    graph = bench.graph
    for at in sorted(bench.random - ledger.retired):
        bench.lab.note("Random operators were pinned to the values that the reference drew.")
        trial = bench.expose([at])
        if trial.failure:
            kind = trial.failure.kind
            ledger.blame(
                Blame([at], kind, [describe(trial.failure)], trial, repeat_key=f"{kind} {graph.ops[at]}")
            )
            continue
        ledger.placement |= trial.outcome.placement
        ledger.fallback |= trial.outcome.fallback
        tensors = list(boundary_tensors(bench, trial).values())
        found = mismatch(*tensors)
        if found and (found.kind == "dtype" or (found.kind == "shape" and not graph.is_container(at))):
            ledger.blame(evidence.wrong_output(bench, [at], found, trial))
        else:
            ledger.retire(at, Ruling("tolerated", RANDOM, tensors=tensors))
