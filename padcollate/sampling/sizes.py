"""The samples' sizes once they are padded, and how many samples may share a batch."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from padcollate._util.checks import check_choice, check_int, check_positive
from padcollate._util.formatting import listed
from padcollate.sampling.lengths import (
    OVERSIZED,
    Fields,
    Floats,
    Indices,
    Lengths,
    Namer,
    Oversized,
    by_index,
    mean,
    product,
    set_aside,
)
from padcollate.sampling.plan import Plan

DEFAULT_POOL_BATCHES = 100
# The options that may be a dict by field.
BY_FIELD = ("budget", "multiple_of", "boundaries")

_NO_LIMIT = 2**31


class TruncatingBoundaries(list[float]):
    """The boundaries of a rule that cuts longer samples to the last one."""


class ShiftedMultiple(int):
    """The `multiple_of` of a rule that rounds each length as if it were `shift` longer."""

    shift = 0


@dataclass
class BucketLimits:
    """The checked options of one field."""

    budget: float | None
    batch_size: int | None
    pool_batches: int = DEFAULT_POOL_BATCHES
    multiple_of: int | None = None
    boundaries: Iterable[float] | None = None
    oversized: Oversized = "error"

    def __post_init__(self) -> None:
        if self.budget is None and self.batch_size is None:
            raise ValueError("Give budget (a cap on count x longest), batch_size, or both.")
        if self.budget is not None:
            self.budget = check_positive("budget", self.budget)
        if self.batch_size is not None:
            self.batch_size = check_int("batch_size", self.batch_size)
        self.shift = getattr(self.multiple_of, "shift", 0)
        if self.multiple_of is not None:
            self.multiple_of = check_int("multiple_of", self.multiple_of)
        self.truncates = isinstance(self.boundaries, TruncatingBoundaries)
        if self.boundaries is not None:
            given = self.boundaries if isinstance(self.boundaries, Iterable) else ()
            steps = sorted({check_positive("Each boundary", step) for step in given})
            if not steps:
                raise ValueError(f"boundaries must list some lengths, not {self.boundaries!r}.")
            self.boundaries = steps
        self.pool_batches = check_int("pool_batches", self.pool_batches)
        check_choice("oversized", self.oversized, OVERSIZED)

    def kept(self, lengths: Lengths) -> Lengths:
        """The lengths after any truncation."""
        if self.truncates:
            return np.minimum(lengths, max(self.boundaries or ()))
        return lengths

    def rounded_up(self, lengths: Lengths) -> Lengths:
        """Each length as `Bucket` and `Pad` round it."""
        widths = self.kept(lengths)
        if self.boundaries is not None:
            steps = np.array(self.boundaries)
            widths = np.maximum(steps[np.searchsorted(steps[:-1], widths)], widths)
        if self.multiple_of is not None:
            widths = -((-self.shift - widths) // self.multiple_of) * self.multiple_of
        return widths

    def room(self, widths: Lengths) -> Indices:
        """The most samples that a batch may hold if it is padded to each of these widths."""
        if self.budget is None:
            return np.full(len(widths), min(self.batch_size or _NO_LIMIT, _NO_LIMIT), np.int64)
        most = min(self.batch_size or _NO_LIMIT, len(widths) + 1)
        with np.errstate(divide="ignore", over="ignore"):
            room: Any = np.floor(np.minimum(float(self.budget) / widths, most))
        room -= room * widths > self.budget  # the quotient may have been rounded up
        counts: Indices = np.maximum(room, 1).astype(np.int64)
        return counts


class SizedField(NamedTuple):
    """One field's lengths, and its widths once they are rounded up: an array for each axis."""

    axes: list[Lengths]
    widths: list[Lengths]
    limits: BucketLimits


