import dataclasses

import pytest
import support

import onnxdbg
from onnxdbg.testing import assert_matches

TOP_K = support.parse(
    "g (float[3,4] x) => (float[3,2] v, int64[3,2] i) <int64[1] k={2}> { [top] v,i=TopK(x,k) }"
)


def test_a_correct_conversion_passes_and_gives_its_report(converters):
    assert assert_matches(TOP_K, None, converters.correct).step("top").verdict == "match"


def test_equal_values_in_another_dtype_fail_with_the_short_report(converters):
    with pytest.raises(AssertionError, match=r'(?s)top \(TopK\), output "i": dtype.*int64.*int32') as caught:
        assert_matches(TOP_K, None, converters.narrow, min_coverage=0)
    assert caught.value.report.first.kind == "dtype"


def test_an_inconclusive_run_fails_unless_its_coverage_is_accepted(converters, monkeypatch):
    report = onnxdbg.diff(TOP_K, None, converters.correct)
    half = dataclasses.replace(report, coverage=0.5)
    monkeypatch.setattr("onnxdbg.testing.diff", lambda *_, **__: half)
    for options in ({}, {"min_coverage": 0.6}):
        with pytest.raises(AssertionError, match=r"Coverage is 0\.5"):
            assert_matches(TOP_K, None, "ort", **options)
    assert assert_matches(TOP_K, None, "ort", min_coverage=0.5) is half
    half = dataclasses.replace(half, unexplained=True)
    with pytest.raises(AssertionError, match="final outputs"):
        assert_matches(TOP_K, None, "ort", min_coverage=0.5)


def test_a_run_that_had_no_time_fails(converters):
    with pytest.raises(AssertionError, match="Inconclusive"):
        assert_matches(TOP_K, None, converters.narrow, budget=0)


@pytest.mark.parametrize("share", [80, -1, "all", float("nan")])
def test_coverage_is_a_share(share):
    with pytest.raises(onnxdbg.OnnxdbgError, match="min_coverage"):
        assert_matches(TOP_K, min_coverage=share)
