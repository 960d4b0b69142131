"""The median time of a warm run, as a user's own script would measure it. It shares no code with onnxdbg.

python benchmarks/plain_run.py TARGET MODEL INPUTS.npz [PACKAGE]

Run it in an empty folder, with the converter's interpreter. The seconds are on the last line that it prints.
"""

import os
import statistics
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # importing it sends telemetry
sys.modules["torch"] = None  # TVM would spend seconds on importing it

import numpy as np  # noqa: E402
import onnx  # noqa: E402

SECONDS = 1.0


def fixed(model, feeds):
    """The name of a file with the model at the inputs' shapes."""
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True):
            dim.dim_value = size
    for value in (*model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    onnx.save(model, "model.onnx")
    return "model.onnx"


def ort(model, feeds):
    import onnxruntime

    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def qnn(model, feeds):
    import onnxruntime
    import onnxruntime_qnn as plugin

    onnxruntime.register_execution_provider_library("QNNExecutionProvider", plugin.get_library_path())
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == "QNNExecutionProvider"]
    settings = onnxruntime.SessionOptions()
    settings.add_provider_for_devices(
        devices[:1], {"backend_path": plugin.get_qnn_htp_path(), "soc_model": "57"}
    )
    session = onnxruntime.InferenceSession(fixed(model, feeds), settings)
    return lambda: session.run(None, feeds)


def openvino(model, feeds):
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU")
    return lambda: compiled(feeds)


def tvm(model, feeds):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(model, shape_dict={name: list(value.shape) for name, value in feeds.items()})
    module = tvm.relax.transform.DecomposeOpsForInference()(module)
    main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    return lambda: main(*map(tvm.runtime.tensor, feeds.values())).numpy()


def relay(model, feeds):
    import tvm
    from tvm import relay

    module, weights = relay.frontend.from_onnx(model, {name: value.shape for name, value in feeds.items()})
    with tvm.transform.PassContext(opt_level=3):
        target = "llvm -mtriple=x86_64-unknown-linux-gnu"
        main = relay.create_executor("vm", module, tvm.cpu(), target, weights).evaluate()
    return lambda: main(**feeds).numpy()


def opencv(model, feeds):
    import cv2

    network = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))

    def run():
        for name, value in feeds.items():
            network.setInput(value, name)
        return network.forward()

    return run


def mnn(model, feeds):
    import _tools  # MNN's own command would report its usage
    from MNN import expr, nn

    onnx.save(model, "model.onnx")
    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", "model.onnx", "--MNNModel", "model.mnn"])
    module = nn.load_module_from_file("model.mnn", list(feeds), [each.name for each in model.graph.output])

    def variable(array):
        array, kind = (array, expr.float) if array.dtype.kind == "f" else (array.astype(np.int32), expr.int)
        return expr.const(array, list(array.shape), expr.NCHW, kind)

    return lambda: module.forward(list(map(variable, feeds.values())))[0].read().copy()


def iree(model, feeds):
    import iree.compiler
    import iree.runtime
    from iree.compiler.tools.import_onnx.__main__ import main, parse_arguments

    model.graph.name = "main"
    main(parse_arguments([fixed(model, feeds), "--opset-version", "17", "-o", "model.mlir"]))
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    flags.append("--iree-llvmcpu-target-cpu=host")
    binary = iree.compiler.compile_file("model.mlir", input_type="onnx", extra_args=flags)
    function = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")["main"]
    return lambda: function(*feeds.values()).to_host()


def tract(model, feeds):
    import tract

    runnable = tract.onnx().load(fixed(model, feeds)).into_model().into_runnable()
    return lambda: runnable.run(list(feeds.values()))[0].to_numpy()


def litert(model, feeds):
    import onnx2tf
    from ai_edge_litert.interpreter import Interpreter

    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for onnxsim
    onnx2tf.convert(
        fixed(model, feeds), output_folder_path=".", keep_shape_absolutely_input_names=list(feeds)
    )
    interpreter = Interpreter("model_float32.tflite")
    interpreter.allocate_tensors()
    inputs = {
        each["index"]: feeds[each["name"]].astype(each["dtype"]) for each in interpreter.get_input_details()
    }
    output = interpreter.get_output_details()[0]["index"]

    def run():
        for index, value in inputs.items():
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return interpreter.get_tensor(output)

    return run


def ncnn(model, feeds):
    import subprocess
    from importlib.util import find_spec

    import ncnn

    pnnx = Path(find_spec("pnnx").submodule_search_locations[0], "pnnx")
    subprocess.run([pnnx, fixed(model, feeds)], check=True, capture_output=True)
    network = ncnn.Net()
    network.load_param("model.ncnn.param")
    network.load_model("model.ncnn.bin")
    arrays = [
        value[0].astype(np.float32 if value.dtype.kind == "f" else np.int32) for value in feeds.values()
    ]

    def run():
        with network.create_extractor() as extractor:
            for at, array in enumerate(arrays):
                extractor.input(f"in{at}", ncnn.Mat(array).clone())
            return np.array(extractor.extract("out0")[1])

    return run


WEB = """async (inputs) => {
    const ort = await import("./dist/ort.wasm.min.mjs");
    const session = await ort.InferenceSession.create("model.onnx");
    const feeds = {};
    for (const [name, type, values, dims] of inputs) feeds[name] = new ort.Tensor(type, values, dims);
    globalThis.run = async () => {
        const began = performance.now();
        await session.run(feeds);
        return (performance.now() - began) / 1000;
    };
}"""


def web(model, feeds):
    import shutil
    import threading
    from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

    from playwright.sync_api import sync_playwright

    onnx.save(model, "model.onnx")
    Path("dist").symlink_to(Path(sys.argv[4], "dist"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    page = (
        sync_playwright()
        .start()
        .chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        .new_page()
    )
    page.goto(f"http://127.0.0.1:{server.server_port}/")
    page.evaluate(WEB, [[name, x.dtype.name, x.ravel().tolist(), list(x.shape)] for name, x in feeds.items()])
    return lambda: float(page.evaluate("run()"))


def seconds_of(run):
    """A run in the browser times itself."""
    began = time.perf_counter()
    result = run()
    return result if isinstance(result, float) else time.perf_counter() - began


if __name__ == "__main__":
    loaded, arrays = onnx.load(sys.argv[2]), np.load(sys.argv[3])
    converted = globals()[sys.argv[1]](
        loaded, {value.name: arrays[value.name] for value in loaded.graph.input}
    )
    converted()
    times = [seconds_of(converted)]
    while sum(times) < SECONDS or (len(times) < 3 and sum(times) < 3 * SECONDS):
        times.append(seconds_of(converted))
    print(f"\n{statistics.median(times[len(times) // 2 :])}")
