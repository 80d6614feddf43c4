"""`Scope`: what the fields of one batch share."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from padcollate.fields.sample_origin import describe_sample
from padcollate.structure.paths import Path

DEFAULT_MAX_BYTES = 8 * 1024**3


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

    path: Path
    values: Sequence[Any]
    # By purpose: a rule, or a dict of changes to the options of the field's own rule.
    fixes: Mapping[str, Any]
    remedies: Sequence[Remedy]


class Scope:
    """The scope of a standalone field. Inside a `Collate`, a subclass also offers fixes."""

    # What the values are, in messages.
    noun = "sample"
    # Whether a rule's dtype may have been given only to define the structure of an empty batch.
    dtype_tells_structure = False
    # Where each value stood in `samples`, if some were left out.
    positions: Sequence[int] | None = None

    def __init__(self, samples: Sequence[Any], max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.samples = samples
        self.max_bytes = max_bytes
        # The values of each field that has been walked.
        self.values: dict[Path, Sequence[Any]] = {}
        self.notes: dict[Hashable, Any] = {}

    def where(self, position: int) -> str:
        kept = self.positions
        return describe_sample(self.samples, position if kept is None else kept[position])

    def nearest(self, path: Path, keys: Sequence[Hashable]) -> Sequence[Any] | None:
        """The values of the field with one of these keys that is beside `path`, or above it."""
        paths = ((*path[:end], key) for end in reversed(range(len(path))) for key in keys)
        return next((self.values[path] for path in paths if path in self.values), None)

    def verb(self, path: Path) -> str:
        return "collate"

    def advise(self, fault: Fault) -> list[str]:
        """The last lines of an error."""
        return []

    def warn(self, text: str, fault: Fault) -> None:
        warnings.warn(text, stacklevel=2)

    def over_limit(self, size: int) -> None:
        """Called before an output of `size` bytes is refused."""
