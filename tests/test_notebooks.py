import re
from pathlib import Path

import nbformat
import pytest
import support
from nbclient.exceptions import CellExecutionError
from notebook_runner import WIDGET, execute

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
LOCAL_PATH = re.compile(r"(?<![\w.<])/(home|root|Users|tmp|opt|var|work|usr|mnt)/|\b[A-Z]:\\|site-packages")
OUTCOME = re.compile(r"(Match|Diverged|Inconclusive|Traced) on ([\w.-]+).*?: (no|\d+) fault")
ABSENT = re.compile(
    r"ModuleNotFoundError|LocalEntryNotFoundError|OnnxdbgError.*(pip install|environment)", re.S
)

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


@every_notebook
def test_it_runs_and_reaches_the_verdicts_that_it_shows(path, tmp_path):
    try:
        fresh = execute(path, tmp_path)
    except CellExecutionError as error:
        if ABSENT.match(f"{error.ename}: {error.evalue}"):
            support.missing(f"{path.name}: {error.evalue}")
        raise
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 10e6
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
