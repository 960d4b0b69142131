"""A finished search of a rewrite as a decision for each node of the original, and findings with their cases."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

import onnx

from onnxdbg.base.records import Case, Finding, Limit, Tensor
from onnxdbg.base.store import Stored
from onnxdbg.base.thresholds import FAR_APART, OTHER_ERROR_FACTOR
from onnxdbg.engine.cases import RunnableCase, case_maker, with_weights
from onnxdbg.engine.final_outputs import describe_distance
from onnxdbg.engine.reasons import Decision, Reason
from onnxdbg.engine.results import GraphResult, make_finding
from onnxdbg.engine.subgraphs import SubgraphRun
from onnxdbg.graph import ops
from onnxdbg.graph.cut import Cutter
from onnxdbg.graph.edit import Editor, keep_only, rename
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model
from onnxdbg.graph.types import element_type, is_array, value_info
from onnxdbg.measure.compare import mismatch
from onnxdbg.search.regions import RegionFault
from onnxdbg.search.regions.cut import Region
from onnxdbg.search.regions.results import RegionResults
from onnxdbg.search.rewrite.judge import RewriteCheck
from onnxdbg.search.rewrite.quant_params import QuantParams
from onnxdbg.search.rewrite.search import RewriteSearch
from onnxdbg.targets import ORT
from onnxdbg.tolerance.groups import Criteria, unexplained
from onnxdbg.worker.runner import OutOfTimeError


class RewriteResults(RegionResults[RewriteSearch]):
    """Steps and findings name the original's nodes, and their `replaced_by` those of the rewrite."""

    unplaced = Reason.REWRITE_FAILS()

    def __init__(self, search: RewriteSearch) -> None:
        super().__init__(search)
        self.runner, self.alignment = search.runner, search.alignment

    def graph_result(self) -> GraphResult:
        result = replace(super().graph_result(), case_of=self._case_of, help=list(self.search.untouched.help))
        for at, node in enumerate(result.nodes):
            if region := self.region_of(at):
                node.replaced_by, node.fallback = (
                    self._replaced_by(at, region),
                    node.reason is Reason.FELL_BACK,
                )
        return result

    def final_output(self, name: str) -> Tensor:
        return self.final(name, self._final_value(name))

    def final(self, name: str, value: Stored | None, run: str = "untouched") -> Tensor:
        """A value of the rewrite against the reference's, shown in the type that the rewrite gave it."""
        if value is None or name not in self.alignment.pairs:
            return self.runner.trace.uncompared(name)
        return self._as_given(self.search.against_reference(name, value, run), value)

    def _as_given(self, tensor: Tensor, value: Stored) -> Tensor:
        if self.alignment.pairs[tensor.name].quant:  # codes say nothing to a reader
            return tensor
        return replace(
            tensor, actual_dtype=value.dtype, actual_source=self.runner.session.workspace.keep(value)
        )

    def _final_value(self, name: str) -> Stored | None:
        other, runner = self.alignment.pairs.get(name), self.runner
        if other is None or other.name not in self.search.untouched.values:
            return None
        pinned = runner.seen.get(other.name) if runner.theirs.random else None
        return pinned or self.search.untouched.values[other.name]

    def decide(self, at: int, region: Region, source: str | None) -> Decision:
        decision = super().decide(at, region, source)
        beside = decision.reason is Reason.BESIDE_CULPRIT
        if at not in self.blamed and (beside or self.search.check(region).passed) and self._fell_back(region):
            return Reason.FELL_BACK()
        # What a faulty region's finding does not name is still there as it was.
        if beside and source and any(map(self.differs, region.outputs)):
            return Reason.INPUT_DIFFERS(source)
        return decision

    def _fell_back(self, region: Region) -> bool:
        theirs, fallback = self.runner.theirs, self.search.untouched.fallback
        working = (theirs.names[at] for at in region.others if theirs.ops[at] not in ops.CONVERSIONS)
        return self.runner.worker is not self.runner.session.reference and not fallback.isdisjoint(working)

    def _replaced_by(self, at: int, region: Region) -> list[str]:
        ours, theirs = self.graph, self.runner.theirs
        namesake = theirs.position.get(ours.names[at])
        if (
            ours.main_nodes(region.nodes) != [at]
            and namesake in region.others
            and theirs.ops[namesake] == ours.ops[at]
        ):
            return [ours.names[at]]
        return self.alignment.replacements(region)

    def tensor(self, name: str, region: Region | None, blamed: bool = False) -> Tensor:
        tensor = super().tensor(name, region, blamed)
        if region and tensor.run == "isolated":
            return self._as_given(tensor, self.search.check(region).raw[name])
        seen = tensor.run and self.runner.seen[self.alignment.pairs[name].name]
        return self._as_given(tensor, seen) if seen else tensor

    def finding(self, fault: RegionFault) -> Finding:
        check, culprits, shown = fault.check, self.graph.named(fault.nodes), fault.regions[:1]
        key = f"{check.kind} {[op for _, op in culprits]} {fault.facts[2:]}" if fault.facts[2:] else ""
        case = _case(self.search, shown[0], cast(RewriteCheck, check)) if shown else None
        finding = make_finding(culprits, check.kind, check.tensor, fault.facts, key, case)
        replaced_by = [name for region in shown for name in self.alignment.replacements(region)]
        return replace(finding, replaced_by=replaced_by)

    def _case_of(self, node: str) -> Callable[[], Case] | None:
        for region in self.regions_of.get(self.graph.position.get(node, -1), ()):
            return _case(self.search, region, self.search.check(region))
        return None

    def outputs_explained(self) -> bool:
        search, runner, session = self.search, self.runner, self.runner.session
        if missing := [
            n for n in self.graph.outputs if runner.rewrite.name_of(n) not in runner.theirs.outputs
        ]:
            session.note(
                f'The rewrite has no output "{missing[0]}", so that was not compared. If it was renamed, '
                f'say so: names={{"{missing[0]}": "new name"}}, or --names in a shell.'
            )
            return False
        values = {
            name: self._final_value(name) for name in self.graph.outputs if name in self.alignment.pairs
        }
        decoded = {
            n: runner.decoded(n, self.alignment.pairs[n], v) for n, v in values.items() if v is not None
        }
        if self.faults or len(decoded) < len(values):
            return bool(self.faults)
        checks = [search.check(region) for region in search.regions]
        found = mismatch(*(search.against_reference(n, v, "") for n, v in values.items() if v is not None))
        if (
            found
            and any(j.verdict == "tolerated" or j.lossy for j in checks)
            and found.tensor.name in self.graph.producer
        ):
            if found.kind == "shape":
                session.note(
                    f'The rounding of the rewrite changes the shape of "{found.tensor.name}". {found.message}'
                )
            return found.kind in ("values", "shape")
        if found and found.tensor.name in self.graph.producer:
            nodes = tuple(
                at for at in self.graph.producers_of(self.graph.outputs) if at not in self.graph.random
            )
            found = unexplained(
                SubgraphRun.of(runner.trace, nodes, decoded),
                Criteria(any_draw=True),
            )
        if found:
            session.note(f'"{found.tensor.name}" differs, and no region explains it. {found.message}')
        return found is None


