"""For the iterables that stand in for a loader, and may read ahead of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any


class LoaderWrapper:
    """Gets and sets the loader's attributes, for any name that is not one of its own slots."""

    __slots__ = ("__weakref__", "_loader")
    _loader: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._is_slot(name):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_slot(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._loader, name, value)

    @classmethod
    def _is_slot(cls, name: str) -> bool:
        return isinstance(getattr(cls, name, None), MemberDescriptorType)


class Rewindable(ABC):
    """A loader whose own state can be put back, so that reading ahead needs no copy of it."""

    @abstractmethod
    def _bookmark(self) -> Callable[[], None] | None:
        """A function that makes the state count only the batches that were read until now."""


def bookmark_of(loader: Any) -> Callable[[], None] | None:
    if isinstance(loader, Rewindable):
        return loader._bookmark()
    return None
