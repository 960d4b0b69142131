"""Which converters an interpreter has, told from its package list so that none is imported."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options
from onnxdbg.targets.ort import install as ort_install
from onnxdbg.targets.resolve import known_targets, plugins
from onnxdbg.worker.environments import variables_for
from onnxdbg.worker.target import Target

_SURVEY = """
import importlib.metadata as metadata, importlib.util as util, json, os, sys
sys.path[:] = filter(None, sys.path)
releases = [(str(d.name).lower().replace("_", "-"), d.version) for d in metadata.distributions()][::-1]
found = {}
for path in sys.argv[1:]:
    top, _, rest = path.partition("/")
    spec = util.find_spec(top)
    folders = spec and (spec.origin or top == "iree") and spec.submodule_search_locations or ()
    found[path] = any(os.path.isdir(os.path.join(folder, rest)) for folder in folders)
runtime = util.find_spec("onnxruntime")
print(json.dumps([releases, found, runtime and list(runtime.submodule_search_locations or ())]))
"""
# Target -> the packages that it imports, and the names under which its converter is published.
_NEEDS = {
    "tvm": (("tvm/relax",), "apache-tvm|tlcpack|tlcpack-nightly|tvm"),
    "relay": (("tvm/relay",), "hhb-tvm|apache-tvm|tlcpack|tvm"),
    "openvino": (("openvino",), "openvino"),
    "qnn": (("onnxruntime_qnn", "onnxruntime"), "onnxruntime-qnn"),
    "opencv": (
        ("cv2/dnn",),
        "opencv-python|opencv-python-headless|opencv-contrib-python|opencv-contrib-python-headless",
    ),
    "mnn": (("MNN",), "mnn"),
    "iree": (("iree/compiler", "iree/runtime"), "iree-base-compiler"),
    "tract": (("tract",), "tract"),
    "ort": (("onnxruntime",), "onnxruntime|onnxruntime-gpu|onnxruntime-directml|onnxruntime-openvino"),
    "command": ((), ""),
    "recorded": ((), ""),
    "evaluator": (("onnx/reference",), "onnx|onnx-weekly"),
}


def listing(python: options.Interpreter = None) -> list[dict[str, Any]]:
    """For each target: `name`, `installed`, `version` (None if absent or built from source) and `install`.

    A row has a `warning` where its installation is damaged.
    """
    interpreter = Target(python).python
    paths = ["onnx", *(path for needed, _ in _NEEDS.values() for path in needed)]
    try:
        done = subprocess.run(
            [interpreter, "-c", _SURVEY, *paths],
            capture_output=True,
            check=True,
            timeout=60,
            env=variables_for(interpreter),
        )
        releases, found, runtime = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = getattr(error, "strerror", None) or "it does not answer as Python does"
        raise OnnxdbgError(
            f"Cannot ask the interpreter {interpreter!r}: {cause}. Give the path of a Python executable."
        ) from None
    versions, rows = dict(releases), []
    for name, (needed, published) in _NEEDS.items():
        installed = all(found[path] for path in ("onnx", *needed))
        if name == "tvm" and found["tvm/relay"]:  # the releases with Relay have only an early Relax
            installed = False
        version = next(
            (versions[each] for each in published.split("|") if installed and each in versions), None
        )
        rows.append(
            {
                "name": name,
                "installed": installed,
                "version": version,
                "install": known_targets()[name].install,
            }
        )
    builds = ort_install.builds_in(Path(runtime[0]).parent) if runtime else {}
    if clash := ort_install.clash(interpreter, builds):
        next(row for row in rows if row["name"] == "ort")["warning"] = clash
    for name, plugin in sorted(plugins().items()):  # a worker takes these from here if it lacks them
        package = plugin.dist
        version, install = (package.version, f"pip install {package.name}") if package else (None, "")
        rows.append({"name": name, "installed": found["onnx"], "version": version, "install": install})
    return rows
