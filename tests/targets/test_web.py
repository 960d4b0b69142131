"""onnxruntime-web in Chromium. A browser is slow to start, so the tests of each provider stand together."""

import contextlib
import functools
import http.client
import http.server
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import support
from support import parse

import onnxdbg
from onnxdbg import OnnxdbgError
from onnxdbg.targets import Web, web
from onnxdbg.targets.resolve import listing
from onnxdbg.worker import process
from onnxdbg.worker.target import Symptom

X = np.random.default_rng(0).standard_normal((1, 2, 4, 5), "f")
END_PADDING = """g (float[1,2,4,5] x) => (float[1,2,5,6] y) <float[2,2,1,1] w = {1, -2, 3, 0.5}>
    { [tanh] a = Tanh(x) [conv] b = Conv<pads=[0,0,1,1]>(a, w) [abs] y = Abs(b) }"""
NEG = "g (float[1,2,4,5] x) => (float[1,2,4,5] y) { y = Neg(x) }"


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def browser_processes():
    """Those of this process's workers, by their command lines."""
    found = {}
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if re.search(r"--user-data-dir=\S*onnxdbg-", line := " ".join(child.cmdline())):
                found[child] = line
    return found


def test_a_webgpu_fault_is_named_and_its_script_and_page_show_it(tmp_path):
    from playwright.sync_api import sync_playwright

    package = support.web_package()
    report = onnxdbg.diff(parse(END_PADDING), [X], Web("webgpu", package))
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("values", ["conv"])]
    assert {step.placement for step in report.steps} == {"WebGpuExecutionProvider"}
    folder = report.first.reproduce(tmp_path / "case")
    assert "it reproduces the fault" in (folder / "report.md").read_text("utf-8")
    assert str(package) not in (folder / "reproduce.py").read_text("utf-8")

    (folder / "node_modules").symlink_to(package.parent, target_is_directory=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)

    def open_page():
        with serving(handler) as address, sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=web.browser.find_chromium(), args=web.browser.FLAGS
            )
            page = browser.new_page()
            page.goto(address)
            page.get_by_text("Done.").wait_for(timeout=240_000)
            return page.inner_text("#result")

    with ThreadPoolExecutor(1) as thread:  # the tests of the explorer may have Playwright on this one
        shown = thread.submit(open_page).result()
    assert float(re.search(r"largest difference: (\S+) at element", shown)[1]) > 0.5, shown


def test_the_operator_that_a_repair_moves_to_the_cpu_is_right_there(run):
    target, model = Web("webgpu", support.web_package()), parse(END_PADDING)
    *_, setting = target.options_to_try(Symptom("values", None, "float32", ["Conv"], []))
    outcome = run(setting.target, model, {"x": X})
    assert (outcome.fallback, setting.left_to_cpu) == ({"conv"}, ["Conv"])
    np.testing.assert_allclose(outcome.arrays["y"], run("ort", model, {"x": X}).arrays["y"], atol=1e-5)


def test_a_node_that_falls_back_is_unchecked_but_shape_arithmetic_is_no_fallback():
    model = parse(
        """g (float[n,2,2] x) => (float[n] y, float[n,2,2] z)
        { [neg] a = Neg(x) [det] y = Det(a) [shape] s = Shape(x) [expand] z = Expand(a, s) }"""
    )
    report = onnxdbg.diff(model, [X[0, :, :2, :2]], Web("webgpu", support.web_package()))
    unchecked = [(step.node, step.placement) for step in report.steps if step.verdict == "unchecked"]
    assert (report.status, unchecked) == ("inconclusive", [("det", "CPUExecutionProvider")])


