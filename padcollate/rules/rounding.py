"""What a rule tells a sampler of how it rounds lengths up."""

from typing import NamedTuple


class Rounding(NamedTuple):
    """One padded axis of one sample.

    Attributes:
        size: The sample's length on that axis, which shows whether a sampler's lengths are these.
        truncates: Whether a sample is cut to the last boundary.
        is_converted: Whether the options were worked out from others in another unit.
        shift: What is added to a length before it is rounded to `multiple_of`.
    """

    size: int
    multiple_of: int | None = None
    boundaries: tuple[int, ...] | None = None
    truncates: bool = False
    is_converted: bool = False
    shift: int = 0
