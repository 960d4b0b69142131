"""Time to an answer, beside Polygraphy and the plain check."""

import json
import statistics
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import requires, version
from pathlib import Path

import numpy as np
import onnx

import onnxdbg
from benchmarks import models, plain_check
from benchmarks.measure import RELEASE, ROOT, Row, measure, median_seconds, python
from benchmarks.searches import unpack_release
from onnxdbg.worker import process as worker

SOFTMAX = "/encoder/layer.3/attention/self/Softmax"
# The floor for two models: onnxruntime gives every tensor of each, and nothing is compared.
EVERY_TENSOR = """
import sys, numpy, onnx, onnxruntime
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
for path in sys.argv[1:]:
    model = onnx.load(path)
    for name in (name for node in model.graph.node for name in node.output):
        model.graph.output.add(name=name)
    onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, dict(numpy.load("in.npz")))
"""
NOISE = 1.05  # between two medians of the same job


def against_polygraphy(folder: Path) -> Iterator[Row]:
    from polygraphy.json import save_json

    good, feeds = models.minilm()
    broken = onnx.load(good)
    next(node for node in broken.graph.node if node.name == SOFTMAX).attribute[0].i = 2
    onnx.save(broken, folder / "bad.onnx")
    np.savez(folder / "in.npz", **feeds)
    save_json([feeds], str(folder / "in.json"))
    interpreter = _without_torch()
    tool = str(interpreter.with_name("polygraphy"))

    def polygraphy(words: str, *more: str, status: int = 0, runs: int = 3) -> float:
        return median_seconds([tool, *words.split(), *more], runs, status=status, cwd=folder)

    marked = "--onnxrt --onnx-outputs mark all --load-inputs in.json"
    golden = polygraphy(f"run {marked} --save-outputs golden.json --", str(good))
    theirs = golden + polygraphy(f"run bad.onnx {marked} --load-outputs golden.json", status=1)
    ours = [interpreter, "-m", "onnxdbg", "diff", good, "--inputs", folder / "in.npz", "--json"]
    ours = list(map(str, [*ours, "--converted", folder / "bad.onnx"]))
    findings = json.loads(measure(ours, status=1).output)["findings"]
    assert [finding["nodes"] for finding in findings] == [[SOFTMAX]], findings
    row = _faster("Wrong Softmax axis in MiniLM", median_seconds(ours, status=1), theirs, 7)
    floor = median_seconds([str(interpreter), "-c", EVERY_TENSOR, str(good), "bad.onnx"], cwd=folder)
    yield replace(row, figures=f"{row.figures}; the floor is {floor:.1f} s, {theirs / floor:.1f}x")

    polygraphy("data merge in.json golden.json -o layers.json", runs=1)
    check = "run polygraphy_debug.onnx --onnxrt --load-inputs layers.json --load-outputs golden.json"
    reduce = "debug reduce bad.onnx -o reduced.onnx --mode bisect --load-inputs layers.json --check"
    theirs = polygraphy(reduce, tool, *check.split(), runs=1)
    seconds = median_seconds([*ours, "--reproduce", str(folder / "bug")], status=1)
    assert len(onnx.load(folder / "bug" / "model.onnx").graph.node) == 1
    yield _faster("The same, to a checked reproducer", seconds, theirs, 8)


def minilm_on_tvm(folder: Path) -> Iterator[Row]:
    path, feeds = models.minilm()
    np.savez(inputs := folder / "in.npz", **feeds)
    check = python("-m", "benchmarks.plain_check", path, inputs, "tvm")
    command = python("-m", "onnxdbg", "diff", path, "--inputs", inputs, "--target", "tvm")
    jobs = (check, ROOT), (command, ROOT), (command, unpack_release(folder))
    # In turns, since the machine's speed drifts by more than the goal allows.
    turns = [[measure(words, cwd=source).seconds for words, source in jobs] for _ in range(5)]
    plain, ours, before = map(statistics.median, zip(*turns, strict=True))
    figures = f"{ours:.1f} s; plain check {plain:.1f} s; {ours / plain:.2f}x; release {RELEASE} {before / plain:.2f}x"
    yield Row("MiniLM on TVM, no fault", figures, "no worse than the release", ours <= NOISE * before)


