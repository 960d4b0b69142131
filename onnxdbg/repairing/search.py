"""Finds, for one problem, the least intrusive equivalent form that the target gets right."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxdbg.graph.model import Model, reads
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.repairing import fresh
from onnxdbg.repairing.facts import Assumption
from onnxdbg.repairing.patch import Patch, patched
from onnxdbg.repairing.problems import Case, Path, Problem, cut_case, lifted
from onnxdbg.repairing.proof import Prover
from onnxdbg.repairing.rules import ORDERED, Place, Rule
from onnxdbg.repairing.rules.folding import fold, settled
from onnxdbg.repairing.rules.table import Level
from onnxdbg.repairing.runs import Runs, Values
from onnxdbg.worker.outcome import WORD
from onnxdbg.worker.target import Target

MOST_TRIALS = 40  # on the target, for one problem
MOST_FOLLOW_UPS = 6  # for one form that failed in a new way
MOST_STEPS = 4  # rules in one edit


@dataclass(frozen=True)
class Symptom:
    """How a model goes wrong on the target."""

    kind: str
    text: str
    nodes: Sequence[str] = ()  # where the target says so


def symptom_of(runs: Runs, case: Case, model: Model, target: Target | None = None) -> Symptom | None:
    """`model` stands in for the case's. With another `target`, nodes may be left to the CPU."""
    outcome = runs.on_target(model, case.feeds, target)
    if failure := outcome.failure:
        return Symptom(failure.kind, failure.message, [failure.node] if failure.node else [])
    if found := runs.difference(case.expected, outcome.values, case.limit):
        return Symptom(found.kind, found.message)
    if outcome.fallback and target is None:
        return Symptom("fallback", "it falls back to the CPU", sorted(outcome.fallback))
    return None


@dataclass(frozen=True)
class _Draft:
    """A form that was tried and failed, from which another rule may go on."""

    patch: Patch
    case: Case
    model: Model
    symptom: Symptom
    before: Symptom
    steps: int


