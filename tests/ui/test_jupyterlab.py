"""The widgets in real JupyterLab. One kernel serves every test."""

import re
from pathlib import Path

import driving
import pytest
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def session(browser, tmp_path_factory):
    with driving.jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        notebook = lab.notebook(browser, width=1000, height=1600)
        folders = [str(Path(__file__).parent), str(Path(__file__).parents[1])]
        notebook.python(f"import sys; sys.path[:0] = {folders!r}; import reports; r = reports.two_faults()")
        yield lab, notebook


@pytest.fixture
def notebook(session):
    notebook = session[1]
    notebook.complaints.clear()
    yield notebook
    assert notebook.complaints == []


@pytest.fixture
def debugger(notebook):
    return notebook.show("w = r.explore(); w")


def assert_at(notebook, debugger, node):
    expect(debugger.title).to_have_text(node)
    # A kernel may take widget messages on a thread of their own, so the answer can lag.
    assert any(notebook.python("print(w.selected)") == node for _ in range(100))


def test_it_opens_on_the_first_divergence_and_steps(notebook, debugger):
    assert_at(notebook, debugger, "softmax")
    expect(debugger(".odbg-verdict")).to_contain_text(
        notebook.python("print(r.first.message.splitlines()[0])")
    )
    expect(debugger(".odbg-attribute")).to_have_text("axis=2")
    moves = {
        "Next node": "squash",
        "Next divergence": "floor",
        "Previous node": "flip",
        "Previous divergence": "softmax",
    }
    for button, node in moves.items():
        debugger.button(button).click()
        assert_at(notebook, debugger, node)
    for key, node in [("i", "scale"), ("i", "project"), ("o", "scale"), ("k", "half"), ("End", "floor")]:
        notebook.page.keyboard.press(key)
        assert_at(notebook, debugger, node)
    debugger.root.get_by_label("Step", exact=True).fill("4")
    assert_at(notebook, debugger, "squash")
    debugger(".odbg-tensors .odbg-link").first.click()
    assert_at(notebook, debugger, "softmax")
    notebook.page.keyboard.press("ArrowDown")  # the link is gone, but the keys are still the debugger's
    assert_at(notebook, debugger, "squash")
    chart = debugger(".odbg-plot")
    chart.click(position={"x": chart.bounding_box()["width"] - 20, "y": 40})
    assert_at(notebook, debugger, "floor")


def test_filters_narrow_the_list_and_the_stepping(notebook, debugger):
    expect(debugger.rows).to_have_count(7)
    debugger("[data-filter=diverged]").click()
    expect(debugger.rows).to_have_text([re.compile("Softmax"), re.compile("Floor")])
    debugger.button("Next node").click()
    assert_at(notebook, debugger, "floor")
    debugger("[data-filter=diverged]").click()
    debugger.root.get_by_label("Operator").select_option("Mul")
    expect(debugger.rows).to_have_text([re.compile(r"scale.*float32\[3,20,40\]")])
    debugger.root.get_by_label("Operator").select_option("")
    debugger.root.get_by_label("Search").press_sequentially("PROJ")
    expect(debugger.rows).to_have_count(1)
    notebook.page.keyboard.press("Enter")
    assert_at(notebook, debugger, "project")


def test_netron_and_python_follow_each_other(notebook, debugger):
    expect(debugger.node("softmax")).to_have_attribute("data-verdict", "diverged")
    expect(debugger.node("softmax")).to_be_in_viewport()
    expect(debugger.node("squash")).to_have_attribute("data-verdict", "inherited")
    expect(debugger.netron().locator(".edge-label").first).to_have_text("float32[3,20,40]")
    debugger.click_node("squash")
    assert_at(notebook, debugger, "squash")
    notebook.page.keyboard.press("ArrowUp")  # pressed inside Netron's frame
    assert_at(notebook, debugger, "softmax")
    notebook.python("w.selected = 'floor'")
    expect(debugger.title).to_have_text("floor")
    expect(debugger.netron().locator("[data-selected]")).to_have_attribute("data-node", "floor")
    notebook.python("w.selected = 'half'")  # Netron draws this Constant inside its consumer
    expect(debugger.node("scale")).to_have_attribute("data-selected", "nearby")


