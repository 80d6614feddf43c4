"""A stand-in for a CUDA device that is as late as CUDA may be.

A non-blocking copy from pinned or locked memory reads its source, by address, only when something
waits for it. Whatever lets a buffer be reused too early therefore gives wrong values.
"""

import contextlib
import ctypes
import types

import torch

from padcollate.device import cuda
from padcollate.memory.segment import lease_of


class Stream:
    def __init__(self, device=None):
        self.copies, self.awaited = [], []
        self.waits = 0

    def run(self, end):
        for number, copy in enumerate(self.copies[:end]):
            if copy is not None:
                self.copies[number] = None
                copy()

    def synchronize(self):
        self.waits += 1
        while self.awaited:
            self.awaited.pop().synchronize()
        self.run(len(self.copies))

    def wait_event(self, event):
        self.awaited.append(event)


class Event:
    def record(self, stream):
        self.stream, self.end = stream, len(stream.copies)

    def query(self):
        return not any(self.stream.copies[: self.end])

    def synchronize(self):
        self.stream.run(self.end)


class SimulatedCuda:
    def __init__(self, monkeypatch):
        self.locked, self.locks, self.pins, self.refuses_locks = {}, 0, 0, False
        self.default = self.current = Stream()
        self.side = Stream()
        runtime = types.SimpleNamespace(cudaHostRegister=self.lock, cudaHostUnregister=self.unlock)
        for name, value in {
            "Stream": Stream,
            "Event": Event,
            "stream": self.on,
            "device": lambda device: contextlib.nullcontext(),
            "current_stream": lambda device=None: self.current,
            "current_device": lambda: 0,
            "device_count": lambda: 1,
            "cudart": lambda: runtime,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(cuda, "_side_stream", lambda device: self.side)
        to, ones = torch.Tensor.to, torch.ones

        def routed(tensor, *args, **options):
            is_ours = args and str(args[0]).startswith("cuda")
            return self.copy(tensor, **options) if is_ours else to(tensor, *args, **options)

        def record(tensor, stream):
            tensor.recorded = stream

        monkeypatch.setattr(torch.Tensor, "to", routed)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self.pin(tensor))
        monkeypatch.setattr(torch.Tensor, "record_stream", record)
        monkeypatch.setattr(torch, "ones", lambda *size, device=None, **k: ones(*size, **k))

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def lock(self, address, size, flags):
        assert address not in self.locked
        if self.refuses_locks:
            return 2
        self.locked[address] = size
        self.locks += 1
        return 0

    def unlock(self, address):
        del self.locked[address]
        return 0

    def is_locked(self, tensor):
        lease = lease_of(tensor.untyped_storage())
        return lease is not None and lease.segment.address in self.locked

    def pin(self, tensor):
        if getattr(tensor, "pinned", False):
            return tensor
        self.pins += 1
        pinned = tensor.clone()
        pinned.pinned = True
        return pinned

    def copy(self, tensor, non_blocking=False):
        is_pinned = getattr(tensor, "pinned", False)
        if not (non_blocking and tensor.is_contiguous() and (is_pinned or self.is_locked(tensor))):
            return tensor.clone()
        out, address = torch.full_like(tensor, -1), tensor.data_ptr()
        # torch keeps what it pinned until the copy has ended, and nothing else.
        kept = tensor if is_pinned else None

        def run():
            assert kept is not None or any(0 <= address - a < n for a, n in self.locked.items())
            ctypes.memmove(out.data_ptr(), address, out.nbytes)

        self.current.copies.append(run)
        return out

    def synchronize(self):
        self.default.synchronize()
