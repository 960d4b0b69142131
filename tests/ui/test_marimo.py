"""The debugger in real marimo, which puts a widget in a shadow root and has a kernel of its own."""

from pathlib import Path

import driving
from playwright.sync_api import expect

FOLDERS = [str(Path(__file__).parent), str(Path(__file__).parents[1])]
NOTEBOOK = f"""
# /// script
# [tool.marimo.display]
# theme = "dark"
# ///
import marimo

app = marimo.App(width="full")


@app.cell
def _():
    import sys

    import marimo as mo

    sys.path[:0] = {FOLDERS!r}
    import reports

    report = reports.two_faults()
    debugger = mo.ui.anywidget(report.explore())
    debugger
    return debugger, mo, report


@app.cell
def _(debugger, mo, report):
    mo.md(f"Python is at {{report.step(debugger.selected).op_type}}")
    return


@app.cell
def _(report):
    report.explore()
    return
"""


def test_it_steps_shows_values_and_tells_the_cells_that_use_it(browser, tmp_path):
    (tmp_path / "notebook.py").write_text(NOTEBOOK, encoding="utf-8")
    with driving.marimo(tmp_path, "notebook.py") as address:
        tab = driving.Tab(browser, address, height=2600)
        tab.page.goto(address)
        for place in (1, 0):  # as it is, and wrapped
            debugger = driving.Debugger(tab.page.locator(".odbg").nth(place)).settled()
            expect(debugger.title).to_have_text("softmax")
            expect(debugger.root).to_have_attribute("data-theme", "dark")
            expect(debugger(".odbg-map")).to_have_count(3)
            debugger.button("Next node").click()
            expect(debugger.title).to_have_text("squash")
            debugger.root.get_by_label("axis 0", exact=True).fill("2")
            debugger.settled()(".odbg-map").first.hover(position={"x": 2, "y": 2})
            expect(debugger(".odbg-hover")).to_contain_text("[2, 0, 0]")
            tab.page.keyboard.press("n")  # this takes away the slider that has the focus
            expect(debugger(".odbg-values .odbg-name")).to_have_text("z")
            tab.page.keyboard.press("k")
            expect(debugger.title).to_have_text("flip")
            debugger.click_node("scale")
            expect(debugger.settled().title).to_have_text("scale")
        expect(tab.page.get_by_text("Python is at")).to_have_text("Python is at Mul")
        tab.close()
    assert tab.complaints == []
