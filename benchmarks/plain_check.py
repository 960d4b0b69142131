"""The least that anyone could do: run the untouched model once on onnxruntime and once on the target.

python -m benchmarks.plain_check MODEL INPUTS.npz tvm|ort|openvino
"""

import sys

import numpy as np

Feeds = dict[str, np.ndarray]


def on_ort(path: str, feeds: Feeds, optimize: bool = True) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


def on_openvino(path: str, feeds: Feeds) -> np.ndarray:
    sys.modules["openvino.tools.ovc"] = None  # importing it sends telemetry
    import openvino

    return openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feeds)[0]


def on_tvm(path: str, feeds: Feeds) -> np.ndarray:
    sys.modules.setdefault("torch", None)  # as in onnxdbg's worker; TVM would spend seconds on importing it
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    model = onnx.load(path)
    module = from_onnx(model, shape_dict={name: list(value.shape) for name, value in feeds.items()})
    module = tvm.relax.transform.DecomposeOpsForInference()(module)
    machine = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return machine["main"](*(tvm.runtime.tensor(feeds[value.name]) for value in model.graph.input)).numpy()


if __name__ == "__main__":
    model_path, inputs_path, target = sys.argv[1:]
    inputs = dict(np.load(inputs_path))
    expected = on_ort(model_path, inputs, optimize=False)
    actual = {"ort": on_ort, "openvino": on_openvino, "tvm": on_tvm}[target](model_path, inputs)
    sys.exit(0 if np.allclose(expected, actual, rtol=1e-3, atol=1e-3) else 1)
