"""Intel's OpenVINO, on any of its devices."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options
from onnxdbg.targets.log import one_line, stage
from onnxdbg.targets.openvino import graph
from onnxdbg.targets.openvino.cause import find_cause
from onnxdbg.targets.ort.providers import cache_note
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    has_only_numbers,
    input_binding,
    tensor_inputs,
    tiny_model,
)
from onnxdbg.worker import code as codegen
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Setting, Symptom, Target

if TYPE_CHECKING:
    import onnx

    from onnxdbg.base.records import Cause
    from onnxdbg.worker.target import Experiments

_HINT = "INFERENCE_PRECISION_HINT"
_PRECISIONS = {"bf16": "bfloat16", "f16": "float16"}  # narrowest first
_IMPORT = """import sys

sys.modules["openvino.tools.ovc"] = None  # importing it sends telemetry
import numpy as np
import openvino as ov"""


class OpenVINO(Target):
    """OpenVINO on `device`.

    `properties` and any further keywords are OpenVINO's, as in `INFERENCE_PRECISION_HINT="f32"`.
    Shapes stay as the model has them unless `dynamic` is False, which is the default on an NPU.
    """

    name = "openvino"
    install = "pip install openvino onnx"
    folders = ("openvino",)
    distributions = ("openvino",)
    external_weights = True

    def __init__(
        self,
        device: str = "CPU",
        properties: Mapping[str, Any] | None = None,
        *,
        dynamic: bool | None = None,
        python: options.Interpreter = None,
        **more: Any,
    ) -> None:
        super().__init__(python)
        self.device = options.text("device", device, "GPU").upper()
        self.dynamic = "NPU" not in self.device if dynamic is None else options.flag("dynamic", dynamic)
        given = options.merged("properties", properties, more)
        self.properties = {key: _plain(value) for key, value in given.items()}
        self._caches = ["CACHE_DIR"] if self.properties.pop("CACHE_DIR", None) else []
        if self.device.startswith("AUTO"):  # or the CPU answers the first inferences, and ours is the first
            self.properties.setdefault("ENABLE_STARTUP_FALLBACK", False)

    def load(self) -> dict[str, Any]:
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it sends telemetry
        import openvino

        self.core = openvino.Core()
        probe = tiny_model("(float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }").SerializeToString()
        try:
            compiled = self.core.compile_model(self.core.read_model(probe), self.device, self.properties)
        except Exception as error:
            raise OnnxdbgError(
                f"OpenVINO refuses the device {self.device!r} with the properties {self.properties}: "
                f"{one_line(error)}. Its devices here are {', '.join(self.core.available_devices)}; "
                "the target's own options are device and dynamic."
            ) from None
        version = openvino.__version__.partition("-")[0]
        return {
            "version": version,
            "versions": {"openvino": version},
            "precision": self._precision(compiled),
            "notes": cache_note(self._caches),
        }

    def convert(self, job: Job) -> Converted:
        with stage(job, "import"):
            feeds = tensor_inputs(job, "OpenVINO")
            if not self.dynamic:
                fix_shapes_with_note(job, "OpenVINO")
            with _inside(job.weights):
                network = self.core.read_model(job.model.SerializeToString())
        made = graph.operations(job.model, network) if job.explain or self._is_shared else {}
        if job.explain:
            with contextlib.suppress(Exception):  # failing to describe a node is no fault of OpenVINO
                job.lowered = graph.lowered(made)
        with stage(job, "compile"):
            compiled = self.core.compile_model(network, self.device, self.properties)
        job.precision = self._precision(compiled)
        self._place(job, network, compiled, made)
        if job.explain:
            with contextlib.suppress(Exception):  # not every device tells
                graph.add_kernels(job.lowered, made, compiled.get_runtime_model())
        names = list(feeds)

        def run(feeds: dict[str, Any]) -> list[Any]:
            with stage(job, "run"):
                request = compiled.create_infer_request()
                inputs = [to_openvino(feeds[name]) for name in input_names(job.model, network, names)]
                request.infer(inputs, share_outputs=True)
                if self.device.startswith("AUTO"):  # it moves on to the next device if an inference fails
                    self._place(job, network, compiled, made)
                return [from_openvino(tensor) for tensor in request.output_tensors]

        return run

    def find_cause(self, experiments: Experiments) -> Cause | None:
        return find_cause(experiments)

    def options_to_try(self, symptom: Symptom) -> Iterator[Setting]:
        if symptom.precision != "float32":
            yield Setting.of(self, {_HINT: "f32"}, "properties")
        if self.dynamic and symptom.is_a_nodes_fault:
            yield Setting.of(self, {"dynamic": False})

    def evaluate(self, job: Job, snapshot: str | None) -> list[Any]:
        """Run the model as it is read, or a snapshot of it, on the reference kernels, which no pass touches."""
        import numpy as np
        import openvino as ov

        feeds = tensor_inputs(job, "OpenVINO")
        network = self.core.read_model(job.model.SerializeToString())
        values = [to_openvino(feeds[name]) for name in input_names(job.model, network, list(feeds))]
        if snapshot:
            network = self.core.read_model(snapshot)
        inputs = [ov.Tensor(value) if isinstance(value, np.ndarray) else value for value in values]
        if [tensor.element_type for tensor in inputs] != [port.element_type for port in network.inputs]:
            raise NotImplementedError("a pass has changed the types of the inputs")
        outputs = [
            ov.Tensor(port.element_type, port.shape if port.partial_shape.is_static else ov.Shape([0]))
            for port in network.outputs
        ]
        if not network.evaluate(outputs, inputs):
            raise NotImplementedError("an operator has no reference kernel")
        return [from_openvino(tensor) for tensor in outputs]

    def code(self, model: onnx.ModelProto | None = None) -> str:
        binding, binders = input_binding(model)
        helpers: list[Any] = [*binders, *[fix_shapes] * (not self.dynamic), input_names]
        body = [
            binding,
            "" if self.dynamic else "fix_shapes(model, feeds)",
            "core = ov.Core()",
            "network = core.read_model(model.SerializeToString())",
            f"compiled = core.compile_model(network, {self.device!r}, {self.properties!r})",
            "request = compiled.create_infer_request()",
            "inputs = [feeds[name] for name in input_names(model, network, list(feeds))]",
        ]
        if has_only_numbers(model):
            body += ["request.infer(inputs)", "return [np.array(y.data) for y in request.output_tensors]"]
        else:
            helpers += [to_openvino, from_openvino]
            body += [
                "request.infer([to_openvino(x) for x in inputs])",
                "return [from_openvino(y) for y in request.output_tensors]",
            ]
        return codegen.script(_IMPORT, helpers, body)

    @property
    def _is_shared(self) -> bool:
        return self.device.startswith("HETERO")

    def _precision(self, compiled: Any) -> str:
        try:
            hints = [compiled.get_property(_HINT)]
        except RuntimeError:  # AUTO and HETERO leave it to the devices that they pick
            hints = [self._hint_on(device) for device in _devices(compiled)]
        used = {hint if isinstance(hint, str) else hint.get_type_name() for hint in hints}
        return next((name for short, name in _PRECISIONS.items() if short in used), "float32")

    def _hint_on(self, device: str) -> Any:
        probe = tiny_model("(float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString()
        asked = {
            key: value for key, value in self.properties.items() if key in (_HINT, "EXECUTION_MODE_HINT")
        }
        return self.core.compile_model(self.core.read_model(probe), device, asked).get_property(_HINT)

    def _place(self, job: Job, network: Any, compiled: Any, made: dict[str, list[Any]]) -> None:
        devices = _devices(compiled) or [self.device]
        shares = self.core.query_model(network, self.device, self.properties) if self._is_shared else {}
        listed = self.device.partition(":")[2] or str(self.properties.get("MULTI_DEVICE_PRIORITIES", ""))
        wanted = listed.partition(",")[0].partition("(")[0].strip()
        # AUTO puts a device in brackets while it only stands in for the one that is still compiling.
        stands_in = "(CPU)" in compiled.get_property("EXECUTION_DEVICES")
        if self.device.startswith("AUTO"):
            job.notes[:] = dict.fromkeys([*job.notes, f"AUTO ran the model on {', '.join(devices)}."])
        for node in job.model.graph.node:
            used = {shares.get(each.get_friendly_name(), "") for each in made.get(node.name, ())} - {""}
            if node.op_type == "Constant" or (shares and not used):
                job.placement[node.name] = "folded"
                continue
            job.placement[node.name] = "CPU" if "CPU" in used else min(used or devices)
            if (stands_in or wanted not in ("", "CPU")) and job.placement[node.name] == "CPU":
                job.fallback.add(node.name)


def _devices(compiled: Any) -> list[str]:
    names = compiled.get_property("EXECUTION_DEVICES")
    return [name.strip("()") for name in ([names] if isinstance(names, str) else names)]


def _plain(value: Any) -> Any:
    """OpenVINO's own types and enumerations, as the text that it also takes."""
    if isinstance(value, (str, int, float, dict)):
        return value
    if hasattr(value, "get_type_name"):
        return value.get_type_name()
    return value.name if hasattr(value, "value") else str(value)


