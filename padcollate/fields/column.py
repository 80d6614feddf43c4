"""`Column`: one field of every sample. It allocates the field's outputs and builds its errors."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from padcollate._util.explanation import WIDEST_LINE, Advice, Explanation, SampleLine, extended
from padcollate._util.formatting import shortened
from padcollate.errors import CollateError, NoRoomError
from padcollate.fields.context import Context, Fault, Remedy
from padcollate.memory.allocate import CPU, allocate
from padcollate.structure.gathered import Gathered, GatheredArrays
from padcollate.structure.kinds import MAX_DEPTH
from padcollate.structure.paths import FieldPath, path_label

_NAMED = 5
_BUILT_IN = (list, tuple)
_ARRAYS = {np.ndarray, torch.Tensor}


class Column:
    """`examples` show the values' types and ranks. Gathered values need only one."""

    __slots__ = ("_shapes", "context", "examples", "gathered", "path", "types", "values")

    def __init__(self, path: FieldPath, values: Sequence[Any], context: Context) -> None:
        self.path = path
        self.values = examples = values
        self.context = context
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
        self.context.advisor.over_limit(size)
        shapes = self.shapes()
        largest = sorted(range(len(shapes)), key=lambda i: -math.prod(shapes[i]))[:1]
        raise self.make_error(
            NoRoomError,
            f"its output {list(shape)} would take {size:,} bytes, and max_bytes is "
            f"{self.context.max_bytes:,}",
            self.describe_samples(largest, lambda i: f"is the largest, with shape {shapes[i]}"),
            advice="Shorten or leave out that sample, make smaller batches, or raise the "
            f"limit with Collate(..., max_bytes={size}).",
        )

    def describe_samples(
        self, positions: Sequence[int], detail: Callable[[int], str] | None = None
    ) -> list[SampleLine]:
        lines = []
        for position in positions[:_NAMED]:
            line = self.context.where(position)
            lines.append(extended(line, f" {detail(position)}") if detail else line)
        if len(positions) > _NAMED:
            lines.append(f"and {len(positions) - _NAMED} more")
        return lines

    def make_error(
        self,
        kind: type[CollateError],
        reason: str,
        lines: Sequence[SampleLine] = (),
        *remedies: Remedy,
        advice: Advice | None = None,
        fixes: Mapping[str, Any] | None = None,
    ) -> CollateError:
        context, reason = self.context, shortened(reason.rstrip("."), WIDEST_LINE)
        headline = f"cannot {context.verb(self.path)} {path_label(self.path)}: {reason}."
        fault = Fault(context, self.path, self.values, fixes or {}, remedies)
        given = [advice] if advice else []
        return Explanation(headline, lines, [*given, *context.advisor.advise(fault)]).as_error(kind)

    def mismatch(
        self,
        kind: type[CollateError],
        reason: str,
        noun: str,
        traits: Sequence[Hashable | None],
        shown: Sequence[str] | None = None,
        *remedies: Remedy,
        advice: str | None = None,
        fixes: Mapping[str, Any] | None = None,
    ) -> CollateError:
        """Build an error that names the samples whose trait is not the most common one.

        Samples whose trait is None are ignored.
        """
        usual, count = Counter(t for t in traits if t is not None).most_common(1)[0]
        texts = shown or [str(trait) for trait in traits]
        agreeing = [texts[i] for i, trait in enumerate(traits) if trait == usual]
        like = "like " if len(set(agreeing)) > 1 else ""
        odd = [i for i, trait in enumerate(traits) if trait is not None and trait != usual]
        lines: list[SampleLine] = [f"{self.share(count)} {noun} {like}{agreeing[0]}"]
        lines += self.describe_samples(odd, lambda position: f"has {texts[position]}")
        reason += f" between {self.context.noun}s"
        return self.make_error(
            kind, reason, lines, *remedies, Remedy.SCAN, advice=advice, fixes=fixes
        )

    def share(self, count: int) -> str:
        verb = "has" if count == 1 else "have"
        return f"{count} of {len(self.values)} {self.context.noun}s {verb}"

    def warn(self, fact: str, fixes: Mapping[str, Any] | None = None, *remedies: Remedy) -> None:
        """The text names no sample, so that Python shows it once and not for every batch."""
        fault = Fault(self.context, self.path, self.values, fixes or {}, remedies)
        self.context.advisor.warn(f"In {path_label(self.path)}, {fact}.", fault)


def shape_of(value: Any) -> list[int]:
    """The shape of an array, or of a nested list as judged from its first items."""
    shape: list[int] = []
    while isinstance(value, list | tuple | range) and len(shape) < MAX_DEPTH:
        shape.append(len(value))
        value = value[0] if value else None
    return [*shape, *getattr(value, "shape", ())]
