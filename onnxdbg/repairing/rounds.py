"""One round of a repair: an edit or an option for each problem of the last check, applied together."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import onnx

from onnxdbg.graph.model import Model
from onnxdbg.graph.types import is_array, value_info
from onnxdbg.repairing.builder import NotApplicableError
from onnxdbg.repairing.facts import NOTHING, Assumption, Facts
from onnxdbg.repairing.options import Setting, settings
from onnxdbg.repairing.patch import Patch, patched
from onnxdbg.repairing.problems import Case, Path, Problem, cut_case, finding_case, lifted, locate
from onnxdbg.repairing.proof import Prover
from onnxdbg.repairing.result import Attempt, Edit
from onnxdbg.repairing.rules.folding import fold, settled
from onnxdbg.repairing.rules.whole_model import DROP_VALUE_INFO, ModelRule, other_opsets
from onnxdbg.repairing.runs import Runs
from onnxdbg.repairing.search import Search, symptom_of

MOST_EDITS = 4  # of one of the user's nodes
OPENING_RULES = ("inline-function", "inline-if", "unroll")
FOLDED_ALL = "Replaces all arithmetic on the fixed sizes with its values."


@dataclass
class History:
    """What the rounds so far have done and learnt."""

    edits: list[Edit] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)
    assumed: frozenset[Assumption] = NOTHING
    attempts: dict[tuple[str, ...], list[Attempt]] = field(
        default_factory=dict
    )  # for problems without a cure
    hopeless: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)
    applied: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # descriptions, by node
    corrected: set[tuple[str, str]] = field(
        default_factory=set
    )  # (node, kind) of faults that an edit makes up for
    origin: dict[str, str] = field(default_factory=dict)  # the user's node that a new one stands for

    @property
    def left_to_cpu(self) -> list[str]:
        return sorted({op for setting in self.settings for op in setting.left_to_cpu})

    def original(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self.origin.get(name, name) for name in names))


class Round:
    """`solve` each problem, then take the `result`."""

    def __init__(self, runs: Runs, facts: Facts, history: History) -> None:
        self.runs = runs
        self.facts = facts
        self.graph = facts.graph
        self.history = history
        self.prover = Prover(runs, facts)
        self.patches: list[tuple[Path, Patch]] = []
        self.model_rules: list[tuple[ModelRule, list[str]]] = []
        self.has_option = False
        self._cures: dict[str, str] = {}  # descriptions, by the key of the problem
        self._failed: set[str] = set()

    @property
    def has_changes(self) -> bool:
        return bool(self.patches or self.model_rules or self.has_option)

    def solve(self, problem: Problem) -> None:
        if (problem.key, problem.nodes) in self.history.hopeless:
            return
        places = [place for name in problem.nodes if (place := locate(self.graph.model.proto.graph, name))]
        path, body = places[0][:2] if places else ((), self.graph.model.proto.graph)
        culprits = [name for _, _, name in places]
        # What a change of the whole model or of these nodes leaves of the problem, the next check tells.
        if self.model_rules or self.has_option or self._is_taken(path, culprits):
            return
        attempts: list[Attempt] = []
        if problem.key in self._failed or not self._cure(problem, path, body, culprits, attempts):
            if problem.key not in self._failed:
                self.history.attempts[tuple(self.history.original(problem.nodes))] = attempts
            self._failed.add(problem.key)
            self.history.hopeless.add((problem.key, problem.nodes))

    def fold_everything(self) -> bool:
        """Fold all that the assumptions so far fix, in place of the round's single folds. Whether that is more."""
        others = [(path, patch) for path, patch in self.patches if path or patch.rule != "fold"]
        taken = {path[0][0] if path else name for path, patch in others for name in patch.replaced}
        single = {name for path, patch in self.patches if not path for name in patch.replaced} - taken
        nodes = {
            node.name
            for node in settled(self.facts, self.graph.nodes, self.history.assumed)
            if node.op_type != "Constant"
        }
        if nodes - taken <= single:
            return False
        patch = fold(
            self.facts, (n for n in self.graph.nodes if n.name in (nodes | single) - taken), FOLDED_ALL
        )
        if self.prover.objection(patch):
            return False
        self.patches = [((), patch), *others]
        return True

    def result(self) -> tuple[Model, list[Edit]]:
        inner = sorted((item for item in self.patches if item[0]), key=lambda item: item[0][0][0])
        source = self.graph.model.proto.graph
        whole = [
            lifted(source, list(group)) for _, group in itertools.groupby(inner, lambda item: item[0][0][0])
        ]
        model, dropped = patched(
            self.graph.model, [*whole, *(patch for path, patch in self.patches if not path)]
        )
        _declare_sizes(model.proto.graph, self.facts, self.history.assumed)
        edits = [self._edit(path, patch, dropped) for path, patch in self.patches]
        for rule, culprits in self.model_rules:
            before, model = model, rule.change(model)
            after = {node.name: node for node in model.proto.graph.node}
            changed = [
                n.name
                for n in before.proto.graph.node
                if n.name not in after or n.input != after[n.name].input
            ]
            edits.append(Edit(self.history.original([*culprits, *changed]), rule.name, rule.description))
        return model, edits

    def _cure(
        self,
        problem: Problem,
        path: Path,
        body: onnx.GraphProto,
        culprits: list[str],
        attempts: list[Attempt],
    ) -> bool:
        case = self._case(problem, path, culprits)
        if problem.kind == "accuracy":
            return self._try_options(problem, None, [], attempts)
        edits = [self.history.applied[name] for name in self.history.original(problem.nodes)]
        if case is None or any(len(earlier) >= MOST_EDITS for earlier in edits):
            return False
        # Any form passes on a case that does not show the fault. The case of a new finding has just shown it.
        is_new = problem.finding and problem.finding.make_case and not any(edits)
        if not is_new and not symptom_of(self.runs, case, case.model):
            return False
        ops = list(dict.fromkeys(node.op_type for node in body.node if node.name in culprits))
        is_refusal = problem.kind in ("error", "unsupported", "shape", "dtype")
        if (
            is_refusal
            and problem.key not in self._cures
            and self._try_model_rules([DROP_VALUE_INFO], problem, case, attempts)
        ):
            return True
        if culprits and self._try_forms(problem, case, (path, body), culprits, attempts):
            return True
        if path and self._open(problem, path[0][0]):
            return True
        newest = self.runs.runner(self.runs.reference).facts.get("max_opset") or self.graph.opset
        return self._try_model_rules(other_opsets(self.graph, ops, newest), problem, case, attempts) or (
            self._try_options(problem, case, ops, attempts)
        )

    def _case(self, problem: Problem, path: Path, culprits: list[str]) -> Case | None:
        in_function = not path and culprits != list(problem.nodes)
        case = None if in_function else finding_case(self.runs, problem.finding)
        if case or path or problem.kind == "accuracy":
            return case
        return cut_case(self.runs, self.facts, culprits or self.graph.names, problem.sample)

    def _try_forms(
        self,
        problem: Problem,
        case: Case,
        scope: tuple[Path, onnx.GraphProto],
        culprits: list[str],
        attempts: list[Attempt],
    ) -> bool:
        search = Search(self.prover, problem, case, scope, self.history.assumed)
        banned = {one for name in self.history.original(problem.nodes) for one in self.history.applied[name]}
        patch = search.run(culprits, banned, self._cures.get(problem.key))
        attempts += [Attempt(tried.rule, tried.description, outcome) for tried, outcome in search.tried]
        if (
            patch is None
            and self.graph.function(self.graph.nodes[self.graph.position.get(culprits[0], 0)])
            and not scope[0]
        ):
            return self._open(problem, culprits[0])
        if patch is not None:
            self._cures[problem.key] = patch.description
            self._take(scope[0], patch, problem)
        return patch is not None

    def _open(self, problem: Problem, container: str) -> bool:
        """Put a body in its node's place, so that the next round can work on its nodes with all that is known."""
        case = cut_case(self.runs, self.facts, [container], problem.sample)
        search = Search(self.prover, problem, case, ((), self.graph.model.proto.graph), self.history.assumed)
        patch = next(search.proved_forms([container], OPENING_RULES), None)
        if patch is not None:
            self.patches = [
                (path, other) for path, other in self.patches if not path or path[0][0] != container
            ]
            self._take((), patch, problem)
        return patch is not None

    def _try_model_rules(
        self, rules: Iterable[ModelRule], problem: Problem, case: Case, attempts: list[Attempt]
    ) -> bool:
        for rule in rules:
            if self.runs.out_of_time or rule.description in self.history.applied[""]:
                continue
            try:
                symptom = symptom_of(self.runs, case, rule.change(case.model))
                objection = (
                    symptom.text if symptom else self.prover.objection_to_model(rule.change(self.graph.model))
                )
            except NotApplicableError:
                continue
            if objection is None:
                self.history.applied[""].add(rule.description)
                self.model_rules.append((rule, list(problem.nodes)))
                return True
            attempts.append(Attempt(rule.name, rule.description, objection))
        return False

    def _try_options(
        self, problem: Problem, case: Case | None, ops: Sequence[str], attempts: list[Attempt]
    ) -> bool:
        """Without a case, only the next check can tell."""
        runs = self.runs
        precision = runs.runner(runs.target).info.precision
        for setting in settings(runs.target, precision, problem, ops, self.history.left_to_cpu):
            if runs.out_of_time or setting.options in (earlier.options for earlier in self.history.settings):
                continue
            symptom = symptom_of(runs, case, case.model, setting.target) if case else None
            if symptom is None:
                self.history.settings.append(setting)
                runs.target, self.has_option = setting.target, True
                return True
            attempts.append(Attempt("option", f"Runs the target with {setting.options}.", symptom.text))
        return False

    def _is_taken(self, path: Path, names: Iterable[str]) -> bool:
        """Whether a patch of this round replaces one of these nodes, or a node on the way to or inside them."""
        ways = {(*path, (name, ""))[: depth + 1] for name in names for depth in range(len(path) + 1)}
        ours = {(*way[:-1], way[-1][0]) for way in ways}
        for other, patch in self.patches:
            if any((*other, name) in ours for name in patch.replaced):
                return True
            if other[: len(path)] == path and len(other) > len(path) and other[len(path)][0] in names:
                return True
        return False

    def _take(self, path: Path, patch: Patch, problem: Problem) -> None:
        if not patch.nodes:  # two folds may share nodes
            free = {name: nodes for name, nodes in patch.replaced.items() if not self._is_taken(path, [name])}
            outputs = {name for node in self.graph.nodes if node.name in free for name in node.output}
            constants = {name: value for name, value in patch.constants.items() if path or name in outputs}
            if patch.replaced and not free:
                return
            patch = replace(patch, replaced=free, constants=constants)
        elif self._is_taken(path, list(patch.replaced)):
            return
        self.patches.append((path, patch))
        self.history.assumed |= patch.assumptions
        self.history.corrected |= {(_prefix(path) + name, kind) for name, kind in patch.corrects}
        for name in self.history.original(problem.nodes):
            self.history.applied[name].add(patch.description)

    def _edit(self, path: Path, patch: Patch, dropped: dict[str, str]) -> Edit:
        prefix = _prefix(path)
        names = {
            *patch.replaced,
            *(name for name, root in dropped.items() if root in patch.replaced and not path),
        }
        ordered = sorted(names, key=lambda name: (self.graph.position.get(name, 0), name))
        for name, nodes in patch.replaced.items():
            for node in nodes:
                self.history.origin.setdefault(
                    prefix + node.name, self.history.origin.get(prefix + name, prefix + name)
                )
        nodes_ = self.history.original(prefix + name for name in ordered)
        return Edit(nodes_, patch.rule, patch.description, self.facts.describe(patch.assumptions))


def _prefix(path: Path) -> str:
    return "".join(f"{node}/{attribute}/" for node, attribute in path)


def _declare_sizes(graph: onnx.GraphProto, facts: Facts, assumed: frozenset[Assumption]) -> None:
    """So that a runtime refuses inputs for which the edits do not hold."""
    if not any(one.kind == "shape" for one in assumed):
        return
    for value in (*graph.input, *graph.output, *graph.value_info):
        needs, seen = facts.shape_needs.get(value.name), facts.traces[0].get(value.name)
        if needs and needs <= assumed and seen and is_array(seen) and value.type.HasField("tensor_type"):
            value.type.CopyFrom(value_info(value.name, seen).type)
