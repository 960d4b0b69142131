"""Executes notebooks. `python tests/notebook_runner.py notebooks/01-tour.ipynb` renews the stored outputs."""

import inspect
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from extras import python_with_only
from nbclient import NotebookClient
from notebook_promises import PRELUDE, PROMISES

WIDGET = "application/vnd.jupyter.widget-view+json"
EXTRAS = re.compile(r"(?:\.|onnxdbg)\[([\w,]+)\]")
STORED = re.compile(r'<style>.*?</style><div class="onnxdbg-stored-\w+">(.*)</div>', re.S)
# Printed whenever its importer raises, with the time of day.
TVM_WARNING = re.compile(r".*BlockBuilder destroyed with remaining blocks!\s*")
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def extras_of(book):
    """Those that the first cell names, as in `pip install ".[tvm,lab]"`."""
    return [extra for names in EXTRAS.findall(book.cells[0].source) for extra in names.split(",")]


def execute(path, folder):
    """Run a notebook with only its own extras installed. Returns it, and the promises that it broke.

    It runs in the subfolder "work", so that what it writes stays out of the repository.
    """
    book, broken = nbformat.read(path, as_version=4), []
    waiting = dict(PROMISES.get(path.stem, {}))
    client = NotebookClient(
        book, kernel_name="python3", timeout=900, record_timing=False, coalesce_streams=True
    )
    client.create_kernel_manager().kernel_spec.argv[0] = python_with_only(extras_of(book), folder / "venv")

    async def check(cell, **_):
        printed = "".join(output.text for output in cell.outputs if output.get("name") == "stdout")
        for key in [key for key in waiting if key in cell.source]:
            for line in (PRELUDE, f"printed = {printed!r}", *inspect.cleandoc(waiting.pop(key)).splitlines()):
                reply = (await client.kc.execute(line, silent=True, stop_on_error=False, reply=True))[
                    "content"
                ]
                if reply["status"] != "ok":
                    broken.append(f"{line}: {reply['ename']} {reply['evalue']}")

    client.on_cell_executed = check
    (folder / "work").mkdir()
    quiet = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    client.execute(cwd=str(folder / "work"), env={**os.environ, **quiet})
    return book, [*broken, *(f"No cell holds {key}" for key in waiting)]


def for_reading(book):
    """Keep what can be read without a kernel: a widget's static form, and no progress line."""
    book.metadata = nbformat.from_dict(METADATA)
    for cell in book.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_left_out(output)]
            for data in (output.get("data", {}) for output in cell.outputs):
                if stored := STORED.fullmatch(data.get("text/html", "")):
                    data["text/html"] = stored[1]
    return book


def _is_left_out(output):
    data = output.get("data", {})
    return WIDGET in data or data == {"text/plain": ""} or bool(TVM_WARNING.fullmatch(output.get("text", "")))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            book, broken = execute(Path(name), Path(scratch))
        nbformat.write(for_reading(book), name)
        print(name, *broken, sep="\n  broken: ", flush=True)
