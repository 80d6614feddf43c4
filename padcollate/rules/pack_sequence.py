from dataclasses import dataclass

from torch.nn.utils.rnn import PackedSequence

from padcollate.errors import ShapeMismatchError
from padcollate.fields.field import Field
from padcollate.registry import register
from padcollate.results.padded import pack
from padcollate.rules.base import JoiningRule, array_options
from padcollate.rules.pad import Pad


@register("pack_sequence")
@dataclass(frozen=True, kw_only=True, repr=False)
class PackSequence(JoiningRule):
    """Make the `PackedSequence` that recurrent layers take, from samples in any order.

    >>> PackSequence()([[1], [2, 3]]).batch_sizes
    tensor([2, 1])
    """

    _verb = "pack"

    def apply(self, field: Field) -> PackedSequence:
        field = field.as_arrays(self)
        empty = [position for position, size in enumerate(field.lengths(self.dim)) if not size]
        if empty:
            raise field.error(
                empty,
                "a PackedSequence cannot hold an empty sample",
                kind=ShapeMismatchError,
                detail=lambda _: "is empty",
                fixes={"To keep empty samples": Pad(dim=self.dim, **array_options(self))},
            )
        return pack(field.join(self.dim))
