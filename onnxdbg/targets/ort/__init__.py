"""onnxruntime, on the CPU or any execution provider."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options as option_checks
from onnxdbg.targets.log import one_line, stage
from onnxdbg.targets.ort import graph as ort_graph
from onnxdbg.targets.ort import installed
from onnxdbg.targets.ort import providers as ort_providers
from onnxdbg.targets.ort.cause import DISABLE, find_cause, find_default
from onnxdbg.targets.ort.installed import CPU
from onnxdbg.targets.ort.providers import SESSION_PREFIXES
from onnxdbg.targets.prepare import fix_shapes, fix_shapes_with_note, has_only_numbers, without_maps
from onnxdbg.worker import code as codegen
from onnxdbg.worker.execution import PRECISIONS, Converted, Job
from onnxdbg.worker.target import Setting, Symptom, Target

if TYPE_CHECKING:
    import onnx

    from onnxdbg.base.records import Cause
    from onnxdbg.worker.target import Experiments

_LEVELS = {False: "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", True: "ENABLE_ALL"}
_MOST_BYTES_TO_EXPLAIN = 2**29  # the optimised graph is only to be had by saving it, weights and all

_registered: dict[str, str] = {}  # provider -> plugin library, in this worker


class ORT(Target):
    """onnxruntime.

    `options` and any further keywords go to the `provider`, except that names such as
    "session.disable_quant_qdq" configure the session. `library` is the file of a plugin provider.
    `optimize` is True, False, "basic" or "extended".
    """

    name = "ort"
    install = "pip install onnxruntime onnx"
    folders: ClassVar[Sequence[str]] = ("onnxruntime",)
    distributions: ClassVar[Sequence[str]] = (
        "onnxruntime",
        "onnxruntime-gpu",
        "onnxruntime-directml",
        "onnxruntime-openvino",
    )
    aliases: ClassVar[Sequence[str]] = ("onnxruntime",)
    dynamic = True
    external_weights = True
    _is_timed = False  # it then keeps its arena and its spinning threads, as in a user's program

    def __init__(
        self,
        provider: str = CPU,
        options: Mapping[str, Any] | None = None,
        *,
        optimize: bool | str = True,
        library: str | os.PathLike[str] | None = None,
        dynamic: bool | None = None,
        python: option_checks.Interpreter = None,
        **more: Any,
    ) -> None:
        super().__init__(python)
        self.provider = option_checks.text("provider", provider, "CUDAExecutionProvider")
        self.optimize = option_checks.choice("optimize", optimize, _LEVELS)
        self.library = library and str(
            Path(option_checks.text("library", library, "libprovider.so")).absolute()
        )
        if option_checks.dynamic(dynamic) is False:
            self.dynamic = False
        given = option_checks.merged("options", options, more)
        self.options, self._caches = ort_providers.adapt(self.provider, given)
        if provider == CPU and (extra := list(self._provider_options())):
            remedy = "It takes provider, optimize, library, dynamic and session.* entries; the CPU takes no options."
            raise option_checks.unknown(
                self.name, extra[0], ("provider", "optimize", "library", "dynamic"), remedy
            )

    def load(self) -> dict[str, Any]:
        import onnxruntime

        builds = installed.installed_builds()
        if not hasattr(onnxruntime, "InferenceSession"):
            raise OnnxdbgError(
                f"The onnxruntime in {self.python} has lost its files, as happens when one of two builds is "
                f"uninstalled. Run `pip install --force-reinstall --no-deps {next(iter(builds), 'onnxruntime')}` there."
            )
        onnxruntime.disable_telemetry_events()
        version, clash = onnxruntime.__version__, installed.clash(self.python, builds)
        facts: dict[str, Any] = {
            "version": version,
            "versions": {"onnxruntime": version},
            **installed.limits(),
        }
        if self.provider != CPU:
            self._find_provider(clash)
            ort_providers.prepare(self.provider)
        facts["notes"] = [
            *filter(None, [clash]),
            *self._doubtful_options(),
            *ort_providers.cache_note(self._caches),
        ]
        if self.provider != CPU or self.options:
            measured = installed.try_provider(self.provider, self.open_session)
            permitted = ort_providers.permitted_precision(self.provider, self.options)
            facts["precision"] = max(measured, permitted, key=PRECISIONS.index)
            facts["notes"] += [ort_providers.tf32_note(self.provider)] * (facts["precision"] == "tf32")
        facts["winograd"] = self.provider in ort_providers.NVIDIA
        return facts

    def convert(self, job: Job) -> Converted:
        self._is_timed = job.timed
        if not self.dynamic:
            fix_shapes_with_note(
                job, self.provider.removesuffix("ExecutionProvider").replace("CPU", "onnxruntime")
            )
        with self._stage(job, "compile"), tempfile.TemporaryDirectory(dir=job.scratch) as folder:
            session = self._open_for(job, Path(folder))

        def run(feeds: dict[str, Any]) -> list[Any]:
            with self._stage(job, "run"):
                return run_session(session, feeds)

        return run

    @contextlib.contextmanager
    def _stage(self, job: Job, name: str) -> Iterator[None]:
        try:
            with stage(job, name):
                yield
        except Exception as error:
            ort_providers.refuse_if_lost(self.name, error)
            raise

    def find_cause(self, experiments: Experiments) -> Cause | None:
        return find_default(self, experiments) or find_cause(self, experiments)

    def options_to_try(self, symptom: Symptom) -> Iterator[Setting]:
        if not self.optimize or not symptom.is_a_nodes_fault:
            return
        if symptom.cause and symptom.cause.stage == "optimize":
            names = [*filter(None, self.options.get(DISABLE, "").split(";")), *symptom.cause.names]
            yield Setting.of(self, {DISABLE: ";".join(dict.fromkeys(names))}, "options")
        levels = list(_LEVELS)
        for level in reversed(levels[: levels.index(self.optimize)]):
            yield Setting.of(self, {"optimize": level})

    @classmethod
    def damage(cls, python: str, found: Mapping[str, str | None]) -> str | None:
        folder = found["onnxruntime"] if cls is ORT else None
        return installed.clash(python, installed.builds_in(Path(folder).parent)) if folder else None

    def code(self, model: onnx.ModelProto | None = None) -> str:
        return self._script(model, "", repr(self.library), repr(self._provider_options()))

    def _provider_options(self) -> dict[str, str]:
        return {key: value for key, value in self.options.items() if not key.startswith(SESSION_PREFIXES)}

    def _behind(self) -> list[tuple[str, dict[str, str]]]:
        return ort_providers.behind(self.provider, self.options)

    def _session_entries(self) -> dict[str, str]:
        return {key: value for key, value in self.options.items() if key.startswith(SESSION_PREFIXES)}

    def _doubtful_options(self) -> list[str]:
        """onnxruntime and its plugins ignore unknown options. A search of their files can miss a known one."""
        import onnxruntime

        entries = [key for key in self._session_entries() if key in self.options and key[:3] != "ep."]
        doubtful = installed.unheard_of(
            entries, Path(onnxruntime.__file__).with_name("capi").glob("*onnxruntime*")
        )
        if self.library:
            doubtful += installed.unheard_of(self._provider_options(), [Path(self.library)])
        return [
            f"The option {key!r} was not found in onnxruntime's files. Check its spelling: an unknown one is ignored."
            for key in doubtful
        ]

    def _find_provider(self, clash: str | None) -> None:
        import onnxruntime

        if not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):
            raise OnnxdbgError(
                f"onnxruntime {onnxruntime.__version__} does not tell which nodes ran on {self.provider}. "
                "Install 1.24 or later."
            )
        if self.library and _registered.get(self.provider) != self.library:
            if _registered.pop(self.provider, None):
                onnxruntime.unregister_execution_provider_library(self.provider)
            try:
                onnxruntime.register_execution_provider_library(self.provider, self.library)
            except Exception as error:
                raise OnnxdbgError(f"The plugin {self.library} does not load: {one_line(error)}.") from None
            _registered[self.provider] = self.library
        if self.library:
            offered = sorted({device.ep_name for device in onnxruntime.get_ep_devices()})
        else:
            offered = [name for name in onnxruntime.get_available_providers() if name not in _registered]
        if self.provider not in offered and self.library:
            raise OnnxdbgError(
                f"The plugin {self.library} loads, but offers no device for {self.provider}; there are devices "
                f"for {', '.join(offered)}. Check the provider's name, and that its hardware and driver are there."
            )
        if self.provider not in offered:
            raise OnnxdbgError(
                f"The onnxruntime in {self.python} has no {self.provider}, only {', '.join(offered)}. "
                f"{clash or installed.how_to_get(self.provider)}"
            )

    def _settings(self, weights: Path | None, optimize: bool | str) -> Any:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.enable_cpu_mem_arena = self._is_timed
        level = f"ORT_{_LEVELS[optimize]}"
        settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        entries = (
            {} if self._is_timed else {"session.intra_op.allow_spinning": "0"}
        ) | self._session_entries()
        if weights:
            entries["session.model_external_initializers_file_folder_path"] = str(weights)
        for key, value in entries.items():
            settings.add_session_config_entry(key, value)
        return settings

    def open_session(self, model: onnx.ModelProto, weights: Path | None = None, **more: str) -> Any:
        import onnxruntime

        settings, options = self._settings(weights, self.optimize), self._provider_options() | more
        providers: list[Any] | None = [CPU]
        if self.provider != CPU:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            providers = None if self.library else [(self.provider, options), *self._behind(), CPU]
            if self.library:
                devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == self.provider]
                settings.add_provider_for_devices(devices[:1], options)
        # With its fallback on, onnxruntime answers a provider's error by running everything on the CPU.
        return onnxruntime.InferenceSession(
            model.SerializeToString(), settings, providers, enable_fallback=False
        )

    def _open_for(self, job: Job, folder: Path) -> Any:
        from onnxdbg.graph.model import Model

        if self.provider != CPU:
            return self._open_on_provider(job, folder)
        session = None
        if job.explain and self.optimize and Model(job.model).weight_bytes() < _MOST_BYTES_TO_EXPLAIN:
            session, replaced = self._open_on_cpu(job, folder, self.optimize)
            job.lowered = ort_graph.lowered(replaced)
        return session or self.open_session(job.model, job.weights)

    def _open_on_cpu(self, job: Job, folder: Path, optimize: bool | str) -> tuple[Any, dict[str, list[Any]]]:
        """A session, and what the optimiser made of each node; neither if that graph cannot be saved."""
        import onnx
        import onnxruntime

        settings, saved = self._settings(job.weights, optimize), folder / "optimised.onnx"
        settings.optimized_model_filepath, settings.log_severity_level = str(saved), 3
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        try:
            session = onnxruntime.InferenceSession(
                job.model.SerializeToString(), settings, [CPU], enable_fallback=False
            )
            optimised = onnx.load(saved, load_external_data=False).graph
        except Exception:
            return None, {}
        return session, ort_graph.replacements(job.model.graph, optimised)

    def _open_on_provider(self, job: Job, folder: Path, **more: str) -> Any:
        session = self.open_session(job.model, job.weights, **more)
        graph, assigned = job.model.graph, ort_graph.assignments(session)
        replaced = {n.name: [] if n.op_type == "Constant" else [n] for n in graph.node}
        if any(nodes and (name, nodes[0].op_type) not in assigned for name, nodes in replaced.items()):
            # Only the basic optimisations come before the graph is shared out, and they need no provider.
            replaced |= self._open_on_cpu(job, folder, "basic" if self.optimize else False)[1]
        job.placement = ort_graph.placement(graph, replaced, assigned, self.provider)
        on_gpu = {name for name, where in job.placement.items() if where in dict(self._behind())}
        job.fallback = {name for name, where in job.placement.items() if where == CPU}
        if self.provider not in job.placement.values():  # nothing at all of the provider was tested
            job.fallback |= on_gpu
        else:
            job.notes += ["Nodes that TensorRT does not take ran on CUDA, and are compared."] * bool(on_gpu)
            for what, nodes in self._meant_for_the_cpu(graph).items():
                if nodes & job.fallback:
                    job.notes.append(f"onnxruntime leaves {what} to the CPU on purpose. That is no fallback.")
                job.fallback -= nodes
        if job.explain:
            job.lowered = ort_graph.lowered(replaced)
            self._explain(job, folder, replaced)
        return session

    def _meant_for_the_cpu(self, graph: onnx.GraphProto) -> dict[str, set[str]]:
        meant = {"arithmetic on shapes": ort_graph.shape_arithmetic(graph)}
        if (
            self.provider == "QNNExecutionProvider"
            and self.options.get("offload_graph_io_quantization") != "0"
        ):
            meant["the quantization of inputs and outputs"] = ort_graph.outer_quantization(graph)
        return meant

    def _explain(self, job: Job, folder: Path, replaced: dict[str, list[Any]]) -> None:
        """Add to `job.lowered` what the provider tells."""

    def _script(
        self,
        model: onnx.ModelProto | None,
        imports: str,
        library: str,
        options: str,
        steps: Sequence[Any] = (),
    ) -> str:
        """`library` and `options` are expressions; `steps` are functions to call on the model first."""
        steps = list(steps) if self.dynamic else [fix_shapes, *steps]
        header = 'import os\n\nos.environ["ORT_DISABLE_TELEMETRY"] = "1"\nimport onnxruntime as ort\n'
        header += f"{imports}\nort.disable_telemetry_events()"
        header += "\nort.preload_dlls()" * (self.provider in ort_providers.NVIDIA)
        body = [f"{step.__name__}(model, feeds)" for step in steps] + ["settings = ort.SessionOptions()"]
        if self.optimize is not True:
            level = f"ort.GraphOptimizationLevel.ORT_{_LEVELS[self.optimize]}"
            body.append(f"settings.graph_optimization_level = {level}")
        body += [
            f"settings.add_session_config_entry({k!r}, {v!r})" for k, v in self._session_entries().items()
        ]
        if library != "None":
            header += f"\nort.register_execution_provider_library({self.provider!r}, {library})"
            body.append(f"devices = [d for d in ort.get_ep_devices() if d.ep_name == {self.provider!r}]")
            body.append(f"settings.add_provider_for_devices(devices[:1], {options})")
            providers = ""
        else:
            first = "" if self.provider == CPU else f"({self.provider!r}, {options}), "
            first += "".join(f"{each!r}, " for each in self._behind())
            body.append(f"providers = [{first}{json.dumps(CPU)}]")
            providers = "providers, "
        body.append("data = model.SerializeToString()")
        body.append(f"session = ort.InferenceSession(data, settings, {providers}enable_fallback=False)")
        if has_only_numbers(model):
            return codegen.script(header, steps, [*body, "return session.run(None, feeds)"])
        return codegen.script(
            header,
            [*steps, run_session, to_ort, to_ort_sequence, from_ort, session_of, without_maps],
            [*body, "return run_session(session, feeds)"],
        )


# onnxruntime's Python interface knows only numpy's own types. The rest passes the others, and is copied into
# reproducers, so each function imports what it uses.


def run_session(session: Any, feeds: dict[str, Any]) -> list[Any]:
    import re

    outputs = session.get_outputs()
    if not any(re.search(r"bfloat16|float[468]e|int[24]\)", output.type) for output in outputs):
        narrow = {k: to_ort(v) for k, v in feeds.items() if hasattr(v, "dtype") and v.dtype.isbuiltin == 2}
        return [without_maps(value) for value in session.run(None, {**feeds, **narrow})]
    held = {name: to_ort(value) for name, value in feeds.items() if hasattr(value, "dtype")}
    for each in session.get_inputs():
        if isinstance(feeds.get(each.name), list):
            held[each.name] = to_ort_sequence(feeds[each.name], re.findall(r"\w+", each.type)[-1])
    values = session.run_with_ort_values(None, held)
    return [without_maps(from_ort(value, output.type)) for value, output in zip(values, outputs, strict=True)]


def to_ort(array: Any) -> Any:
    import ctypes

    import onnx
    import onnxruntime

    tensor = onnx.numpy_helper.from_array(array)
    if tensor.data_type == tensor.STRING:
        node = onnx.helper.make_node("Constant", [], ["y"], value=tensor)
        return session_of([node], []).run_with_ort_values(None, {})[0]
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    if array.size:
        ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
    return value


def to_ort_sequence(arrays: list[Any], element: str) -> Any:
    from onnx import TensorProto, helper, numpy_helper

    names = [f"x{index}" for index in range(len(arrays))]
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        for name, array in zip(names, arrays, strict=True)
    ]
    if arrays:
        nodes.append(helper.make_node("SequenceConstruct", names, ["y"]))
    else:
        nodes.append(
            helper.make_node("SequenceEmpty", [], ["y"], dtype=getattr(TensorProto, element.upper()))
        )
    return session_of(nodes, []).run_with_ort_values(None, {})[0]


def from_ort(value: Any, kind: str) -> Any:
    import ctypes

    import onnx

    if not value.has_value():
        return None
    if not value.is_tensor():  # only a session turns a sequence into Python
        text = kind.removeprefix("optional(").replace("tensor(", "").replace(")", "")
        declared = text + "[]" + ")" * text.count("(")
        x = onnx.parser.parse_graph(f"g ({declared} x) => () {{}}").input[0]
        return session_of([], [x]).run(None, {"x": value})[0]
    if value.element_type() < onnx.TensorProto.BFLOAT16:
        return value.numpy().copy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return onnx.numpy_helper.to_array(tensor)


def session_of(nodes: list[Any], inputs: list[Any]) -> Any:
    import onnxruntime
    from onnx import ValueInfoProto, helper

    graph = helper.make_graph(nodes, "g", inputs, inputs or [ValueInfoProto(name="y")])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 16)])
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
