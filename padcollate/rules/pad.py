import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from padcollate._options import check_choice, check_int
from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.arrays import ArrayField
from padcollate.fields.field import Field
from padcollate.memory import write
from padcollate.memory.allocate import allocate
from padcollate.registry import register
from padcollate.results import PaddedBatch
from padcollate.results.base import with_layout
from padcollate.results.filler import filler
from padcollate.rules import shortcuts
from padcollate.rules.base import ArrayRule, pad_value, suggested_dim


@register("pad")
@dataclass(frozen=True, kw_only=True, repr=False)
class Pad(ArrayRule):
    """Pad samples to the longest, or to a fixed `size`.

    >>> data, lengths = Pad()([[1, 2, 3], [4]])
    >>> data
    tensor([[1, 2, 3],
            [4, 0, 0]])

    `dim` is an axis of the sample, or a tuple of them; `size` and `multiple_of` may then be tuples
    too. A sample longer than `size` is an error unless `truncate` says which end to keep.
    """

    dim: int | tuple[int, ...] | None = None
    value: complex = 0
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
        self._set("value", pad_value(self.value))
        self._set("dim", _numbers("dim", self.dim, None))
        count = len(self._dims())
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
        arrays = self._prepare(field)
        rank = len(arrays._sizes)
        if rank > 1 and self.dim is None and not self._marked():
            raise self._needs_dim(arrays)
        axes = self._axes(arrays)
        if rank > len(axes):
            arrays._require_equal(axes, lambda odd: self._other_dim(arrays, [*axes, *odd]))
        arrays = self._within_limits(arrays, axes)
        widths = {axis: self._width(max(arrays._sizes[axis]), i) for i, axis in enumerate(axes)}
        data = arrays._pad(widths, self.value, self.side == "left")
        if not self.return_lengths:
            return data
        if len(axes) > 1 or isinstance(self.dim, tuple):
            lengths = torch.stack([arrays._lengths(axis) for axis in axes], 1)
        else:
            lengths = arrays._lengths(axes[0])
        return with_layout(PaddedBatch, axes, self.side)(data, lengths)

    def _run(self, field: Field) -> Any:
        padded = self._shortcut(field) if type(self).apply is Pad.apply else None
        return super()._run(field) if padded is None else padded

    def _shortcut(self, field: Field) -> PaddedBatch | torch.Tensor | None:
        rank = getattr(field._values[0], "ndim", 1)
        on_first_axis = self.dim in (0, -rank) or (self.dim is None and rank == 1)
        if not on_first_axis or self.dtype is not None or self.shape is not None:
            return None
        if (found := shortcuts.join_small(field)) is None:
            return None
        joined, lengths = found
        longest = int(lengths.max())
        if longest > (self._limit(0) or longest):
            return None
        shape = (len(lengths), self._width(longest, 0), *joined.shape[1:])
        if math.prod(shape) * joined.itemsize > field._scope.max_bytes:
            return None
        try:
            fill, data = filler(self.value, joined.dtype), allocate(shape, joined.dtype)
        except CollateError:
            return None
        write.pad_joined(data, joined, 0, lengths, fill, self.side == "left")
        if not self.return_lengths:
            return data
        return with_layout(PaddedBatch, (0,), self.side)(data, torch.from_numpy(lengths))

    def _alters(self) -> bool:
        return bool(self.truncate)

    def _limit(self, place: int) -> int | None:
        """The longest sample allowed on the `place`-th padded axis."""
        return _nth(self.size, place)

    def _width(self, longest: int, place: int) -> int:
        return _nth(self.size, place) or self._rounded(longest, place)

    def _rounded(self, width: int, place: int) -> int:
        return width + -width % (_nth(self.multiple_of, place) or 1)

    def _within_limits(self, arrays: ArrayField, axes: tuple[int, ...]) -> ArrayField:
        exceeded = {
            axis: limit
            for place, axis in enumerate(axes)
            if (limit := self._limit(place)) is not None and max(arrays._sizes[axis]) > limit
        }
        if not exceeded:
            return arrays
        if self.truncate:
            return arrays._cropped(exceeded, keep_end=self.truncate == "keep_end")
        axis, limit = next(iter(exceeded.items()))
        sizes = arrays._sizes[axis]
        raise arrays._fault(
            ShapeMismatchError,
            f"axis {axis} may be at most {limit} long",
            arrays._naming(
                [i for i, size in enumerate(sizes) if size > limit],
                lambda i: f"has length {sizes[i]}",
            ),
            {"To cut off the end:": self._code(truncate="keep_start")},
            "Raise that limit to keep every value.",
        )

    def _needs_dim(self, arrays: ArrayField) -> CollateError:
        rank, varying = len(arrays._sizes), arrays._varying()
        purpose = "To pad what varies in this batch:" if varying else "To pad the last axis:"
        return arrays._fault(
            ShapeMismatchError,
            f"samples have {rank} axes, such as {list(arrays._shapes[0])}, and padding the wrong "
            "one would hide a fault, so dim must be given",
            fixes={purpose: self._code(dim=suggested_dim(varying or [rank - 1], rank))},
        )

    def _other_dim(self, arrays: ArrayField, axes: list[int]) -> dict[str, str]:
        dim = suggested_dim(arrays._varying(axes), len(arrays._sizes))
        # Sizes and steps were chosen for the old axes.
        changed = self._code(dim=dim, size=None, multiple_of=None, truncate=None)
        return {"If it really varies:": changed}


def _numbers(name: str, given: Any, least: int | None) -> int | tuple[int, ...] | None:
    if isinstance(given, tuple | list) and given:
        return tuple(check_int(name, item, least=least) for item in given)
    return None if given is None else check_int(name, given, least=least)


def _nth(option: int | tuple[int, ...] | None, place: int) -> int | None:
    return option[place] if isinstance(option, tuple) else option