def test_each_type_goes_through_webassembly(run):
    model = parse(
        """g (int64[2] a, bool[2] b, float16[2] c, string[2] d, double e, uint8[0] f)
        => (int64[2] g, bool[2] h, float16[2] i, string[2] j, double k, uint8[0] l)
        { g = Neg(a) h = Not(b) i = Neg(c) j = Identity(d) k = Neg(e) l = Identity(f) }"""
    )
    values = ([2**40 + 1, -3], [True, False], [1.5, 2], ["</script>", "ü"], 1e300, [])
    feeds = dict(zip("abcdef", map(np.array, values, ("i8", "?", "f2", "O", "f8", "u1")), strict=True))
    arrays = run(Web(package=support.web_package()), model, feeds).arrays.values()
    wanted = [[-(2**40) - 1, 3], [False, True], [-1.5, -2], ["</script>", "ü"], -1e300, []]
    assert [array.tolist() for array in arrays] == wanted
    assert [array.dtype for array in arrays] == [array.dtype for array in feeds.values()]


def test_one_browser_serves_every_run_and_ends_with_its_worker(run):
    target = Web(package=support.web_package())
    run(target, parse(NEG), {"x": X})
    (first,) = (child for child, line in browser_processes().items() if "--type=" not in line)
    assert run(target, parse(NEG.replace("Neg", "Abs")), {"x": X}).failure is None
    running = browser_processes()
    assert first in running
    profile = re.search(r"--user-data-dir=(\S+)", running[first])[1]
    process.kill_idle()
    _, alive = psutil.wait_procs(running, timeout=0)
    assert all(psutil.wait_procs([each], timeout=2)[0] or each.status() == "zombie" for each in alive)
    assert not Path(profile).exists()


def test_the_page_reaches_only_its_own_files_and_a_lost_page_is_a_crash(tmp_path):
    asked = []

    class Neighbour(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    driver = Path(web.__file__).with_name("driver.js").read_text("utf-8")
    browser = web.browser.Browser(support.web_package(), "ort.wasm.min.mjs", "wasm", driver, tmp_path)
    with contextlib.closing(browser), serving(Neighbour) as neighbour:
        reach = "(url) => fetch(url, {mode: 'no-cors'}).then(() => true, () => false)"
        assert (browser.evaluate(reach, "index.html"), browser.evaluate(reach, neighbour)) == (True, False)
        assert (asked, browser.server.server_address[0]) == ([], "127.0.0.1")

        def status(path):
            with contextlib.closing(http.client.HTTPConnection(*browser.server.server_address)) as connection:
                connection.request("GET", path)
                return connection.getresponse().status

        prefix = browser.server.prefix
        paths = [f"{prefix}driver.mjs", "/driver.mjs", f"{prefix}dist/../package.json", f"{prefix}model"]
        assert list(map(status, paths)) == [200, 404, 404, 404]

        session, _ = browser.open(parse(NEG).SerializeToString(), {})
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "--type=renderer" in (line := " ".join(child.cmdline())) and str(tmp_path) in line:
                    child.kill()
        with pytest.raises(ChildProcessError, match="page was lost"):
            session({"x": X})
        assert browser.is_broken


def test_a_name_in_the_model_stays_text_in_the_page():
    model = parse(NEG)
    model.graph.node[0].name = "</script><b>"
    page = Web("webgpu", on_cpu="Neg").page(model)
    settings = json.loads(re.search(r'id="settings">(.*?)</script>', page)[1])
    assert settings["options"]["executionProviders"][0]["forceCpuNodeNames"] == ["</script><b>"]


def test_the_package_is_found_above_the_current_folder_or_its_absence_is_explained(tmp_path, monkeypatch):
    (tmp_path / "app").mkdir()
    monkeypatch.chdir(tmp_path / "app")
    with pytest.raises(OnnxdbgError, match="Run `npm install onnxruntime-web` here"):
        Web().load()
    package = tmp_path / "node_modules" / "onnxruntime-web"
    package.mkdir(parents=True)
    (package / "package.json").write_text('{"version": "1.2.3"}', "utf-8")
    with pytest.raises(OnnxdbgError, match=r"has no dist/ort\.wasm\.min\.mjs"):
        Web().load()
    assert next(row["version"] for row in listing() if row["name"] == "web") == "1.2.3"
