"""The widgets in real JupyterLab. One kernel serves every test that does not end it."""

import re
import shutil
from pathlib import Path

import driving
import pytest
import support
from playwright.sync_api import expect

import onnxdbg

FOLDERS = [str(Path(__file__).parent), str(Path(__file__).parents[1])]
PRELUDE = f"import sys; sys.path[:0] = {FOLDERS!r}; import onnxdbg, reports; r = reports.two_faults()"


@pytest.fixture(scope="module")
def session(browser, tmp_path_factory):
    with driving.jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        notebook = lab.notebook(browser, width=1000, height=1600)
        notebook.python(PRELUDE)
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


def test_a_click_on_a_call_opens_its_steps(notebook):
    loop = "onnxdbg.diff(d.decoder(), d.PROMPT, d.WrongFrom(6), feedback=True, calls=8, progress=False)"
    debugger = notebook.show(f"import decoders as d; {loop}.explore()")
    expect(debugger(".odbg-call[aria-selected=true]")).to_have_attribute("aria-label", re.compile("^Call 4 "))
    debugger(".odbg-call").nth(1).click()
    expect(debugger(".odbg-header")).to_contain_text("call 1 alone")
    expect(debugger(".odbg-tensors")).to_contain_text("[1,1,3]")
    expect(debugger.settled()(".odbg-values")).to_contain_text("xpected")
    debugger.button("Back to all calls").click()
    expect(debugger(".odbg-header")).to_contain_text("Diverged")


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
    notebook.page.keyboard.press("Escape")
    expect(debugger.root.get_by_label("Search")).to_have_value("")
    expect(debugger.rows).to_have_count(7)


@pytest.mark.parametrize("in_graph", [False, True])
def test_the_notebooks_shortcuts_work_but_a_bare_key_cuts_no_cell(notebook, debugger, in_graph):
    def press(key):
        debugger.click_node("scale") if in_graph else debugger.rows.first.click()
        notebook.page.keyboard.press(key)

    notebook.page.evaluate(
        "window.ran = []; jupyterapp.commands.commandExecuted.connect((_, c) => ran.push(c.id))"
    )
    press("Escape")
    expect(notebook.page.locator(".jp-Cell")).to_be_focused()
    press("x")
    for key, command in [
        ("Control+s", "docmanager:save"),
        ("Shift+Enter", "notebook:run-cell-and-select-next"),
    ]:
        press(key)
        notebook.page.wait_for_function("id => ran.includes(id)", arg=command, timeout=30_000)
    assert "notebook:cut-cell" not in notebook.page.evaluate("ran")
    notebook.command("notebook:delete-cell")  # the one that Shift+Enter added


@pytest.mark.parametrize("control", ["Step", "Operator", "axis 0"])
def test_an_arrow_key_in_a_slider_or_a_menu_stays_in_the_debugger(notebook, debugger, control):
    notebook.page.evaluate(
        "window.ran = []; jupyterapp.commands.commandExecuted.connect((_, c) => ran.push(c.id))"
    )
    field = debugger.root.get_by_label(control, exact=True)
    before = field.input_value()
    field.focus()
    for key in ("ArrowDown", "ArrowUp", "ArrowUp", "ArrowLeft", "ArrowRight"):
        notebook.page.keyboard.press(key)
        assert field.evaluate("field => field === document.activeElement")
    notebook.page.keyboard.press("Home" if before != "0" and control != "Operator" else "End")
    expect(field).not_to_have_value(before)
    notebook.page.keyboard.type("ii")
    assert notebook.page.evaluate("ran") == []


