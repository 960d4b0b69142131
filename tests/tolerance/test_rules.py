"""Each rule tolerates what it is for, and hides no gross fault before, at or after the tolerated node."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from interpreting import Interpreter
from rule_scenarios import SCENARIOS, when_hidden
from support import OPENVINO, python_with

import onnxdbg
from onnxdbg.tolerance import rules

MODES = ("float32", "float16")
# A random node's values are compared only when it runs alone.
NOT_DETECTABLE = {("random_values", "at", True)}


def graphs():
    """Each scenario in each mode, flat and inside a body of a kind that a seed picks."""
    for name, mode in itertools.product(SCENARIOS, MODES):
        for body in (None, random.Random(name + mode).choice(["If", "Loop", "function"])):
            yield pytest.param(name, mode, body, id=f"{name}-{mode}-{body or 'flat'}")


def gross(value, run):
    if value.dtype == object:
        return [f"7{text.lstrip('-')}" for text in value]
    return value * -1.5 if value.dtype.kind == "f" else ~value


def compare(scenario, mode, body, *faults):
    model, x, path = scenario.build(mode, body)
    target = Interpreter([*scenario.changes.items(), *faults], scenario.modes[mode][1])
    reference = Interpreter(list(scenario.reference_changes.items())) if scenario.reference_changes else None
    return onnxdbg.diff(model, x, target, reference=reference), path


def test_every_rule_has_a_scenario():
    assert sorted(rule.name for rule in rules.RULES) == sorted(SCENARIOS)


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
    assert name in fired or body or mode not in SCENARIOS[name].fires_in


@pytest.mark.parametrize(("name", "mode", "body"), list(graphs()))
def test_the_rule_hides_no_gross_fault(name, mode, body, pytestconfig):
    scenario, missed = SCENARIOS[name], {}
    places = {"before": "a", "at": scenario.at, "after": "after"}
    faults = list(itertools.product(places.items(), (False, True)))
    if not pytestconfig.getoption("full_cross"):  # half of them flat, and the other half inside the body
        random.Random(name + mode).shuffle(faults)
        faults = faults[bool(body) :: 2]
    for (place, tensor), fused in faults:
        if (name, place, fused) not in NOT_DETECTABLE:
            report, path = compare(
                scenario, mode, body, (tensor, when_hidden(tensor, gross) if fused else gross)
            )
            blamed = {node for finding in report.findings for node in finding.nodes}
            # A fused fault needs the nodes that read its tensor, and those up to where it shows.
            if path + tensor not in blamed or len(blamed) > (4 if fused else 1):
                missed[place, fused] = report.status, sorted(blamed)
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
    report = onnxdbg.diff(model, np.asarray(x), target)
    assert not report.findings, report
