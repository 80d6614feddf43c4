"""`Maybe`: the rule for a field that some samples lack."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from padcollate._util.checks import check_number
from padcollate.collate.field_tree import build
from padcollate.collate.registry import register
from padcollate.collate.rules.function import Keep
from padcollate.collate.rules.nesting import (
    NestingRule,
    as_options,
    collate_nothing,
    walk_contents,
    warn_unless_shapes_are_known,
)
from padcollate.collate.rules.spreading import Spreader
from padcollate.collate.ruleset import RuleSet
from padcollate.errors import CollateError
from padcollate.fields.column import OuterField
from padcollate.fields.field import Field, column_of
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
        outer = OuterField(column, self, counts=present, has_items=False)
        if rows:
            tree = walk_contents(outer, self._contents(column.values))
            data = build(tree, spreader.collate, spreader.arrange)
            if not all(present):
                warn_unless_shapes_are_known(outer, tree, "a sample has no value")
        else:
            data = collate_nothing(outer, spreader, "no sample has it")
        if self.fill != 0 and not spreader.used_fill:
            reason = _IGNORED.format(self.fill, "the rule for these")
            fixes = {"To leave it out": {"fill": 0}}
            raise column.make_error(CollateError, reason, fixes=fixes)
        return MaybeBatch(data, torch.from_numpy(np.array(present)).clone())

    def _claims(self, values: Sequence[Any], root: bool) -> bool:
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