@contextlib.contextmanager
def _inside(folder: Path | None) -> Iterator[None]:
    """A model read from memory finds its weights in the working folder, and maps them from there."""
    before = Path.cwd()
    os.chdir(folder or before)
    try:
        yield
    finally:
        os.chdir(before)


# The rest is copied into reproducers, so each function imports what it uses.


def input_names(model: Any, network: Any, names: list[str]) -> list[str]:
    """OpenVINO keeps the inputs' order, but may drop one or name it after a later tensor that equals it."""
    if len(network.inputs) == len(names):
        return names
    sources = {output: node.input for node in model.graph.node for output in node.output}
    found = []
    for port in network.inputs:
        pending = sorted(port.names, key=lambda name: name in names)
        while (name := pending.pop()) not in names or name in found:
            pending += reversed(sources.get(name, ()))
        found.append(name)
    return found


def to_openvino(array: Any) -> Any:
    import numpy as np
    import openvino as ov
    from onnx import numpy_helper

    if array.dtype == object:
        return ov.Tensor(array.astype(str))
    if array.dtype.isbuiltin != 2:  # 2: a type that numpy itself lacks
        return array
    short = array.dtype.name.replace("float8_", "f8").replace("float4_", "f4").replace("bfloat", "bf")
    short = short.replace("uint", "u").replace("int", "i").removesuffix("fn").replace("m0fnu", "m0")
    tensor = ov.Tensor(getattr(ov.Type, short), ov.Shape(array.shape))
    tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(
        numpy_helper.from_array(array).raw_data, np.uint8
    )
    return tensor


def from_openvino(tensor: Any) -> Any:
    from onnx import TensorProto, numpy_helper

    kind = tensor.element_type.get_type_name()
    if kind == "string":
        return tensor.str_data.astype(object).reshape(tuple(tensor.shape))
    narrow = {"bf16": "BFLOAT16", "i4": "INT4", "u4": "UINT4", "u2": "UINT2", "f4e2m1": "FLOAT4E2M1"}
    narrow |= {"f8e4m3": "FLOAT8E4M3FN", "f8e5m2": "FLOAT8E5M2", "f8e8m0": "FLOAT8E8M0"}
    if kind not in narrow:
        return tensor.data.copy()
    data_type, raw = getattr(TensorProto, narrow[kind]), tensor.data.tobytes()
    return numpy_helper.to_array(TensorProto(data_type=data_type, dims=list(tensor.shape), raw_data=raw))
