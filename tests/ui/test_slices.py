import base64
import json

import ml_dtypes
import numpy as np
import pytest

from onnxdbg.base.records import Tensor
from onnxdbg.base.store import write_values
from onnxdbg.present.ui.slices import Slicer

MASK = np.finfo(np.float32).min


@pytest.fixture
def slicer(tmp_path):
    def make(expected, actual):
        stored = write_values(tmp_path / "values", {"expected": expected, "actual": actual})
        return Slicer(Tensor("t", expected_source=stored["expected"], actual_source=stored["actual"]))

    return make


def decoded(plane, key="values", dtype="<f8"):
    return np.frombuffer(base64.b64decode(plane[key]), dtype)


PAIRS = {
    "scalar": (np.float32(1), np.float32(2)),
    "scalar integer": (np.int64(1), np.int32(2)),
    "scalar NaN": (np.float32(1), np.float32("nan")),
    "scalar string": (np.array("a"), np.array("b")),
    "empty": (np.zeros((0, 3)), np.zeros((0, 3))),
    "empty batch": (np.zeros((0, 3, 4)), np.ones((2, 3, 4))),
    "lost rank": (np.ones((2, 3, 1)), np.float64(0)),
    "other size": (np.ones((200, 300)), np.ones((5, 7))),
    "strings": (np.array([["a", "b"]]), np.array([["a", "<b>"]])),
    "string and number": (np.array(["1"]), np.array([1])),
    "bfloat16": (np.ones(300, ml_dtypes.bfloat16), np.zeros(300, ml_dtypes.bfloat16)),
    "float8": (np.ones(3, ml_dtypes.float8_e4m3fn), np.full(3, np.nan, ml_dtypes.float8_e4m3fn)),
    "int4": (np.ones(3, ml_dtypes.int4), np.zeros(3, ml_dtypes.int4)),
    "bool": (np.eye(40, dtype=bool), np.zeros((40, 40), bool)),
    "complex": (np.array([1j, 2]), np.array([-1j, 2])),
    "not finite": (np.array([np.nan, np.inf, 1]), np.array([np.nan, -np.inf, np.nan])),
    "limits of float64": (np.array([1.7e308, 5e-324, 0]), np.array([-1.7e308, 0, 1.7e308])),
    "sequences": ([np.ones(2), np.ones(3)], [np.ones(2)]),
    "empty sequence": ([], []),
    "one side": (np.ones((4, 500)), None),
    "one side at float64's limits": (np.array([1.7e308, -1.7e308, 0]), None),
    "one side of integers": (np.array([2**63 - 1, 2**63 - 3]), None),
    "one side of booleans": (np.eye(3, dtype=bool), None),
    "neither": (None, None),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("numbers", [None, True, False])
@pytest.mark.parametrize("name", PAIRS)
def test_every_kind_of_value_gives_strict_json(slicer, name, numbers):
    view = json.loads(json.dumps(slicer(*PAIRS[name]).view(numbers=numbers), allow_nan=False))
    assert ("expected" in view["planes"]) == (name not in ("neither", "empty sequence"))


def test_one_outlier_survives_in_a_large_tensor(slicer):
    expected = np.random.default_rng(0).normal(size=(2, 700, 1001)).astype(np.float32)
    actual = expected.copy()
    actual[1, 699, 1000] += 0.25
    view = slicer(expected, actual).view()
    assert (view["at"], view["marked"], view["numbers"]) == ([1, 699, 1000], 1, False)
    plane = view["planes"]["difference"]
    assert decoded(plane).size < 13_000
    assert decoded(plane).max() == pytest.approx(0.25)
    assert decoded(plane, "places", "<u4")[decoded(plane).argmax()] == 700 * 1001 - 1
    assert view["histogram"]["equal"] == expected.size - 1
    ((low, high, count),) = [bar for bar in view["histogram"]["bars"] if bar[2]]
    assert (low < 0.25 < high, count) == (True, 1)


def test_any_two_axes_can_be_shown(slicer):
    values = np.arange(24).reshape(2, 3, 4)
    view = slicer(values, values).view(at=[0, 2, 0], axes=[2, 0])
    assert view["planes"]["actual"]["cells"] == values[:, 2, :].T.astype(str).tolist()


def test_large_integers_that_differ_by_one_are_marked(slicer):
    view = slicer(np.array([2**60, 2**60]), np.array([2**60, 2**60 + 1])).view()
    assert view["planes"]["actual"]["marks"] == [[False, True]]
    assert view["worst"][0]["actual"] == str(2**60 + 1)


@pytest.mark.parametrize(("mask", "stand_in"), [(MASK, -np.inf), (MASK, -1e4), (-1e4, -1e4)])
def test_masks_hide_neither_the_scale_nor_a_fault(slicer, mask, stand_in):
    view = slicer(np.float32([mask, 1, 2]), np.float32([stand_in, 1, 2.01])).view()
    assert [row["index"] for row in view["worst"]] == [(2,)]
    assert (view["statistics"]["expected"]["min"], view["marked"]) == (1, 1)


def test_a_sequence_opens_at_the_item_that_differs(slicer):
    view = slicer([np.ones(2), np.ones(3)], [np.ones(2), np.zeros(3)]).view()
    assert (view["item"], view["items"], view["marked"]) == (1, 2, 3)


@pytest.mark.parametrize("sign", [1, -1])
def test_large_values_are_not_taken_for_masks(slicer, sign):
    expected = sign * np.exp(np.float32([70, 75, 80, 85]))
    view = slicer(expected, 2 * expected).view()
    assert (view["unequal"], view["worst"][0]["index"], view["masks"]) == (4, (3,), {})
    assert view["statistics"]["expected"]["max"] == expected.max()


def test_a_mask_that_is_lost_is_a_difference(slicer):
    assert slicer(np.float32([MASK, 1, 2]), np.float32([0, 1, 2])).view()["marked"] == 1


@pytest.mark.parametrize("far", [np.int64(2**63 - 200), np.int64(-(2**63)), np.uint64(2**64 - 200)])
def test_the_error_of_large_integers_is_exact(slicer, far):
    view = slicer(np.array([far, far]), np.array([far, far + type(far)(100)])).view(numbers=False)
    assert view["worst"][0]["error"] == "100"
    assert decoded(view["planes"]["difference"]).tolist() == [0, 100]
    assert view["statistics"]["actual"]["max"] == str(int(far) + 100)


def test_nan_on_one_side_reads_nan(slicer):
    view = slicer(np.float32([1, 2]), np.float32([np.nan, np.inf])).view(numbers=False)
    assert [row["error"] for row in view["worst"]] == ["NaN", "inf"]
    assert np.isnan(decoded(view["planes"]["difference"])[0])


def test_one_side_gets_a_histogram_of_its_values_and_opens_on_its_nan(slicer):
    view = slicer(np.float32([[MASK, 0, 0], [-np.inf, np.nan, 4]]), None).view()
    assert (view["at"], [row["value"] for row in view["extremes"]]) == ([1, 1], ["nan", "-inf", "4.0"])
    assert [count for _, _, count in view["spread"] if count] == [2, 1]
