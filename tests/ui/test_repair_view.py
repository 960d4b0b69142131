"""The explorer and the page of a repair."""

import re

import driving
import numpy as np
import onnx
import reports
import support
from onnxruntime.transformers.float16 import convert_float_to_float16
from playwright.sync_api import expect
from repair.converters import Lacking

import onnxdbg
from onnxdbg.cli import main


def lines(debugger, side):
    return debugger(f".odbg-edit-side[data-side={side}] code")


def test_it_opens_on_the_first_edit_and_shows_before_beside_after(open_page):
    debugger = open_page(reports.repaired().report)
    expect(debugger(".odbg-edit")).to_contain_text(
        re.compile(r"Edit 1 of 3.*fold It assumes that x is \[4\].*count \(Size\).*not supported")
    )
    expect(debugger.title).to_have_text("count")
    expect(lines(debugger, "before").first).to_have_text("n = Size(x)")
    expect(lines(debugger, "after")).to_have_text([re.compile(r"^\w+ = 4(\.0)?$")])
    before, after = (lines(debugger, side).first.bounding_box() for side in ("before", "after"))
    assert before["y"] == after["y"] and before["x"] + before["width"] < after["x"]
    expect(debugger(".odbg-graph-title")).to_have_text(["Original", "Repaired"])
    expect(debugger.root).not_to_contain_text(re.compile("[Cc]onverted|Became"))


def test_it_steps_from_edit_to_edit_and_marks_each_in_both_graphs(open_page):
    repair = reports.repaired()
    debugger, original = open_page(repair.report), {step.node for step in repair.report.steps}
    card = debugger(".odbg-edit")
    debugger.button("Next edit").click()
    expect(card).to_contain_text(
        re.compile(f"Edit 2 of 3.*{re.escape(repair.edits[1].rule)}.*assumes nothing")
    )
    expect(lines(debugger, "before")).to_have_text(["y = Softsign(mean)"])
    written = [node for node in repair.model.graph.node if node.name.startswith("soften")]
    assert len(written) > 1 and not original.issuperset(node.name for node in written)
    expect(lines(debugger, "after").locator("b")).to_have_text([node.op_type for node in written])
    for node in written:
        expect(debugger.node(node.name, 1)).to_have_attribute("data-verdict", "edited")
        expect(debugger.node(node.name, 1)).to_have_attribute("data-selected", "true")
    expect(debugger.node("soften")).to_have_attribute("data-verdict", "diverged")
    expect(debugger.node("divide", 1)).to_have_attribute("data-verdict", "match")

    debugger.root.page.keyboard.press("n")
    expect(card).to_contain_text(re.compile(r"Edit 3 of 3.*Reshape\(x, \[4\]\).*It checks that x is \[4\]"))
    expect(card).not_to_contain_text("assumes")
    expect(debugger.button("Next edit")).to_have_attribute("aria-disabled", "true")
    debugger.root.page.keyboard.press("p")
    expect(debugger.title).to_have_text("soften")
    debugger("[data-filter=edited]").click()
    expect(debugger.rows).to_have_count(len({node for edit in repair.edits for node in edit.nodes}))
    debugger.rows.filter(has_text="count").click()
    expect(card).to_contain_text("Edit 1 of 3")


def test_an_assumption_stands_under_the_edit_that_makes_it(browser):
    tab = driving.Tab(browser, "about:")
    tab.page.set_content(reports.repaired()._repr_html_())
    for text in (tab.page.locator("body").inner_text(), str(reports.repaired())):
        fold, soften, guard = re.split(r"soften \(Softsign\)|guard-size", text.partition("Limits")[0])
        assert "assumes that x is [4]" in fold and "x is" not in soften and "assumes" not in guard
    tab.close()


def test_the_commands_page_says_what_was_wrong_and_what_was_changed(browser, tmp_path):
    model, inputs = map(str, support.case("ort-div-mul-integer"))
    page, saved = tmp_path / "page.html", tmp_path / "saved"
    files = ["--output", tmp_path / "out.onnx", "--html", page, "--save", saved]
    assert main(["repair", model, "--inputs", inputs, "--target", "ort", *map(str, files)]) == 0
    tab = driving.Tab(browser, page.as_uri(), offline=True)
    tab.page.goto(page.as_uri())
    expect(tab.page).to_have_title(re.compile("Repaired for ort"))
    expect(tab.page.locator(".onnxdbg-summary").first).to_contain_text(
        re.compile(r"Repaired for ort.*wrong with the original.*\(Div\).*values.*What was changed", re.S)
    )
    text = tab.page.locator("body").inner_text()
    assert text.index("The check of the repaired model") < text.index("Match")
    tab.page.get_by_role("link", name="Show it").click()
    expect(tab.page.locator(".odbg-edit")).to_be_in_viewport()
    tab.close()
    assert tab.complaints == []
    assert "This checks a repair, not the original" in str(onnxdbg.load(saved))


def test_a_partial_repair_shows_its_edit_in_a_body_and_the_fault_that_is_left(open_page):
    model = support.parse("""g (float[2,2] x, bool flag) => (float[2,2] y, float z) {
        [det] z = Det(x)
        [choose] y = If(flag) <
            then_branch = yes () => (float[2,2] t) { [soften] t = Softsign(x) },
            else_branch = no () => (float[2,2] e) { [size] e = Abs(x) }> }""")
    model.graph.node[1].name = reports.HOSTILE
    inputs = {"x": np.float32([[1, 2], [3, 5]]), "flag": np.array(True)}
    repair = onnxdbg.repair(model, inputs, Lacking("Softsign", "Det"), progress=False)
    assert repair.status == "partial"
    debugger = open_page(repair.report)
    expect(lines(debugger, "before")).to_have_text(["t = Softsign(x)"])
    expect(lines(debugger, "after").last).to_contain_text("t = Div(")
    expect(debugger.root.page.locator("img")).to_have_count(0)
    debugger.button("Previous divergence").click()
    expect(debugger(".odbg-finding")).to_contain_text("Det is not supported")


def test_a_restored_site_shows_the_rewrites_nodes_as_before(open_page):
    model = support.parse("""g (float[1,4] x) => (float[1,4] y) {
        [square] s = Mul(x, x)  [root] r = Sqrt(s)  [flip] y = Neg(r) }""")
    half = convert_float_to_float16(onnx.ModelProto.FromString(model.SerializeToString()), keep_io_types=True)
    repair = onnxdbg.repair(model, np.float32([[1, 2, 3, 3000]]), converted=half, progress=False)
    debugger = open_page(repair.report)
    expect(lines(debugger, "before").filter(has_text="Mul")).to_contain_text("graph_input_cast")
    expect(lines(debugger, "after").filter(has_text="Mul")).to_have_text("s = Mul(x, x)")
