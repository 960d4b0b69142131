"""Learning what a target refuses, so that `probe` spends its budget on variations that convert."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

from onnxdbg.sweep.cases import Case
from onnxdbg.sweep.variations.traits import traits
from onnxdbg.sweep.variations.variation import Variation

Form = frozenset[str]  # traits that are refused together
LEAST_REFUSALS = 3
LEAST_WITH_NO_SUCCESS = 12  # while nothing has converted, any trait at all could seem the cause
RETRIED = (4, 16, 64, 256)  # of a form's repeats these are run anyway, since one that converts disproves it


def form_of(variation: Variation) -> Form:
    """Its traits name only the unusual, but converters also refuse the usual: an operand given at run time."""
    operands = [(variation.formal(slot).name, operand) for slot, operand in variation.tensors()]
    at_run_time = {f"{name} at run time" for name, operand in operands if not operand.constant}
    return frozenset(traits(variation) | at_run_time)


class RefusedForms:
    """Of one operator on one target.

    A form is all that several variations with one refusal have in common, provided that no variation with
    all of it has converted. It starts narrow, and widens as more are refused.
    """

    def __init__(self) -> None:
        self._refused: dict[str, list[Form]] = {}
        self._converted: set[Form] = set()
        self._forms: list[tuple[str, Form]] | None = []
        self._repeats: Counter[str] = Counter()

    def record(self, present: Collection[str], case: Case) -> None:
        if case.outcome == "refused":
            self._refused.setdefault(case.symptoms[0], []).append(frozenset(present))
        elif case.outcome in ("match", "wrong", "crashed"):
            self._converted.add(frozenset(present))
        self._forms = None

    def rules_out(self, present: Collection[str]) -> bool:
        if self._forms is None:
            self._forms = [(s, form) for s, refused in self._refused.items() for form in self._learn(refused)]
        symptom = next((symptom for symptom, form in self._forms if form.issubset(present)), None)
        if symptom is None:
            return False
        self._repeats[symptom] += 1
        return self._repeats[symptom] not in RETRIED

    def _learn(self, refused: list[Form]) -> Iterator[Form]:
        """One message may have several causes. The commonest goes first, so that it does not taint the rest."""
        while True:
            shared = sorted(frozenset().union(*refused))
            groups = [refused, *([each for each in refused if trait in each] for trait in shared)]
            forms = map(self._shared_form, sorted(groups, key=len, reverse=True))
            form = next((form for form in forms if form is not None), None)
            if form is None:
                return
            yield form
            refused = [each for each in refused if not form <= each]

    def _shared_form(self, group: list[Form]) -> Form | None:
        if len(group) < (LEAST_REFUSALS if self._converted else LEAST_WITH_NO_SUCCESS):
            return None
        form = frozenset.intersection(*group)
        return None if any(form <= converted for converted in self._converted) else form
