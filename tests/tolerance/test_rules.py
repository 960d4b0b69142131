"""Each rule tolerates what it is for, and hides no gross fault before, at or after the tolerated node."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from interpreting import Interpreter, Retyped
from rule_scenarios import SCENARIOS
from support import OPENVINO, python_with

import onnxdbg
from onnxdbg.tolerance import rules

MODES = ("float32", "float16")
NOT_RULES = {"flip_on_rounded_inputs"}  # the node is right on the inputs that it gets
FAULTS_IN_CI = 3


def graphs():
    """Each scenario in each mode, flat and inside a body of a kind that a seed picks."""
    for name, mode in itertools.product(SCENARIOS, MODES):
        for body in (None, random.Random(name + mode).choice(["If", "Loop", "function"])):
            yield pytest.param(name, mode, body, id=f"{name}-{mode}-{body or 'flat'}")


def gross(value, run):
    if value.dtype == object:
        return [f"7{text.lstrip('-')}" for text in value]
    return value * -1.5 if value.dtype.kind == "f" else ~value


def other_dtype(value, run):
    return Retyped(
        np.zeros(value.shape, "i4")
        if value.dtype == object
        else value.astype("i2" if value.dtype.kind in "iub" else "f8")
    )


def other_shape(value, run):
    return value[None]


def failure(value, run):
    raise RuntimeError("the converter is broken")


def faults(at):
    """Each is a change, the tensor that it is made to, and those that must be hidden, as in a fusion, for that."""
    for change in (gross, other_dtype, other_shape, failure):
        yield from ((change, tensor, ()) for tensor in ("a", at, "after"))
        yield change, "after", ("a", at)
        if change is gross:
            yield from ((change, tensor, (tensor,)) for tensor in ("a", at, "after"))
        else:
            yield change, "after", (at,)


def planted(change, hidden):
    return lambda value, run: change(value, run) if all(map(run.hidden, hidden)) else value


def compare(scenario, mode, body, *faults):
    model, x, path = scenario.build(mode, body)
    target = Interpreter([*scenario.changes.items(), *faults], scenario.modes[mode][1])
    reference = Interpreter(list(scenario.reference_changes.items())) if scenario.reference_changes else None
    return onnxdbg.diff(model, x, target, reference=reference, max_error=None), path


def test_every_rule_has_a_scenario():
    assert sorted(rule.name for rule in rules.RULES) == sorted(SCENARIOS.keys() - NOT_RULES)


@pytest.mark.parametrize(("name", "mode", "body"), list(graphs()))
def test_the_rule_tolerates_its_difference(name, mode, body, monkeypatch):
    fired = set()

    def watched(rule):
        def check(subject):
            found = rule.check(subject)
            fired.update([rule.name] if found else [])
            return found

        return replace(rule, check=check)

    monkeypatch.setattr(rules, "RULES", tuple(map(watched, rules.RULES)))
    report, _ = compare(SCENARIOS[name], mode, body)
    assert report.ok, report
    assert name in fired | NOT_RULES or body or mode not in SCENARIOS[name].fires_in


@pytest.mark.parametrize(("name", "mode", "body"), list(graphs()))
def test_the_rule_hides_no_gross_fault(name, mode, body, pytestconfig):
    scenario, missed = SCENARIOS[name], {}
    chosen = list(faults(scenario.at))
    if not pytestconfig.getoption("full_cross"):
        chosen = random.Random(f"{name}{mode}{body}").sample(chosen, FAULTS_IN_CI)
    for change, tensor, hidden in chosen:
        report, path = compare(scenario, mode, body, (tensor, planted(change, hidden)))
        # The fault is in both branches, and a failure is looked for in both.
        blamed = {node.replace("else_", "then_") for finding in report.findings for node in finding.nodes}
        # A fused fault needs the nodes that read its tensors, and those up to where it shows.
        if path + tensor not in blamed or len(blamed) > 1 + 3 * len(hidden):
            missed[change.__name__, tensor, hidden] = report.status, sorted(blamed)
    assert not missed


@pytest.mark.parametrize("target", ["ort", "openvino"])
@pytest.mark.parametrize(("name", "mode", "body"), list(graphs()))
def test_real_converters_raise_no_finding_on_these_graphs(name, mode, body, target):
    if target == "openvino":
        if name == "float_as_text":
            pytest.skip("OpenVINO does not cast to strings")
        body = "If" if body == "function" else body  # nor does it import local functions
        target = onnxdbg.targets.OpenVINO(INFERENCE_PRECISION_HINT="f32", python=python_with(OPENVINO))
    model, x, _ = SCENARIOS[name].build(mode, body)
    report = onnxdbg.diff(model, np.asarray(x), target, max_error=None)
    assert not report.findings, report
