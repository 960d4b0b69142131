"""onnxruntime-web in a headless Chromium, on WebAssembly or WebGPU."""

from __future__ import annotations

import inspect
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base import temporary
from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options
from onnxdbg.targets.log import stage
from onnxdbg.targets.ort import graph as ort_graph
from onnxdbg.targets.ort.installed import CPU
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    in_order_of,
    input_binding,
    tensor_inputs,
)
from onnxdbg.targets.web import browser
from onnxdbg.worker.code import script
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Setting, Symptom, Target

if TYPE_CHECKING:
    import onnx

PACKAGE = "onnxruntime-web"
_LEVELS = {False: "disabled", "basic": "basic", "extended": "extended", True: "all"}
_PLACED = re.compile(r"(All nodes|Node\(s\)) placed on \[(\w+)\]")
_NODE = re.compile(r"VerifyEachNodeIsAssignedToAnEp\]\s+(\w+) \((.*)\)")

_running: dict[tuple[str, ...], tuple[browser.Browser, Path]] = {}  # at most one, with its profile's folder


class Web(Target):
    """onnxruntime-web. `provider` is "wasm" or "webgpu".

    `package` is its npm folder, by default the nearest in `node_modules`, and `bundle` the file in its `dist` to
    import. `optimize` is as for `ORT`. On WebGPU, `layout` is the preferred one, and the nodes of the operators in
    `on_cpu` are forced onto the CPU. Shapes stay as the model has them unless `dynamic` is False.
    """

    name = "web"
    install = f"pip install playwright onnx && npm install {PACKAGE}  # and Chromium or Chrome"
    aliases = (PACKAGE,)
    folders = ("playwright",)
    dynamic = True

    def __init__(
        self,
        provider: str = "wasm",
        package: str | os.PathLike[str] | None = None,
        *,
        bundle: str | None = None,
        optimize: bool | str = True,
        layout: str | None = None,
        on_cpu: Sequence[str] | str = (),
        dynamic: bool | None = None,
        python: options.Interpreter = None,
    ) -> None:
        super().__init__(python)
        self.dynamic = options.dynamic(dynamic) is not False
        self.provider = options.choice("provider", provider, ("wasm", "webgpu"))
        if package is not None:
            package = (
                Path(options.text("package", package, f"node_modules/{PACKAGE}")).expanduser().absolute()
            )
        self.package = str(package or nearest_package() or "")
        self.bundle = bundle and options.text("bundle", bundle, "ort.min.mjs")
        self.optimize = options.choice("optimize", optimize, _LEVELS)
        self.layout = options.choice("layout", layout, (None, "NHWC", "NCHW"))
        names = on_cpu.split(",") if isinstance(on_cpu, str) else on_cpu
        self.on_cpu = options.arguments("on_cpu", names, '["Conv"]')
        if self.provider == "wasm" and (self.layout or self.on_cpu):
            raise OnnxdbgError(
                "The options layout and on_cpu are for WebGPU. Add the option provider=webgpu."
            )

    def load(self) -> dict[str, Any]:
        import playwright  # noqa: F401 (so that its absence is told as any converter's)

        if not self.package:
            raise OnnxdbgError(
                f"There is no node_modules/{PACKAGE} in {Path.cwd()} or above it. "
                f"Run `npm install {PACKAGE}` here, or name its folder with the option package."
            )
        if not Path(self.package, "dist", self._bundle).is_file():
            raise OnnxdbgError(
                f"{self.package} has no dist/{self._bundle}. The option package is the folder that "
                f"`npm install {PACKAGE}` makes, node_modules/{PACKAGE}, and bundle is a file in its dist."
            )
        facts = self._browser().facts
        return {
            "version": facts["version"],
            "versions": {PACKAGE: facts["version"], "chromium": facts["chromium"]},
            "notes": [f"WebGPU ran on the adapter {facts['adapter']}."] if facts["adapter"] else [],
        }

    def convert(self, job: Job) -> Converted:
        if not self.dynamic:
            fix_shapes_with_note(job, PACKAGE)
        feeds, settings = tensor_inputs(job, PACKAGE), self._session_options(job.model)
        if self.provider == "webgpu":
            settings |= {"logSeverityLevel": 0, "logVerbosityLevel": 1}
        opened = self._browser()
        with stage(job, "compile"):
            run_session, log = opened.open(job.model.SerializeToString(), settings)
        if self.provider == "webgpu":
            place(job, log)

        def run(given: dict[str, Any]) -> dict[str, Any]:
            with stage(job, "run"):
                outputs, seconds = run_session(given)
            job.run_began = time.perf_counter() - seconds  # a user's page sends no tensor to Python
            return outputs

        return in_order_of(feeds, run)

    def options_to_try(self, symptom: Symptom) -> Iterator[Setting]:
        if not symptom.is_a_nodes_fault:
            return
        if self.provider == "webgpu" and self.layout != "NCHW":
            yield Setting.of(self, {"layout": "NCHW"})
        levels = list(_LEVELS)
        for level in reversed(levels[: levels.index(self.optimize)]):
            yield Setting.of(self, {"optimize": level})
        if self.provider == "webgpu" and symptom.ops:
            moved = sorted({*self.on_cpu, *symptom.on_cpu, *symptom.ops})
            yield Setting.of(self, {"on_cpu": moved}, left_to_cpu=moved)

    def code(self, model: onnx.ModelProto | None = None) -> str:
        binding, binders = input_binding(model)
        body = [
            "import tempfile\n",
            f'package = Path(__file__).resolve().parent / "node_modules" / {PACKAGE!r}',
            f"package = package if package.is_dir() else Path({self.package!r})",
            "with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:",
            "    try:",
            f"        browser = Browser(package, {self._bundle!r}, {self.provider!r}, DRIVER, Path(folder))",
            "    except Exception as error:",
            '        raise ModuleNotFoundError(f"onnxruntime-web does not start in Chromium: {error}") from error',
            "    with contextlib.closing(browser):",
            f"        {binding}",
            *["        fix_shapes(model, feeds)"] * (not self.dynamic),
            f"        session, _ = browser.open(model.SerializeToString(), {self._session_options(model)!r})",
            "        outputs, _ = session(feeds)",
            "return [outputs[output.name] for output in model.graph.output]",
        ]
        source = inspect.getsource(browser).split("\n", 1)[1]
        return script(
            source,
            [f"DRIVER = r'''\n{_read('driver.js')}'''", *binders, *[fix_shapes] * (not self.dynamic)],
            body,
        )

    def page(self, model: onnx.ModelProto) -> str:
        settings = {"bundle": self._bundle, "options": self._session_options(model)}
        page = _read("page.html").replace("/* page.js */", _read("page.js"))
        return page.replace("/* settings */", json.dumps(settings).replace("<", "\\u003c"))

    @classmethod
    def is_installed(cls, found: Mapping[str, str | None]) -> bool:
        return super().is_installed(found) and nearest_package() is not None

    @classmethod
    def release(cls, releases: Mapping[str, str]) -> str | None:
        try:
            return str(json.loads(Path(nearest_package() or "", "package.json").read_bytes())["version"])
        except (OSError, ValueError, KeyError):
            return None

    @property
    def _bundle(self) -> str:
        return self.bundle or f"ort.{self.provider}.min.mjs"

    def _session_options(self, model: onnx.ModelProto | None) -> dict[str, Any]:
        provider: dict[str, Any] = {"name": self.provider}
        if self.layout:
            provider["preferredLayout"] = self.layout
        if model and (names := [node.name for node in model.graph.node if node.op_type in self.on_cpu]):
            provider["forceCpuNodeNames"] = names
        level = {} if self.optimize is True else {"graphOptimizationLevel": _LEVELS[self.optimize]}
        return {"executionProviders": [provider], **level}

    def _browser(self) -> browser.Browser:
        """This process's, which is replaced when it has crashed or holds another build."""
        built = Path(self.package, "dist", self._bundle).stat()
        key = (self.package, self._bundle, self.provider, f"{built.st_ino} {built.st_ctime_ns}")
        if key not in _running or _running[key][0].is_broken:
            while _running:
                old, folder = _running.popitem()[1]
                old.close()
                shutil.rmtree(folder, ignore_errors=True)
            folder = Path(tempfile.gettempdir(), temporary.unique_name())
            try:
                folder.mkdir(0o700)
                opened = browser.Browser(
                    Path(self.package), self._bundle, self.provider, _read("driver.js"), folder
                )
            except Exception as error:
                shutil.rmtree(folder, ignore_errors=True)
                raise OnnxdbgError(
                    f"{PACKAGE} does not start on {self.provider} in {browser.find_chromium() or 'Chromium'}: "
                    f"{str(error).splitlines()[0].rstrip('.')}. Put chromium or google-chrome on PATH, name its file "
                    "in the environment variable CHROMIUM, or run `playwright install chromium`."
                ) from None
            _running[key] = opened, folder
        return _running[key][0]


