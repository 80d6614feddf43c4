"""`Field`: what a rule receives, and the one place where errors about samples are worded."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from padcollate.errors import CollateError
from padcollate.fields.origin import describe
from padcollate.memory.allocate import CPU, allocate

Path = tuple[Hashable, ...]

DEFAULT_MAX_BYTES = 8 * 1024**3
KEEP = {"To get the values as a list:": "Keep()"}

_NAMED = 5


def path_name(path: Path) -> Hashable:
    """The shortest way to name this field in a dict of rules."""
    if len(path) == 1 and not isinstance(path[0], tuple):
        return path[0]
    if path and all(isinstance(key, str) and "." not in key for key in path):
        return ".".join(map(str, path))
    return path


def path_label(path: Path) -> str:
    return f"field {path_name(path)!r}" if path else "the samples"


class Scope:
    """What the fields of one batch share."""

    __slots__ = ("fields", "max_bytes", "notes", "positions", "samples", "suggest")

    def __init__(
        self,
        samples: Sequence[Any],
        positions: Sequence[int] | None = None,
        max_bytes: int = DEFAULT_MAX_BYTES,
        suggest: Callable[[Path, str, Sequence[Any]], str] = lambda path, rule, samples: rule,
    ) -> None:
        self.samples = samples
        # Where each of a field's values stood in `samples`, before any None was left out.
        self.positions = range(len(samples)) if positions is None else positions
        self.max_bytes = max_bytes
        # Gives the code of the user's Collate with one field's rule replaced.
        self.suggest = suggest
        self.fields: dict[Path, Sequence[Any]] = {}
        self.notes: dict[Hashable, Any] = {}

    def where(self, position: int) -> str:
        return describe(self.samples, self.positions[position])


class Field:
    """One field of every sample in a batch.

    `path` is the tuple of keys that leads to it, and `values` has one entry per sample.
    """

    _verb = "collate"

    def __init__(self, path: Path, values: Sequence[Any], _scope: Scope | None = None) -> None:
        self.path = path
        self._values = values
        self._types = set(map(type, values))
        self._scope = _scope or Scope(values)

    @property
    def values(self) -> list[Any]:
        return list(self._values)

    def error(self, positions: int | Iterable[int], reason: str) -> CollateError:
        """An error to raise, which names this field and the samples at these positions."""
        listed = list(positions) if isinstance(positions, Iterable) else [positions]
        return self._fault(CollateError, reason, self._naming([int(p) for p in listed]))

    def _naming(
        self, positions: Sequence[int], fact: Callable[[int], str] | None = None
    ) -> list[str]:
        lines = [
            self._scope.where(position) + (f" {fact(position)}" if fact else "")
            for position in positions[:_NAMED]
        ]
        if len(positions) > _NAMED:
            lines.append(f"and {len(positions) - _NAMED} more")
        return lines

    def _fault(
        self,
        kind: type[CollateError],
        reason: str,
        lines: Sequence[str] = (),
        fixes: Mapping[str, str] | None = None,
        advice: str | None = None,
        *,
        scan: bool = False,
    ) -> CollateError:
        """`fixes` maps a purpose to the code of the rule that serves it."""
        suggest, samples = self._scope.suggest, self._scope.samples
        offers = {why: suggest(self.path, rule, samples) for why, rule in (fixes or {}).items()}
        if scan:
            offers["To find every such sample:"] = "padcollate.check_dataset(dataset)"
        width = max(map(len, offers), default=0)
        text = [f"cannot {self._verb} {path_label(self.path)}: {reason.rstrip('.')}."]
        text += [f"  {line}" for line in lines]
        text += [advice] if advice else []
        text += [f"{why:{width}}  {code}" for why, code in offers.items()]
        return kind("\n".join(text))

    def _mismatch(
        self,
        kind: type[CollateError],
        reason: str,
        noun: str,
        traits: Sequence[Hashable | None],
        shown: Sequence[str] | None = None,
        fixes: Mapping[str, str] | None = None,
        advice: str | None = None,
    ) -> CollateError:
        """Name the samples whose trait is not the commonest. A trait of None takes no part."""
        usual, count = Counter(t for t in traits if t is not None).most_common(1)[0]
        texts = shown or [str(trait) for trait in traits]
        agreeing = [texts[i] for i, trait in enumerate(traits) if trait == usual]
        like = "like " if len(set(agreeing)) > 1 else ""
        verb = "has" if count == 1 else "have"
        odd = [i for i, trait in enumerate(traits) if trait is not None and trait != usual]
        lines = [f"{count} of {len(traits)} samples {verb} {noun} {like}{agreeing[0]}"]
        lines += self._naming(odd, lambda position: f"has {texts[position]}")
        return self._fault(kind, reason, lines, fixes, advice, scan=True)

    def _allocate(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        shapes: Sequence[Sequence[int]],
        device: torch.device = CPU,
    ) -> torch.Tensor:
        self._check_size(shape, dtype, shapes)
        try:
            return allocate(shape, dtype, device)
        except CollateError as error:
            raise self._fault(CollateError, "no memory for it", advice=str(error)) from error

    def _check_size(
        self, shape: Sequence[int], dtype: torch.dtype, shapes: Sequence[Sequence[int]]
    ) -> None:
        """Refuse an output above `max_bytes`, naming the largest of the samples' `shapes`."""
        size = math.prod(shape) * dtype.itemsize
        if size > self._scope.max_bytes:
            largest = max(range(len(shapes)), key=lambda i: math.prod(shapes[i]))
            raise self._fault(
                CollateError,
                f"its output {list(shape)} would take {size:,} bytes, and max_bytes is "
                f"{self._scope.max_bytes:,}",
                self._naming([largest], lambda i: f"is the largest, with shape {list(shapes[i])}"),
                advice="Shorten or leave out that sample, make smaller batches, or raise the "
                f"limit with Collate(..., max_bytes={size}).",
            )
