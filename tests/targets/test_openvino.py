import numpy as np
import pytest
import support
from support import parse

X = np.random.default_rng(0).standard_normal((32, 32)).astype(np.float32)
PRODUCT = "g (float[n,32] x, float[32,32] w) => (float[n,32] y) { [mm] m = MatMul(x, w) [relu] y = Relu(m) }"


@pytest.mark.parametrize("release", [support.OPENVINO, "openvino==2026.1.0"])
def test_dropped_renamed_and_repeated_ports_are_bound(release, make, run):
    model = parse(
        """g (float[1] unused, float[1] a, float[1] b, float[1] like, float[1] c)
          => (float[1] r, float[1] p, float[1] q, float[1] c, float[1] s, float[1] t) {
            p = Dropout(b)  q = Sum(a)  r = CastLike(c, like)  s = Sub(p, q)  t = Dropout(s) }"""
    )
    feeds = {name: np.array([2**n], "f") for n, name in enumerate(["unused", "a", "b", "like", "c"])}
    arrays = run(make("OpenVINO", release=release), model, feeds).arrays
    assert [arrays[name].item() for name in "rpqcst"] == [16, 4, 2, 16, 2, 2]


def test_strings_and_empty_tensors_pass(make, run):
    model = parse("g (string[1,2] s, float[0,2] e) => (string[1,2] s, float[0,2] y) { y = Relu(e) }")
    feeds = {"s": np.array([["é", "two"]], object), "e": np.zeros((0, 2), "f")}
    arrays = run(make("OpenVINO"), model, feeds).arrays
    assert (arrays["s"].tolist(), arrays["y"].shape) == ([["é", "two"]], (0, 2))


@pytest.mark.parametrize("device", ["CPU", "AUTO:CPU", "HETERO:CPU"])
@pytest.mark.parametrize("hint", ["f32", "bf16", None])
def test_the_stated_precision_is_the_one_used(device, hint, make, run):
    target = make("OpenVINO", device, {"INFERENCE_PRECISION_HINT": hint} if hint else {})
    outcome = run(target, parse(PRODUCT), {"x": X, "w": X})
    error = np.abs(outcome.arrays["y"] - np.maximum(X @ X, 0)).max()
    assert (outcome.precision == "float32") == (error < 1e-4)
    assert outcome.precision == "float32" or hint != "f32"
    assert (outcome.placement, outcome.fallback) == ({"mm": "CPU", "relu": "CPU"}, set())


def test_lowered_gives_operations_and_kernels(make, run):
    outcome = run(make("OpenVINO", dynamic=False), parse(PRODUCT), {"x": X, "w": X})
    assert outcome.lowered["mm"].startswith("m: f32[32,32] = MatMul(x, w, transpose_a=False")
    assert outcome.lowered["relu"].startswith("y: f32[32,32] = Relu(m)\n# runs as ")
    assert "x [32, 32]" in outcome.notes[0]


def test_a_failed_import_names_its_node(make, run):
    model = parse("g (float[2] x, float[3] z) => (float[2] y) { [fine] t = Relu(x) [bad] y = Add(t, z) }")
    failure = run(make("OpenVINO"), model, {"x": X[0, :2], "z": X[0, :3]}).failure
    assert (failure.kind, failure.stage, failure.node) == ("error", "import", "bad")
