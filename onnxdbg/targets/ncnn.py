"""Tencent's ncnn on the CPU, through pnnx.

pnnx's program is run from its package's folder. The package itself is never imported, since that needs torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from onnxdbg.targets import options
from onnxdbg.targets.log import run_program
from onnxdbg.targets.prepare import (
    fix_shapes,
    fix_shapes_with_note,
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


class NCNN(Target):
    """pnnx and ncnn. Shapes are fixed from the inputs.

    Both use float16 by default, and neither does with `fp16=False`. `arguments` go to pnnx, as in `["optlevel=1"]`.
    """

    name = "ncnn"
    install = "onnxdbg targets --install ncnn  # or, with torch: pip install ncnn pnnx onnx"
    aliases = ("pnnx",)
    folders = ("ncnn", "pnnx")
    distributions = ("pnnx",)
    environment = Environment(("ncnn>=1.0.20261020", "pnnx>=20261020"), without=("torch",))
    reasons_in_log = r"^(.*(?:failed|not exists).*)"
    narrows = dict.fromkeys(("float64", "float16"), "float32") | {"int64": "int32"}

    def __init__(
        self, arguments: Sequence[str] = (), *, fp16: bool = True, python: options.Interpreter = None
    ) -> None:
        super().__init__(python)
        self.arguments = options.arguments("arguments", arguments, '["optlevel=1"]')
        self.fp16 = options.flag("fp16", fp16)

    def load(self) -> dict[str, Any]:
        from importlib.metadata import version

        import ncnn

        find_pnnx()
        if self.arguments:
            try_options(self, self.arguments)
        return {
            "version": version("pnnx"),
            "versions": {"pnnx": version("pnnx"), "ncnn": ncnn.__version__},
            "precision": "float16" if self.fp16 or "fp16=1" in self.arguments else "float32",
            "winograd": True,
        }

    def convert(self, job: Job) -> Converted:
        feeds = numeric_inputs(job, "ncnn")
        fix_shapes_with_note(job, "ncnn")
        if job.fixed_shapes:
            forget_symbols(job.model)
        return in_order_of(feeds, convert(job.model, self.arguments, self.fp16, job.scratch, job.enter))

    def options_to_try(self, symptom: Symptom) -> Iterator[Setting]:
        if self.fp16 and symptom.kind in ("values", "nonfinite", "accuracy"):
            yield Setting.of(self, {"fp16": False})
        if symptom.is_a_nodes_fault and not any(each.startswith("optlevel=") for each in self.arguments):
            yield Setting.of(self, {"arguments": [*self.arguments, "optlevel=1"]})

    def code(self, model: onnx.ModelProto | None = None) -> str:
        return script_around(
            convert,
            model,
            'import os\n\nos.environ["ORT_DISABLE_TELEMETRY"] = "1"  # pnnx holds an onnxruntime\nimport ncnn',
            f"{self.arguments!r}, {self.fp16}, None",
            first=[make_static],
            helpers=[
                *(fix_shapes, forget_symbols, run_program, find_pnnx, run_pnnx),
                *(fold_cut_constants, negate_cut_edges, load_network, from_ncnn),
            ],
            narrows=self.narrows,
        )


def convert(
    model: Any, arguments: list[str], fp16: bool, scratch: Any, enter: Callable[[str], None]
) -> Converted:
    import re
    import tempfile
    from pathlib import Path

    import ncnn
    import numpy as np

    constant = {tensor.name for tensor in model.graph.initializer}
    inputs = [value.name for value in model.graph.input if value.name not in constant]
    names = [output.name for output in model.graph.output]
    fold = fold_cut_constants(model)
    outputs = {output.name: output.type.tensor_type for output in model.graph.output}
    if not outputs:
        return lambda feeds: [fold(feeds)[name] for name in names]
    arguments, negated = [f"fp16={fp16:d}", *arguments], set()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        enter("import")
        try:
            run_pnnx(model, arguments, Path(folder))
        except (ChildProcessError, LookupError):
            if not (negated := negate_cut_edges(model)):
                raise
            run_pnnx(model, arguments, Path(folder))
        enter("compile")
        network = load_network(Path(folder), fp16)
        # ncnn keeps the batch axis apart, and only the example that pnnx writes tells which axis that is.
        example = Path(folder, "model_ncnn.py").read_text("utf-8", "replace")
    found = re.findall(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)", example)
    batch = {blob: {"batch_index": int(axis)} for blob, axis in found}

    def run(feeds: dict) -> list:
        results = fold(feeds)
        with network.create_extractor() as extractor:
            for at, name in enumerate(inputs):
                dtype = np.int32 if feeds[name].dtype in (np.int32, np.int64) else np.float32
                array = np.ascontiguousarray(-feeds[name] if name in negated else feeds[name], dtype)
                extractor.input(f"in{at}", ncnn.Mat(array, **batch[f"in{at}"]).clone())
            for at, (name, declared) in enumerate(outputs.items()):
                status, result = extractor.extract(f"out{at}")
                if status:
                    raise RuntimeError(f"ncnn cannot compute an output: status {status}")
                array = from_ncnn(result.numpy(**batch[f"out{at}"]), declared)
                results[name] = np.negative(array, out=array) if name in negated else array
        return [results[name] for name in names]

    return run


def find_pnnx() -> str:
    import shutil
    from importlib.util import find_spec

    spec = find_spec("pnnx")
    for folder in (spec and spec.submodule_search_locations) or ():
        if program := shutil.which("pnnx", path=folder):
            return program
    raise ModuleNotFoundError("No module named 'pnnx'")


def run_pnnx(model: Any, arguments: list[str], folder: Any) -> None:
    import re

    (folder / "model.onnx").write_bytes(model.SerializeToString())
    status, printed = run_program([find_pnnx(), "model.onnx", *arguments], {"cwd": folder}, None)
    if status == -9:
        raise MemoryError
    if status or not (folder / "model_ncnn.py").exists():
        reasons = re.findall(r"ort \w+ failed.*|.*(?:unsupported|not supported|expect|what\(\)).*", printed)
        reasons = [
            re.sub(r"\S+\.cc:\d+ .*?&\) ", "", reason).strip() for reason in reasons
        ]  # a C++ signature
        said = "; ".join(dict.fromkeys(reasons))
        crashed = not 0 <= status <= 255
        raise (ChildProcessError if crashed else RuntimeError)(f"pnnx ended with status {status}. {said}")
    words = set((folder / "model.ncnn.param").read_text("utf-8", "replace").split())
    if lost := [each.name for at, each in enumerate(model.graph.output) if f"out{at}" not in words]:
        raise LookupError(f"pnnx has lost the output {lost[0]!r}")


def load_network(folder: Any, fp16: bool) -> Any:
    import ncnn

    # pnnx passes on an operator that it cannot convert, under a name that ncnn does not know.
    lines = (folder / "model.ncnn.param").read_text("utf-8", "replace").splitlines()[2:]
    layers = dict.fromkeys(line.split()[0] for line in lines if line.strip())
    if unknown := [layer for layer in layers if ncnn.create_layer(layer) is None]:
        raise NotImplementedError(f"no layer {', '.join(unknown)} in ncnn")
    network = ncnn.Net()
    if not fp16:
        network.opt.use_fp16_storage = network.opt.use_fp16_packed = network.opt.use_fp16_arithmetic = False
    if network.load_param(str(folder / "model.ncnn.param")) or network.load_model(
        str(folder / "model.ncnn.bin")
    ):
        raise RuntimeError("ncnn cannot load what pnnx wrote")
    return network


def from_ncnn(array: Any, declared: Any) -> Any:
    """ncnn has no scalars, and knows only the size of an element."""
    import numpy as np
    from onnx import TensorProto

    array = np.array(array)
    if declared.elem_type in (TensorProto.INT32, TensorProto.INT64) and array.dtype == np.float32:
        bits = array.view(np.int32)
        if ((bits > -(2**23)) & (bits < 2**23)).all():  # as floats, these would be subnormal or NaN
            array = bits
    is_scalar = declared.HasField("shape") and not declared.shape.dim
    return array.reshape(()) if is_scalar and array.shape == (1,) else array


def fold_cut_constants(model: Any) -> Callable[[dict], dict]:
    """Take out the outputs that a cut made of shapes and constants, and return a function that computes them.

    pnnx folds these, but cannot return them: for a Shape it returns the tensor itself. Their readers still run on ncnn.
    """
    import copy

    from onnx.reference import ReferenceEvaluator

    def keep_only(graph, outputs):  # type: ignore[no-untyped-def]
        needed, unused = {output.name for output in outputs}, []
        for at, node in reversed(list(enumerate(graph.node))):
            if needed.isdisjoint(node.output):
                unused.append(at)
            else:
                needed.update(node.input)
        for at in () if any(map(has_body, graph.node)) else unused:  # a body may read any tensor
            del graph.node[at]
        del graph.output[:]
        graph.output.extend(outputs)

    def has_body(node):  # type: ignore[no-untyped-def]
        return any(each.HasField("g") for each in node.attribute)

    fixed = {"", *(tensor.name for tensor in model.graph.initializer)}
    for node in model.graph.node:
        is_foldable = not has_body(node) and not node.op_type.startswith("Random")
        if node.op_type in ("Shape", "Size") or (is_foldable and fixed.issuperset(node.input)):
            fixed.update(node.output)
    outputs = [copy.deepcopy(output) for output in model.graph.output]
    folded = [each for each in outputs if each.doc_string == "intermediate" and each.name in fixed]
    if not folded:
        return lambda feeds: {}
    apart = copy.deepcopy(model)
    keep_only(apart.graph, folded)
    keep_only(model.graph, [each for each in outputs if each not in folded])
    evaluator = ReferenceEvaluator(apart)
    return lambda feeds: dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


def negate_cut_edges(model: Any) -> set[str]:
    """Put a Neg at each float input and output that a cut made, and return their names.

    pnnx loses an output that is a copy of an input or of another output, or crashes, and a cut easily makes one.
    """
    from onnx import TensorProto, helper

    floats = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
    graph, negated = model.graph, set()
    for values, is_input in ((graph.input, True), (graph.output, False)):
        for value in values:
            if value.doc_string == "intermediate" and value.type.tensor_type.elem_type in floats:
                negated.add(inner := value.name)
                value.name += "/negated"
                source, result = (value.name, inner) if is_input else (inner, value.name)
                graph.node.insert(
                    0 if is_input else len(graph.node), helper.make_node("Neg", [source], [result])
                )
    return negated
