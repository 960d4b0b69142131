"""How much rounding each float type brings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from onnxdbg.base.records import Limit
from onnxdbg.base.store import numpy_dtype
from onnxdbg.base.thresholds import BFLOAT16_L2, FLOAT16_L2, FLOAT32_L2, PEAK_OVER_L2, TF32_L2


@dataclass(frozen=True, order=True)
class Precision:
    """A float type in which a target computes. A coarser one compares as greater."""

    l2: float  # the limit on a node's own error
    rounding: float  # the relative error of one step
    tiny: float  # smaller values may be flushed to zero
    name: str

    @property
    def reduced(self) -> bool:
        return self.name != "float32"

    def round(self, values: np.ndarray) -> np.ndarray:
        """The nearest numbers that this precision holds, in the dtype of `values`."""
        if self.name != "tf32":
            return values.astype(numpy_dtype(self.name)).astype(values.dtype)
        fraction, exponent = np.frexp(values)
        return np.asarray(np.ldexp(np.rint(fraction / self.rounding) * self.rounding, exponent), values.dtype)

    def limit(self, tolerance: float | None = None) -> Limit:
        """A user's tolerance bounds the relative L2 error and nothing else."""
        return Limit(self.l2, PEAK_OVER_L2 * self.l2) if tolerance is None else Limit(tolerance, math.inf)


FLOAT32 = Precision(FLOAT32_L2, 2.0**-21, 1.2e-38, "float32")  # a few ulps, as float32 kernels are not exact
TF32 = Precision(TF32_L2, 2.0**-11, 1.2e-38, "tf32")  # for products and convolutions only
FLOAT16 = Precision(FLOAT16_L2, 2.0**-11, 6.2e-5, "float16")
BFLOAT16 = Precision(BFLOAT16_L2, 2.0**-8, 1.2e-38, "bfloat16")
REAL_FLOATS = ("float16", "bfloat16", "float32", "float64")
_REDUCED = {"float16": FLOAT16, "bfloat16": BFLOAT16, "sequence(float16)": FLOAT16}


def coarsest(dtypes: Iterable[str]) -> Precision:
    """float64 counts as float32, in which many converters compute it."""
    return max((_REDUCED.get(dtype, FLOAT32) for dtype in dtypes), default=FLOAT32)


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


def is_real_float(dtype: np.dtype) -> bool:
    """Neither complex nor one of the 8-bit floats, which are codes."""
    return is_float(dtype.name) and dtype.kind != "c" and dtype.itemsize > 1


def outside_range(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Where an integer type cannot hold a value."""
    bounds, wide = ml_dtypes.iinfo(dtype), values.astype(np.float64)
    return np.asarray(~((np.trunc(wide) >= float(bounds.min)) & (wide < float(bounds.max) + 1)))
