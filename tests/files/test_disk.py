"""The limit on temporary files."""

import gc
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support import parse

import onnxdbg
from onnxdbg.base import disk
from onnxdbg.base.errors import ResourceError
from onnxdbg.base.workspace import Workspace

X = np.linspace(-1, 1, 25_000, dtype=np.float32)  # 100 KB
CHAIN = parse(
    "g (float[25000] x) => (float[25000] y) { a = Sin(x) b = LeakyRelu<alpha=0.3>(a) c = Neg(b) y = Sin(c) }"
)


def ignoring_alpha(model, feeds):
    import onnxruntime

    for node in model.graph.node:
        if node.op_type == "LeakyRelu":
            del node.attribute[:]
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def limit(monkeypatch, size):
    monkeypatch.setenv("ONNXDBG_MAX_DISK_GB", str(size / 2**30))


def test_a_file_goes_with_the_last_value_in_it(tmp_path):
    workspace = Workspace()
    item = workspace.store({"x": X, "items": [X]})["items"].items[0]
    assert disk.folder_bytes(tmp_path) == 2 * X.nbytes and (item.read() == X).all()
    del item
    assert disk.folder_bytes(tmp_path) == 0


def test_all_workspaces_share_the_limit_and_get_back_what_is_freed(monkeypatch):
    limit(monkeypatch, 1.5 * X.nbytes)
    first, second = Workspace(), Workspace()
    cycle = [first.store({"x": X})]
    cycle.append(cycle)
    with pytest.raises(ResourceError, match=r"still in use.*ONNXDBG_MAX_DISK_GB"):
        second.store({"x": X})
    del cycle
    assert second.store({"x": X})


def test_a_disk_that_is_nearly_full_is_not_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk.DISK_RESERVE_BYTES + 10))
    workspace = Workspace()
    with pytest.raises(ResourceError, match="TMPDIR"):
        workspace.store({"x": X})
    assert not list(workspace.path.iterdir())


@pytest.mark.parametrize(("tensors", "outcome"), [(9.5, "refused"), (18, "refused"), (80, "repaired")])
def test_a_repair_keeps_the_limit_or_is_refused(tmp_path, monkeypatch, tensors, outcome):
    adopt, sizes = Workspace.adopt, []

    def watched(*arguments):
        sizes.append(disk.folder_bytes(tmp_path))
        return adopt(*arguments)

    monkeypatch.setattr(Workspace, "adopt", watched)
    limit(monkeypatch, tensors * X.nbytes)
    try:
        status = onnxdbg.repair(CHAIN, X, ignoring_alpha, progress=False).status
    except ResourceError:
        status = "refused"
    gc.collect()
    assert status == outcome
    assert 4 * X.nbytes < max(sizes) <= tensors * X.nbytes
    assert not list(tmp_path.iterdir())
