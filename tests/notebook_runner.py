"""Executes notebooks. `python tests/notebook_runner.py notebooks/01-tour.ipynb` renews the stored outputs."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def execute(path, folder):
    """Run a notebook from top to bottom in `folder`, so that what it writes stays out of the repository."""
    book = nbformat.read(path, as_version=4)
    client = NotebookClient(
        book, kernel_name="python3", timeout=900, record_timing=False, coalesce_streams=True
    )
    quiet = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return client.execute(cwd=str(folder), env={**os.environ, **quiet})


def for_reading(book):
    """Keep what can be read without a kernel: a widget's static form, and no progress bar."""
    book.metadata = nbformat.from_dict(METADATA)
    for cell in book.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _needs_kernel(output)]
            for output in cell.outputs:
                output.get("data", {}).pop(WIDGET, None)
                output.get("metadata", {}).pop(WIDGET, None)
    return book


def _needs_kernel(output):
    data = output.get("data", {})
    return WIDGET in data and "text/html" not in data


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            nbformat.write(for_reading(execute(Path(name), scratch)), name)
