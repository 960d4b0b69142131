import pickle
import subprocess
from types import SimpleNamespace

import pytest
import support

from onnxdbg import targets
from onnxdbg.base.workspace import Workspace
from onnxdbg.graph.model import Model
from onnxdbg.targets.resolve import resolve
from onnxdbg.worker.runner import Runner

RELEASES = {"TVM": support.TVM, "Relay": support.HHB, "OpenVINO": support.OPENVINO, "QNN": support.QNN}
RELEASES |= {"OpenCV": "opencv-python-headless==5.1.0.95", "MNN": "mnn==3.6.1", "Tract": "tract==0.23.9"}
RELEASES |= {"IREE": "iree-base-compiler==3.14.0"}
SCRIPT_END = """
import pickle, sys, onnx
assert "onnxdbg" not in sys.modules
data, values = pickle.load(open("case.pickle", "rb"))
import numpy
values = {k: numpy.array(v, dtype) for k, (v, dtype) in values.items()}
outputs = run(onnx.ModelProto.FromString(data), values)
pickle.dump([(y.tolist(), y.dtype.name) for y in outputs], open("outputs.pickle", "wb"))
"""


@pytest.fixture
def make():
    """A target by its class name, in an interpreter that has its converter."""

    def make(kind, *args, release=None, **options):
        release = release or RELEASES.get(kind)
        return getattr(targets, kind)(*args, python=release and support.python_with(release), **options)

    return make


@pytest.fixture
def run():
    """One run on a target, as the engine asks for it."""

    def run(target, model, feeds, weights=None):
        workspace = Workspace()
        runner = Runner(resolve(target), workspace, timeout=120)
        try:
            outcome = runner.run(Model(model, weights), workspace.store(feeds), explain=True)
        finally:
            runner.close()
        arrays = {name: value.read() for name, value in outcome.values.items()}
        return SimpleNamespace(**vars(outcome), arrays=arrays, facts=runner.facts, info=runner.info)

    return run


@pytest.fixture
def run_code(tmp_path):
    """The outputs, as (list, dtype), of a target's `code()` in a process of its own."""

    def run_code(target, model, feeds, short=True):
        target = resolve(target)
        folder = tmp_path / "script"
        folder.mkdir(exist_ok=True)
        (folder / "script.py").write_text(
            target.code(model if short else None) + SCRIPT_END, encoding="utf-8"
        )
        values = {name: (value.tolist(), value.dtype.name) for name, value in feeds.items()}
        (folder / "case.pickle").write_bytes(pickle.dumps((model.SerializeToString(), values)))
        done = subprocess.run([target.python, "script.py"], cwd=folder, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return pickle.loads((folder / "outputs.pickle").read_bytes())

    return run_code


@pytest.fixture
def relu_to_abs():
    """A Relax pipeline with a fault."""

    def relu_to_abs(module):
        from tvm import relax
        from tvm.relax import dpl

        operand = dpl.wildcard()
        pattern = dpl.is_op("relax.nn.relu")(operand)
        module["main"] = dpl.rewrite_call(pattern, lambda _, at: relax.op.abs(at[operand]), module["main"])
        return module

    return relu_to_abs
