from dataclasses import dataclass

from padcollate.fields.field import Field
from padcollate.registry import register
from padcollate.results import RaggedBatch
from padcollate.rules.base import JoiningRule


@register("ragged")
@dataclass(frozen=True, kw_only=True, repr=False)
class Ragged(JoiningRule):
    """Join samples along `dim`, with no padding.

    >>> Ragged()([[1, 2], [], [3]]).values
    tensor([1, 2, 3])
    """

    _verb = "join"

    def apply(self, field: Field) -> RaggedBatch:
        return field.as_arrays(self).join(self.dim)
