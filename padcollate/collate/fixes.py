"""Propose changes of rules that might fix an error, try each, and offer those that work as code."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from padcollate._util.formatting import is_pasteable
from padcollate.collate import infer_rules
from padcollate.collate.chosen_padding import label_options, left_padded_partner
from padcollate.collate.field_tree import build, walk
from padcollate.collate.rules.base import ArrayRule, Rule, array_options, with_options
from padcollate.collate.rules.dense import Pad, Stack
from padcollate.collate.rules.function import Keep
from padcollate.collate.rules.nesting import NestingRule, takes_whole
from padcollate.collate.ruleset import RuleSet, entries_code, is_optional, resolve
from padcollate.errors import CollateError, Explanation, Offer
from padcollate.fields import dtypes
from padcollate.fields.arrays import Arrays, Dim, suggested_dim
from padcollate.fields.column import Column, Context, Fault, Remedy
from padcollate.fields.sample_origin import are_rebuilt
from padcollate.structure.kinds import Kind, has_axes, kind_of
from padcollate.structure.walk import FieldPath, children, loose_columns

# Returns the code of the user's `Collate`, with any set of rules.
Code = Callable[[RuleSet], str]

NEGATIVE = 'If these are decibels or logarithms, 0 is not silence: add value="min" to the Pad.'

# A fix whose output would be larger than this is offered after validation, without being run to the
# end.
_TRIAL_BYTES = 256 * 1024**2
_MOST_CHANGES = 16
_MOST_OPTIONAL = 8
_FEWEST_BINS = 8


class Candidate(NamedTuple):
    """A change of rules that might be a fix, and what to call it."""

    purpose: str
    changes: Mapping[FieldPath, Rule]
    # Whether it changes only options or padding, and so may be added to another fix.
    mild: bool = False
    note: str | None = None


def add_fixes(
    error: CollateError, fault: Fault, rules: RuleSet, code: Code, own_code: str | None = None
) -> None:
    """End the error's message with the fixes that work on its batch.

    Args:
        rules: The rules of the `Collate` that failed.
        own_code: How the user wrote the collate function, if that is not `code(rules)`.
    """
    offers: dict[str, Offer] = {}
    notes = []
    for candidate in _candidates(fault, rules):
        fix = _tried(rules, fault.column, candidate)
        offer = fix and _offer(*fix, rules, code)
        if offer is None or any(offer.code == other.code for other in offers.values()):
            continue
        offers[offer.purpose] = offer
        if candidate.note:
            notes.append(candidate.note)
    explanation = Explanation.of(error)
    advice = [*explanation.advice, *offers.values()]
    if Remedy.SCAN in fault.remedies:
        advice.append(_scan(fault.column, own_code or code(rules)))
    explanation._replace(advice=[*advice, *notes[:1]]).put_in(error)


def warn_with_fixes(text: str, fault: Fault, rules: RuleSet, code: Code) -> None:
    """Warn, and offer the changes of rules that go with the warning. These are not tried."""
    offers = []
    for candidate in _candidates(fault, rules):
        changed = _changed_rules(rules, fault.column.context, candidate.changes)
        if changed is not None and (offer := _offer(candidate.purpose, changed, rules, code)):
            offers.append(offer)
    warnings.warn(Explanation(text, advice=offers).text(), stacklevel=2)


def _offer(purpose: str, changed: RuleSet, rules: RuleSet, code: Code) -> Offer | None:
    if is_pasteable(whole := code(changed)):
        return Offer(purpose, whole)
    # The other rules are too many to print, or have no code.
    before = rules.named()
    entries = entries_code({k: v for k, v in changed.named().items() if v != before.get(k)})
    if entries and is_pasteable(f"{{{entries}}}"):
        return Offer(f"{purpose}, put in the dict of rules", entries)
    return None


def _scan(column: Column, collate: str) -> Offer:
    if not is_pasteable(collate) or are_rebuilt(_outermost(column).context.samples):
        collate = "loader.collate_fn"
    code = f"padcollate.check_dataset(dataset, collate={collate})"
    return Offer("To find every such sample", code, is_fix=False)


def _tried(rules: RuleSet, column: Column, candidate: Candidate) -> tuple[str, RuleSet] | None:
    """The candidate's purpose and the rules with it, or None if they fail on this field.

    So that one paste is enough, any mild change that the field still needs is added, and so is
    padding for the batch's other fields. Any other fault in those gets an error of its own.
    """
    field = _outermost(column)
    whole = Column((), field.context.values.get((), field.context.samples), field.context)
    purpose = candidate.purpose
    working: list[tuple[str, RuleSet]] = []
    changed = _changed_rules(rules, column.context, candidate.changes)
    for _ in range(_MOST_CHANGES):
        if changed is None:
            break
        failure = _trial(field, changed)
        is_fixed = failure is None or not _overlaps(failure.column.path, candidate)
        if is_fixed:
            working.append((purpose, changed))
            failure = _trial(whole, changed)
        if failure is None or (is_fixed and Remedy.PAD not in failure.remedies):
            break
        following = next((found for found in _candidates(failure, changed) if found.mild), None)
        if following is None:
            break
        changed = _changed_rules(changed, failure.column.context, following.changes)
        if not is_fixed:
            purpose += f", and {following.purpose[0].lower()}{following.purpose[1:]}"
    else:
        del working[1:]  # there are too many other fields to print
    return working[-1] if working else None


def _trial(field: Column, rules: RuleSet) -> Fault | None:
    """Collate the field again with these rules, and return what goes wrong."""
    failed = field.context
    context = Context(
        failed.samples,
        min(failed.max_bytes, _TRIAL_BYTES),
        warn=lambda text, fault: None,
        notes=dict(failed.notes),
        values=dict(failed.values),
    )
    column = Column(field.path, field.values, context)
    try:
        build(walk(column, rules.below(field.path, failed.samples), rules.default))
    except CollateError as error:
        fault = context.faults.pop(error, Fault(column))
        is_too_large_to_try = fault.needed_bytes and fault.needed_bytes <= failed.max_bytes
        if not is_too_large_to_try:
            return fault
    return None


def _outermost(column: Column) -> Column:
    """The field of the samples themselves in which this column lies."""
    while column.context.outer is not None:
        column = column.context.outer.column
    return column


def _overlaps(path: FieldPath, candidate: Candidate) -> bool:
    """Whether the candidate changes this field, a part of it, or a container around it."""
    return any(path[: len(changed)] == changed[: len(path)] for changed in candidate.changes)


def _changed_rules(
    rules: RuleSet, context: Context, changes: Mapping[FieldPath, Rule]
) -> RuleSet | None:
    """A `Collate`'s rules, with a change inside any number of `Each` and `Maybe`."""
    changed = _replaced(_rules_in(context, rules), context, changes)
    outer = context.outer
    if outer is None:
        return changed
    is_called_by_the_walk = outer.column.rule is outer.rule
    if not is_called_by_the_walk:
        return None  # another rule calls it, so no code for the change can be written
    outer_change = {outer.column.path: outer.rule._with_rules(changed)}
    return _changed_rules(rules, outer.column.context, outer_change)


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


