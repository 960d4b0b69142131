"""Tells the exporter's translation from its optimiser, by exporting a faulty region's operations on their own."""

from __future__ import annotations

import contextlib
import copy
import inspect
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from onnxdbg.base.bisection import least_subset
from onnxdbg.base.records import Cause
from onnxdbg.base.store import Stored
from onnxdbg.graph.model import Model
from onnxdbg.graph.source import short_path
from onnxdbg.measure.compare import compare, mismatch
from onnxdbg.search.pytorch.recording import AtenCall, Replay, to_numpy
from onnxdbg.search.pytorch.search import ExportSearch
from onnxdbg.search.regions.cut import Region
from onnxdbg.worker.outcome import Outcome

TRANSLATION, OPTIMIZER = "export translation", "export optimizer"
MOST_CALLS = 100


@dataclass
class Diagnosis:
    """What a fresh export showed. Without a cause or `fresh_is_right`, it told nothing."""

    cause: Cause | None = None
    call: AtenCall | None = None  # the one that is translated wrongly
    fresh_is_right: bool = False


def diagnose(search: ExportSearch, region: Region, *, legacy: bool) -> Diagnosis:
    calls = search.calls(region)
    if not 0 < len(calls) <= MOST_CALLS:
        return Diagnosis()
    with _quiet():
        try:
            fresh = _FreshExport(search, region, calls, legacy)
        except Exception:  # the exporter is not installed, or cannot take these operations on their own
            return Diagnosis()
        plain = fresh.run(fresh.model)
        if fresh.is_faulty(plain):
            return _translation(fresh, plain, legacy)
        if not fresh.is_right(plain):
            return Diagnosis()
        if legacy or fresh.is_right(optimized := fresh.run(fresh.optimized())):
            return Diagnosis(fresh_is_right=True)
        return Diagnosis(_optimizer(fresh) if fresh.is_faulty(optimized) else None)


def _translation(fresh: _FreshExport, plain: Outcome, legacy: bool) -> Diagnosis:
    wrong = (value.call for name, value in fresh.results.items() if fresh.differs(name, value.stored, plain))
    call = fresh.calls[0] if len(fresh.calls) == 1 else None if plain.failure else next(wrong, None)
    file, line = _translator(call) if call and not legacy else (None, None)
    names = list(dict.fromkeys(str(each.op) for each in ([call] if call else fresh.calls)))
    evidence = "Exported on its own and without the optimiser, it goes wrong in the same way."
    return Diagnosis(Cause(TRANSLATION, names, file, line, evidence), call)


def _translator(call: AtenCall) -> tuple[str | None, int | None]:
    """Where onnxscript's function for the operation is, if its private registry is still as we know it."""
    with contextlib.suppress(AttributeError, LookupError, OSError, TypeError):
        registry = sys.modules["onnxscript.function_libs.torch_lib.registration"].default_registry
        (overload,) = registry[call.op.name()].overloads[:1]
        function = getattr(overload, "func", None) or overload.function
        return short_path(inspect.getfile(function)), inspect.getsourcelines(function)[1]
    return None, None


def _optimizer(fresh: _FreshExport) -> Cause:
    from onnxscript import rewriter

    rules = list(getattr(rewriter, "_DEFAULT_REWRITE_RULES", ()))

    def cures(disabled: list[Any]) -> bool:
        # The optimiser takes no list of rules, and refuses an empty one; it gets a rule that never matches.
        kept = [rule for rule in rules if rule not in disabled]
        idle = rewriter.RewriteRule(lambda op, x: op.Identity(x), lambda op, x: x, lambda *_, **__: False)
        rewriter._DEFAULT_REWRITE_RULES = (*kept, idle)
        try:
            return fresh.is_right(fresh.run(fresh.optimized()))
        finally:
            rewriter._DEFAULT_REWRITE_RULES = tuple(rules)

    evidence = "Exported on its own it is right with optimize=False, and wrong with the optimiser"
    if not rules or not cures(rules):
        return Cause(OPTIMIZER, ["onnxscript.optimizer"], evidence=f"{evidence}.")
    places = [_rule_place(rule) for rule in least_subset(rules, cures)]
    names = list(dict.fromkeys(name for name, _, _ in places))
    return Cause(OPTIMIZER, names, *places[0][1:], f"{evidence} unless this rule is left out.")


