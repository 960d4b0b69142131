import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from support import parse

from onnxdbg import OnnxdbgError
from onnxdbg.graph.model import Model
from onnxdbg.inputs.samples import prepare_samples


def generate(inputs, body, shapes=None, **weights):
    """The sample, once onnxruntime has shown that the model runs on it and gives finite values."""
    model = parse(f"g ({inputs}) => (y) {{ {body} }}")
    model.graph.output[0].ClearField("type")
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    for name, value in weights.items():
        array = np.ones(value, np.float32) if isinstance(value, tuple) else np.array(value, np.int64)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    (sample,) = prepare_samples(Model(model), None, [], shapes)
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


def shapes_of(sample):
    return {name: value.shape for name, value in sample.items()}


DECODER = """
    new = Gather(table, input_ids)  keys = Concat<axis = 1>(history, new)
    mask = Cast<to = 1>(attention_mask)  wide = Unsqueeze(mask, last)  y = Mul(keys, wide)
"""


@pytest.mark.parametrize(
    ("new", "past", "total", "cache"),
    [("n", "p", "t", "history"), ("seq", "past", "seq", "past_key"), ("?", "?", "?", "past_key")],
)
@pytest.mark.parametrize(
    ("shapes", "lengths"),
    [
        (None, {}),
        ({"input_ids": (3, 16)}, {"input_ids": (3, 16)}),
        ({"input_ids": (1, 1), "attention_mask": (1, 9)}, {"input_ids": (1, 1), "attention_mask": (1, 9)}),
    ],
)
def test_a_decoder_runs_however_its_lengths_are_named(new, past, total, cache, shapes, lengths):
    inputs = f"int64[B,{new}] input_ids, int64[B,{total}] attention_mask, float[B,{past},4] {cache}"
    sample = generate(inputs, DECODER.replace("history", cache), shapes, table=(20, 4), last=[2])
    assert sample[cache].shape[1] > 0
    assert lengths.items() <= shapes_of(sample).items()


def test_a_decoder_takes_an_empty_cache_and_leaves_the_mask_of_its_encoder():
    inputs = (
        "int64[B,n] input_ids, int64[B,t] attention_mask, float[B,p,4] history, "
        "float[B,m] encoder_attention_mask, float[B,m,4] past_encoder_key"
    )
    sizes = shapes_of(generate(inputs, DECODER, {"p": 0, "n": 4, "m": 9}, table=(20, 4), last=[2]))
    assert (sizes["attention_mask"], sizes["encoder_attention_mask"]) == ((2, 4), (2, 9))


def tree(feature):
    return f"""ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0,0,0], nodes_nodeids = [0,1,2],
        nodes_featureids = [{feature},0,0], nodes_modes = ["BRANCH_LEQ","LEAF","LEAF"], nodes_values = [0.0,0.0,0.0],
        nodes_truenodeids = [1,0,0], nodes_falsenodeids = [2,0,0], target_treeids = [0,0], target_nodeids = [1,2],
        target_ids = [0,0], target_weights = [1.0,2.0]>"""


@pytest.mark.parametrize("declared", ["float[N,F] x", "float[?,?] x", "float[] x"])
@pytest.mark.parametrize(
    "body",
    [
        f"y = {tree(19)}(x)",
        f"s = ai.onnx.ml.Scaler<offset = {[0.5] * 20}, scale = {[2.0] * 20}>(x)  y = {tree(3)}(s)",
        f"y = ai.onnx.ml.LinearRegressor<targets = 2, coefficients = {[1.0] * 40}, intercepts = [0.0,1.0]>(x)",
        "y = Gather<axis = 1>(x, columns)",
    ],
)
def test_a_classical_model_gets_the_features_that_it_reads(declared, body):
    assert generate(declared, body, columns=[3, -20])["x"].shape == (2, 20)


def test_given_sizes_reach_every_input_that_shares_them():
    body = "y = Add(a, b)"
    assert shapes_of(generate("float[B,T] a, float[B,T] b", body, {"a": (1, 16)})) == {
        "a": (1, 16),
        "b": (1, 16),
    }
    assert shapes_of(generate("float[?,?] a, float[?,?] b", body, {"b": [1, 16]}))["a"] == (1, 16)
    assert shapes_of(generate("float[B,T] a, float[B,T] b", body, {"B": 5}))["b"] == (5, 7)
    assert shapes_of(generate("float[] a, float[N] b", body, {"a": (1, 2, 3), "b": 3}))["a"] == (1, 2, 3)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"z": (2, 3)}, r"no input or dimension 'z'.*x float32\[B,3\].*dimensions are B"),
        ({"x": (2, 4)}, r"is float32\[B,3\], which \[2, 4\] does not fit"),
        ({"x": (2,)}, "does not fit"),
        ({"B": [(2, 3)]}, "one number"),
        ({"B": -1}, "whole numbers"),
        ({"x": "2x3"}, "whole numbers"),
        ({"x": (2, 3), "B": 4}, "'B' as 4, but as 2"),
        ({"B": 10**12}, "GB"),
        ((2, 3), "must be a dict"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, cause):
    with pytest.raises(OnnxdbgError, match=cause):
        generate("float[B,3] x", "y = Relu(x)", shapes)
