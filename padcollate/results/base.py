"""What the result types share: their layout, moves, pickling, misuse errors and pad values."""

import cmath
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

import torch

from padcollate._compat.torch_private import register_named_tuple, run_while_compiling
from padcollate._util.checks import check_choice
from padcollate.errors import DtypeMismatchError
from padcollate.structure.rates import carry_rate

FORMAT_VERSION = 1
# CUDA may wait before a larger copy from memory that is not pinned.
_INLINE_BYTES = 32 * 1024

R = TypeVar("R", bound="Result")

_layouts: dict[tuple[type, tuple[int, ...], str], type] = {}
# What `_restore` makes for each name in a saved batch, given the axes and the side.
_makers: dict[str, Callable[[tuple[int, ...], str], Callable[..., Any]]] = {}


def holds(dtype: torch.dtype, value: complex) -> bool:
    """Whether `dtype` can hold `value`, float rounding aside."""
    if value.imag and not dtype.is_complex:
        return False
    if dtype.is_floating_point or dtype.is_complex:
        parts = (value.real, value.imag)
        return all(
            abs(part) <= torch.finfo(dtype).max
            or (isinstance(part, float) and not cmath.isfinite(part))
            for part in parts
        )
    if dtype is torch.bool:
        return value in (0, 1)
    limits = torch.iinfo(dtype)
    return limits.min <= value.real <= limits.max and value.real == int(value.real)


@functools.lru_cache(maxsize=256, typed=True)
def filler(value: complex, dtype: torch.dtype) -> torch.Tensor:
    """`value` as a 0-d tensor, which callers share and must not change."""
    if not holds(dtype, value):
        raise DtypeMismatchError(
            f"The pad value {value!r} does not fit {dtype}. Choose another value or a wider dtype."
        )
    if not dtype.is_complex:
        value = float(value.real) if dtype.is_floating_point else int(value.real)
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")


