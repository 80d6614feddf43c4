"""`Column`: one field of every sample. `Context`: what the columns of a batch share.

An error about a column says only what is wrong, and leaves a `Fault` in the context. Whoever
started the batch knows the user's rules, and adds the fixes as the error passes.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate._util.formatting import shortened
from padcollate.errors import WIDEST_LINE, Advice, CollateError, Explanation, NoRoomError
from padcollate.fields.sample_origin import describe_sample
from padcollate.memory.allocate import CPU, allocate
from padcollate.structure.gathered import Gathered, GatheredArrays
from padcollate.structure.kinds import MAX_DEPTH, Sample
from padcollate.structure.walk import FieldPath, path_label

DEFAULT_MAX_BYTES = 8 * 1024**3

_NAMED = 5
_BUILT_IN = (list, tuple)
_ARRAYS = {np.ndarray, torch.Tensor}


class Column:
    """One field's values, from every sample of a batch.

    It allocates the field's outputs, and builds its errors and warnings. The walk links columns
    into a tree: a column of containers gets `children`, and any other gets a `rule`.

    Attributes:
        examples: Values that show the types and ranks of all. Gathered values need only one.
        gathered: The values, if they are arrays that still lie in a table's column.
        children: Under each key of the containers, that field's column.
    """

    __slots__ = (
        "_shapes",
        "children",
        "context",
        "examples",
        "gathered",
        "path",
        "types",
        "values",
    )

    def __init__(self, path: FieldPath, values: Sequence[Any], context: Context) -> None:
        self.path = path
        self.values = examples = values
        self.context = context
        self.children: dict[Hashable, Column] | None = None
        self.gathered: GatheredArrays | None = None
        self._shapes: list[list[int]] | None = None
        if type(values) not in _BUILT_IN and isinstance(values, Gathered):
            examples = [values.example]
            if isinstance(values, GatheredArrays):
                self.gathered = values
        self.examples = examples
        # Counting is quicker than hashing, and nearly every field has one type.
        first = type(examples[0]) if len(examples) else None
        uniform = first and operator.countOf(map(type, examples), first) == len(examples)
        self.types: set[Any] = {first} if uniform else set(map(type, examples))

    @property
    def rule(self) -> Any:
        """The rule that was chosen for this field, or None."""
        return self.context.rules.get(self.path)

    def leaves(self) -> Iterator[Column]:
        """The columns in this one that go to a rule."""
        if self.children is None:
            yield self
            return
        for child in self.children.values():
            yield from child.leaves()

    def shapes(self) -> list[list[int]]:
        """Each value's `shape_of`."""
        if self._shapes is None:
            if self.gathered is not None and not self.gathered.has_blanks:
                self._shapes = self.gathered.sizes.T.tolist()
            elif self.gathered is None and self.types <= _ARRAYS:
                self._shapes = [list(value.shape) for value in self.values]
            else:
                self._shapes = list(map(shape_of, self.values))
        return self._shapes

    def allocate(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU
    ) -> torch.Tensor:
        """An uninitialised output, if `max_bytes` allows it."""
        self.check_size(shape, dtype)
        try:
            return allocate(shape, dtype, device, self.path)
        except CollateError as error:
            raise self.make_error(NoRoomError, "no memory for it", advice=str(error)) from error

    def check_size(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        if size <= self.context.max_bytes:
            return
        shapes = self.shapes()
        largest = sorted(range(len(shapes)), key=lambda i: -math.prod(shapes[i]))[:1]
        error = self.make_error(
            NoRoomError,
            f"its output {list(shape)} would take {size:,} bytes, and max_bytes is "
            f"{self.context.max_bytes:,}",
            self.describe_samples(largest, lambda i: f"is the largest, with shape {shapes[i]}"),
            advice="Shorten or leave out that sample, make smaller batches, or raise the "
            f"limit with Collate(..., max_bytes={size}).",
        )
        self.context.faults[error] = Fault(self, needed_bytes=size)
        raise error

    def describe_samples(
        self, positions: Sequence[int], detail: Callable[[int], str] | None = None
    ) -> list[str]:
        lines = []
        for position in positions[:_NAMED]:
            line = self.context.where(position)
            lines.append(f"{line} {detail(position)}" if detail else line)
        if len(positions) > _NAMED:
            lines.append(f"and {len(positions) - _NAMED} more")
        return lines

    def make_error(
        self,
        kind: type[CollateError],
        reason: str,
        lines: Sequence[str] = (),
        *,
        advice: Advice | None = None,
        fixes: Mapping[str, Any] | None = None,
        infer: bool = False,
    ) -> CollateError:
        """Build an error about this field. `fixes` and `infer` are as in `Fault`."""
        verb = getattr(self.rule, "_verb", "collate")
        reason = shortened(reason.rstrip("."), WIDEST_LINE)
        headline = f"cannot {verb} {path_label(self.path)}: {reason}."
        error = Explanation(headline, lines, [advice] if advice else []).as_error(kind)
        self.context.faults[error] = Fault(self, fixes or {}, infer)
        return error

    def mismatch(
        self,
        kind: type[CollateError],
        reason: str,
        noun: str,
        traits: Sequence[Hashable | None],
        shown: Sequence[str] | None = None,
        *,
        advice: str | None = None,
        fixes: Mapping[str, Any] | None = None,
        infer: bool = True,
    ) -> CollateError:
        """Build an error that names the samples whose trait is not the most common one.

        Samples whose trait is None are ignored.
        """
        usual, count = Counter(t for t in traits if t is not None).most_common(1)[0]
        texts = shown or [str(trait) for trait in traits]
        agreeing = [texts[i] for i, trait in enumerate(traits) if trait == usual]
        like = "like " if len(set(agreeing)) > 1 else ""
        odd = [i for i, trait in enumerate(traits) if trait is not None and trait != usual]
        lines = [f"{self.share(count)} {noun} {like}{agreeing[0]}"]
        lines += self.describe_samples(odd, lambda position: f"has {texts[position]}")
        reason += f" between {self.context.noun}s"
        return self.make_error(kind, reason, lines, advice=advice, fixes=fixes, infer=infer)

    def share(self, count: int) -> str:
        verb = "has" if count == 1 else "have"
        return f"{count} of {len(self.values)} {self.context.noun}s {verb}"

    def warn(self, fact: str, fixes: Mapping[str, Any] | None = None) -> None:
        """Warn about this field. It names no sample, so that Python shows it only once."""
        self.context.warn(f"In {path_label(self.path)}, {fact}.", Fault(self, fixes or {}))


def shape_of(value: Any) -> list[int]:
    """The shape of an array, or of a nested list as judged from its first items."""
    shape: list[int] = []
    while isinstance(value, list | tuple | range) and len(shape) < MAX_DEPTH:
        shape.append(len(value))
        value = value[0] if value else None
    return [*shape, *getattr(value, "shape", ())]


class Fault(NamedTuple):
    """The column that an error or a warning is about, and what might fix it."""

    column: Column
    # By purpose: a rule, or a dict of changes to the options of the field's own rule.
    fixes: Mapping[str, Any] = {}
    # Whether the values may suit another rule, which is then inferred from them.
    infer: bool = False
    # Whether an `Each` or a `Maybe` lacks the shapes and dtypes for a batch with no values.
    needs_shapes: bool = False
    # The size of an output that `max_bytes` did not allow.
    needed_bytes: int | None = None


class OuterField(NamedTuple):
    """The field whose contents an `Each` or a `Maybe` is collating."""

    column: Column
    # That `Each` or `Maybe`.
    rule: Any
    # How many of the contents come from each of the column's values.
    counts: Sequence[int]
    # Whether the contents are the items of lists, and not the values themselves.
    has_items: bool


def _warn_without_fixes(text: str, fault: Fault) -> None:
    warnings.warn(text, stacklevel=2)


@dataclass(slots=True, eq=False)
class Context:
    """A batch that is being collated. Inside `Each` and `Maybe`, `samples` are their contents.

    It holds the fields' values and not their columns. Those point here, and a cycle would keep the
    samples alive until the garbage collector ran.
    """

    samples: Sequence[Sample]
    max_bytes: int = DEFAULT_MAX_BYTES
    warn: Callable[[str, Fault], None] = _warn_without_fixes
    # The checks that a `Collate` makes only once, and has made. With None they are left out.
    checks_made: set[Hashable] | None = None
    faults: dict[CollateError, Fault] = dataclasses.field(default_factory=dict)
    # What rules tell each other through `Field.notes`.
    notes: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    # What the walk has found so far: each field's values, and the rule that was chosen for it.
    values: dict[FieldPath, Sequence[Any]] = dataclasses.field(default_factory=dict)
    rules: dict[FieldPath, Any] = dataclasses.field(default_factory=dict)
    # Where each value stands in `samples`, if some were left out or repeated.
    positions: Sequence[int] | None = None
    outer: OuterField | None = None

    def at_positions(self, positions: Sequence[int]) -> Context:
        """The context of values that come from the samples at these positions."""
        return dataclasses.replace(self, positions=positions)

    def inside(self, outer: OuterField, contents: Sequence[Any]) -> Context:
        """The context of a new walk, over the contents of one of this context's fields."""
        # Items line up with the items of other fields, not with samples, so their notes are apart.
        notes = self.notes.setdefault(OuterField, {}) if outer.has_items else self.notes
        return Context(
            contents, self.max_bytes, self.warn, self.checks_made, self.faults, notes, outer=outer
        )

    @property
    def base(self) -> FieldPath:
        """The path of `samples` themselves."""
        if self.outer is None:
            return ()
        return self.outer.column.path

    @property
    def noun(self) -> str:
        if self.outer is not None and self.outer.has_items:
            return "item"
        return "sample"

    @property
    def first_sample(self) -> Sample:
        """The first that is not None, if there is one."""
        return next((sample for sample in self.samples if sample is not None), None)

    def is_root(self, path: FieldPath) -> bool:
        """Whether the values at `path` are whole samples or items, in which a list holds fields."""
        if self.outer is None:
            return not path
        if len(path) > len(self.base):
            return False
        return self.outer.has_items or self.outer.column.context.is_root(path)

    def where(self, position: int) -> str:
        """Name the sample that the value at `position` came from."""
        if self.outer is None:
            if self.positions is not None:
                position = self.positions[position]
            return describe_sample(self.samples, position)
        starts = [0, *accumulate(self.outer.counts)]
        sample = bisect.bisect_right(starts, position, hi=len(starts) - 1) - 1
        line = self.outer.column.context.where(sample)
        if self.outer.has_items:
            return f"{line}, item {position - starts[sample]}"
        return line

    def nearest(self, path: FieldPath, keys: Sequence[Hashable]) -> Sequence[Any] | None:
        """The values of the field with one of these keys that is beside `path`, or above it."""
        for end in reversed(range(len(path))):
            for key in keys:
                if (found := self.values.get((*path[:end], key))) is not None:
                    return found
        outer = self.outer
        if outer is None or (above := outer.column.context.nearest(self.base, keys)) is None:
            return None
        return [value for value, count in zip(above, outer.counts) for _ in range(count)]
