"""One round of a repair: an edit or an option for each problem of the last check, applied together."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from onnxdbg.engine.cases import RunnableCase
from onnxdbg.graph.index import Graph
from onnxdbg.graph.model import Model, subgraphs
from onnxdbg.inputs.assumptions import SEPARATOR, Assumption
from onnxdbg.repairing.builder import NotApplicableError
from onnxdbg.repairing.facts import NOTHING, Facts
from onnxdbg.repairing.interface import GUARD, GUARDED, Guards, declare, unlist
from onnxdbg.repairing.patch import Patch, patched
from onnxdbg.repairing.problems import (
    Path,
    Problem,
    Site,
    cut_case,
    finding_case,
    lifted,
    locate,
    step_name,
)
from onnxdbg.repairing.proof import Prover
from onnxdbg.repairing.repeats import SILENT, Cure, Repeats, needs_values, provoked, sites_like
from onnxdbg.repairing.result import Attempt, Edit, Effort
from onnxdbg.repairing.rules.folding import fold, settled
from onnxdbg.repairing.rules.whole_model import DROP_VALUE_INFO, ModelRule, other_opsets
from onnxdbg.repairing.runs import Runs
from onnxdbg.repairing.search import OPENING_RULES, FormSearch, Limitation, limitation, symptom_of
from onnxdbg.worker.target import Setting, Symptom

MOST_EDITS = 4  # of one of the user's nodes
FOLDED_ALL = "Replaces all arithmetic on the fixed sizes with its values."
# These make up for the target's precision, which is no fault of an operator and so has no repeats.
PRECISION_RULES = {"float32", "widen"}


@dataclass
class History:
    """What the rounds so far have done and learnt. Nodes go by their steps' names."""

    assumed: frozenset[Assumption] = NOTHING
    edits: list[Edit] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)
    cures: dict[str, Cure] = field(default_factory=dict)  # by the key of the problem
    efforts: dict[tuple[str, ...], Effort] = field(default_factory=dict)  # for problems without a cure
    hopeless: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)
    # The descriptions of the edits that led to each node.
    applied: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    examined: set[tuple[str, ...]] = field(default_factory=set)  # a cure's key, and nodes like its own
    unproven: set[str] = field(default_factory=set)  # nodes that may have a cured fault, and got no edit
    corrected: set[tuple[str, str]] = field(
        default_factory=set
    )  # each (node, kind) that an edit makes up for
    not_for: set[str] = field(default_factory=set)  # see `Prover.left_out`
    origin: dict[str, str] = field(default_factory=dict)  # the user's node that a new one stands for

    @property
    def left_to_cpu(self) -> list[str]:
        return sorted({op for setting in self.settings for op in setting.left_to_cpu})

    def original(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self.origin.get(name, name) for name in names))

    def unexamined(self, graph: Graph) -> Iterator[tuple[Cure, Site]]:
        """The nodes that are like cured ones, and that no round has looked at yet."""
        for key, cure in list(self.cures.items()):
            for site in sites_like(graph, cure) if cure.nodes else ():
                is_edited = any(cure.description in self.applied[name] for name in site.steps)
                if not is_edited and (key, *site.steps) not in self.examined:
                    yield cure, site


