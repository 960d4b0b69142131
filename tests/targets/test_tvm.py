import ctypes
import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
import support
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.targets import TVM
from onnxdbg.targets.tvm import KernelCache
from onnxdbg.targets.tvm.importer import RelaxPrinter, watched_import
from onnxdbg.worker.execution import Job

X = np.arange(12, dtype=np.float32).reshape(3, 4)
RELAX = [support.OLD_TVM, "apache-tvm==0.26.0", support.TVM]
MODEL = """g (float[n,4] x) => (float[n,2] v, int64[n,2] i, int64[2] s, int64 width)
    <int64[1] k = {2}, int64 one = {1}, float[3,4] w = {7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7}> {
    [relu] r = Relu(x)  [add] a = Add(r, w)  [swish] h = HardSwish(a)  [top] v, i = TopK(h, k)
    [shape] s = Shape(x)  [pick] width = Gather(s, one) }"""


@pytest.mark.parametrize("release", RELAX)
def test_lowered_gives_each_node_its_own_statements(release, make, run):
    outcome = run(make("TVM", release=release), parse(MODEL), {"x": X})
    lowered, index = outcome.lowered, "int32" if release == support.OLD_TVM else "int64"
    assert lowered["relu"] == "r: float32[3,4] = R.nn.relu(x)"
    assert lowered["add"] == "a: float32[3,4] = R.add(r, w)"
    assert len(lowered["swish"].splitlines()) > 1
    assert "relu" not in lowered["swish"]
    assert f"dtype={index})\nv: float32[3,2] = %0[0]\ni: {index}[3,2] = %0[1]" in lowered["top"]
    assert lowered["pick"] == "width = 4  # folded at import"
    assert [name for name, value in outcome.values.items() if value.untyped] == ["s", "width"]


def test_a_node_that_an_earlier_run_explained_is_not_printed_again(tmp_path):
    support.python_with(support.TVM)
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    job = Job(parse(MODEL), None, {}, tmp_path, explain=True, lowered={"relu": "as before"})
    with watched_import(job, ONNXGraphImporter, RelaxPrinter):
        from_onnx(job.model, shape_dict={"x": [3, 4]})
    assert (job.lowered["relu"], job.lowered["add"]) == ("as before", "a: float32[3,4] = R.add(r, w)")


def test_relay_lowered_gives_each_node_its_own_statements(make, run):
    lowered = run(make("Relay", executor="graph"), parse(MODEL), {"x": X}).lowered
    assert (lowered["relu"], lowered["add"]) == ("r = nn.relu(x)", "a = add(r, w)")
    assert lowered["top"].startswith("%0 = topk(h, k=2")
    assert lowered["pick"] == "width = const(4, int64)  # folded at import"


@pytest.mark.parametrize(
    ("kind", "node", "message"),
    [
        ("TVM", "y = Neg(s)", "cannot handle ShapeExpr"),  # raised by the loop, not by a converter
        ("TVM", "y = MatMul(r, r)", "atmul"),
        ("Relay", "y, z = Split<axis=0, num_outputs=2>(r)", "divide"),
    ],
)
def test_a_failed_import_names_its_node_and_keeps_what_came_before(kind, node, message, make, run):
    model = parse(
        f"g (float[3,4] x) => (float[] y, float[] u) "
        f"{{ [a] r = Relu(x) [b] s = Shape(x) [bad] {node} [d] u = Neg(r) }}"
    )
    outcome = run(make(kind), model, {"x": X})
    assert message in outcome.failure.message
    assert "Traceback" not in outcome.failure.message
    assert outcome.failure.message.count("Error: ") == 1
    assert (outcome.failure.stage, outcome.failure.node) == ("import", "bad" if kind == "TVM" else None)
    assert {"a", "b"} <= outcome.lowered.keys()


@pytest.mark.parametrize("kind", ["TVM", "Relay", "OpenVINO"])
def test_an_unknown_operator_is_unsupported_at_its_node(kind, make, run):
    model = parse(
        "g (float[2,2] x) => (float[] y) { [a] r = Relu(x) [bad] y = MelWeightMatrix(r, r, r, r, r) }"
    )
    failure = run(make(kind), model, {"x": X[:2, :2]}).failure
    assert (failure.kind, failure.node) == ("unsupported", "bad")


def test_watching_changes_nothing_and_survives_a_changed_importer(tmp_path):
    support.python_with(support.TVM)
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    def script(importer, printer):
        said = []
        job = Job(parse(MODEL), None, {}, tmp_path, True, said.append)
        with watched_import(job, importer, printer):
            module = from_onnx(job.model, shape_dict={"x": [3, 4]})
        return module.script(), [place["node"] for place in said], len(job.lowered)

    plain = from_onnx(parse(MODEL), shape_dict={"x": [3, 4]}).script()
    hints = [None, "relu", "add", "swish", "top", "shape", "pick", None]
    assert script(ONNXGraphImporter, RelaxPrinter) == (plain, hints, 6)
    assert script(ONNXGraphImporter, lambda importer: RelaxPrinter(SimpleNamespace())) == (plain, hints, 0)
    assert script(None, RelaxPrinter) == (plain, [None], 0)


