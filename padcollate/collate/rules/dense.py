"""The rules that give each sample a row of one dense tensor: `Stack`, `Pad` and `Bucket`."""

import bisect
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from padcollate._util.checks import check_choice, check_int
from padcollate.collate.registry import register
from padcollate.collate.rules.base import ArrayRule, Rounding
from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.arrays import free_dims, marked_axes, suggested_dim
from padcollate.fields.field import Field
from padcollate.fields.writing import PadValue, check_pad_value
from padcollate.results import PaddedBatch
from padcollate.structure.walk import FieldPath

_KEPT: dict[str, Literal["start", "end"]] = {"keep_start": "start", "keep_end": "end"}
# 8, 12, 16, 24, 32, ...: with two steps per doubling, rounding up adds less than a third of a row.
_DEFAULT_BOUNDARIES = tuple(base << shift for shift in range(59) for base in (8, 12))


@register("stack")
@dataclass(frozen=True, kw_only=True, repr=False)
class Stack(ArrayRule):
    """Stack samples that all have the same shape along a new first axis.

    >>> Stack()([[1, 2], [3, 4]])
    tensor([[1, 2],
            [3, 4]])
    """

    _verb = "stack"

    def apply(self, field: Field) -> torch.Tensor:
        """Return the field as a `[B, ...]` tensor. Unequal shapes raise `ShapeMismatchError`."""
        return field.as_arrays(self).stack()


@register("pad")
@dataclass(frozen=True, kw_only=True, repr=False)
class Pad(ArrayRule):
    """Pad samples to the longest in the batch, or to a fixed `size`. Returns a `PaddedBatch`.

    >>> data, lengths = Pad()([[1, 2, 3], [4]])
    >>> data
    tensor([[1, 2, 3],
            [4, 0, 0]])

    Axes that are not padded must have the same size in every sample.

    Args:
        dim: The axis to pad, or a tuple of axes. Axes are those of a sample, without the batch
            axis. It is required for samples with several axes, unless `shape` marks them with None.
        value: The padding value: a number, "min" for each sample's own minimum, or "edge" or "wrap"
            as in `numpy.pad`. With these three, an empty sample is padded with 0.
        side: The side to pad: "right" or "left".
        multiple_of: Round the padded size up to a multiple of this. It may be a tuple with one
            entry for each axis in `dim`.
        size: A fixed size to pad to. It may be a tuple with one entry for each axis in `dim`.
        truncate: What to do with a sample longer than `size`. False raises `ShapeMismatchError`,
            "keep_start" cuts off its end, and "keep_end" cuts off its start.
        return_lengths: If False, return only the padded tensor instead of a `PaddedBatch`.
    """

    dim: int | tuple[int, ...] | None = None
    value: PadValue = 0
    side: Literal["right", "left"] = "right"
    multiple_of: int | tuple[int, ...] | None = None
    size: int | tuple[int, ...] | None = None
    truncate: Literal[False, "keep_start", "keep_end"] = False
    return_lengths: bool = True

    _verb = "pad"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("side", self.side, ("right", "left"))
        check_choice("truncate", self.truncate, (False, "keep_start", "keep_end"))
        check_choice("return_lengths", self.return_lengths, (True, False))
        self._set("value", check_pad_value(self.value))
        self._set("dim", _numbers("dim", self.dim, None))
        count = len(free_dims(self))
        for option in ("size", "multiple_of"):
            given = _numbers(option, getattr(self, option), 1)
            if isinstance(given, tuple) and len(given) != count:
                raise ValueError(f"{option}={given} needs one entry for each axis in dim.")
            self._set(option, given)
        for place in range(count):
            size, step = _nth(self.size, place), _nth(self.multiple_of, place)
            if size and step and size % step:
                raise ValueError(f"size={size} is not a multiple of multiple_of={step}.")
        if self.truncate and self._limit(0) is None:
            raise ValueError("truncate needs a length to cut at: give size too.")

    def apply(self, field: Field) -> PaddedBatch | torch.Tensor:
        """Return the field as a `PaddedBatch`, or as a tensor if `return_lengths` is False."""
        field = field.as_arrays(self)
        if self.dim is None and field.ndim > 1 and not marked_axes(self.shape):
            raise self._needs_dim(field)
        dims = free_dims(self)
        if self.truncate:
            for place, dim in enumerate(dims):
                field = field.truncate(dim, self._limit(place) or 0, keep=_KEPT[self.truncate])
        sizes = None
        if self._rounds():
            sizes = [self._width(max(field.lengths(dim)), place) for place, dim in enumerate(dims)]
        batch = field.pad(
            dims if len(dims) > 1 or isinstance(self.dim, tuple) else dims[0],
            size=sizes,
            value=self.value,
            side=self.side,
        )
        if self.return_lengths:
            return batch
        return batch.data

    def _rounds(self) -> bool:
        return self.size is not None or self.multiple_of is not None

    def _roundings(self, shape: Sequence[int]) -> list[Rounding]:
        cuts = bool(self.truncate)
        return [
            Rounding(shape[dim], _nth(self.multiple_of, place), self._boundaries(place), cuts)
            for place, dim in enumerate(free_dims(self))
            if -len(shape) <= dim < len(shape)
        ]

    def _boundaries(self, place: int) -> tuple[int, ...] | None:
        """The sizes that the `place`-th padded axis may get, if they are few."""
        if size := _nth(self.size, place):
            return (size,)
        return None

    def _empty_value(self, example: Any) -> Any:
        return []

    def _alters(self) -> bool:
        return bool(self.truncate)

    def _limit(self, place: int) -> int | None:
        """The longest sample allowed on the `place`-th padded axis."""
        return _nth(self.size, place)

    def _width(self, longest: int, place: int) -> int:
        """The size that the `place`-th padded axis gets. `Field.pad` refuses longer samples."""
        width = longest
        if steps := self._boundaries(place):
            if longest > steps[-1]:
                return steps[-1]
            width = steps[bisect.bisect_left(steps, longest)]
        return width + -width % (_nth(self.multiple_of, place) or 1)

    def _needs_dim(self, field: Field) -> CollateError:
        rank, varying = field.ndim, field.varying_axes()
        purpose = "To pad what varies in this batch" if varying else "To pad the last axis"
        return field.error(
            (),
            f"samples have {rank} axes, such as {list(field.shapes[0])}, and padding the wrong "
            "one would hide a mistake, so dim must be given",
            kind=ShapeMismatchError,
            fixes={purpose: {"dim": suggested_dim(varying or [rank - 1], rank)}},
        )


