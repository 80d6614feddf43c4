"""Offer fixes as code to paste, after trying each on the batch that failed."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from padcollate._util.formatting import is_pasteable
from padcollate.collate.build import build, run
from padcollate.collate.field_tree import walk
from padcollate.collate.fixes.propose import Candidate, candidates
from padcollate.collate.nesting_rule import NestingRule, takes_whole
from padcollate.collate.ruleset import RuleSet, entries_code, is_optional
from padcollate.collate.scope import Advisor, InnerScope, RuleScope
from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.fields.context import Fault, Remedy
from padcollate.fields.sample_origin import are_rebuilt
from padcollate.rules import Rule
from padcollate.structure.kinds import Kind, has_axes, kind_of
from padcollate.structure.paths import Path

# A fix whose output would be larger than this is offered after validation, without being run to the
# end.
_TRIAL_BYTES = 256 * 1024**2
_MOST_STEPS = 4


class _Fix(NamedTuple):
    """The user's rules with a change, and the outermost field that the change is in."""

    rules: RuleSet
    scope: RuleScope
    path: Path
    values: Sequence[Any]


class CodeAdvisor(Advisor):
    def __init__(self, code: Callable[[RuleSet], str], own_code: str | None = None) -> None:
        """`code` returns the code of the user's `Collate` with a given set of rules."""
        self._code = code
        self._own_code = own_code
        self._told: set[Path] = set()
        self._looked: set[Path] = set()

    def advise(self, scope: RuleScope, fault: Fault) -> list[str]:
        offers: dict[str, str] = {}
        notes = []
        for candidate in candidates(scope, fault):
            tried = _tried(scope, fault, candidate)
            if tried and (offer := self._offer(*tried)) and offer[1] not in offers.values():
                offers[offer[0]] = offer[1]
                notes += [candidate.note] if candidate.note else []
        if Remedy.SCAN in fault.remedies:
            code = self._own_code or self._code(_outermost(scope).rules)
            is_own = is_pasteable(code) and not are_rebuilt(_outermost(scope).samples)
            collate = code if is_own else "loader.collate_fn"
            scan = f"padcollate.check_dataset(dataset, collate={collate})"
            offers["To find every such sample:"] = scan
        return [*_aligned(offers), *notes[:1]]

    def warn(self, scope: RuleScope, text: str, fault: Fault) -> None:
        if fault.path in self._told and Remedy.EXPLICIT_SHAPES in fault.remedies:
            return
        fixes = [(c.purpose, _applied(scope, fault, c.changes)) for c in candidates(scope, fault)]
        offers = [self._offer(purpose, fix) for purpose, fix in fixes if fix]
        warnings.warn("\n".join([text, *_aligned(dict(filter(None, offers)))]), stacklevel=2)
        if Remedy.EXPLICIT_SHAPES in fault.remedies:
            self._told.add(fault.path)

    def is_first_look(self, path: Path) -> bool:
        is_first = path not in self._looked
        self._looked.add(path)
        return is_first

    def _offer(self, purpose: str, fix: _Fix) -> tuple[str, str] | None:
        if is_pasteable(code := self._code(fix.rules)):
            return f"{purpose}:", code
        # The other rules are too many to print, or have no code.
        before = fix.scope.rules.named()
        entries = entries_code({k: v for k, v in fix.rules.named().items() if v != before.get(k)})
        fits = entries and is_pasteable(f"{{{entries}}}")
        return (f"{purpose}, put in the dict of rules:", entries) if fits else None


def _aligned(offers: Mapping[str, str]) -> list[str]:
    width = max(map(len, offers), default=0)
    return [f"{purpose:{width}}  {code}" for purpose, code in offers.items()]


def _outermost(scope: RuleScope) -> RuleScope:
    while isinstance(scope, InnerScope) and isinstance(scope.outer.scope, RuleScope):
        scope = scope.outer.scope
    return scope