def test_dynamic_leaves_shapes_symbolic(make, run):
    model = parse("g (float[n,4] x) => (float[n,4] r, int64[2] s) { [relu] r = Relu(x) s = Shape(r) }")
    outcome = run(make("TVM", dynamic=True), model, {"x": X})
    assert outcome.lowered["relu"] == "r: float32[n,4] = R.nn.relu(x)"
    assert outcome.arrays["s"].tolist() == [3, 4]


def test_a_sequence_comes_out_but_cannot_go_in(make, run):
    model = parse("g (float[3,4] x) => (seq(float[3,4]) y) { n = Neg(x) y = SequenceConstruct(x, n) }")
    assert np.array_equal(run(make("TVM"), model, {"x": X}).arrays["y"], [X, -X])
    model = parse("g (seq(float[3,4]) x) => (int64 y) { y = SequenceLength(x) }")
    assert run(make("TVM"), model, {"x": [X]}).failure.kind == "unsupported"


def test_a_pipeline_runs_before_the_compile(make, run, run_code, relu_to_abs):
    model = parse("g (float[3,4] x) => (float[3,4] y) { y = Relu(x) }")
    target = make("TVM", pipeline=[relu_to_abs, "DeadCodeElimination", "zero"])
    assert np.array_equal(run(target, model, {"x": -X}).arrays["y"], X)
    assert run_code(target, model, {"x": -X}) == [(X.tolist(), "float32")]
    with pytest.raises(OnnxdbgError, match="returned None"):
        run(make("TVM", pipeline=lambda module: None), model, {"x": X})


def test_a_pass_object_is_refused_with_the_way_round():
    support.python_with(support.TVM)
    from tvm import relax

    with pytest.raises(OnnxdbgError, match="pipeline=lambda module"):
        TVM(pipeline=relax.transform.FuseOps())


def test_a_target_may_be_a_mapping(make, run, run_code):
    model = parse("g (float[3,4] x) => (float[3,4] y) { y = Neg(x) }")
    target = make("TVM", target={"kind": "llvm", "opt-level": 1})
    assert np.array_equal(run(target, model, {"x": X}).arrays["y"], -X)
    assert run_code(target, model, {"x": X}) == [((-X).tolist(), "float32")]


def test_only_the_very_same_kernel_is_reused(monkeypatch):
    support.python_with(support.TVM)
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    built, build = [], tvm.tirx.build
    monkeypatch.setattr(
        tvm.tirx,
        "build",
        lambda module, *a, **k: built.append(len(module.functions)) or build(module, *a, **k),
    )
    cache = KernelCache()

    def on_tvm(nodes):
        module = from_onnx(parse(f"g (float[3,4] x) => (float[3,4] y) {{ {nodes} }}"))
        with cache.in_use():
            machine = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
        return machine["main"](tvm.runtime.tensor(X)).numpy()

    assert np.allclose(on_tvm("y = Softmax<axis=0>(x)").sum(0), 1)
    assert np.allclose(on_tvm("y = Softmax<axis=1>(x)").sum(1), 1)  # of the same name and shapes
    assert np.allclose(on_tvm("n = Neg(x)  y = Softmax<axis=0>(n)").sum(0), 1)
    assert np.array_equal(on_tvm("y = Neg(x)"), -X)
    assert built == [1, 1, 1]


def test_kernels_last_for_one_task_and_need_no_linker(monkeypatch, tmp_path):
    support.python_with(support.TVM)
    import tvm

    target, built, build = TVM(), [], tvm.tirx.build
    monkeypatch.setattr(tvm.tirx, "build", lambda *a, **k: built.append(job.task) or build(*a, **k))
    monkeypatch.setattr(tvm.runtime.Executable, "export_library", None)
    for task in ("diff and repair", "diff and repair", "another diff"):
        target.load()
        model = parse("g (float[3,4] x) => (float[3,4] y) { y = Neg(x) }")
        job = Job(model, None, {"x": X}, tmp_path, task=task)
        assert np.array_equal(target.run(job)[0], -X)
    assert built == ["diff and repair", "another diff"]


def test_a_pipeline_function_can_import_torch(make, run):
    def uses_torch(module):
        import torch

        assert torch.ones(1).item() == 1
        return module

    if not importlib.util.find_spec("torch"):
        support.missing("needs torch")
    model = parse("g (float[3,4] x) => (float[3,4] y) { y = Neg(x) }")
    assert np.array_equal(run(make("TVM"), model, {"x": X}).arrays["y"], -X)  # this worker starts without it
    assert np.array_equal(run(make("TVM", pipeline=uses_torch), model, {"x": X}).arrays["y"], -X)


def test_a_crash_does_not_go_through_tvms_handler_which_can_hang(make):
    def crashes(module):
        ctypes.string_at(0)

    model = parse("g (float[3,4] x) => (float[3,4] y) { y = Neg(x) }")
    report = onnxdbg.diff(model, {"x": X}, make("TVM", pipeline=crashes))
    assert "SIGSEGV" in report.first.message
    assert "Segfault encountered" not in report.log
