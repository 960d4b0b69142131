import numpy as np
import onnx
import pytest

from onnxdbg.targets import ORT


@pytest.fixture(scope="session")
def every_tensor():
    """What a device would dump of a model. `changes` maps a node's name to a function that spoils that node."""

    def every_tensor(model, feeds, **changes):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        for node in copy.graph.node:
            changes.get(node.name, lambda node: None)(node)
        names = [name for node in copy.graph.node for name in node.output]
        del copy.graph.output[:], copy.graph.value_info[:]
        copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return dict(zip(names, map(np.asarray, ORT(optimize=False)(copy, feeds)), strict=True))

    return every_tensor
