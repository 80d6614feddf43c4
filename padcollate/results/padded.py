"""`PaddedBatch` and `RaggedBatch`: the same samples with and without padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padcollate._util.checks import check_choice
from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.results import outputs
from padcollate.results.base import (
    Result,
    copied_to,
    filler,
    running_total,
    sample_axes,
    with_layout,
)
from padcollate.results.pooling import How, pool_padded, pool_ragged

# torch lacks indexing kernels for these dtypes and 8-bit floats, so they are viewed as signed
# integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class _Padded(NamedTuple):
    data: Tensor
    lengths: Tensor


class _Ragged(NamedTuple):
    values: Tensor
    lengths: Tensor


class PaddedBatch(Result, _Padded):  # type: ignore[misc]
    """The result of `Pad`: samples padded to one size, with their true lengths.

    >>> batch = PaddedBatch(torch.tensor([[1, 2], [0, 3]]), torch.tensor([2, 1]), side="left")
    >>> batch.unbind()
    [tensor([1, 2]), tensor([3])]

    It is a named tuple, so `data, lengths = batch` unpacks it. When you build one yourself, `dim`
    is the padded axis of a sample (0 by default) or a tuple of axes, and `side` is the padded side.

    Attributes:
        data: The padded `[B, ...]` tensor.
        lengths: An int64 tensor with each sample's size before padding. Its shape is `[B]`, or
            `[B, k]` for a tuple of k padded axes.
        axes: The padded axes of a sample, as a tuple of non-negative numbers.
        side: The side that is padded: "right" or "left".
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        lengths: Tensor,
        *,
        dim: int | Sequence[int] | None = None,
        side: str | None = None,
    ) -> PaddedBatch:
        if dim is None and side is None:
            return tuple.__new__(cls, (data, lengths))
        axes = cls.axes if dim is None else sample_axes(dim, data.ndim - 1)
        return tuple.__new__(with_layout(cls, axes, side or cls.side), (data, lengths))

    def mask(self) -> Tensor:
        """Return a bool mask that is True on real data and False on padding.

        Its shape is `[B, *padded axes]`, with the axes in the same order as in `data`. Raises
        `ShapeMismatchError` if the lengths are on the CPU and do not fit the data.
        """
        count = len(self.axes)
        outputs.check_fit(self.lengths, [self.data.shape[axis + 1] for axis in self.axes])
        lengths = copied_to(self.lengths, self.data.device).reshape(self.data.shape[0], count)
        mask = None
        for place, axis in enumerate(sorted(self.axes)):
            size = self.data.shape[axis + 1]
            steps = torch.arange(size, device=self.data.device)
            if self.side == "left":
                steps = size - 1 - steps
            real = steps < lengths[:, self.axes.index(axis), None]
            real = real.reshape(real.shape[0], *[size if i == place else 1 for i in range(count)])
            mask = real if mask is None else mask & real
        assert mask is not None
        return mask

    def with_data(
        self, output: Tensor, lengths: Any = None, *, dim: int | Sequence[int] | None = None
    ) -> PaddedBatch:
        """Return a model's `output` for this batch as a `PaddedBatch`, to un-pad or pool it.

        >>> batch = PaddedBatch(torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]]), torch.tensor([4, 2]))
        >>> batch.with_data(batch.data[:, ::2], (batch.lengths + 1) // 2).unbind()
        [tensor([1, 3]), tensor([5])]

        It keeps gradients, does not wait for a GPU, and compiles. An output that does not fit
        raises `ShapeMismatchError`. The lengths' values are checked only on the CPU, and not when
        compiled.

        Args:
            output: A tensor with a row for each sample.
            lengths: The new lengths. They are required if the padded axis has changed size, which
                is refused for a batch that is padded on the left.
            dim: Where the padded axis is in the output, counting a sample's axes as `Pad` does.
                By default it has the same number from the front, so give it if the model has put
                channels before it. It is required if waveforms, or any other `[B, time]` data but
                token ids, have gained an axis and there are no new lengths.
        """
        outputs.check_tensor(output, 2)
        axes = outputs.axes_in(output.shape[1:], self.axes, dim)
        if output.shape[0] != self.data.shape[0] or len(axes) != len(self.axes):
            raise ShapeMismatchError(
                f"The batch has {self.data.shape[0]} samples with {len(self.axes)} padded axes, "
                f"and the output has shape {list(output.shape)} with {len(axes)}. Put its batch "
                "axis first, as batch_first=True does."
            )
        before = [self.data.shape[axis + 1] for axis in self.axes]
        after = [output.shape[axis + 1] for axis in axes]
        if before != after and self.side == "left":
            raise outputs.resized(before, after, "pad on the right: here padding shifts the result")
        if before != after and lengths is None:
            raise outputs.resized(before, after, "pass the new lengths")
        if dim is None and lengths is None:
            outputs.check_no_new_channels(self.data, output)
        lengths = self.lengths if lengths is None else outputs.as_lengths(lengths, self.lengths)
        if dim is None and len(axes) == 1 and before != after:
            outputs.check_axis(self.lengths, before[0], lengths, output.shape[1:], axes[0])
        outputs.check_fit(lengths, after)
        return with_layout(type(self), axes, self.side)(output, lengths)

    def unbind(self) -> list[Tensor]:
        """Return the samples as a list of views of `data`, without their padding."""
        samples = []
        outputs.check_fit(self.lengths, [self.data.shape[axis + 1] for axis in self.axes])
        lengths = self.lengths.reshape(len(self.data), len(self.axes)).tolist()
        for sample, sizes in zip(self.data.unbind(), lengths):
            for axis, size in zip(self.axes, sizes):
                start = sample.shape[axis] - size if self.side == "left" else 0
                sample = sample.narrow(axis, start, size)
            samples.append(sample)
        return samples

    def pool(self, how: How) -> Tensor:
        """Return each sample's "mean", "sum" or "max" over the padded axes, ignoring the padding.

        >>> PaddedBatch(torch.tensor([[1, 2], [5, 0]]), torch.tensor([2, 1])).pool("mean")
        tensor([1.5000, 5.0000])

        An empty sample gives 0. Integers give a float32 mean and an int64 sum.
        """
        return pool_padded(self.data, real_entries(self), [axis + 1 for axis in self.axes], how)

    def to_ragged(self) -> RaggedBatch:
        """Return the samples as a `RaggedBatch`, joined along the padded axis without padding.

        Raises `CollateError` if several axes are padded, or if `lengths` does not match `data`.
        """
        if len(self.axes) > 1:
            raise CollateError(
                f"This batch is padded on axes {self.axes}, and only one axis can be ragged or "
                "packed. Use unbind() to get the samples."
            )
        (axis,) = self.axes
        lengths, width = self.lengths.reshape(-1), self.data.shape[axis + 1]
        rows = as_signed(self.data).movedim(0, axis).flatten(axis, axis + 1)
        if torch.compiler.is_compiling():
            places = self.mask().flatten().nonzero()[:, 0]
        else:
            shortest, longest, total = _extremes_and_sum(lengths)
            if len(lengths) != len(self.data) or shortest < 0 or longest > width:
                raise CollateError(
                    f"lengths must give each of {len(self.data)} samples 0 to {width} entries, "
                    f"and it has {len(lengths)} numbers from {shortest} to {longest}."
                )
            places = _places(lengths, width, total, self.side, rows.device)
        values = rows.index_select(axis, places)
        return RaggedBatch(_as_dtype(values, self.data.dtype), lengths, dim=axis)

    def to_packed(self) -> PackedSequence:
        """Return a `PackedSequence` for torch's recurrent layers, with the padded axis as time.

        Raises `CollateError` if a sample is empty, or if several axes are padded.
        """
        return pack(self.to_ragged())


