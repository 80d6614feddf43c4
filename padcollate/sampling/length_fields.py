"""Lengths with several fields or axes, and the options that apply to each field."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate._util.formatting import listed
from padcollate.sampling.lengths import Lengths, as_lengths
from padcollate.sampling.planners.pooled import BucketLimits

_MOST_AXES = 8
_BY_FIELD = ("budget", "multiple_of", "boundaries")


class SizedField(NamedTuple):
    """`name` is None where the lengths are one array."""

    name: str | None
    axes: list[Lengths]
    limits: BucketLimits


def as_fields(given: Any) -> dict[str | None, list[Lengths]]:
    """Each field's checked lengths, one array for each of its axes."""
    is_named = isinstance(given, Mapping) and all(
        isinstance(key, str) and isinstance(value, Iterable) for key, value in given.items()
    )
    if not is_named or not given:
        return {None: _as_axes(given, "")}
    fields = {name: _as_axes(values, f" in {name!r}") for name, values in given.items()}
    if len({len(axes[0]) for axes in fields.values()}) > 1:
        counts = ", ".join(f"{name!r} has {len(axes[0]):,}" for name, axes in fields.items())
        raise ValueError(
            f"The fields have different numbers of lengths: {counts}. Give each field one length "
            "for each sample, in dataset order."
        )
    return fields


def with_limits(fields: dict[str | None, list[Lengths]], **options: Any) -> list[SizedField]:
    """Give each field its share of the options of `BucketLimits`."""
    for option in _BY_FIELD:
        _check_by_field(option, options[option], list(fields))
    budget = options["budget"]
    budgets = budget.values() if isinstance(budget, Mapping) else [budget]
    has_budget = any(value is not None for value in budgets)
    size = BucketLimits(1 if has_budget else None, options["batch_size"]).batch_size

    def limits(name: str | None) -> BucketLimits:
        own: dict[str, Any] = {
            k: v.get(name) if isinstance(v, Mapping) else v for k, v in options.items()
        }
        own["batch_size"] = 1  # a field may have no limit of its own
        try:
            checked = BucketLimits(**own)
        except ValueError as error:
            raise (error if name is None else ValueError(f"For {name!r}: {error}")) from None
        checked.batch_size = size
        return checked

    return [SizedField(name, axes, limits(name)) for name, axes in fields.items()]


def settings(fields: list[SizedField]) -> dict[str, Any]:
    """The options as a saved state holds them."""
    own = {field.name: dataclasses.asdict(field.limits) for field in fields}
    if None in own:
        return own[None]
    by_field = {option: {name: own[name][option] for name in own} for option in _BY_FIELD}
    return own[fields[0].name] | by_field


def _check_by_field(option: str, value: Any, names: list[str | None]) -> None:
    if not isinstance(value, Mapping):
        if value is not None and len(names) > 1:
            raise ValueError(
                f"The lengths have the fields {listed(names)}, so {option} must say which it is "
                f"for: {option}={{{names[0]!r}: ...}}."
            )
    elif names == [None]:
        raise ValueError(
            f"{option} names the fields {listed(value)}, and the lengths have no fields. Give "
            "the lengths as a dict with those keys."
        )
    elif unknown := [name for name in value if name not in names]:
        raise ValueError(
            f"{option} names the field {listed(unknown)}, and the lengths have only "
            f"{listed(names)}. Fix the name, or add that field's lengths."
        )


def _as_axes(given: Any, where: str) -> list[Lengths]:
    if isinstance(given, torch.Tensor):
        given = given.detach().to("cpu", torch.float64)
    elif isinstance(given, Iterable) and iter(given) is given:
        given = list(given)
    table = _as_table(given)
    if table is None:
        return [as_lengths(given, lambda index: f"sample {index}{where}")]
    if not 0 < table.shape[1] <= _MOST_AXES:
        raise ValueError(
            f"The lengths{where} have shape {list(table.shape)}. Give one row for each sample, "
            f"with the sizes of at most {_MOST_AXES} axes, or one number, such as its len()."
        )
    return [as_lengths(axis, lambda index: f"sample {index}{where}") for axis in table.T]


def _as_table(given: Any) -> Lengths | None:
    """None unless every sample has the same number of sizes."""
    is_listed = isinstance(given, list | tuple)
    if not (len(given) and np.ndim(given[:1]) > 1 if is_listed else np.ndim(given) == 2):
        return None
    try:
        table = np.asarray(given)
    except ValueError:
        return None
    return table if table.ndim == 2 else None
