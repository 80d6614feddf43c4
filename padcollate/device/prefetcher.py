"""`prefetch`: batches on the device, each copied while the model runs on the one before."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from padcollate._util.loader_wrapper import LoaderWrapper, Rewindable, bookmark_of
from padcollate.device.cuda import CudaCopier
from padcollate.device.move import Mover, move_object
from padcollate.frameworks import accelerate
from padcollate.structure.kinds import Batch, type_name

_DATA_LOADERS = (
    "torch.utils.data.dataloader",
    "torchdata.stateful_dataloader.stateful_dataloader",
    "padcollate.loading.loader",
    "padcollate.loading.streaming.loader",
)


def prefetch(
    loader: Iterable[Any],
    device: torch.device | str | int,
    *,
    transform: Callable[[Any], Any] | None = None,
) -> Prefetcher:
    """Return a `Prefetcher`, which yields the batches of `loader` on `device`.

    >>> batches = [{"x": torch.ones(2), "name": "a"}]
    >>> list(prefetch(batches, "meta"))
    [{'x': tensor(..., device='meta', size=(2,)), 'name': 'a'}]

    On CUDA, the next batch is copied on a side stream while the model runs on the current one. On
    any other device, each batch is simply moved, and none is read ahead.

    Args:
        loader: A DataLoader, or any other iterable of batches.
        device: The device to move every tensor to.
        transform: A function to apply to each batch. It runs after the move, on the current stream,
            just before the batch is yielded.

    Raises:
        ValueError: For a loader that Accelerate has prepared, or a CUDA device that does not exist.

    **What moves**

    Every tensor moves, in any container that `Collate` can build, including the lists from `Keep`.
    A container's own `to` method is not called. Any other object is moved if it has a `to(device)`
    method. Text, NumPy arrays and the `batch_sizes` of a `PackedSequence` stay on the CPU.

    **Reading ahead, on CUDA**

    - The source must not modify a batch that it has already yielded.
    - An error from reading ahead is raised only after the earlier batches have been yielded.
    - After a `break`, the batch that was read ahead is discarded. If your source continues where it
      stopped, pass `iter(source)`, and that batch is yielded first in the next loop.
    - Accelerate steps the optimizer when the last batch is read, so reading ahead would bring that
      step forward. A prepared loader inside another wrapper cannot be detected, so do not pass one.
      `accelerator.prepare` does not shard the result of `prefetch`.

    **Page-locking, on CUDA**

    Given a `DataLoader` or `StatefulDataLoader` with workers and without `pin_memory`, it
    page-locks each worker's buffer once, and copies to the GPU directly from it. It falls back to
    torch's pinned memory, which costs one more copy:

    - for any other source;
    - if page-locking fails;
    - for the rest of the epoch, once a batch holds a sparse tensor, a tensor subclass or an object
      whose contents it cannot inspect. Those three are copied on the current stream.
    """
    if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
        raise TypeError(f"prefetch takes a loader or other iterable, not a {type_name(loader)}.")
    if accelerate.is_prepared(loader):
        raise ValueError(
            "This loader was prepared by Accelerate, which steps the optimizer when the last batch "
            "is read, so reading ahead would move that step. It moves batches itself: use it as it "
            "is, with DataLoaderConfiguration(non_blocking=True) and pin_memory=True."
        )
    if transform is not None and (not callable(transform) or isinstance(transform, type)):
        raise TypeError(f"transform must be a function of a batch, not {transform!r}.")
    kind = _StatefulPrefetcher if hasattr(loader, "state_dict") else Prefetcher
    return kind(loader, _check_device(device), transform)


def _check_device(given: Any) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise ValueError(f'device must be one such as "cuda:0" or "cpu", not {given!r}.') from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"There is no device {str(device)!r}: torch sees {count} CUDA devices. To run with or "
            'without one, pass "cuda" if torch.cuda.is_available() else "cpu".'
        )
    return device


class _Entry(NamedTuple):
    """What one read of the loader gave: a batch on its way, or an exception."""

    finish: Callable[[], Any] | None
    error: Exception | None = None
    # The loader's state just after the read, or the error that asking for it gives.
    state: Any = None
    # For a `Loader`, instead: makes its state that of just after the read.
    rewind: Callable[[], None] | None = None


class Prefetcher(LoaderWrapper):
    """The iterable that `prefetch` returns. Iterate over it once for each epoch.

    `len()` and all other attributes are those of the wrapped loader. If the loader has
    `state_dict()` and `load_state_dict()`, so does the prefetcher. Its state is the loader's state
    as of the last batch that was yielded, so a batch that was only read ahead is not skipped on
    resuming.

    A `Loader`'s own state is right too. Any other loader's is copied for every batch on CUDA, and
    without workers its dataset's random draws are one batch ahead of that state.
    """

    __slots__ = ("_device", "_state", "_transform", "_waiting")

    def __init__(
        self, loader: Any, device: torch.device, transform: Callable[[Any], Any] | None
    ) -> None:
        self._loader = loader
        self._device = device
        self._transform = transform
        # A copy of the loader's state as of the last batch yielded, while the loader has read
        # ahead.
        self._state: Any = None
        self._waiting: deque[_Entry] = deque()

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        # An iterator resumes where it stopped, so the batch that was read ahead must come first.
        if batches is not self._loader:
            self._state = None
            return _Epoch(self, batches, deque())
        return _Epoch(self, batches, self._waiting)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __repr__(self) -> str:
        return f"prefetch(<{type(self._loader).__name__}>, {str(self._device)!r})"


def wrapped_loader(loader: Any) -> Any:
    """The loader inside a `Prefetcher`. Any other is itself."""
    if isinstance(loader, Prefetcher):
        return loader._loader
    return loader


class _StatefulPrefetcher(Prefetcher):
    """A separate class, since `isinstance` checks for a protocol do not call `__getattr__`."""

    __slots__ = ()

    def state_dict(self) -> Any:
        """Return the loader's state as of the last batch that was yielded.

        Raises `RuntimeError` if that state could not be copied.
        """
        if isinstance(self._state, RuntimeError):
            raise copy.copy(self._state)
        if self._state is None:
            return self._loader.state_dict()
        return copy.deepcopy(self._state)

    def load_state_dict(self, state: Any) -> Any:
        """Load a saved state into the loader, and discard any batch that was read ahead."""
        result = self._loader.load_state_dict(state)
        self._state = None
        self._waiting.clear()
        return result


class _Epoch:
    """Not a generator, so that it can continue after an error, as a DataLoader's iterator can."""

    def __init__(self, owner: Prefetcher, batches: Iterator[Any], waiting: deque[_Entry]) -> None:
        self._owner = owner
        self._batches = batches
        self._waiting = waiting
        self._copier = None
        self._is_rewindable = isinstance(owner._loader, Rewindable)
        # A `Loader`'s first batch may be a peek, which reading another would make a whole pass.
        self._reads_ahead = not self._is_rewindable
        if owner._device.type == "cuda":
            self._copier = CudaCopier(owner._device, from_workers=_has_workers(owner._loader))

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        owner = self._owner
        if self._copier is None:
            batch = _moved(next(self._batches), owner._device)
        else:
            batch = self._next_copied(self._copier)
        if owner._transform is None:
            return batch
        try:
            return owner._transform(batch)
        except StopIteration as error:  # it would silently end the epoch
            raise RuntimeError("prefetch's transform raised StopIteration.") from error

    def _next_copied(self, copier: CudaCopier) -> Any:
        waiting = self._waiting
        if not waiting:
            waiting.append(self._read(copier))
        if self._reads_ahead and len(waiting) == 1 and waiting[0].error is None:
            waiting.append(self._read(copier))
        self._reads_ahead = True
        entry = waiting.popleft()
        if entry.rewind is not None:
            entry.rewind()
        self._owner._state = entry.state
        if entry.finish is not None:
            return entry.finish()
        copier.close()
        try:
            raise entry.error  # type: ignore[misc]
        finally:
            del entry  # or the error would refer to itself, through this frame

    def _read(self, copier: CudaCopier) -> _Entry:
        owner = self._owner
        try:
            finish = copier.start(copier.fetch(self._batches.__next__))
        except StopIteration:
            # Use a new exception, since the traceback would keep the loader's workers alive in a
            # reference cycle.
            return _Entry(None, StopIteration(), rewind=bookmark_of(owner._loader))
        except Exception as error:
            return _Entry(None, error)
        if self._is_rewindable or not isinstance(owner, _StatefulPrefetcher):
            return _Entry(finish, rewind=bookmark_of(owner._loader))
        try:
            return _Entry(finish, state=copy.deepcopy(owner._loader.state_dict()))
        except Exception as error:  # it matters only if the user asks for the state
            cause = f"The loader's state could not be copied: {type(error).__name__}: {error}"
            return _Entry(finish, state=RuntimeError(cause))


def _has_workers(loader: Any) -> bool:
    """Whether batches come from workers through no code but torch's, torchdata's or ours."""
    methods = [getattr(type(loader), name, None) for name in ("__iter__", "_get_iterator")]
    is_plain = all(getattr(method, "__module__", None) in _DATA_LOADERS for method in methods)
    return is_plain and loader.num_workers > 0 and not loader.pin_memory


def _moved(batch: Batch, device: torch.device) -> Any:
    return Mover(lambda t: t.to(device), lambda v: move_object(v, device), device).move(batch)
