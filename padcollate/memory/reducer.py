"""Send leased memory through a multiprocessing queue as it is.

torch would move such a storage's data into memory of its own, from the queue's thread, and lose
whatever was being written to it meanwhile.
"""

import functools
import io
from multiprocessing import reduction
from typing import Any

import torch

from padcollate._compat.torch_private import never_compiled
from padcollate.memory.segment import Lease, Segment, has_spare_descriptors, lease_of


@functools.cache
def install() -> None:
    """Extend this process's reducer for storages, which sees every view in any container."""
    usual = reduction.ForkingPickler(io.BytesIO()).dispatch_table[torch.UntypedStorage]

    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        lease = lease_of(storage)
        if lease is None:
            return usual(storage)
        if (reduced := lease.reduce_once()) is not None:
            return reduced
        segment = lease.segment
        if segment.descriptor is None or not has_spare_descriptors():
            return usual(storage.clone())
        # There is no way to know when the other process has finished with it, so never reuse it.
        segment.header.retired = 1
        return _retired_storage, (reduction.DupFd(segment.descriptor), storage.nbytes())

    reduction.register(torch.UntypedStorage, reduce_storage)


@never_compiled
def _retired_storage(duplicate: Any, size: int) -> torch.UntypedStorage:
    install()
    return Lease(Segment(duplicate.detach()), size).storage()
