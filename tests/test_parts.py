import ml_dtypes
import numpy as np
import pytest

from onnxdbg.measure.parts import error_above, split, worst_part
from onnxdbg.measure.precision import BFLOAT16, FLOAT16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f4")


def detections(boxes=400, bias=-2):
    values = 1 / (1 + np.exp(-normal(1, 84, boxes) - np.r_[[0] * 4, [bias] * 80][:, None].astype("f4")))
    values[:, :4] *= 640
    return values


LAYOUTS = {
    "[:, 4:84]": lambda y: y,
    "[:, :, 4:84]": lambda y: y.transpose(0, 2, 1),
    "[4:84]": lambda y: y[0, :, 0],
}


@pytest.mark.parametrize("where", LAYOUTS)
@pytest.mark.parametrize("bias", [-2, -7])
def test_scores_are_seen_beside_boxes(where, bias):
    right, wrong = detections(bias=bias), detections(bias=bias)
    wrong[:, 4:] = 0
    part, error = worst_part(LAYOUTS[where](right), LAYOUTS[where](wrong), FLOAT16)
    assert str(part) == where and error > 0.1


def test_a_flattened_tensor_has_parts_too():
    right = detections().reshape(1, -1)
    right[0, :1600] = np.linspace(0, 640, 1600)[np.random.default_rng(0).permutation(1600)]
    part, error = worst_part(right, np.where(np.arange(right.size) < 1600, right, 0))
    assert (str(part), error) == (".flat[1600:33600]", pytest.approx(1))


@pytest.mark.parametrize("width", [5, 6, 7, 16])
def test_the_columns_of_a_flattened_table_are_parts(width):
    table = np.random.default_rng(0).uniform(0, 1, (400, width)).astype("f4")
    table[:, :-1] *= 640
    right = table.reshape(-1)
    assert worst_part(right, (table * (np.arange(width) < width - 1)).reshape(-1))[1] == pytest.approx(1)
    assert worst_part(right, right.astype("f2").astype("f4"), FLOAT16)[1] < 0.005
    assert worst_part(normal(400 * width), normal(400 * width)) is None


def test_sizes_that_fall_without_a_gap_are_cut_too():
    right = normal(64, 12) * 3.0 ** -np.arange(12, dtype="f4") * 1e4
    assert worst_part(right, right * (np.arange(12) < 10))[1] > 0.9


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, FLOAT16), (ml_dtypes.bfloat16, BFLOAT16)])
@pytest.mark.parametrize("bias", [-2, -12, -20])
def test_rounding_leaves_every_part_close(dtype, precision, bias):
    right = detections(bias=bias)
    assert worst_part(right, right.astype(dtype).astype("f4"), precision)[1] < 0.005


@pytest.mark.parametrize("shape", [(1, 1000), (10,), (3, 4), (2, 7, 384), (1, 64, 7, 7), (40000,), ()])
def test_values_that_are_small_by_chance_are_no_part(shape):
    for seed in range(20):
        values = normal(*shape, seed=seed)
        assert not split(values) and not split(np.maximum(values, 0))


def test_masks_and_nan_make_no_part():
    values = normal(32, 32)
    values[:, 20:], values[0, 0] = -1e9, np.nan
    assert not split(values)
    assert not split(np.arange(100) ** 4) and not split(np.zeros(9, "f4")) and not split(None)


def test_next_to_nothing_is_no_excuse_for_a_value_that_is_not():
    nothing = np.full(10_000, 1e-7, "f4")
    assert error_above(0.02, nothing, nothing * 37) < 0.001
    assert error_above(0, nothing, nothing * 37) == pytest.approx(36)
    for wrong in (0.01, 0.5):
        assert error_above(0.02, nothing, np.r_[nothing[1:], np.float32(wrong)]) > 0.4
