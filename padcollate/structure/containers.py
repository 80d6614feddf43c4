"""How each type of container is read and rebuilt. No other module depends on these details."""

import copy
import dataclasses
import functools
import sys
import types
from collections import UserDict, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from padcollate.structure.kinds import Batch, Kind, inherits, is_pydantic

Keys = Sequence[Hashable]

_ENCODINGS = "_encodings"


class Container:
    """Reads and rebuilds one type of container. This base class handles tuples and lists."""

    kind = Kind.SEQUENCE
    # Whether `Keep`, as the default rule, takes it whole instead of field by field.
    kept_whole = False

    def keys(self, value: Any) -> Keys:
        """The names of the children, as they appear in a field's path."""
        named = type(value) is not tuple and getattr(value, "_fields", None)
        return named or range(len(value))

    def items(self, value: Any) -> Iterable[tuple[Hashable, Any]]:
        return zip(self.keys(value), value)

    def columns(self, values: Sequence[Any], keys: Keys) -> list[Sequence[Any]] | None:
        """Under each key, the children of all values. None unless all have just these keys."""
        try:
            return list(zip(*values, strict=True))
        except ValueError:
            return None

    def rebuild(self, model: Any, keys: Keys, parts: list[Any]) -> Any:
        """A container like `model` that holds `parts`. `model` is left as it is."""
        cls = type(model)
        if cls is tuple:
            return tuple(parts)
        built = tuple.__new__(cls, parts) if hasattr(cls, "_fields") else cls(parts)
        for name, attribute in self.attributes(model).items():
            vars(built).setdefault(name, attribute)
        return built

    def attributes(self, value: Any) -> dict[str, Any]:
        """What an instance holds besides its children."""
        own = vars(value) if type(value).__dictoffset__ else None
        if not own or own is value:
            return {}
        keys = set(self.keys(value))
        return {
            name: found for name, found in own.items() if name not in keys and _is_own(value, name)
        }

    def set_attribute(self, value: Any, name: str, attribute: Any) -> None:
        object.__setattr__(value, name, attribute)

    def per_sample(self, batch: Batch) -> dict[str, list[Any]]:
        """The attributes of a batch that have an entry for each sample, as each sample had it."""
        found = self.attributes(batch).items()
        return {name: list(entries) for name, entries in found if isinstance(entries, PerSample)}

    def set_per_sample(self, batch: Batch, name: str, entries: list[Any]) -> None:
        self.set_attribute(batch, name, PerSample(entries))

    def is_always_per_sample(self, name: str) -> bool:
        """A mapping's attribute is more often a setting that all samples share."""
        return self.kind is not Kind.MAPPING


def _is_own(value: Any, name: str) -> bool:
    """False for what looks like a cache, which is better computed again."""
    cls = type(value)
    is_cache = hasattr(getattr(cls, name, None), "func") or (
        name.startswith("_") and hasattr(cls, name) and not isinstance(value, Mapping)
    )
    return not is_cache and not name.startswith("__")


class PerSample(list[Any]):
    """An attribute of a batch that has one entry for each sample."""


class _Mapping(Container):
    kind = Kind.MAPPING

    def keys(self, value: Any) -> Keys:
        return list(value)

    def items(self, value: Any) -> Iterable[tuple[Hashable, Any]]:
        return value.items()  # type: ignore[no-any-return]

    def columns(self, values: Sequence[Any], keys: Keys) -> list[Sequence[Any]] | None:
        # Compared first, because looking up a missing key would add it to a defaultdict.
        expected = set(keys)
        for value in values:
            if (value.keys() if type(value) is dict else set(value.keys())) != expected:
                return None
        return [[value[key] for value in values] for key in keys]

    def rebuild(self, model: Any, keys: Keys, parts: list[Any]) -> Any:
        items: dict[Any, Any] = dict(zip(keys, parts))
        if type(model) is dict:
            return items
        built: Any
        # A shallow copy of any other mapping would share its inner store with the user's sample.
        if isinstance(model, dict | UserDict) and (built := copy.copy(model)) is not model:
            try:
                if list(built) != list(items):
                    built.clear()
                for key, item in items.items():
                    built[key] = item
            except (TypeError, NotImplementedError):
                pass  # an immutable subclass
            else:
                if getattr(model, "__dict__", None) is model:
                    built.__dict__ = built
                return built
        try:
            built = type(model)(items)
        except TypeError:
            built = type(model)(**items)
        if built.keys() != items.keys():
            raise TypeError("its constructor does not take a dict of the items")
        return built

    def attributes(self, value: Any) -> dict[str, Any]:
        """These may include its inner storage, unless it is a dict or a UserDict."""
        own = dict(vars(value)) if type(value).__dictoffset__ and vars(value) is not value else {}
        for cls in type(value).__mro__:
            slots = (k for k, v in vars(cls).items() if isinstance(v, types.MemberDescriptorType))
            own |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
        if isinstance(value, UserDict):
            own.pop("data", None)
        if isinstance(value, defaultdict):
            own.pop("default_factory", None)
        return {
            name: attribute
            for name, attribute in own.items()
            if _is_own(value, name) and not (name in value and value[name] is attribute)
        }


