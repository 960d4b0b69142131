"""Matrix products and Fourier transforms."""

from __future__ import annotations

import math
import string

import numpy as np

from onnxdbg.repairing.builder import MOST_TABLE_ITEMS, Builder, require
from onnxdbg.repairing.rules.layout import take


def _flipped(b: Builder, x: str, flag: str) -> str:
    rank = b.rank(x)
    return b.transpose(x, [*range(rank - 2), rank - 1, rank - 2]) if b.get(flag) and rank > 1 else x


def gemm_by_matmul(b: Builder, left: str, right: str, bias: str = "") -> str:
    require(not b.get("transBatchA") and not b.get("transBatchB"))
    product = b.MatMul(_flipped(b, left, "transA"), _flipped(b, right, "transB"))
    product = product if b.get("alpha", 1) == 1 else b.Mul(product, b.get("alpha"))
    if not bias or not b.get("beta"):
        return product
    return b.Add(product, bias if b.get("beta") == 1 else b.Mul(bias, b.get("beta")))


def _as_matrices(b: Builder, left: str, right: str) -> tuple[str, str, int, list[int]]:
    """Both operands of a MatMul in one rank, that rank, and the axes of the product that a vector added."""
    ranks = b.rank(left), b.rank(right)
    rank = max(2, *ranks)
    right = b.unsqueeze(right, [*range(rank - 2), rank - 1] if ranks[1] == 1 else range(rank - ranks[1]))
    added = [axis for axis, own in zip((rank - 2, rank - 1), ranks, strict=True) if own == 1]
    return b.unsqueeze(left, range(rank - ranks[0])), right, rank, added


def matmul_of_matrices(b: Builder, left: str, right: str) -> str:
    left, right, _, added = _as_matrices(b, left, right)
    return b.Squeeze(b.MatMul(left, right), axes=added) if added else b.MatMul(left, right)


def matmul_by_einsum(b: Builder, left: str, right: str) -> str:
    left, right, rank, added = _as_matrices(b, left, right)
    batch = string.ascii_lowercase[: rank - 2]
    product = b.Einsum(left, right, equation=f"{batch}xy,{batch}yz->{batch}xz")
    return b.Squeeze(product, axes=added) if added else product


def matmul_by_sum(b: Builder, left: str, right: str) -> str:
    require(b.rank(left) and math.prod(b.facts.shape(b.result)) * b.facts.shape(left)[-1] <= MOST_TABLE_ITEMS)
    left, right, rank, added = _as_matrices(b, left, right)
    terms = b.Mul(b.unsqueeze(left, [rank]), b.unsqueeze(right, [rank - 2]))
    product = b.ReduceSum(terms, axes=[rank - 1], keepdims=0)
    return b.Squeeze(product, axes=added) if added else product


def einsum_by_sum(b: Builder, *inputs: str) -> str:
    equation = b.get("equation").replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    terms = given.split(",")
    spans = [b.rank(name) - len(term.replace("...", "")) for name, term in zip(inputs, terms, strict=True)]
    dots = string.digits[: max(spans)]
    terms = [term.replace("...", dots[len(dots) - span :]) for term, span in zip(terms, spans, strict=True)]
    once = "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    wanted = wanted.replace("...", dots) if arrow else dots + once
    letters = list(dict.fromkeys(wanted + "".join(terms)))
    pairs = zip("".join(terms), (size for name in inputs for size in b.facts.shape(name)), strict=True)
    sizes = dict(sorted(pairs))  # the largest, where one broadcasts
    require(math.prod(sizes.values()) <= MOST_TABLE_ITEMS)
    product = ""
    for name, term in zip(inputs, terms, strict=True):
        if len(set(term)) < len(term):  # a diagonal
            shape = b.shape(name)
            places = np.einsum(
                f"{_as_letters(term)}->{_as_letters(term, once=True)}",
                np.arange(math.prod(shape)).reshape(shape),
            )
            name, term = take(b, b.reshape(name, [-1]), 0, places), "".join(dict.fromkeys(term))
        name = b.transpose(name, sorted(range(len(term)), key=lambda axis: letters.index(term[axis])))
        name = b.unsqueeze(name, [axis for axis, letter in enumerate(letters) if letter not in term])
        product = b.Mul(product, name) if product else name
    summed = list(range(len(wanted), len(letters)))
    return b.ReduceSum(product, axes=summed, keepdims=0) if summed else product


def _as_letters(term: str, *, once: bool = False) -> str:
    distinct = list(dict.fromkeys(term))
    return "".join(string.ascii_lowercase[distinct.index(letter)] for letter in (distinct if once else term))


def _fourier(length: int, given: int, parts: int, *, onesided: bool, inverse: bool = False) -> np.ndarray:
    """The matrix from `given` samples of `parts` numbers each to the real and imaginary part of each bin."""
    bins = length // 2 + 1 if onesided else length
    require(given * parts * bins * 2 <= MOST_TABLE_ITEMS)
    turns = np.outer(np.arange(given), np.arange(bins)) % length / length
    waves = np.exp((2j if inverse else -2j) * np.pi * turns) / (length if inverse else 1)
    waves[length:] = 0
    both = np.stack([waves, 1j * waves][:parts], 1)
    return np.stack([both.real, both.imag], -1).reshape(given * parts, bins * 2)


def dft_by_matmul(b: Builder, x: str, *_: str) -> str:
    require(not (b.get("inverse") and b.get("onesided")))
    rank = b.rank(x)
    axis = b.get("axis", -2) % rank
    given, order = b.size(x, axis), list(range(rank))
    order[axis], order[-2] = order[-2], order[axis]
    matrix = _fourier(
        b.get("dft_length", given), given, b.size(x, -1), onesided=b.get("onesided"), inverse=b.get("inverse")
    )
    leading = [0] * (rank - 2)  # Reshape keeps these sizes
    rows = b.Reshape(b.transpose(x, order), shape=[*leading, -1])
    return b.transpose(b.Reshape(b.MatMul(rows, matrix.astype(b.dtype(x))), shape=[*leading, -1, 2]), order)


def stft_by_conv(b: Builder, signal: str, step: str, window: str = "", length: str = "") -> str:
    size = b.value(length).item() if length else b.size(window, 0)
    parts = b.size(signal, 2) if b.rank(signal) == 3 else 1
    matrix = _fourier(size, size, parts, onesided=b.get("onesided")).reshape(size, parts, -1)
    kernel = b.constant(np.ascontiguousarray(matrix.transpose(2, 1, 0), b.dtype(signal)))
    channels = b.transpose(signal, [0, 2, 1]) if b.rank(signal) == 3 else b.unsqueeze(signal, [1])
    bins = b.Conv(channels, b.Mul(kernel, window) if window else kernel, strides=[b.value(step).item()])
    return b.Reshape(b.transpose(bins, [0, 2, 1]), shape=[0, 0, -1, 2])
