"""A node's source, read from the exporter's metadata without torch."""

import onnx
import pytest
import support

import onnxdbg
from onnxdbg.base.records import SourceLine
from onnxdbg.graph.source import short_path, sources

STACK = """File "/home/alice/secret/net.py", line 20, in forward
    return self.blocks(x)
  File "C:\\Users\\alice\\secret\\parts.py", line 7, in forward
    return self.act(x) / y
  File "/home/alice/venv/lib/python3.11/site-packages/torch/nn/modules/activation.py", line 143, in forward
    return F.relu(input)"""
LEGACY_STACK = "/opt/alice/site-packages/torch/nn/functional.py(9): relu\n/home/alice/net.py(12): forward\n"


def test_the_users_frame_is_shown_and_no_path_is_shared(tmp_path):
    path, inputs = support.case("ort-div-mul-integer")
    model = onnx.parser.parse_model(path.read_text())
    for node in model.graph.node:
        node.doc_string = LEGACY_STACK
        scopes = "['', 'blocks', 'blocks.0', 'div']"
        onnx.helper.set_metadata_props(
            node, {"pkg.torch.onnx.stack_trace": STACK, "pkg.torch.onnx.name_scopes": scopes}
        )
    before = model.SerializeToString()
    report = onnxdbg.diff(model, inputs, "ort", progress=False)
    source = SourceLine("blocks.0", "parts.py", 7, "return self.act(x) / y")
    assert report.first.source == report.steps[0].source == source
    report.first.reproduce(tmp_path / "bug")
    report.save(tmp_path / "report.onnxdbg")
    shared = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    shared += [report.model_graph, str(report.to_dict()).encode(), report._repr_html_().encode()]
    assert not any(b"alice" in content for content in shared)
    assert "parts.py:7" in (tmp_path / "bug" / "report.md").read_text("utf-8")
    assert model.SerializeToString() == before


def named(*names, weights=()):
    nodes = [onnx.helper.make_node("Relu", ["x"], [name], name) for name in names]
    graph = onnx.GraphProto(node=nodes, initializer=[onnx.TensorProto(name=name) for name in weights])
    return onnx.ModelProto(graph=graph)


def test_a_legacy_name_gives_the_module():
    modules = {
        "/Relu": "",
        "/encoder/layer.0/norm/Add_1": "encoder.layer.0.norm",
        "/layer1/layer1.0/relu/Relu": "layer1.0.relu",
        "/layer1/layer1.0/relu_1/Relu": "layer1.0.relu",  # its second call
        "/h.0/ln_1/Add": "h.0.ln_1",
        "/conv/Conv": "conv",
        "/conv_1/Conv": "conv_1",  # it has weights of its own
    }
    found = sources(named(*modules, "model/conv/Conv2D", "n3", weights=["conv_1.weight"]))
    assert {name: source.module for name, source in found.items()} == modules


def test_a_verbose_legacy_export_gives_the_line():
    model = named("/act/Relu")
    model.graph.node[0].doc_string = LEGACY_STACK
    assert sources(model) == {"/act/Relu": SourceLine("act", "net.py", 12, None)}


@pytest.mark.parametrize("scopes", ["[", "3", "[1, 2]", "", "\0"])
def test_damaged_metadata_gives_no_source(scopes):
    model = named("n")
    onnx.helper.set_metadata_props(
        model.graph.node[0], {"pkg.torch.onnx.name_scopes": scopes, "pkg.torch.onnx.stack_trace": "File ?"}
    )
    assert sources(model) == {}


@pytest.mark.parametrize(
    ("path", "short"),
    [
        ("/usr/lib/python3/dist-packages/timm/models/resnet.py", "timm/models/resnet.py"),
        ("C:\\Users\\alice\\env\\Lib\\site-packages\\torch\\nn\\x.py", "torch/nn/x.py"),
        ("/home/alice/torch/model.py", "model.py"),
        ("/tmp/ipykernel_42/1234.py", "<notebook cell>"),
    ],
)
def test_a_path_is_shortened(path, short):
    assert short_path(path) == short == short_path(short)