def _applied(scope: RuleScope, fault: Fault, changes: Mapping[Path, Rule]) -> _Fix | None:
    """Make a change inside any number of `Each` and `Maybe`."""
    path, values = fault.path, fault.values
    while isinstance(scope, InnerScope):
        if not scope.is_routed or not isinstance(scope.outer.scope, RuleScope):
            return None
        path, values = scope.outer.path, scope.outer.values
        changes = {path: scope.owner._with_rules(_replaced(scope, changes))}
        scope = scope.outer.scope
    return _Fix(_replaced(scope, changes), scope, path, values)


def _replaced(scope: RuleScope, changes: Mapping[Path, Rule]) -> RuleSet:
    rule = changes.get(scope.base)
    if rule is not None and _reaches_samples(scope, rule):
        return RuleSet((), rule)
    local = {path[len(scope.base) :]: rule for path, rule in changes.items()}
    return scope.rules.replaced(local, scope.samples)


def _reaches_samples(scope: RuleScope, rule: Rule) -> bool:
    """Whether the rule, given without a field name, would receive the whole samples."""
    if isinstance(scope, InnerScope):
        return takes_whole(rule, scope.samples, scope.root)
    present = [sample for sample in scope.samples if sample is not None]
    if isinstance(rule, NestingRule) and not is_optional(rule):
        return all(isinstance(sample, list) for sample in present)
    kinds = {kind_of(sample, root=True) for sample in present} - {Kind.EMPTY_LIST}
    return kinds == {Kind.NUMERIC} and any(map(has_axes, present))


class _TooLargeToTry(CollateError):
    pass


class Recorder(Advisor):
    """Records a trial run's failure and warnings, without building any message."""

    silent = True

    def __init__(self, max_bytes: int = 0) -> None:
        """An output is too large to try if it is over the scope's limit but within `max_bytes`."""
        self._max_bytes = max_bytes
        self.failure: tuple[RuleScope, Fault] | None = None
        self.warnings: list[tuple[RuleScope, Fault]] = []

    def advise(self, scope: RuleScope, fault: Fault) -> list[str]:
        self.failure = scope, fault
        return []

    def warn(self, scope: RuleScope, text: str, fault: Fault) -> None:
        self.warnings.append((scope, fault))

    def over_limit(self, size: int) -> None:
        if size <= self._max_bytes:
            raise _TooLargeToTry


def _tried(scope: RuleScope, fault: Fault, candidate: Candidate) -> tuple[str, _Fix] | None:
    """Return the candidate, with any mild follow-up fixes that it needs, if it then works."""
    first = fix = _applied(scope, fault, candidate.changes)
    purposes = [candidate.purpose]
    while first and fix and len(purposes) <= _MOST_STEPS:
        recorder = Recorder(first.scope.max_bytes)
        if _works(first, fix.rules, recorder):
            break
        if recorder.failure is None:
            return None
        failed = recorder.failure[1].path
        if not any(_overlap(failed, changed) for changed in candidate.changes):
            break  # another field failed, and will get an error of its own
        following = next((c for c in candidates(*recorder.failure) if c.mild), None)
        if following is None:
            return None
        fix = _applied(*recorder.failure, following.changes)
        purposes.append(following.purpose[0].lower() + following.purpose[1:])
    else:
        return None
    return ", and ".join(purposes), first._replace(rules=fix.rules)


def _overlap(first: Path, second: Path) -> bool:
    return all(a == b for a, b in zip(first, second))


def _works(fix: _Fix, rules: RuleSet, recorder: Recorder) -> bool:
    samples = fix.scope.samples
    scope = RuleScope(samples, min(fix.scope.max_bytes, _TRIAL_BYTES), rules, recorder)
    scope.values, scope.notes = dict(fix.scope.values), dict(fix.scope.notes)
    try:
        build(walk(Column(fix.path, fix.values, scope), scope, rules.below(fix.path, samples)), run)
    except CollateError as error:
        return isinstance(error, _TooLargeToTry)
    return True
