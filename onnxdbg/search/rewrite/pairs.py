"""Which tensors and nodes of the rewrite stand for those of the original, and what it changed in them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.base.thresholds import SMALLEST_HALF
from onnxdbg.graph import ops
from onnxdbg.graph.describe import attribute_texts
from onnxdbg.graph.index import Graph
from onnxdbg.graph.ops import default_attributes
from onnxdbg.measure.distance import SMALLEST_MASK
from onnxdbg.measure.precision import coarsest, is_float
from onnxdbg.search.regions.cut import Region, cut_region
from onnxdbg.search.rewrite.load import Rewrite
from onnxdbg.search.rewrite.quant_params import QuantParams, params_at, params_of

CODES_SUFFIX = "_quantized"  # how onnxruntime's quantizer names the codes of a tensor
ACTIVATIONS = ("Relu", "Clip")
CODE_TYPES = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16"}
PASS_THROUGH = ("Constant", "Identity", "Dropout")
FLOAT_TYPES = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16")}


@dataclass(frozen=True, eq=False)
class Counterpart:
    """The tensor of the rewrite that holds the value of one of the original's."""

    name: str
    quant: QuantParams | None = None  # where the rewrite holds the value only as codes


Pairs = Mapping[str, Counterpart]  # by the original's name


def pair_by_name(ours: Graph, theirs: Graph, rewrite: Rewrite, expected: Mapping[str, Stored]) -> Pairs:
    """Constants are left out: they belong to the regions that read them."""
    pairs: dict[str, Counterpart] = {}
    live = set(
        theirs.all_writes(theirs.producers_of(theirs.producer if rewrite.dangling else theirs.outputs))
    )
    claimed = set(rewrite.names.values())
    for name, value in expected.items():
        other, floating = rewrite.name_of(name), is_float(value.dtype)
        codes = other + CODES_SUFFIX
        if name not in rewrite.names and other in claimed:
            continue
        if name in ours.inputs and name not in ours.initializers:
            if other in theirs.inputs and other not in theirs.initializers:
                pairs[name] = Counterpart(other, _input_params(theirs, other) if floating else None)
        elif name in ours.outputs and other in theirs.outputs:
            pairs[name] = Counterpart(other, params_of(theirs, other) if floating else None)
        elif ours.is_constant(name):
            continue
        elif other in live and not theirs.is_constant(other):
            if found := _see_through(ours, name, theirs, other) if floating else Counterpart(other):
                pairs[name] = found
        elif floating and codes in live and codes not in expected and (quant := params_of(theirs, codes)):
            pairs[name] = Counterpart(codes, quant)
    _skip_folded_activations(ours, theirs, pairs)
    owners = {counterpart.name: name for name, counterpart in pairs.items()}
    return {name: pairs[name] for name in owners.values()}


def pair_forwards(ours: Graph, theirs: Graph, pairs: Pairs, expected: Mapping[str, Stored]) -> Pairs:
    """Add renamed tensors that are provably the same: those of an unchanged node on paired inputs."""
    pairs, taken = dict(pairs), {counterpart.name for counterpart in pairs.values()}
    for at, names in enumerate(ours.writes):
        data = [name for name in ours.nodes[at].input if name and not ours.is_constant(name)]
        if not data or not names or any(name not in pairs for name in data):
            continue
        if any(name in pairs or name in ours.outputs for name in names):
            continue
        wanted = [pairs[name].name for name in data]
        for other in _readers(theirs, wanted[0]):
            results = theirs.writes[other]
            if len(results) != len(names) or any(n in taken or n in expected for n in results):
                continue
            if data_inputs(theirs, other, taken) == wanted and unchanged(ours, at, theirs, other):
                for name, result in zip(names, results, strict=True):
                    found = (
                        _see_through(ours, name, theirs, result) if is_float(expected[name].dtype) else None
                    )
                    pairs[name] = found if found and found.name not in taken else Counterpart(result)
                    taken.update((result, pairs[name].name))
                break
    return pairs


