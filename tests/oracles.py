"""Slow, obvious versions of what padcollate does, and a way to paste its suggestions."""

import contextlib
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import padcollate as pc


def padded(samples, axes, value=0, left=False, widths=None):
    arrays = [
        np.array(sample.tolist() if hasattr(sample, "tolist") else sample) for sample in samples
    ]
    arrays = [array.reshape(np.shape(sample)) for array, sample in zip(arrays, samples)]
    widths = widths or {axis: max(array.shape[axis] for array in arrays) for axis in axes}
    rows = []
    for array in arrays:
        margins = [(0, 0)] * array.ndim
        for axis, width in widths.items():
            gap = width - array.shape[axis]
            margins[axis] = (gap, 0) if left else (0, gap)
        rows.append(np.pad(array, margins, constant_values=value))
    return np.stack(rows).tolist()


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def refusal(collate, samples, kind=pc.CollateError):
    with pytest.raises(kind) as caught:
        collate(samples)
    return str(caught.value)


def loading_error(loader, kind=pc.CollateError):
    """The text of the error that ends an epoch."""
    batches = iter(loader)
    with pytest.raises(kind) as caught:
        list(batches)
    # Left to the garbage collector, each worker would take five seconds to go.
    getattr(getattr(batches, "_batches", batches), "_shutdown_workers", list)()
    return str(caught.value)


def flat(batches):
    return [sample for batch in batches for sample in batch]


def paste(code, **names):
    return eval(code, {name: getattr(pc, name) for name in pc.__all__} | {"torch": torch, **names})


def fixes(message):
    """Every Collate that a message offers."""
    found = [paste(code) for code in re.findall(r":  +(Collate\(.*\))$", message, re.MULTILINE)]
    assert found, message
    return found


def outline(value):
    """Types, dtypes and values, in a form that == compares."""
    if isinstance(value, torch.Tensor):
        content = None if value.is_meta else repr(value.tolist())
        return type(value), value.dtype, tuple(value.shape), content
    if isinstance(value, Mapping):
        return type(value), [(key, outline(part)) for key, part in value.items()]
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return type(value), [outline(part) for part in value]
    return type(value), repr(value)


def plain(value):
    """The numbers and text in a value, as dicts and lists."""
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


def recorded(work):
    """Each operation that torch runs for `work`, backward passes included, with its tensors."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tensors = [arg for arg in tree_leaves(args) if isinstance(arg, torch.Tensor)]
            calls.append((str(function), tensors))
            return function(*args, **(kwargs or {}))

    with Recorder():
        work()
    assert calls
    return calls


def operations(work):
    return [name for name, _ in recorded(work)]


@contextlib.contextmanager
def without_waiting():
    """Any wait for a CUDA device in here is an error."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
