"""A field of token ids, and the other fields that have an entry for each of its tokens."""

from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.column import Column
from padcollate.structure.kinds import has_axes


class Tokens:
    """A sample is one row of tokens, as `[T]` or `[1, T]`, or a row for each of its choices."""

    def __init__(self, ids: Column, *, has_choices: bool = False) -> None:
        self.name = str(ids.path[0])
        self._context = ids.context
        shapes = ids.shapes()
        self.lengths = [shape[-1] for shape in shapes if shape]
        self._wrapped = [len(shape) == 2 for shape in shapes]
        self.choices = None
        if set(map(len, shapes)) == {1}:
            return
        count = _choice_count(ids)
        if count > 1 or (has_choices and all(self._wrapped)):
            self.choices = count
        if self.choices:
            owners = [position for position in range(len(shapes)) for _ in range(count)]
            self._context = ids.context.at_positions(owners)
            self.lengths = _lengths(self.rows(ids))

    def rows(self, column: Column) -> Column:
        """The field's value for each row of tokens."""
        if self.choices is None:
            return self.unwrapped(column)
        absent = [None] * self.choices
        values = [v if has_axes(v) and len(v) == self.choices else absent for v in column.values]
        return Column(column.path, [row for value in values for row in value], self._context)

    def unwrapped(self, column: Column) -> Column:
        """Without the batch axis that a tokenizer or a processor gives a single sample."""
        shapes = column.shapes()
        if self.choices is not None or max(map(len, shapes)) < 2:
            return column
        wrapped = [
            len(shape) > 1 and shape[0] == 1 and (is_wrapped or shape[1] == length)
            for shape, is_wrapped, length in zip(shapes, self._wrapped, self.lengths)
        ]
        return without_first_axis(column, wrapped)

    def misfits(self, rows: Column) -> list[int]:
        """The rows that do not have an entry for each token."""
        found = _lengths(rows)
        if found == self.lengths:
            return []
        return [i for i, (ours, theirs) in enumerate(zip(self.lengths, found)) if ours != theirs]

    def misfit_error(self, rows: Column, advice: str) -> CollateError:
        found = _lengths(rows)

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


def without_first_axis(column: Column, wrapped: list[bool]) -> Column:
    """The column with the only row of each value that is `wrapped` in place of that value."""
    if not any(wrapped):
        return column
    values = [
        value[0] if is_wrapped else value for value, is_wrapped in zip(column.values, wrapped)
    ]
    return Column(column.path, values, column.context)


def _choice_count(ids: Column) -> int:
    shapes = ids.shapes()
    if odd := [position for position, shape in enumerate(shapes) if len(shape) not in (1, 2)]:
        raise ids.make_error(
            ShapeMismatchError,
            "a sample's ids are [tokens], [1, tokens] or [choices, tokens]",
            ids.describe_samples(odd, lambda i: f"has {ids.values[i]!r:.60}"),
            advice="Tokenize the dataset first, and leave out samples that have no text.",
        )
    counts = [shape[0] if len(shape) == 2 else 1 for shape in shapes]
    if len(set(counts)) > 1:
        advice = (
            "Give all samples the same number, since a model could pick a padded choice. For a "
            f"model of your own, batch any number with Collate({{{ids.path[0]!r}: Each(Pad())}})."
        )
        reason = "the number of choices differs"
        raise ids.mismatch(ShapeMismatchError, reason, "choices:", counts, advice=advice)
    return counts[0]


def _lengths(column: Column) -> list[int]:
    return [shape[0] if shape else -1 for shape in column.shapes()]
