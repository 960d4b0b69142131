import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from support import parse

from onnxdbg.graph.inputs import prepare_samples
from onnxdbg.graph.model import Model


def generate(inputs, body, **weights):
    """The sample, once onnxruntime has shown that the model runs on it and gives finite values."""
    model = parse(f"g ({inputs}) => (y) {{ {body} }}")
    model.graph.output[0].ClearField("type")
    for name, value in weights.items():
        array = np.ones(value, np.float32) if isinstance(value, tuple) else np.array(value, np.int64)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    (sample,) = prepare_samples(Model(model), None, [])
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, sample)
    assert result.size
    assert result.dtype == object or np.isfinite(result).all()
    return sample


def test_generated_inputs_are_seeded_and_labelled():
    model, notes = Model(parse("g (float[N,M] x, float[1] w = {1}) => (y) { y = Add(x, w) }")), []
    (first,), (second,) = prepare_samples(model, None, notes), prepare_samples(model, None, [])
    assert list(first) == ["x"]
    np.testing.assert_array_equal(first["x"], second["x"])
    assert "generated from a fixed seed: x float32[2,7]" in notes[0]


def test_symbols_differ_and_none_is_one():
    sample = generate("float[B,M,K] a, float[B,K,N] b", "y = MatMul(a, b)")
    sizes = {*sample["a"].shape, *sample["b"].shape}
    assert len(sizes) == 4
    assert 1 not in sizes


def test_indices_cover_the_table():
    body = "flat = Flatten(ids)  wide = Cast<to = 7>(flat)  y = Gather(table, wide)"
    ids = generate("int32[N,500] ids", body, table=(20, 4))["ids"]
    assert set(ids.flat) == set(range(20))


def test_scattered_indices_are_distinct():
    sample = generate("float[5,2] x, int64[4,2] i, float[4,2] u", "y = ScatterElements(x, i, u)")
    assert [len(set(column)) for column in sample["i"].T] == [4, 4]


def test_a_mask_pads_only_the_last_item():
    mask = generate("int64[B,6] attention_mask", "y = Identity(attention_mask)")["attention_mask"]
    assert mask.tolist() == [[1] * 6, [1] * 4 + [0] * 2]


def test_lengths_reach_the_padded_length():
    sample = generate("float[B,80,T] audio, int64[B] audio_lengths", "y = Identity(audio)")
    assert sample["audio_lengths"].max() == sample["audio"].shape[2] > sample["audio_lengths"].min()


@pytest.mark.parametrize(
    "total", ["total_sequence_length", "past_sequence_length + 1", "past_sequence_length + seq"]
)
def test_a_mask_covers_cached_and_new_tokens(total):
    inputs = f'float[B,seq] new, float[B,past_sequence_length] old, float[B,"{total}"] mask'
    sample = generate(inputs, "all = Concat<axis = 1>(old, new)  y = Mul(all, mask)")
    assert sample["old"].shape != sample["new"].shape


@pytest.mark.parametrize(
    ("inputs", "body", "weights"),
    [
        ("float[A,4] a, float[B,4] b", "y = Add(a, b)", {}),
        ("float[?,?] a, float[?,?] b", "y = MatMul(a, b)", {}),
        ("float[A,B] a, float[C] b", "y = Add(a, b)", {}),
        ("float[N,K] x", "y = MatMul(x, w)", {"w": (17, 2)}),
        ("float[N,K] x", "y = Gemm<transB = 1>(x, w)", {"w": (2, 17)}),
        (
            "float[N,C,H,W] x",
            "t = Conv<strides = [4, 4]>(x, w)  y = MaxPool<kernel_shape = [8, 8]>(t)",
            {"w": (2, 3, 7, 7)},
        ),
        ("int64[N,50] i", "t = Sub(i, k)  y = Gather(w, t)", {"w": (3, 2), "k": 10}),
        ("float[N,M] x, int64[N,40] i", "y = GatherElements<axis = 1>(x, i)", {}),
        ("float[2,9] x, int64[30,2] i", "y = GatherND(x, i)", {}),
        ("float[N,3,4] x, int64[2] s", "y = Reshape(x, s)", {}),
        ("float[N,3,4] x, int64[R] s", "y = Reshape(x, s)", {}),
        ("float[5,1] x, int64[3] s", "y = Expand(x, s)", {}),
        ("float[2,2] x, int64[1] k", "y, i = TopK(x, k)", {}),
        ("float[N,M] x, int64[1] axes", "y = ReduceSum(x, axes)", {}),
        ("float[N,M] x, int32 axis", "y = CumSum(x, axis)", {}),
        ("float[3,1] x, int64[1] axes", "y = Squeeze(x, axes)", {}),
        ("float[3,4] x, int64[2] s, int64[2] e, int64[2] a, int64[2] p", "y = Slice(x, s, e, a, p)", {}),
        ("float[7] x, int64[3] sizes", "y, b, c = Split(x, sizes)", {}),
        ("float[3,4] x, int64[P] pads", "y = Pad(x, pads)", {}),
        ("float[1,2,3,4] x, float[4] s", 'y = Resize<mode = "linear">(x, "", s)', {}),
        ("float a, float b, float c", "y = Range(a, b, c)", {}),
        ("int64[2] s", "y = ConstantOfShape(s)", {}),
        ("int32[99] a, int32[99] b", "y = Div(a, b)", {}),
        ("float[99] a, float[99] b", "s = Log(a)  t = Acos(b)  y = Add(s, t)", {}),
        ("float[T,B] x, int64[B] n", "y = ReverseSequence(x, n)", {}),
        ("seq(float[N]) s, int64 at", "y = SequenceAt(s, at)", {}),
        ("string[N] s", "y = Identity(s)", {}),
        ("bool[N] c, uint8[N] a, uint8[N] b", "y = Where(c, a, b)", {}),
    ],
)
def test_models_run_on_what_is_generated(inputs, body, weights):
    assert len(generate(inputs, body, **weights)) == inputs.count(", ") + 1
