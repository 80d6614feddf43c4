"""Every use of a private torch name. Each has a public fallback, or a test that pins it."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate, fetch, worker

F = TypeVar("F", bound=Callable[..., Any])

# The frames from which a DataLoader calls its collate function.
MAP_FETCH = fetch._MapDatasetFetcher.fetch.__code__
ITERABLE_FETCH = fetch._IterableDatasetFetcher.fetch.__code__

# As a subclass's `__torch_function__`, this makes operations on it return plain tensors.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

# torch documents this table, but only under its private path.
COLLATE_FUNCTIONS: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
# What `default_collate` runs, with such a table.
torchs_collate = collate.collate

_new_shared = getattr(torch.UntypedStorage, "_new_shared", None)


def collate_function(value: Any) -> Callable[..., Any] | None:
    """The entry that torch would take for this value: its exact type's, or the first that fits."""
    found = COLLATE_FUNCTIONS.get(type(value))
    if found is None:
        for kind, function in COLLATE_FUNCTIONS.items():
            if isinstance(value, kind):
                return function
    return found


def registered_collate(value: Any) -> Callable[..., Any] | None:
    """That entry, if a user or another library put it there."""
    function = collate_function(value)
    if function is None or is_torchs_own(function):
        return None
    return function


def is_torchs_own(function: Callable[..., Any]) -> bool:
    """Whether an entry of `COLLATE_FUNCTIONS` is one that torch put there."""
    return getattr(function, "__globals__", None) is vars(collate)


def map_fetcher(dataset: Any, collate_fn: Any) -> Callable[[list[int]], Any]:
    """The function with which a DataLoader reads and collates one batch."""
    return fetch._MapDatasetFetcher(dataset, True, collate_fn, False).fetch


def default_store() -> Any:
    """The key-value store that the processes met in when they joined the process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def job_timeout() -> Any:
    """The `timeout` that `init_process_group` was given, which a new group does not inherit."""
    job: Any = torch.distributed.group.WORLD
    options = [getattr(job._get_backend(device), "options", None) for device in job._device_types]
    return next((each._timeout for each in options if each is not None), default_store().timeout)


def stop_workers(batches: Any) -> None:
    """Those of a DataLoader's iterator, now. Otherwise they stop when it is collected."""
    getattr(batches, "_shutdown_workers", list)()


def shared_storage(size: int) -> torch.UntypedStorage:
    """The public way copies the storage into shared memory, and the private one does not."""
    storage: torch.UntypedStorage = (
        _new_shared(size) if _new_shared else torch.UntypedStorage(size).share_memory_()
    )
    return storage


def attach_to_storage(storage: torch.UntypedStorage, owner: object) -> None:
    """Keep the owner of this shared memory alive for as long as any tensor has the storage.

    torch keeps a storage's Python object, with its attributes, while C++ refers to the storage.
    """
    # torch would count only the shared memory that it mapped itself, and move any other.
    itself = weakref.ref(storage)
    vars(storage).update(padcollate_owner=owner, is_shared=lambda: True, share_memory_=itself)


def attached_to(storage: torch.UntypedStorage) -> Any:
    return getattr(storage, "padcollate_owner", None)


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without its slow import where nothing can be compiling."""
    disabled = torch._compile._disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments)

    return call  # type: ignore[return-value]


def run_while_compiling(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its slow import.

    `torch.compile` calls the function for real as it traces, and keeps the result as a constant.
    torch 2.5 stores that result in a global of the function's name, so call a module's own
    function by another name.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_recording() -> bool:
    """Whether new tensors may be stand-ins, or hold no values until a CUDA graph is replayed."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or torch._C._is_tracing() or is_transforming()


def needs_torch_ops(tensor: torch.Tensor) -> bool:
    """Whether NumPy, or reading values, would hide the work from something that follows it."""
    is_followed = torch.compiler.is_compiling() or torch._C._is_tracing() or is_transforming()
    return is_followed or tensor.requires_grad or not tensor.is_cpu


def assert_async(condition: torch.Tensor, message: str) -> None:
    """Fail on a CUDA device, later, without waiting for it now."""
    torch._assert_async(condition, message)


def as_subclass(cls: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """`Tensor.as_subclass`, but the result is a leaf of the autograd graph."""
    return torch.Tensor._make_subclass(cls, tensor, tensor.requires_grad)


def register_named_tuple(cls: Any, name: str) -> None:
    """Declare `cls` to pytrees, under the name by which `torch.export.save` stores it."""
    is_known = len(_pytree.tree_leaves(tuple.__new__(cls, (0, 0)))) > 1
    _pytree._register_namedtuple(cls, serialized_type_name=name)
    if is_known:
        del _pytree.SUPPORTED_NODES[cls]  # only the name was needed, and users may register it too
    else:
        # Older torch sees only direct subclasses of tuple as named tuples. fx has its own table.
        from torch.fx._pytree import register_pytree_flatten_spec

        register_pytree_flatten_spec(cls, lambda value, spec: list(value))


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode autograd is following operations."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@contextlib.contextmanager
def replaced_worker(replacement: Any) -> Iterator[None]:
    """Make `get_worker_info()` return this."""
    info = get_worker_info()
    worker._worker_info = replacement
    try:
        if get_worker_info() is not replacement:
            raise RuntimeError(
                "padcollate needs torch's _worker_info to share a stream out, and this version of "
                "torch does not have it. Upgrade both, or use num_workers=0."
            )
        yield
    finally:
        worker._worker_info = info
