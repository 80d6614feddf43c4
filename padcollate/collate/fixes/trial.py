"""Put a change into the user's rules, and try them on the field that failed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from padcollate._util.explanation import Advice
from padcollate.collate.build import build, run
from padcollate.collate.field_tree import walk
from padcollate.collate.fixes.propose import Candidate, candidates, rules_in
from padcollate.collate.nesting_rule import NestingRule, takes_whole
from padcollate.collate.ruleset import RuleSet, is_optional
from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.fields.context import Advisor, Context, Fault, Remedy
from padcollate.rules import Rule
from padcollate.structure.kinds import Kind, has_axes, kind_of
from padcollate.structure.paths import FieldPath

# A fix whose output would be larger than this is offered after validation, without being run to the
# end.
_TRIAL_BYTES = 256 * 1024**2
_MOST_STEPS = 4
_MOST_FIELDS = 12


def changed_rules(
    rules: RuleSet, context: Context, changes: Mapping[FieldPath, Rule]
) -> RuleSet | None:
    """A `Collate`'s rules, with a change inside any number of `Each` and `Maybe`."""
    changed = _replaced(rules_in(context, rules), context, changes)
    outer = context.outer
    if outer is None:
        return changed
    is_called_by_the_walk = outer.context.walked.rules.get(outer.path) is outer.rule
    if not is_called_by_the_walk:
        return None  # another rule calls it, so no code for the change can be written
    return changed_rules(rules, outer.context, {outer.path: outer.rule._with_rules(changed)})


def _replaced(rules: RuleSet, context: Context, changes: Mapping[FieldPath, Rule]) -> RuleSet:
    rule = changes.get(context.base)
    if rule is not None and _reaches_samples(context, rule):
        return RuleSet((), rule)
    local = {path[len(context.base) :]: rule for path, rule in changes.items()}
    return rules.replaced(local, context.samples)


def _reaches_samples(context: Context, rule: Rule) -> bool:
    """Whether the rule, given without a field name, would receive the whole samples."""
    if context.outer is not None:
        return takes_whole(rule, context.samples, context.outer.holds_samples)
    present = [sample for sample in context.samples if sample is not None]
    if isinstance(rule, NestingRule) and not is_optional(rule):
        return all(isinstance(sample, list) for sample in present)
    kinds = {kind_of(sample, root=True) for sample in present} - {Kind.EMPTY_LIST}
    return kinds == {Kind.NUMERIC} and any(map(has_axes, present))


class _TooLargeToTry(CollateError):
    pass


class Recorder(Advisor):
    """Records a trial run's failure and warnings, without building any message."""

    is_silent = True

    def __init__(self, max_bytes: int = 0) -> None:
        """An output is too large to try if it is over the run's limit but within `max_bytes`."""
        self._max_bytes = max_bytes
        self.failure: Fault | None = None
        self.warnings: list[Fault] = []

    def advise(self, fault: Fault) -> Sequence[Advice]:
        self.failure = fault
        return ()

    def warn(self, text: str, fault: Fault) -> None:
        self.warnings.append(fault)

    def over_limit(self, size: int) -> None:
        if size <= self._max_bytes:
            raise _TooLargeToTry


class Fix(NamedTuple):
    purpose: str
    rules: RuleSet


def tried(rules: RuleSet, fault: Fault, candidate: Candidate) -> Fix | None:
    """Return the candidate, with any mild follow-up fixes that it needs, if it then works."""
    field = _outermost_field(fault)
    changed = changed_rules(rules, fault.context, candidate.changes)
    purpose = candidate.purpose
    for _ in range(_MOST_STEPS):
        if changed is None:
            return None
        recorder = Recorder(field.context.max_bytes)
        if _works(field, changed, recorder):
            return _with_other_fields(Fix(purpose, changed), field.context)
        if (failure := recorder.failure) is None:
            return None
        if not any(_overlap(failure.path, path) for path in candidate.changes):
            return _with_other_fields(Fix(purpose, changed), field.context)
        following = next((c for c in candidates(failure, changed) if c.mild), None)
        if following is None:
            return None
        changed = changed_rules(changed, failure.context, following.changes)
        purpose += f", and {following.purpose[0].lower()}{following.purpose[1:]}"
    return None


def _with_other_fields(fix: Fix, context: Context) -> Fix:
    """Also pad the batch's other fields that vary, so that one paste is enough.

    A field that needs more than that will get an error of its own.
    """
    samples = context.walked.values.get((), context.samples)
    whole, rules = Column((), samples, context), fix.rules
    for _ in range(_MOST_FIELDS):
        recorder = Recorder(context.max_bytes)
        if _works(whole, rules, recorder) or (failure := recorder.failure) is None:
            break
        is_about_sizes = Remedy.PAD in failure.remedies
        following = next((c for c in candidates(failure, rules) if c.mild), None)
        if not is_about_sizes or following is None:
            break
        rules = changed_rules(rules, failure.context, following.changes) or rules
    else:
        return fix  # there are too many to print
    return Fix(fix.purpose, rules)


def _outermost_field(fault: Fault) -> Column:
    """The field of the samples themselves in which the fault lies."""
    context, path, values = fault.context, fault.path, fault.values
    while (outer := context.outer) is not None:
        context, path, values = outer.context, outer.path, outer.values
    return Column(path, values, context)


def _overlap(first: FieldPath, second: FieldPath) -> bool:
    return all(a == b for a, b in zip(first, second))


def _works(field: Column, rules: RuleSet, recorder: Recorder) -> bool:
    failed = field.context
    context = Context.start(failed.samples, min(failed.max_bytes, _TRIAL_BYTES), recorder)
    context.walked.values.update(failed.walked.values)
    context.walked.notes.update(failed.walked.notes)
    routes = rules.below(field.path, failed.samples)
    try:
        build(walk(Column(field.path, field.values, context), routes, rules.default), run)
    except CollateError as error:
        return isinstance(error, _TooLargeToTry)
    return True
