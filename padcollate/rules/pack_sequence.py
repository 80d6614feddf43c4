from dataclasses import dataclass

from torch.nn.utils.rnn import PackedSequence

from padcollate.errors import ShapeMismatchError
from padcollate.fields.field import Field
from padcollate.registry import register
from padcollate.results.padded import RaggedBatch, pack
from padcollate.rules.base import JoiningRule, padding_code


@register("pack_sequence")
@dataclass(frozen=True, kw_only=True, repr=False)
class PackSequence(JoiningRule):
    """Make the `PackedSequence` that recurrent layers take, from samples in any order.

    >>> PackSequence()([[1], [2, 3]]).batch_sizes
    tensor([2, 1])
    """

    _verb = "pack"

    def apply(self, field: Field) -> PackedSequence:
        arrays, axis = self._checked(field)
        empty = [position for position, size in enumerate(arrays._sizes[axis]) if not size]
        if empty:
            raise arrays._fault(
                ShapeMismatchError,
                "a PackedSequence cannot hold an empty sample",
                arrays._naming(empty, lambda _: "is empty"),
                {"To keep empty samples:": padding_code(self, self.dim)},
            )
        return pack(RaggedBatch(arrays._join(axis), arrays._lengths(axis), dim=axis))
