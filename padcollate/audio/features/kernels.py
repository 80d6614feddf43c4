"""The arithmetic that the transforms share.

Each function uses torch wherever a device, autograd or a tracer must follow the work. Otherwise it
takes the quickest way on a CPU, which is often NumPy's, and may overwrite its input.
"""

import threading
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from padcollate._compat.torch_private import needs_torch_ops, run_while_compiling

# Some neighbouring bands' weights, and the frequency bins that they cover.
Strip = tuple[Tensor, slice]

# A block holds frames of this many samples in all: enough to spread the cost of each call, and few
# enough to stay in cache with their spectra.
BLOCK_SAMPLES = 768 * 1024
_STRIP_BANDS = 8
# Added to the variance, as wav2vec2's extractor does, so that a constant bin gives zeros.
_EPSILON = 1e-7

_buffers = threading.local()


def work_buffer(name: str, rows: int, columns: int) -> Tensor:
    """An uninitialised float32 matrix, valid until this thread next asks for the same name.

    The C allocator often returns a freed block to the system, and faulting its pages in again for
    each clip can cost more than the FFT.
    """
    size = rows * columns
    held: Any = getattr(_buffers, name, ())
    if len(held) < size:
        held = np.empty(max(size, BLOCK_SAMPLES) + 16, np.float32)
        held = held[-held.ctypes.data % 64 // 4 :]  # starts on a cache line
        if size <= 2 * BLOCK_SAMPLES:
            setattr(_buffers, name, held)
    return torch.from_numpy(held[:size].reshape(rows, columns))


def magnitude(spectrum: Tensor, power: float, spare: Tensor | None = None) -> Tensor:
    """`abs(spectrum) ** power`, in the memory of the contiguous `spare` if that is given."""
    if needs_torch_ops(spectrum):
        return spectrum.abs().pow(power)
    # NumPy's complex abs is many times quicker than torch's.
    values = spectrum.numpy()
    out = None if spare is None else spare.numpy().ravel()[: values.size].reshape(values.shape)
    return torch.from_numpy(np.abs(values, out=out)).pow_(power)


def clamped(values: Tensor, least: float) -> Tensor:
    """`values`, raised to at least `least`."""
    if needs_torch_ops(values):
        return values.clamp(min=least)
    return values.clamp_(min=least)


def floored_log(values: Tensor, least: float) -> Tensor:
    """The natural log of `values`, raised to at least `least`."""
    values = clamped(values, least)
    if needs_torch_ops(values):
        return values.log()
    array = values.numpy()
    np.log(array, out=array)
    return values


def normalized(features: Tensor, real: Tensor | None = None) -> Tensor:
    """Mean 0 and variance 1 along the last axis, over the frames that `real` marks."""
    # Without this shift, the rounding error in a constant bin's mean would be magnified.
    shifted = features - features[..., :1].detach()
    if real is None:
        count: Tensor | int = max(features.shape[-1], 1)
        centered = shifted.sub_(shifted.sum(-1, keepdim=True) / count)
    else:
        count = real.sum(-1, keepdim=True).clamp(min=1)
        mean = torch.where(real, shifted, 0).sum(-1, keepdim=True) / count
        centered = torch.where(real, shifted - mean, 0)
    variance = centered.square().sum(-1, keepdim=True) / count
    return centered * (variance + _EPSILON).rsqrt()


def product(weights: Tensor, values: Tensor) -> Tensor:
    """`weights @ values` at float32's full precision, whatever the model's own settings are."""
    kind = values.device.type
    if rounds_products(kind):
        return (weights.double() @ values.double()).float()
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        # Power spans more orders of magnitude than half precision holds.
        with torch.autocast(kind, enabled=False):
            return weights @ values
    return weights @ values


def _read_precision_setting(device_type: str) -> bool:
    """Whether torch may round the factors of a float32 product: to TF32, or on a CPU to bfloat16.

    The setting belongs to the whole process, so turning it off for a moment would affect other
    threads.
    """
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        rounding = {"cuda": ("high", "medium"), "cpu": ("medium",)}
        return torch.get_float32_matmul_precision() in rounding.get(device_type, ())
    if device_type == "cuda":
        return bool(backends.cuda.matmul.fp32_precision == "tf32")
    return device_type == "cpu" and backends.mkldnn.matmul.fp32_precision == "bf16"


rounds_products = run_while_compiling(_read_precision_setting)


def triangles(corners: Tensor, bins: Tensor) -> Tensor:
    """`[bands, bins]` weights. Each band starts, peaks and ends at three successive corners."""
    start, peak, end = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    rising, falling = (bins - start) / (peak - start), (end - bins) / (end - peak)
    return torch.minimum(rising, falling).clamp(min=0)


def split_bands(filters: Tensor, advice: str) -> list[Strip]:
    """Each band covers few bins, so most of one large product would multiply zeros."""
    if empty := int((filters.amax(1) == 0).sum()):
        warnings.warn(
            f"{empty} of {len(filters)} mel bands cover no frequency bin, and will always be "
            f"silent. {advice}",
            stacklevel=3,
        )
    strips = []
    for weights in filters.split(_STRIP_BANDS):
        used = weights.any(0).nonzero()[:, 0].tolist() or [0]
        bins = slice(used[0], used[-1] + 1)
        strips.append((weights[:, bins].clone(memory_format=torch.contiguous_format), bins))
    return strips


def joined_bands(strips: list[Strip]) -> Tensor:
    """`[bands, bins]` weights, up to the last bin that any band covers."""
    width = max(bins.stop for _, bins in strips)
    return torch.cat([pad(weights, (bins.start, width - bins.stop)) for weights, bins in strips])


def sum_bands(strips: list[Strip], power: Tensor) -> Tensor:
    """`[bins, frames]` to `[bands, frames]`, on a CPU."""
    if rounds_products("cpu"):
        return torch.cat([product(weights, power[bins]) for weights, bins in strips])
    heights = [weights.shape[0] for weights, _ in strips]
    bands = power.new_empty((sum(heights), power.shape[1]))
    for (weights, bins), part in zip(strips, bands.split_with_sizes(heights)):
        torch.mm(weights, power[bins], out=part)
    return bands
