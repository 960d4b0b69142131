"""Qualcomm's QNN, as onnxruntime's plugin provider."""

from __future__ import annotations

import contextlib
import hashlib
import json
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.writing import FileKind, writing
from onnxdbg.targets import options as option_checks
from onnxdbg.targets.ort import ORT
from onnxdbg.targets.ort.installed import unheard_of
from onnxdbg.worker.environments import cache_folder
from onnxdbg.worker.execution import Job
from onnxdbg.worker.target import Setting, Symptom

if TYPE_CHECKING:
    import onnx

_SIMULATED_SOC = "57"  # Snapdragon 8 Gen 3; with no model, Gather and others fail on the simulator
_COMMON = (
    "backend_type",
    "backend_path",
    "soc_model",
    "htp_arch",
    "htp_performance_mode",
    "rpc_control_latency",
)
_AFFINITY = FileKind("list of operators", "affinity.json", lambda file: b'"op_type"' in file.read(20))
_TRACE = "enable_framework_op_trace"


class QNN(ORT):
    """onnxruntime's QNN provider, on the HTP of a Snapdragon or on its simulator.

    `options` and any further keywords are the provider's, such as `soc_model` or `backend_type`.
    """

    name = "qnn"
    install = "pip install onnxruntime-qnn onnxruntime onnx"
    folders = ("onnxruntime_qnn", "onnxruntime")
    distributions = ("onnxruntime-qnn",)
    aliases = ()
    dynamic = False

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        *,
        optimize: bool | str = True,
        python: option_checks.Interpreter = None,
        **more: Any,
    ) -> None:
        given = option_checks.merged("options", options, more)
        super().__init__("QNNExecutionProvider", given, optimize=optimize, python=python)
        self.backend = option_checks.choice(
            "backend_type", self.options.pop("backend_type", "htp"), ("htp", "gpu", "cpu")
        )
        simulated = self.backend == "htp" and platform.machine().lower() in ("x86_64", "amd64")
        if simulated and "htp_arch" not in given:
            self.options.setdefault("soc_model", _SIMULATED_SOC)

    def load(self) -> dict[str, Any]:
        import onnxruntime  # noqa: F401 (the plugin does not require it)
        import onnxruntime_qnn

        self.library = onnxruntime_qnn.get_library_path()
        self.options.setdefault("backend_path", getattr(onnxruntime_qnn, f"get_qnn_{self.backend}_path")())
        library = [Path(self.library)]
        for key in unheard_of(self._provider_options().keys() - _COMMON, library):
            remedy = f"It takes optimize and the QNN provider's options, such as {', '.join(_COMMON)}."
            raise option_checks.unknown(self.name, key, (*_COMMON, "optimize"), remedy)
        self._traces = _TRACE not in self.options and not unheard_of([_TRACE], library)
        facts = super().load()
        if "htp" in Path(self.options["backend_path"]).name.lower() and facts["precision"] in (
            "float32",
            "tf32",
        ):
            facts["precision"] = "float16"
        facts["versions"]["onnxruntime-qnn"] = facts["version"] = onnxruntime_qnn.__version__
        return facts

    def options_to_try(self, symptom: Symptom) -> Iterator[Setting]:
        yield from super().options_to_try(symptom)
        if symptom.is_a_nodes_fault and symptom.ops and (symptom.on_cpu or "op_affinity" not in self.options):
            moved = sorted({*symptom.on_cpu, *symptom.ops})
            yield Setting.of(self, {"op_affinity": _affinity_file(moved)}, "options", moved)

    def code(self, model: onnx.ModelProto | None = None) -> str:
        options = {"backend_path": f"qnn.get_qnn_{self.backend}_path()"}
        options |= {key: repr(value) for key, value in self._provider_options().items()}
        table = ", ".join(f"{key!r}: {value}" for key, value in options.items())
        imports = "import onnxruntime_qnn as qnn\n"
        return self._script(model, imports, "qnn.get_library_path()", f"{{{table}}}")

    def _open_on_provider(self, job: Job, folder: Path, **more: str) -> Any:
        if job.explain and self._traces:
            more = {_TRACE: "1", "framework_op_trace_dir": str(folder)}
        return super()._open_on_provider(job, folder, **more)

    def _explain(self, job: Job, folder: Path, replaced: dict[str, list[Any]]) -> None:
        told: dict[str, list[str]] = {}
        with contextlib.suppress(OSError, ValueError, KeyError):  # the trace is a courtesy, and may change
            told = _read_trace(folder / "qnn_op_trace.json")
        for name, nodes in replaced.items():
            lines = [line for node in nodes for line in told.get(node.name, ())]
            job.lowered[name] = "\n".join([job.lowered[name], *(lines or told.get(name, []))])


def _affinity_file(ops: Sequence[str]) -> str:
    """QNN takes this option only as a file, which must outlive the repair."""
    text = json.dumps({"op_type": dict.fromkeys(ops, "cpu")}).encode()
    path = cache_folder() / "options" / f"affinity-{hashlib.sha256(text).hexdigest()[:12]}.json"
    with writing(path, _AFFINITY) as file:
        file.write(text)
    return str(path)


def _read_trace(path: Path) -> dict[str, list[str]]:
    """For each node, its QNN operations or the reason why QNN left it."""
    trace = json.loads(path.read_text(encoding="utf-8"))
    told: dict[str, list[str]] = {}
    for graph in trace["subgraph_traces"]:
        for operation in graph["op_mappings"]:
            names = [source["name"] for source in operation["sources"] if source["type"] == "OP"]
            line = f"QNN {operation['dst_qnn_op_type']}"
            if len(names) > 1:
                line += f"  # {operation['node_group_type']} of {', '.join(names)}"
            for name in {
                *names,
                *(re.sub(r"_token_\d+$", "", name) for name in names if "Transpose" not in line),
            }:
                told.setdefault(name, []).append(line)
    for node in trace["unsupported_nodes"]:
        told.setdefault(node["node_name"], [f"# left to the CPU: {' '.join(node['reason'].split())}"])
    return told
