"""Many samples, calls and nodes, large weights and large intermediates."""

import json
import sys
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import onnxdbg
from benchmarks.measure import GB, Measured, Row, measure, python

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from planting import Planted, X, chain

WIDTH = 4096


def many_runs(folder: Path) -> Iterator[Row]:
    """A model whose state is 256 KB, so that keeping every sample in memory would show."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[256,256] x) => (float[256,256] y) { a=MatMul(x,x) b=Softmax(a) c=Add(b,x) y=Sin(c) }""")
    onnx.save(model, path := folder / "model.onnx")
    random = np.random.default_rng(0)

    def run(what: str, count: int) -> Measured:
        (samples := folder / f"{what}{count}").mkdir()
        for at in range(count if what == "samples" else 1):
            np.savez(samples / f"{at}.npz", x=random.standard_normal((256, 256), np.float32) / 16)
        loop = ["--feedback", "y=x", "--calls", str(count)] if what == "calls" else []
        return measure([*_diff(path, samples, "ort"), *loop], memory=True)

    for what in ("samples", "calls"):
        few, many = run(what, 100), run(what, 1000)
        figures = f"{few.seconds:.1f} and {many.seconds:.1f} s; "
        figures += f"{few.peak_bytes / 1e6:.0f} and {many.peak_bytes / 1e6:.0f} MB"
        is_met = many.seconds <= 11 * few.seconds and many.peak_bytes <= 1.1 * few.peak_bytes
        yield Row(f"100 and 1,000 {what}", figures, "linear; the same memory", is_met)


def many_nodes(folder: Path) -> Iterator[Row]:
    """Our own cost is that of the calling process; converters run in others."""
    onnxdbg.diff(chain(2), X, Planted(), progress=False)
    for kind in ("values", "error", "fusion"):
        seconds, peaks, conversions = [], [], []
        for length in (2_000, 20_000):
            model, culprit = chain(length, ("Neg", "Softsign", "Neg", "Sinh")), length * 2 // 3
            fault = ("fusion", f"n{culprit - 1}") if kind == "fusion" else kind
            target = Planted({f"n{culprit}": fault}, tally := folder / f"{kind}{length}")
            began = time.process_time()
            report = onnxdbg.diff(model, X, target, progress=False)
            seconds.append(time.process_time() - began)
            conversions.append(tally.stat().st_size)
            assert [finding.nodes[-1] for finding in report.findings] == [f"n{culprit}"], report
            if kind == "values":
                tracemalloc.start()
                onnxdbg.diff(model, X, target, progress=False)
                peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
                tracemalloc.stop()
        figures = f"{seconds[0]:.1f} and {seconds[1]:.1f} s of our own"
        figures += f"; {conversions[0]} and {conversions[1]} conversions"
        figures += f"; {peaks[0]:.0f} and {peaks[1]:.0f} MB" if peaks else ""
        linear = all(large <= 15 * small for small, large in (seconds, peaks or seconds))
        logarithmic = conversions[1] <= conversions[0] * np.log(20_000) / np.log(2_000) + 1
        yield Row(f"2,000 and 20,000 nodes, {kind} fault", figures, "linear; log n", linear and logarithmic)


def large_weights(folder: Path) -> Iterator[Row]:
    layers, random = 45, np.random.default_rng(0)
    nodes, weights = [], []
    with (folder / "weights.bin").open("wb") as file:
        for at in range(layers):
            weight = TensorProto(name=f"w{at}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in {
                "location": "weights.bin",
                "offset": file.tell(),
                "length": 4 * WIDTH**2,
            }.items():
                weight.external_data.add(key=key, value=str(value))
            (random.standard_normal((WIDTH, WIDTH), np.float32) / 64).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"t{at}", f"w{at}"], [f"m{at}"]))
            nodes.append(helper.make_node("Tanh", [f"m{at}"], [f"t{at + 1}"]))
    path, inputs = _save(folder, nodes, weights, (8, WIDTH), f"t{layers}")
    for target in ("ort", "openvino"):
        plain = measure(python("-m", "benchmarks.plain_check", path, inputs, target), memory=True)
        ours = measure(_diff(path, inputs, target), memory=True)
        allowed = 1.5 * plain.peak_bytes + GB
        figures = f"{ours.peak_bytes / GB:.1f} GB in {ours.seconds:.0f} s; plain check {plain.peak_bytes / GB:.1f} GB"
        yield Row(f"3 GB of weights on `{target}`", figures, "1.5x + 1 GB", ours.peak_bytes <= allowed)


def large_intermediates(folder: Path) -> Iterator[Row]:
    count, ops = 150, ("Sin", "Neg", "Softsign")
    nodes = [helper.make_node(ops[at % 3], [f"t{at}"], [f"t{at + 1}"]) for at in range(count)]
    path, inputs = _save(folder, nodes, [], (WIDTH, WIDTH), f"t{count}")
    ours = measure(_diff(path, inputs, "ort"), memory=True)
    assert json.loads(ours.output)["coverage"] == 1
    figures = f"{ours.peak_bytes / GB:.1f} GB in {ours.seconds:.0f} s"
    yield Row("10 GB of intermediates on `ort`", figures, "within 4 GB", ours.peak_bytes <= 4 * GB)


def _diff(path: Path, inputs: Path, target: str) -> list[str]:
    options = ["--option", "INFERENCE_PRECISION_HINT=f32"] if target == "openvino" else []
    return python("-m", "onnxdbg", "diff", path, "--inputs", inputs, "--target", target, "--json", *options)


def _save(
    folder: Path, nodes: list[onnx.NodeProto], weights: list[TensorProto], shape: tuple[int, int], output: str
) -> tuple[Path, Path]:
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("t0", output))
    graph = helper.make_graph(nodes, "large", [first], [last], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "in.npz", t0=np.random.default_rng(0).standard_normal(shape, np.float32))
    return folder / "model.onnx", folder / "in.npz"
