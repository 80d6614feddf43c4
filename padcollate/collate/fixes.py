"""Propose changes of rules that might fix an error, try each, and offer those that work as code."""

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from padcollate._util.formatting import is_pasteable
from padcollate.collate import infer_rules
from padcollate.collate.chosen_padding import aligned_pad, label_options, row_lengths, same_layout
from padcollate.collate.field_tree import build, walk
from padcollate.collate.rules.base import ArrayRule, Rule, array_options, with_options
from padcollate.collate.rules.dense import Pad, Stack
from padcollate.collate.rules.function import Keep
from padcollate.collate.rules.nesting import takes_whole
from padcollate.collate.ruleset import RuleSet, entries_code, is_optional, resolve
from padcollate.errors import (
    Advice,
    CollateError,
    DtypeMismatchError,
    Explanation,
    Offer,
    ShapeMismatchError,
)
from padcollate.fields import dtypes
from padcollate.fields.arrays import Arrays, Dim, free_dims, suggested_dim
from padcollate.fields.column import Column, Context, Fault
from padcollate.fields.sample_origin import are_rebuilt
from padcollate.structure.kinds import Kind, has_axes, kind_of
from padcollate.structure.walk import FieldPath, children, loose_columns

NEGATIVE = 'If these are decibels or logarithms, 0 is not silence: add value="min" to the Pad.'

# A fix with a larger output than this is offered once it has passed validation.
_TRIAL_BYTES = 256 * 1024**2
_MOST_CHANGES = 16
_MOST_OPTIONAL = 8
_FEWEST_BINS = 8


class Candidate(NamedTuple):
    """A change of rules that might be a fix, and what to call it."""

    purpose: str
    changes: Mapping[FieldPath, Rule]
    # Whether it changes only options or padding, and so may be added to another fix.
    is_mild: bool = False


def add_fixes(
    error: CollateError,
    fault: Fault,
    rules: RuleSet,
    options: dict[str, Any],
    own_code: str | None = None,
) -> None:
    """End the error's message with the fixes that work on its batch.

    Args:
        rules: The rules of the `Collate` that failed.
        options: Its other arguments.
        own_code: How the user wrote the collate function, if it is no `Collate`.
    """
    column, explanation = fault.column, Explanation.of(error)
    advice = list(explanation.advice)
    if fault.infer and not column.path and not column.context.outer and type(None) in column.types:
        advice.append(_skipping(rules.code(options | {"skip_none": True})))
    else:
        advice += _working_offers(error, fault, rules, options)
    if fault.infer and explanation.samples:
        advice.append(_scan(column, own_code or rules.code(options)))
    if isinstance(error, ShapeMismatchError) and fault.infer and _looks_logarithmic(column):
        advice.append(NEGATIVE)
    explanation._replace(advice=advice).put_in(error)


def warn_with_fixes(text: str, fault: Fault, rules: RuleSet, options: dict[str, Any]) -> None:
    """Warn, and offer the changes of rules that go with the warning. These are not tried."""
    offers = []
    for candidate in _candidates(fault, rules):
        changed = _changed_rules(rules, fault.column.context, candidate.changes)
        if changed and (offer := _offer(candidate.purpose, changed, rules, options)):
            offers.append(offer)
    warnings.warn(Explanation(text, advice=offers).text(), stacklevel=2)


def _working_offers(
    error: CollateError, fault: Fault, rules: RuleSet, options: dict[str, Any]
) -> list[Offer]:
    offers: dict[str, Offer] = {}

    def offer_if_it_works(candidate: Candidate) -> None:
        fix = _tried(rules, fault.column, candidate)
        if fix and (offer := _offer(*fix, rules, options)):
            offers.setdefault(offer.code, offer)

    for candidate in _candidates(fault, rules):
        offer_if_it_works(candidate)
    # A list is of little use to someone whose values are arrays.
    are_arrays = isinstance(error, ShapeMismatchError | DtypeMismatchError)
    if fault.infer and not (are_arrays and offers):
        offer_if_it_works(Candidate("To get the values as a list", {fault.column.path: Keep()}))
    return list(offers.values())


