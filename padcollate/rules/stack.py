from dataclasses import dataclass
from typing import Any

import torch

from padcollate.fields.field import Field
from padcollate.registry import register
from padcollate.rules import shortcuts
from padcollate.rules.base import ArrayRule, padding_code, suggested_dim


@register("stack")
@dataclass(frozen=True, kw_only=True, repr=False)
class Stack(ArrayRule):
    """Stack samples of one shape.

    >>> Stack()([[1, 2], [3, 4]])
    tensor([[1, 2],
            [3, 4]])
    """

    _verb = "stack"

    def apply(self, field: Field) -> torch.Tensor:
        arrays = self._prepare(field)

        def fixes(odd: list[int]) -> dict[str, str]:
            purpose = "To pad that axis:" if len(odd) == 1 else "To pad those axes:"
            return {purpose: padding_code(self, suggested_dim(odd, len(arrays._sizes)))}

        arrays._require_equal((), fixes)
        return arrays._stack()

    def _run(self, field: Field) -> Any:
        plain = type(self) is Stack and self.dtype is None and self.shape is None
        stacked = shortcuts.stack(field) if plain else None
        return super()._run(field) if stacked is None else stacked

    def _dims(self) -> tuple[int, ...]:
        return (0,) if self.none == "empty" else self._marked()
