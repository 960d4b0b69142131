"""The generator alone, with no target."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from onnxdbg.sweep.variations import signature
from onnxdbg.sweep.variations.stream import Stream
from onnxdbg.sweep.variations.validation import Validator
from onnxdbg.sweep.variations.variation import Operand, Variation


@pytest.fixture(scope="module")
def validator():
    with Validator() as validator:
        yield validator


def first(count, op_type, validator, seed=0):
    return list(itertools.islice(Stream(op_type, [], validator, seed), count))


def node(op_type, *arrays, opset=18, outputs=1, **attributes):
    operands = tuple(Operand(np.array(array)) for array in arrays)
    return Variation(op_type, "", opset, attributes, operands, (True,) * outputs)


@pytest.mark.parametrize("op_type", ["Gather", "ReduceMax", "Slice"])
def test_every_kind_of_variation_comes_early(op_type, validator):
    variations = [valid.variation for valid in first(150, op_type, validator)]
    data = [variation.inputs[0] for variation in variations]
    others = [operand for variation in variations for operand in variation.inputs[1:] if operand]
    assert any((operand.value < 0).any() for operand in others)
    assert any(operand.value.size == 0 for operand in data)
    assert any(operand.symbolic for operand in data)
    assert {operand.constant for operand in data} == {operand.constant for operand in others} == {True, False}
    assert len({operand.value.dtype for operand in data}) >= 4
    assert len({operand.value.ndim for operand in data}) >= 4
    assert len({variation.opset for variation in variations}) >= 3
    assert len({(len(variation.inputs), *variation.attributes) for variation in variations}) >= 2


def test_zero_rank_tensors_and_sizes_that_do_not_divide(validator):
    assert any(valid.variation.shape == () for valid in first(60, "Add", validator))
    splits = [valid.variation for valid in first(60, "Split", validator)]
    parts = [(v.shape[v.attributes.get("axis", 0)], v.attributes.get("num_outputs", 1)) for v in splits]
    assert len({(size, count) for size, count in parts if size % count}) >= 3


@pytest.mark.parametrize("op_type", ["Pad", "Conv", "LayerNormalization", "SequenceAt"])
def test_what_is_kept_is_valid_and_undisputed(op_type, validator):
    kept = first(25, op_type, validator)
    assert len({valid.variation.fingerprint() for valid in kept}) == len(kept) >= 5
    for valid in kept:
        onnx.checker.check_model(valid.model, full_check=True)
        if "bfloat16" in str(valid.variation):  # which InferenceSession.run cannot carry
            continue
        expected = onnxruntime.InferenceSession(valid.model).run(None, valid.inputs)
        for one, other in zip(expected, ReferenceEvaluator(valid.model).run(None, valid.inputs), strict=True):
            np.testing.assert_allclose(one.astype(float), other.astype(float), rtol=0.02, atol=0.1)


def test_a_seed_fixes_the_order(validator):
    def prints(seed):
        return [valid.variation.fingerprint() for valid in first(30, "Tile", validator, seed)]

    assert prints(1) == prints(1) != prints(2)


X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    ("valid", "invalid"),
    [
        (node("Gather", X, [-1], opset=11), node("Gather", X, [-1], opset=10)),
        (node("ScatterND", X, [[0], [1]], X), node("ScatterND", X, [[0], [-2]], X)),
        (node("Add", np.int8([60]), np.int8([60])), node("Add", np.int8([100]), np.int8([100]))),
        (node("Sqrt", X), node("Sqrt", -X)),
        (node("Cast", X, to=onnx.TensorProto.UINT8), node("Cast", -X, to=onnx.TensorProto.UINT8)),
        (node("Mod", [7.25], [0.15], fmod=1), node("Mod", np.float16([7.2]), np.float16([0.15]), fmod=1)),
        (node("Div", [-7], [2]), node("Div", [-7], [0])),
        (node("Pad", X, [0, 1, 0, 1], mode=b"wrap", opset=19), node("Pad", X, [0, 1, 0, 1], mode=b"wrap")),
    ],
    ids=lambda variation: variation.op_type,
)
def test_what_the_spec_forbids_or_leaves_open_is_dropped(valid, invalid, validator):
    assert validator.validate(lambda: valid)
    assert validator.validate(lambda: invalid) is None


def test_an_input_becomes_an_attribute_in_an_older_opset_and_back():
    old = signature.with_opset(node("Unsqueeze", X, [1]), 11)
    assert (old.attributes, len(old.inputs)) == ({"axes": [1]}, 1)
    new = signature.with_opset(old, 13)
    assert (new.attributes, new.inputs[1].value.tolist()) == ({}, [1])
