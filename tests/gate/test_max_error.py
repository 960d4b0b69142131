import math

import numpy as np
import pytest
from planting import Planted, X, chain
from support import parse

import onnxdbg
from onnxdbg.gate.reports import decide


def drifting(count, **options):
    """Each node is off by 0.1%, which the tolerance allows."""
    target = Planted({f"n{at}": "slight" for at in range(count)})
    return onnxdbg.diff(chain(count, ("Neg",)), X, target, tolerance=0.01, **options)


def test_errors_that_add_up_beyond_the_limit_are_a_finding(tmp_path):
    assert drifting(10, max_error=0.02).ok
    report = drifting(10, max_error=0.005)
    assert (report.status, report.first.kind, report.first.nodes) == ("diverged", "accuracy", [])
    assert report.final_error == pytest.approx(1.001**10 - 1, rel=1e-3)
    assert '"t9" is 0.01, and max_error is 0.005' in str(report)
    assert "accuracy" in report._repr_html_() and report.to_html(tmp_path / "r.html").is_file()
    assert onnxdbg.load(report.save(tmp_path / "r")).to_dict() == report.to_dict()


def test_a_metric_may_be_a_similarity():
    def similarity(expected, actual):
        return 1 - np.abs(expected["t3"] - actual["t3"]).max()

    largest = np.abs(X["x"]).max() * (1.001**4 - 1)
    assert drifting(4, max_error=largest * 1.1, metric=similarity).ok
    assert drifting(4, max_error=largest * 0.9, metric=similarity).first.kind == "accuracy"
    assert drifting(4, max_error=1, metric=lambda *_: math.nan).first.kind == "accuracy"


def test_every_sample_counts():
    samples = [{"x": X["x"] / 100}, X, {"x": X["x"] / 10}]
    options = {"tolerance": 0.01, "max_error": 1e-3, "metric": lambda e, a: np.abs(e["t0"] - a["t0"]).max()}
    report = onnxdbg.diff(chain(1, ("Neg",)), samples, Planted({"n0": "slight"}), **options)
    assert (report.first.kind, report.first.sample) == ("accuracy", 1)


def test_a_rewrite_is_limited_too():
    exact = parse("g (float[3,4] x) => (float[3,4] y) { y = Sin(x) }")
    coarse = parse(
        """g (float[3,4] x) => (float[3,4] y) <float s = {0.01}, int8 z = {0}>
        { t = Sin(x)  q = QuantizeLinear(t, s, z)  y = DequantizeLinear(q, s, z) }"""
    )
    assert onnxdbg.diff(exact, X, converted=coarse, max_error=0.05).ok
    report = onnxdbg.diff(exact, X, converted=coarse, max_error=1e-4)
    assert report.first.kind == "accuracy" and "loses most at Sin#0" in report.first.message


def test_an_accepted_error_may_not_grow_without_bound():
    accepted = drifting(4, max_error=0.001).to_dict()
    assert decide(drifting(5, max_error=0.001), accepted).status == "match"
    assert decide(drifting(10, max_error=0.001), accepted).status == "diverged"


def test_a_limit_that_could_not_be_checked_does_not_pass():
    report = onnxdbg.diff(chain(2), X, Planted({"n0": "error"}), max_error=1)
    assert math.isnan(report.final_error) and "max_error was not checked" in str(report)
    assert decide(report, report.to_dict()).status == "inconclusive"
    unlimited = onnxdbg.diff(chain(2), X, Planted({"n0": "error"}))
    assert decide(unlimited, report.to_dict()).status == "match"
