"""`ListBatch` and `MaybeBatch`: results that hold another batch."""

from __future__ import annotations

import functools
from collections import namedtuple
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from padcollate.errors import CollateError
from padcollate.results.base import Result, move_options, restore_as, saved_as
from padcollate.results.padded import PaddedBatch, RaggedBatch, fill_padding, real_entries
from padcollate.structure.containers import container_of, is_tensordict
from padcollate.structure.kinds import (
    CONTAINERS,
    MAX_DEPTH,
    Sample,
    has_axes,
    kind_of_type,
    type_name,
)
from padcollate.structure.walk import FieldPath, children, map_leaves

RESULTS = (Result, PackedSequence)


class _List(NamedTuple):
    values: Any
    lengths: Tensor


class _Maybe(NamedTuple):
    data: Any
    present: Tensor


class ListBatch(Result, _List):  # type: ignore[misc]
    """The result of `Each`: the items of all samples as one batch, with each sample's count.

    >>> batch = ListBatch(torch.tensor([7, 8, 9]), torch.tensor([2, 1]))
    >>> batch.unbind()
    [[tensor(7), tensor(8)], [tensor(9)]]

    Attributes:
        values: All items, batched by the rule inside `Each`.
        lengths: An int64 `[B]` tensor with the number of items in each sample.
    """

    __slots__ = ()

    @property
    def batch_index(self) -> Tensor:
        """For each item, the batch position of the sample that it belongs to."""
        return torch.repeat_interleave(self.lengths)

    def to(self, *args: Any, **kwargs: Any) -> ListBatch:
        """Return the batch moved or cast, with the arguments of `Tensor.to`.

        If the items have several fields, a cast applies only to fields of the same kind: a float
        dtype leaves integer fields as they are, and the reverse. `lengths` is never cast.
        """
        return type(self)(*_moved(self.values, self.lengths, args, kwargs))

    def unbind(self) -> list[list[Any]]:
        """Return a list with each sample's list of items, without padding.

        Raises `CollateError` if `values` does not have one entry for each item.
        """
        counts = self.lengths.tolist()
        items = iter(_unbind(self.values, sum(counts)))
        return [list(islice(items, count)) for count in counts]

    def to_dense(self, value: complex = 0) -> tuple[Any, Any]:
        """Return `(data, mask)`, padded to the largest item count N, with `value` as the padding.

        >>> ListBatch(torch.tensor([7, 8, 9]), torch.tensor([2, 1])).to_dense(-1)[0].tolist()
        [[7, 8], [9, -1]]

        The mask is True on real data. Stacked items give the shapes `[B, N, ...]` and `[B, N]`.
        Padded or ragged items give `[B, N, T, ...]` and `[B, N, T]`. If the items have several
        fields, `data` and `mask` are containers with those fields. Packed or sparse items raise
        `CollateError`.
        """
        return _dense(self, value, self.lengths.device, lambda data, mask: (data, mask))


class MaybeBatch(Result, _Maybe):  # type: ignore[misc]
    """The result of `Maybe`: a batch with an entry for every sample, and a mask of the real ones.

    >>> MaybeBatch(torch.tensor([7, -100]), torch.tensor([True, False])).unbind()
    [tensor(7), None]

    Attributes:
        data: The values, batched by the rule inside `Maybe`, with a placeholder for each absent
            one.
        present: A bool `[B]` tensor that is True where the sample has a value.
    """

    __slots__ = ()

    def to(self, *args: Any, **kwargs: Any) -> MaybeBatch:
        """Return the batch moved or cast, with the arguments of `Tensor.to`.

        If the values have several fields, a cast applies only to fields of the same kind: a float
        dtype leaves integer fields as they are, and the reverse. `present` is never cast.
        """
        return type(self)(*_moved(self.data, self.present, args, kwargs))

    def unbind(self) -> list[Any]:
        """Return a list with each sample's value, or None where it has none."""
        values = _unbind(self.data, len(self.present))
        return [value if there else None for value, there in zip(values, self.present.tolist())]


@functools.cache
def _fields_type(count: int) -> Any:
    names = [f"field{number}" for number in range(count)]
    cls = namedtuple("Fields", names, module=__name__)  # type: ignore[misc]
    cls.__reduce__ = lambda self: saved_as("Fields", (), "right", self)  # type: ignore
    cls.__repr__ = tuple.__repr__  # type: ignore[method-assign]
    return cls


def as_fields(*parts: Any) -> tuple[Any, ...]:
    """Hold the fields of tuple or list items. In a result, a list has one entry per item instead.

    It is a named tuple because some versions of torch turn a plain one into a list when they pin.
    """
    fields: tuple[Any, ...] = _fields_type(len(parts))(*parts)
    return fields


restore_as("Fields", lambda axes, side: as_fields)


def has_fields(path: FieldPath, batch: Any) -> bool:
    """Whether `batch` is a container of fields rather than the batch of a single field."""
    return kind_of_type(type(batch)) in CONTAINERS and not isinstance(batch, RESULTS)