class Round:
    """`solve` each problem, `repair_repeats`, then take the `result`."""

    def __init__(self, runs: Runs, facts: Facts, history: History) -> None:
        self.runs = runs
        self.facts = facts
        self.graph = facts.graph
        self.history = history
        self.prover = Prover(runs, facts)
        self.patches: list[tuple[Path, Patch]] = []
        self.model_rules: list[tuple[ModelRule, list[str]]] = []
        self.has_option = False
        self._failed: dict[str, Effort] = {}  # by the key of the problem

    @property
    def has_changes(self) -> bool:
        return bool(self.patches or self.model_rules or self.has_option)

    def solve(self, problem: Problem) -> None:
        if (problem.key, problem.nodes) in self.history.hopeless or self.runs.out_of_time:
            return
        places = [place for name in problem.nodes if (place := locate(self.graph.model.proto.graph, name))]
        path, body = places[0][:2] if places else ((), self.graph.model.proto.graph)
        site = Site(path, body, [name for _, _, name in places])
        # What a change of the whole model or of these nodes leaves of the problem, the next check tells.
        if self.model_rules or self.has_option or self._is_taken(path, site.names):
            return
        effort = self._failed.get(problem.key) or Effort()
        if problem.key in self._failed or not self._cure(problem, site, effort):
            self._failed[problem.key] = self.history.efforts[tuple(self.history.original(problem.nodes))] = (
                effort
            )
            self.history.hopeless.add((problem.key, problem.nodes))

    def repair_repeats(self) -> None:
        """Give each cure to the nodes like its own, where the samples cannot show that they are right."""
        repeats = Repeats(self.runs, self.facts, self.history.assumed)
        for cure, site in self.history.unexamined(self.graph):
            if self.model_rules or self.runs.out_of_time or self._is_taken(site.path, site.names):
                continue
            self.history.examined.add((cure.problem.key, *site.steps))
            if repeats.is_at_risk(site, cure) and not self._repeat(cure, site, repeats.case(site)):
                self.history.unproven.update(site.steps if cure.problem.kind in SILENT else ())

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

    def result(self, guards: Guards) -> tuple[Model, list[Edit]]:
        inner = sorted((item for item in self.patches if item[0]), key=lambda item: item[0][0][0])
        source = self.graph.model.proto
        whole = [
            lifted(source.graph, list(group))
            for _, group in itertools.groupby(inner, lambda item: item[0][0][0])
        ]
        model, dropped = patched(
            self.graph.model, [*whole, *(patch for path, patch in self.patches if not path)]
        )
        graph = model.proto.graph
        if model.proto.ir_version > source.ir_version:  # which would make every weight an input to override
            unlist(graph, set(self.graph.initializers))
        declare(graph, self.facts, self.history.assumed)
        edits = [self._edit(path, patch, dropped) for path, patch in self.patches]
        for size in (Assumption("shape", value.name) for value in graph.input):
            if size in self.history.assumed and (changed := guards.add(graph, self.facts, size.input)):
                edits.append(
                    Edit(self.history.original(changed), GUARD, GUARDED, self.facts.describe([size]))
                )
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

    def _cure(self, problem: Problem, site: Site, effort: Effort) -> bool:
        """Every way that assumes nothing comes before any that does, and an option of the target comes last."""
        if problem.kind == "accuracy":
            return self._try_options(problem, None, [], effort.attempts)
        case = self._case(problem, site)
        earlier = [self.history.applied[name] for name in site.steps]
        if case is None or any(len(edits) >= MOST_EDITS for edits in earlier):
            return False
        # Any form passes on a case that does not show the fault. The case of a new finding has just shown it.
        is_new = problem.finding and problem.finding.make_case and not any(earlier)
        if not is_new and not symptom_of(self.runs, case, case.model):
            return False
        search = FormSearch(self.prover, problem, case, site, self.history.assumed, set().union(*earlier))
        known = self.history.cures.get(problem.key)
        if known and site.names and (patch := search.replay(known.description, known.limitation)):
            return self._take(site, patch)
        is_refusal = problem.kind in ("error", "unsupported", "shape", "dtype")
        if (
            is_refusal
            and not known
            and self._try_model_rules([DROP_VALUE_INFO], problem, case, effort.attempts)
        ):
            return True
        ops = list(dict.fromkeys(node.op_type for node in site.nodes))
        newest = self.runs.runner(self.runs.reference).facts.get("max_opset") or self.graph.opset
        for allowed in Limitation:
            if site.names and (patch := search.run(allowed)):
                self._remember(problem, site, case, patch)
                return self._take(site, patch)
            if self._open(problem, site, allowed):
                return True
            opsets = other_opsets(self.graph, ops, newest) if allowed == Limitation.NONE else ()
            if self._try_model_rules(opsets, problem, case, effort.attempts):
                return True
        effort.attempts[:0] = [Attempt(one.rule, one.description, outcome) for one, outcome in search.tried]
        found = self._try_options(problem, case, ops, effort.attempts)
        effort.finished = search.finished and not self.runs.out_of_time
        return found

    def _case(self, problem: Problem, site: Site) -> RunnableCase | None:
        in_function = not site.path and site.names != list(problem.nodes)
        case = None if in_function else finding_case(self.runs, problem.finding)
        if case or site.path:
            return case
        return cut_case(
            self.runs, self.graph, self.facts.traces[problem.sample], site.names or self.graph.names
        )

    def _remember(self, problem: Problem, site: Site, case: RunnableCase, patch: Patch) -> None:
        has_repeats = PRECISION_RULES.isdisjoint(patch.rule.split("+")) and patch.rule not in OPENING_RULES
        cure = Cure(problem, site.nodes if has_repeats else [], patch.description, limitation(patch, NOTHING))
        if has_repeats and problem.kind not in ("unsupported", "dtype", "fallback"):
            cure = replace(cure, needs_values=needs_values(self.runs, self.facts, case))
        self.history.cures[problem.key] = cure

    def _repeat(self, cure: Cure, site: Site, case: RunnableCase | None) -> bool:
        """Whether the nodes got an edit, or are right on all values that were tried."""
        if case is None:
            return False
        problem = replace(cure.problem, nodes=tuple(site.steps), sample=0, finding=None)
        search = FormSearch(self.prover, problem, case, site, self.history.assumed)
        if any(map(self.graph.function, site.nodes)):
            patch = search.opened(Limitation.NONE)
        elif not (patch := search.replay(cure.description, cure.limitation)):
            if not (wrong := provoked(self.runs, self.facts, case)):
                return True
            search = FormSearch(self.prover, problem, wrong, site, self.history.assumed)
            patch = next(filter(None, map(search.run, Limitation)), None)
        return patch is not None and self._take(site, patch)

    def _open(self, problem: Problem, site: Site, allowed: Limitation) -> bool:
        """Put a body in its node's place, so that the next round can work on its nodes with all that is known."""
        containers = (node.name for node in site.nodes if subgraphs(node) or self.graph.function(node))
        container = site.path[0][0] if site.path else next(containers, None)
        if container is None:
            return False
        case = cut_case(self.runs, self.graph, self.facts.traces[problem.sample], [container])
        outer = Site((), self.graph.model.proto.graph, [container])
        patch = FormSearch(self.prover, problem, case, outer, self.history.assumed).opened(allowed)
        if patch is None:
            return False
        self.patches = [(path, other) for path, other in self.patches if not path or path[0][0] != container]
        return self._take(outer, patch)

    def _try_model_rules(
        self, rules: Iterable[ModelRule], problem: Problem, case: RunnableCase, attempts: list[Attempt]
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
        self, problem: Problem, case: RunnableCase | None, ops: Sequence[str], attempts: list[Attempt]
    ) -> bool:
        """Without a case, only the next check can tell."""
        runs = self.runs
        precision = runs.runner(runs.target).info.precision
        seen = Symptom(problem.kind, problem.cause, precision, ops, self.history.left_to_cpu)
        for setting in runs.target.options_to_try(seen):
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

    def _take(self, site: Site, patch: Patch) -> bool:
        """Always true: where another patch of the round has these nodes, the next check tells what is left."""
        path, applied = site.path, self.history.applied
        if not patch.nodes:  # two folds may share nodes
            free = {name: nodes for name, nodes in patch.replaced.items() if not self._is_taken(path, [name])}
            outputs = {name for node in self.graph.nodes if node.name in free for name in node.output}
            constants = {name: value for name, value in patch.constants.items() if path or name in outputs}
            if patch.replaced and not free:
                return True
            patch = replace(patch, replaced=free, constants=constants)
        elif self._is_taken(path, list(patch.replaced)):
            return True
        self.patches.append((path, patch))
        self.history.assumed |= patch.assumptions
        self.history.corrected |= {(step_name(path, name), kind) for name, kind in patch.corrects}
        if patch.rule not in OPENING_RULES:  # the nodes of a body are the user's, and have had no edit yet
            edits = {patch.description}.union(*(applied[name] for name in site.steps))
            for name in (*site.names, *(node.name for node in patch.nodes)):
                applied[step_name(path, name)] |= edits
        return True

    def _edit(self, path: Path, patch: Patch, dropped: dict[str, str]) -> Edit:
        names = {
            *patch.replaced,
            *(name for name, root in dropped.items() if root in patch.replaced and not path),
        }
        ordered = sorted(names, key=lambda name: (self.graph.position.get(name, 0), name))
        for name, nodes in patch.replaced.items():
            (original,) = self.history.original([step_name(path, name)])
            for node in nodes:
                self.history.origin.setdefault(step_name(path, node.name), original)
        assumes = SEPARATOR.join(
            filter(None, [self.facts.describe(patch.assumptions), *sorted(patch.ranges)])
        )
        changed = self.history.original(step_name(path, name) for name in ordered)
        return Edit(changed, patch.rule, patch.description, assumes or None)
