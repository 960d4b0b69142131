"""Pins a refusal, an error, a crash or a hang to its node."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from onnxdbg.engine.probes import Probes
from onnxdbg.engine.results import STAGES, describe_failure
from onnxdbg.engine.shrink import all_showing, first_showing, grow, grow_upstream, showing_half
from onnxdbg.engine.subgraphs import SLOW_NODES, SubgraphRun, SubgraphRunner
from onnxdbg.graph import ops
from onnxdbg.graph.index import Origin
from onnxdbg.graph.repeats import find_repeats
from onnxdbg.search.target.culprits import culprits_of_failure, may_lose_shape
from onnxdbg.search.target.evidence import code_path
from onnxdbg.search.target.fusions import LARGEST_FUSION, substitute_flip
from onnxdbg.search.target.state import Blame, SearchState
from onnxdbg.search.target.whole_model import blame_value_info
from onnxdbg.tolerance.groups import unexplained
from onnxdbg.worker.outcome import WORD, Failure, same_fault

MOST_GUESSES, SMALL_STRETCH = 3, 15
HEAVY_BYTES = 4 << 20  # of a node's weights; from here on they take longer to convert than the node
_NAME = re.compile(r"[^\s'\"(),<>\[\]]+")


class FailureSearch:
    """One failing run, followed to its cause. `examine` judges some nodes and says if any was substituted."""

    def __init__(
        self,
        runner: SubgraphRunner,
        state: SearchState,
        run: SubgraphRun,
        examine: Callable[[Sequence[int]], bool],
    ) -> None:
        assert run.failure
        self.runner = runner
        self.graph = runner.graph
        self.state = state
        self.whole = run
        self.failure = run.failure
        self.examine = examine

    def locate(self) -> bool:
        """Whether it got further: some node was substituted, or a tensor was found that must not be exposed."""
        self.runner.session.tell(f"locating the {self.failure.kind} ({len(self.state.blames)} found so far)")
        nodes = list(self.whole.nodes)
        anchor = self._named_node(nodes)
        group = (
            self._shrink_crash(nodes, anchor) if self.failure.kind == "crash" else self._shrink(nodes, anchor)
        )
        if not group:
            return group is not None
        if anchor is None and self._is_made_by_exposing(group):
            return True
        run = self.runner.run(group)
        if not run.failure:  # a crash has turned into wrong values
            return self.examine(group)
        if len(group) > 1 and self._upstream_is_wrong(group, run.failure):
            return True
        if not blame_value_info(self.runner, self.state, run):
            self._blame(group, run)
            self._blame_other_listed_operators()
        return True

    def _shrink(self, nodes: list[int], anchor: int | None) -> list[int] | None:
        """The smallest group that fails; empty if a flip explained the failure, None if nothing shows it."""
        if anchor is None and (group := self._shrink_without_prefixes(nodes)):
            return group
        if anchor is None:
            nodes = nodes[: first_showing(nodes, self._shows)]
            anchor = nodes[-1]
        # An importer goes node by node, so only what comes before the anchor can matter.
        if self.failure.stage == "import":
            light = [at for at in nodes if self.graph.weight_bytes(at) < HEAVY_BYTES]
            for among in (light, nodes):
                if group := grow_upstream(self.graph, anchor, among, self._shows):
                    return group
        if self.failure.is_before_running:
            return grow(self.graph, anchor, nodes, self._shows)
        group = grow(self.graph, anchor, nodes, self._shows, LARGEST_FUSION)
        if group is None and substitute_flip(self.runner, self.state, nodes, self._shows):
            return []
        return group or grow(self.graph, anchor, nodes, self._shows)

    def _shrink_without_prefixes(self, nodes: list[int]) -> list[int] | None:
        """Each prefix of a large graph costs about a conversion of it, so small stretches are tried first."""
        if len(nodes) < SLOW_NODES or self.failure.kind in ("crash", "timeout"):
            return None
        graph, working = self.graph, self.graph.without_constants(nodes)
        stretch = next(filter(self._shows, self._likely_stretches(working)), None)
        if stretch is None and self._compiles_slowly:
            with_sizes = partial(self._with_size_arithmetic, among=set(working))
            half = showing_half(working, lambda some: self._shows(with_sizes(some)), SMALL_STRETCH)
            stretch = with_sizes(half)
        if stretch is None or len(stretch) == len(working):
            return None
        stretch = stretch[: first_showing(stretch, self._shows)]
        group = grow_upstream(graph, stretch[-1], stretch, self._shows)
        # A cut can invent a failure, so it must remain when the group gets the producers of its inputs back.
        producers = {parent for at in group or () for parent in graph.parents(at)}.intersection(working)
        return group if group and self._shows(sorted(producers.union(group))) else None

    def _with_size_arithmetic(self, nodes: Sequence[int], among: set[int]) -> list[int]:
        """A cut gives computed sizes as constants, which hides a failure that comes of computing them."""
        graph, found = self.graph, set(nodes)
        for at in sorted(among - found, reverse=True):
            if graph.node_origin(at) == Origin.SHAPE and not found.isdisjoint(graph.children(at)):
                found.add(at)
        return sorted(found)

    def _likely_stretches(self, nodes: list[int]) -> Iterator[Sequence[int]]:
        """At and around each node that the message names, and after each whose size depends on data."""
        graph, words = self.graph, set(_NAME.findall(self.failure.message))
        words |= {word.strip(".:;`") for word in words}
        named = [at for at in nodes if not words.isdisjoint([graph.names[at], *graph.writes[at]])]
        for at in named[:MOST_GUESSES]:
            yield [at]
            yield sorted([at, *graph.nearest(at, nodes)[:SMALL_STRETCH]])
        sized = [at for at in nodes if graph.ops[at] in ops.SIZED_BY_DATA and self._compiles_slowly]
        for at in sized[:MOST_GUESSES]:
            yield [at, *graph.downstream([at], nodes)[:SMALL_STRETCH]]

    @property
    def _compiles_slowly(self) -> bool:
        return self.runner.session.target.target.compiles_slowly and self.failure.stage != "import"

    def _shrink_crash(self, nodes: list[int], anchor: int | None) -> list[int] | None:
        """Each crash costs a new worker, so crashes are believed at first and only the result is checked."""
        with self.runner.session.target.believing_crashes():
            group = self._shrink(nodes, anchor)
        self.runner.forget_crashes()
        return group if group and self._shows(group) else self._shrink(nodes, anchor)

    def _fails_alike(self, run: SubgraphRun) -> bool:
        return same_fault(self.failure, run.failure)

    def _try(self, nodes: Iterable[int]) -> SubgraphRun:
        return self.runner.run(nodes, until=None if self.failure.kind == "crash" else self.failure.stage)

    def _shows(self, nodes: Sequence[int]) -> bool:
        run = self._try(nodes)
        if self.failure.kind != "crash" or run.failure:
            return self._fails_alike(run)
        # Writing out of bounds crashes on some runs and gives wrong values on the others.
        wrong = unexplained(run) is not None
        if wrong:
            self.runner.session.target.restart()
        return wrong

    def _named_node(self, nodes: list[int]) -> int | None:
        """Where the converter says that it failed."""
        graph, failure = self.graph, self.failure
        if graph.position.get(failure.node or "") in nodes:
            return graph.position[failure.node or ""]
        return next((at for at in self._listed(nodes) if self._shows([at])), None)

    def _listed(self, nodes: Sequence[int]) -> list[int]:
        """The first node of each operator that a refusal names, as in "Erf" or "ONNX::Erf"."""
        if self.failure.kind != "unsupported":
            return []
        words, op_types = set(re.findall(r"\w+", self.failure.message)), self.graph.ops
        return sorted({op_types[at]: at for at in reversed(nodes) if op_types[at] in words}.values())

    def _blame_other_listed_operators(self) -> None:
        """A converter often lists all that it refuses. Finding each in a round of its own costs a conversion."""
        blamed = {self.graph.ops[at] for blame in self.state.blames for at in blame.nodes}
        live = [at for at in self.whole.nodes if at not in self.state.substituted]
        listed = [at for at in self._listed(live) if self.graph.ops[at] not in blamed and self._shows([at])]
        if listed and not Probes(self.runner.trace).fails_on_anything(self.failure):
            for at in listed:
                self._blame([at], self.runner.run([at]))

    def _is_made_by_exposing(self, group: list[int]) -> bool:
        """Whether the group fails only because our cut turned its results into outputs."""
        graph, whole = self.graph, self.whole
        exposed = [name for name in self.runner.run(group).outputs if name not in whole.outputs]
        wider = {at for name in exposed for at in graph.consumers.get(name, ())}.intersection(whole.nodes)
        if (
            not wider
            or self.failure.kind in ("crash", "timeout")
            or self.runner.run({*group, *wider}).failure
        ):
            return False
        self.runner.unexposable.update(exposed)
        return True

    def _upstream_is_wrong(self, group: list[int], failure: Failure) -> bool:
        """A wrong dtype, shape or value upstream is the cause, and the node that fails is its victim."""
        known, last = len(self.state.blames), group[-1]
        # A failure is looked for first, since the exposed run would have to be split around it.
        if not (self._fails_earlier(group) or self.examine(group[:-1])):
            return False
        for blame in self.state.blames[known:]:
            if last in self.graph.downstream(blame.nodes, group):
                self.state.victims.setdefault(last, blame.nodes[0])
                stage = STAGES.get(failure.stage or "", "The target")
                blame.facts.insert(
                    1, f"{stage} then fails at {self.graph.label(last)}, which is not at fault."
                )
        if self.state.blames[known:] or self.state.substituted.isdisjoint(group):
            return True
        # What was only tolerated is the cause if the reference cannot go on from it either.
        seen = self.runner.run(group[:-1]).values
        fitting = {n: value for n, value in seen.items() if value.dtype == self.runner.trace.dtype(n)}
        return bool(self.runner.trace.replay([last], self.graph.writes[last], fitting).failure)

    def _fails_earlier(self, group: list[int]) -> bool:
        """A node can get its shape wrong and then fail to run, while a later one already fails to convert."""

        def fails(nodes: Sequence[int]) -> bool:
            return self.runner.run(nodes).failure is not None

        if self.failure.kind in ("crash", "timeout") or not fails(group[:-1]):
            return False
        prefix = group[: first_showing(group[:-1], fails)]
        run = self.runner.run(prefix)
        assert run.failure
        # It must not be the cut that fails, by an output that the target cannot give.
        hidden = sorted({*prefix, *set(self.graph.children(prefix[-1])).intersection(group)})
        if not fails(hidden) or Probes(self.runner.trace).refused_inputs(
            {name: self.runner.trace.expected[name] for name in run.outputs}, run.failure
        ):
            return False
        return FailureSearch(self.runner, self.state, run, self.examine).locate()

    def _blame(self, group: list[int], run: SubgraphRun) -> None:
        culprits = culprits_of_failure(self.runner, group, run)
        self._record(group, culprits, run)
        assert run.failure
        failure = run.failure

        def shows(repeats: Sequence[dict[int, int]]) -> bool:
            nodes = {at for repeat in repeats for at in repeat.values()}
            return same_fault(failure, self._try(nodes).failure)

        repeats = find_repeats(self.graph, group, self.state.live)
        for repeat in all_showing(repeats, shows):
            again = sorted(repeat.values())
            if self.state.substituted.isdisjoint(again):
                self._record(again, sorted(repeat[at] for at in culprits), self.runner.run(again))

    def _record(self, group: list[int], culprits: list[int], run: SubgraphRun) -> None:
        assert run.failure
        victims = self.graph.downstream(culprits[-1:], group)
        facts = [describe_failure(run.failure)]
        if victims:
            named = [at for at in victims if self.graph.names[at] in _NAME.findall(run.failure.message)]
            culprit, victim = self.graph.ops[culprits[-1]], self.graph.label((named or victims)[-1])
            lost = may_lose_shape(self.graph, culprits[-1], group)
            what = (
                "probably loses its static shape here"
                if lost
                else "is converted into a form that others cannot take"
            )
            facts.append(
                f"{culprit} {what}, so {victim} fails later. Given this output as plain data, that node works."
            )
        if context := [at for at in group if at not in culprits and at not in victims]:
            facts.append(f"It shows only together with {self.graph.labels(context[::-1])}.")
        if len(culprits) > 1:
            facts.append("It takes all of these nodes: without any one of them, the failure goes.")
        words = " ".join(dict.fromkeys(WORD.findall(self._without_names(run))))
        # A crash or a hang has no message to tell one fault from another.
        form = (
            partial(code_path, self.runner.trace)
            if run.failure.kind in ("crash", "timeout")
            else self.graph.ops.__getitem__
        )
        key = f"{run.failure.kind} {run.failure.stage} {list(map(form, culprits))} {words}"
        self.state.blame(Blame(culprits, run.failure.kind, facts, run, repeat_key=key), victims)

    def _without_names(self, run: SubgraphRun) -> str:
        assert run.failure
        graph = self.graph
        names = {name for at in run.nodes for name in (graph.names[at], *graph.reads[at], *graph.writes[at])}
        return " ".join(word for word in _NAME.findall(run.failure.message) if word not in names)
