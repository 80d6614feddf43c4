import bisect
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from padcollate._util.checks import check_int
from padcollate.registry import register
from padcollate.rules.pad import Pad

# 8, 12, 16, 24, 32, ...: with two steps per doubling, rounding up adds less than a third of a row.
_DEFAULT_BOUNDARIES = tuple(base << shift for shift in range(59) for base in (8, 12))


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
        steps = self.boundaries or _DEFAULT_BOUNDARIES
        return tuple(sorted({min(step, self._limit(place) or step) for step in steps}))

    def _limit(self, place: int) -> int | None:
        limits = [super()._limit(place), self.boundaries[-1] if self.boundaries else None]
        return min(filter(None, limits), default=None)

    def _width(self, longest: int, place: int) -> int:
        steps = self.boundaries or _DEFAULT_BOUNDARIES
        width = steps[bisect.bisect_left(steps, longest)]
        return self._rounded(min(width, self._limit(place) or width), place)