def _offer(purpose: str, changed: RuleSet, rules: RuleSet, options: dict[str, Any]) -> Offer | None:
    if is_pasteable(whole := changed.code(options)):
        return Offer(purpose, whole)
    # The other rules are too many to print, or have no code.
    before = rules.named()
    entries = entries_code({k: v for k, v in changed.named().items() if v != before.get(k)})
    if entries and is_pasteable(f"{{{entries}}}"):
        return Offer(f"{purpose}, put in the dict of rules", entries)
    return None


def _skipping(collate: str) -> Advice:
    if is_pasteable(collate):
        return Offer("To leave such samples out", collate)
    return "To leave such samples out, give the Collate skip_none=True."


def _scan(column: Column, collate: str) -> Offer:
    if not is_pasteable(collate) or are_rebuilt(_outermost(column).context.samples):
        collate = "loader.collate_fn"
    code = f"padcollate.check_dataset(dataset, collate={collate})"
    return Offer("To find every such sample", code, is_fix=False)


def _tried(rules: RuleSet, column: Column, candidate: Candidate) -> tuple[str, RuleSet] | None:
    """The candidate's purpose and the rules with it, or None if they fail on this field.

    So that one paste is enough, any mild change that the field still needs is added.
    """
    field, purpose = _outermost(column), candidate.purpose
    changed = _changed_rules(rules, column.context, candidate.changes)
    for _ in range(_MOST_CHANGES):
        if changed is None:
            break
        failure = _trial(field, changed)
        if failure is None or not _overlaps(failure.column.path, candidate):
            return purpose, _with_others_padded(changed, field.context)
        following = next((found for found in _candidates(failure, changed) if found.is_mild), None)
        if following is None:
            break
        purpose += f", and {following.purpose[0].lower()}{following.purpose[1:]}"
        changed = _changed_rules(changed, failure.column.context, following.changes)
    return None


def _with_others_padded(rules: RuleSet, context: Context) -> RuleSet:
    """Pad the batch's other fields that need it. Any other fault gets an error of its own."""
    whole = Column((), context.values.get((), context.samples), context)
    padded = rules
    for _ in range(_MOST_CHANGES):
        failure = _trial(whole, padded)
        if not failure or not failure.infer:
            return padded
        padding = next(_padding(failure.column, padded), None)
        following = padding and _changed_rules(padded, failure.column.context, padding.changes)
        if not following:
            return padded
        padded = following
    return rules  # there are too many other fields to print


def _trial(field: Column, rules: RuleSet) -> Fault | None:
    """Collate the field again with these rules, and return what goes wrong."""
    failed = field.context
    context = Context(
        failed.samples,
        min(failed.max_bytes, _TRIAL_BYTES),
        warn=lambda text, fault: None,
        notes=dict(failed.notes),
        values=dict(failed.values),
        rules={p: rule for p, rule in failed.rules.items() if p[: len(field.path)] != field.path},
    )
    column = Column(field.path, field.values, context)
    try:
        build(walk(column, *rules.below(field.path, failed.samples)))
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
    whole = changes.get(context.base)
    if whole is not None and _needs_no_name(whole, context):
        changed = RuleSet((), whole)
    else:
        local = {path[len(context.base) :]: rule for path, rule in changes.items()}
        changed = _rules_in(context, rules).replaced(local, context.samples)
    outer = context.outer
    if outer is None:
        return changed
    if outer.column.rule is not outer.rule:
        return None  # another rule calls it, so no code for the change can be written
    outer_change = {outer.column.path: outer.rule._with_rules(changed)}
    return _changed_rules(rules, outer.column.context, outer_change)