def _unbind(batch: Any, count: int) -> list[Any]:
    """Split the output of a rule, or of a dict of rules, into its `count` samples."""
    if isinstance(batch, PackedSequence):
        samples: Sequence[Sample] = unpack_sequence(batch)
    elif isinstance(batch, Result):
        samples = batch.unbind()
    elif is_tensordict(batch):
        samples = batch.unbind(0)
    elif has_fields((), batch):
        samples = _unbind_fields(batch, count)
    elif isinstance(batch, Tensor) and batch.ndim:
        samples = (batch if batch.layout is torch.strided else batch.to_sparse_coo()).unbind()
    else:
        samples = batch if has_axes(batch) else ()
    if len(samples) != count:
        raise CollateError(
            f"The rule returned a {type_name(batch)} that does not have one entry for each of "
            f"{count} values, so it cannot be split into samples. Use the batch as a whole."
        )
    return list(samples)


def _unbind_fields(batch: Any, count: int) -> list[Any]:
    container = container_of(batch)
    keys, attributes = container.keys(batch), container.per_sample(batch)
    columns = [_unbind(part, count) for _, part in children(batch)]
    rows = [[column[position] for column in columns] for position in range(count)]
    if type(batch).__module__ == __name__:
        return [tuple(row) for row in rows]
    samples = [container.rebuild(batch, keys, row) for row in rows]
    for name, entries in attributes.items():
        for sample, own in zip(samples, entries):
            container.set_attribute(sample, name, own)
    return samples


def _moved(
    batch: Any, index: Tensor, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Tensor]:
    how = move_options(args, kwargs)
    device = index.new_zeros(0).to(*args, **kwargs).device

    def move_tensor(tensor: Tensor, several: bool) -> Tensor:
        there = "cpu" if tensor.is_meta else tensor.device
        dtype = torch.zeros(0, dtype=tensor.dtype, device=there).to(*args, **kwargs).dtype
        alike = torch.can_cast(tensor.dtype, dtype) and torch.can_cast(dtype, tensor.dtype)
        if alike or not several:
            return tensor.to(*args, **kwargs)
        return tensor.to(device, **how)

    def move(part: Any, several: bool, depth: int) -> Any:
        if isinstance(part, Tensor):
            return move_tensor(part, several)
        if isinstance(part, PackedSequence):
            moved: Any = part
            return moved.to(device, **how)._replace(data=move_tensor(part.data, several))
        if isinstance(part, Result):
            data, *others = part
            others = [other.to(device, **how) for other in others]
            return tuple.__new__(type(part), [move(data, several, depth + 1), *others])  # type: ignore[type-var]
        if hasattr(part, "batch_dims") and has_fields((), part):  # a TensorDict or tensorclass
            return part.apply(lambda tensor: move_tensor(tensor, True), device=device)
        if depth < MAX_DEPTH and type(part) is list:
            return [move(item, several, depth + 1) for item in part]
        if depth < MAX_DEPTH and has_fields((), part):
            return map_leaves(lambda v: move(v, True, depth + 1), part, lambda path, _: not path)
        return part

    return move(batch, False, 0), index.to(device, **how)


def _dense(
    batch: Any,
    value: complex,
    device: torch.device,
    finish: Callable[[Any, Tensor], tuple[Any, Tensor]],
) -> tuple[Any, Any]:
    """Give `finish` each field as plain data and a mask, both with a first axis of entries."""
    if has_fields((), batch):
        container = container_of(batch)
        pairs = [_dense(part, value, device, finish) for _, part in children(batch)]
        keys = container.keys(batch)
        data, masks = (container.rebuild(batch, keys, [p[i] for p in pairs]) for i in (0, 1))
        return data, masks
    if isinstance(batch, MaybeBatch):
        present = batch.present

        def only_present(data: Any, mask: Tensor) -> tuple[Any, Tensor]:
            if isinstance(data, Tensor):
                data = fill_padding(data, present.reshape(-1, *[1] * (data.ndim - 1)), value)
            return finish(data, mask & present.reshape(-1, *[1] * (mask.ndim - 1)))

        return _dense(batch.data, value, device, only_present)
    if isinstance(batch, ListBatch):
        lengths = batch.lengths
        return _dense(
            batch.values, value, device, lambda d, m: finish(*_grouped(d, m, lengths, value))
        )
    if isinstance(batch, RaggedBatch):
        batch = batch.to_padded(value)
    if isinstance(batch, PaddedBatch):
        return finish(fill_padding(batch.data, real_entries(batch), value), batch.mask())
    if isinstance(batch, list) or (isinstance(batch, Tensor) and batch.layout is torch.strided):
        return finish(batch, torch.ones(len(batch), dtype=torch.bool, device=device))
    raise CollateError(
        f"to_dense takes stacked, padded or ragged items, and these are in a {type_name(batch)}. "
        "Collate them with Each(Stack()), Each(Pad()) or Each(Ragged())."
    )


def _grouped(data: Any, mask: Tensor, lengths: Tensor, value: complex) -> tuple[Any, Tensor]:
    mask = RaggedBatch(mask, lengths).to_padded(False).data
    if isinstance(data, list):  # text cannot be padded
        return ListBatch(data, lengths).unbind(), mask
    return RaggedBatch(data, lengths).to_padded(value).data, mask
