"""`Contents`: what `Each` or `Maybe` has found in a field, collated by its inner rules."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from padcollate.collate.field_tree import leaf, walk
from padcollate.collate.rules.base import ArrayRule, Rule
from padcollate.collate.rules.function import FunctionRule, Keep
from padcollate.collate.rules.functions import apply_inner, keeps_structure_with_nothing
from padcollate.collate.rules.nesting import is_built_in, knows_structure, takes_whole
from padcollate.collate.ruleset import RuleSet
from padcollate.errors import CollateError, DtypeMismatchError, StructureMismatchError
from padcollate.fields import dtypes
from padcollate.fields.column import Column, OuterField, Remedy
from padcollate.results import ListBatch, MaybeBatch, PackedRows, PaddedBatch, RaggedBatch
from padcollate.results.base import filler, holds
from padcollate.results.nested import as_fields, has_fields
from padcollate.results.padded import as_signed
from padcollate.structure.containers import container_of
from padcollate.structure.kinds import Batch, type_name
from padcollate.structure.walk import FieldPath, children


class Spreader:
    """Puts the first `len(rows)` entries of a result at `rows`, in a batch of `count`."""

    def __init__(self, rows: list[int], count: int, fill: complex = 0) -> None:
        self.rows = rows
        self.count = count
        self.fill = fill
        self.used_fill = False

    def arrange(self, entries: list[Any]) -> list[Any]:
        placed = [None] * self.count
        for row, entry in zip(self.rows, entries):
            placed[row] = entry
        return placed

    def spread(self, batch: Batch, column: Column) -> Any:
        """`batch` is what a rule made of `column`."""
        if has_fields((), batch):
            container = container_of(batch)
            parts = [self.spread(part, column) for _, part in children(batch)]
            placed = container.rebuild(batch, container.keys(batch), parts)
            for name, entries in container.per_sample(batch).items():
                container.set_per_sample(placed, name, self.arrange(entries))
            return placed
        if _entry_count(batch) != len(column.values):
            raise column.make_error(
                CollateError,
                f"the rule returned a {type_name(batch)}, and absent values can be filled in only "
                "in a tensor, list or result with one entry for each value",
            )
        if isinstance(batch, MaybeBatch):
            return batch._replace(
                data=Spreader(self.rows, self.count).spread(batch.data, column),
                present=self._rows(batch.present, 0, column),
            )
        if isinstance(batch, PaddedBatch | RaggedBatch | PackedRows | ListBatch):
            return self._with_lengths(batch, column)
        if isinstance(batch, list):
            return self.arrange(batch)
        if batch.layout is not torch.strided:
            return self._sparse(batch)
        self._check_fill(batch, column)
        return self._rows(batch, self.fill, column)

    def _with_lengths(self, batch: Batch, column: Column) -> Any:
        lengths = self._rows(batch.lengths, 0, column)
        if isinstance(batch, PaddedBatch):
            self._check_fill(batch.data, column)
            return batch._replace(data=self._rows(batch.data, self.fill, column), lengths=lengths)
        if isinstance(batch, RaggedBatch) and not self.rows:
            return batch._replace(values=batch.values.narrow(batch.axes[0], 0, 0), lengths=lengths)
        return batch._replace(lengths=lengths)

    def _rows(self, tensor: Tensor, fill: complex, column: Column) -> Tensor:
        if len(self.rows) == self.count == len(tensor):
            return tensor
        out = column.allocate((self.count, *tensor.shape[1:]), tensor.dtype, tensor.device)
        index = torch.tensor(self.rows, dtype=torch.int64, device=tensor.device)
        out.copy_(filler(fill, tensor.dtype))
        as_signed(out).index_copy_(0, index, as_signed(tensor[: len(self.rows)]))
        return out

    def _sparse(self, batch: Tensor) -> Tensor:
        entries = batch.to_sparse_coo().coalesce()
        indices = entries.indices().clone()
        indices[0] = torch.tensor(self.rows, device=indices.device)[indices[0]]
        size = (self.count, *batch.shape[1:])
        placed = torch.sparse_coo_tensor(
            indices, entries.values(), size, device=batch.device, check_invariants=False
        )
        return placed.coalesce().to_sparse(layout=batch.layout)

    def _check_fill(self, batch: Tensor, column: Column) -> None:
        self.used_fill = True
        if not holds(batch.dtype, self.fill):
            wider = dtypes.exact([batch], self.fill)
            raise column.make_error(
                DtypeMismatchError,
                f"fill={self.fill!r} does not fit {dtypes.name(batch.dtype)}",
                advice="Choose another fill, or a wider dtype.",
                fixes={"To widen the data": {"dtype": wider}} if wider else None,
            )


def _entry_count(batch: Batch) -> int | None:
    if isinstance(batch, PaddedBatch | RaggedBatch | PackedRows | ListBatch | MaybeBatch):
        return len(batch[-1])
    is_array = isinstance(batch, Tensor) and batch.ndim > 0
    return len(batch) if is_array or isinstance(batch, list) else None


class Contents:
    """The items of a field's lists, or its values that are not None. There may be none at all."""

    def __init__(
        self, outer: OuterField, values: Sequence[Any], notes: dict[Hashable, Any]
    ) -> None:
        self._outer = outer
        self._rules: RuleSet = outer.rule._rules
        self.context = outer.column.context.inside(outer, values, notes)

    def as_placeholder(self, values: Sequence[Any]) -> Contents:
        """With made-up values, which show the structure of a batch that has none."""
        outer = self._outer._replace(size=len(values), is_placeholder=True)
        return Contents(outer, values, self.context.notes)

    def widened(self, spreader: Spreader) -> Contents:
        """With a position for every sample, including those that have no value."""
        outer = self._outer._replace(size=spreader.count, locate=lambda position: (position, None))
        wide = Contents(outer, self.context.samples, self.context.notes)
        wide.context.rules.update(self.context.rules)
        for path, values in self.context.values.items():
            wide.context.values[path] = spreader.arrange(list(values))
        return wide

    def walk(self) -> Column:
        base, values = self.context.base, self.context.samples
        column = Column(base, values, self.context)
        routes, default = self._rules
        only_rule = None if routes else default
        if only_rule is not None and takes_whole(only_rule, values, self._outer.holds_samples):
            return leaf(column, only_rule)
        walk(column, routes, default)
        if routes:
            _order_by_rules(column, [(*base, *route.literal_path()) for route in routes])
        return column

    def warn_unless_shapes_are_known(self, tree: Column, what: str) -> None:
        """Warn early if a batch with no contents at all would fail, or have another structure.

        A `Collate` checks each field once, since that may call a user's function twice more.
        """
        made, check = self.context.checks_made, (tree.path, id(self._outer.rule))
        if made is None or check in made:
            return
        if risk := self._risk_with_nothing(tree):
            self._outer.column.warn(f"{what}. {risk}", None, Remedy.EXPLICIT_SHAPES)
        made.add(check)

    def _risk_with_nothing(self, tree: Column) -> str | None:
        named = {route.literal_path() for route in self._rules.routes} or {()}
        all_named = all(column.path[len(tree.path) :] in named for column in tree.leaves())
        if not all_named or not knows_structure(self._outer.rule):
            return "A batch of only such samples needs the inner rule's shape and dtype"
        for column in tree.leaves():
            if isinstance(column.rule, FunctionRule) and not keeps_structure_with_nothing(column):
                return (
                    f"For a batch of only such samples {column.rule!r} gets an empty list, and "
                    "then fails or gives another structure. Handle that list, or use a rule with "
                    "shape and dtype"
                )
        return self._risk_of_another_container()

    def _risk_of_another_container(self) -> str | None:
        """Only dicts and tuples can be rebuilt from the fields' names."""
        for path, values in self.context.values.items():
            model, is_container = values[0], path not in self.context.rules
            if is_container and not _gives_dict(model) and type(model) not in (tuple, list):
                return (
                    "A batch of only such samples gives a dict where this one gives a "
                    f"{type(model).__name__}. Return dicts from the dataset to get one type in "
                    "every batch"
                )
        return None

    def collate_nothing(self, spreader: Spreader, what: str) -> Any:
        """Build a batch of `spreader.count` empty entries from the rules alone."""
        routes, default = self._rules
        rules: dict[FieldPath, Rule | None] = {route.literal_path(): route.rule for route in routes}
        rules = rules or {(): default}

        def part(path: FieldPath) -> Any:
            if path in rules:
                rule = rules[path]
                if rule is None or _needs_values(rule):
                    raise self._unknown_structure(what)
                return self._empty_field((*self.context.base, *path), rule, spreader)
            below = (found[len(path)] for found in rules if found[: len(path)] == path)
            parts: dict[Hashable, Any] = {key: part((*path, key)) for key in dict.fromkeys(below)}
            if parts.keys() == set(range(len(parts))):
                return as_fields(*[parts[key] for key in range(len(parts))])
            return parts

        return part(())

    def _empty_field(self, path: FieldPath, rule: Rule, spreader: Spreader) -> Any:
        if isinstance(rule, Keep):
            return [None] * spreader.count
        empty = rule._empty_value(None)
        if empty is not NotImplemented and spreader.count:
            return apply_inner(leaf(Column(path, [empty] * spreader.count, self.context), rule))
        # Run the rule on a placeholder sample, which is then removed from the result.
        values = [] if empty is NotImplemented else [empty]
        if isinstance(rule, ArrayRule) and not values:
            shape = [size or 0 for size in rule.shape or ()]
            values = [torch.zeros(shape, dtype=rule.dtype, device="cpu")]
        column = leaf(Column(path, values, self.as_placeholder(values).context), rule)
        result = apply_inner(column)
        if spreader.count and pads_arrays(rule, result):
            return apply_inner(leaf(Column(path, values * spreader.count, self.context), rule))
        return spreader.spread(result, column)

    def _unknown_structure(self, what: str) -> CollateError:
        example = f"{type(self._outer.rule).__name__}(Pad(shape=(None, 4), dtype=torch.float32))"
        return self._outer.column.make_error(
            StructureMismatchError,
            f"{what}, so the batch's structure is unknown",
            (),
            Remedy.EXPLICIT_SHAPES,
            advice=f"Give the inner rule a shape and a dtype, as in {example}, or return an empty "
            "array of the right shape from the dataset.",
        )


def _needs_values(rule: Rule) -> bool:
    # A user's own Rule or function may be able to handle an empty list of values.
    return (isinstance(rule, ArrayRule) or is_built_in(rule)) and not knows_structure(rule)


def _order_by_rules(column: Column, named: list[FieldPath]) -> None:
    """Order dict keys as the rules list them, which is the only order an empty batch can have."""
    if column.children is None:
        return

    def rank(key: Hashable) -> int:
        path = (*column.path, key)
        return next((i for i, found in enumerate(named) if found[: len(path)] == path), len(named))

    if _gives_dict(column.values[0]):
        column.children = {key: column.children[key] for key in sorted(column.children, key=rank)}
    for child in column.children.values():
        _order_by_rules(child, named)


def _gives_dict(container: Any) -> bool:
    is_mapping = isinstance(container, Mapping)
    return type(container) is dict or (is_mapping and container_of(container).kept_whole)


def pads_arrays(rule: Rule, result: Any) -> bool:
    """Whether a plug-in pads. If so it gets empty samples, since only it knows its pad value."""
    return isinstance(rule, ArrayRule) and isinstance(result, PaddedBatch)
