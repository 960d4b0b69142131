"""Full conformance sweeps, timed, with each verdict set against a plain comparison of the final outputs.

python -m benchmarks.conformance [tvm] [openvino] [qnn] [opencv] [mnn] [iree] [tract] [ort] [--op NAME]
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from typing import Any

import numpy as np

import onnxdbg
from onnxdbg.graph import ops
from onnxdbg.sweep.cases import SweepCase
from onnxdbg.sweep.node_tests import NodeTest, node_tests

TARGETS = {
    "tvm": lambda: onnxdbg.targets.TVM(),
    "openvino": lambda: onnxdbg.targets.OpenVINO(INFERENCE_PRECISION_HINT="f32"),
    "qnn": lambda: onnxdbg.targets.QNN(),
    "opencv": lambda: onnxdbg.targets.OpenCV(),
    "mnn": lambda: onnxdbg.targets.MNN(),
    "iree": lambda: onnxdbg.targets.IREE(),
    "tract": lambda: onnxdbg.targets.Tract(),
    "ort": lambda: onnxdbg.targets.ORT(),
}


def is_plain(test: NodeTest) -> bool:
    """Not random, and made only of numpy's own numeric types: a test that a plain comparison can judge."""
    values = [*test.inputs.values(), *test.outputs]
    numeric = all(isinstance(v, np.ndarray) and v.dtype.isbuiltin == 1 and v.dtype != object for v in values)
    return numeric and test.node.op_type not in {*ops.RANDOM, "Dropout"}


def plain_outcome(test: NodeTest, case: SweepCase) -> str:
    """The untouched run against the test's outputs: rtol 1e-3 and atol 1e-4, ten times that in float16."""
    if case.saved is None:
        return case.outcome
    actual = [tensor.actual for tensor in case.report.outputs]
    if any(value is None for value in actual):
        return "crashed" if case.outcome == "crashed" else "refused"
    return "match" if all(map(close, actual, test.outputs)) else "wrong"


def close(actual: Any, expected: np.ndarray) -> bool:
    if not isinstance(actual, np.ndarray) or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind != "f":
        return bool(np.array_equal(actual, expected))
    scale = 10 if expected.dtype == np.float16 else 1
    return bool(np.allclose(actual, expected, 1e-3 * scale, 1e-4 * scale, equal_nan=True))


def measure(name: str, ops: list[str] | None) -> None:
    began = time.perf_counter()
    sweep = onnxdbg.conformance(TARGETS[name](), ops)
    print(f"{sweep}\n\nThe sweep took {time.perf_counter() - began:.0f} s.")
    tests = {test.name: test for test in node_tests() if is_plain(test)}
    cases = [case for case in sweep.cases if case.name in tests and case.status != "skipped"]
    plain = {case: plain_outcome(tests[case.name], case) for case in cases}
    print(f"Of the {len(cases):,} plain tests that onnxruntime passes:")
    print(f"  onnxdbg           {dict(Counter(case.outcome for case in cases).most_common())}")
    print(f"  plain comparison  {dict(Counter(plain.values()).most_common())}")
    for case, outcome in plain.items():
        if outcome != case.outcome:
            steps = case.report.steps
            why = case.findings[0].message.partition("\n")[0] if case.findings else steps[-1].reason
            print(f"  {case.name}: {case.outcome}, but plainly {outcome}. {why}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "targets", nargs="*", help=f"any of {', '.join(TARGETS)}; by default tvm and openvino"
    )
    parser.add_argument("--op", action="append", help="only this operator (repeatable)")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    for name in options.targets or ["tvm", "openvino"]:
        measure(name, options.op)


if __name__ == "__main__":
    main()
