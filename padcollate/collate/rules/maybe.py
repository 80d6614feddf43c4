import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from padcollate.collate.field_tree import build, leaf
from padcollate.collate.registry import register
from padcollate.collate.rules.contents import Contents, Spreader, pads_arrays
from padcollate.collate.rules.function import Keep
from padcollate.collate.rules.functions import apply_inner
from padcollate.collate.rules.nesting import NestingRule, as_options
from padcollate.collate.ruleset import RuleSet
from padcollate.errors import CollateError
from padcollate.fields.column import Column, OuterField
from padcollate.fields.field import Field, column_of, field_of
from padcollate.fields.padding import check_number
from padcollate.results import MaybeBatch
from padcollate.structure.kinds import CONTAINERS, kind_of

_IGNORED = (
    "fill={!r} is for stacked values, and {} would ignore it. Leave it out: an absent sample is "
    "empty when padded, ragged or listed, and None when kept"
)


@register("maybe")
@dataclass(frozen=True, repr=False, eq=False)
class Maybe(NestingRule):
    """Collate a field that is None or absent in some samples. Returns a `MaybeBatch`.

    >>> from padcollate import Collate, Stack
    >>> label = Maybe(Stack(shape=(), dtype=torch.int64), fill=-100)
    >>> Collate({"label": label})([{"label": 3}, {}])["label"]
    MaybeBatch(data=tensor([   3, -100]), present=tensor([ True, False]))

    Every sample keeps its place in the batch. An absent value becomes `fill` if the field is
    stacked, an empty sample if it is padded, ragged or under `Each`, and None under `Keep`. The
    field's key comes last, so the order of keys does not depend on which samples have it.

    The inner rule receives the values as it would under `Each`. A function or a plug-in rule gets
    only those that are present, and must return a tensor, a list or one of padcollate's results,
    with one entry per value. If a function returns a `PaddedBatch`, the rows of absent values hold
    `fill`. An `ArrayRule` that pads gets an empty sample for each, and so uses its own padding.

    Args:
        rule: The rule for the values, or a dict of rules for their fields, as in `Collate`. Give it
            a `shape` and a `dtype` if a whole batch may have no values.
        default: The rule for the values' array fields that the dict does not name, as in `Collate`.
        fill: The number that stands in for an absent value in a stacked field. A nonzero `fill`
            that the inner rule would ignore, or that the dtype cannot hold, raises an error.
    """

    fill: complex = dataclasses.field(default=0, kw_only=True)

    _is_optional = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("fill", check_number("fill", self.fill))
        routes, rule = self._rules
        if self.fill == 0 or routes or rule is None:
            return
        if isinstance(rule, Keep) or rule._empty_value(None) is not NotImplemented:
            raise ValueError(f"{_IGNORED.format(self.fill, rule)}.")

    def apply(self, field: Field) -> MaybeBatch:
        """Return the field as a `MaybeBatch`."""
        column = column_of(field)
        present = [value is not None for value in column.values]
        rows = [row for row, there in enumerate(present) if there]
        spreader = Spreader(rows, len(present), self.fill)
        outer = OuterField(
            column,
            self,
            locate=lambda position: (rows[position], None),
            size=len(rows),
            noun="sample",
            holds_samples=column.context.is_root(column.path),
        )
        contents = Contents(outer, self._contents(column.values), field.notes)
        if rows:
            tree = contents.walk()
            data = build(
                tree, lambda inner: _with_places(inner, contents, spreader), spreader.arrange
            )
            if not all(present):
                contents.warn_unless_shapes_are_known(tree, "a sample has no value")
        else:
            data = contents.widened(spreader).collate_nothing(spreader, "no sample has it")
        if self.fill != 0 and not spreader.used_fill:
            reason = _IGNORED.format(self.fill, "the rule for these")
            fixes = {"To leave it out": {"fill": 0}}
            raise column.make_error(CollateError, reason, fixes=fixes)
        return MaybeBatch(data, torch.from_numpy(np.array(present)).clone())

    def _takes(self, values: Sequence[Any], root: bool) -> bool:
        return not any(kind_of(value, root=root) in CONTAINERS for value in values)

    def _contents(self, values: Sequence[Any]) -> list[Any]:
        return [value for value in values if value is not None]

    def _empty_value(self, example: Any) -> Any:
        return None

    def _with_rules(self, rules: RuleSet) -> NestingRule:
        try:
            return super()._with_rules(rules)
        except ValueError:  # the new rule has no use for the fill
            return dataclasses.replace(self, fill=0, **as_options(rules))


def _with_places(column: Column, contents: Contents, spreader: Spreader) -> Any:
    """Collate a column with an entry for every sample, including those with no value.

    A rule that accepts empty samples is given one for each absent value. Any other rule is run on
    the present values, and its result is spread out.
    """
    path, values = column.path, column.values
    empty = column.rule._empty_value(values[0])
    if empty is NotImplemented or len(values) == spreader.count:
        result = apply_inner(column)
        if empty is NotImplemented and not pads_arrays(column.rule, result):
            return spreader.spread(result, column)
        if len(values) == spreader.count:
            return result
        empty = _empty_like(column, result.axes)
    padded = [empty] * spreader.count
    for row, value in zip(spreader.rows, values):
        padded[row] = value
    wide = Column(path, padded, contents.widened(spreader).context)
    return apply_inner(leaf(wide, column.rule))


def _empty_like(column: Column, axes: tuple[int, ...]) -> torch.Tensor:
    """An empty sample for a plug-in. It may have no `dim`, so `axes` come from its result."""
    first: torch.Tensor = field_of(column, column.rule).values[0].detach()
    padded = axes if max(axes) < first.ndim else (0,)
    return first[tuple(slice(0 if axis in padded else None) for axis in range(first.ndim))]
