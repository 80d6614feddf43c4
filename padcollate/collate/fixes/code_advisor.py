"""Offer fixes as code to paste, after trying each on the batch that failed."""

import warnings
from collections.abc import Callable, Sequence

from padcollate._util.explanation import Advice, Explanation, Offer
from padcollate._util.formatting import is_pasteable
from padcollate.collate.fixes.propose import candidates
from padcollate.collate.fixes.trial import changed_rules, tried
from padcollate.collate.ruleset import RuleSet, entries_code
from padcollate.fields.context import Advisor, Fault, Remedy
from padcollate.fields.sample_origin import are_rebuilt
from padcollate.structure.paths import FieldPath


class CodeAdvisor(Advisor):
    """The advisor of a `Collate` with these `rules`.

    `code` returns its code with any set of rules. `own_code` is how the user wrote it, if not so.
    """

    def __init__(
        self, rules: RuleSet, code: Callable[[RuleSet], str], own_code: str | None = None
    ) -> None:
        self._rules = rules
        self._code = code
        self._own_code = own_code
        self._warned_of_shapes: set[FieldPath] = set()
        self._looked_at: set[FieldPath] = set()

    def advise(self, fault: Fault) -> Sequence[Advice]:
        offers: dict[str, Offer] = {}
        notes = []
        for candidate in candidates(fault, self._rules):
            fix = tried(self._rules, fault, candidate)
            offer = None if fix is None else self._offer(fix.purpose, fix.rules)
            if offer is None or any(offer.code == other.code for other in offers.values()):
                continue
            offers[offer.purpose] = offer
            if candidate.note:
                notes.append(candidate.note)
        scans = [self._scan(fault)] if Remedy.SCAN in fault.remedies else []
        return [*offers.values(), *scans, *notes[:1]]

    def warn(self, text: str, fault: Fault) -> None:
        is_about_shapes = Remedy.EXPLICIT_SHAPES in fault.remedies
        if is_about_shapes and fault.path in self._warned_of_shapes:
            return
        offers = []
        for candidate in candidates(fault, self._rules):
            rules = changed_rules(self._rules, fault.context, candidate.changes)
            if rules is not None and (offer := self._offer(candidate.purpose, rules)):
                offers.append(offer)
        warnings.warn(Explanation(text, advice=offers).text(), stacklevel=2)
        if is_about_shapes:
            self._warned_of_shapes.add(fault.path)

    def is_first_look(self, path: FieldPath) -> bool:
        is_first = path not in self._looked_at
        self._looked_at.add(path)
        return is_first

    def _offer(self, purpose: str, rules: RuleSet) -> Offer | None:
        if is_pasteable(code := self._code(rules)):
            return Offer(purpose, code)
        # The other rules are too many to print, or have no code.
        before = self._rules.named()
        entries = entries_code({k: v for k, v in rules.named().items() if v != before.get(k)})
        if entries and is_pasteable(f"{{{entries}}}"):
            return Offer(f"{purpose}, put in the dict of rules", entries)
        return None

    def _scan(self, fault: Fault) -> Offer:
        collate = self._own_code or self._code(self._rules)
        if not is_pasteable(collate) or are_rebuilt(fault.context.outermost().samples):
            collate = "loader.collate_fn"
        code = f"padcollate.check_dataset(dataset, collate={collate})"
        return Offer("To find every such sample", code, is_fix=False)
