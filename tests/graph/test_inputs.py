import collections
import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from support import parse

from onnxdbg import OnnxdbgError
from onnxdbg.graph.model import Model
from onnxdbg.inputs.samples import prepare_samples

X, IDS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([4, 5], np.int64)
TWO = "float[N,3] x, int64[N] ids"


def prepare(declared, inputs, notes=None):
    model = Model(parse(f"g ({declared}) => (y) {{ y = Identity(x) }}"))
    return prepare_samples(model, inputs, [] if notes is None else notes)


def assert_both(samples, count=1):
    assert [list(sample) for sample in samples] == [["x", "ids"]] * count
    for sample in samples:
        np.testing.assert_array_equal(sample["x"], X, strict=True)
        np.testing.assert_array_equal(sample["ids"], IDS, strict=True)


def write_data_set(folder, *protos):
    folder.mkdir()
    for index, proto in enumerate(protos):
        (folder / f"input_{index}.pb").write_bytes(proto.SerializeToString())
    return folder


@pytest.mark.parametrize(
    "inputs",
    [
        {"ids": IDS, "x": X},
        collections.UserDict(x=X, ids=IDS),
        [X, IDS],
        (X.astype(">f4"), IDS.astype(">i8")),
        (np.asfortranarray(X), np.repeat(IDS, 2)[::2]),
        (np.broadcast_to(X, X.shape), np.frombuffer(IDS.tobytes(), np.int64)),
    ],
)
def test_forms_that_need_no_note(inputs):
    notes = []
    samples = prepare(TWO, inputs, notes)
    assert_both(samples)
    assert all(array.flags.c_contiguous for array in samples[0].values())
    assert not notes


def test_samples_share_their_notes():
    notes = []
    assert_both(prepare(TWO, [{"x": X.tolist(), "ids": IDS.astype(np.int32), "label": 1}] * 2, notes), 2)
    assert notes == [
        "Ignored 'label': the model has no such input.",
        "The input 'x' was cast from float64 to float32.",
        "The input 'ids' was cast from int32 to int64.",
    ]


def test_a_bad_sample_is_named():
    with pytest.raises(OnnxdbgError, match=r"Sample 1: Missing the input 'ids' \(int64\[N\]\); got 'x'"):
        prepare(TWO, [{"x": X, "ids": IDS}, {"x": X}])


def test_numpy_files(tmp_path):
    np.savez(tmp_path / "named.npz", ids=IDS, x=X)
    np.savez_compressed(tmp_path / "unnamed.npz", X, IDS)
    np.save(tmp_path / "x.npy", X)
    assert_both(prepare(TWO, str(tmp_path / "named.npz")))
    assert_both(prepare(TWO, [tmp_path / "named.npz", str(tmp_path / "unnamed.npz")]), 2)
    with np.load(tmp_path / "named.npz") as opened:
        assert_both(prepare(TWO, opened))
    for inputs in (tmp_path / "x.npy", X, [X]):
        np.testing.assert_array_equal(prepare("float[N,3] x", inputs)[0]["x"], X)


def test_data_sets(tmp_path):
    write_data_set(tmp_path / "test_data_set_0", numpy_helper.from_array(X), numpy_helper.from_array(IDS))
    by_name = numpy_helper.from_array(IDS, "ids"), numpy_helper.from_array(X, "x")
    assert_both(prepare(TWO, write_data_set(tmp_path / "test_data_set_1", *by_name)))
    assert_both(prepare(TWO, tmp_path), 2)


def test_data_set_with_more_than_ten_inputs(tmp_path):
    folder = write_data_set(
        tmp_path / "set", *(numpy_helper.from_array(np.array(i, np.int64)) for i in range(12))
    )
    (sample,) = prepare(", ".join(f"int64 x{i}" for i in range(12)), folder)
    assert list(sample.values()) == list(range(12))


def test_sequences_and_optionals(tmp_path):
    declared = "seq(float[N,3]) x, optional(int64[2]) o"
    folder = write_data_set(
        tmp_path / "set", numpy_helper.from_list([X, X[:1]]), numpy_helper.from_optional(None)
    )
    for inputs in (folder, {"x": (X, X[:1])}, [[X, X[:1]], None]):
        (sample,) = prepare(declared, inputs)
        assert [item.shape for item in sample["x"]] == [(2, 3), (1, 3)]
        assert sample["o"] is None


