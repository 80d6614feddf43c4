"""Find the tensors in a batch, and rebuild its containers around their replacements."""

import inspect
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from padcollate.errors import CollateError
from padcollate.structure.containers import PerSample, container_of, is_tensordict
from padcollate.structure.kinds import CONTAINERS, Kind, inherits, kind_of_type

_ATOMS = frozenset([str, bytes, int, float, complex, bool, type(None)])
# Beyond what `Collate` builds, which nests its results as well as the samples' containers.
_DEEPEST = 128


class Mover:
    """A container that holds no tensor is given back itself. No container is changed."""

    def __init__(
        self,
        move_tensor: Callable[[Tensor], Tensor],
        move_other: Callable[[Any], Any],
        device: torch.device,
    ) -> None:
        self._move_tensor = move_tensor
        self._move_other = move_other
        self._device = device
        self._above: list[int] = []
        # With the tensor itself, so that its id stays its own.
        self._moved: dict[int, tuple[Tensor, Tensor]] = {}

    def move(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._moved:
                self._moved[id(value)] = value, self._move_tensor(value)
            return self._moved[id(value)][1]
        if type(value) in _ATOMS or id(value) in self._above:
            return value
        if len(self._above) >= _DEEPEST:
            raise CollateError(f"A batch has containers nested over {_DEEPEST} deep. Flatten it.")
        self._above.append(id(value))
        try:
            return self._contents(value)
        finally:
            self._above.pop()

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
            return deque(parts, value.maxlen) if type(value) is deque else type(value)(parts)
        if is_tensordict(value) or (kind is Kind.DATACLASS and hasattr(value, "from_tensordict")):
            return self._tensordict(value)
        if kind is None or kind in CONTAINERS:
            return self._container(value)
        return self._move_other(value)

    def _container(self, value: Any) -> Any:
        container = container_of(value)
        keys, parts = container.keys(value), [part for _, part in container.items(value)]
        attributes = container.attributes(value)
        moved = list(map(self.move, parts))
        changed = {k: new for k, v in attributes.items() if (new := self.move(v)) is not v}
        if not changed and all(map(operator.is_, moved, parts)):
            return value
        built = container.rebuild(value, keys, moved)
        own = container.attributes(built)
        for name, attribute in (attributes | changed).items():
            # What a constructor made, unless it is a default, may be the inner store.
            if name in changed or type(own.get(name)) in _ATOMS:
                container.set_attribute(built, name, attribute)
        return built

    def _tensordict(self, value: Any) -> Any:
        def entry(part: Any) -> Any:
            if isinstance(part, Tensor) or not hasattr(part, "data"):
                return self.move(part)
            # What is not a tensor is wrapped, as a padded field of a tensorclass is.
            moved = self.move(part.data)
            return part if moved is part.data else type(part)(moved, batch_size=part.batch_size)

        leaves = {"is_leaf": lambda cls: issubclass(cls, Tensor) or cls.__name__ == "NonTensorData"}
        device = value.device and self._device
        return value.apply(entry, device=device, filter_empty=False, **leaves)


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
    # Quantities with units, and some dates, have a `to` for another purpose.
    parameters = inspect.signature(to).parameters
    if "device" not in parameters and list(parameters)[1:2] != ["args"]:
        return value
    moved = value.to(device)
    return value if moved is None else moved