def _rules_in(context: Context, rules: RuleSet) -> RuleSet:
    """The rules that apply in this context, for a `Collate` that has `rules`."""
    return rules if context.outer is None else context.outer.rule._rules


def _candidates(fault: Fault, rules: RuleSet) -> Iterator[Candidate]:
    """The changes that a fault suggests, for a `Collate` that has `rules`."""
    column = fault.column
    for purpose, fix in fault.fixes.items():
        if not isinstance(fix, Mapping):
            yield Candidate(purpose, {column.path: resolve(fix)})
        elif column.rule is not None and (changed := with_options(column.rule, fix)) is not None:
            yield Candidate(purpose, {column.path: changed}, mild="truncate" not in fix)
    for remedy in fault.remedies:
        yield from _remedied(remedy, column, _rules_in(column.context, rules))


def _remedied(remedy: Remedy, column: Column, rules: RuleSet) -> Iterator[Candidate]:
    context, path, values, rule = column.context, column.path, column.values, column.rule
    if remedy is Remedy.PAD:
        yield from _padding(column)
    elif remedy is Remedy.MAYBE and any(value is None for value in values):
        yield from _allowing_none(column, rules)
    elif remedy is Remedy.MAYBE:
        yield from _allowing_absent_keys(column, rules)
    elif remedy is Remedy.EACH:
        if each := infer_rules.as_each(values, _rules_at(context, rules, path), path):
            yield Candidate("To collate each list's items", {path: each})
    elif remedy is Remedy.KEEP:
        yield Candidate("To get the values as a list", {path: Keep()})
    elif remedy is Remedy.EXPLICIT_SHAPES and rule is not None:
        full = infer_rules.with_explicit_shapes(rule, values, context.is_root(path), path)
        if full != rule:
            yield Candidate("To set the shape and dtype", {path: full})


def _rules_at(context: Context, rules: RuleSet, path: FieldPath) -> RuleSet:
    routes = rules.below(path[len(context.base) :], context.samples)
    chosen = context.rules
    if not routes and path == context.base and path in chosen and rules.default:
        return RuleSet.of({(): chosen[path]}, rules.default)
    return RuleSet(tuple(routes), rules.default)


