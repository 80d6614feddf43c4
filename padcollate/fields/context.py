"""`Context`: what the fields of one batch share, and the `Advisor` that words their fixes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from padcollate._util.explanation import Advice, NamedSample, SampleLine, extended
from padcollate.fields.sample_origin import describe_sample
from padcollate.structure.kinds import Sample
from padcollate.structure.paths import FieldPath

DEFAULT_MAX_BYTES = 8 * 1024**3

# From a position among a field's contents to its sample, and its item number there if it has one.
Locate = Callable[[int], tuple[int, int | None]]


class Remedy(Enum):
    """A kind of fix. The collate layer works out the actual rule to offer from the values."""

    PAD = auto()
    EACH = auto()
    MAYBE = auto()
    KEEP = auto()
    # Add a shape and a dtype to the rules inside `Each` or `Maybe`.
    EXPLICIT_SHAPES = auto()
    # Show the call that finds every such sample.
    SCAN = auto()


class Fault(NamedTuple):
    """A field that cannot be batched, and what might fix it."""

    context: Context
    path: FieldPath
    values: Sequence[Any]
    # By purpose: a rule, or a dict of changes to the options of the field's own rule.
    fixes: Mapping[str, Any]
    remedies: Sequence[Remedy]


class Advisor(Protocol):
    """Turns a fault into fixes to paste. A subclass that overrides nothing offers none."""

    # Whether its errors are never shown, so that there is no need to look up dataset indices.
    is_silent: bool = False

    def advise(self, fault: Fault) -> Sequence[Advice]:
        """The last lines of an error."""
        return ()

    def warn(self, text: str, fault: Fault) -> None:
        if not self.is_silent:
            warnings.warn(text, stacklevel=2)

    def over_limit(self, size: int) -> None:
        """Called before an output of `size` bytes is refused."""
        return

    def is_first_look(self, path: FieldPath) -> bool:
        """True once for each field, for a check that is too costly to make in every batch."""
        return False


class _NoAdvice(Advisor):
    """For values that are batched outside any `Collate`."""


NO_ADVICE = _NoAdvice()


class Walked:
    """What the walk has found so far. It is the only part of a context that changes."""

    __slots__ = ("notes", "rules", "values")

    def __init__(self, notes: dict[Hashable, Any] | None = None) -> None:
        # Each field's values, and the rule that was chosen for it.
        self.values: dict[FieldPath, Sequence[Any]] = {}
        self.rules: dict[FieldPath, Any] = {}
        # What rules tell each other through `Field.notes`.
        self.notes = {} if notes is None else notes


class OuterField(NamedTuple):
    """The field whose contents an `Each` or a `Maybe` is collating."""

    context: Context
    path: FieldPath
    values: Sequence[Any]
    # That `Each` or `Maybe`.
    rule: Any
    locate: Locate
    # How many positions there are inside, and what they are called in messages.
    size: int
    noun: str
    # Whether the contents count as whole samples, in which a list is a container of fields.
    holds_samples: bool
    # Whether the contents are one made-up value, in a batch that has none.
    is_placeholder: bool = False


class Context(NamedTuple):
    """A batch that is being collated. Inside `Each` and `Maybe`, `samples` are their contents."""

    samples: Sequence[Sample]
    max_bytes: int
    advisor: Advisor
    walked: Walked
    # Where each value stands in `samples`, if some were left out or repeated.
    positions: Sequence[int] | None = None
    outer: OuterField | None = None

    @classmethod
    def start(
        cls,
        samples: Sequence[Sample],
        max_bytes: int = DEFAULT_MAX_BYTES,
        advisor: Advisor = NO_ADVICE,
    ) -> Context:
        return cls(samples, max_bytes, advisor, Walked())

    def at_positions(self, positions: Sequence[int]) -> Context:
        """For values that come from the samples at these positions."""
        return self._replace(positions=positions)

    def with_advisor(self, advisor: Advisor) -> Context:
        """For a new walk of the same samples."""
        return self._replace(advisor=advisor, walked=Walked())

    @property
    def base(self) -> FieldPath:
        """The path of `samples` themselves."""
        return () if self.outer is None else self.outer.path

    @property
    def noun(self) -> str:
        return "sample" if self.outer is None else self.outer.noun

    @property
    def is_nested(self) -> bool:
        """Whether this is the walk inside an `Each` or a `Maybe`."""
        return self.outer is not None

    @property
    def first_sample(self) -> Sample:
        """The first that is not None, if there is one."""
        return next((sample for sample in self.samples if sample is not None), None)

    def is_root(self, path: FieldPath) -> bool:
        """Whether the values at `path` are whole samples."""
        if self.outer is None:
            return not path
        return self.outer.holds_samples and len(path) == len(self.outer.path)

    def outermost(self) -> Context:
        return self if self.outer is None else self.outer.context.outermost()

    def verb(self, path: FieldPath) -> str:
        """What an error says cannot be done to the field."""
        return getattr(self.walked.rules.get(path), "_verb", "collate")

    def where(self, position: int) -> SampleLine:
        """Name the sample that the value at `position` came from."""
        if self.outer is None:
            if self.positions is not None:
                position = self.positions[position]
            if self.advisor.is_silent:
                return NamedSample(position)
            return describe_sample(self.samples, position)
        if self.outer.is_placeholder:
            return "the placeholder for a batch with no values"
        sample, item = self.outer.locate(position)
        line = self.outer.context.where(sample)
        return line if item is None else extended(line, f", item {item}")

    def nearest(self, path: FieldPath, keys: Sequence[Hashable]) -> Sequence[Any] | None:
        """The values of the field with one of these keys that is beside `path`, or above it."""
        for end in reversed(range(len(path))):
            for key in keys:
                if (found := self.walked.values.get((*path[:end], key))) is not None:
                    return found
        outer = self.outer
        if outer is None or (above := outer.context.nearest(outer.path, keys)) is None:
            return None
        return [above[outer.locate(position)[0]] for position in range(outer.size)]