class _Encoding(_Mapping):
    """A tokenizer's output. In its own batches each row has an encoding, for `word_ids(row)`."""

    def per_sample(self, batch: Batch) -> dict[str, list[Any]]:
        found = super().per_sample(batch)
        if batch.encodings is not None and _ENCODINGS not in found:
            found[_ENCODINGS] = [None if own is None else [own] for own in batch.encodings]
        return found

    def set_per_sample(self, batch: Batch, name: str, entries: list[Any]) -> None:
        if name != _ENCODINGS or any(own is not None and len(own) != 1 for own in entries):
            super().set_per_sample(batch, name, entries)
        else:
            rows = [own and own[0] for own in entries]
            self.set_attribute(batch, name, rows if any(own is not None for own in rows) else None)

    def is_always_per_sample(self, name: str) -> bool:
        return name == _ENCODINGS


class _Archive(_Mapping):
    """What `np.load` gives for an .npz file."""

    kept_whole = True

    def rebuild(self, model: Any, keys: Keys, parts: list[Any]) -> Any:
        return dict(zip(keys, parts))

    def attributes(self, value: Any) -> dict[str, Any]:
        return {}


class _TensorDict(_Archive):
    def keys(self, value: Any) -> Keys:
        return list(value.keys())

    def items(self, value: Any) -> Iterable[tuple[Hashable, Any]]:
        return [(key, value[key]) for key in self.keys(value)]

    def rebuild(self, model: Any, keys: Keys, parts: list[Any]) -> Any:
        """Rebuild with one more batch axis, or as a dict if a TensorDict cannot hold every part."""
        items = dict(zip(keys, parts))
        rank = model.batch_dims + 1
        sizes = {_batch_size(part, rank) for part in parts}
        if len(sizes) != 1 or (size := sizes.pop()) is None or len(size) != rank:
            return items
        return sys.modules["tensordict"].TensorDict(items, batch_size=size)


def _batch_size(part: Any, rank: int) -> tuple[int, ...] | None:
    if isinstance(part, torch.Tensor) or is_tensordict(part):
        return tuple(part.shape[:rank])
    if type(part) is list and all(type(i) is str for i in part):
        return (len(part),)
    return None


class _Dataclass(Container):
    kind = Kind.DATACLASS

    def keys(self, value: Any) -> Keys:
        return [name for name in self._declared(value) if hasattr(value, name)]

    def items(self, value: Any) -> Iterable[tuple[Hashable, Any]]:
        return [(key, getattr(value, str(key))) for key in self.keys(value)]

    def columns(self, values: Sequence[Any], keys: Keys) -> list[Sequence[Any]] | None:
        expected = set(keys)
        if any(set(self.keys(value)) != expected for value in values):
            return None
        return [[getattr(value, str(key)) for value in values] for key in keys]

    def rebuild(self, model: Any, keys: Keys, parts: list[Any]) -> Any:
        # The constructor may validate or convert, and was written for one sample.
        built = object.__new__(type(model))
        for name, part in (*self.attributes(model).items(), *zip(keys, parts)):
            object.__setattr__(built, str(name), part)
        return built

    def _declared(self, value: Any) -> list[str]:
        return [field.name for field in dataclasses.fields(value)]


class _TensorClass(_Dataclass):
    def rebuild(self, model: Any, keys: Keys, parts: list[Any]) -> Any:
        """With no batch axis, and so no indexing, if any part is not a tensor."""
        sizes = {_batch_size(part, model.batch_dims + 1) for part in parts}
        size = sizes.pop() if len(sizes) == 1 else None
        built = type(model)(**dict.fromkeys(map(str, keys)), batch_size=size or ())
        for key, part in zip(keys, parts):
            is_result = isinstance(part, tuple)
            built.set(key, sys.modules["tensordict"].NonTensorData(part) if is_result else part)
        return built

    def attributes(self, value: Any) -> dict[str, Any]:
        return {}


class _Attrs(_Dataclass):
    kept_whole = True

    def _declared(self, value: Any) -> list[str]:
        return [attribute.name for attribute in value.__attrs_attrs__]


class _Pydantic(_Dataclass):
    kept_whole = True

    def rebuild(self, model: Any, keys: Keys, parts: list[Any]) -> Any:
        built = copy.copy(model)
        vars(built).clear()
        for key, part in zip(keys, parts):
            is_extra = built.model_extra is not None and key not in type(model).model_fields
            (built.model_extra if is_extra else vars(built))[key] = part
        return built

    def attributes(self, value: Any) -> dict[str, Any]:
        return dict(value.__pydantic_private__ or {})

    def set_attribute(self, value: Any, name: str, attribute: Any) -> None:
        value.__pydantic_private__[name] = attribute

    def _declared(self, value: Any) -> list[str]:
        return [*type(value).model_fields, *(value.model_extra or ())]


def is_tensordict(value: Any) -> bool:
    return isinstance(value, Mapping) and type(container_of(value)) is _TensorDict


def container_of(value: Any) -> Container:
    """The reader for a value whose kind is one of `CONTAINERS`, or for any other sequence."""
    return _container_of_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _container_of_type(cls: type) -> Container:
    if inherits(cls, "tensordict", "TensorDictBase"):
        return _TensorDict()
    if inherits(cls, "transformers", "BatchEncoding"):
        return _Encoding()
    if issubclass(cls, Mapping):
        if inherits(cls, "numpy", "NpzFile"):
            return _Archive()
        return _Mapping()
    if issubclass(cls, tuple | list):
        return Container()
    if dataclasses.is_dataclass(cls):
        if hasattr(cls, "from_tensordict"):
            return _TensorClass()
        return _Dataclass()
    if hasattr(cls, "__attrs_attrs__"):
        return _Attrs()
    if is_pydantic(cls):
        return _Pydantic()
    return Container()
