"""Choose the `Collate` that fits a dataset, and get the fixes for a field's unusual values.

A scan keeps no data, so this collates made-up values: a few for each signature that a field was
seen with.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from padcollate.check.describe import ITEM, NESTED, SCIPY, Extent, Signature
from padcollate.check.profile import Profile, Profiles, Role
from padcollate.collate import Collate, Each, Keep, Pad, Rule, Sparse, Stack
from padcollate.collate.chosen_padding import label_options
from padcollate.collate.fixes import NEGATIVE
from padcollate.collate.infer_rules import as_each, with_explicit_shapes
from padcollate.collate.ruleset import RuleSet
from padcollate.errors import Advice, CollateError, Explanation
from padcollate.fields import dtypes
from padcollate.fields.arrays import suggested_dim
from padcollate.structure.kinds import CONTAINERS, Batch, Kind, Sample
from padcollate.structure.walk import FieldPath, exact_names, leaves

Rules = Mapping[FieldPath, Rule]

_MOST_FIXES = 2
_PLAIN_VALUES = {Kind.NONE: None, Kind.TEXT: "", Kind.TEXT_LIST: [""], Kind.EMPTY_LIST: []}


def fitted_rules(profiles: Profiles) -> Rules:
    """The rule for each usual field that the default, `Stack`, does not suit."""
    usual = [profile for profile in profiles.values() if profile.role is Role.USUAL]
    return {p.path: rule for p in usual if (rule := _fitted_rule(p)) is not None}


def with_nested_rules(profiles: Profiles, rules: Rules) -> Rules:
    """`rules`, with `Each` for the kept lists whose items can be batched."""
    nested = dict(rules)
    for path, rule in rules.items():
        if isinstance(rule, Keep) and ITEM in profiles[path].children:
            lists = made_up(profiles[path])
            # With `Stack` as the default, only the axes that vary are padded.
            each = as_each(lists, RuleSet((), Stack()), path[-1:])
            if each not in (None, Each(Keep())) and _takes(each, [*lists, []]):
                nested[path] = each or rule
    return nested


def collate_of(profiles: Profiles, rules: Rules) -> Collate:
    # As the default, a rule reaches only samples that are arrays.
    if () in rules and profiles[()].signature.rank and not isinstance(rules[()], Keep):
        return Collate(rules[()])
    paths = [path for path in profiles if ITEM not in path]
    names = dict(zip(paths, exact_names(paths)))
    return Collate({names[path]: rule for path, rule in rules.items()})


def offered_fixes(collate: Callable[[list[Sample]], Batch], batch: list[Sample]) -> list[Advice]:
    """The first fixes that collating this batch offers."""
    try:
        collate(batch)
    except Exception as error:
        explanation = Explanation.of(error)
        fixes = [offer for offer in explanation.offers() if offer.is_fix]
        return [*fixes[:_MOST_FIXES], *(line for line in explanation.advice if line == NEGATIVE)]
    return []


def _fitted_rule(profile: Profile) -> Rule | None:
    signature = profile.signature
    if signature.kind in (*CONTAINERS, Kind.TEXT):
        return None
    if signature.kind is Kind.TEXT_LIST:
        if len(profile.usual) == 1:
            return None
        return Keep()
    if signature.kind is not Kind.NUMERIC:
        return Keep()
    if signature.type == SCIPY:
        is_row = signature.rank == 1 or (signature.rank == 2 and profile.usual_shape()[0] == 1)
        return Sparse(layout="csr" if is_row else "coo")
    if "sparse" in signature.type:
        return None
    return _dense_rule(profile)


def _dense_rule(profile: Profile) -> Rule | None:
    """The plain rule, or one with an explicit dtype where lists would give batches several."""
    plain = _plain_rule(profile)
    if all(found.is_array() for found in profile.usual):
        return plain  # one dtype and rank need no trial, and may be large
    values = made_up(profile)
    explicit = with_explicit_shapes(plain or Stack(), values, False)
    return next((rule for rule in (plain, explicit) if _takes(rule, values)), Keep())


def _plain_rule(profile: Profile) -> Rule | None:
    """The plainest rule that pads a field's variable axes."""
    free = profile.variable_axes
    rank = profile.signature.rank
    options: dict[str, Any] = {}
    if set(profile.varying()) - set(free) or len(profile.swapped):
        # With the sizes fixed, a bad sample is rejected even in a batch of equally bad ones.
        sizes = enumerate(profile.usual_shape())
        options["shape"] = tuple(None if axis in free else size for axis, size in sizes)
    elif free and rank > 1:
        options["dim"] = suggested_dim(free, rank)
    if free:
        return Pad(**options, **label_options(profile.path, dtypes.parse(profile.signature.dtype)))
    return Stack(**options) if options else None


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


