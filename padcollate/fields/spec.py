"""`ArraySpec`: what an array rule asks of a field."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

Dim = int | tuple[int, ...]
Pattern = tuple[int | None, ...]


class ArraySpec(NamedTuple):
    dtype: torch.dtype | None = None
    shape: Pattern | None = None
    none: str = "error"
    dim: Any = None

    @classmethod
    def of(cls, rule: Any) -> ArraySpec:
        if rule is None:
            return cls()
        return cls(rule.dtype, rule.shape, rule.none, getattr(rule, "dim", None))

    def dims(self) -> tuple[int, ...]:
        """The axes that may vary: those in a `dim` option, else those that `shape` marks."""
        if self.dim is not None:
            return self.dim if isinstance(self.dim, tuple) else (self.dim,)
        return marked_axes(self.shape) or (0,)


def marked_axes(shape: Pattern | None) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size is None) if shape else ()
