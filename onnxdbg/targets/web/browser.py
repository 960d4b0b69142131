"""A headless Chromium that holds onnxruntime-web. Reproducers hold a copy of this file."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import shutil
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

FLAGS = (
    "--enable-unsafe-webgpu",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-quic",
)
POLICY = "default-src 'self' blob: data: 'unsafe-eval'"
MEDIA_TYPES = {".html": "text/html", ".mjs": "text/javascript", ".wasm": "application/wasm"}


def find_chromium() -> str | None:
    """None stands for the one that `playwright install chromium` fetches."""
    names = ("chromium", "chromium-browser", "google-chrome")
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)


class Server(ThreadingHTTPServer):
    """Serves `files` on the loopback address, under a name that other programs cannot guess."""

    def __init__(self, files: dict[str, bytes | Path]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.received, self.prefix = files, b"", f"/{secrets.token_hex(16)}/"
        self.url = f"http://127.0.0.1:{self.server_port}{self.prefix}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        is_ours = self.path.startswith(self.server.prefix)
        file = self.server.files.get(self.path.removeprefix(self.server.prefix)) if is_ours else None
        if file is None:
            return self.send_error(404)
        self.answer(file.read_bytes() if isinstance(file, Path) else file)

    def do_POST(self) -> None:
        if self.path != f"{self.server.prefix}outputs":
            return self.send_error(404)
        self.server.received = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(b"")

    def answer(self, data: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Type", MEDIA_TYPES.get(Path(self.path).suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Content-Security-Policy", POLICY)
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments: Any) -> None:
        pass


class Browser:
    """`driver` is the text of driver.js, `bundle` a file in the package's dist/, and `folder` is for the profile."""

    def __init__(self, package: Path, bundle: str, provider: str, driver: str, folder: Path) -> None:
        files: dict[str, bytes | Path] = {"index.html": b"<!doctype html>", "driver.mjs": driver.encode()}
        files |= {f"dist/{file.name}": file for file in (package / "dist").glob("ort*")}
        self.server, self.is_broken = Server(files), False
        self._numbers = itertools.count()
        self._unused: list[int] = []
        # Playwright must stay on one thread, and cannot share a notebook's with its event loop.
        self._thread = ThreadPoolExecutor(1)
        self._closing = contextlib.ExitStack()
        try:
            self._thread.submit(self._launch, folder).result()
            self.facts = self.call("start", bundle, provider)
        except BaseException:
            self.close()
            raise

    def _launch(self, folder: Path) -> None:
        from playwright.sync_api import sync_playwright

        program = find_chromium()
        context = self._closing.enter_context(sync_playwright()).chromium.launch_persistent_context(
            folder / "profile",
            artifacts_dir=folder / "artifacts",
            executable_path=program,
            channel=None if program else "chromium",
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),  # root cannot have it
            args=FLAGS,
            timeout=0,
        )
        self._closing.callback(context.close)
        with contextlib.suppress(
            OSError
        ):  # a browser that is killed would leave this in the temporary folder
            socket = (folder / "profile" / "SingletonSocket").readlink()
            socket.unlink()
            socket.with_name("SingletonCookie").unlink()
            socket.parent.rmdir()
        self._page = context.pages[0]
        self._page.goto(f"{self.server.url}index.html", timeout=0)

    def evaluate(self, function: str, argument: Any = None) -> Any:
        from playwright.sync_api import Error

        try:
            return self._thread.submit(self._page.evaluate, function, argument).result()
        except Error as error:
            self.is_broken = True
            raise ChildProcessError(f"the browser's page was lost: {error.message.splitlines()[0]}") from None

    def call(self, name: str, *arguments: Any) -> Any:
        """A function of driver.js."""
        reply = self.evaluate(
            "async (call) => (await import('./driver.mjs')).answer(...call)", [name, arguments]
        )
        if "error" in reply:
            self.is_broken = reply["trapped"]
            raise (ChildProcessError if self.is_broken else RuntimeError)(reply["error"])
        return reply["value"]

    def open(
        self, model: bytes, options: dict[str, Any]
    ) -> tuple[Callable[[dict], tuple[dict, float]], list[str]]:
        """A function from feeds to the outputs and the seconds that they took, and the log of where nodes went."""
        number, unused, self._unused[:] = next(self._numbers), self._unused[:], []
        self.server.files["model"] = model
        try:
            log = self.call("open", number, options, unused)
        finally:
            del self.server.files["model"]

        def run(feeds: dict) -> tuple[dict, float]:
            specs, self.server.files["feeds"] = pack(feeds)
            try:
                specs, seconds = self.call("run", number, specs)
                return unpack(specs, self.server.received), seconds
            finally:
                self.server.files["feeds"] = self.server.received = b""

        weakref.finalize(run, self._unused.append, number)
        return run, log

    def close(self) -> None:
        with contextlib.suppress(Exception):  # it may be gone already
            self._thread.submit(self._closing.close).result()
        self._thread.shutdown()
        self.server.shutdown()
        self.server.server_close()


def pack(arrays: dict[str, Any]) -> tuple[list[dict[str, Any]], bytes]:
    specs, chunks = [], []
    for name, array in arrays.items():
        spec = {"name": name, "type": array.dtype.name, "dims": list(array.shape)}
        if array.dtype.kind in "OUS":
            texts = [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
            specs.append({**spec, "type": "string", "texts": texts})
        else:
            chunks.append(array.tobytes())
            specs.append({**spec, "bytes": array.nbytes})
    return specs, b"".join(chunks)


def unpack(specs: list[dict[str, Any]], data: bytes) -> dict[str, Any]:
    import numpy as np

    arrays, start = {}, 0
    for spec in specs:
        if spec["type"] == "string":
            flat = np.array(spec["texts"], object)
        elif spec["type"] in ("int4", "uint4"):
            raise NotImplementedError(f"{spec['type']} is not supported as an output")
        else:
            flat = np.frombuffer(data[start : start + spec["bytes"]], spec["type"])
            start += spec["bytes"]
        arrays[spec["name"]] = flat.reshape(spec["dims"])
    return arrays