class Result:
    """Mixin for a named tuple whose first item is the data and whose other items describe it.

    Frameworks rebuild a named tuple as `type(batch)(*tensors)`, which loses any other attribute.
    The axes and the padding side are therefore stored on the type: each combination (a "layout")
    has its own cached subclass.
    """

    __slots__ = ()

    # The axes of a sample that vary in size, and the side that is padded.
    axes: ClassVar[tuple[int, ...]] = (0,)
    side: ClassVar[str] = "right"
    # The class that a layout's subclass was made from.
    _plain: ClassVar[type]

    if TYPE_CHECKING:
        _fields: ClassVar[tuple[str, ...]]

        def __iter__(self) -> Iterator[Any]: ...

        def unbind(self) -> list[Any]: ...

    def __init_subclass__(cls) -> None:
        if "_plain" not in vars(cls):
            cls._plain = cls
        if Result in cls.__bases__:
            restore_as(cls.__name__, lambda axes, side: with_layout(cls, axes, side))
        _layouts[cls._plain, cls.axes, cls.side] = cls
        package = "padcollate" if _is_ours(cls) else cls.__module__
        register_named_tuple(cls, f"{package}.{cls.__name__}{list(cls.axes)}{cls.side}")

    def to(self: R, *args: Any, **kwargs: Any) -> R:
        """Return the batch moved or cast, with the arguments of `Tensor.to`.

        Every tensor is moved, but only the data is cast: lengths and ids keep their dtype.
        """
        original, *others = tuple(self)
        data = original.to(*args, **kwargs)
        carry_rate(original, data)
        how = move_options(args, kwargs)
        return type(self)(data, *[part.to(data.device, **how) for part in others])  # type: ignore[call-arg]

    def __reduce__(self) -> tuple[Any, ...]:
        parts: tuple[Any, ...] = tuple(self)
        if _is_ours(type(self)):
            return saved_as(type(self).__name__, self.axes, self.side, parts)
        state = getattr(self, "__dict__", None) or None
        return _restore_subclass, (self._plain, self.axes, self.side, parts), state

    @classmethod
    def _advice(cls) -> str:
        return (
            f"A {cls.__name__} is not a tensor. Use batch.{cls._fields[0]}, "
            f"or unpack it: {', '.join(cls._fields)} = batch"
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(self._advice())

    if not TYPE_CHECKING:
        # Without these, `batch * 2` would repeat the tuple.
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
        __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __pow__ = __array__ = _refuse

        def __getitem__(self, index):
            if type(index) is tuple:
                self._refuse()
            return tuple.__getitem__(self, index)

        def __getattr__(self, name):
            move = " To move it whole, use batch.to(device)." if name in ("cuda", "cpu") else ""
            raise AttributeError(f"No attribute {name!r}. {self._advice()}{move}")

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise TypeError(cls._advice())


def _is_ours(cls: type[Result]) -> bool:
    return Result in cls._plain.__bases__


def with_layout(kind: type[R], axes: tuple[int, ...], side: str) -> type[R]:
    """Return the subclass of `kind` for these sample axes and this padding side."""
    _make_layout(kind._plain, axes, side)
    return _layouts[kind._plain, axes, side]


def _add_layout(plain: type, axes: tuple[int, ...], side: str) -> None:
    if (plain, axes, side) not in _layouts:
        check_choice("side", side, ("right", "left"))
        layout = {"axes": axes, "side": side, "_plain": plain}
        type(plain.__name__, (plain,), {"__slots__": (), "__module__": plain.__module__, **layout})


# A compiled function cannot make a class.
_make_layout = run_while_compiling(_add_layout)


def restore_as(name: str, maker: Callable[[tuple[int, ...], str], Callable[..., Any]]) -> None:
    _makers.setdefault(name, maker)


def saved_as(name: str, axes: tuple[int, ...], side: str, parts: Sequence[Any]) -> tuple[Any, ...]:
    """What `__reduce__` returns for a type that `torch.load` may open."""
    return restore, (FORMAT_VERSION, name, axes, side, *parts)


def restore(version: int, name: str, axes: tuple[int, ...], side: str, *parts: Any) -> Any:
    if version != FORMAT_VERSION or name not in _makers:
        raise ValueError(
            f"This {name} was saved in format {version} by a padcollate newer than this one, which "
            f"reads format {FORMAT_VERSION}. Upgrade padcollate."
        )
    return _makers[name](tuple(axes), side)(*parts)


# Saved batches refer to this function by this name, so the name must never change.
restore.__module__, restore.__name__ = "padcollate.results", "_restore"
restore.__qualname__ = restore.__name__


def _restore_subclass(kind: Any, axes: tuple[int, ...], side: str, parts: Sequence[Any]) -> Any:
    return tuple.__new__(with_layout(kind, axes, side), parts)


def move_options(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`non_blocking` and `copy` out of the arguments of `Tensor.to`, by position or by name."""
    names = ("non_blocking", "copy")
    flags = dict(zip(names, [argument for argument in args if isinstance(argument, bool)]))
    return flags | {name: kwargs[name] for name in names if name in kwargs}


def sample_axes(dim: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """`dim` as non-negative axes of a sample that has `rank` of them."""
    if type(dim) is int and -rank <= dim < rank:
        return (dim % rank,)
    dims = (dim,) if isinstance(dim, int) else tuple(dim)
    axes = tuple([axis + rank if axis < 0 else axis for axis in dims])
    if not axes or min(axes) < 0 or max(axes) >= rank or len(set(axes)) < len(axes):
        raise ValueError(f"dim={dim} does not name distinct axes of a {rank}-axis sample")
    return axes


def copied_to(small: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a small tensor without blocking, since a plain copy waits for all queued CUDA work."""
    if device.type != "cuda" or not small.is_cpu:
        return small.to(device)
    if not torch.compiler.is_compiling() and small.nbytes > _INLINE_BYTES:
        small = small.contiguous().pin_memory()
    return small.to(device, non_blocking=True)


def running_total(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
