"""`Field`: a column as a rule sees it, with its values validated as arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from padcollate._util.checks import check_choice, check_int
from padcollate.errors import (
    CollateError,
    ShapeMismatchError,
)
from padcollate.fields import writing
from padcollate.fields.arrays import (
    NO_OPTIONS,
    ArrayOptions,
    Arrays,
    Dim,
    Pattern,
    read_plain,
    suggested_dim,
)
from padcollate.fields.column import Column, Context
from padcollate.fields.convert import not_numbers, to_arrays
from padcollate.fields.python_numbers import NotNumbers
from padcollate.fields.writing import PadValue, check_pad_value
from padcollate.results import PaddedBatch, RaggedBatch
from padcollate.results.base import sample_axes, with_layout
from padcollate.structure.walk import FieldPath

# Every batch asks these the same few questions.
_sample_axes = functools.lru_cache(maxsize=256, typed=True)(sample_axes)
_with_layout = functools.cache(with_layout)


class Field:
    """One field of every sample in a batch. This is what `Rule.apply` receives.

    >>> field = Field(("tokens",), [[1, 2, 3], [4]])
    >>> field.lengths(), field.pad().data.tolist()
    ([3, 1], [[1, 2, 3], [4, 0, 0]])

    The members that treat the values as arrays, such as `dtype` and `pad`, first validate that they
    are arrays of one rank, dtype and device, and raise `CollateError` otherwise. `dim` is always an
    axis of a sample, without the batch axis.

    Attributes:
        path: The tuple of keys that leads from a sample to this field.
    """

    # Those of the `ArrayRule` that reads the values, if they are to be tensors.
    _options: ArrayOptions | None = None
    _arrays: Arrays | None = None

    def __init__(self, path: FieldPath, values: Sequence[Any]) -> None:
        self.path = path
        self._column = Column(path, values, Context(values))

    @property
    def values(self) -> list[Any]:
        """The field's value in each sample, as a list.

        Under an `ArrayRule` the values are tensors, which must not be modified in place.
        """
        if self._options is None:
            return list(self._column.values)
        return self._validated().tensors()

    def error(
        self,
        positions: int | Iterable[int],
        reason: str,
        *,
        kind: type[CollateError] = CollateError,
        detail: Callable[[int], str] | None = None,
        advice: str | None = None,
        fixes: Mapping[str, Any] | None = None,
    ) -> CollateError:
        """Return an exception to raise, whose message names this field and the samples at fault.

        Args:
            positions: The batch position, or positions, of the samples at fault.
            reason: What is wrong. It follows the field's name in the message.
            kind: The exception's class: `CollateError` or a subclass.
            detail: A function from a position to the text that follows that sample's name.
            advice: A sentence to add after the samples.
            fixes: A dict from a purpose, such as "To make room", to another rule or to a dict of
                changes to this rule's options. Each fix is tried on this batch, and is shown as
                code to paste if it works.
        """
        listed = positions if isinstance(positions, Iterable) else [positions]
        lines = self._column.describe_samples([int(position) for position in listed], detail)
        return self._column.make_error(kind, reason, lines, advice=advice, fixes=fixes)

    def require_same(
        self,
        name: str,
        traits: Sequence[Hashable],
        *,
        kind: type[CollateError] = CollateError,
        shown: Sequence[str] | None = None,
        advice: str | None = None,
        fixes: Mapping[str, Any] | None = None,
    ) -> None:
        """Raise an error unless all samples have the same trait, naming those in the minority.

        Args:
            name: What the trait is called in the message, such as "sample rate".
            traits: One hashable value for each sample.
            kind: The exception's class: `CollateError` or a subclass.
            shown: The text to show for each sample. By default it is `str(trait)`.
            advice: A sentence to add, as in `error`.
            fixes: Fixes to try and offer, as in `error`.
        """
        if len(set(traits)) > 1:
            reason, texts = f"the {name} differs", shown or list(map(str, traits))
            boxed = [(trait,) for trait in traits]  # so that None counts as a trait
            raise self._column.mismatch(
                kind, reason, name, boxed, texts, advice=advice, fixes=fixes, infer=False
            )

    def nearest(self, *keys: Hashable) -> list[Any] | None:
        """Return the values of the closest field that has one of these keys, or None if none has.

        It looks in this field's own container first, and then in each container around that.
        """
        found = self._column.context.nearest(self.path, keys)
        return None if found is None else list(found)

    @property
    def notes(self) -> dict[Hashable, Any]:
        """A dict shared by all fields of this batch, for rules that must keep several fields
        aligned.
        """
        return self._column.context.notes

    def with_values(self, values: Sequence[Any]) -> Field:
        """Return a copy of this field with other values, to pass to another rule's `apply`.

        Raises `ValueError` unless there is one value for each sample.
        """
        if len(values) != len(self._column.values):
            raise ValueError(
                f"There are {len(values)} values for {len(self._column.values)} samples."
            )
        return field_of(Column(self.path, values, self._column.context))

    def as_arrays(self, rule: Any) -> Field:
        """Return this field as the `ArrayRule` `rule` would receive it from `Collate`.

        The rule's `dtype`, `shape` and `none` options then apply to the values.
        """
        if self._options is rule:
            return self
        plain = self._options is None and self._arrays is None
        values = self._column if plain else self.with_values(self._validated().tensors())._column
        return field_of(values, rule)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the samples, after any cast that the rule's `dtype` option asks for."""
        return self._validated().dtype

    @property
    def device(self) -> torch.device:
        """The device that the samples are on."""
        return self._validated().device

    @property
    def ndim(self) -> int:
        """The number of axes of each sample."""
        return self._validated().rank

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each sample, as a list of tuples."""
        return self._validated().shapes()

    def lengths(self, dim: int = 0) -> list[int]:
        """Return each sample's size on the axis `dim`, as a list."""
        arrays = self._validated()
        return list(arrays.sizes[self._axes(arrays, dim)[0]])

    def varying_axes(self) -> list[int]:
        """Return the axes whose size differs between the samples of this batch."""
        return self._validated().varying()

    def allocate(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        value: complex | None = None,
        device: torch.device | str = "cpu",
    ) -> Tensor:
        """Return a new tensor for the rule's output, filled with `value`.

        Without `value` the tensor is uninitialised, and the rule must write all of it. In a worker
        process a large tensor is placed in shared memory, so it is sent without a copy. Raises
        `CollateError` if the tensor would exceed the `Collate`'s `max_bytes`, and
        `DtypeMismatchError` if `value` does not fit `dtype`.
        """
        if value is None:
            return self._column.allocate(shape, dtype, torch.device(device))
        fill = writing.checked_fill(self._column, value, dtype, self._arrays)
        return self._column.allocate(shape, dtype, torch.device(device)).copy_(fill)

    def stack(self) -> Tensor:
        """Return the samples stacked along a new first axis.

        Raises `ShapeMismatchError` unless they all have the same shape.
        """
        if self._arrays is None:
            stacked = writing.stack_unvalidated(self._column, self._options or NO_OPTIONS)
            if stacked is not None:
                return stacked
        arrays = self._validated()
        arrays.require_equal(())
        return writing.stack(arrays)

    def join(self, dim: int = 0) -> RaggedBatch:
        """Return the samples concatenated along `dim`, as a `RaggedBatch`.

        Raises `ShapeMismatchError` if they differ in size on any other axis.
        """
        arrays = self._validated()
        (axis,) = axes = self._axes(arrays, dim)
        kind: type[RaggedBatch] = _with_layout(RaggedBatch, axes, "right")
        arrays.require_equal(axes)
        return kind(writing.join(arrays, axis), arrays.lengths(axis))

    def pad(
        self,
        dim: Dim = 0,
        *,
        size: int | Sequence[int] | None = None,
        value: PadValue = 0,
        side: Literal["right", "left"] = "right",
    ) -> PaddedBatch:
        """Return the samples as a `PaddedBatch`, padded on `dim` to `size` or to the longest.

        `value` and `side` are as in `Pad`. Raises `ShapeMismatchError` if a sample is longer than
        `size`, or if the samples differ in size on any other axis.
        """
        arrays = self._validated()
        axes = self._axes(arrays, dim)
        kind: type[PaddedBatch] = _with_layout(PaddedBatch, axes, side)
        arrays.require_equal(axes)
        widths = {axis: max(arrays.sizes[axis]) for axis in axes}
        if size is not None:
            for axis, width in _per_axis(axes, size).items():
                if widths[axis] > width:
                    raise self._too_long(axis, width)
                widths[axis] = width
        data = writing.pad(arrays, widths, check_pad_value(value), side == "left")
        return kind._make((data, arrays.lengths(axes[0] if isinstance(dim, int) else axes)))

    def truncate(
        self, dim: Dim, size: int | Sequence[int], *, keep: Literal["start", "end"] = "start"
    ) -> Field:
        """Return this field with each sample cut to at most `size` on `dim`.

        `keep` says which part of a longer sample remains: its "start" or its "end".
        """
        check_choice("keep", keep, ("start", "end"))
        arrays = self._validated()
        limits = _per_axis(self._axes(arrays, dim), size)
        if all(max(arrays.sizes[axis]) <= limit for axis, limit in limits.items()):
            return self
        field = field_of(self._column, self._options or NO_OPTIONS)
        field._arrays = arrays.truncated(limits, keep == "end")
        return field

    def _validated(self) -> Arrays:
        if self._arrays is None:
            self._arrays = validate_arrays(self._column, self._options or NO_OPTIONS)
        return self._arrays

    def _axes(self, arrays: Arrays, dim: int | Sequence[int]) -> tuple[int, ...]:
        """`dim` as non-negative axes of the samples."""
        if not arrays.rank:
            reason, fixes = "it holds scalars, with no axis", {"To batch numbers": "stack"}
            raise self._column.make_error(ShapeMismatchError, reason, fixes=fixes)
        if isinstance(dim, list):
            dim = tuple(dim)
        try:
            return _sample_axes(dim, arrays.rank)
        except ValueError:
            shown = dim if isinstance(dim, int) or len(dim) != 1 else dim[0]
            better = suggested_dim(arrays.varying() or [arrays.rank - 1], arrays.rank)
            raise self._column.make_error(
                ShapeMismatchError,
                f"dim={shown} does not fit samples of shape {arrays.shape(0)}. dim counts a "
                "sample's axes, without the batch axis",
                fixes={"To use the axis that varies": {"dim": better}},
            ) from None

    def _too_long(self, axis: int, limit: int) -> CollateError:
        lengths = self.lengths(axis)
        return self._column.make_error(
            ShapeMismatchError,
            f"axis {axis} may be at most {limit} long",
            self._column.describe_samples(
                [position for position, length in enumerate(lengths) if length > limit],
                lambda position: f"has length {lengths[position]}",
            ),
            infer=True,
            advice="Raise that limit to keep every value.",
            fixes={"To cut off the end": {"truncate": "keep_start"}},
        )


