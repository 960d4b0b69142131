"""python -m benchmarks.rewritten checks rewritten copies of MiniLM, and fails if a verdict is wrong."""

import copy
import os
import sys
import time
from collections.abc import Callable, Iterator

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

import onnxdbg
from benchmarks.measure import Row
from benchmarks.models import Feeds, minilm

SOFTMAX = "/encoder/layer.2/attention/self/Softmax"
SCALE = "/encoder/layer.1/attention/self/Div"
EPSILON = "/encoder/layer.3/output/LayerNorm/Add"
WEIGHT = "/encoder/layer.4/intermediate/dense/MatMul"
COSTLIEST = "/encoder/layer.0/output/dense/MatMul"

CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    SCALE: lambda root: root * 1.01,
    EPSILON: lambda epsilon: np.full_like(epsilon, 1e-3),
    WEIGHT: lambda weight: weight * (np.arange(weight.shape[1]) != 7),
}
PLANTED = {
    "A wrong Softmax axis": [SOFTMAX],
    "An attention scale off by 1%": [SCALE],
    "A LayerNorm epsilon of 1e-3": [EPSILON],
    "One weight column zeroed": [WEIGHT],
    "The scale and the column together": [SCALE, WEIGHT],
}


def planted(model: onnx.ModelProto, nodes: list[str]) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}
    for node in model.graph.node:
        if node.name == SOFTMAX and node.name in nodes:
            node.attribute[0].i = 2
        elif node.name in nodes:
            tensor = constants[node.input[1]]
            values = np.asarray(CHANGES[node.name](numpy_helper.to_array(tensor)), np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


def faults(model: onnx.ModelProto, feeds: Feeds) -> Iterator[Row]:
    openvino = onnxdbg.targets.OpenVINO(INFERENCE_PRECISION_HINT="f32")
    for title, nodes in PLANTED.items():
        for place, target in (("the reference", None), ("OpenVINO", openvino)):
            report = onnxdbg.diff(model, feeds, target, converted=planted(model, nodes), progress=False)
            found = [finding.nodes for finding in report.findings]
            named = "; ".join(", ".join(names) for names in found) or report.status
            yield Row(f"{title}, on {place}", named, "those nodes alone", found == [[n] for n in nodes])


def sound_rewrites(model: onnx.ModelProto, feeds: Feeds) -> Iterator[Row]:
    import onnxslim
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.optimizer import optimize_model

    rewriters: dict[str, Callable[[onnx.ModelProto], onnx.ModelProto]] = {
        "onnxslim": onnxslim.slim,
        # Level 0 makes the transformer fusions, and unlike the others does not need torch.
        "The transformer optimiser": lambda m: optimize_model(m, "bert", 12, 384, opt_level=0).model,
        "The float16 converter": convert_float_to_float16,
    }
    for title, rewriter in rewriters.items():
        report = onnxdbg.diff(model, feeds, converted=rewriter(copy.deepcopy(model)), progress=False)
        yield Row(title, f"{report.status}, final error {report.outputs[0].error:.2g}", "match", report.ok)


def published_int8(model: onnx.ModelProto, feeds: Feeds) -> Iterator[Row]:
    real = feeds["attention_mask"].astype(bool)

    def on_real_tokens(expected: Feeds, actual: Feeds) -> float:
        right, got = (side["last_hidden_state"][real] for side in (expected, actual))
        return float(np.linalg.norm(got - right) / np.linalg.norm(right))

    int8 = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    report = onnxdbg.diff(model, feeds, converted=int8, metric=on_real_tokens, max_error=None, progress=False)
    first, second = report.sites[:2]
    figures = f"final error {report.final_error:.2g}; "
    figures += f"{first.nodes[0]} costs {first.cost:.3f}, {second.nodes[0]} {second.cost:.3f}"
    yield Row(
        "The published int8 copy", figures, f"{COSTLIEST} first", report.ok and first.nodes == [COSTLIEST]
    )


def main() -> int:
    path, feeds = minilm()
    model, missed = onnx.load_from_string(path.read_bytes()), 0
    print("| Rewrite | Result | Goal | Met | Seconds |\n|---|---|---|---|---|")
    for job in (published_int8, sound_rewrites, faults):
        began = time.perf_counter()
        for row in job(model, feeds):
            seconds, began = time.perf_counter() - began, time.perf_counter()
            met = "yes" if row.met else "NO"
            print(f"| {row.job} | {row.figures} | {row.goal} | {met} | {seconds:.0f} |", flush=True)
            missed += not row.met
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