def pair_backwards(ours: Graph, theirs: Graph, pairs: Pairs, outputs: Iterable[str]) -> Pairs:
    """Add the inputs of like nodes that write paired tensors. It only narrows a known fault."""
    pairs, taken = dict(pairs), {counterpart.name for counterpart in pairs.values()}
    pending = list(outputs)
    while pending:
        name = pending.pop()
        at, other = ours.producer[name], theirs.producer.get(pairs[name].name)
        if other is None or not _same_operator(ours, at, theirs, other):
            continue
        for mine, their_name in zip(ours.nodes[at].input, theirs.nodes[other].input, strict=True):
            if (
                mine in pairs
                or their_name in taken
                or mine not in ours.producer
                or their_name not in theirs.producer
            ):
                continue
            if not ours.is_constant(mine) and _same_operator(
                ours, ours.producer[mine], theirs, theirs.producer[their_name]
            ):
                pairs[mine] = Counterpart(their_name)
                taken.add(their_name)
                pending.append(mine)
    return pairs


def pair_folded(ours: Graph, theirs: Graph, pairs: Pairs, names: Iterable[str]) -> Pairs:
    """Add computed tensors whose names survive as constants. It only narrows a known fault."""
    taken = {counterpart.name for counterpart in pairs.values()}
    folded = (
        n for n in names if not ours.is_constant(n) and theirs.is_constant(n) and theirs.consumers.get(n)
    )
    return {name: Counterpart(name) for name in folded if name not in taken} | dict(pairs)


def data_inputs(graph: Graph, at: int, paired: Collection[str]) -> list[str]:
    """A node's inputs but for constants, each followed back through conversions to a paired tensor."""
    found = []
    for name in graph.nodes[at].input:
        while (
            name not in paired
            and name in graph.producer
            and graph.ops[graph.producer[name]] in ops.CONVERSIONS
        ):
            name = graph.operand(graph.producer[name], 0)
        if name and not graph.is_constant(name):
            found.append(name)
    return found


def _readers(graph: Graph, name: str) -> list[int]:
    direct = graph.consumers.get(name, [])
    converted = graph.all_writes(at for at in direct if graph.ops[at] in ops.CONVERSIONS)
    return [*direct, *(at for result in converted for at in _readers(graph, result))]


def _same_operator(ours: Graph, at: int, theirs: Graph, other: int) -> bool:
    return ours.ops[at] == theirs.ops[other] and len(ours.nodes[at].input) == len(theirs.nodes[other].input)


def _see_through(ours: Graph, name: str, theirs: Graph, other: str) -> Counterpart | None:
    """Past a quantization that all consumers share, which may also have taken over the work of a Relu."""
    if quant := params_of(theirs, other):
        return Counterpart(other, quant)
    readers = theirs.consumers.get(other, [])
    if not readers or any(theirs.ops[at] != "QuantizeLinear" for at in readers):
        return Counterpart(other)
    if any(ours.ops[at] == "QuantizeLinear" for at in ours.consumers.get(name, ())):
        return Counterpart(other)
    codes = theirs.writes[readers[0]][0]
    decoders = theirs.consumers.get(codes, [])
    if len(readers) == 1 and [theirs.ops[at] for at in decoders] == ["DequantizeLinear"]:
        return Counterpart(theirs.writes[decoders[0]][0])
    if len(readers) == 1 and (quant := params_of(theirs, codes)):
        return Counterpart(codes, quant)
    same = ours.ops[ours.producer[name]] == theirs.ops[theirs.producer[other]]
    return Counterpart(other) if same else None


def _skip_folded_activations(ours: Graph, theirs: Graph, pairs: dict[str, Counterpart]) -> None:
    """Quantizers give the input of a Relu or a Clip the range of its output, and then often drop the node."""
    for name, found in list(pairs.items()):
        readers, maker = ours.consumers.get(name, []), theirs.producer.get(found.name)
        if (
            maker is None
            or name in ours.outputs
            or len(readers) != 1
            or ours.ops[readers[0]] not in ACTIVATIONS
        ):
            continue
        if found.quant or theirs.ops[maker] == "DequantizeLinear" != ours.ops[ours.producer[name]]:
            del pairs[name]
            result = ours.writes[readers[0]][0]
            kept = any(theirs.ops[at] in ACTIVATIONS for at in _readers(theirs, found.name))
            if not kept and result not in ours.outputs:
                pairs.setdefault(result, found)


