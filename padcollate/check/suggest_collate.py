"""Choose the `Collate` that fits the fields' profiles."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from padcollate._util.explanation import Offer
from padcollate.check.observation import ITEM
from padcollate.check.profile import Profile, Role
from padcollate.check.signature import SCIPY, Mark
from padcollate.collate import Collate, Each, Maybe
from padcollate.collate.ruleset import entries_code
from padcollate.fields.arrays import suggested_dim
from padcollate.rules import Keep, Pad, Rule, Sparse, Stack
from padcollate.structure.kinds import CONTAINERS, Kind
from padcollate.structure.paths import FieldPath, exact_names, path_name, plain_key

# With more rules than this, a fix shows its own entry and not the whole `Collate`.
_MOST_SHOWN = 20
_WIDER = {"float32": "float64", "complex64": "complex128"}


class Fitter:
    def __init__(self, profiles: Mapping[FieldPath, Profile], *, overflowed: bool) -> None:
        self._profiles = profiles
        self._overflowed = overflowed
        self._children: dict[FieldPath, list[Profile]] = {}
        for path, profile in profiles.items():
            if path:
                self._children.setdefault(path[:-1], []).append(profile)

    def collate(self, *, nested: bool = False) -> Collate:
        """`nested` also batches what is inside the lists and objects that are otherwise kept."""
        if not nested:
            return self._collate(self._rules)
        rules = dict(self._rules)
        for path, rule in self._rules.items():
            if isinstance(rule, Keep):
                inner = dict(self._explicit_rules(self._profiles[path]))
                if not all(isinstance(found, Keep) for found in inner.values()):
                    del rules[path]
                    rules |= inner
        return self._collate(rules)

    def offer(self, purpose: str, changes: Mapping[FieldPath, Rule]) -> Offer:
        """The code of the fitted `Collate`, with some rules replaced."""
        if len(self._rules) > _MOST_SHOWN:
            named = {self._name(path, rule): rule for path, rule in changes.items()}
            return Offer(f"{purpose}, put in the dict of rules", entries_code(named))
        kept = {p: r for p, r in self._rules.items() if not any(p[: len(c)] == c for c in changes)}
        return Offer(purpose, repr(self._collate({**kept, **changes})))

    def maybe(self, path: FieldPath) -> Maybe:
        return Maybe(self._inner_rules(self._profiles[path]))

    def each(self, path: FieldPath) -> Each | None:
        """For a list whose items have been seen, and are worth batching."""
        items = self._profiles.get((*path, ITEM))
        if items is None or self._overflowed or not self._profiles[path].has_only_lists:
            return None
        rules = self._inner_rules(items, optional=items.has_none())
        return None if isinstance(rules, Keep) else Each(rules)

    @functools.cached_property
    def _rules(self) -> dict[FieldPath, Rule]:
        usual = [p for p in self._profiles.values() if p.role is Role.USUAL]
        return {p.path: rule for p in usual if (rule := _rule(p)) is not None}

    def _collate(self, rules: Mapping[FieldPath, Rule]) -> Collate:
        # As the default, a rule reaches only samples that are arrays.
        if () in rules and self._profiles[()].signature.rank and not isinstance(rules[()], Keep):
            return Collate(rules[()])
        if () in rules and self._profiles[()].signature.kept_whole:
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

    def _inner_rules(self, profile: Profile, *, optional: bool = False) -> Any:
        if optional:
            return self.maybe(profile.path)
        rules = dict(self._explicit_rules(profile))
        if profile.path in rules:
            return rules[profile.path]
        names = exact_names([path[len(profile.path) :] for path in rules])
        return dict(zip(names, rules.values()))

    def _explicit_rules(self, profile: Profile) -> Iterator[tuple[FieldPath, Rule]]:
        """Rules with shapes and dtypes, for the samples in which this field has a value."""
        path, children = profile.path, self._children.get(profile.path, [])
        if profile.signature.kind not in CONTAINERS:
            yield path, self.each(path) or _array_rule(profile)
        elif not children or self._overflowed or not profile.has_one_type():
            yield path, Keep()
        else:
            for child in children:
                if child.has_none() or child.count() < profile.count(without_none=True):
                    yield child.path, self.maybe(child.path)
                else:
                    yield from self._explicit_rules(child)


def _rule(profile: Profile) -> Rule | None:
    """None where stacking, the default, is right."""
    signature = profile.signature
    if signature.kind in CONTAINERS:
        return Keep() if signature.kept_whole else None
    if signature.kind in (Kind.OTHER, Kind.NONE, Kind.EMPTY_LIST) or _has_no_dtype(profile):
        return Keep()
    if signature.kind is Kind.TEXT_LIST and (profile.has_empty_lists or _mixes_types(profile)):
        return Keep()  # or a batch of only empty lists would be taken for numbers
    if signature.type == SCIPY:
        return _sparse(profile)
    if signature.kind is not Kind.NUMERIC or "sparse" in signature.type:
        return None
    return _dense(profile)


def _dense(profile: Profile) -> Rule | None:
    options: dict[str, Any] = {}
    if _needs_shape(profile):
        options["shape"] = _pattern(profile, profile.variable_axes)
    if _needs_dtype(profile):
        options["dtype"] = exact_dtype(profile)
    needs_rule = bool(options or _mixes_types(profile) or profile.variable_axes)
    # With no rule, each item of a tuple is a field of float64, which is not rounded.
    if Mark.ROUNDED in profile.marked and (needs_rule or Mark.NOT_A_LIST not in profile.marked):
        options["dtype"], needs_rule = exact_dtype(profile), True
    if not profile.variable_axes:
        return Stack(**options) if needs_rule else None
    if "shape" not in options and profile.signature.rank > 1:
        options["dim"] = suggested_dim(profile.variable_axes, profile.signature.rank)
    return Pad(**options)


def _mixes_types(profile: Profile) -> bool:
    """Whether some values are lists, and others tuples or arrays of strings."""
    return 0 < profile.marked.get(Mark.NOT_A_LIST, 0) < len(profile.indices)


def _needs_shape(profile: Profile) -> bool:
    # With the sizes fixed, a bad sample is rejected even in a batch of equally bad ones.
    has_bad_sizes = set(profile.varying()) - set(profile.variable_axes) or profile.swapped
    return bool(has_bad_sizes) or (profile.has_empty_lists and profile.signature.rank > 1)


def _needs_dtype(profile: Profile) -> bool:
    return profile.mixes_numbers or (profile.has_empty_lists and profile.signature.dtype != "int64")


def is_rounded(profile: Profile) -> bool:
    """Whether float32 rounds this field. A fixed-length tuple is not: its items are float64."""
    return Mark.ROUNDED in profile.marked and _rule(profile) is not None


def _array_rule(profile: Profile) -> Rule:
    signature = profile.signature
    is_odd = any(other.kind is not Kind.NONE for other in profile.odd) or profile.swapped
    if signature.kind is not Kind.NUMERIC or is_odd or _has_no_dtype(profile):
        return Keep()
    if "sparse" in signature.type:
        return Keep()
    varying = profile.varying()
    if profile.has_empty_lists:
        varying = sorted({0, *varying})
    options = {"shape": _pattern(profile, varying), "dtype": exact_dtype(profile)}
    return Pad(**options) if varying else Stack(**options)  # type: ignore[arg-type]


def _sparse(profile: Profile) -> Sparse:
    is_row = profile.signature.rank == 1 or (
        profile.signature.rank == 2 and profile.usual_size(0) == 1
    )
    return Sparse(layout="csr" if is_row else "coo")


def _pattern(profile: Profile, free: Any) -> tuple[int | None, ...]:
    return tuple(
        None if a in free else profile.usual_size(a) for a in range(profile.signature.rank)
    )


def exact_dtype(profile: Profile) -> str | None:
    dtype = profile.signature.dtype
    too_large = profile.mixes_numbers and Mark.OVER_FLOAT32 in profile.marked
    return _WIDER.get(dtype or "", dtype) if too_large or Mark.ROUNDED in profile.marked else dtype


def _has_no_dtype(profile: Profile) -> bool:
    return profile.mixes_numbers and Mark.OVER_FLOAT64 in profile.marked
