"""Which tensor of the rewrite holds the value of which tensor of the original, and the nodes between."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxdbg.base.store import Stored, numpy_dtype
from onnxdbg.graph import ops
from onnxdbg.graph.index import Graph
from onnxdbg.measure.precision import is_float
from onnxdbg.search.regions.cut import Region, cut_region
from onnxdbg.search.rewrite.load import Rewrite
from onnxdbg.search.rewrite.nodes import alike, is_constant, operand, unchanged
from onnxdbg.search.rewrite.quant_params import QuantParams, params_at, params_of

CODES_SUFFIX = "_quantized"  # how onnxruntime's quantizer names the codes of a tensor
ACTIVATIONS = ("Relu", "Clip")
CODE_TYPES = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16"}
PASS_THROUGH = ("Constant", "Identity", "Dropout")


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
        elif is_constant(ours, name):
            continue
        elif other in live and not is_constant(theirs, other):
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
        data = [name for name in ours.nodes[at].input if name and not is_constant(ours, name)]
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
            if not is_constant(ours, mine) and _same_operator(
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
        n for n in names if not is_constant(ours, n) and is_constant(theirs, n) and theirs.consumers.get(n)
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
            name = operand(graph, graph.producer[name], 0)
        if name and not is_constant(graph, name):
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
    if dtype is None or not readers or operand(graph, readers[0], 0) != name:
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
        mine = [name for name in ours.nodes[at].input if name and not is_constant(ours, name)]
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