def many_samples(folder: Path) -> Iterator[Row]:
    path, feeds = models.minilm(batch=1)
    words = np.random.default_rng(0).integers(2000, 20000, (32, *feeds["input_ids"].shape))
    samples = [feeds | {"input_ids": ids} for ids in words]

    def timed(given: list[models.Feeds]) -> float:
        began = time.perf_counter()
        assert onnxdbg.diff(path, given, "openvino", progress=False).ok
        return time.perf_counter() - began

    timed(samples[:1])
    one, all_ = map(
        statistics.median, zip(*((timed(samples[:1]), timed(samples)) for _ in range(3)), strict=True)
    )
    worker.kill_idle()
    figures = f"{all_:.1f} s; one sample {one:.1f} s; {all_ / one:.1f}x"
    yield Row("32 samples of MiniLM on OpenVINO, warm", figures, "at most 6x", all_ <= 6 * one)


def second_diff(folder: Path) -> Iterator[Row]:
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[4,8] x, float[8,8] w) => (float[4,8] y) {
            a=MatMul(x,w) b=Add(a,x) c=Relu(b) d=Mul(c,x) e=Tanh(d)
            f=Softmax(e) g=Sub(f,x) h=Abs(g) i=Sqrt(h) y=Sigmoid(i)}""")

    def timed() -> float:
        began = time.perf_counter()
        assert onnxdbg.diff(model, None, "tvm", progress=False).ok
        return time.perf_counter() - began

    pairs = []
    for _ in range(3):
        worker.kill_idle()
        pairs.append((timed(), timed()))
    worker.kill_idle()
    first, second = map(statistics.median, zip(*pairs, strict=True))
    onnx.save(model, path := folder / "model.onnx")
    feeds = {"x": np.ones((4, 8), np.float32), "w": np.ones((8, 8), np.float32)}
    warm = timeit.repeat(lambda: plain_check.on_tvm(str(path), feeds), number=1, repeat=4)[1:]
    figures = f"{second:.2f} s; the first took {first:.1f} s; TVM alone {statistics.median(warm):.2f} s"
    yield Row("A second diff of 10 nodes on TVM", figures, "under 0.5 s", second < 0.5)


def start_up(folder: Path) -> Iterator[Row]:
    numpy = median_seconds(python("-c", "import numpy"), 9)
    for job, arguments in (
        ("import onnxdbg", ("-c", "import onnxdbg")),
        ("onnxdbg --help", ("-m", "onnxdbg", "--help")),
    ):
        ours = median_seconds(python(*arguments), 9)
        figures = f"{ours:.3f} s; `import numpy` {numpy:.3f} s; {ours / numpy:.2f}x"
        yield Row(f"`{job}`", figures, "at most 2x", ours <= 2 * numpy)


def _without_torch() -> Path:
    """An interpreter for both tools. Polygraphy imports torch where it finds it, which takes seconds."""
    ours = [one for one in requires("onnxdbg") or () if "extra ==" not in one and not one.startswith("onnx")]
    pinned = [
        f"{name}=={version(name)}" for name in ("onnx", "onnxruntime", "polygraphy", "onnx-graphsurgeon")
    ]
    return Path(onnxdbg.env(*ours, *pinned, without=["torch"]))


def _faster(job: str, ours: float, theirs: float, factor: int) -> Row:
    figures = f"{ours:.1f} s; Polygraphy {theirs:.1f} s; {theirs / ours:.1f}x as fast"
    return Row(job, figures, f"{factor}x as fast", theirs >= factor * ours)
