"""The exported page, from file:// with the browser offline. It shares its code with the widget."""

import base64
import gzip
import json
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import decoders
import numpy as np
import onnx
import onnxruntime
import pytest
import reports
import support
from onnxruntime import quantization
from playwright.sync_api import expect

import onnxdbg
from onnxdbg.base.records import Cause, SourceLine


def embedded(path, part):
    data = re.search(r'<script id="contents"[^>]*>(.*?)</script>', path.read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(json.loads(data)[part])))


def test_names_stay_text(open_page):
    debugger = open_page(reports.hostile())
    page = debugger.root.page
    expect(debugger.title).to_have_text(reports.HOSTILE)
    expect(page.locator(".onnxdbg-summary")).to_contain_text(reports.SCRIPT)
    debugger.click_node(reports.HOSTILE)
    expect(debugger.netron().locator("#sidebar")).to_contain_text(reports.HOSTILE)
    expect(debugger(".odbg-tensors")).to_contain_text(reports.SCRIPT)
    assert [frame.locator("img").count() for frame in page.frames] == [0, 0]


def test_it_steps_and_shows_the_slices_that_it_holds(open_page):
    debugger = open_page(reports.two_faults(), color_scheme="dark")
    expect(debugger.root).to_have_attribute("data-theme", "dark")
    expect(debugger(".odbg-map")).to_have_count(3)
    debugger.button("Numbers").click()
    expect(debugger(".odbg-numbers mark").first).to_be_visible()
    debugger.click_node("squash")
    expect(debugger.title).to_have_text("squash")
    expect(debugger(".odbg-values")).to_contain_text("does not hold")
    expect(debugger.root.page.locator("footer")).to_contain_text("one slice of 1 tensor (p)")


def test_a_saved_loop_keeps_its_chart(open_page, tmp_path):
    report = onnxdbg.diff(decoders.decoder(), decoders.PROMPT, decoders.WrongFrom(3), feedback=True, calls=6)
    debugger = open_page(onnxdbg.load(report.save(tmp_path / "loop.onnxdbg")))
    heights = [bar.bounding_box()["height"] for bar in debugger(".odbg-call-error").all()]
    assert len(heights) == 6 and np.argmax(heights) == np.argmax([call.error for call in report.calls]) > 0
    debugger(".odbg-call").last.click()
    expect(debugger(".odbg-calls")).to_contain_text("Only the notebook that made this report")


def test_it_carries_the_licence_and_no_weights(tmp_path):
    path = reports.two_faults().to_html(tmp_path / "new folder" / "report.html")
    assert "Copyright (c) Lutz Roeder" in path.read_text(encoding="utf-8")
    model = base64.b64decode(embedded(path, "report")["graphs"][0]["model"])
    (weight,) = onnx.ModelProto.FromString(model).graph.initializer
    assert list(weight.dims) == [40, 40]
    assert len(model) < reports.WEIGHT.nbytes / 4
    assert len(embedded(path, "slices")) == 1  # the other, Floor(Neg(x)), would show the input


def test_no_constant_above_16_elements_is_left_in_an_attribute(tmp_path):
    secrets = 1234.25 + np.arange(30, dtype=np.float32)
    make = onnx.helper.make_node
    model = support.parse("g (float[1,30] x) => (float[1,1] y) { }")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    nodes = [
        make("Constant", [], ["a"], value=onnx.numpy_helper.from_array(secrets)),
        make("Constant", [], ["b"], value_floats=secrets.tolist()),
        make("Constant", [], ["small"], value_floats=[77.5]),
        make("Sum", ["x", "a", "b", "small"], ["s"]),
        make("LinearRegressor", ["s"], ["y"], domain="ai.onnx.ml", coefficients=secrets.tolist()),
    ]
    model.graph.node.extend(nodes)
    report = onnxdbg.diff(model, target="ort", progress=False)
    report.steps[0] = replace(report.steps[0], lowered=f"const {secrets.reshape(5, 6).tolist()}")
    contents = embedded(report.to_html(tmp_path / "page.html"), "report")
    assert "77.5" in json.dumps(contents)
    assert "1235.25" not in json.dumps(contents)
    assert secrets[1].tobytes() not in base64.b64decode(contents["graphs"][0]["model"])
    assert "1235.25" in report.steps[-1].attributes["coefficients"]


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(onnxdbg.OnnxdbgError, match="is a folder"):
        reports.two_faults().to_html(tmp_path)


