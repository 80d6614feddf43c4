"""A field of token ids, and the other fields that have an entry for each of its tokens."""

from collections.abc import Sequence
from typing import Any

from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.column import Column, shape_of
from padcollate.structure.kinds import has_axes


class Tokens:
    """A sample is one row of tokens, as `[T]` or `[1, T]`, or a row for each of its choices."""

    def __init__(self, ids: Column, *, has_choices: bool = False) -> None:
        self.name = str(ids.path[0])
        shapes = list(map(shape_of, ids.values))
        if odd := [i for i, shape in enumerate(shapes) if len(shape) not in (1, 2)]:
            raise ids.make_error(
                ShapeMismatchError,
                "a sample's ids are [tokens], [1, tokens] or [choices, tokens]",
                ids.describe_samples(odd, lambda i: f"has {ids.values[i]!r:.60}"),
                advice="Tokenize the dataset first, and leave out samples that have no text.",
            )
        self._wrapped = [len(shape) == 2 for shape in shapes]
        counts = [shape[0] if len(shape) == 2 else 1 for shape in shapes]
        if len(set(counts)) > 1:
            advice = "Give all samples the same number, since a model could pick a padded choice."
            reason = "the number of choices differs"
            raise ids.mismatch(ShapeMismatchError, reason, "choices:", counts, advice=advice)
        self.choices = counts[0] if counts[0] > 1 or (has_choices and all(self._wrapped)) else None
        self._context = ids.context
        self.lengths = [shape[-1] for shape in shapes]
        if self.choices:
            owners = [i for i in range(len(shapes)) for _ in range(self.choices)]
            self._context = ids.context.at_positions(owners)
            self.lengths = _lengths(self.rows(ids).values)

    def rows(self, column: Column) -> Column:
        """The field's value for each row of tokens."""
        if self.choices is None:
            return Column(column.path, self.unwrapped(column), self._context)
        absent = [None] * self.choices
        values = [v if has_axes(v) and len(v) == self.choices else absent for v in column.values]
        return Column(column.path, [row for value in values for row in value], self._context)

    def unwrapped(self, column: Column) -> Sequence[Any]:
        """Without the batch axis that a tokenizer or a processor gives a single sample."""
        if self.choices is not None:
            return column.values
        values = list(column.values)
        for position, shape in enumerate(map(shape_of, values)):
            is_row = self._wrapped[position] or shape[1:2] == [self.lengths[position]]
            if len(shape) > 1 and shape[0] == 1 and is_row:
                values[position] = values[position][0]
        return values

    def misfits(self, rows: Column) -> list[int]:
        """The rows that do not have an entry for each token."""
        found = _lengths(rows.values)
        return [i for i, (ours, theirs) in enumerate(zip(self.lengths, found)) if ours != theirs]

    def misfit_error(self, rows: Column, advice: str) -> CollateError:
        found = _lengths(rows.values)

        def detail(row: int) -> str:
            count = f"{found[row]} entries" if found[row] >= 0 else "no list"
            choice = f", in choice {row % self.choices}" if self.choices else ""
            return f"has {count} for {self.lengths[row]} tokens{choice}"

        return rows.make_error(
            ShapeMismatchError,
            f"it must have an entry for each token of {self.name!r}",
            rows.describe_samples(self.misfits(rows), detail),
            advice=advice,
        )


def _lengths(values: Sequence[Any]) -> list[int]:
    return [len(value) if has_axes(value) else -1 for value in values]