def nearest_package() -> Path | None:
    """As Node looks for it, from the current folder."""
    places = (folder / "node_modules" / PACKAGE for folder in (Path.cwd(), *Path.cwd().parents))
    return next(filter(os.path.isdir, places), None)


def place(job: Job, log: list[str]) -> None:
    """Fill in where each node ran. The log names the optimised nodes, unless all are on one provider."""
    graph, assigned, used, everything = job.model.graph, {}, [], False
    for line in log:
        if heading := _PLACED.search(line):
            used.append(heading[2])
            everything = heading[1] == "All nodes"
        elif used and (listed := _NODE.search(line)):
            assigned[listed[2], listed[1]] = used[-1]
    gpu = next(
        (provider for provider in used if provider != CPU), CPU
    )  # with no word of one, none is assumed
    on_shapes, constant = (
        ort_graph.shape_arithmetic(graph),
        {"", *(tensor.name for tensor in graph.initializer)},
    )
    replaced = {}
    for node in graph.node:
        is_constant = constant.issuperset(node.input) and not any(
            each.HasField("g") for each in node.attribute
        )
        constant.update(node.output if is_constant else ())
        replaced[node.name] = [] if is_constant or node.name in on_shapes else [node]
    job.placement = ort_graph.placement(graph, replaced, {} if everything else assigned, gpu)
    on_cpu = {name for name, where in job.placement.items() if where == CPU}
    if on_cpu & on_shapes and gpu != CPU:
        job.notes.append(
            "onnxruntime leaves arithmetic on shapes to the CPU on purpose. That is no fallback."
        )
    job.fallback = on_cpu - on_shapes


def _read(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")
