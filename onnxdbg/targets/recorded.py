"""Tensors that were dumped elsewhere. Nothing runs on this target: `onnxdbg.search.dumps` replays them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdbg.base.errors import OnnxdbgError
from onnxdbg.targets import options
from onnxdbg.worker.execution import PRECISIONS, checked_narrows
from onnxdbg.worker.target import Target

if TYPE_CHECKING:
    import onnx

CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")  # what ONNX has, which stands for the model's own order
CHANNELS_LAST = ("NWC", "NHWC", "NDHWC")
_CODE = """import sys
from pathlib import Path

import numpy as np

OUTPUTS = Path(__file__).with_name("outputs.npz")
if not OUTPUTS.exists():
    sys.exit(f"Run model.onnx on the device with the inputs in test_data_set_0, and save its outputs as {OUTPUTS}.")


def run(model, feeds):
    with np.load(OUTPUTS) as saved:
        return [saved[output.name] for output in model.graph.output]
"""


class Recorded(Target):
    """An .npz file, or a folder of .npy, .pb or .raw files, named after the model's tensors.

    Args:
        precision: What the device computed float32 tensors in. By default, the narrowest float type in the dump.
        narrows: The dtypes that the dump holds as another, such as `{"int64": "int32"}`. Only .raw files need it.
        layout: "NHWC" if tensors of that rank are dumped with their channels last, or "NCHW" if they are not.
            A mapping gives it by tensor, with "*" for the rest.
        names: The tensor that each file or key holds, where its name does not tell. None leaves it out.
    """

    name = "recorded"
    whole_model_only = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        precision: str | None = None,
        narrows: Mapping[str, str] | None = None,
        layout: str | Mapping[str, str] | None = None,
        names: Mapping[str, str | None] | None = None,
        python: options.Interpreter = None,
    ) -> None:
        super().__init__(python)
        given = options.text("path", str(path) if isinstance(path, int) else path, "dump.npz")
        self.path = os.path.abspath(os.path.expanduser(given))  # noqa: PTH100, PTH111 (pathlib raises on ~unknown)
        if not Path(self.path).exists():
            raise OnnxdbgError(
                f"The dump {self.path} does not exist. Name an .npz file, or a folder of .npy, .pb or .raw files."
            )
        self.stated_precision = precision and options.choice("precision", precision, PRECISIONS)
        self.narrows = checked_narrows(self.name, narrows or {})
        layouts = {"*": layout} if isinstance(layout, str) else options.merged("layout", layout, {})
        self.layout = {
            name: options.choice("layout", value, CHANNELS_FIRST + CHANNELS_LAST)
            for name, value in layouts.items()
        }
        self.names = options.merged("names", names, {})

    def load(self) -> dict[str, Any]:
        raise OnnxdbgError(
            "A dump runs no model. It can be the target or the reference of diff(model, inputs), without converted=."
        )

    def code(self, model: onnx.ModelProto | None = None) -> str:
        return _CODE
