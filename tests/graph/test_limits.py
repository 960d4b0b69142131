import shutil

import onnx
import pytest
from onnx import helper
from support import parse

from onnxdbg import OnnxdbgError
from onnxdbg.base.disk import check_disk
from onnxdbg.base.errors import ResourceError
from onnxdbg.graph import limits
from onnxdbg.graph.load import load_model
from onnxdbg.graph.model import Model
from onnxdbg.inputs.samples import prepare_samples


def calling(*bodies):
    """The graph calls f0; `bodies` are those of f0, f1 and so on."""
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    functions = "".join(f"{header} f{i} (a) => (b) {{ {body} }}\n" for i, body in enumerate(bodies))
    return parse(f"g (float x) => (float y) {{ y = local.f0(x) }}\n{functions}")


def nested(depth):
    model = parse("g (bool c, float x) => (float y0) { }")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.append(helper.make_node("Relu", ["x"], [f"y{depth}"]))
    return model


def test_nesting_at_the_limit_loads(tmp_path):
    assert load_model(nested(limits.MAX_NESTING).SerializeToString(), tmp_path, []).proto.graph.node


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 200])
@pytest.mark.parametrize("form", [lambda model: model, onnx.ModelProto.SerializeToString])
def test_deeper_subgraphs_are_refused(tmp_path, depth, form):
    with pytest.raises(OnnxdbgError, match="more than 24 deep"):
        load_model(form(nested(depth)), tmp_path, [])


def test_a_long_chain_of_calls_is_refused(tmp_path):
    with pytest.raises(OnnxdbgError, match="more than 24 deep"):
        load_model(calling(*(f"b = local.f{i + 1}(a)" for i in range(2000)), "b = Relu(a)"), tmp_path, [])


def test_recursion_is_refused(tmp_path):
    with pytest.raises(OnnxdbgError, match="'f0' calls itself"):
        load_model(calling("b = local.f1(a)", "b = local.f0(a)"), tmp_path, [])


def test_calls_count_as_their_bodies(tmp_path):
    doubling = (f"t = local.f{i + 1}(a)  b = local.f{i + 1}(t)" for i in range(21))
    with pytest.raises(OnnxdbgError, match="more than 1,000,000 nodes"):
        load_model(calling(*doubling, "b = Relu(a)"), tmp_path, [])


def test_huge_generated_inputs_are_refused():
    model = Model(parse("g (float[100000,100000,N] x) => (y) { y = Relu(x) }"))
    with pytest.raises(OnnxdbgError, match=r"'x'.*limit is 2 GB. Pass your own"):
        prepare_samples(model, None, [])


def test_disk_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXDBG_MAX_DISK_GB", "0.001")
    check_disk(1000, tmp_path)
    with pytest.raises(ResourceError, match=r"needs 2 MB.*raise ONNXDBG_MAX_DISK_GB"):
        check_disk(2**21, tmp_path)


def test_more_than_the_disk_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXDBG_MAX_DISK_GB", "inf")
    with pytest.raises(ResourceError, match=r"free.*TMPDIR"):
        check_disk(shutil.disk_usage(tmp_path).total, tmp_path)