def _allowing_none(column: Column, rules: RuleSet) -> Iterator[Candidate]:
    context, path, values, rule = column.context, column.path, column.values, column.rule
    varies = isinstance(rule, ArrayRule) and not isinstance(rule, Stack)
    if rule and varies and (emptying := with_options(rule, {"none": "empty"})):
        emptying = infer_rules.with_explicit_shapes(emptying, values, False)
        yield Candidate("To treat None as empty", {path: emptying})
    maybe = infer_rules.as_maybe(
        values, _rules_at(context, rules, path), context.is_root(path), path
    )
    yield Candidate("To allow None", {path: maybe})


def _allowing_absent_keys(column: Column, rules: RuleSet) -> Iterator[Candidate]:
    values = column.values
    if not set(map(kind_of, values)) <= {Kind.MAPPING, Kind.DATACLASS}:
        return
    counts = Counter(key for value in values for key, _ in children(value))
    partial = [key for key, count in counts.items() if count < len(values)]
    if not 0 < len(partial) <= _MOST_OPTIONAL:
        return
    columns, changes = loose_columns(values), {}
    for key in partial:
        path = (*column.path, key)
        inner = _rules_at(column.context, rules, path)
        if not any(route.rest == () and is_optional(route.rule) for route in inner.routes):
            changes[path] = infer_rules.as_maybe(columns[key], inner, False, path)
    yield Candidate("To allow absent keys", changes)


def _padding(column: Column) -> Iterator[Candidate]:
    path, values, rule = column.path, column.values, column.rule
    arrays = infer_rules.as_arrays(values, rule)
    if arrays is None or not (varying := arrays.varying()):
        return
    dim = suggested_dim(varying, arrays.rank)
    if isinstance(rule, Pad):
        # Sizes and steps were chosen for the old axes.
        reset = {"size": None, "multiple_of": None, "truncate": False}
        if changed := with_options(rule, {"dim": dim, **reset}):
            yield Candidate("If it really varies", {path: changed}, mild=True)
    elif rule is not None and hasattr(rule, "dim") and len(varying) == 1:
        if changed := with_options(rule, {"dim": dim}):
            yield Candidate("If it is the axis that varies", {path: changed}, mild=True)
    else:
        yield from _pad_in_place_of(column, arrays, dim)


def _pad_in_place_of(column: Column, arrays: Arrays, dim: Dim) -> Iterator[Candidate]:
    path, rule = column.path, column.rule
    options = array_options(rule) if isinstance(rule, ArrayRule) else {}
    if isinstance(rule, Stack) and rule.shape is not None:
        options["shape"] = rule.shape
    options |= label_options(path, arrays.dtype)
    if left_padded_partner(column) is not None:
        options["side"] = "left"
    note = NEGATIVE if _look_logarithmic(arrays) else None
    purpose = "To pad that axis" if isinstance(dim, int) else "To pad those axes"
    yield Candidate(purpose, {path: Pad(dim=dim, **options)}, mild=True, note=note)
    shapes = arrays.shapes(arrays.varying())
    if isinstance(rule, Stack) and (fixed := fixed_size(dim, Counter(shapes), options)):
        yield Candidate(fixed[0], {path: fixed[1]}, note=note)


def fixed_size(
    dim: int | tuple[int, ...], sizes: Counter[tuple[int, ...]], options: Mapping[str, Any]
) -> tuple[str, Pad] | None:
    """A purpose and a rule that gives a plain tensor of the usual size, if there is such a size."""
    usual = max(sizes, key=lambda size: (sizes[size], size))
    cuts = any(size > most for found in sizes for size, most in zip(found, usual))
    if 2 * sizes[usual] < sizes.total() + cuts or not all(usual):
        return None
    size = usual if isinstance(dim, tuple) else usual[0]
    truncate: Any = cuts and "keep_start"
    rule = Pad(dim=dim, size=size, truncate=truncate, return_lengths=False, **options)
    return "To cut or pad to the usual size" if cuts else "To keep a tensor of the usual size", rule


def may_be_log_features(shape: Sequence[int], varying: list[int], low: float, high: float) -> bool:
    """Whether values are like a spectrogram's, and not like a waveform's or a graph's nodes'."""
    if len(shape) < 2 or low >= 0:
        return False
    has_frames_last = varying == [len(shape) - 1] and shape[-2] >= _FEWEST_BINS
    return has_frames_last or (shape[-1] >= _FEWEST_BINS and -low > 3 * high)


def _look_logarithmic(arrays: Arrays) -> bool:
    if not arrays.dtype.is_floating_point or arrays.device.type == "meta":
        return False
    largest = dtypes.as_tensor(max(arrays.given(), key=lambda piece: math.prod(piece.shape)))
    if not largest.numel():
        return False
    low, high = map(float, dtypes.stored(largest).detach().float().aminmax())
    return may_be_log_features(largest.shape, list(arrays.varying()), low, high)