def _per_axis(axes: tuple[int, ...], size: int | Sequence[int]) -> dict[int, int]:
    sizes = size if isinstance(size, Sequence) else [size] * len(axes)
    if len(sizes) != len(axes):
        raise ValueError(f"size={size} needs one entry for each axis in dim.")
    return {axis: check_int("size", size, least=0) for axis, size in zip(axes, sizes)}


def field_of(column: Column, options: ArrayOptions | None = None) -> Field:
    """The column as a rule sees it. With `options`, its values are tensors."""
    field = Field.__new__(Field)
    field.path = column.path
    field._column = column
    field._options = options
    return field


def validated_field(column: Column, options: ArrayOptions) -> Field:
    """As `field_of`, but it raises at once unless the values belong together."""
    field = field_of(column, options)
    field._arrays = validate_arrays(column, options)
    return field


def column_of(field: Field) -> Column:
    if field._options is None:
        return field._column
    return field.with_values(field.values)._column


def validate_arrays(column: Column, options: ArrayOptions = NO_OPTIONS) -> Arrays:
    """The column's values as `Arrays`, or an error that names the samples at fault."""
    try:
        arrays = read_plain(column, options) or to_arrays(column, options)
    except NotNumbers as error:
        raise not_numbers(column, error) from None
    if options.shape is not None:
        _require_shape(arrays, options.shape)
    return arrays


def _require_shape(arrays: Arrays, pattern: Pattern) -> None:
    # The pattern, with None for each size that some sample lacks.
    freed = tuple(
        wanted if sizes.count(wanted or 0) == arrays.count else None
        for sizes, wanted in zip(arrays.sizes, pattern)
    )
    if arrays.rank == len(pattern) and freed == pattern:
        return
    shapes = arrays.shapes()
    odd = [position for position, shape in enumerate(shapes) if not fits_pattern(shape, pattern)]
    raise arrays.column.make_error(
        ShapeMismatchError,
        f"the rule asks for shape={pattern}",
        arrays.column.describe_samples(odd, lambda i: f"has {list(shapes[i])}"),
        infer=True,
        advice="Fix those samples, or put None in shape for each axis that may vary.",
        fixes={"If that axis varies": {"shape": freed}},
    )


def fits_pattern(shape: Sequence[int], pattern: Pattern) -> bool:
    sizes_fit = all(wanted in (None, size) for size, wanted in zip(shape, pattern))
    return sizes_fit and len(shape) == len(pattern)
