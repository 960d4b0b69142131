"""What is shown without a browser's help: the summary, and a widget's stored form."""

import html
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import reports
import support

import onnxdbg
from onnxdbg.base.records import Cause, SourceLine
from onnxdbg.present.summary import headline, title
from onnxdbg.present.text import summary


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def test_the_first_fault_is_on_top_with_expected_beside_actual():
    report = reports.two_faults()
    text, tensor = words(report._repr_html_()), report.tensor("p")
    assert text.index("Diverged") < text.index("softmax (Softmax)") < text.index("floor (Floor)")
    worst = np.unravel_index(np.abs(tensor.actual - tensor.expected).argmax(), tensor.expected_shape)
    assert f"{tensor.expected[worst]!s} {tensor.actual[worst]!s}" in text
    assert all(note in text for note in report.notes)


def test_repeats_are_grouped():
    model = support.parse("""g (float[4] a, float[4] b, float[4] c) => (float[4] x, float[4] y, float[4] z) {
        [one] x = Floor(a)  [two] y = Floor(b)  [three] z = Floor(c) }""")
    markup = onnxdbg.diff(model, target=reports.careless, progress=False)._repr_html_()
    assert markup.count("<details") == 1
    assert "2 more places: two, three" in words(markup)


def test_unchecked_nodes_are_named_with_the_reason():
    report = reports.nested()
    step = report.step("choose/else_branch/size")
    assert f"unchecked , {step.reason}: {step.node}" in words(report._repr_html_())


def test_names_stay_text():
    report = reports.hostile()
    for markup in (report._repr_html_(), report.explore()._repr_mimebundle_()[0]["text/html"]):
        assert "<img" not in markup
        assert "<script" not in markup
        assert reports.HOSTILE in words(markup)


def test_selected_is_checked_and_moves_the_stored_form():
    widget = reports.two_faults().explore()
    widget.selected = "floor"
    assert "▸ ✕ diverged floor Floor" in words(widget._repr_mimebundle_()[0]["text/html"])
    with pytest.raises(onnxdbg.OnnxdbgError, match="no node named 'flor'"):
        widget.selected = "flor"
    assert widget.selected == "floor"


def test_the_summary_and_the_page_need_no_widget_library():
    code = "import sys, onnxdbg.present.html, onnxdbg.present.ui.page; sys.exit('ipywidgets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_wrong_outputs_with_an_unfinished_search_are_never_called_no_fault():
    done = reports.two_faults()
    steps = [replace(step, verdict="unchecked") for step in done.steps]
    cut_short = replace(done, findings=[], steps=steps, unexplained=True, out_of_time=True)
    assert "the final outputs are wrong, and the search is unfinished" in headline(cut_short)
    unrun = onnxdbg.diff(reports.attention(), target=reports.careless, budget=0, progress=False)
    assert "not known to be right, and the search is unfinished" in headline(unrun)


def test_cause_and_source_are_shown_and_a_fault_without_a_node_has_a_title():
    done = reports.two_faults()
    cause, source = Cause("optimize", ["<Fusion>"]), SourceLine("head", "net.py", 7, "return a < b")
    report = replace(done, findings=[replace(done.first, cause=cause, source=source)])
    for text in (str(report), words(report._repr_html_())):
        assert f"Cause: {cause}" in text
        assert f"Source: {source}" in text
    assert (
        title(replace(done.first, nodes=[], op_types=[], tensor=None, kind="error"))
        == "The whole model: error"
    )


def test_hints_suit_the_place_where_they_are_read():
    assert "report.explore()" in summary(reports.two_faults())
    assert "report." not in summary(reports.two_faults(), shell=True)


def test_a_rewrites_sides_are_named_apart():
    text = "g (float[2] x) => (%s[2] y) { [cast] y = Cast<to = %d>(x) }"
    original, converted = support.parse(text % ("int64", 7)), support.parse(text % ("int32", 6))
    lines = str(onnxdbg.diff(original, converted=converted, progress=False)).splitlines()
    assert {"    original   int64[2]", "    converted  int32[2]"} <= set(lines)
