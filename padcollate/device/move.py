"""Find the tensors in a batch, and rebuild its containers around their replacements."""

import copy
import inspect
import operator
from collections import UserList, deque
from collections.abc import Callable, Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padcollate.structure.containers import PerSample, container_of, is_tensordict
from padcollate.structure.kinds import CONTAINERS, Kind, inherits, kind_of_type
from padcollate.structure.rates import carry_rate

_ATOMS = frozenset([str, bytes, int, float, complex, bool, type(None)])
_ABSENT = object()


class Mover:
    """Moves a batch's tensors. No container is modified, and one without tensors is not copied."""

    def __init__(
        self,
        move_tensor: Callable[[Tensor], Tensor],
        move_other: Callable[[Any], Any],
        device: torch.device,
    ) -> None:
        self._move_tensor = move_tensor
        self._move_other = move_other
        self._device = device
        # Each original is kept beside its result, so that its id is not reused.
        self._moved: dict[int, tuple[Any, Any]] = {}

    def move(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._moved:
            self._moved[id(value)] = value, value  # in case it holds itself
            if isinstance(value, Tensor):
                found = self._move_tensor(value)
                carry_rate(value, found)
            else:
                found = self._contents(value)
            self._moved[id(value)] = value, found
        return self._moved[id(value)][1]

    def _contents(self, value: Any) -> Any:
        kind = kind_of_type(type(value))
        if isinstance(value, PackedSequence):
            # Recurrent layers want `batch_sizes` on the CPU.
            data, sizes, *orders = value
            return tuple.__new__(type(value), [self.move(data), sizes, *map(self.move, orders)])
        if type(value) in (list, tuple, PerSample, deque):
            if _ATOMS.issuperset(map(type, value)):
                return value
            parts = list(map(self.move, value))
            if all(map(operator.is_, parts, value)):
                return value
            if type(value) is deque:
                return deque(parts, value.maxlen)
            return type(value)(parts)
        if is_tensordict(value) or (kind is Kind.DATACLASS and hasattr(value, "from_tensordict")):
            return self._tensordict(value)
        if kind is None or kind in CONTAINERS or isinstance(value, SimpleNamespace | UserList):
            return self._container(value)
        return self._move_other(value)

    def _container(self, value: Any) -> Any:
        """Rebuild by a shallow copy if possible, as the constructor may need other arguments."""
        attributes = _attributes(value)
        moved_attributes = {name: self.move(part) for name, part in attributes.items()}
        keys = list(value) if isinstance(value, Mapping) else []
        parts = [value[key] for key in keys] if not isinstance(value, list | tuple) else [*value]
        moved = list(map(self.move, parts))
        before, after = [*parts, *attributes.values()], [*moved, *moved_attributes.values()]
        if all(map(operator.is_, after, before)):
            return value
        built = _with_items(value, keys, moved, has_attributes=bool(attributes))
        for name, part in moved_attributes.items():
            if getattr(built, name, _ABSENT) is not part:
                object.__setattr__(built, name, part)
        # Any other mapping stores its items in its attributes, unless it hides or computes them.
        if any(
            built[key] is not new for key, new, old in zip(keys, moved, parts) if new is not old
        ):
            return container_of(value).rebuild(value, keys, moved)
        return built

    def _tensordict(self, value: Any) -> Any:
        def entry(part: Any) -> Any:
            if isinstance(part, Tensor) or not hasattr(part, "data"):
                return self.move(part)
            # What is not a tensor is wrapped, as a padded field of a tensorclass is.
            moved = self.move(part.data)
            if moved is part.data:
                return part
            return type(part)(moved, batch_size=part.batch_size)

        leaves = {"is_leaf": lambda cls: issubclass(cls, Tensor) or cls.__name__ == "NonTensorData"}
        device = value.device and self._device
        return value.apply(entry, device=device, filter_empty=False, **leaves)


def _with_items(value: Any, keys: list[Any], items: list[Any], *, has_attributes: bool) -> Any:
    if isinstance(value, tuple):
        is_struct = hasattr(type(value), "n_fields")  # such as what `torch.max` returns
        if is_struct:
            return type(value)(items)
        return tuple.__new__(type(value), items)
    if isinstance(value, dict) or (isinstance(value, Mapping) and not has_attributes):
        return container_of(value).rebuild(value, keys, items)
    built = copy.copy(value)
    if isinstance(value, list):
        list.__setitem__(built, slice(None), items)
    return built


def _attributes(value: Any) -> dict[str, Any]:
    """All that an instance holds in its dict and its slots."""
    own = getattr(value, "__dict__", value) if type(value).__dictoffset__ else value
    found = {} if own is value else dict(own)
    if isinstance(value, tuple):
        return found
    for cls in type(value).__mro__:
        slots = [k for k, v in vars(cls).items() if isinstance(v, MemberDescriptorType)]
        found |= {k: getattr(value, k) for k in slots if k != "__dict__" and hasattr(value, k)}
    return found


def is_plain_data(value: Any) -> bool:
    """Whether a value that is no container is known to hold no tensor."""
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    is_scalar = kind_of_type(type(value)) in (Kind.TEXT, Kind.NUMERIC)
    return is_scalar or inherits(type(value), "tokenizers", "Encoding")


def move_object(value: Any, device: torch.device) -> Any:
    """Any other object moves itself if it has a `to` that takes a device, as a graph batch does."""
    to = getattr(type(value), "to", None)
    if not inspect.isfunction(to):
        return value
    parameters = list(inspect.signature(to).parameters.values())[1:]
    first = parameters[0] if parameters else None
    if any(p.name == "device" and p.kind is not p.POSITIONAL_ONLY for p in parameters):
        moved = value.to(device=device)
    elif first and (first.kind is first.VAR_POSITIONAL or "dev" in first.name):
        moved = value.to(device)
    else:  # quantities with units, and some dates, have a `to` for another purpose
        moved = None
    return value if moved is None else moved
