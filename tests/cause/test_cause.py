"""The part of a converter that a finding names, on real faults."""

import inspect
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import support

import onnxdbg
from onnxdbg.base.bisection import least_subset
from onnxdbg.targets import ORT, TVM, OpenVINO

ORT_RELEASES = ("onnxruntime==1.32.0", "onnxruntime==1.24.4")
TVM_26 = "apache-tvm==0.26.0"
IMPORTER = "tvm/relax/frontend/onnx/onnx_frontend.py"


def cause_of(case, target):
    (finding,) = onnxdbg.diff(*support.case(case), target, progress=False).findings
    return finding.cause


@pytest.mark.parametrize(
    ("case", "release", "prefix"),
    [
        *(("ort-div-mul-integer", release, "DivMulFusion") for release in ORT_RELEASES),
        *(("ort-relu-clip-double", release, "FuseReluClip") for release in ORT_RELEASES),
        *(("ort-layernorm-fusion-exponent", release, "LayerNormFusion") for release in ORT_RELEASES),
    ],
)
def test_onnxruntime_names_its_rule(case, release, prefix):
    cause = cause_of(case, ORT(python=support.python_with(release)))
    assert cause.stage == "optimize"
    assert cause.names
    assert all(prefix in name for name in cause.names)


def test_leaving_out_the_named_rule_cures_the_whole_model():
    model, inputs = support.case("ort-layernorm-fusion-exponent")
    report = onnxdbg.diff(model, inputs, "ort", progress=False)
    names, expected = report.first.cause.names, [tensor.expected for tensor in report.outputs]
    data, feeds = onnx.parser.parse_model(model.read_text()).SerializeToString(), dict(np.load(inputs))
    for disabled, right in ((names, True), (names[1:], False)):
        actual = onnxruntime.InferenceSession(data, disabled_optimizers=disabled).run(None, feeds)
        assert all(np.allclose(a, b, atol=1e-5) for a, b in zip(actual, expected, strict=True)) == right


def test_a_fault_that_no_optimiser_makes_has_no_cause():
    model = support.parse("g (double[1,1,4] x) => (double[1,1,3] y) { y = LpPool<kernel_shape = [2]>(x) }")
    (finding,) = onnxdbg.diff(model, None, "ort", reference="evaluator", progress=False).findings
    assert (finding.kind, finding.cause) == ("unsupported", None)


def test_the_least_subset_may_need_several():
    assert least_subset(range(50), lambda some: {7, 31} <= set(some)) == [7, 31]


@pytest.mark.parametrize(
    ("case", "release", "function", "text"),
    [
        ("tvm-topk-index-dtype", support.OLD_TVM, "TopK._impl_v11", "topk("),
        ("tvm-isinf-sign-flag", support.TVM, "IsInf._impl_v10", "isinf("),
        ("tvm-mod-folded", TVM_26, "Mod._impl_v10", "base_impl("),
        ("tvm-prelu-channel-slope", TVM_26, "PRelu._impl_v1", "raise "),
    ],
)
def test_tvm_names_the_line_of_its_importer(case, release, function, text):
    python = support.python_with(release)
    cause = cause_of(case, TVM(python=python))
    assert (cause.stage, cause.names, cause.file) == ("import", [function], IMPORTER)
    (source,) = Path(python).parents[1].glob(f"[Ll]ib/**/site-packages/{IMPORTER}")
    assert text in source.read_text("utf-8").splitlines()[cause.line - 1]


def test_tvm_names_the_pass_that_raises():
    cause = cause_of("tvm-empty-slice-compile", TVM(python=support.python_with(support.OLD_TVM)))
    assert (cause.stage, cause.names) == ("compile", ["RewriteDataflowReshape"])


def test_wrong_values_that_no_experiment_places_have_no_cause():
    assert cause_of("tvm-gatherelements-negative", TVM(python=support.python_with(TVM_26))) is None


def test_tvm_names_the_pass_of_a_pipeline_that_reorders_a_matmul():
    model = support.parse("""g (float[2,8] x, float[8,8] a, float[8,8] b) => (float[2,8] y) {
        p = MatMul(a, b)
        t = Transpose<perm = [0, 1]>(p)
        y = MatMul(x, t)
    }""")
    target = TVM(
        pipeline="CanonicalizeBindings,AdjustMatmulOrder,DeadCodeElimination",
        python=support.python_with(TVM_26),
    )
    (finding,) = onnxdbg.diff(model, None, target, progress=False).findings
    assert (finding.cause.stage, finding.cause.names) == ("pipeline", ["AdjustMatmulOrder"])


def test_tvm_names_a_pass_inside_a_function_or_else_the_function():
    support.python_with(support.TVM)

    def spoil(module):
        from tvm import relax

        x = relax.dpl.wildcard()
        rewritten = relax.dpl.rewrite_call(
            relax.dpl.is_op("relax.nn.relu")(x), lambda _, found: relax.op.abs(found[x]), module["main"]
        )
        module = module.clone()
        module["main"] = rewritten
        return module

    def sequence(module):
        import tvm

        ours = tvm.ir.transform.module_pass(lambda module, _: spoil(module), opt_level=0, name="Spoil")
        passes = [tvm.relax.transform.FoldConstant(), ours, tvm.relax.transform.DeadCodeElimination()]
        with tvm.transform.PassContext(opt_level=3):
            return tvm.transform.Sequential(passes)(module)

    model = support.parse("g (float[8] x) => (float[8] y) { y = Relu(x) }")
    inner, outer = (
        onnxdbg.diff(
            model, np.linspace(-1, 1, 8, dtype=np.float32), TVM(pipeline=each), progress=False
        ).first.cause
        for each in (sequence, ["FoldConstant", spoil])
    )
    assert inner.names == ["Spoil"]
    assert (outer.names, outer.file, outer.line) == (
        ["spoil"],
        "test_cause.py",
        inspect.getsourcelines(spoil)[1],
    )


@pytest.mark.parametrize(
    ("case", "stage", "name"),
    [
        ("openvino-resize-antialias", "import", "ONNX frontend"),
        ("openvino-softmax-fusion-keepdims", "compile", "CommonFusions"),
        ("openvino-cumsum-int64", "compile", "ConvertPrecision"),
    ],
)
def test_openvino_names_its_frontend_or_pass(case, stage, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cause = cause_of(case, OpenVINO(python=support.python_with(support.OPENVINO)))
    assert (cause.stage, cause.names) == (stage, [name])
    assert not list(tmp_path.iterdir())  # OpenVINO writes its snapshots to the working folder


def test_the_cause_is_in_the_json_the_saved_report_and_the_bug_report(tmp_path):
    report = onnxdbg.diff(*support.case("ort-div-mul-integer"), "ort", progress=False)
    wanted = {"stage": "optimize", "names": ["DivMulFusion"], "file": None, "line": None}
    assert report.to_dict()["findings"][0]["cause"] == wanted
    assert str(onnxdbg.load(report.save(tmp_path / "r.onnxdbg")).first.cause) == str(report.first.cause)
    assert "DivMulFusion" in (report.first.reproduce(tmp_path / "bug") / "report.md").read_text("utf-8")
