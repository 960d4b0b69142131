"""The exported page, from file:// with the browser offline. It shares its code with the widget."""

import base64
import gzip
import json
import re

import numpy as np
import onnx
import pytest
import reports
import support
from playwright.sync_api import expect

import onnxdbg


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
    expect(debugger.root.page.locator("footer")).to_contain_text("one slice of 2 tensors (p, z)")


def test_it_carries_the_licence_and_no_weights(tmp_path):
    path = reports.two_faults().to_html(tmp_path / "new folder" / "report.html")
    assert "Copyright (c) Lutz Roeder" in path.read_text(encoding="utf-8")
    model = base64.b64decode(embedded(path, "report")["graphs"][0]["model"])
    (weight,) = onnx.ModelProto.FromString(model).graph.initializer
    assert list(weight.dims) == [40, 40]
    assert len(model) < reports.WEIGHT.nbytes / 4
    assert len(embedded(path, "slices")) == 2


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(onnxdbg.OnnxdbgError, match="Cannot write"):
        reports.two_faults().to_html(tmp_path)


def test_a_report_without_its_tensors_still_opens(open_page, tmp_path):
    debugger = open_page(onnxdbg.load(reports.two_faults().save(tmp_path / "saved", tensors="none")))
    expect(debugger.node("softmax")).to_have_attribute("data-selected", "true")
    expect(debugger.root.page.locator("footer")).to_contain_text("no values that the model computed")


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
    debugger = open_page(report)
    expect(debugger.title).to_have_text(report.sites[0].nodes[0])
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