def test_a_report_without_its_tensors_still_opens(open_page, tmp_path):
    debugger = open_page(onnxdbg.load(reports.two_faults().save(tmp_path / "saved", tensors="none")))
    expect(debugger.node("softmax")).to_have_attribute("data-selected", "true")
    expect(debugger.root.page.locator("footer")).to_contain_text("no slice of any tensor")


def test_subgraphs_and_functions_are_entered(open_page):
    report = reports.nested()
    debugger = open_page(report)
    expect(debugger.node("choose/then_branch/floor")).to_have_attribute("data-verdict", "diverged")
    expect(debugger.netron().locator(".edge-label").first).to_have_text("float32[2,3]")
    assert "second/sum" in [step.node for step in report.steps]
    for place, step in enumerate(report.steps):
        debugger.root.get_by_label("Step", exact=True).fill(str(place))
        expect(debugger.netron().locator("[data-selected]")).to_have_attribute("data-node", step.node)
        expect(debugger.node(step.node)).to_have_attribute("data-verdict", step.verdict)


def test_a_large_graph_gets_a_window_and_a_short_list(open_page):
    debugger = open_page(reports.chain(400))
    nodes = debugger.netron().locator("[data-node]")
    assert nodes.count() < 130
    assert debugger.rows.count() < 30
    debugger.root.press("End")
    expect(debugger.node("n399")).to_be_in_viewport()
    expect(debugger(".odbg-row[aria-selected=true]")).to_be_in_viewport()
    first_drawn = int(nodes.first.get_attribute("data-node")[1:])
    debugger.netron().locator(".stub").click()
    expect(debugger.title).to_have_text(f"n{first_drawn - 1}")
    expect(debugger.node(f"n{first_drawn - 1}")).to_be_in_viewport()
    debugger.button("Show all").click()
    expect(nodes).to_have_count(400)


def test_a_rewrite_is_drawn_beside_the_original(open_page, tmp_path):
    report = reports.quantized(tmp_path)
    debugger = open_page(report, width=1020, height=900)  # a cell's width at 1440, beside the file browser
    expect(debugger.title).to_have_text(report.sites[0].nodes[0])
    graph, sites = debugger("iframe").last.bounding_box(), debugger(".odbg-site-table").bounding_box()
    assert graph["x"] + graph["width"] <= sites["x"]
    assert debugger.root.bounding_box()["height"] < 770
    debugger.root.get_by_label("Sites to exclude").fill("1")
    expect(debugger.root.get_by_label("Nodes to exclude")).to_have_value(json.dumps(report.exclusions(1)))
    expect(debugger(".odbg-site-table tbody tr")).to_have_count(len(report.sites))
    expect(debugger.root.page.locator(".onnxdbg-summary")).to_contain_text(f"{report.sites[0].cost:.3g}")
    debugger(".odbg-site-table tbody tr").nth(1).click()
    step = report.step(report.sites[1].nodes[0])
    assert len(step.replaced_by) > 1
    expect(debugger.node(step.node)).to_have_attribute("data-selected", "true")
    for name in step.replaced_by:
        expect(debugger.node(name, 1)).to_have_attribute("data-selected", "true")
    debugger.click_node("bend", 1)
    expect(debugger.node("bend")).to_have_attribute("data-selected", "true")
    expect(debugger.root.get_by_label("Code that names the nodes")).to_have_count(0)


def test_netrons_panel_is_wide_enough_to_read_beside_a_second_graph(open_page, tmp_path):
    report = reports.quantized(tmp_path)
    debugger = open_page(report, width=1020, height=1400)
    debugger.click_node(report.sites[0].nodes[0])
    value = debugger.netron().locator(".sidebar-item-value").first
    expect(value).to_be_in_viewport(ratio=1)
    assert value.bounding_box()["width"] > 170
    debugger.netron().locator("#sidebar-closebutton").click()
    expect(debugger("iframe").last).to_be_visible()