def _input_params(graph: Graph, name: str) -> QuantParams | None:
    """Where the rewrite takes an input that is already quantized."""
    dtype = CODE_TYPES.get(graph.inputs[name].type.tensor_type.elem_type)
    readers = [
        at for at in graph.consumers.get(name, ()) if graph.ops[at].startswith(("Dequantize", "QLinear"))
    ]
    if dtype is None or not readers or graph.operand(readers[0], 0) != name:
        return None
    return params_at(graph, readers[0], 1, numpy_dtype(dtype))


class GraphAlignment:
    """The two graphs under one pairing."""

    def __init__(self, ours: Graph, theirs: Graph, pairs: Pairs) -> None:
        self.ours = ours
        self.theirs = theirs
        self.pairs = pairs
        self.owners = {counterpart.name: name for name, counterpart in pairs.items()}

    def region(self, outputs: Sequence[str], paired: Collection[str]) -> Region:
        """On both sides, back to the tensors in `paired`."""
        owners = self.owners if paired is self.pairs else {self.pairs[name].name: name for name in paired}
        others = self.theirs.producers_of(self.their_names(outputs), owners)
        read = dict.fromkeys(owners[n] for at in others for n in self.theirs.reads[at] if n in owners)
        return replace(cut_region(self.ours, outputs, paired), others=others, other_inputs=tuple(read))

    def their_names(self, names: Sequence[str]) -> list[str]:
        return [self.pairs[name].name for name in names]

    def replacements(self, region: Region) -> list[str]:
        return [self.theirs.names[at] for at in region.others if self.theirs.ops[at] != "Constant"]

    def namesake(self, region: Region, at: int) -> int | None:
        """The rewrite's node of the same form, where there is no doubt which it is."""
        ours, theirs = self.ours, self.theirs
        candidates = [other for other in region.others if theirs.ops[other] == ours.ops[at]]
        named = [other for other in candidates if theirs.names[other] == ours.names[at]]
        if named or len(candidates) != 1:
            return named[0] if named else None
        return candidates[0] if sum(ours.ops[node] == ours.ops[at] for node in region.nodes) == 1 else None

    def suspects(self, region: Region, cleared: Collection[int]) -> list[int]:
        """The nodes of a faulty region that neither lie in a sound one nor are still there as they were."""
        ours = self.ours
        nodes = [at for at in region.nodes if at not in cleared and ours.ops[at] not in PASS_THROUGH]
        spare, touched = list(region.others), []
        for at in nodes:
            same = next((other for other in spare if self._is_kept(at, other)), None)
            touched.append(at) if same is None else spare.remove(same)
        return ours.on_data(touched) or touched or [region.nodes[-1]]

    def _is_kept(self, at: int, other: int) -> bool:
        ours, theirs = self.ours, self.theirs
        if not alike(ours, at, theirs, other):
            return False
        mine = [name for name in ours.nodes[at].input if name and not ours.is_constant(name)]
        for name, their_name in zip(mine, data_inputs(theirs, other, self.owners), strict=False):
            if name in self.pairs and self.owners.get(their_name) != name:
                return False
            if name not in self.pairs and their_name in self.owners and self._is_bypassed(name, at):
                return False
        return not ours.is_container(at) and unchanged(ours, at, theirs, other)

    def _is_bypassed(self, name: str, reader: int) -> bool:
        """Whether the reader was rewired past this tensor's node, rather than that node being taken out."""
        ours, skipped = self.ours, self.ours.producer.get(name)
        if skipped is None or ours.ops[skipped] in PASS_THROUGH:
            return False
        return name in self.theirs.producer or ours.ops[skipped] == ours.ops[reader]


