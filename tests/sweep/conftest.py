"""Converters with known faults, built on onnxruntime. They are closures, so that they travel by value."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from onnxdbg.sweep import _probe


@pytest.fixture(scope="session")
def converters():
    def correct(model, feeds):
        import onnxruntime

        if any("bfloat16" in str(value.dtype) for value in feeds.values()):
            raise NotImplementedError("bfloat16")
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)

    def narrow(model, feeds):
        return [
            value.astype(np.int32) if value.dtype == np.int64 else value for value in correct(model, feeds)
        ]

    def clamping(model, feeds):
        clamped = {name: np.array(np.maximum(value, 0)) for name, value in feeds.items() if name == "indices"}
        return correct(model, {**feeds, **clamped})

    def moody(model, feeds):
        op_type = model.graph.node[-1].op_type
        if op_type == "Abs":
            os._exit(3)
        if op_type == "Neg":
            raise NotImplementedError("Neg <b>is</b> not supported")
        return [value + 1 if op_type == "Sign" else value for value in correct(model, feeds)]

    return SimpleNamespace(correct=correct, narrow=narrow, clamping=clamping, moody=moody)


@pytest.fixture
def bounded_by_count(monkeypatch):
    """A budget that no machine uses up, so that what a test finds does not depend on the clock."""

    def budget(variations):
        monkeypatch.setattr(_probe, "VARIATIONS_PER_SECOND", variations / 512)
        return 512

    return budget
