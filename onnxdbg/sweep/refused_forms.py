"""Learning what a target refuses, so that `probe` spends its budget on variations that convert."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

from onnxdbg.sweep.cases import Case

Form = frozenset[str]  # traits that are refused together
LEAST_REFUSALS = 3
LEAST_FOR_THE_OPERATOR = 12  # before even a node with nothing unusual counts as refused
RETRIED = (4, 16, 64, 256)  # of a form's repeats these are run anyway, since one that converts disproves it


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

    def record(self, traits: Collection[str], case: Case) -> None:
        if case.outcome == "refused":
            self._refused.setdefault(case._symptoms[0], []).append(frozenset(traits))
        elif case.outcome in ("match", "wrong", "crashed"):
            self._converted.add(frozenset(traits))
        self._forms = None

    def rules_out(self, traits: Collection[str]) -> bool:
        if self._forms is None:
            self._forms = [(s, form) for s, refused in self._refused.items() for form in self._learn(refused)]
        symptom = next((symptom for symptom, form in self._forms if form.issubset(traits)), None)
        if symptom is None:
            return False
        self._repeats[symptom] += 1
        return self._repeats[symptom] not in RETRIED

    def _learn(self, refused: list[Form]) -> Iterator[Form]:
        """One message may have several causes. The commonest goes first, so that it does not taint the rest."""
        while True:
            shared = sorted(frozenset().union(*refused))
            groups = [refused, *([each for each in refused if trait in each] for trait in shared)]
            forms = map(self._form_of, sorted(groups, key=len, reverse=True))
            form = next((form for form in forms if form is not None), None)
            if form is None:
                return
            yield form
            refused = [each for each in refused if not form <= each]

    def _form_of(self, group: list[Form]) -> Form | None:
        if len(group) < LEAST_REFUSALS:
            return None
        form = frozenset.intersection(*group)
        is_sure = (form or len(group) >= LEAST_FOR_THE_OPERATOR) and not any(
            form <= c for c in self._converted
        )
        return form if is_sure else None
