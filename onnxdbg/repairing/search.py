"""Finds, for one problem, the least intrusive equivalent form that the target gets right."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import onnx

from onnxdbg.engine.cases import RunnableCase
from onnxdbg.graph.edit import keep_only
from onnxdbg.graph.model import Model, reads
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.inputs.assumptions import Assumption
from onnxdbg.repairing import fresh
from onnxdbg.repairing.interface import freeze
from onnxdbg.repairing.patch import Patch, patched
from onnxdbg.repairing.problems import Problem, Site, cut_case, lifted
from onnxdbg.repairing.proof import Prover
from onnxdbg.repairing.rules import ORDERED, Place, Rule
from onnxdbg.repairing.rules.folding import fold, settled
from onnxdbg.repairing.rules.table import Level
from onnxdbg.repairing.runs import Runs, Values
from onnxdbg.worker.outcome import WORD
from onnxdbg.worker.target import Target

OPENING_RULES = ("inline-function", "inline-if", "unroll")
MOST_TRIALS = 40  # on the target, for one problem and one Limitation
MOST_FOLLOW_UPS = 6  # for one form that failed in a new way
MOST_STEPS = 4  # rules in one edit


@dataclass(frozen=True)
class Defect:
    """How a model goes wrong on the target."""

    kind: str
    text: str
    nodes: Sequence[str] = ()  # where the target says so


def symptom_of(runs: Runs, case: RunnableCase, model: Model, target: Target | None = None) -> Defect | None:
    """`model` stands in for the case's. With another `target`, nodes may be left to the CPU."""
    run = runs.try_case(case, model, target)
    outcome, found = run.outcome, run.mismatch
    if failure := outcome.failure:
        return Defect(failure.kind, failure.message, [failure.node] if failure.node else [])
    if found:
        return Defect(found.kind, found.message)
    if outcome.fallback and target is None:
        return Defect("fallback", "it falls back to the CPU", sorted(outcome.fallback))
    return None


class Limitation(IntEnum):
    """How much an edit narrows the inputs for which the model works. Each is tried in full before the next."""

    NONE = 0
    RANGE = 1  # or a weight that can no longer be overridden
    SIZE = 2
    VALUE = 3


_LIMITATIONS = {"default": Limitation.RANGE, "shape": Limitation.SIZE, "value": Limitation.VALUE}


def limitation(patch: Patch, assumed: frozenset[Assumption]) -> Limitation:
    """What is `assumed` already costs nothing more."""
    least = Limitation.RANGE if patch.ranges else Limitation.NONE
    return max([least, *(_LIMITATIONS[one.kind] for one in patch.assumptions - assumed)])


class _Candidate(NamedTuple):
    """A form to try."""

    patch: Patch
    before: Defect  # of the form that it goes on from
    steps: int


@dataclass(frozen=True)
class _FailedForm:
    """A form that was tried and failed, from which another rule may go on."""

    patch: Patch
    case: RunnableCase
    model: Model
    symptom: Defect
    before: Defect
    steps: int


