"""The most that a diff and a repair hold in the temporary folder at once."""

import gc
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto, helper

import onnxdbg
from benchmarks.measure import Row
from onnxdbg.base.disk import folder_bytes

NODES, ELEMENTS = 30, 500_000
TENSOR_BYTES = 4 * ELEMENTS * NODES


def peak_disk(folder: Path) -> Iterator[Row]:
    """A chain whose nodes write 60 MB, with one wrong node in the middle."""
    x = np.random.default_rng(0).standard_normal(ELEMENTS, np.float32)
    jobs: dict[str, tuple[Callable[[], object], str, float]] = {
        "a diff that matches": (lambda: onnxdbg.diff(_chain(), x, "ort", progress=False), "match", 2.5),
        "a diff with a fault": (
            lambda: onnxdbg.diff(_chain(), x, _ignoring_alpha, progress=False),
            "diverged",
            5,
        ),
        "a repair": (lambda: onnxdbg.repair(_chain(), x, _ignoring_alpha, progress=False), "repaired", 10),
    }
    for number, (name, (job, status, times)) in enumerate(jobs.items()):
        (own := folder / str(number)).mkdir()
        result, peak = _watched(job, own)
        assert result.status == status, result
        gc.collect()
        figures = f"{peak / 1e6:.0f} MB at the peak, {folder_bytes(own) / 1e6:.0f} MB kept by the result"
        yield Row(f"Disk for 60 MB of tensors, {name}", figures, f"{times}x", peak <= times * TENSOR_BYTES)


def _watched(job: Callable[[], object], folder: Path) -> tuple[object, int]:
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(folder_bytes(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        with mock.patch.object(tempfile, "tempdir", str(folder)):
            return job(), max(sizes)
    finally:
        done.set()
        watcher.join()


def _chain() -> onnx.ModelProto:
    ops = [("Sin", "Neg", "Softsign")[at % 3] for at in range(NODES)]
    nodes = [helper.make_node(op, [f"t{at}"], [f"t{at + 1}"]) for at, op in enumerate(ops)]
    nodes[NODES // 2].op_type = "LeakyRelu"
    nodes[NODES // 2].attribute.append(helper.make_attribute("alpha", 0.3))
    first, last = (
        helper.make_tensor_value_info(f"t{at}", TensorProto.FLOAT, [ELEMENTS]) for at in (0, NODES)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def _ignoring_alpha(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    import onnxruntime

    for node in model.graph.node:
        if node.op_type == "LeakyRelu":
            del node.attribute[:]
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