def _needs_no_name(rule: Rule, context: Context) -> bool:
    """Whether the rule, given by itself, would receive the whole samples."""
    if context.outer is not None:
        return takes_whole(rule, context.samples, context.is_root(context.base))
    present = [sample for sample in context.samples if sample is not None]
    kinds = {kind_of(sample, root=True) for sample in present} - {Kind.EMPTY_LIST}
    are_arrays = kinds == {Kind.NUMERIC} and any(map(has_axes, present))
    return are_arrays or rule._claims(present, True)


def _rules_in(context: Context, rules: RuleSet) -> RuleSet:
    """The rules that apply in this context, for a `Collate` that has `rules`."""
    return rules if context.outer is None else context.outer.rule._rules


def _rules_at(context: Context, rules: RuleSet, path: FieldPath) -> RuleSet:
    """Those of them that lead into the field at `path`, and the default."""
    inner = _rules_in(context, rules).below(path[len(context.base) :], context.samples)
    if not inner.routes and inner.default and path == context.base and path in context.rules:
        return RuleSet.of({(): context.rules[path]}, inner.default)
    return inner


def _candidates(fault: Fault, rules: RuleSet) -> Iterator[Candidate]:
    """The changes that a fault suggests, for a `Collate` that has `rules`."""
    column = fault.column
    context, path, values, rule = column.context, column.path, column.values, column.rule
    for purpose, fix in fault.fixes.items():
        if not isinstance(fix, Mapping):
            yield Candidate(purpose, {path: resolve(fix)})
        elif changed := with_options(rule, fix):
            yield Candidate(purpose, {path: changed}, is_mild="truncate" not in fix)
    if fault.needs_shapes and rule is not None:
        explicit = infer_rules.with_explicit_shapes(rule, values, context.is_root(path), path)
        if explicit != rule:
            yield Candidate("To set the shape and dtype", {path: explicit})
    if not fault.infer:
        return
    yield from _padding(column, rules)
    if type(None) in column.types:
        yield from _allowing_none(column, rules)
    elif set(map(kind_of, values)) <= {Kind.MAPPING, Kind.DATACLASS}:
        yield from _allowing_absent_keys(column, rules)
    elif each := infer_rules.as_each(values, _rules_at(context, rules, path), path):
        yield Candidate("To collate each list's items", {path: each})


def _allowing_none(column: Column, rules: RuleSet) -> Iterator[Candidate]:
    context, path, values, rule = column.context, column.path, column.values, column.rule
    varies = isinstance(rule, ArrayRule) and not isinstance(rule, Stack)
    if varies and (emptying := with_options(rule, {"none": "empty"})):
        emptying = infer_rules.with_explicit_shapes(emptying, values, False)
        yield Candidate("To treat None as empty", {path: emptying})
    inner = _rules_at(context, rules, path)
    if not varies and (partner := aligned_pad(column, row_lengths(column))):
        inner = inner._replace(default=same_layout(context.rules[partner], {}))
    maybe = infer_rules.as_maybe(values, inner, context.is_root(path), path)
    yield Candidate("To allow None", {path: maybe})


def _allowing_absent_keys(column: Column, rules: RuleSet) -> Iterator[Candidate]:
    values = column.values
    counts = Counter(key for value in values for key, _ in children(value))
    partial = [key for key, count in counts.items() if count < len(values)]
    if not 0 < len(partial) <= _MOST_OPTIONAL:
        return
    columns, changes = loose_columns(values), {}
    for key in partial:
        path = (*column.path, key)
        inner = _rules_at(column.context, rules, path)
        if not is_optional(inner.own_rule()):
            changes[path] = infer_rules.as_maybe(columns[key], inner, False, path)
    yield Candidate("To allow absent keys", changes)