@register("bucket")
@dataclass(frozen=True, kw_only=True, repr=False)
class Bucket(Pad):
    """Pad to the next of a few fixed lengths, so that a compiled model sees few shapes.

    >>> Bucket([4, 8])([[1, 2, 3, 4, 5], [6]]).data.shape
    torch.Size([2, 8])

    It takes the options of `Pad`, but `size` is an upper limit here rather than a fixed size. This
    rule does not group samples of similar length. `make_loader` does that when it has `lengths`,
    and gives each boundary one batch size.

    Args:
        boundaries: The lengths to pad to. A batch gets the smallest one that is at least as long as
            its longest sample. The default is 8, 12, 16, 24, 32 and so on. A sample longer than the
            last boundary raises `ShapeMismatchError`, unless `truncate` is set.
    """

    boundaries: Sequence[int] | None = dataclasses.field(default=None, kw_only=False)

    def __post_init__(self) -> None:
        if self.boundaries is not None:
            given = self.boundaries if isinstance(self.boundaries, Iterable) else ()
            steps = sorted({check_int("Each boundary", step) for step in given})
            if not steps:
                raise ValueError(f"boundaries must list some lengths, not {self.boundaries!r}.")
            self._set("boundaries", tuple(steps))
        super().__post_init__()

    def _rounds(self) -> bool:
        return True

    def _boundaries(self, place: int) -> tuple[int, ...]:
        steps = tuple(self.boundaries or _DEFAULT_BOUNDARIES)
        if limit := self._limit(place):
            return (*steps[: bisect.bisect_left(steps, limit)], limit)
        return steps

    def _limit(self, place: int) -> int | None:
        limits = [super()._limit(place), self.boundaries[-1] if self.boundaries else None]
        return min(filter(None, limits), default=None)


def holds_labels(path: FieldPath) -> bool:
    """Whether the field is named as labels, or is inside one that is and is not a mask."""
    for key in reversed(path):
        if isinstance(key, str) and key.endswith(("labels", "mask", "masks")):
            return key == "labels" or key.endswith("_labels")
    return False


def _numbers(name: str, given: Any, least: int | None) -> int | tuple[int, ...] | None:
    if isinstance(given, tuple | list) and given:
        return tuple(check_int(name, item, least=least) for item in given)
    if given is None:
        return None
    return check_int(name, given, least=least)


def _nth(option: int | tuple[int, ...] | None, place: int) -> int | None:
    if isinstance(option, tuple):
        return option[place]
    return option


def padded_width(pad: Pad, longest: int) -> int:
    """The size that the first padded axis gets."""
    return pad._width(longest, 0)


def boundaries_of(pad: Pad) -> tuple[int, ...] | None:
    """The sizes that the first padded axis may get, if they are few."""
    return pad._boundaries(0)
