"""Propose changes of rules that might fix an error. `advice` tries them before offering any."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from padcollate.collate.fixes import infer_rules
from padcollate.collate.ruleset import RuleSet, is_optional, resolve
from padcollate.collate.scope import RuleScope
from padcollate.fields import dtypes
from padcollate.fields.arrays import Arrays, suggested_dim
from padcollate.fields.context import Fault, Remedy
from padcollate.rules import ArrayRule, Keep, Pad, Rule, Stack
from padcollate.rules.base import array_options, with_options
from padcollate.structure.kinds import Kind, kind_of
from padcollate.structure.paths import Path
from padcollate.structure.walk import children, loose_columns

NEGATIVE = 'If these are decibels or logarithms, 0 is not silence: add value="min" to the Pad.'

_MOST_OPTIONAL = 8


class Candidate(NamedTuple):
    purpose: str
    changes: Mapping[Path, Rule]
    # Whether it changes only options or padding, and so may be added to another fix.
    mild: bool = False
    note: str | None = None


def candidates(scope: RuleScope, fault: Fault) -> Iterator[Candidate]:
    path, rule = fault.path, scope.chosen.get(fault.path)
    for purpose, fix in fault.fixes.items():
        is_options = isinstance(fix, Mapping)
        changed = (rule and with_options(rule, fix)) if is_options else resolve(fix)
        if changed is not None:
            yield Candidate(purpose, {path: changed}, is_options and "truncate" not in fix)
    for remedy in fault.remedies:
        if remedy is Remedy.PAD:
            yield from _padding(path, fault.values, rule)
        elif remedy is Remedy.MAYBE:
            yield from _optional(scope, fault, rule)
        elif remedy is Remedy.EACH:
            if each := infer_rules.as_each(fault.values, _rules_at(scope, path)):
                yield Candidate("To collate each list's items", {path: each})
        elif remedy is Remedy.KEEP:
            yield Candidate("To get the values as a list", {path: Keep()})
        elif remedy is Remedy.EXPLICIT_SHAPES and rule is not None:
            full = infer_rules.with_explicit_shapes(rule, fault.values, scope.is_root(path))
            if full != rule:
                yield Candidate("To set the shape and dtype", {path: full})


def _rules_at(scope: RuleScope, path: Path) -> RuleSet:
    routes = scope.rules.below(path[len(scope.base) :], scope.samples)
    if not routes and path == scope.base and path in scope.chosen and scope.rules.default:
        return RuleSet.of({(): scope.chosen[path]}, scope.rules.default)
    return RuleSet(tuple(routes), scope.rules.default)


def _optional(scope: RuleScope, fault: Fault, rule: Rule | None) -> Iterator[Candidate]:
    path, values = fault.path, fault.values
    if any(value is None for value in values):
        varies = isinstance(rule, ArrayRule) and not isinstance(rule, Stack)
        if rule and varies and (emptying := with_options(rule, {"none": "empty"})):
            emptying = infer_rules.with_explicit_shapes(emptying, values, False)
            yield Candidate("To treat None as empty", {path: emptying})
        maybe = infer_rules.as_maybe(values, _rules_at(scope, path), scope.is_root(path))
        yield Candidate("To allow None", {path: maybe})
    elif all(kind_of(value) in (Kind.MAPPING, Kind.DATACLASS) for value in values):
        counts = Counter(key for value in values for key, _ in children(value))
        partial = [key for key, count in counts.items() if count < len(values)]
        if 0 < len(partial) <= _MOST_OPTIONAL:
            columns, changes = loose_columns(values), {}
            for key in partial:
                rules = _rules_at(scope, (*path, key))
                if not any(r.rest == () and is_optional(r.rule) for r in rules.routes):
                    changes[(*path, key)] = infer_rules.as_maybe(columns[key], rules, False)
            yield Candidate("To allow absent keys", changes)


def _padding(path: Path, values: Sequence[Any], rule: Rule | None) -> Iterator[Candidate]:
    arrays = infer_rules.as_arrays(values, rule)
    if arrays is None or not (varying := arrays.varying()):
        return
    dim = suggested_dim(varying, arrays.rank)
    options = array_options(rule) if isinstance(rule, ArrayRule) else {}
    if isinstance(rule, Stack) and rule.shape is not None:
        options["shape"] = rule.shape
    if isinstance(rule, Pad):
        # Sizes and steps were chosen for the old axes.
        reset = {"size": None, "multiple_of": None, "truncate": False}
        if changed := with_options(rule, {"dim": dim, **reset}):
            yield Candidate("If it really varies", {path: changed}, True)
    elif rule is not None and hasattr(rule, "dim") and len(varying) == 1:
        if changed := with_options(rule, {"dim": dim}):
            yield Candidate("If it is the axis that varies", {path: changed}, True)
    else:
        note = NEGATIVE if _has_negatives(arrays) else None
        purpose = "To pad that axis" if len(varying) == 1 else "To pad those axes"
        yield Candidate(purpose, {path: Pad(dim=dim, **options)}, True, note)
        shapes = list(map(tuple, arrays.sizes[varying].T.tolist()))
        if isinstance(rule, Stack) and (fixed := fixed_size(dim, Counter(shapes), options)):
            yield Candidate(fixed[0], {path: fixed[1]}, False, note)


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


def _has_negatives(arrays: Arrays) -> bool:
    if not arrays.dtype.is_floating_point or arrays.device.type == "meta":
        return False
    first = dtypes.as_tensor(arrays.given()[int(arrays.sizes.prod(0).argmax())])
    return bool((dtypes.stored(first).float() < 0).any())