class Search:
    """Tries one rule at a time first. A form that fails in a new way then gets the rules in its turn."""

    def __init__(
        self,
        prover: Prover,
        problem: Problem,
        case: Case,
        scope: tuple[Path, onnx.GraphProto],
        assumed: frozenset[Assumption],
    ) -> None:
        self.runs = prover.runs
        self.prover = prover
        self.problem = problem
        self.case = case
        self.path, self.body = scope
        self.assumed = assumed
        self.tried: list[tuple[Patch, str]] = []  # each with what went wrong
        self.facts = prover.facts
        if self.path:
            values = {**case.feeds, **self._all_values(case, case.model, case.model.proto.graph.node)}
            for container, attribute in self.path:
                self.facts = self.facts.inside(container, attribute, values)
        self._drafts: deque[_Draft] = deque()
        self._trials = 0

    def run(self, culprits: Collection[str], banned: Collection[str], known: str | None) -> Patch | None:
        """`banned` describes edits that did not help before. `known` cured a repeat, so it needs no trial."""
        symptom = Symptom(self.problem.kind, self.problem.message)
        place = self._place(self.case.model, {node.name for node in self.body.node}, culprits, symptom.kind)
        if known and known not in banned:
            repeat = next((patch for patch in self._forms(place) if patch.description == known), None)
            if repeat and (proved := self._prove(repeat)):
                return proved[0]
        forms = (patch for patch in self._forms(place) if patch.description not in banned)
        found = self._first_right(forms, symptom, 1)
        while not found and self._drafts and self._may_go_on:
            draft = self._drafts.popleft()
            longer = (patch for patch in self._follow_ups(draft) if patch.description not in banned)
            found = self._first_right(
                itertools.islice(longer, MOST_FOLLOW_UPS), draft.symptom, draft.steps + 1
            )
        return found

    def proved_forms(self, culprits: Collection[str], rules: Collection[str]) -> Iterator[Patch]:
        """The forms by these rules that hold on the reference. They are not tried on the target."""
        place = self._place(
            self.case.model, {node.name for node in self.body.node}, culprits, self.problem.kind
        )
        results = (self._prove(patch) for patch in self._forms(place) if patch.rule in rules)
        return (proved[0] for proved in results if proved)

    @property
    def _may_go_on(self) -> bool:
        return self._trials < MOST_TRIALS and not self.runs.out_of_time

    def _first_right(self, patches: Iterator[Patch], before: Symptom, steps: int) -> Patch | None:
        for candidate in patches:
            if not self._may_go_on:
                break
            if not (proved := self._prove(candidate)):
                continue
            patch, case, model = proved
            self._trials += 1
            symptom = self._on_target(case, model)
            if symptom is None:
                return patch
            self.tried.append((patch, symptom.text))
            is_stuck = steps > 1 and symptom.text == before.text
            if steps < MOST_STEPS and not is_stuck and symptom.kind not in ("crash", "timeout"):
                self._drafts.append(_Draft(patch, case, model, symptom, before, steps))
        return None

    def _forms(self, place: Place) -> Iterator[Patch]:
        """Forms that assume nothing new come first, and those that grow with the tensors last."""

        def new_assumptions(patch: Patch) -> tuple[bool, bool]:
            new = patch.assumptions - self.assumed
            return any(one.kind == "value" for one in new), bool(new)

        rules = [rule for rule in ORDERED if rule.kinds is None or place.kind in rule.kinds]
        if len(place.culprits) > 1 and not place.alike:  # nodes that are only wrong together are being fused
            rules.sort(key=lambda rule: rule.level != Level.BARRIER)
        for _, stage in itertools.groupby(rules, lambda rule: rule.level == Level.TABULATE):
            yield from sorted(
                (patch for rule in stage for patch in self._built(rule, place)), key=new_assumptions
            )

    def _built(self, rule: Rule, place: Place) -> list[Patch]:
        try:
            return list(rule.patches(place))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # One rule that trips over an unusual node must not cost the user all others.
            self.tried.append((Patch(rule.name, f"The rule {rule.name}.", {}), f"it raised {error!r}"))
            return []

    def _place(
        self,
        model: Model,
        among: Collection[str],
        culprits: Collection[str],
        kind: str,
        *,
        alike: bool = False,
    ) -> Place:
        nodes = [node for node in model.proto.graph.node if node.name in among]
        return Place(self.facts, nodes, [node for node in nodes if node.name in culprits], kind, alike)

    def _prove(self, patch: Patch) -> tuple[Patch, Case, Model] | None:
        """The patch with its own constants folded, its case and that case patched, if the reference accepts it."""
        case = self.case
        if not case.names.issuperset(patch.replaced):
            case = cut_case(self.runs, self.facts, {*case.names, *patch.replaced}, self.problem.sample)
        model, names = self._patched(case, patch), {node.name for node in patch.nodes}
        new = [node for node in model.proto.graph.node if node.name in names]
        values = self._all_values(case, model, new)
        if new and not values:
            self.tried.append((patch, "the reference cannot run it"))
            return None
        self.facts.learn(new, patch.constants.values(), values)
        if constant := settled(self.facts, new, self.assumed | patch.assumptions):
            patch = patch.then(fold(self.facts, constant), named=False)
            model = self._patched(case, patch)
        whole = lifted(self.facts.graph.model.proto.graph, [(self.path, patch)]) if self.path else patch
        if objection := self.prover.objection(whole):
            self.tried.append((patch, objection))
            return None
        return patch, case, model

    def _patched(self, case: Case, patch: Patch) -> Model:
        model = Model(onnx.ModelProto(), case.model.weights)
        model.proto.CopyFrom(case.model.proto)
        graph = model.proto.graph
        lost = {
            name for node in graph.node if node.name in patch.replaced for name in node.output
        } - patch.provided
        folded = patch.constants.keys() - self.facts.graph.outputs.keys()
        _keep(graph.output, {value.name for value in graph.output} - lost - folded)
        model = patched(model, [patch])[0]
        graph = model.proto.graph
        _keep(graph.input, {name for node in graph.node for name in reads(node)})
        if any(one.kind == "shape" for one in patch.assumptions | self.assumed):
            del graph.value_info[:]
            for value in graph.input:
                needs = self.facts.shape_needs.get(value.name)
                fixed = needs is not None and needs <= patch.assumptions | self.assumed
                if fixed and value.name in case.feeds and is_array(case.feeds[value.name]):
                    value.CopyFrom(value_info(value.name, case.feeds[value.name]))
        return model

    def _all_values(self, case: Case, model: Model, nodes: Sequence[onnx.NodeProto]) -> Values:
        return self.runs.on_reference(_exposing(model, nodes), case.feeds).values if nodes else {}

    def _on_target(self, case: Case, model: Model) -> Symptom | None:
        if not model.proto.graph.output:  # all that the case computed is now a constant
            return None
        if symptom := symptom_of(self.runs, case, model):
            return symptom
        if self.problem.kind in ("unsupported", "error", "dtype", "shape", "fallback") or not case.feeds:
            return None
        # Wrong values and crashes depend on the data, so a form can be right once by luck.
        feeds = fresh.varied(case.feeds, self.facts.is_data, fresh.shuffled, self.runs.workspace)
        right = self.runs.on_reference(model, feeds)
        return (
            None
            if right.failure
            else symptom_of(self.runs, Case(model, feeds, right.values, case.limit), model)
        )

    def _follow_ups(self, draft: _Draft) -> Iterator[Patch]:
        own = {node.name for node in draft.patch.nodes}
        among = own | {node.name for node in self.body.node}
        nodes = [node for node in draft.model.proto.graph.node if node.name in among]
        blamed = self._blamed(draft, nodes, [node for node in nodes if node.name in own])
        unchanged = draft.symptom.kind == draft.before.kind and (
            draft.symptom.kind not in ("unsupported", "error")
            or set(WORD.findall(draft.symptom.text)) <= set(WORD.findall(draft.before.text))
        )
        for op in dict.fromkeys(
            node.op_type for node in blamed if not (unchanged and node.name in self.case.names)
        ):
            culprits = {
                node.name for node in nodes if node.op_type == op and (node.name in own or node in blamed)
            }
            place = self._place(draft.model, among, culprits, draft.symptom.kind, alike=True)
            forms = [one for one in self._forms(place) if one.description not in draft.patch.description]
            # Few are tried, so those that do without an operator that the target lacks go first, and barriers last.
            lacking = op if draft.symptom.kind == "unsupported" else None
            forms.sort(
                key=lambda one: (one.rule == "break-fusion", any(n.op_type == lacking for n in one.nodes))
            )
            yield from map(draft.patch.then, forms)

    def _blamed(
        self, draft: _Draft, nodes: list[onnx.NodeProto], new: list[onnx.NodeProto]
    ) -> list[onnx.NodeProto]:
        """The nodes at which a failed form goes wrong, as far as the target tells."""
        symptom = draft.symptom
        if symptom.kind in ("unsupported", "error", "fallback"):
            words = set(WORD.findall(symptom.text))
            named = [node for node in nodes if node.name in symptom.nodes]
            return named or [node for node in new if node.op_type in words] or new
        if len(new) < 2:
            return new
        actual = self.runs.on_target(_exposing(draft.model, new), draft.case.feeds).values
        expected = self._all_values(draft.case, draft.model, new)
        for node in new:
            own = {name: actual[name] for name in node.output if name in actual}
            if self.runs.difference(expected, own, draft.case.limit):
                return [node]
        return []


def _exposing(model: Model, nodes: Sequence[onnx.NodeProto]) -> Model:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    del proto.graph.output[:]
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name
    )
    return Model(proto, model.weights)


def _keep(values: Any, names: Collection[str]) -> None:
    for place in reversed(range(len(values))):
        if values[place].name not in names:
            del values[place]