def changes(ours: Graph, at: int, theirs: Graph, other: int, *, sure: bool = False) -> Iterator[str]:
    """Each attribute and constant in which two nodes of one operator differ by more than rounding.

    With `sure`, only float numbers, since an axis or a shape can be spelled in several ways.
    """
    before, after = _attributes(ours, at), _attributes(theirs, other)
    for name in sorted(before.keys() | after.keys()):
        if sure and not all(name in side and side[name].HasField("f") for side in (before, after)):
            continue
        if not _same(before.get(name), after.get(name)):
            old, new = (_text(side.get(name)) for side in (before, after))
            yield f"The attribute {name} is {new} in the rewrite, and was {old}."
    for name, their_name in zip(ours.nodes[at].input, theirs.nodes[other].input, strict=False):
        if not (ours.is_constant(name) and theirs.is_constant(their_name)):
            continue
        was, now = ours.constant(name), theirs.constant(their_name)
        if sure and not (was.shape == now.shape and is_float(was.dtype.name) and is_float(now.dtype.name)):
            continue
        if change := _constant_change(was, now):
            yield f'The constant "{name}" {change}.'


def alike(ours: Graph, at: int, theirs: Graph, other: int) -> bool:
    """The same operator with constants in the same places, whatever their values."""
    layouts = [
        (graph.ops[node], [graph.is_constant(name) for name in graph.nodes[node].input if name])
        for graph, node in ((ours, at), (theirs, other))
    ]
    return layouts[0] == layouts[1]


def unchanged(ours: Graph, at: int, theirs: Graph, other: int) -> bool:
    return alike(ours, at, theirs, other) and next(changes(ours, at, theirs, other), None) is None


def _attributes(graph: Graph, at: int) -> dict[str, onnx.AttributeProto]:
    """With defaults filled in, since rewriters spell some out and drop others."""
    node = graph.nodes[at]
    found = {} if node.domain else dict(default_attributes(node.op_type, graph.opset))
    for attribute in node.attribute:
        if attribute.type != onnx.AttributeProto.GRAPH:
            found[attribute.name] = attribute
    return found


def _same(before: onnx.AttributeProto | None, after: onnx.AttributeProto | None) -> bool:
    """But for a change of float type."""
    if before is None or after is None:
        return False
    if before.name in ("to", "dtype") and {before.i, after.i} <= FLOAT_TYPES:
        return True
    if not (before.t.data_type and after.t.data_type):
        return bool(onnx.helper.get_attribute_value(before) == onnx.helper.get_attribute_value(after))
    return not _constant_change(*(onnx.numpy_helper.to_array(a.t) for a in (before, after)))


def _text(attribute: onnx.AttributeProto | None) -> str:
    if attribute is None:
        return "not set"
    return attribute_texts(onnx.NodeProto(attribute=[attribute]))[attribute.name]


def _constant_change(before: np.ndarray, after: np.ndarray) -> str | None:
    if before.shape != after.shape:
        return f"has the shape {list(after.shape)} in the rewrite, and had {list(before.shape)}"
    differs = np.asarray(before != after)
    if differs.any() and is_float(before.dtype.name) and is_float(after.dtype.name):
        precision = coarsest([after.dtype.name])
        old, new = (array[differs].astype(np.float64) for array in (before, after))
        floor = SMALLEST_HALF if precision.name == "float16" else 0
        # Whether it is harmless to clamp a huge constant shows only in the node's results.
        with np.errstate(invalid="ignore"):
            clamped = (np.abs(old) > SMALLEST_MASK) & (new * np.sign(old) > SMALLEST_MASK) & bool(floor)
        differs[differs] = ~(np.isclose(new, old, 2 * precision.rounding, floor, equal_nan=True) | clamped)
    if not differs.any():
        return None
    if before.size <= 4:
        return f"is {after!s} in the rewrite, and was {before!s}"
    places = np.nonzero(differs)
    fixed = [str(index[0]) if (index == index[0]).all() else ":" for index in places]
    where = f", all within [{', '.join(fixed)}]" if set(fixed) != {":"} else ""
    return f"differs in {len(places[0]):,} of its {before.size:,} elements{where}"