class RaggedBatch(Result, _Ragged):  # type: ignore[misc]
    """The result of `Ragged`: samples concatenated along one axis, with no padding.

    >>> RaggedBatch(torch.tensor([7, 8, 9]), torch.tensor([2, 0, 1])).batch_index
    tensor([0, 0, 2])

    When you build one yourself, `dim` is the axis along which the samples are joined (0 by
    default).

    Attributes:
        values: The concatenated samples. There is no batch axis.
        lengths: An int64 `[B]` tensor with each sample's size on the joined axis.
        axes: The joined axis, as a tuple of one non-negative number.
    """

    __slots__ = ()

    def __new__(cls, values: Tensor, lengths: Tensor, *, dim: int | None = None) -> RaggedBatch:
        if dim is None:
            return tuple.__new__(cls, (values, lengths))
        kind = with_layout(cls, sample_axes(dim, values.ndim), "right")
        return tuple.__new__(kind, (values, lengths))

    @property
    def offsets(self) -> Tensor:
        """A `[B + 1]` tensor with the start of each sample, followed by the end of the last."""
        return running_total(self.lengths)

    @property
    def batch_index(self) -> Tensor:
        """For each entry along the joined axis, the batch position of its sample."""
        return torch.repeat_interleave(self.lengths, output_size=self.values.shape[self.axes[0]])

    def with_data(
        self, output: Tensor, lengths: Any = None, *, dim: int | None = None
    ) -> RaggedBatch:
        """Return a model's `output` for these values as a `RaggedBatch`.

        `dim` is its joined axis, if that has moved. `lengths` is required if that axis has changed
        size. It is otherwise as `PaddedBatch.with_data`.
        """
        outputs.check_tensor(output, 1)
        axes = outputs.axes_in(output.shape, self.axes, dim)
        before, after = self.values.shape[self.axes[0]], output.shape[axes[0]]
        if before != after and lengths is None:
            raise outputs.resized([before], [after], "pass the new lengths")
        lengths = self.lengths if lengths is None else outputs.as_lengths(lengths, self.lengths)
        outputs.check_total(lengths, after)
        return with_layout(type(self), axes, "right")(output, lengths)

    def unbind(self) -> list[Tensor]:
        """Return the samples as a list of views of `values`."""
        return list(self.values.split(self.lengths.tolist(), self.axes[0]))

    def pool(self, how: How) -> Tensor:
        """Return each sample's "mean", "sum" or "max" over the joined axis.

        >>> RaggedBatch(torch.tensor([7, 8, 9]), torch.tensor([2, 0, 1])).pool("max")
        tensor([8, 0, 9])

        An empty sample gives 0. Integers give a float32 mean and an int64 sum.
        """
        values = self.values.movedim(self.axes[0], 0)
        outputs.check_total(self.lengths, len(values))
        lengths = copied_to(self.lengths, values.device)
        owners = torch.repeat_interleave(lengths, output_size=len(values))
        return pool_ragged(values, owners, lengths, how)

    def to_padded(self, value: complex = 0, *, side: str = "right") -> PaddedBatch:
        """Return a `PaddedBatch`, with the samples padded to the longest with `value`.

        `side` is "right" or "left". Raises `DtypeMismatchError` if `value` does not fit the dtype,
        and `CollateError` if `lengths` does not match `values`.
        """
        check_choice("side", side, ("right", "left"))
        (axis,) = self.axes
        values = as_signed(self.values).movedim(axis, 0)
        shortest, width, total = _extremes_and_sum(self.lengths)
        if not torch.compiler.is_compiling() and (shortest < 0 or total != len(values)):
            raise CollateError(
                f"lengths must add up to the {len(values)} entries of values, with none negative. "
                f"They add up to {total}, and the smallest is {shortest}."
            )
        places = _places(self.lengths, width, len(values), side, values.device)
        fill = _as_dtype(filler(value, self.values.dtype), values.dtype).item()
        shape = [width if at == axis else size for at, size in enumerate(self.values.shape)]
        data = values.new_full((len(self.lengths), *shape), fill)
        if axis == 0:
            data.flatten(0, 1).index_copy_(0, places, values)
        else:
            data.movedim(axis + 1, 1).index_put_((places // width, places % width), values)
        data = _as_dtype(data, self.values.dtype)
        return PaddedBatch(data, self.lengths, dim=axis, side=side)

    def to_nested(self) -> Tensor:
        """Return a nested tensor with the jagged layout, which shares its memory with `values`."""
        offsets = copied_to(self.offsets, self.values.device)
        # Without these, torch pads a nested tensor to its total length.
        known = len(self.lengths) and not self.lengths.is_meta
        shortest, longest = _extremes_and_sum(self.lengths)[:2] if known else (None, None)
        return torch.nested.nested_tensor_from_jagged(
            self.values,
            offsets,
            jagged_dim=self.axes[0] + 1,
            min_seqlen=shortest,
            max_seqlen=longest,
        )


def _extremes_and_sum(lengths: Tensor) -> list[int]:
    """Return the minimum, maximum and sum in one read, so that a GPU is synchronised only once."""
    if not len(lengths):
        return [0, 0, 0]
    return torch.stack([*(wide := lengths.long()).aminmax(), wide.sum()]).tolist()


def _places(lengths: Tensor, width: int, total: int, side: str, device: torch.device) -> Tensor:
    """The index of each real entry in a flattened batch whose rows have this `width`."""
    lengths = copied_to(lengths.long(), device)
    gaps = width - lengths
    shifts = gaps.cumsum(0) if side == "left" else gaps.cumsum(0) - gaps
    places = shifts.repeat_interleave(lengths, output_size=total)
    return places.add_(torch.arange(total, device=device))


def real_entries(batch: PaddedBatch) -> Tensor:
    """`batch.mask()`, in a shape that broadcasts to the data."""
    sizes = batch.data.shape[1:]
    shape = [size if axis in batch.axes else 1 for axis, size in enumerate(sizes)]
    return batch.mask().reshape(batch.data.shape[0], *shape)


def fill_padding(data: Tensor, real: Tensor, value: complex) -> Tensor:
    values = as_signed(data)
    fill = _as_dtype(filler(value, data.dtype), values.dtype).item()
    return _as_dtype(torch.where(real, values, values.new_full((), fill)), data.dtype)


def as_signed(tensor: Tensor) -> Tensor:
    is_float8 = tensor.itemsize == 1 and tensor.is_floating_point() and not tensor.requires_grad
    return _as_dtype(tensor, torch.int8 if is_float8 else _SIGNED.get(tensor.dtype, tensor.dtype))


def _as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.view(dtype)  # a view would lose gradients


def pack(batch: RaggedBatch) -> PackedSequence:
    """Reorder joined samples by time step, longest sample first."""
    lengths = batch.lengths.cpu()
    if not lengths.all():
        raise CollateError(
            f"A PackedSequence cannot hold an empty sample, and batch position "
            f"{int(lengths.argmin())} is empty. Keep the batch padded, or leave that sample out."
        )
    ordered, order = lengths.sort(descending=True, stable=True)
    steps = torch.arange(int(ordered[0]), device="cpu")[:, None]
    alive = steps < ordered
    sources = (running_total(lengths)[order] + steps)[alive]
    device = batch.values.device
    values = as_signed(batch.values).movedim(batch.axes[0], 0)
    data = _as_dtype(values.index_select(0, copied_to(sources, device)), batch.values.dtype)
    return PackedSequence(data, alive.sum(1), copied_to(order, device))