def outputs_note(search: RewriteSearch, result: GraphResult) -> str:
    """How far they differ, and why."""
    if not mismatch(*result.outputs):
        return ""
    checks = [search.check(region) for region in search.regions]
    allowed = [
        (check, region)
        for check, region in zip(checks, search.regions, strict=True)
        if check.verdict == "tolerated"
    ]
    cause = "Each region is right on the inputs that it gets."
    if any(check.lossy for check in checks):
        cause = "The rewrite gives up precision, and no region loses more than its types and scales explain."
    elif allowed:
        check, region = max(allowed, key=lambda pair: pair[0].error)
        where = search.runner.ours.label(region.nodes[-1])
        cause = f"The largest own error is tolerated, at {where}: {check.decision}."
    return f"{describe_distance(result.outputs)} {cause}"


def note_error_on_this_cpu(search: RewriteSearch) -> None:
    """The reference computes what the rewrite says. onnxruntime, as people run it, may saturate or skip roundings."""
    runner, session, pairs = search.runner, search.session, search.alignment.pairs
    lossy = any(search.check(region).lossy for region in search.regions)
    if not lossy or runner.theirs.random or not isinstance(session.reference.target, ORT):
        return

    def error(values: Mapping[str, Stored]) -> float:
        names = [name for name in runner.ours.outputs if name in pairs and pairs[name].name in values]
        errors = (search.against_reference(name, values[pairs[name].name], "").error for name in names)
        return max((math.inf if error is None else error for error in errors), default=math.nan)

    plain = session.runner(ORT(python=session.reference.target.python), session.timeout)
    plain.deadline = session.deadline
    with contextlib.suppress(OutOfTimeError):
        here, shown = (
            error(plain.run(runner.theirs.model, runner.feeds(pairs)).values),
            error(search.untouched.values),
        )
        if max(here, shown) > max(FAR_APART[0], OTHER_ERROR_FACTOR * min(here, shown)) and not math.isnan(
            here
        ):
            session.note(
                f"onnxruntime on this CPU gives the rewrite an error of {here:.2g}, not the {shown:.2g} shown here. "
                'That is the error of the rewrite computed exactly as written. The target "ort" shows where they part.'
            )


