"""Headless Chromium, and a real JupyterLab and marimo, for the tests and the benchmark."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import nbformat
import psutil

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"  # noqa: E501
PATIENCE = 120_000  # milliseconds
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
}


def find_chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE // 4)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET.split())
        yield browser
        browser.close()


class Tab:
    """A page that records errors, dialogs and every request that leaves `home`."""

    def __init__(self, browser, home, width=1400, height=1300, **options):
        self.page = browser.new_context(viewport={"width": width, "height": height}, **options).new_page()
        self.page.set_default_timeout(PATIENCE)
        self.complaints = []
        self._inside = (home, home.replace("http", "ws", 1), "blob:", "data:", "about:")
        self.page.on("console", self._heard)
        self.page.on("pageerror", lambda error: self.complaints.append(f"exception: {error}"))
        self.page.on("dialog", lambda dialog: (self.complaints.append("dialog"), dialog.dismiss()))
        self.page.on("request", self._requested)
        self.page.on("websocket", self._requested)

    def _heard(self, message):
        if message.type == "error":
            self.complaints.append(f"console: {message.text} {message.location['url']}")

    def _requested(self, request):
        if not request.url.startswith(self._inside):
            self.complaints.append(f"outside request: {request.url}")

    def close(self):
        self.page.context.close()


class Debugger:
    """One debugger on a page."""

    def __init__(self, root):
        self.root = root
        self.title = root.locator(".odbg-title .odbg-name")
        self.rows = root.locator(".odbg-row")

    def __call__(self, selector):
        return self.root.locator(selector)

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def netron(self, place=0):
        return self.root.locator("iframe").nth(place).content_frame

    def node(self, name, place=0):
        return self.netron(place).locator(f"[data-node={json.dumps(name, ensure_ascii=False)}]")

    def click_node(self, name, place=0):
        self.node(name, place).locator("> .node-item-type").first.click()

    def settled(self):
        self.title.wait_for()
        self("[aria-busy=true]").first.wait_for(state="detached")
        return self


@contextlib.contextmanager
def jupyterlab(folder, application="jupyterlab"):
    """A server on a free local port, with none of the user's settings and no look-ups of its own."""
    folder = Path(folder)
    for plugin, values in SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values), encoding="utf-8")
    homes = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
        "--ip=127.0.0.1",
        "--port=0",
        f"--IdentityProvider.token={secrets.token_hex()}",
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LanguageServerManager.autodetect=False",
    ]
    with _server(
        folder, [application, *options], {name: str(folder / home) for name, home in homes.items()}
    ) as server:
        yield Lab(folder, _wait_for(partial(_announcement, folder), server, folder))


@contextlib.contextmanager
def marimo(folder, notebook):
    """Serves the notebook as an app, and yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    homes = dict.fromkeys(["XDG_CONFIG_HOME", "XDG_STATE_HOME"], str(folder))
    options = ["run", notebook, "--headless", "--no-sandbox", "--host=127.0.0.1", f"--port={port}"]
    with _server(
        folder,
        ["marimo", *options],
        {**homes, "MARIMO_SKIP_UPDATE_CHECK": "1"},
    ) as server:
        _wait_for(lambda: [one for one in server.net_connections() if one.status == "LISTEN"], server, folder)
        yield f"http://127.0.0.1:{port}/"


@contextlib.contextmanager
def _server(folder, arguments, variables):
    with (folder / "server.log").open("wb") as log:
        command, environment = [sys.executable, "-m", *arguments], {**os.environ, **variables}
        server = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield server
    finally:
        for process in (*server.children(recursive=True), server):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def _announcement(folder):
    for path in (folder / "runtime").glob("jpserver-*.json"):
        with contextlib.suppress(json.JSONDecodeError):
            return json.loads(path.read_text(encoding="utf-8"))
    return None


def _wait_for(sign_of_life, server, folder):
    deadline = time.monotonic() + PATIENCE / 1000
    while time.monotonic() < deadline and server.poll() is None:
        if found := sign_of_life():
            return found
        time.sleep(0.1)
    raise RuntimeError(f"The server did not start:\n{(folder / 'server.log').read_text(encoding='utf-8')}")


class Lab:
    def __init__(self, folder, announcement):
        self.folder, self.url, self.token = folder, announcement["url"], announcement["token"]

    def notebook(self, browser, *sources, **options):
        name = f"{secrets.token_hex(4)}.ipynb"
        kernel = {"name": "python3", "display_name": "Python 3"}
        cells = [nbformat.v4.new_code_cell(source) for source in sources or [""]]
        nbformat.write(
            nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.folder / name
        )
        return self.open(browser, name, **options)

    def open(self, browser, name, **options):
        notebook = Notebook(browser, self.url, f"lab/tree/{name}?reset&token={self.token}", **options)
        notebook.path = self.folder / name
        return notebook


class Notebook(Tab):
    _PANEL = "window.jupyterapp?.shell.currentWidget"

    def __init__(self, browser, home, path, **options):
        super().__init__(browser, home, **options)
        self.page.goto(home + path)
        self.page.wait_for_function(f"{self._PANEL}?.sessionContext?.session?.kernel?.status === 'idle'")
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def python(self, code):
        """Run code in the kernel, outside any cell, and return what it printed."""
        script = f"""async (code) => {{
            const run = {self._PANEL}.sessionContext.session.kernel.requestExecute({{ code }});
            let text = "";
            run.onIOPub = ({{ content }}) => (text += content.name === "stdout" ? content.text : "");
            const reply = await run.done;
            return [text, reply.content];
        }}"""
        text, reply = self.page.evaluate(script, code)
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return text.strip()

    def command(self, name):
        self.page.evaluate("name => jupyterapp.commands.execute(name).then(() => {})", name)

    def kernel(self, method):
        """Such as "restart", "interrupt" or "shutdown"."""
        self.page.evaluate(f"{self._PANEL}.sessionContext.session.kernel.{method}()")

    def debugger(self, place=0):
        return Debugger(self.page.locator(".odbg").nth(place)).settled()

    def start(self, code):
        """Start code in the notebook's one cell."""
        script = f"""(code) => {{
            {self._PANEL}.content.activeCell.model.sharedModel.setSource(code);
            window.running = jupyterapp.commands.execute("notebook:run-cell");
        }}"""
        self.page.evaluate(script, code)

    def show(self, code):
        """Run code in the notebook's one cell, and return the debugger that it shows."""
        self.start(code)
        self.page.evaluate("running.then(() => {})")
        output = self.page.locator(".jp-OutputArea")
        output.locator(".odbg, [data-mime-type$=stderr]").first.wait_for()
        assert output.locator(".odbg").count(), output.inner_text()
        return Debugger(output.locator(".odbg").first).settled()

    def theme(self, name):
        self.page.locator(".lm-MenuBar").get_by_text("Settings", exact=True).click()
        self.page.locator(".lm-Menu").get_by_text("Theme", exact=True).click()
        self.page.locator(".lm-Menu").get_by_text(name, exact=True).click()
        self.page.locator(f"body[data-jp-theme-name='{name}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