@pytest.mark.parametrize("value", [["a", "é"], np.array(["a", "é"]), np.array([b"a", "é".encode()])])
def test_strings(value):
    array = prepare("string[2] x", {"x": value})[0]["x"]
    assert (array.dtype, array.tolist()) == (object, ["a", "é"])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", ml_dtypes.bfloat16), ("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("int4", ml_dtypes.int4)],
)
def test_narrow_types(tmp_path, name, dtype):
    np.savez(tmp_path / "raw.npz", x=X.astype(dtype))
    for inputs in (X, X.astype(int), X.astype(dtype), tmp_path / "raw.npz"):
        array = prepare(f"{name}[2,3] x", inputs)[0]["x"]
        assert array.dtype == dtype
        assert array.astype(np.float32).tolist() == X.tolist()


def test_scalars_and_empty_arrays():
    (sample,) = prepare("float x, int64[N] none", [2.5, []])
    assert (sample["x"].shape, sample["none"].shape, sample["none"].dtype) == ((), (0,), np.int64)


def test_an_input_with_an_initializer_is_there_only_if_given():
    declared = "float[2] w = {1, 2}, float[N,3] x"
    assert list(prepare(declared, X)[0]) == ["x"]
    assert prepare(declared, {"x": X, "w": [3, 4]})[0]["w"].tolist() == [3, 4]


def test_one_symbol_with_two_sizes_gets_a_note():
    notes = []
    prepare(TWO, [X, IDS[:1]], notes)
    assert "'N' is 2 in the input 'x' but 1 in 'ids'" in notes[0]


@pytest.mark.parametrize(
    ("declared", "value", "cause"),
    [
        ("float[N,3]", X[0], r"expected float32\[N,3\], got float32\[3\]. Its rank"),
        ("float[N,3]", X.T, "fixes axis 1 at 3, not 2"),
        ("int32[1]", np.array([2**31]), "change the value 2147483648"),
        ("uint64[1]", np.array([-1]), "change the value -1"),
        ("int64[1]", np.array([2**63], np.uint64), "change the value"),
        ("int64[1]", [1.5], "change the value 1.5"),
        ("int64[1]", [np.nan], "change the value nan"),
        ("int4[1]", [8], "change the value 8"),
        ("bool[1]", [2], "change the value 2"),
        ("float[1]", [2**24 + 1], "change the value 16777217"),
        ("double[1]", [2**53 + 1], "change the value"),
        ("float16[1]", [1e6], "change the value"),
        ("float[1]", [1j], "real numbers"),
        ("float[1]", ["1"], "Pass numbers"),
        ("string[1]", [1], "Pass strings"),
        ("float[2,2]", [[1, 2], [3]], "cannot make an array"),
        ("float[1]", None, "got None"),
        ("seq(float[1])", 1.0, "list of arrays"),
        ("map(int64, float)", {1: 2.0}, "holds a map"),
    ],
)
def test_wrong_values_are_refused(declared, value, cause):
    with pytest.raises(OnnxdbgError, match=f"'x'.*{cause}"):
        prepare(f"{declared} x", {"x": value})


def test_a_wrong_count_is_refused():
    with pytest.raises(OnnxdbgError, match=r"takes 2 inputs, 'x' .* but one value came"):
        prepare(TWO, X)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    payload = np.array([Touches(tmp_path / "unpickled")])
    np.save(tmp_path / "a.npy", payload)
    np.savez(tmp_path / "b.npz", x=payload)
    (tmp_path / "c.npz").write_bytes(pickle.dumps(payload))
    for name in ("a.npy", "b.npz", "c.npz"):
        with pytest.raises(OnnxdbgError, match=r"pickle.*never loaded"):
            prepare("string[1] x", tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_bad_files_are_refused(tmp_path):
    np.savez(tmp_path / "whole.npz", x=X)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:100])
    (tmp_path / "lfs.npz").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty.npy").touch()
    causes = {
        "cut.npz": "truncated",
        "lfs.npz": "LFS",
        "empty.npy": "is empty",
        "no.npz": "not exist",
        "nothing": "input_0",
    }
    (tmp_path / "nothing").mkdir()
    for name, cause in causes.items():
        with pytest.raises(OnnxdbgError, match=cause):
            prepare("float[N,3] x", tmp_path / name)