def test_it_recovers_from_a_page_that_stalls_while_it_starts(notebook):
    # anywidget starts its clock just before it makes a blob of the widget's script.
    notebook.page.evaluate("""() => {
        const { createObjectURL } = URL;
        URL.createObjectURL = (blob) => {
            URL.createObjectURL = createObjectURL;
            for (const end = Date.now() + 5000; Date.now() < end; );
            window.stalled = true;
            // After a stall, the script and the overdue clock come in either order. This is the bad one.
            const last = "await new Promise((resolve) => setTimeout(resolve, 100));";
            return createObjectURL(new Blob([last, blob], { type: blob.type }));
        };
    }""")
    debugger = notebook.show("w = r.explore(); display(w); w.selected = 'floor'")
    expect(debugger.title).to_have_text("floor")
    expect(notebook.page.get_by_text("Run this cell in Jupyter")).to_be_hidden()
    notebook.python("w.selected = 'softmax'")
    expect(debugger(".odbg-worst td").first).to_be_visible()
    assert_at(notebook, debugger, "softmax")
    debugger.root.get_by_label("Folder for the reproducer").fill(" ")
    debugger.button("Write reproducer").click()
    expect(debugger(".odbg-outcome").first).to_contain_text("Name a folder")
    assert notebook.page.evaluate("window.stalled")


def test_it_says_when_it_waits_and_asks_again_for_a_lost_answer(notebook, debugger):
    notebook.python("""
done, send, w.send = [], w.send, lambda reply: None
w._actions.reproduce = lambda **_: done.append(1) or {"wrote": "Written once."}""")
    debugger.button("Write reproducer").click()
    notice = debugger.root.get_by_text("Waiting for the kernel")
    expect(notice).to_be_in_viewport()
    notebook.python("w.send = send")
    expect(debugger(".odbg-outcome").first).to_have_text("Written once.", timeout=driving.PATIENCE)
    expect(notice).to_be_hidden()
    assert notebook.python("print(done)") == "[1]"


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


def test_a_reproducer_replaces_no_other(session, notebook, debugger):
    folder, outcome = session[0].folder, debugger(".odbg-outcome").first
    field = debugger.root.get_by_label("Folder for the reproducer")
    first = field.input_value()
    (folder / "taken").write_text("mine", encoding="utf-8")
    for name, answer in [
        (" ", "Name a folder"),
        ("taken", "taken is a file"),
        (first, f"case to {first}"),
    ]:
        field.fill(name)
        field.press("Enter")
        expect(outcome).to_contain_text(answer)
    expect(debugger.root).not_to_contain_text("taken")
    assert not (folder / "model.onnx").exists()
    written = (folder / first / "model.onnx").read_bytes()

    notebook.show("reports.hostile().explore()")
    assert field.input_value() != first
    field.fill(first)
    debugger.button("Write reproducer").click()
    expect(outcome).to_contain_text("already holds a reproducer")
    assert (folder / first / "model.onnx").read_bytes() == written
    debugger.button("Replace it").click()
    expect(outcome).to_contain_text("Wrote")
    assert (folder / first / "model.onnx").read_bytes() != written


def test_it_offers_to_replace_only_what_it_would_replace(session, debugger):
    script = session[0].folder / "own" / "reproduce.py"
    script.parent.mkdir()
    script.write_text("mine", encoding="utf-8")
    debugger.root.get_by_label("Folder for the reproducer").fill("own")
    debugger.button("Write reproducer").click()
    expect(debugger(".odbg-outcome").first).to_contain_text("is not from an earlier case")
    expect(debugger.button("Replace it")).to_have_count(0)


def test_an_interrupt_and_an_observers_error_are_shown(notebook, debugger):
    notebook.python("def interrupt(*_, **__): raise KeyboardInterrupt\nw._actions.reproduce = interrupt")
    debugger.button("Write reproducer").click()
    expect(debugger(".odbg-outcome").first).to_have_text("Not written. The kernel was interrupted.")
    notebook.python("w.observe(lambda change: 1 / 0, 'selected')")
    debugger.button("Next node").click()
    expect(debugger(".odbg-error")).to_contain_text("ZeroDivisionError")


