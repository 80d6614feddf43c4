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
    """Build the `PackedSequence` that recurrent layers take. The samples need not be sorted.

    It cannot hold an empty sample.

    >>> PackSequence()([[1], [2, 3]]).batch_sizes
    tensor([2, 1])

    Args:
        dim: The time axis of a sample. If it is 0 and `shape` has exactly one None, that axis is
            used.
    """

    _verb = "pack"

    def apply(self, field: Field) -> PackedSequence:
        """Return the field as a `PackedSequence`. An empty sample raises `ShapeMismatchError`."""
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
