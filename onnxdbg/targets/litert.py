"""Google's LiteRT on the CPU, through onnx2tf."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options as option_checks
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
    fixing,
    forget_symbols,
    in_order_of,
    make_static,
    numeric_inputs,
    script_around,
    try_options,
)
from onnxdbg.worker.environments import Environment
from onnxdbg.worker.execution import Converted, Job
from onnxdbg.worker.target import Setting, Symptom, Target

if TYPE_CHECKING:
    import onnx

_OURS = ("input_onnx_file_path", "onnx_graph", "output_folder_path", "keep_")  # keywords that `convert` sets
_REPLACEABLE = "Abs Acos Asin Atan Erf GatherND Gelu HardSwish MatMulInteger Neg PRelu".split()


class LiteRT(Target):
    """onnx2tf's float32 file, on LiteRT's interpreter.

    `options` and any further keywords go to `onnx2tf.convert`. Inputs keep ONNX's layout, as with its `-kat`, unless
    `channels_last` is set. Unless `dynamic` says otherwise, the sizes that all samples share are fixed.
    """

    name = "litert"
    install = "onnxdbg targets --install litert  # or, on Python 3.12: pip install onnx2tf"
    aliases = ("tflite", "onnx2tf")
    folders = ("onnx2tf", "ai_edge_litert")
    distributions = ("onnx2tf",)
    environment = Environment(("onnx2tf>=2.6",), "3.12", without=("opencv-python", "pytest"))
    reasons_in_log = r"^(?:\x1b\[\d+m)?ERROR:(?:\x1b\[0m)? (.+)"
    narrows = dict.fromkeys(("float64", "float16"), "float32") | {"int64": "int32"}

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        *,
        channels_last: bool = False,
        dynamic: bool | None = None,
        xnnpack: bool = True,
        python: option_checks.Interpreter = None,
        **more: Any,
    ) -> None:
        super().__init__(python)
        self.options = option_checks.merged("options", options, more)
        self.channels_last = option_checks.flag("channels_last", channels_last)
        self.dynamic = option_checks.dynamic(dynamic)
        self.xnnpack = option_checks.flag("xnnpack", xnnpack)

    def load(self) -> dict[str, Any]:
        from importlib.metadata import version

        import onnx2tf

        if int(version("onnx2tf").partition(".")[0]) < 2:
            raise OnnxdbgError(
                f"{self.python} has onnx2tf {version('onnx2tf')}, and the target needs 2 or later. "
                f"Leave python= out, and run: {self.install}"
            )
        import onnx2tf.onnx2tf

        known = [
            key for key in inspect.signature(onnx2tf.onnx2tf.convert).parameters if not key.startswith(_OURS)
        ]
        for option in self.options.keys() - known:
            remedy = "It takes channels_last, dynamic, xnnpack, and those of onnx2tf.convert but for files and layouts."
            raise option_checks.unknown(self.name, option, [*known, "channels_last", "xnnpack"], remedy)
        if self.options:
            try_options(self, self.options)
        versions = {name: version(name) for name in ("onnx2tf", "ai-edge-litert")}
        return {"version": versions["onnx2tf"], "versions": versions}

    def convert(self, job: Job) -> Converted:
        feeds, graph = numeric_inputs(job, "LiteRT"), job.model.graph
        if not self.dynamic:
            fix_shapes_with_note(job, "LiteRT")
            if job.fixed_shapes:
                forget_symbols(job.model)
        if not self.channels_last and any(3 <= value.ndim <= 5 for value in feeds.values()):
            job.help.append("onnx2tf's -kat, to take the inputs in ONNX's layout")
        settings = self._settings()
        settings["quick"] = any(value.doc_string == "intermediate" for value in (*graph.input, *graph.output))
        return in_order_of(feeds, convert(job.model, settings, job.scratch, job.help, job.enter))

    def options_to_try(self, symptom: Symptom) -> Iterator[Setting]:
        if not symptom.is_a_nodes_fault:
            return
        replaced = self.options.get("replace_to_pseudo_operators", [])
        if more := [op for op in _REPLACEABLE if op in symptom.ops and op not in replaced]:
            yield Setting.of(self, {"replace_to_pseudo_operators": [*replaced, *more]}, "options")
        if self.xnnpack:
            yield Setting.of(self, {"xnnpack": False})
        if not self.options.get("not_use_onnxsim"):
            yield Setting.of(self, {"not_use_onnxsim": True}, "options")

    def code(self, model: onnx.ModelProto | None = None) -> str:
        return script_around(
            convert,
            model,
            'import os\n\nos.environ["ORT_DISABLE_TELEMETRY"] = "1"\nimport onnx2tf',
            f"{self._settings()!r}, None, []",
            first=fixing(make_static, self, model),
            helpers=[
                *(() if self.dynamic else (fix_shapes, forget_symbols)),
                *(unsqueeze_cut_outputs, run_onnx2tf, simplify, allocate, layout_restorer),
            ],
            narrows=self.narrows,
        )

    def _settings(self) -> dict[str, Any]:
        return {"options": self.options, "channels_last": self.channels_last, "xnnpack": self.xnnpack}


def convert(
    model: Any, settings: dict[str, Any], scratch: Any, helped: list[str], enter: Callable[[str], None]
) -> Converted:
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    constant = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constant]
    # onnx2tf itself keeps the layout of what a recurrent node reads.
    recurrent = {node.input[0] for node in model.graph.node if node.op_type in ("LSTM", "GRU", "RNN")}
    kept = [
        value.name
        for value in inputs
        if not settings["channels_last"] or value.doc_string == "intermediate" or value.name in recurrent
    ]
    names = [output.name for output in model.graph.output]
    unsqueezed = unsqueeze_cut_outputs(model)
    own = {output.name: output.type.tensor_type for output in model.graph.output if output.name in names}
    restore = layout_restorer(model, helped)
    enter("import")
    flatbuffer = run_onnx2tf(
        model,
        {
            "keep_shape_absolutely_input_names": [name.replace(":", "__") for name in kept],
            **settings["options"],
        },
        settings.get("quick"),
        scratch,
    )
    enter("compile")
    kernels = OpResolverType.AUTO if settings["xnnpack"] else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=flatbuffer, experimental_op_resolver_type=kernels)
    # onnx2tf may drop an unused input, and writes a colon as two underscores.
    taken = {each["name"]: each for each in interpreter.get_input_details()}
    results = interpreter.get_output_details()
    if len(results) != len(names):
        raise RuntimeError(f"onnx2tf wrote {len(results)} outputs for a model with {len(names)}")
    sizes: dict[int, tuple] = {}

    def run(feeds: dict) -> list:
        arrays = {}
        for name, array in feeds.items():
            if details := taken.get(name.replace(":", "__")):
                if name not in kept and 3 <= array.ndim <= 5:
                    array = np.moveaxis(array, 1, -1)
                array = array.reshape(details["shape"]) if not array.ndim else array
                arrays[details["index"]] = array.astype(details["dtype"], order="C", copy=False)
        if not sizes or any(sizes[index] != array.shape for index, array in arrays.items()):
            sizes.update({index: array.shape for index, array in arrays.items()})
            allocate(interpreter, sizes)
        for index, array in arrays.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        outputs = {
            name: interpreter.get_tensor(each["index"]) for name, each in zip(names, results, strict=True)
        }
        for name, array in outputs.items():
            is_scalar = name in own and own[name].HasField("shape") and not own[name].shape.dim
            if (name in unsqueezed and array.shape[:1] == (1,)) or (is_scalar and array.shape == (1,)):
                outputs[name] = array.reshape(array.shape[1:])
        outputs.update(restore({name: outputs[name] for name in own}, feeds))
        return list(outputs.values())

    return run


def unsqueeze_cut_outputs(model: Any) -> set[str]:
    """Give one more axis to each output that a cut made, and return their names.

    onnx2tf then keeps their layout, and does not lose them in a fusion. The user's own outputs stay as they are.
    """
    from onnx import TensorProto, helper

    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    outputs = [each for each in model.graph.output if opset and each.doc_string == "intermediate"]
    names = {output.name for output in outputs}
    if outputs and opset >= 13:
        model.graph.initializer.append(helper.make_tensor("cut/axis", TensorProto.INT64, [1], [0]))
    for output in outputs:
        ends = [output.name, *(["cut/axis"] if opset >= 13 else [])], [f"{output.name}/cut"]
        model.graph.node.append(helper.make_node("Unsqueeze", *ends, axes=None if opset >= 13 else [0]))
        output.name += "/cut"
        if output.type.tensor_type.HasField("shape"):
            dims = output.type.tensor_type.shape.dim
            dims.insert(0, type(output.type.tensor_type.shape).Dimension(dim_value=1))
    return names


def run_onnx2tf(model: Any, options: dict[str, Any], quick: Any, scratch: Any) -> bytes:
    import os
    import sysconfig
    import tempfile
    from pathlib import Path

    import onnx2tf

    # It starts onnxsim by name, and goes on without it if the environment is not activated.
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", "")
    if not path.startswith(scripts + os.pathsep):
        os.environ["PATH"] = scripts + os.pathsep + path
    if quick and not {"not_use_onnxsim", "overwrite_input_shape", "no_large_tensor"} & options.keys():
        model, options = simplify(model), {**options, "not_use_onnxsim": True}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        source = Path(folder, "model.onnx")  # a copy, since onnx2tf overwrites it
        source.write_bytes(model.SerializeToString())
        try:
            onnx2tf.convert(str(source), output_folder_path=folder, **{"verbosity": "error", **options})
        except SystemExit:
            raise RuntimeError("onnx2tf cannot convert the model") from None
        return Path(folder, "model_float32.tflite").read_bytes()


def simplify(model: Any) -> Any:
    """What onnx2tf does first, without the three processes that are most of a small conversion's time."""
    import contextlib

    import onnxsim

    with contextlib.suppress(Exception):  # as onnx2tf does
        for _ in range(3):
            model, _ = onnxsim.simplify(model)
    return model