@pytest.mark.parametrize("form", ["dynamic", "static"])
def test_the_exclusions_of_unnamed_nodes_work_in_the_quantizer(open_page, tmp_path, form):
    model = support.parse("""g (float[8,40] x) => (float[8,40] y) {
        a = MatMul(x, u)  b = Gemm(a, spiked, bias)  c = Tanh(b)  d = MatMul(c, v)  y = MatMul(d, w) }""")
    spiked = reports.WEIGHT.copy()
    spiked[0, 0] = 25  # which leaves a coarse scale to the other weights, and which the Tanh hides
    weights = {"spiked": spiked, "bias": reports.WEIGHT[0], **dict.fromkeys("uvw", reports.WEIGHT)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    feeds = {"x": np.random.default_rng(1).normal(size=(8, 40)).astype(np.float32)}

    def error(excluded):
        copy, path = onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "int8.onnx"
        if form == "dynamic":
            quantization.quantize_dynamic(copy, path, nodes_to_exclude=excluded)
        else:
            reader = SimpleNamespace(get_next=partial(next, iter([feeds]), None))
            options = {"op_types_to_quantize": ["MatMul", "Gemm"], "nodes_to_exclude": excluded}
            quantization.quantize_static(copy, path, reader, **options)
        right, got = (
            onnxruntime.InferenceSession(m).run(None, feeds)[0] for m in (model.SerializeToString(), path)
        )
        return np.linalg.norm(got - right) / np.linalg.norm(right)

    before = error([])
    report = onnxdbg.diff(model, feeds, converted=tmp_path / "int8.onnx", progress=False)
    form_field = open_page(report).root.get_by_label
    form_field("Sites to exclude").fill("1")
    excluded = json.loads(form_field("Nodes to exclude").input_value())
    expect(form_field("Code that names the nodes")).to_be_visible()
    exec(form_field("Code that names the nodes").input_value(), {"model": model})
    assert [node.op_type for node in model.graph.node if node.name in excluded] == ["Gemm"]
    assert error(excluded) < before / 2


def test_a_site_shows_its_source_line(open_page, tmp_path):
    report = reports.quantized(tmp_path)
    source = SourceLine("head", "net.py", 7, "return x @ self.v")
    steps = [replace(step, source=source) if step.node == "second" else step for step in report.steps]
    rows = open_page(replace(report, steps=steps))(".odbg-site-table tbody tr")
    expect(rows.filter(has_text=str(source))).to_have_text([re.compile("second")])


def test_an_infinite_error_is_drawn_above_the_scale(open_page):
    report = reports.overflowing()
    assert report.tensor("z").error == np.inf and 0 < report.tensor("y").error < 1e-6
    page = open_page(report).root.page
    page.evaluate("""() => {
        const pen = CanvasRenderingContext2D.prototype;
        window.drawn = { labels: {}, dots: [] };
        pen.fillText = (text, x, y) => (drawn.labels[text] = y);
        pen.arc = (x, y) => drawn.dots.push(y);
    }""")
    page.emulate_media(color_scheme="dark")  # which draws the chart again
    drawn = page.wait_for_function("drawn.dots.length && drawn").json_value()
    highest = min(y for label, y in drawn["labels"].items() if label.startswith("1e"))
    assert drawn["labels"].get("inf") == min(drawn["dots"]) < highest - 10


def test_a_loaded_trace_shows_integers_as_integers(open_page, tmp_path):
    model = support.parse("g (int64[2] x) => (int64[2] y) { y = Abs(x) }")
    trace = onnxdbg.trace(model, np.int64([123456, 2**53 + 1]), progress=False)
    debugger = open_page(onnxdbg.load(trace.save(tmp_path / "saved")))
    for view in (debugger.rows.first, debugger.root.page.locator(".onnxdbg-summary")):
        expect(view).to_contain_text(f"123456 to {2**53 + 1}")


def test_cpu_fallbacks_are_marked(open_page):
    target = onnxdbg.targets.QNN(python=support.python_with(support.QNN))
    model = support.parse("g (float[2,3,3] x) => (float[2] y) { [bend] r = Relu(x)  [det] y = Det(r) }")
    inputs = np.arange(18, dtype=np.float32).reshape(2, 3, 3) % 7
    debugger = open_page(onnxdbg.diff(model, inputs, target, progress=False))
    expect(debugger.title).to_have_text("det")
    expect(debugger.node("det")).to_contain_text("CPU")
    expect(debugger.node("bend")).not_to_contain_text("CPU")
    debugger("[data-filter=cpu]").click()
    expect(debugger.rows).to_have_count(1)


def test_the_summary_names_the_model_and_links_to_each_faults_step(open_page):
    debugger = open_page(reports.two_faults())
    page = debugger.root.page
    expect(page.locator("h1")).to_have_text("g")
    for _ in range(2):  # the second time, the address stays as it is
        page.get_by_role("link", name="Go to its step").nth(1).click()
        expect(debugger.title).to_have_text("floor")
        page.keyboard.press("k")
        expect(debugger.title).to_have_text("flip")


def test_links_cross_the_edge_of_a_loop_both_ways(open_page):
    debugger = open_page(reports.looped())

    def follow(row, goal):
        debugger(".odbg-tensor-table tbody tr").nth(row).locator(f"[title='Go to {goal}']").click()
        expect(debugger.title).to_have_text(goal)

    follow(-1, "loop")  # out of the body
    follow(-1, "loop/body/floor")  # to the node that makes the loop's output
    follow(-1, "loop/body/double")  # into the next iteration
    follow(0, "loop")  # to where the argument first comes from
    follow(2, "loop/body/double")


def test_search_finds_inputs_weights_sources_and_causes_and_repeats_are_one_row(open_page):
    model = support.parse("""g (float[4] left, float[4] right) => (float[4] x, float[4] z) <float gain = {3}> {
        [one] x = Floor(left)  [scale] y = Mul(right, gain)  [two] z = Floor(y) }""")
    report = onnxdbg.diff(model, target=reports.careless, progress=False)
    caused = replace(report.first, cause=Cause("optimize", ["CeilFusion"]))
    source = SourceLine("head.norm", "net.py", 7, "return y.floor()")
    steps = [replace(step, source=source) if step.node == "two" else step for step in report.steps]
    report = replace(report, findings=[caused, *report.findings[1:]], steps=steps)
    debugger = open_page(report)
    expect(debugger(".odbg-finding")).to_contain_text("CeilFusion")
    for word, node in {"left": "one", "gain": "scale", "ceilfusion": "one", "head.norm": "two"}.items():
        debugger.root.get_by_label("Search").fill(word)
        expect(debugger.rows).to_have_text([re.compile(node)])
    debugger.root.get_by_role("tab", name="Findings (1)").click()
    debugger(".odbg-finding-table").get_by_text("At 2 places").click()
    debugger(".odbg-places").get_by_text("two").click()
    expect(debugger(".odbg-verdict")).to_contain_text("net.py:7: return y.floor()")


def test_neighbouring_numbers_read_apart(open_page):
    def off_by_one(model, feeds):
        return [feeds["x"].max(axis=0) - 1]

    # A reduction, since a page holds no slice that would show an input element by element.
    model = support.parse(
        "g (int64[1,2] x) => (int64[2] y) { y = ReduceMax<axes = [0], keepdims = 0>(x) }", 17
    )
    debugger = open_page(onnxdbg.diff(model, np.int64([[16777217, 2**63 - 1]]), off_by_one, progress=False))
    debugger.button("Heat map").click()
    for x, value in [(2, 16777217), (150, 2**63 - 1)]:
        debugger(".odbg-map").first.hover(position={"x": x, "y": 2})
        expect(debugger(".odbg-hover")).to_contain_text(
            f"expected {value}  actual {value - 1}  difference -1"
        )


def test_long_names_leave_the_values_in_view_on_a_phone(open_page):
    page = open_page(reports.long_names(), width=375, height=2600).root.page
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    boxes = page.locator(".onnxdbg-summary td > *").evaluate_all(
        "all => all.map(each => [...each.getClientRects()].map(box => box.right))"
    )
    assert boxes
    assert all(len(lines) == 1 and lines[0] <= 375 for lines in boxes)