class Sizes:
    """What bucketing knows of every sample.

    Attributes:
        lengths: One size for each sample. Several fields are added up, in multiples of their means.
        widths: The rounded lengths on every axis of every field.
        room: The most samples that a batch may hold if this one is in it.
        areas: The widths, limits and budget of each field that has a budget on several axes. Its
            room depends on the whole batch, since a wide image and a tall one make a square.
        oversized: The samples that fit no batch. They are either all skipped or all alone.
    """

    def __init__(
        self, fields: Fields, limits: Mapping[str | None, BucketLimits], name: Namer = by_index
    ) -> None:
        self.fields = {
            key: SizedField(
                list(map(limits[key].kept, axes)),
                list(map(limits[key].rounded_up, axes)),
                limits[key],
            )
            for key, axes in fields.items()
        }
        sized = list(self.fields.values())
        self.limits = sized[0].limits
        self.widths = [axis for field in sized for axis in field.widths]
        self.areas = [
            (np.stack(field.widths, 1).astype(np.float64), field.limits, field.limits.budget)
            for field in sized
            if len(field.widths) > 1 and field.limits.budget is not None
        ]
        found = [_find_oversized(field, key, name) for key, field in self.fields.items()]
        self.oversized = np.unique(np.concatenate(found))
        self.skipped = self.oversized if self.limits.oversized == "skip" else self.oversized[:0]
        self.alone = self.oversized[len(self.skipped) :]
        rooms = [field.limits.room(product(field.widths)) for field in sized]
        self.room: Indices = functools.reduce(np.minimum, rooms)
        self.room[self.oversized] = 1
        self.is_plain = None in fields and len(self.widths) == 1
        if self.is_plain:
            self.lengths = sized[0].axes[0]
        else:
            self._means = [mean(product(field.axes)) for field in sized]
            self.lengths = self.combined([product(field.axes) for field in sized])

    def fits(self, samples: Indices, rows: int) -> bool:
        """Whether any `rows` of these samples may be one batch."""
        return bool(rows <= self.room[samples].min()) and all(
            widths[samples].max(0).prod() * rows <= budget for widths, _, budget in self.areas
        )

    def combined(self, sizes: list[Lengths]) -> Floats:
        """The sum of one size for each field. Fields differ in unit, so each counts by its mean."""
        return functools.reduce(np.add, (size / mean for size, mean in zip(sizes, self._means)))

    def by_field(self, plan: Plan) -> dict[str | None, tuple[Lengths, Lengths]]:
        """For each field, the size of every sample, and of every batch with its padding."""
        return {
            key: (
                product(field.axes),
                product([plan.sizes, *(plan.reduce(np.maximum, axis) for axis in field.widths)]),
            )
            for key, field in self.fields.items()
        }

    def cells(self, plan: Plan) -> Lengths:
        """The size of each batch with its padding."""
        cells = [cells for _, cells in self.by_field(plan).values()]
        if self.is_plain:
            return cells[0]
        return self.combined(cells)

    def settings(self) -> dict[str, Any]:
        """The options as a saved state holds them."""
        own = {key: dataclasses.asdict(field.limits) for key, field in self.fields.items()}
        if None in own:
            return own[None]
        by_field = {option: {key: own[key][option] for key in own} for option in BY_FIELD}
        return dataclasses.asdict(self.limits) | by_field


def limits_by_field(fields: Fields, options: Mapping[str, Any]) -> dict[str | None, BucketLimits]:
    """Give each field its share of the options of `BucketLimits`."""
    for option in BY_FIELD:
        check_by_field(option, options[option], list(fields))
    budget = options["budget"]
    budgets = budget.values() if isinstance(budget, Mapping) else [budget]
    has_budget = any(value is not None for value in budgets)
    batch_size = BucketLimits(1 if has_budget else None, options["batch_size"]).batch_size

    def limits(name: str | None) -> BucketLimits:
        own = {option: of_field(value, name) for option, value in options.items()}
        own["batch_size"] = 1  # a field may have no limit of its own
        try:
            checked = BucketLimits(**own)
        except ValueError as error:
            raise (error if name is None else ValueError(f"For {name!r}: {error}")) from None
        checked.batch_size = batch_size
        return checked

    return {name: limits(name) for name in fields}


def of_field(value: Any, name: str | None) -> Any:
    """One field's part of an option, which may be a dict by field."""
    if isinstance(value, Mapping):
        return value.get(name)
    return value


def check_by_field(option: str, value: Any, names: list[str | None]) -> None:
    """With several fields an option must name those that it is for, and with none it must not."""
    if isinstance(value, Mapping):
        is_clear = names != [None] and value.keys() <= set(names)
    else:
        is_clear = value is None or len(names) == 1
    if not is_clear:
        known = "no fields" if names == [None] else f"the fields {listed(names)}"
        raise ValueError(
            f"{option} is {value!r:.80}, and the lengths have {known}. Give it as a dict by "
            "field, with the same names as the lengths."
        )


def _find_oversized(field: SizedField, key: str | None, name: Namer) -> Indices:
    """The samples that fit no batch, if any are allowed."""
    axes, widths, limits = field
    of = "" if key is None else f" for {key!r}"
    over = np.zeros(len(axes[0]), bool)
    caps = []
    if limits.budget is not None:
        over |= product(widths) > limits.budget
        rounding = "" if widths[0] is axes[0] else " once it is rounded up"
        caps.append(f"the budget of {limits.budget}{of}{rounding}")
    if limits.boundaries is not None:
        over |= functools.reduce(np.maximum, axes) > max(limits.boundaries)
        caps.append(f"the last boundary{of}, {max(limits.boundaries)}")
    return set_aside(product(axes), over, " or ".join(caps), limits.oversized, name)