def allocate(interpreter: Any, sizes: dict[int, tuple]) -> None:
    import re

    for index, shape in sizes.items():
        interpreter.resize_tensor_input(index, shape, strict=True)
    try:
        interpreter.allocate_tensors()
    except RuntimeError as error:
        # onnx2tf passes on what it cannot convert as a custom operator, for which nobody has a kernel.
        if custom := re.search(r"unresolved custom op: (\w+)", str(error)):
            raise NotImplementedError(f"onnx2tf wrote the custom operator {custom[1]}") from None
        raise


def layout_restorer(model: Any, helped: list[str]) -> Callable[[dict, dict], dict]:
    """A function of outputs and feeds that gives the outputs in ONNX's layout.

    onnx2tf leaves the channels last in some outputs, and does not say in which. So the first run that tells the two
    layouts apart is set beside onnxruntime's, and the nearer layout holds from then on. No other change is undone.
    """
    import numpy as np

    is_last: dict[str, bool] = {}

    def distance(array, expected):  # type: ignore[no-untyped-def]
        if array.shape != expected.shape:
            return np.inf
        with np.errstate(all="ignore"):
            return np.abs(np.nan_to_num(array.astype(float) - expected, posinf=0, neginf=0)).sum()

    def restore(outputs: dict, feeds: dict) -> dict:
        import onnxruntime

        moved = {name: np.moveaxis(array, -1, 1) for name, array in outputs.items() if 3 <= array.ndim <= 5}
        if open_ := [n for n in moved if n not in is_last and not np.array_equal(moved[n], outputs[n])]:
            try:
                session = onnxruntime.InferenceSession(
                    model.SerializeToString(), providers=["CPUExecutionProvider"]
                )
                expected = session.run(open_, feeds)
            except Exception:
                return outputs
            for name, value in zip(open_, expected, strict=True):
                is_last[name] = distance(moved[name], value) < distance(outputs[name], value)
                if is_last[name]:
                    helped.append(f"{name} transposed back from channels last")
        return {name: moved[name] if is_last.get(name) else array for name, array in outputs.items()}

    return restore
