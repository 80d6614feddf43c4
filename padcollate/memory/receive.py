"""The training process's side of reused memory: map each buffer once, and release each batch."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from padcollate._compat.torch_private import never_compiled
from padcollate.errors import CollateError
from padcollate.memory import channel, reducer
from padcollate.memory.segment import Lease, Segment, is_affordable

# File descriptors are kept open, so that batches can be forwarded without a copy, until this
# fraction of the limit is in use.
_DESCRIPTOR_SHARE = 0.25

_local = threading.local()


class Received(Lease):
    def __init__(self, segment: Segment, size: int, number: int) -> None:
        super().__init__(segment, size)
        self._number = number

    def end(self) -> None:
        self.segment.header.released = self._number


class _Worker:
    """The segments of one worker, kept mapped until it retires them or ends."""

    def __init__(self, address: str) -> None:
        self.segments: dict[bytes, Segment] = {}
        self.connection = channel.watch(address)
        self._address = address
        _workers[address] = self
        threading.Thread(target=self._watch, name="padcollate watcher", daemon=True).start()

    def segment(self, key: bytes) -> Segment:
        segment = self.segments.get(key)
        if segment is None:
            descriptor = channel.fetch_descriptor(self._address, key)
            segment = self.segments[key] = Segment(descriptor)
            if not is_affordable(descriptor, _DESCRIPTOR_SHARE):
                segment.close_descriptor()
            self._forget_retired()
        return segment

    def _forget_retired(self) -> None:
        for key, segment in self.segments.copy().items():
            if segment.header.retired:
                self.segments.pop(key, None)

    def _watch(self) -> None:
        with self.connection, contextlib.suppress(OSError):
            try:
                while self.connection.recv(1):
                    self._forget_retired()
            finally:
                _workers.pop(self._address, None)
                self.segments.clear()


_workers: dict[str, _Worker] = {}


def _forget_inherited() -> None:
    """Drop inherited mappings, or a forked child would keep other loaders' memory."""
    for worker in _workers.values():
        worker.connection.close()
        worker.segments.clear()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited)


@contextlib.contextmanager
def keeping_locks(segments: weakref.WeakSet[Segment]) -> Iterator[None]:
    """Keep the batches that this thread receives page-locked. They must not reach user code.

    A non-blocking copy from page-locked memory runs later, and torch does not know that it must
    keep this memory alive until then. The batches' segments are added to `segments`.
    """
    before, _local.segments = getattr(_local, "segments", None), segments
    try:
        yield
    finally:
        _local.segments = before


def open_reused(address: str, key: bytes, number: int, size: int) -> Received:
    try:
        segment = (_workers.get(address) or _Worker(address)).segment(key)
    except OSError as error:
        raise CollateError(
            f"A worker's shared memory cannot be reached: {error}. If the worker ended before the "
            "batch was received, take batches from a queue while their loader runs. If file "
            "descriptors ran out, raise the limit (ulimit -n). In a sandbox, set "
            "PADCOLLATE_REUSE_MEMORY=0."
        ) from error
    header = segment.header
    if header.sent != number or header.opened == number:
        raise CollateError("A worker's batch can be unpickled only once. Pass on the batch itself.")
    header.opened = number
    if (segments := getattr(_local, "segments", None)) is None:
        segment.unlock()
    else:
        segments.add(segment)
    return Received(segment, size, number)


@never_compiled
def reused_storage(*ticket: Any) -> torch.UntypedStorage:
    reducer.install()
    return open_reused(*ticket).storage()