def test_values_come_from_the_kernel_slice_by_slice(notebook, debugger):
    notebook.python("import numpy as np; p = r.tensor('p')")
    worst = notebook.python(
        "print([*map(int, np.unravel_index(abs(p.actual - p.expected).argmax(), (3, 20, 40)))])"
    )
    expect(debugger(".odbg-worst td").first).to_have_text(worst)
    expect(debugger(".odbg-map")).to_have_count(3)
    expect(debugger(".odbg-histogram")).to_be_visible()
    for index in (2, 1):
        debugger.root.get_by_label("axis 0", exact=True).fill(str(index))
        debugger.settled()(".odbg-map").first.hover(position={"x": 2, "y": 2})
        expect(debugger(".odbg-hover")).to_contain_text(f"[{index}, 0, 0]")
        shown = float(re.search(r"actual (\S+)", debugger(".odbg-hover").inner_text())[1])
        assert shown == pytest.approx(float(notebook.python(f"print(p.actual[{index}, 0, 0])")), rel=1e-6)
    debugger(".odbg-map").first.click(position={"x": 2, "y": 2})
    cell = debugger("[data-side=expected] .odbg-numbers td").first
    expect(cell).to_have_attribute("title", notebook.python("print(str(p.expected[1, 0, 0]))"))


def test_the_button_writes_a_reproducer_and_errors_show_under_the_widget(session, notebook, debugger):
    folder = session[0].folder
    debugger.button("Write reproducer").click()
    expect(debugger(".odbg-outcome")).to_contain_text("Wrote")
    assert (folder / "bug-1-softmax" / "model.onnx").is_file()
    (folder / "taken").write_text("mine", encoding="utf-8")
    debugger.root.get_by_label("Folder for the reproducer").fill("taken")
    debugger.button("Write reproducer").click()
    expect(debugger(".odbg-error")).to_contain_text("taken")
    notebook.python("w.observe(lambda change: 1 / 0, 'selected')")
    debugger.button("Next node").click()
    expect(debugger(".odbg-error")).to_contain_text("ZeroDivisionError")


def test_every_kind_of_value_is_shown(notebook):
    debugger = notebook.show("w = reports.oddities().explore(); w")
    seen = ""
    for place in range(int(notebook.python("print(len(reports.oddities().steps))"))):
        debugger.root.get_by_label("Step", exact=True).fill(str(place))
        seen += debugger.settled()(".odbg-values").inner_text()
        expect(debugger(".odbg-error")).to_be_empty()
    for text in ("onerror", "No elements here", "item", "1 NaN", "1 infinite"):
        assert text in seen


def test_a_widget_that_starts_hidden_draws_when_it_is_shown(notebook):
    notebook.python("import ipywidgets; tabs = ipywidgets.Tab([r.graph(), r.explore()])")
    notebook.show("tabs")
    notebook.python("tabs.children[1].selected = 'floor'; tabs.selected_index = 1")
    debugger = driving.Debugger(notebook.page.locator(".odbg").nth(1)).settled()
    expect(debugger.node("floor")).to_be_in_viewport()
    expect(debugger(".odbg-row[aria-selected=true]")).to_contain_text("floor")


def test_the_graph_stands_alone_and_follows_the_theme(notebook):
    graph = notebook.show("w = r.graph(); w")
    graph.click_node("scale")
    assert_at(notebook, graph, "scale")
    expect(graph.netron().locator("#sidebar")).to_contain_text("match")
    expect(graph.root).to_have_attribute("data-theme", "light")
    notebook.theme("JupyterLab Dark")
    expect(graph.root).to_have_attribute("data-theme", "dark")
    expect(graph.netron().locator("body")).to_have_css("background-color", "rgb(27, 29, 33)")