def _case(search: RewriteSearch, region: Region, check: RewriteCheck) -> Callable[[], Case]:
    """Both sides of the region. It is built on demand, since it copies weights, and holds no worker."""
    runner, alignment = search.runner, search.alignment
    expected, pairs, dangling = runner.trace.expected, alignment.pairs, runner.rewrite.dangling
    fed = {name: runner.fed(name, pairs[name]) for name in region.other_inputs}
    unpaired = [
        name for at in region.nodes for name in alignment.ours.reads[at] if name in runner.trace.feeds
    ]
    inputs = {name: expected[name] for name in (*region.inputs, *region.other_inputs, *unpaired)}
    outputs = {name: expected[name] for name in region.outputs}
    limit = check.limit if check.own else runner.trace.limit(region.nodes)
    if check.lossy and runner.session.tolerance is None:
        # A script cannot tell what the scales explain, so it draws the line at half of the error seen.
        limit = Limit(min(check.error, 1) / 2, float("inf"))
    converted_back = {name for name in check.raw if check.raw[name] is not check.actual[name]}

    def build() -> tuple[RunnableCase, onnx.ModelProto]:
        model = _subgraph(alignment.ours, region.nodes, inputs)
        converted = _subgraph(
            alignment.theirs, region.others, {pairs[name].name: value for name, value in fed.items()}
        )
        body = converted.graph
        keep_only(body.initializer, lambda tensor: tensor.name not in dangling)
        changed = {name for name, value in fed.items() if value.dtype != inputs[name].dtype} | converted_back
        inner = {name: f"{name}_converted" if name in changed else name for name in (*fed, *outputs)}
        names = {name: f"{name}_rewritten" for name in (*inputs, *outputs)}
        rename(body, names | {pairs[name].name: new for name, new in inner.items()})
        nodes = onnx.GraphProto(node=body.node).node
        del body.node[:]
        edit = Editor(body, [*names, *(name for node in nodes for name in (node.name, *node.output))])
        for name in (name for name in fed if name in changed):
            _convert(edit, name, inner[name], fed[name].dtype, pairs[name].quant, "QuantizeLinear")
        body.node.extend(nodes)
        for name in (name for name in outputs if name in changed):
            _convert(edit, inner[name], name, outputs[name].dtype, pairs[name].quant, "DequantizeLinear")
        for proto in (model, converted):
            _declare(proto.graph, inputs, outputs)
        for output in body.output:  # a wrong type or rank is the fault to show, and must not be refused
            if check.kind in ("dtype", "shape"):
                value = check.actual[output.name]
                output.CopyFrom(value_info(output.name, value, [None] * len(value.shape)))
        return RunnableCase(Model(model), inputs, outputs, limit), converted

    make, timeout = case_maker(runner.worker, build), runner.session.timeout
    return lambda: replace(make(), timeout=timeout)


def _subgraph(graph: Graph, nodes: tuple[int, ...], inputs: Mapping[str, Stored]) -> onnx.ModelProto:
    proto = with_weights(Cutter(graph, inputs).cut(nodes, [], static=True).model)
    keep_only(proto.graph.initializer, lambda tensor: tensor.name not in inputs)
    return proto


def _declare(body: onnx.GraphProto, inputs: Mapping[str, Stored], outputs: Mapping[str, Stored]) -> None:
    del body.input[:]
    body.input.extend(value_info(name, value) for name, value in inputs.items())
    for name, value in outputs.items():
        body.output.append(value_info(name, value, [None] * len(value.shape) if is_array(value) else None))


def _convert(
    edit: Editor, source: str, result: str, dtype: str, quant: QuantParams | None, coding: str
) -> None:
    if quant:
        axis = quant.axis if quant.scale.size > 1 else None
        edit.add(
            coding, source, edit.constant(quant.scale), edit.constant(quant.zero), output=result, axis=axis
        )
    elif not dtype.startswith("sequence"):
        # Next to a Cast, onnxruntime would keep float32 throughout, and neither round nor overflow.
        cast = edit.add("Cast", edit.add("Identity", source), to=element_type(dtype))
        edit.add("Identity", cast, output=result)
