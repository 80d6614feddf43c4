"""`Rule` and `ArrayRule`: the door for built-in rules and plug-ins alike."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from padcollate import _code as code
from padcollate._options import check_choice, check_int
from padcollate.errors import ShapeMismatchError
from padcollate.fields import dtypes
from padcollate.fields.arrays import ArrayField
from padcollate.fields.field import Field
from padcollate.fields.gather import Wanted, gather
from padcollate.results.base import sample_axes


class Rule(ABC):
    """Turns one field's values into that field's part of the batch.

    >>> class Count(Rule):
    ...     def apply(self, field):
    ...         return [len(value) for value in field.values]
    >>> Count()([[7, 8], [9]])
    [2, 1]
    """

    # How errors name the work: "cannot pad field 0".
    _verb: ClassVar[str] = "collate"

    @abstractmethod
    def apply(self, field: Field) -> Any:
        """Return the batched value, or raise `field.error(positions, reason)`."""

    def __call__(self, samples: Iterable[Any]) -> Any:
        """Collate samples with this rule for every array field."""
        return _collate_type()(self)(samples)

    def __repr__(self) -> str:
        return code.call(type(self).__name__, self._options())

    def _run(self, field: Field) -> Any:
        return self.apply(self._prepare(field))

    def _prepare(self, field: Field) -> Field:
        return field

    def _alters(self) -> bool:
        """Whether unbinding the output is meant to give other values than went in."""
        return False

    def _name(self) -> str | None:
        """The registry name. A subclass does not inherit it."""
        name: str | None = vars(type(self)).get("_registered_as")
        return name

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments, less those at their default."""
        if not dataclasses.is_dataclass(self):
            return {key: value for key, value in vars(self).items() if not key.startswith("_")}
        pairs = [(f, getattr(self, f.name)) for f in dataclasses.fields(self) if f.init]
        # The rule's own options read best before those that every array rule has.
        pairs.sort(key=lambda pair: pair[0].name in ("dtype", "shape", "none"))
        return {f.name: value for f, value in pairs if repr(value) != repr(f.default)}

    def _code(self, **changes: Any) -> str:
        """Code for this rule inside a `Collate`, with some options changed. None removes one."""
        options = {**self._options(), **changes}
        options = {k: v for k, v in options.items() if v is not None or k not in changes}
        name = self._name()
        if name and not type(self).__module__.startswith("padcollate."):
            return code.by_name(name, options)
        return code.call(type(self).__name__, options)

    def _set(self, option: str, value: Any) -> None:
        """Store the checked form of an option on a frozen rule."""
        object.__setattr__(self, option, value)


@functools.cache
def _collate_type() -> Any:
    from padcollate.collate import Collate

    return Collate


@dataclass(frozen=True, kw_only=True, repr=False)
class ArrayRule(Rule):
    """A rule whose `field.values` are tensors of one rank, dtype and device.

    `dtype` casts, refusing overflow and lost fractions. `shape`, such as `(None, 32)`, enforces
    sizes and marks with None the axes that vary. `none="empty"` reads None as an empty sample.
    """

    dtype: torch.dtype | None = None
    shape: tuple[int | None, ...] | None = None
    none: Literal["error", "empty"] = "error"

    def __post_init__(self) -> None:
        check_choice("none", self.none, ("error", "empty"))
        if self.dtype is not None:
            self._set("dtype", dtypes.parse(self.dtype))
        if self.shape is not None:
            if not isinstance(self.shape, Sequence):
                raise ValueError(f"shape must be a tuple such as (None, 32), not {self.shape!r}.")
            name = "Each size in shape (use None where it varies)"
            self._set(
                "shape", tuple(s if s is None else check_int(name, s, least=0) for s in self.shape)
            )

    def _prepare(self, field: Field) -> ArrayField:
        """Check the field, unless that has been done for this rule."""
        if isinstance(field, ArrayField):
            if field._code == self._code:
                return field
            field = Field(field.path, field.values, field._scope)
        field._verb = self._verb
        wanted = Wanted(self.dtype, self.shape, self.none == "empty", self._dims(), self._code)
        return gather(field, wanted)

    def _dims(self) -> tuple[int, ...]:
        """The axes that may vary: those in a `dim` option, else those that `shape` marks."""
        dim = getattr(self, "dim", None)
        if dim is not None:
            return dim if isinstance(dim, tuple) else (dim,)
        return self._marked() or (0,)

    def _marked(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.shape or ()) if size is None)

    def _axes(self, arrays: ArrayField) -> tuple[int, ...]:
        """`_dims` as non-negative axes of these samples."""
        rank = len(arrays._sizes)
        if not rank:
            fixes = {"To batch numbers:": "Stack()"}
            raise arrays._fault(ShapeMismatchError, "it holds numbers, with no axis", fixes=fixes)
        try:
            return sample_axes(self._dims(), rank)
        except ValueError:
            fixes = {}
            if hasattr(self, "dim"):
                dim = suggested_dim(arrays._varying() or [rank - 1], rank)
                fixes["To use the axis that varies:"] = self._code(dim=dim)
            raise arrays._fault(
                ShapeMismatchError,
                f"dim={getattr(self, 'dim', 0)} does not fit samples of shape "
                f"{list(arrays._shapes[0])}. dim counts a sample's axes, without the batch axis",
                fixes=fixes,
            ) from None


@dataclass(frozen=True, kw_only=True, repr=False)
class JoiningRule(ArrayRule):
    """An array rule that lays samples end to end along one axis."""

    dim: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("dim", check_int("dim", self.dim, least=None))
        marked = self._marked()
        if self.dim == 0 and len(marked) == 1:
            self._set("dim", marked[0])

    def _checked(self, field: Field) -> tuple[ArrayField, int]:
        arrays = self._prepare(field)
        (axis,) = self._axes(arrays)

        def fixes(odd: list[int]) -> dict[str, str]:
            rank, varying = len(arrays._sizes), arrays._varying()
            dim = suggested_dim(varying, rank)
            if len(varying) == 1:
                return {"If it is the axis that varies:": self._code(dim=dim)}
            return {"If several axes vary:": padding_code(self, dim)}

        arrays._require_equal((axis,), fixes)
        return arrays, axis


def suggested_dim(axes: Sequence[int], rank: int) -> int | tuple[int, ...]:
    """`axes` as people write them: counted from the end when they are the last ones."""
    ordered = sorted(axes)
    if ordered == list(range(rank - len(axes), rank)):
        ordered = [axis - rank for axis in ordered]
    return ordered[0] if len(ordered) == 1 else tuple(ordered)


def padding_code(rule: ArrayRule, dim: int | tuple[int, ...]) -> str:
    """Code for a `Pad` that keeps this rule's array options."""
    kept = {k: v for k, v in rule._options().items() if k in ("dtype", "none")}
    return code.call("Pad", {"dim": dim, **kept})


def pad_value(value: Any) -> complex:
    """`value` as a Python number."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, int | float | complex):
        hint = " A tokenizer without a pad token has pad_token_id=None." if value is None else ""
        raise ValueError(f"value must be a number, not {value!r}.{hint}")
    return value
