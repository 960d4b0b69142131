"""The nodes inside an If, a Loop, a Scan or a function call, compared as a pair of graphs of their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import onnx

from onnxdbg.errors import OnnxdbgError, ResourceError
from onnxdbg.graph.bodies import bodies, standalone
from onnxdbg.graph.model import captures
from onnxdbg.locate.merge import merge
from onnxdbg.locate.nested import Container, prepare
from onnxdbg.locate.passes import passes
from onnxdbg.locate.verdicts import Verdicts
from onnxdbg.records import Finding, Step, Verdict
from onnxdbg.rewrite.load import Rewrite
from onnxdbg.rewrite.nodes import unchanged
from onnxdbg.rewrite.pairs import ancestors
from onnxdbg.rewrite.regions import Region
from onnxdbg.rewrite.search import Comparison
from onnxdbg.rewrite.stand import Stand
from onnxdbg.rewrite.verdicts import Account
from onnxdbg.runner.runner import OutOfTimeError
from onnxdbg.runner.store import Stored

MOST_PASSES = 32
PASSES_WHEN_SOUND = 3


def with_bodies(account: Account) -> Verdicts:
    result = account.verdicts()
    containers = filter(account.ours.is_container, range(len(account.ours)))
    inner = {at: _Bodies(account, at, result.steps[at], result).open() for at in containers}
    result.steps = [step for at, outer in enumerate(result.steps) for step in (outer, *inner.get(at, ()))]
    return result


class _Bodies(Container):
    """A container is opened only where it was not simply right, and the rewrite still has it."""

    def __init__(self, account: Account, at: int, step: Step, outer: Verdicts) -> None:
        super().__init__(account.stand.bench, at, step, outer)
        self.account = account
        self.region = min(account.regions_of.get(at, ()), key=lambda region: len(region.nodes), default=None)
        self.other = account.layout.namesake(self.region, at) if self.region else None
        self.opened: list[Verdicts | None] = []

    def open(self) -> list[Step]:
        steps = super().open()
        for step in steps:
            step.replaced_by = self.step.replaced_by
        inner = [step for step in steps if step._ran]
        if self.step.verdict in ("unchecked", "diverged") and self.opened and all(self.opened):
            if any(step.verdict in ("diverged", "inherited") for step in inner) and not self.own:
                self.step.verdict, self.step.reason = "inherited", "a node inside it is at fault"
            elif not self.own and all(step.verdict != "unchecked" for step in inner):
                self.step.verdict, self.step.reason = "tolerated", "the rounding inside it explains its error"
        return steps

    def _body(self, path: str, body: onnx.GraphProto) -> Verdicts:
        if not self._is_taken(path):
            return self._blank(body, "its branch was not taken", ran=False)
        if self.region and self.other is not None and self.step.verdict in ("diverged", "unchecked"):
            self.opened.append(self._compare(path, body, self.region, self.other))
            if found := self.opened[-1]:
                return found
        blank = self._blank(body, f"compared as part of {self.step.node}", ran=self.step._ran)
        for step in blank.steps:
            if self.step.verdict in ("diverged", "unchecked"):
                step.reason = f"it cannot be compared apart from {self.step.node}"
            else:
                step.verdict = self.step.verdict
        return blank

    def _compare(self, path: str, body: onnx.GraphProto, region: Region, other: int) -> Verdicts | None:
        theirs = self.account.stand.theirs
        twins = bodies(theirs, theirs.nodes[other])
        twin = twins.get(theirs.names[other] + path.removeprefix(self.node.name))
        if twin is None or (len(twin.input), len(twin.output)) != (len(body.input), len(body.output)):
            return None
        try:
            each = list(self._passes(body, twin, region, other))
        except ResourceError:
            raise
        except (OnnxdbgError, OutOfTimeError):  # a body that cannot run alone
            return None
        return merge(each) if each else None

    def _passes(
        self, body: onnx.GraphProto, twin: onnx.GraphProto, region: Region, other: int
    ) -> Iterator[Verdicts]:
        stand, lab = self.account.stand, self.bench.lab
        arguments, known = passes(self.bench, self.at, body), self._outer_values(region, other)
        given = next(arguments, None) if arguments else None
        twin = self._with_lead_in(twin, other)
        # A body's inputs and outputs are defined by their places, whatever their names.
        formals = zip((*body.input, *body.output), (*twin.input, *twin.output), strict=True)
        names = {mine.name: theirs.name for mine, theirs in formals}
        for number in range(MOST_PASSES if self.own else PASSES_WHEN_SOUND):
            if arguments is None or given is None:
                return
            stored = lab.workspace.store(given)
            model, feeds = standalone(self.graph, self.node, body, stored, self.bench.expected)
            bench = prepare(lab, model, cast("dict[str, Stored]", feeds))
            theirs_given = lab.workspace.store(
                {names[n]: _as_declared(v, twin, names[n]) for n, v in given.items()}
            )
            rewritten, their_feeds = standalone(
                stand.theirs, stand.theirs.nodes[other], twin, theirs_given, known
            )
            captured = {
                n: p.name
                for n, p in self.account.layout.pairs.items()
                if n in feeds and p.name in their_feeds
            }
            inner = Stand(
                bench,
                Rewrite(rewritten, names | captured),
                stand.runner,
                cast("dict[str, Stored]", their_feeds),
            )
            comparison = Comparison(inner)
            comparison.try_whole()
            one = with_bodies(Account(comparison.run()))
            records: list[Step | Finding] = [*one.steps, *one.findings]
            for record in records:
                if body.input and record.iteration is None:
                    record.iteration = number
            yield one
            try:
                given = None if one.findings else arguments.send(bench.array)
            except StopIteration:
                return

    def _with_lead_in(self, twin: onnx.GraphProto, other: int) -> onnx.GraphProto:
        """With the unpaired outer nodes that it reads from, where a quantizer may have put its own."""
        theirs, owners = self.account.stand.theirs, self.account.layout.owners
        if theirs.function(theirs.nodes[other]):
            return twin
        outer = ancestors(theirs, (name for name in captures(twin) if name not in owners), owners)
        nodes = [*(theirs.nodes[at] for at in outer), *twin.node]
        return onnx.helper.make_graph(nodes, twin.name, twin.input, twin.output, twin.initializer)

    def _acquit(self, verdict: Verdict, reason: str) -> None:
        """Rounding inside does not excuse a changed trip count."""
        theirs = self.account.stand.theirs
        if verdict != "tolerated" or (
            self.other is not None and unchanged(self.graph, self.at, theirs, self.other)
        ):
            super()._acquit(verdict, reason)

    def _outer_values(self, region: Region, other: int) -> dict[str, Stored]:
        """What the rewrite's container reads, when its region is given the reference's values."""
        stand, pairs = self.account.stand, self.account.layout.pairs
        fed = {pairs[name].name: stand.fed(name, pairs[name]) for name in region.other_inputs}
        before = [at for at in region.others if at < other]
        return fed | (stand.on_rewrite(before, stand.theirs.all_writes(before), fed).values if before else {})


def _as_declared(value: Any, body: onnx.GraphProto, name: str) -> Any:
    element = next(v for v in body.input if v.name == name).type.tensor_type.elem_type
    return value.astype(onnx.helper.tensor_dtype_to_np_dtype(element)) if element else value
