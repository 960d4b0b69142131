"""A real fault of TVM 0.26 and 0.27: OneHot on float32 values comes out as float64."""

import numpy as np
import onnx

import onnxdbg

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 18]>
    classify (float[3,4] scores) => (float[4,3] columns)
    <int64 classes = {4}, float[2] off_on = {0.25, 2.0}>
    {
        [pick] best = ArgMax<axis = 1, keepdims = 0>(scores)
        [encode] rows = OneHot(best, classes, off_on)
        [turn] columns = Transpose(rows)
    }
""")
scores = np.random.default_rng(0).random((3, 4), np.float32)

report = onnxdbg.diff(model, {"scores": scores}, "tvm")
print(report, report.repair(), sep="\n\n")
