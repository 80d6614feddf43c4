"""Choose the `Collate` that fits a dataset.

A scan keeps no data, so rules are inferred from, and tried on, made-up values: a few for each
signature that a field was seen with.
"""

import functools
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from padcollate.check.describe import ITEM, OF_OBJECTS, OVER_FLOAT64, SCIPY, UNEVEN, Signature
from padcollate.check.profile import Profile, Role
from padcollate.collate import Collate, Each, Keep, Maybe, Pad, Rule, Sparse, Stack
from padcollate.collate.chosen_padding import label_options
from padcollate.collate.infer_rules import as_each, as_maybe
from padcollate.collate.ruleset import RuleSet, entries_code
from padcollate.errors import CollateError, Offer
from padcollate.fields import dtypes
from padcollate.fields.arrays import suggested_dim
from padcollate.structure.kinds import CONTAINERS, Kind
from padcollate.structure.walk import FieldPath, leaves, path_name, plain_key

# With more rules than this, a fix shows its own entry and not the whole `Collate`.
_MOST_SHOWN = 20
# The inferrer then pads only the axes that vary.
_STACKING = RuleSet((), Stack())
_WIDER = {"float32": "float64", "complex64": "complex128"}


class Fitter:
    """Makes the `Collate` for a dataset's profiles, and the code of variations on it."""

    def __init__(self, profiles: Mapping[FieldPath, Profile]) -> None:
        self._profiles = profiles
        usual = [profile for profile in profiles.values() if profile.role is Role.USUAL]
        self.rules = {p.path: rule for p in usual if (rule := _fitted_rule(p)) is not None}

    def collate(self, *, nested: bool = False) -> Collate:
        """`nested` also batches the items of the lists that are otherwise kept."""
        rules = dict(self.rules)
        for path, rule in self.rules.items():
            if nested and isinstance(rule, Keep):
                rules[path] = each_rule(self._profiles[path]) or rule
        return self._collate(rules)

    def offer(self, purpose: str, changes: Mapping[FieldPath, Rule]) -> Offer:
        """The code of the fitted `Collate`, with some rules replaced."""
        if len(self.rules) > _MOST_SHOWN:
            named = {self._name(path, rule): rule for path, rule in changes.items()}
            return Offer(f"{purpose}, put in the dict of rules", entries_code(named))
        kept = {p: r for p, r in self.rules.items() if not any(p[: len(c)] == c for c in changes)}
        return Offer(purpose, repr(self._collate({**kept, **changes})))

    def _collate(self, rules: Mapping[FieldPath, Rule]) -> Collate:
        # As the default, a rule reaches only samples that are arrays.
        if () in rules and self._profiles[()].signature.rank and not isinstance(rules[()], Keep):
            return Collate(rules[()])
        return Collate({self._name(path, rule): rule for path, rule in rules.items()})

    def _name(self, path: FieldPath, rule: Rule) -> Hashable:
        keys = tuple(map(plain_key, path))
        name = path_name(keys)
        # A literal key with a dot wins over a dotted name, but only in a batch that has it.
        is_ambiguous = self._has_dotted_key and (len(keys) > 1 or isinstance(rule, Maybe))
        return keys if is_ambiguous else name

    @functools.cached_property
    def _has_dotted_key(self) -> bool:
        return any("." in str(path[-1]) for path in self._profiles if path and path[-1] is not ITEM)


def _fitted_rule(profile: Profile) -> Rule | None:
    """The plainest rule that takes a field's usual values. None stands for the default, `Stack`."""
    signature = profile.signature
    if signature.kind in CONTAINERS or signature.kind is Kind.TEXT:
        return None
    if signature.kind in (Kind.OTHER, Kind.NONE, Kind.EMPTY_LIST):
        return Keep()
    if signature.type == SCIPY:
        is_row = signature.rank == 1 or (signature.rank == 2 and profile.usual_size(0) == 1)
        return Sparse(layout="csr" if is_row else "coo")
    if "sparse" in signature.type:
        return None
    if all(found.is_array() for found in profile.usual):
        return next(_candidates(profile))  # one dtype and rank need no trial, and may be large
    return _first_that_takes_extremes(profile)


def _first_that_takes_extremes(profile: Profile) -> Rule | None:
    """The first candidate that takes a field's smallest and largest usual values."""
    signature = profile.signature
    shapes = [[profile.usual_size(axis) for axis in range(signature.rank)] for _ in range(2)]
    for axis in profile.variable_axes:
        shapes[0][axis] = profile.shapes[:, axis].min()
        shapes[1][axis] = profile.shapes[:, axis].max()
    may_be_empty = not signature.rank or not shapes[0][0]
    usual = [found for found in profile.usual if may_be_empty or found.kind is not Kind.EMPTY_LIST]
    values = [_made_up(found, shape) for found in usual for shape in shapes]
    return next((rule for rule in _candidates(profile) if _takes(rule, values)), Keep())


