"""Copy batches to a CUDA device on a side stream, straight from the workers' buffers."""

import contextlib
import functools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from padcollate.device.move import Mover, is_plain_data, move_object
from padcollate.memory import receive
from padcollate.memory.segment import Segment, lease_of
from padcollate.structure.kinds import Batch

# Host batches that may be waiting for their copies to end. Each holds a worker's buffers.
_MOST_HELD = 2


class CudaCopier:
    """Copies batches to a CUDA device, page-locking the workers' buffers where that is safe.

    torch does not know when a copy from memory that padcollate has locked is finished. Each host
    batch is therefore held until an event recorded after its copies has completed, and buffers are
    locked only while no user code can see them.

    It waits only on events. torch's sync debug mode would report a wait on a stream.
    """

    def __init__(self, device: torch.device, *, from_workers: bool) -> None:
        """`from_workers` says that batches come straight from a DataLoader's queue."""
        self._pid = os.getpid()
        self._held: deque[tuple[Any, Any]] = deque()
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = _side_stream(self._device)
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._from_workers = self._may_lock = from_workers

    def fetch(self, next_batch: Callable[[], Any]) -> Any:
        # Any source other than workers may overwrite its last batch with the next one.
        most = _MOST_HELD - 1 if self._from_workers else 0
        while self._held and (len(self._held) > most or self._held[0][1].query()):
            self._held[0][1].synchronize()
            self._held.popleft()
        if not self._may_lock:
            return next_batch()
        with receive.keeping_locks(self._segments):
            return next_batch()

    def start(self, batch: Batch) -> Callable[[], Any]:
        """Start the copies. The result gives the batch, ready for the current stream."""
        copies: list[Tensor] = []
        done = torch.cuda.Event()
        self._held.append((batch, done))
        try:
            copy_tensor = functools.partial(self._copy, copies)
            moved = Mover(copy_tensor, self._other, self._device).move(batch)
        finally:
            done.record(self._stream)

        def finish() -> Any:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(done)
            for copy in copies:
                copy.record_stream(stream)
            return moved

        return finish

    def close(self) -> None:
        if self._pid == os.getpid():
            for _, done in self._held:
                done.synchronize()
        self._held.clear()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()

    def _copy(self, copies: list[Tensor], tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(self._device, copy=not self._from_workers)
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if type(tensor) is not Tensor or not is_dense:
            self._stop_locking()
            return tensor.to(self._device, non_blocking=self._from_workers)
        lease = lease_of(tensor.untyped_storage())
        segment = lease.segment if self._may_lock and lease is not None else None
        if segment is None or segment not in self._segments or not self._lock(segment):
            tensor = _pinned(tensor)
        with torch.cuda.stream(self._stream):
            copies.append(tensor.to(self._device, non_blocking=True))
        return copies[-1]

    def _other(self, value: Any) -> Any:
        if not is_plain_data(value):
            self._stop_locking()  # it may hold tensors, which user code will see
        return move_object(value, self._device)

    def _lock(self, segment: Segment) -> bool:
        if segment.unlocker is None and not segment.header.retired:
            with torch.cuda.device(self._device):
                status = torch.cuda.cudart().cudaHostRegister(segment.address, segment.capacity, 0)
            if int(status) == 0:
                segment.locked(functools.partial(_unlock, self._device, segment.address))
            else:
                _clear_error(self._device)
                self._stop_locking()
        return segment.unlocker is not None

    def _stop_locking(self) -> None:
        if self._may_lock:
            self._may_lock = False
            started = torch.cuda.Event()
            started.record(self._stream)
            started.synchronize()
            for segment in list(self._segments):
                segment.unlock()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One permanent stream per device, since torch caches memory separately for each stream."""
    return torch.cuda.Stream(device)


def _pinned(tensor: Tensor) -> Tensor:
    # torch cannot pin an expanded tensor. Left unpinned, it is copied before `to` returns.
    if 0 in tensor.stride():
        return tensor
    return tensor.pin_memory()


def _unlock(device: torch.device, address: int) -> None:
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostUnregister(address)
    if int(status) != 0:
        _clear_error(device)


def _clear_error(device: torch.device) -> None:
    """Consume the error that CUDA would report again after the user's next kernel."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
