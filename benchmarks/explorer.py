"""How soon the debugger draws and steps, in real JupyterLab: python -m benchmarks.explorer [MODEL ...]"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.ui import driving

PICTURE_LIMIT, STEP_LIMIT = 3.0, 0.1  # seconds
OPENINGS, STEPS = 3, 40
REPORTS = {
    "minilm": "onnxdbg.diff(*models.minilm(), 'ort', progress=False)",
    "piper": "onnxdbg.diff(*models.piper(), 'ort', progress=False)",
    "chain": "reports.chain(10_000)",
}
# Timed in the page: the driver polls ever more slowly, and would add up to half a second.
TIME_PICTURE = """() => {
    const start = performance.now();
    const previous = document.querySelector(".odbg");
    const isDrawn = (root) => root && root !== previous && !root.querySelector("[aria-busy=true]");
    window.picture = (async () => {
        while (!isDrawn(document.querySelector(".odbg"))) await new Promise(requestAnimationFrame);
        await new Promise(setTimeout);
        return (performance.now() - start) / 1000;
    })();
}"""
# From a key press until the list, the details and the values from the kernel are all on screen.
TIME_STEP = """async (root) => {
    const frame = () => new Promise(requestAnimationFrame);
    const start = performance.now();
    root.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowDown" }));
    do await frame();
    while (root.querySelector(".odbg-values[aria-busy=true]"));
    await new Promise(setTimeout);
    return (performance.now() - start) / 1000;
}"""


def measure(notebook: driving.Notebook, name: str) -> bool:
    nodes = int(notebook.python(f"report = {REPORTS[name]}; print(len(report.steps))"))
    pictures = []
    for _ in range(OPENINGS):
        notebook.page.evaluate(TIME_PICTURE)
        debugger = notebook.show("debugger = report.explore(); debugger")
        pictures.append(notebook.page.evaluate("window.picture"))
    steps, jumps = [], []
    for share in (0.1, 0.5, 0.9):
        place = int(nodes * share)
        outlined = debugger.netron().locator("[data-selected]")
        left = debugger.node(outlined.get_attribute("data-node"))
        start = time.perf_counter()
        debugger.root.get_by_label("Step", exact=True).fill(str(place))
        outlined.and_(left).wait_for(state="detached")
        outlined.wait_for(state="attached")
        debugger.settled()
        jumps.append(time.perf_counter() - start)
        steps += [debugger.root.evaluate(TIME_STEP) for _ in range(STEPS)]
        time.sleep(2)  # the graph catches up
    slow = statistics.quantiles(steps, n=20)[-1]
    print(
        f"| {name} | {nodes:,} | {statistics.median(pictures):.2f} s | {max(pictures):.2f} s "
        f"| {statistics.median(steps) * 1000:.0f} ms | {slow * 1000:.0f} ms | {max(steps) * 1000:.0f} ms "
        f"| {statistics.median(jumps):.2f} s |",
        flush=True,
    )
    return max(pictures) < PICTURE_LIMIT and slow < STEP_LIMIT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(REPORTS), help=" or ".join(REPORTS))
    names = parser.parse_args().models
    root = Path(__file__).parents[1]
    folders = [str(folder) for folder in (root, root / "tests", root / "tests" / "ui")]
    print("| Model | Nodes | First picture | Slowest | Step | 95th percentile | Slowest | Far jump |")
    print("|---" * 8 + "|")
    with (
        tempfile.TemporaryDirectory() as home,
        driving.chromium() as browser,
        driving.jupyterlab(home) as lab,
    ):
        notebook = lab.notebook(browser)
        notebook.python(f"import sys; sys.path[:0] = {folders!r}")
        notebook.python("import onnxdbg, reports; from benchmarks import models")
        met = [measure(notebook, name) for name in names]
    for complaint in notebook.complaints:
        print(complaint)
    return 0 if all(met) and not notebook.complaints else 1


if __name__ == "__main__":
    sys.exit(main())