def _padding(column: Column, rules: RuleSet) -> Iterator[Candidate]:
    """Rules that take the axes which vary in this batch."""
    path, rule = column.path, column.rule
    arrays = infer_rules.as_arrays(column.values, rule)
    if arrays is None or not (varying := arrays.varying()):
        return
    dim = suggested_dim(varying, arrays.rank)
    if isinstance(rule, Pad):
        padded = [axis % arrays.rank for axis in free_dims(rule)]
        # A size was chosen for the old axes.
        options = {"dim": dim, "size": None, "truncate": False}
        options["multiple_of"] = _steps_for(varying, padded, rule.multiple_of)
        if not set(varying) <= set(padded) and (changed := with_options(rule, options)):
            yield Candidate("If it really varies", {path: changed}, is_mild=True)
    elif hasattr(rule, "dim") and len(varying) == 1:
        if changed := with_options(rule, {"dim": dim}):
            yield Candidate("If it is the axis that varies", {path: changed}, is_mild=True)
    else:
        yield from _pad_in_place_of(column, arrays, dim, _rules_in(column.context, rules).default)


def _steps_for(axes: list[int], old_axes: list[int], old_steps: Dim | None) -> Dim | None:
    """`multiple_of` for other axes. One that is padded in addition, as channels are, gets none."""
    if old_steps is None or (isinstance(old_steps, int) and set(axes).isdisjoint(old_axes)):
        return old_steps
    if isinstance(old_steps, int):
        old_steps = (old_steps,) * len(old_axes)
    by_axis = dict(zip(old_axes, old_steps))
    steps = tuple(by_axis.get(axis, 1) for axis in axes)
    return steps if len(steps) > 1 else steps[0]


def _pad_in_place_of(
    column: Column, arrays: Arrays, dim: Dim, default: Rule | None
) -> Iterator[Candidate]:
    path, rule, varying = column.path, column.rule, arrays.varying()
    options = array_options(rule) if isinstance(rule, ArrayRule) else {}
    if isinstance(rule, Stack) and rule.shape is not None:
        options["shape"] = rule.shape
    options |= {"dim": dim, **label_options(path, arrays.dtype)}
    model, purpose = default, "To pad those axes"
    if len(varying) == 1:
        purpose = "To pad that axis"
        if partner := aligned_pad(column, arrays.sizes[varying[0]]):
            model = column.context.rules[partner]
    if isinstance(model, Pad) and (alike := same_layout(model, options)):
        yield Candidate(purpose, {path: alike}, is_mild=True)
        return
    yield Candidate(purpose, {path: Pad(**options)}, is_mild=True)
    if isinstance(rule, Stack):
        yield from _to_usual_size(path, Counter(arrays.shapes(varying)), options)


def _to_usual_size(
    path: FieldPath, sizes: Counter[tuple[int, ...]], options: dict[str, Any]
) -> Iterator[Candidate]:
    """A rule that gives a plain tensor of the size that most samples have, if there is one."""
    usual = max(sizes, key=lambda size: (sizes[size], size))
    cuts = any(size > most for found in sizes for size, most in zip(found, usual))
    if 2 * sizes[usual] < sizes.total() + cuts or not all(usual):
        return
    rule = Pad(size=usual if len(usual) > 1 else usual[0], return_lengths=False, **options)
    if cuts:
        cutting = dataclasses.replace(rule, truncate="keep_start")
        yield Candidate("To cut or pad to the usual size", {path: cutting})
    else:
        yield Candidate("To keep a tensor of the usual size", {path: rule})


def _looks_logarithmic(column: Column) -> bool:
    """Whether values are like a spectrogram's, and not like a waveform's or a graph's nodes'."""
    arrays = None if isinstance(column.rule, Pad) else infer_rules.as_arrays(column.values)
    if arrays is None or not arrays.dtype.is_floating_point or arrays.device.type == "meta":
        return False
    largest = dtypes.as_tensor(max(arrays.given(), key=lambda piece: math.prod(piece.shape)))
    if largest.ndim < 2 or not largest.numel():
        return False
    low, high = map(float, dtypes.stored(largest).float().aminmax())
    if arrays.varying() == [arrays.rank - 1] and largest.shape[-2] >= _FEWEST_BINS:
        return low < 0
    return largest.shape[-1] >= _FEWEST_BINS and low < min(0, -3 * high)
