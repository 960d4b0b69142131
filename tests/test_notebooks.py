import re
from importlib.metadata import PackageNotFoundError
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
import support
from nbclient.exceptions import CellExecutionError
from notebook_runner import WIDGET, execute

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
LOCAL_PATH = re.compile(r"(?<![\w.<])/(home|root|Users|tmp|opt|var|work|usr|mnt)/|\b[A-Z]:\\|site-packages")
OUTCOME = re.compile(r"(Match|Diverged|Inconclusive|Traced) on ([\w.-]+).*?: (no|\d+) fault")
NO_DOWNLOAD = re.compile(r"LocalEntryNotFoundError|OnnxdbgError: .*uv said")

every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(book):
    return [cell for cell in book.cells if cell.cell_type == "code"]


def texts(book, *kinds):
    outputs = [output for cell in code_cells(book) for output in cell.outputs]
    return [o.get("text") or o.get("data", {}).get(kind, "") for o in outputs for kind in kinds]


def outcomes(book):
    return OUTCOME.findall("\n".join(texts(book, "text/plain")))


def test_the_tour_links_to_every_other_notebook():
    tour = next(path for path in NOTEBOOKS if path.name == "01-tour.ipynb")
    links = re.findall(r"\(([\w-]+\.ipynb)\)", tour.read_text(encoding="utf-8"))
    assert {tour.name, *links} == {path.name for path in NOTEBOOKS}


@pytest.mark.parametrize(("path", "following"), list(pairwise(NOTEBOOKS)), ids=lambda path: path.stem[:2])
def test_it_links_to_the_next(path, following):
    ending = nbformat.read(path, as_version=4).cells[-1].source
    assert re.search(r"Next\b.*?\]\((.*?)\)", ending, re.S)[1] == following.name


def test_a_tutorial_that_names_too_few_extras_fails(tmp_path):
    """In its workers too, since they are what loads a converter."""
    support.python_with(support.OPENVINO)
    code = f"import onnxdbg; onnxdbg.diff({str(support.case('ort-div-mul-integer')[0])!r}, target='openvino')"
    cells = [nbformat.v4.new_markdown_cell('`pip install ".[tvm]"`'), nbformat.v4.new_code_cell(code)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "careless.ipynb")
    with pytest.raises(CellExecutionError, match=r"pip install.*openvino"):
        execute(tmp_path / "careless.ipynb", tmp_path)


@every_notebook
def test_it_runs_with_its_own_extras_and_keeps_its_promises(path, tmp_path):
    try:
        fresh, broken = execute(path, tmp_path)
    except PackageNotFoundError as error:
        support.missing(f"{path.name} needs {error.name}")
    except CellExecutionError as error:
        if NO_DOWNLOAD.match(f"{error.ename}: {error.evalue}"):
            support.missing(f"{path.name}: {error.evalue}")
        raise
    assert broken == []
    assert sum(file.stat().st_size for file in (tmp_path / "work").rglob("*")) < 10e6
    assert outcomes(fresh) == outcomes(nbformat.read(path, as_version=4))


@every_notebook
def test_stored_outputs_are_readable_without_a_kernel(path):
    book = nbformat.read(path, as_version=4)
    nbformat.validate(book)
    cells = code_cells(book)
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert outputs
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert not [o for o in outputs if WIDGET in o.get("data", {})]
    assert "widgets" not in book.metadata
    everything = [*texts(book, "text/plain", "text/html", "text/markdown"), *(c.source for c in book.cells)]
    assert not [found.group() for text in everything if (found := LOCAL_PATH.search(text))]
