"""What a front end found out about one graph. This is the only place that makes a Step or a Finding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from onnxdbg.base.records import Case, Finding, Step, Tensor
from onnxdbg.base.status import FAILURES, SEVERITY, Verdict
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.graph.bodies import bodies
from onnxdbg.graph.describe import attribute_texts, input_names
from onnxdbg.graph.index import Graph
from onnxdbg.worker.outcome import WORD, Failure

STAGES = {"import": "The import", "compile": "Compiling", "codegen": "Compiling", "run": "Running"}


class NodeResult:
    """One node's decision and tensors, which may still change until they become its Step."""

    def __init__(self, node: onnx.NodeProto, decision: Decision, *, ran: bool = True) -> None:
        self.name, self.op_type = node.name, node.op_type
        self.inputs, self.attributes = input_names(node), attribute_texts(node)
        self.outputs = [Tensor(name) for name in node.output if name]
        self.operands: list[Tensor] = []  # what it read, where the other steps do not show that
        self.decision = decision
        self.ran = ran  # False in a branch that was not taken
        self.fallback = False  # the user's own run left it to the CPU
        self.placement: str | None = None
        self.lowered: str | None = None
        self.iteration: int | None = None
        self.replaced_by: list[str] = []

    @property
    def verdict(self) -> Verdict:
        return self.decision.verdict

    @property
    def reason(self) -> Reason:
        return self.decision.reason

    def step(self) -> Step:
        shared = ("outputs", "placement", "lowered", "inputs", "attributes", "iteration", "replaced_by")
        same = {name: getattr(self, name) for name in shared}
        reason = str(self.decision)
        return Step(
            self.name,
            self.op_type,
            self.verdict,
            reason,
            ran=self.ran,
            fallback=self.fallback,
            operands=self.operands,
            **same,
        )


def make_finding(
    culprits: Sequence[tuple[str, str]],
    kind: str,
    tensor: str | None,
    facts: Sequence[str],
    repeat_key: str = "",
    case: Callable[[], Case] | None = None,
) -> Finding:
    """`culprits` holds each node's name and operator. The first of `facts` must stand alone."""
    names, ops = [name for name, _ in culprits], [op for _, op in culprits]
    return Finding(names, ops, kind, tensor, "\n".join(facts), repeat_key=repeat_key, make_case=case)


def describe_failure(failure: Failure, subject: str = "The target") -> str:
    return f"{STAGES.get(failure.stage or '', subject)} fails: {failure.message}"


@dataclass
class GraphResult:
    """What is known of one graph on one sample, or on several merged."""

    nodes: list[NodeResult]
    findings: list[Finding]
    outputs: list[Tensor]
    outputs_explained: bool
    inputs: list[Tensor] = field(default_factory=list)
    case_of: Callable[[str], Callable[[], Case] | None] = lambda node: None  # that node alone
    outputs_note: str = ""  # with no finding: how far the final outputs differ, and the measured cause
    help: list[str] = field(default_factory=list)  # what the adapter had to do for the untouched run
    rounded_error: float = 0.0  # from the reference, of the outputs that were compared without its rounding


def uniform(graph: Graph, body: onnx.GraphProto, decision: Decision, *, ran: bool = True) -> GraphResult:
    """One decision for every node of `body`, which is the graph's own or one inside it."""

    def results(holder: onnx.GraphProto, path: str) -> Iterator[NodeResult]:
        for node in holder.node:
            result = NodeResult(node, decision, ran=ran)
            result.name = path + result.name
            result.outputs = [Tensor(path + tensor.name) for tensor in result.outputs]
            yield result
            for inner_path, inner in bodies(graph, node).items():
                yield from results(inner, path + inner_path)

    return GraphResult(list(results(body, "")), [], [], outputs_explained=True)


def merge(each: Sequence[GraphResult]) -> GraphResult:
    """Merge the results of several samples, or of a loop's iterations.

    Tensors come from the first result that has a finding, but each node keeps its worst verdict. A node
    whose neighbours come from another result gets what it really read as its operands.
    """
    shown = next((one for one in each if one.findings), each[0])
    chosen = {node.name: (node, shown) for node in shown.nodes}
    findings: dict[tuple[str, ...], Finding] = {}
    for one in each:
        chosen |= {n.name: (n, one) for n in one.nodes if _severity(n) > _severity(chosen[n.name][0])}
        for finding in one.findings:
            findings.setdefault(_identity(finding), finding)
    nodes = {name: node for name, (node, _) in chosen.items()}
    merged = _tensors(shown.inputs, nodes.values())
    own = {id(one): _tensors(one.inputs, one.nodes) for one in each} if len(each) > 1 else {id(shown): merged}
    for node, one in chosen.values():
        held = {tensor.name for tensor in node.operands}
        read = (own[id(one)].get(name) for name in dict.fromkeys(node.inputs) if name not in held)
        node.operands += [tensor for tensor in read if tensor and tensor is not merged.get(tensor.name)]
    explained = all(one.outputs_explained for one in each)
    return GraphResult(list(nodes.values()), list(findings.values()), shown.outputs, explained, shown.inputs)


def _tensors(inputs: Iterable[Tensor], nodes: Iterable[NodeResult]) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in (*inputs, *(t for node in nodes for t in node.outputs))}


def _identity(finding: Finding) -> tuple[str, ...]:
    """One node, and the model as a whole, can fail in several ways."""
    if finding.kind in FAILURES:
        return finding.kind, *finding.nodes, finding.repeat_key or " ".join(WORD.findall(finding.message))
    return finding.kind, *(finding.nodes or [str(finding.tensor)])


def blamed_nodes(each: Sequence[GraphResult]) -> set[str]:
    return {node for one in each for finding in one.findings for node in finding.nodes}


def _severity(node: NodeResult) -> int:
    return SEVERITY.index(node.verdict) if node.ran and node.reason is not Reason.KNOWN_CULPRIT else -1
