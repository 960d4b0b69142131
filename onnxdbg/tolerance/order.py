"""Orders and ties that the ONNX specification leaves open. Each rule gives its reason, or None."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from onnxdbg.graph import ops
from onnxdbg.tolerance.mismatch import NodeMismatch


def unsorted_top_k(node: NodeMismatch) -> str | None:
    if node.op != "TopK" or node.attribute("sorted", 1):
        return None
    axis = node.attribute("axis", -1)
    if not node.agrees(np.sort(node.actual, axis), np.sort(node.expected, axis)):
        return None
    if len(node.siblings) == 2:  # the values must still belong to their indices
        values, indices = (tensor.actual for tensor in node.siblings)
        source = node.input(0)
        picked = np.take_along_axis(source, np.clip(indices, 0, source.shape[axis] - 1), axis)
        if not node.agrees(values, picked):
            return None
    return "TopK with sorted=0 may give its elements in any order"


def unsorted_boxes(node: NodeMismatch) -> str | None:
    if node.op == "NonMaxSuppression" and sorted(node.actual.tolist()) == sorted(node.expected.tolist()):
        return "NonMaxSuppression may give its rows in any order"
    return None


def scatter_to_one_place(node: NodeMismatch) -> str | None:
    """An element that is written several times may hold any of those updates."""
    if node.op not in ops.SCATTERS or node.attribute("reduction", b"none") != b"none":
        return None
    places = np.arange(node.expected.size).reshape(node.expected.shape)
    indices, updates = node.input(1), node.input(2).ravel()
    if node.op == "ScatterND":
        written = places[tuple(np.moveaxis(indices, -1, 0))].ravel()
    else:
        coordinates = list(np.indices(indices.shape))
        coordinates[node.attribute("axis", 0)] = indices
        written = places[tuple(coordinates)].ravel()
    step = 2 * node.precision.rounding if node.is_float else 0
    kept = np.isclose(node.actual.ravel()[written].astype(np.float64), updates.astype(np.float64), step, 0)
    free = np.isin(places, written[kept & (np.bincount(written)[written] > 1)])
    return (
        "the spec does not say which update wins where indices repeat" if node.agrees_outside(free) else None
    )


def max_pool_ties(node: NodeMismatch) -> str | None:
    """An index may point at another element of the window that is just as large."""
    if node.op != "MaxPool" or node.tensor is node.siblings[0]:
        return None
    source = node.input(0)
    if node.actual.min() < 0 or node.actual.max() >= source.size:
        return None
    plane = math.prod(source.shape[2:])
    order: Literal["C", "F"] = "F" if node.attribute("storage_order", 0) else "C"
    right, chosen = (
        np.array([index // plane, *np.unravel_index(index % plane, source.shape[2:], order)])
        for index in (node.expected, node.actual)
    )
    kernel = np.array(node.attribute("kernel_shape"))
    extent = np.array([0, *((kernel - 1) * node.attribute("dilations", 1))])
    near = (np.moveaxis(np.abs(right - chosen), 0, -1) <= extent).all(axis=-1)
    # In reduced precision, values that round to one number tie too.
    values = source.reshape(-1, *source.shape[2:]).astype(np.float64)
    step = 2 * node.precision.rounding if node.precision.reduced else 0
    tied = np.isclose(values[tuple(chosen)], values[tuple(right)], step, 0)
    return (
        "the spec does not say which of equal values MaxPool points at"
        if node.agrees_outside(near & tied)
        else None
    )
