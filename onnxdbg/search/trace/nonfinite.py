"""Whether the NaN or infinity in a node's output is the node's own doing, or only an attention mask."""

from __future__ import annotations

import numpy as np

from onnxdbg.base.records import Tensor
from onnxdbg.measure.statistics import FLOAT16_MAX, as_floats, is_text, largest_finite, mask_bound
from onnxdbg.search.trace.run import Run, flat, holds, is_finite

# Each element of the output belongs to the elements of the inputs that broadcast to its place.
ELEMENTWISE = frozenset(
    """Add Sub Mul Div Pow Mod Sum Mean Max Min Where Neg Abs Exp Log Sqrt Reciprocal Cast Sinh Cosh Asin Acos
    Acosh Atanh Softplus LogSoftmax""".split()
)
# These turn a mask into weights of zero; Exp does so in a Softmax that is written out.
MASK_READERS = frozenset("Softmax LogSoftmax Exp ReduceLogSumExp Attention MultiHeadAttention".split())
MOST_OPERANDS = 4


def is_intended(tensor: Tensor) -> bool:
    """For a weight or a constant: a mask of minus infinity, or a bound that is nothing but infinity."""
    values = as_floats(flat(tensor.actual))
    return bool((values < np.inf).all() or np.isinf(values).all())


def facts_if_made(run: Run, at: int, output: Tensor) -> list[str]:
    """What to say of a node that made them. There is nothing to say where it only passes on a mask."""
    inputs = {name: run.uncompared(name) for name in run.graph.reads[at]}
    value = output.actual
    result = as_floats(value if isinstance(value, np.ndarray) else flat(value))
    operands = _aligned_operands(run, at, inputs, result.shape)
    if operands:
        masked = _masked_elements(run, at, operands, result)
    else:
        masked = np.asarray(not all(map(is_finite, inputs.values())))
    nan, infinite = np.isnan(result), np.isinf(result) & ~masked
    if not nan.any() and not infinite.any():
        return []
    index = tuple(map(int, np.unravel_index(np.argmax(nan if nan.any() else infinite), result.shape)))
    made = " and ".join(kind for kind, where in (("NaN", nan), ("infinity", infinite)) if where.any())
    first = f"Makes {made} in {np.count_nonzero(nan | infinite):,} of {result.size:,} elements"
    masks = [name for name, tensor in inputs.items() if not is_finite(tensor)]
    facts = [
        f'{first}; its input "{masks[0]}" holds {holds(inputs[masks[0]])}.'
        if masks
        else f"{first}, from finite inputs."
    ]
    if operands:
        given = [
            f'"{name}" is {np.broadcast_to(array, result.shape)[index]!s}' for name, array in operands.items()
        ]
        facts.append(f"At {list(index)}: {' and '.join(given[:MOST_OPERANDS])}, which gives {result[index]}.")
    else:
        facts += [
            f"The first is at {list(index)}.",
            *filter(None, map(_range, list(inputs.values())[:MOST_OPERANDS])),
        ]
    if masks and run.graph.ops[at] in MASK_READERS:
        facts.append(
            "A row that is masked entirely gives NaN. Leave one position unmasked, or use a finite mask."
        )
    elif infinite.any() and output.actual_dtype == "float16":
        facts.append(
            f"float16 holds at most {FLOAT16_MAX:.0f}. If the result is merely larger, keep this node in float32."
        )
    return facts


def _aligned_operands(
    run: Run, at: int, inputs: dict[str, Tensor], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    op_type, node = run.graph.ops[at], run.graph.nodes[at]
    if (
        op_type not in ELEMENTWISE | {"CastLike"}
        or node.domain not in ("", "ai.onnx")
        or run.graph.function(node)
    ):
        return {}
    arrays = {name: inputs[name].actual for name in node.input[: 1 if op_type == "CastLike" else None]}
    try:
        fits = np.broadcast_shapes(*(array.shape for array in arrays.values())) == shape
    except ValueError:  # an opset before 7 broadcasts in its own way
        fits = False
    return arrays if fits and not any(map(is_text, arrays.values())) else {}


def _masked_elements(run: Run, at: int, operands: dict[str, np.ndarray], result: np.ndarray) -> np.ndarray:
    """Where an infinity was there already, or is a finite mask that overflowed or the logarithm of a 0/1 mask.

    Only a type's lowest value is surely a mask. Anything milder must show that it is one, by being used as one.
    """
    used = _reaches_mask_reader(run, at)
    masked = np.zeros(result.shape, bool)
    for array in operands.values():
        values = as_floats(array)
        finite_mask = values <= -largest_finite(array)
        if used:
            finite_mask = finite_mask | (values <= mask_bound(array))
        if used and run.graph.ops[at] == "Log" and np.isin(values, (0, 1)).all():
            finite_mask = values == 0
        masked |= np.isinf(values) | (finite_mask & (result < 0))
    return masked


def _reaches_mask_reader(run: Run, at: int) -> bool:
    graph, seen, pending = run.graph, {at}, [at]
    while pending:
        carried = [name for name in graph.writes[pending.pop()] if not is_finite(run.uncompared(name))]
        readers = {reader for name in carried for reader in graph.consumers.get(name, ())} - seen
        if any(graph.ops[reader] in MASK_READERS for reader in readers):
            return True
        seen |= readers
        pending += readers
    return False


def _range(tensor: Tensor) -> str | None:
    measured = tensor.statistics
    if measured is None or measured.min is None:
        return None
    return f'"{tensor.name}" lies between {measured.min:.4g} and {measured.max:.4g}.'
