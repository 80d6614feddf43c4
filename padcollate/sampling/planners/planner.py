"""What a schedule asks of bucketing and of packing."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from padcollate.sampling.lengths import Indices, Lengths
from padcollate.sampling.plan import Plan, Random

Method = Literal["tight", "fast"]
METHODS = ("tight", "fast")


class TooFewSamplesError(ValueError):
    """The samples cannot give every rank a batch in every step."""


class Layout(Protocol):
    """How large the samples are, and the batches that are made of them."""

    # One size for each sample.
    lengths: Lengths
    skipped: Indices

    def cells(self, plan: Plan) -> Lengths:
        """The size of each batch with its padding."""

    def by_field(self, plan: Plan) -> dict[str | None, tuple[Lengths, Lengths]]:
        """For each field, the size of every sample, and of every batch with its padding."""

    def settings(self) -> dict[str, Any]:
        """The limits, by the names of their options."""


class Draft(Protocol):
    """Some samples in as few steps as they fit. Splitting gives every epoch the same number."""

    @property
    def steps(self) -> range:
        """The numbers of steps that it can be split into with no needless batch of one."""

    def spare_steps(self) -> int:
        """How many steps to add, to pad less and to allow for other shuffles."""

    def batches(self, steps: int) -> Plan:
        """A batch for each rank in the first step, then in the second, and so on."""


class Planner(Protocol):
    """Makes drafts of samples that may share batches."""

    # Whether the batches of a step have the same number of rows.
    has_equal_rows: bool
    # The batch size, if nothing else limits a batch.
    full_rows: int | None
    # How many batches its samples would fill if no space were lost.
    load: float

    def draft(self, samples: Indices, longest: Indices, ranks: int, random: Random | None) -> Draft:
        """Group `samples`, which are given from the longest down, and are at least `ranks`.

        `longest` stands for any epoch: none has an n-th sample that is longer than its n-th.
        """


# From `longest`, and whether a sample can come more than once in an epoch.
MakePlanner = Callable[[Indices, bool], Planner]