class FormSearch:
    """Tries one rule at a time first. A form that fails in a new way then gets the rules in its turn."""

    def __init__(
        self,
        prover: Prover,
        problem: Problem,
        case: RunnableCase,
        site: Site,
        assumed: frozenset[Assumption],
        banned: Collection[str] = (),
    ) -> None:
        """`banned` describes edits that did not help these nodes before."""
        self.runs = prover.runs
        self.prover = prover
        self.problem = problem
        self.case = case
        self.path, self.body = site.path, site.body
        self.assumed = assumed
        self.tried: list[tuple[Patch, str]] = []  # each with what went wrong
        self.finished = True  # whether no form was left out for lack of time or trials
        self.facts = prover.facts
        if self.path:
            values = {**case.feeds, **self._all_values(case, case.model, case.model.proto.graph.node)}
            for container, attribute in self.path:
                self.facts = self.facts.inside(container, attribute, values)
        self._banned = banned
        self._start = self._place(
            case.model, {node.name for node in self.body.node}, site.names, problem.kind
        )
        symptom = Defect(problem.kind, problem.message)
        self._queue: deque[Iterator[_Candidate]] = deque(
            [(_Candidate(patch, symptom, 1) for patch in self._forms(self._start))]
        )
        self._postponed: list[_Candidate] = []  # they limit the model more than was allowed so far

    def run(self, allowed: Limitation) -> Patch | None:
        """The first form that is right on the target. A later call may allow more, and goes on from here."""
        self._queue.appendleft(iter(self._postponed))
        self._postponed, trials = [], 0
        while self._queue:
            for candidate in self._queue.popleft():
                if candidate.patch.description in self._banned:
                    continue
                if limitation(candidate.patch, self.assumed) > allowed:
                    self._postponed.append(candidate)
                elif trials >= MOST_TRIALS or self.runs.out_of_time:
                    self.finished = False
                    self._queue.clear()
                elif proved := self._prove(candidate.patch):
                    trials += 1
                    if self._is_right(candidate, *proved):
                        return proved[0]
        return None

    def replay(self, description: str, allowed: Limitation) -> Patch | None:
        """The form that has cured the same fault elsewhere, if it passes the proofs here too."""
        forms = self._forms(self._start)
        for _ in range(MOST_STEPS):
            steps = (
                self._prove(patch)
                for patch in forms
                if description.startswith(patch.description) and limitation(patch, self.assumed) <= allowed
            )
            if not (proved := next(filter(None, steps), None)):
                break
            patch, case, model = proved
            if patch.description == description:
                is_wrong = description in self._banned or self.prover.objection_on_target(
                    patch, case, self.facts
                )
                return None if is_wrong else patch
            forms = (one for one in self._continuations(patch, model) if one.description != patch.description)
        return None

    def opened(self, allowed: Limitation) -> Patch | None:
        """The body of an If, a Loop or a function in its node's place. It is not tried on the target."""
        forms = (patch for patch in self._forms(self._start) if patch.rule in OPENING_RULES)
        results = (self._prove(patch) for patch in forms if limitation(patch, self.assumed) <= allowed)
        return next((proved[0] for proved in results if proved), None)

    def _is_right(self, candidate: _Candidate, patch: Patch, case: RunnableCase, model: Model) -> bool:
        symptom = self._on_target(case, model)
        if symptom is None and (objection := self.prover.objection_on_target(patch, case, self.facts)):
            symptom = Defect("values", objection)
        if symptom is None:
            return True
        self.tried.append((patch, symptom.text))
        is_stuck = candidate.steps > 1 and symptom.text == candidate.before.text
        if candidate.steps < MOST_STEPS and not is_stuck and symptom.kind not in ("crash", "timeout"):
            failed = _FailedForm(patch, case, model, symptom, candidate.before, candidate.steps)
            self._queue.append(self._follow_ups(failed))
        return False

    def _forms(self, place: Place) -> Iterator[Patch]:
        """In the order of the table. Those that grow with the tensors are built only when they are reached."""
        rules = [rule for rule in ORDERED if rule.kinds is None or place.kind in (*rule.kinds, "")]
        if len(place.culprits) > 1 and not place.alike:  # nodes that are only wrong together are being fused
            rules.sort(key=lambda rule: rule.level != Level.BARRIER)
        for rule in rules:
            yield from self._built(rule, place)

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

    def _prove(self, patch: Patch) -> tuple[Patch, RunnableCase, Model] | None:
        """The patch with its own constants folded, its case and that case patched, if the reference accepts it."""
        case = self.case
        if not (held := _names(case)).issuperset(patch.replaced):
            trace = self.facts.traces[self.problem.sample]
            case = cut_case(self.runs, self.facts.graph, trace, {*held, *patch.replaced})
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
        if objection := self.prover.objection(whole) or self.prover.objection_at_edges(
            patch, case, self.facts
        ):
            self.tried.append((patch, objection))
            return None
        return patch, case, model

    def _patched(self, case: RunnableCase, patch: Patch) -> Model:
        model = Model(onnx.ModelProto(), case.model.weights)
        model.proto.CopyFrom(case.model.proto)
        graph = model.proto.graph
        lost = {
            name for node in graph.node if node.name in patch.replaced for name in node.output
        } - patch.provided
        folded = patch.constants.keys() - self.facts.graph.outputs.keys()
        keep_only(graph.output, lambda value: value.name not in lost and value.name not in folded)
        model = patched(model, [patch])[0]
        graph = model.proto.graph
        read = {name for node in graph.node for name in reads(node)}
        keep_only(graph.input, lambda value: value.name in read)
        if any(one.kind == "value" for one in patch.assumptions):
            needs_of = {value.name: self.facts.value_needs.get(value.name) for value in graph.input}
            known = patch.assumptions | self.assumed
            freeze(
                graph,
                {
                    n: case.feeds[n]
                    for n, needs in needs_of.items()
                    if needs and needs <= known and n in case.feeds
                },
            )
        if any(one.kind == "shape" for one in patch.assumptions | self.assumed):
            del graph.value_info[:]
            for value in graph.input:
                needs = self.facts.shape_needs.get(value.name)
                fixed = needs is not None and needs <= patch.assumptions | self.assumed
                if fixed and value.name in case.feeds and is_array(case.feeds[value.name]):
                    value.CopyFrom(value_info(value.name, case.feeds[value.name]))
        return model

    def _all_values(self, case: RunnableCase, model: Model, nodes: Sequence[onnx.NodeProto]) -> Values:
        return self.runs.on_reference(_exposing(model, nodes), case.feeds).values if nodes else {}

    def _on_target(self, case: RunnableCase, model: Model) -> Defect | None:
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
            else symptom_of(self.runs, RunnableCase(model, feeds, right.values, case.limit), model)
        )

    def _follow_ups(self, failed: _FailedForm) -> Iterator[_Candidate]:
        own = {node.name for node in failed.patch.nodes}
        among = own | {node.name for node in self.body.node}
        nodes = [node for node in failed.model.proto.graph.node if node.name in among]
        blamed = self._blamed(failed, nodes, [node for node in nodes if node.name in own])
        unchanged = failed.symptom.kind == failed.before.kind and (
            failed.symptom.kind not in ("unsupported", "error")
            or set(WORD.findall(failed.symptom.text)) <= set(WORD.findall(failed.before.text))
        )
        offered: Counter[Limitation] = Counter()
        for op in dict.fromkeys(
            node.op_type for node in blamed if not (unchanged and node.name in _names(self.case))
        ):
            culprits = {
                node.name for node in nodes if node.op_type == op and (node.name in own or node in blamed)
            }
            place = self._place(failed.model, among, culprits, failed.symptom.kind, alike=True)
            forms = [one for one in self._forms(place) if one.description not in failed.patch.description]
            # Few are tried, so those that do without an operator that the target lacks go first, and barriers last.
            lacking = op if failed.symptom.kind == "unsupported" else None
            forms.sort(
                key=lambda one: (one.rule == "break-fusion", any(n.op_type == lacking for n in one.nodes))
            )
            for patch in map(failed.patch.then, forms):
                offered[level := limitation(patch, self.assumed)] += 1
                if offered[level] <= MOST_FOLLOW_UPS:
                    yield _Candidate(patch, failed.symptom, failed.steps + 1)

    def _continuations(self, patch: Patch, model: Model) -> Iterator[Patch]:
        """The patch with a further rule for the new nodes of one operator."""
        among = {node.name for node in (*patch.nodes, *self.body.node)}
        for op in dict.fromkeys(node.op_type for node in patch.nodes):
            culprits = {node.name for node in patch.nodes if node.op_type == op}
            yield from map(patch.then, self._forms(self._place(model, among, culprits, "", alike=True)))

    def _blamed(
        self, failed: _FailedForm, nodes: list[onnx.NodeProto], new: list[onnx.NodeProto]
    ) -> list[onnx.NodeProto]:
        """The nodes at which a failed form goes wrong, as far as the target tells."""
        symptom = failed.symptom
        if symptom.kind in ("unsupported", "error", "fallback"):
            words = set(WORD.findall(symptom.text))
            named = [node for node in nodes if node.name in symptom.nodes]
            return named or [node for node in new if node.op_type in words] or new
        if len(new) < 2:
            return new
        actual = self.runs.on_target(_exposing(failed.model, new), failed.case.feeds).values
        expected = self._all_values(failed.case, failed.model, new)
        for node in new:
            own = {name: actual[name] for name in node.output if name in actual}
            if replace(failed.case, expected=expected).judge(own, self.runs.workspace):
                return [node]
        return []


def _names(case: RunnableCase) -> set[str]:
    return {node.name for node in case.model.proto.graph.node}


def _exposing(model: Model, nodes: Sequence[onnx.NodeProto]) -> Model:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    del proto.graph.output[:]
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name
    )
    return Model(proto, model.weights)
