"""Executes notebooks. `python tests/notebook_runner.py notebooks/01-tour.ipynb` renews the stored outputs."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"
STORED = re.compile(r'<style>.*?</style><div class="onnxdbg-stored-\w+">(.*)</div>', re.S)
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
    """Keep what can be read without a kernel: a widget's static form, and no progress line."""
    book.metadata = nbformat.from_dict(METADATA)
    for cell in book.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _needs_kernel(output)]
            for data in (output.get("data", {}) for output in cell.outputs):
                if stored := STORED.fullmatch(data.get("text/html", "")):
                    data["text/html"] = stored[1]
    return book


def _needs_kernel(output):
    data = output.get("data", {})
    return WIDGET in data or data == {"text/plain": ""}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            nbformat.write(for_reading(execute(Path(name), scratch)), name)
