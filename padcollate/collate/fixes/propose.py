"""Propose changes of rules that might fix an error. `trial` tries them before any is offered."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from padcollate.collate.fixes import infer_rules
from padcollate.collate.ruleset import RuleSet, is_optional, resolve
from padcollate.fields import dtypes
from padcollate.fields.arrays import Arrays, Dim, suggested_dim
from padcollate.fields.context import Context, Fault, Remedy
from padcollate.rules import ArrayRule, Keep, Pad, Rule, Stack
from padcollate.rules.base import array_options, with_options
from padcollate.structure.kinds import Kind, kind_of
from padcollate.structure.paths import FieldPath
from padcollate.structure.walk import children, loose_columns

NEGATIVE = 'If these are decibels or logarithms, 0 is not silence: add value="min" to the Pad.'

_MOST_OPTIONAL = 8
_FEWEST_BINS = 8


class Candidate(NamedTuple):
    purpose: str
    changes: Mapping[FieldPath, Rule]
    # Whether it changes only options or padding, and so may be added to another fix.
    mild: bool = False
    note: str | None = None


def rules_in(context: Context, rules: RuleSet) -> RuleSet:
    """The rules that apply in this context, for a `Collate` that has `rules`."""
    return rules if context.outer is None else context.outer.rule._rules


def candidates(fault: Fault, rules: RuleSet) -> Iterator[Candidate]:
    """`rules` are the `Collate`'s own."""
    rule = fault.context.walked.rules.get(fault.path)
    for purpose, fix in fault.fixes.items():
        if not isinstance(fix, Mapping):
            yield Candidate(purpose, {fault.path: resolve(fix)})
        elif rule is not None and (changed := with_options(rule, fix)) is not None:
            yield Candidate(purpose, {fault.path: changed}, mild="truncate" not in fix)
    for remedy in fault.remedies:
        yield from _remedied(remedy, fault, rule, rules_in(fault.context, rules))


def _remedied(
    remedy: Remedy, fault: Fault, rule: Rule | None, rules: RuleSet
) -> Iterator[Candidate]:
    context, path, values = fault.context, fault.path, fault.values
    if remedy is Remedy.PAD:
        yield from _padding(path, values, rule)
    elif remedy is Remedy.MAYBE and any(value is None for value in values):
        yield from _allowing_none(fault, rule, rules)
    elif remedy is Remedy.MAYBE:
        yield from _allowing_absent_keys(fault, rules)
    elif remedy is Remedy.EACH:
        if each := infer_rules.as_each(values, _rules_at(context, rules, path)):
            yield Candidate("To collate each list's items", {path: each})
    elif remedy is Remedy.KEEP:
        yield Candidate("To get the values as a list", {path: Keep()})
    elif remedy is Remedy.EXPLICIT_SHAPES and rule is not None:
        full = infer_rules.with_explicit_shapes(rule, values, context.is_root(path))
        if full != rule:
            yield Candidate("To set the shape and dtype", {path: full})


def _rules_at(context: Context, rules: RuleSet, path: FieldPath) -> RuleSet:
    routes = rules.below(path[len(context.base) :], context.samples)
    chosen = context.walked.rules
    if not routes and path == context.base and path in chosen and rules.default:
        return RuleSet.of({(): chosen[path]}, rules.default)
    return RuleSet(tuple(routes), rules.default)


def _allowing_none(fault: Fault, rule: Rule | None, rules: RuleSet) -> Iterator[Candidate]:
    context, path, values = fault.context, fault.path, fault.values
    varies = isinstance(rule, ArrayRule) and not isinstance(rule, Stack)
    if rule and varies and (emptying := with_options(rule, {"none": "empty"})):
        emptying = infer_rules.with_explicit_shapes(emptying, values, False)
        yield Candidate("To treat None as empty", {path: emptying})
    maybe = infer_rules.as_maybe(values, _rules_at(context, rules, path), context.is_root(path))
    yield Candidate("To allow None", {path: maybe})


def _allowing_absent_keys(fault: Fault, rules: RuleSet) -> Iterator[Candidate]:
    values = fault.values
    if not set(map(kind_of, values)) <= {Kind.MAPPING, Kind.DATACLASS}:
        return
    counts = Counter(key for value in values for key, _ in children(value))
    partial = [key for key, count in counts.items() if count < len(values)]
    if not 0 < len(partial) <= _MOST_OPTIONAL:
        return
    columns, changes = loose_columns(values), {}
    for key in partial:
        path = (*fault.path, key)
        inner = _rules_at(fault.context, rules, path)
        if not any(route.rest == () and is_optional(route.rule) for route in inner.routes):
            changes[path] = infer_rules.as_maybe(columns[key], inner, False)
    yield Candidate("To allow absent keys", changes)


def _padding(path: FieldPath, values: Sequence[Any], rule: Rule | None) -> Iterator[Candidate]:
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
        yield from _pad_in_place_of(rule, path, arrays, dim)


def _pad_in_place_of(
    rule: Rule | None, path: FieldPath, arrays: Arrays, dim: Dim
) -> Iterator[Candidate]:
    options = array_options(rule) if isinstance(rule, ArrayRule) else {}
    if isinstance(rule, Stack) and rule.shape is not None:
        options["shape"] = rule.shape
    note = NEGATIVE if _look_logarithmic(arrays) else None
    purpose = "To pad that axis" if isinstance(dim, int) else "To pad those axes"
    yield Candidate(purpose, {path: Pad(dim=dim, **options)}, mild=True, note=note)
    shapes = list(map(tuple, arrays.sizes[arrays.varying()].T.tolist()))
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
    largest = dtypes.as_tensor(arrays.given()[int(arrays.sizes.prod(0).argmax())])
    if not largest.numel():
        return False
    low, high = map(float, dtypes.stored(largest).detach().float().aminmax())
    return may_be_log_features(largest.shape, list(arrays.varying()), low, high)