def test_the_repair_button_shows_the_edit_and_its_check_and_saves_a_model_that_works(session, notebook):
    model, inputs = map(str, support.case("ort-div-mul-integer"))
    debugger = notebook.show(f"onnxdbg.diff({model!r}, {inputs!r}, 'ort', progress=False).explore()")
    expect(debugger(".odbg-finding")).to_contain_text("DivMulFusion")
    debugger.button("Try a repair").click()
    debugger.button("Save the model").click()
    expect(debugger(".odbg-repair")).to_contain_text(
        re.compile(r"Repaired\..*Edit.*Check.*Match on ort.*Wrote")
    )
    assert onnxdbg.diff(session[0].folder / "model.repaired.onnx", inputs, "ort", progress=False).ok

    (session[0].folder / "own.onnx").write_text("mine", encoding="utf-8")
    field = debugger.root.get_by_label("File for the repaired model")
    for path, answer in [
        ("new/dir/", r"Wrote .* new.dir.model\.repaired\.onnx"),
        ("own.onnx", "Not written.*another kind"),
        ("new/dir", "already exists. Replace it"),
    ]:
        field.fill(path)
        field.press("Enter")
        expect(debugger(".odbg-repair .odbg-outcome")).to_contain_text(re.compile(answer))
    assert (session[0].folder / "new" / "dir" / "model.repaired.onnx").is_file()


def test_a_repairs_explorer_is_headed_by_the_repair_and_has_the_values_of_its_edits(notebook):
    debugger = notebook.show("w = reports.repaired().report.explore(); w")
    expect(debugger(".odbg-header")).to_contain_text(re.compile(r"Repaired for .* only where x is \[4\]"))
    expect(debugger(".odbg-repair-facts")).to_contain_text("The model refuses other shapes")
    assert_at(notebook, debugger, "count")
    debugger.root.get_by_label("Edits").get_by_text("soften").click()
    assert_at(notebook, debugger, "soften")
    expect(debugger("[data-side=actual]")).to_contain_text(re.compile(r"Actual \(repaired\).*-0\.5"))


def test_a_trace_shows_one_side_with_its_weights_and_its_first_infinity(notebook):
    debugger = notebook.show("t = reports.traced(); w = t.explore(); w")
    assert_at(notebook, debugger, "exp")
    expect(debugger(".odbg-finding")).to_contain_text("Makes infinity")
    expect(debugger(".odbg-legend")).to_contain_text("float16's limit")
    expect(debugger(".odbg-worst td").nth(1)).to_have_text("inf")
    expect(debugger.node("share")).to_have_attribute("data-verdict", "inherited")
    debugger.root.press("Home")
    debugger(".odbg-tensor-table tr").filter(has_text="weight").click()
    expect(debugger(".odbg-worst td").nth(1)).to_have_text(
        notebook.python("print(str(max(reports.WEIGHT.flat, key=abs)))")
    )
    expect(debugger(".odbg-map")).to_have_count(1)
    counts = debugger(".odbg-column").evaluate_all(
        "all => all.map(bar => parseInt(bar.title.split(': ')[1]))"
    )
    assert sum(counts) == 40 * 40
    expect(debugger.root).not_to_contain_text(re.compile("match|Expected"))


def test_a_loop_carried_input_has_its_values(notebook):
    debugger = notebook.show("w = reports.looped().explore(); w.selected = 'loop/body/double'; w")
    debugger(".odbg-tensor-table tbody tr").first.get_by_title("Show its values").click()
    expect(debugger(".odbg-numbers td")).to_have_text(["0.3"] * 6)