def made_up(
    profile: Profile, odd: Iterable[Signature] = (), given: Mapping[FieldPath, list[Any]] = {}
) -> list[Any]:
    """Values that show a field's usual signatures and extreme sizes, and those of its parts.

    Args:
        odd: More signatures of this field to show.
        given: The values to use for some of its parts.
    """
    if profile.path in given:
        return given[profile.path]
    parts = {key: made_up(child, (), given) for key, child in profile.children.items()}
    values: list[Any] = []
    for signature in [*profile.usual, *odd] if profile.role is Role.USUAL else profile.groups:
        if signature in NESTED:
            # Lists of two lengths, so that their items are not taken for fields.
            items = parts.get(ITEM, [object()])
            values += [items, [*items, items[0]]]
        elif signature.keys is not None:
            values += _made_up_containers(signature, parts)
        elif signature.kind is not Kind.EMPTY_LIST or _may_be_empty(profile):
            shapes = _extremes(profile, signature)
            if profile.role is not Role.USUAL and signature.type == "tuple":
                signature = signature._replace(type="list")  # so that it gets one rule
            values += [made_up_value(signature, shape) for shape in shapes]
    return values


def _may_be_empty(profile: Profile) -> bool:
    """False if an empty list is reported as having the wrong size."""
    if profile.role is not Role.USUAL or not profile.signature.rank:
        return True
    return 0 in profile.variable_axes or not profile.usual_shape()[0]


def _extremes(profile: Profile, signature: Signature) -> list[Any]:
    """The smallest and largest shapes, apart from those that are reported as mistakes."""
    if profile.role is Role.USUAL and signature.rank == profile.signature.rank:
        is_variable = np.isin(range(signature.rank), profile.variable_axes)
        ends = (profile.shapes.min(0), profile.shapes.max(0))
        return [np.where(is_variable, end, profile.usual_shape()) for end in ends]
    shapes = profile.groups[signature].shapes()
    return [shapes.min(0), shapes.max(0)]


def _made_up_containers(signature: Signature, parts: Mapping[Any, list[Any]]) -> list[Any]:
    """Enough of them to hold every value of every part."""
    own = {key: values for key, values in parts.items() if key in (signature.keys or ())}
    if not own:
        return [{}]
    rows = islice(zip(*map(cycle, own.values())), max(map(len, own.values())))
    if signature.kind is Kind.SEQUENCE and 0 in own:
        return list(rows)
    return [dict(zip(own, row)) for row in rows]


def made_up_value(signature: Signature, shape: Any, extent: Extent = (0, 0)) -> Any:
    """A value with this signature and shape, or an object that only `Keep` takes."""
    sizes = list(map(int, shape))
    if signature.kind is not Kind.NUMERIC:
        return _PLAIN_VALUES.get(signature.kind, object())
    if signature.type == SCIPY:
        import scipy.sparse

        return scipy.sparse.coo_array(tuple(sizes), dtype=signature.dtype)
    if "sparse" in signature.type:
        return torch.ones(1, device="cpu").to_sparse()
    if not signature.python:
        row = torch.linspace(*extent, sizes[-1] if sizes else 1, device="cpu")
        return row.view(sizes[-1:]).to(dtypes.parse(signature.dtype)).expand(sizes)
    value: Any = np.zeros((), signature.dtype)[()]
    # Only NumPy numbers give a list any other dtype.
    if not signature.rank or signature.dtype in ("bool", "int64", "float32", "complex64"):
        value = value.item()
    if signature.hard_number:
        value += signature.hard_number
    for size in reversed(sizes):
        value = [value] * size
    if signature.type == "tuple":
        return tuple(value)
    return value