def _candidates(profile: Profile) -> Iterator[Rule | None]:
    """Rules that pad a field's variable axes, from the plainest to the most explicit."""
    free, rank = profile.variable_axes, profile.signature.rank
    shape = tuple(None if axis in free else profile.usual_size(axis) for axis in range(rank))
    layouts: list[dict[str, Any]] = [{"shape": shape}]
    # With the sizes fixed, a bad sample is rejected even in a batch of equally bad ones.
    has_bad_sizes = set(profile.varying()) - set(free) or profile.swapped
    if not has_bad_sizes:
        layouts.insert(0, {"dim": suggested_dim(free, rank)} if free and rank > 1 else {})
        if not free:
            yield None
    if profile.signature.kind is Kind.NUMERIC:
        rule, ignoring = (Pad, padding_options(profile)) if free else (Stack, {})
        for layout in layouts:
            yield rule(**layout, **ignoring)
            if dtype := exact_dtype([profile.signature, *profile.usual]):
                yield rule(**{**layout, "dtype": dtypes.parse(dtype), **ignoring})


def padding_options(profile: Profile) -> dict[str, Any]:
    """Those that a `Pad` needs if the field holds labels."""
    if profile.signature.dtype is None:
        return {}
    return label_options(profile.path, dtypes.parse(profile.signature.dtype))


def exact_dtype(signatures: Sequence[Signature]) -> str | None:
    """The first signature's dtype, widened to hold the numbers of all. None if no dtype can."""
    dtype = str(signatures[0].dtype)
    hardest = max(signature.hard_number for signature in signatures)
    if dtype == "int64" or not hardest:
        return dtype
    if hardest == OVER_FLOAT64:
        return None
    return _WIDER.get(dtype, dtype)


def maybe_rule(profile: Profile) -> Rule:
    """A `Maybe` that takes every value of a field, and its absence."""
    values = [*_all_made_up(profile), None]
    rule = as_maybe(values, _STACKING, False, profile.path[-1:])
    return rule if _takes(rule, values) else Maybe(Keep())


def each_rule(profile: Profile) -> Rule | None:
    """An `Each` that takes every list in a field, if their items are worth batching."""
    lists = [value for value in _all_made_up(profile) if value is not None]
    if ITEM not in profile.children or not all(isinstance(value, list) for value in lists):
        return None
    rule = as_each(lists, _STACKING, profile.path[-1:])
    if rule is None or rule == Each(Keep()) or not _takes(rule, [*lists, []]):
        return None
    return rule


def _takes(rule: Rule | None, values: list[Any]) -> bool:
    """Whether the values collate without a warning, and to one form together and alone."""
    collate = Collate({} if rule is None else {"x": rule}, default=Stack())
    forms = []
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for batch in (values, *([value] for value in values)):
            try:
                parts = leaves(collate([{"x": value} for value in batch]))
            except (CollateError, UserWarning):
                return False
            forms.append({p: (v.dtype, v.ndim) for p, v in parts if isinstance(v, torch.Tensor)})
    return all(form == forms[0] for form in forms)


def _all_made_up(profile: Profile) -> list[Any]:
    """Values that show every signature of a field and of its parts, and each axis's extremes."""
    parts = {key: _all_made_up(child) for key, child in profile.children.items()}
    has_one_class = len({found.module for found in profile.groups if found.keys is not None}) == 1
    values: list[Any] = []
    for signature, group in profile.groups.items():
        if signature in (UNEVEN, OF_OBJECTS):
            # Lists of two lengths, so that their items are not taken for fields.
            items = parts.get(ITEM, [object()])
            values += [items, [*items, items[0]]]
        elif signature.keys and has_one_class and signature.keys <= parts.keys():
            values += _made_up_containers(signature, parts)
        else:
            # A tuple of numbers is given as a list, so that it gets one rule.
            listed = signature._replace(not_a_list=False)
            shapes = group.shapes()
            values += [_made_up(listed, shape) for shape in (shapes.min(0), shapes.max(0))]
    return values


def _made_up_containers(signature: Signature, parts: Mapping[Hashable, list[Any]]) -> list[Any]:
    """Enough of them to hold every value of every part."""
    keys = [key for key in parts if key in (signature.keys or ())]
    rows = islice(zip(*(cycle(parts[key]) for key in keys)), max(len(parts[key]) for key in keys))
    if signature.kind is Kind.SEQUENCE and 0 in keys:
        return list(rows)
    return [dict(zip(keys, row)) for row in rows]


def _made_up(signature: Signature, shape: Any) -> Any:
    """A value with this signature and shape, or an object that only `Keep` takes."""
    if signature.kind is Kind.TEXT_LIST and signature.not_a_list:
        return np.array([""])
    if signature.kind is not Kind.NUMERIC or "sparse" in signature.type:
        plain = {Kind.NONE: None, Kind.TEXT: "", Kind.TEXT_LIST: [""], Kind.EMPTY_LIST: []}
        return plain.get(signature.kind, object())
    if not signature.python:
        zero = torch.zeros((), dtype=dtypes.parse(signature.dtype), device="cpu")
        return zero.expand(list(map(int, shape)))
    value: Any = np.zeros((), signature.dtype)[()]
    # Only NumPy numbers give a list any other dtype.
    if not signature.rank or signature.dtype in ("bool", "int64", "float32", "complex64"):
        value = value.item()
    if signature.hard_number:
        value += signature.hard_number
    for size in reversed(shape):
        value = [value] * int(size)
    return tuple(value) if signature.not_a_list else value
