"""Properties of the distance between two arrays, on which every verdict rests."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from onnxdbg.base.records import Difference
from onnxdbg.measure.distance import measure

SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)
FLOATS = arrays.arrays(st.sampled_from(["f2", "f4", "f8"]), arrays.array_shapes(min_dims=0, min_side=0))
ORDINARY = arrays.arrays("f8", st.integers(1, 30), elements=st.floats(1, 1000))


@SEEDED
@given(FLOATS)
def test_an_array_is_at_no_distance_from_itself(values):
    assert measure(values, values.copy()) == Difference()


@SEEDED
@given(ORDINARY, st.floats(1e-6, 10), st.integers(-200, 200))
def test_the_error_is_relative_at_any_magnitude(values, error, exponent):
    values = values * 10.0**exponent
    np.testing.assert_allclose(measure(values, values * (1 + error)).l2, error, rtol=1e-6)


@SEEDED
@given(ORDINARY, st.sampled_from([np.nan, np.inf, -np.inf]), st.data())
def test_one_value_that_is_not_finite_is_counted(values, odd, data):
    changed = values.copy()
    changed[data.draw(st.integers(0, len(values) - 1))] = odd
    assert measure(values, changed).nonfinite == measure(changed, values).nonfinite == 1


@SEEDED
@given(st.integers(-(2**63), 2**63 - 2))
def test_neighbouring_integers_differ_however_large(value):
    assert measure(np.int64([value]), np.int64([value + 1])).unequal == 1