def _rule_place(rule: Any) -> tuple[str, str | None, int | None]:
    """Many rules have no name of their own, but the variable that holds them has."""
    for name, module in list(sys.modules.items()):
        if name.startswith("onnxscript.rewriter.rules.") and not hasattr(module, "__path__"):
            for variable, held in vars(module).items():
                # A rule for `x + 0` is copied for `0 + x`, and the copies share their replacement.
                if held is rule or getattr(held, "_replacement_pattern", None) is getattr(
                    rule, "_replacement_pattern", 0
                ):
                    lines = inspect.getsourcelines(module)[0]
                    line = next(
                        (at for at, text in enumerate(lines, 1) if text.startswith(f"{variable} ")), None
                    )
                    return rule.name or variable, short_path(str(module.__file__)), line
    return rule.name or "a rewrite rule", None, None


class _FreshExport:
    """A region's operations, exported without the optimiser, with the result of each as an output."""

    def __init__(self, search: ExportSearch, region: Region, calls: list[AtenCall], legacy: bool) -> None:
        self._session, self._check, self.calls = search.session, search.check(region), calls
        name, final = str(self._check.tensor), search.value(region)
        self._limit = search.session.precision([search.pairs[name].dtype]).limit(search.session.tolerance)
        results = [v for call in calls for v in call.outputs if v.stored and v is not final] + [final]
        self.results = {f"result_{at}": value for at, value in enumerate(results)}
        self._final = list(self.results)[-1]
        module = Replay(calls, search.sources(region), results)
        inputs, args = {f"input_{at}": value for at, value in enumerate(module.inputs)}, module.arguments()
        self._feeds = {name: value.stored for name, value in inputs.items() if value.stored}
        replayed = self._session.workspace.store({self._final: to_numpy(module(*args)[-1])})
        if not self.is_right(Outcome(replayed)):
            raise ValueError("the calls do not give the recorded result on their own")
        options: dict[str, Any] = {"input_names": list(inputs), "output_names": list(self.results)}
        options["opset_version"] = search.graph.opset
        if legacy:
            file = io.BytesIO()
            torch.onnx.export(module, args, file, dynamo=False, **options)
            self.model = onnx.ModelProto.FromString(file.getvalue())
        else:
            program = torch.onnx.export(module, args, dynamo=True, optimize=False, verbose=False, **options)
            assert program
            self.model = program.model_proto

    def optimized(self) -> onnx.ModelProto:
        from onnxscript import optimizer

        model = copy.deepcopy(self.model)
        del model.graph.output[:-1]
        return optimizer.optimize(model)

    def run(self, model: onnx.ModelProto) -> Outcome:
        feeds = {
            value.name: self._feeds[value.name] for value in model.graph.input if value.name in self._feeds
        }
        return self._session.reference.run(Model(model), feeds)

    def differs(self, name: str, expected: Stored | None, outcome: Outcome) -> bool:
        if expected is None or name not in outcome.values:
            return True
        workspace = self._session.workspace
        return bool(
            mismatch(compare(name, expected, outcome.values[name], self._limit, "isolated", workspace))
        )

    def is_right(self, outcome: Outcome) -> bool:
        return not self.differs(self._final, self.results[self._final].stored, outcome)

    def is_faulty(self, outcome: Outcome) -> bool:
        """Whether it goes wrong as the user's export does."""
        if self._check.failure:
            return bool(outcome.failure and outcome.failure.kind == self._check.failure.kind)
        return not self.differs(self._final, self._check.actual[str(self._check.tensor)], outcome)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's messages would be about a module that the user never wrote."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