def test_findings_appear_while_the_search_goes_on_and_stay_when_it_is_stopped(notebook):
    notebook.python("import time, onnxdbg.present.progress as shown; shown.QUIET_SECONDS = 0")
    notebook.start(
        "onnxdbg.diff(reports.attention(), target=reports.careless, inspectors=lambda *_: time.sleep(600))"
    )
    progress = notebook.page.locator(".onnxdbg-progress")
    try:
        expect(progress).to_contain_text("floor (Floor)", timeout=driving.PATIENCE)
        expect(progress.locator("progress")).to_have_count(0)
    finally:
        notebook.kernel("interrupt")
    expect(progress).to_contain_text(re.compile(r"was stopped.*softmax \(Softmax\)"))
    notebook.page.evaluate(
        "running.then(() => {})"
    )  # or the kernel drops the next cell with this one's error
    expect(notebook.page.locator("[data-mime-type$=stderr]")).to_have_text(
        "KeyboardInterrupt: onnxdbg was stopped."
    )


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


def test_the_graph_stands_alone(notebook):
    graph = notebook.show("w = r.graph(); w")
    graph.click_node("scale")
    assert_at(notebook, graph, "scale")
    expect(graph.netron().locator("#sidebar")).to_contain_text("match")


def test_a_theme_chosen_in_the_menu_redraws_the_chart_and_the_graph(notebook, debugger):
    ink = (
        "c => c.width && c.getContext('2d').getImageData(0, 0, c.width, c.height).data.filter(Boolean).length"
    )
    light = debugger(".odbg-plot canvas").evaluate(ink)
    notebook.theme("JupyterLab Dark")
    expect(debugger.root).to_have_attribute("data-theme", "dark")
    expect(debugger.netron().locator("body")).to_have_css("background-color", "rgb(27, 29, 33)")
    assert debugger(".odbg-plot canvas").evaluate(ink) > light / 2 > 0
    notebook.theme("JupyterLab Light")


def test_a_saved_notebook_outlives_its_kernel(session, browser):
    slow = "onnxdbg.present.progress.QUIET_SECONDS = 0; r = onnxdbg.diff(reports.attention(), target=reports.careless)"
    notebook = session[0].notebook(browser, PRELUDE, f"{slow}; r", "r.explore()", "r.graph()", height=2600)
    notebook.command("notebook:run-all-cells")
    debugger, stored = notebook.debugger(), notebook.page.get_by_text("Run this cell in Jupyter")
    expect(stored).to_have_count(2)
    expect(stored.filter(visible=True)).to_have_count(0)
    notebook.command("docmanager:save")
    message = notebook.python("print(r.first.message.splitlines()[0])")

    notebook.kernel("restart")
    expect(debugger(".odbg-kernel")).to_contain_text("has stopped")
    debugger.button("Next node").click()
    expect(debugger.title).to_have_text("squash")
    debugger.button("Next divergence").click()
    expect(debugger(".odbg-values")).to_contain_text("run the notebook's cells again")
    expect(debugger(".odbg-error")).to_be_empty()
    notebook.kernel("shutdown")
    notebook.close()

    reopened = session[0].open(browser, notebook.path.name, height=2600)
    expect(reopened.page.get_by_text("model not found")).to_have_count(2)  # JupyterLab has given up on both
    shown = reopened.page.locator(".jp-Notebook").inner_text()
    assert (shown.count(message), shown.count("Run this cell in Jupyter")) == (3, 2)
    assert "widget" not in shown
    assert "conversion" not in shown
    reopened.kernel("shutdown")
    reopened.close()


def test_the_tour_ends_on_its_fault_and_shows_its_picture(session, browser):
    support.python_with(support.TVM)
    shutil.copytree(Path(__file__).parents[2] / "notebooks", session[0].folder, dirs_exist_ok=True)
    tour = session[0].open(browser, "01-tour.ipynb", height=7000)
    tour.command("notebook:run-all-cells")
    assert tour.python("print(debugger.selected)") == "find_overflow"
    expect(tour.debugger().title).to_have_text("find_overflow")
    assert tour.page.locator(".jp-MarkdownCell img").evaluate("image => image.naturalWidth") > 0
    expect(tour.page.locator("[data-mime-type$=stderr]")).to_have_count(0)
    assert tour.complaints == []
    tour.kernel("shutdown")
    tour.close()
