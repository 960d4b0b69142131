"""The table of `compare`, in JupyterLab and on its offline page."""

from pathlib import Path

import driving
from playwright.sync_api import expect
from support import parse

import onnxdbg


def three_rows():
    def ignores_alpha(model, feeds):
        from onnx.reference import ReferenceEvaluator

        for node in model.graph.node:
            del node.attribute[:]
        return ReferenceEvaluator(model).run(None, feeds)

    model = parse(
        "g (float[8] x) => (float[8] y) { [sin] a = Sin(x) [elu] b = Elu<alpha=2.0>(a) [neg] y = Neg(b) }"
    )
    targets = ["ort", ignores_alpha, onnxdbg.targets.Tract(python="<i>absent")]
    return onnxdbg.compare(model, None, targets, progress=False)


def test_a_click_on_a_failing_row_opens_its_faulty_node_in_a_notebook(browser, tmp_path):
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[1])]
    with driving.jupyterlab(tmp_path) as lab:
        notebook = lab.notebook(browser)
        notebook.start(f"import sys; sys.path[:0] = {folders!r}; import test_table; test_table.three_rows()")
        output = notebook.page.locator(".jp-OutputArea")
        output.get_by_role("button", name="Elu: values").click()
        debugger = notebook.debugger()
        expect(debugger.title).to_have_text("elu")
        expect(debugger(".odbg-verdict")).to_contain_text("Relative L2 error")

        output.get_by_role("button", name="inconclusive").click()
        expect(output.locator(".widget-html pre")).to_contain_text("Cannot start the interpreter '<i>absent'")
        expect(output.locator(".odbg")).to_have_count(0)
        assert notebook.complaints == []


def test_a_click_on_a_failing_row_opens_its_faulty_node_on_the_page(browser, tmp_path):
    address = three_rows().to_html(tmp_path / "table.html").as_uri()
    tab = driving.Tab(browser, address, offline=True)
    tab.page.goto(address)
    report = tab.page.locator("#report iframe").content_frame
    tab.page.get_by_text("Elu: values").click()
    debugger = driving.Debugger(report.locator(".odbg")).settled()
    expect(debugger.title).to_have_text("elu")
    debugger.click_node("neg")
    expect(debugger.title).to_have_text("neg")

    tab.page.locator("tbody tr").first.press("Enter")
    expect(report.locator(".onnxdbg-summary")).to_contain_text("Match on ort")
    assert tab.complaints == []
    tab.close()
