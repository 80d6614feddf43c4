"""What the result types share: their layout, moves, pickling and misuse errors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

import torch
from torch.utils import _pytree

from padcollate._options import check_choice

FORMAT_VERSION = 1

R = TypeVar("R", bound="Result")

_layouts: dict[tuple[str, tuple[int, ...], str], type] = {}


class Result:
    """Mixin for a named tuple whose first tensor is the data and whose others are integers.

    Frameworks rebuild a named tuple as `type(batch)(*tensors)`, so the only place where the axis
    and side survive is the type: each layout has its own cached subclass.
    """

    __slots__ = ()

    _axes: ClassVar[tuple[int, ...]] = (0,)
    _side: ClassVar[str] = "right"

    if TYPE_CHECKING:
        _fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        _layouts.setdefault((cls.__name__, cls._axes, cls._side), cls)
        probe = tuple.__new__(cls, cls._fields)  # type: ignore[type-var]
        # Older torch sees only direct subclasses of tuple as named tuples.
        if len(_pytree.tree_leaves(probe)) == 1:
            _pytree.register_pytree_node(
                cls, lambda batch: (list(batch), None), lambda parts, _: cls(*parts)
            )

    def to(self: R, *args: Any, **kwargs: Any) -> R:
        """Move or cast as `Tensor.to` does. A dtype applies to the data alone."""
        data, *integers = tuple(self)  # type: ignore[arg-type, var-annotated]
        data = data.to(*args, **kwargs)
        how = {key: kwargs[key] for key in ("non_blocking", "copy") if key in kwargs}
        return type(self)(data, *[part.to(data.device, **how) for part in integers])  # type: ignore[call-arg]

    def __reduce__(self) -> tuple[Any, ...]:
        from padcollate.results import _restore

        header = (FORMAT_VERSION, type(self).__name__, self._axes, self._side)
        return _restore, (*header, *self)  # type: ignore[misc]

    @classmethod
    def _advice(cls) -> str:
        return (
            f"A {cls.__name__} is not a tensor. Use batch.{cls._fields[0]}, "
            f"or unpack it: {', '.join(cls._fields)} = batch"
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(self._advice())

    if not TYPE_CHECKING:
        # A tuple would answer `batch * 2` by repeating itself.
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


def with_layout(kind: type[R], axes: tuple[int, ...], side: str) -> type[R]:
    """The subclass of `kind` whose instances know these sample axes and this side."""
    key = (kind.__name__, axes, side)
    if key not in _layouts:
        check_choice("side", side, ("right", "left"))
        root = _layouts[kind.__name__, (0,), "right"]
        members = {"__slots__": (), "__module__": root.__module__, "_axes": axes, "_side": side}
        type(root.__name__, (root,), members)
    return _layouts[key]


def sample_axes(dim: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """`dim` as non-negative axes of a sample that has `rank` of them."""
    dims = (dim,) if isinstance(dim, int) else tuple(dim)
    axes = tuple(axis + rank if axis < 0 else axis for axis in dims)
    if not axes or min(axes) < 0 or max(axes) >= rank or len(set(axes)) < len(axes):
        raise ValueError(f"dim={dim} does not name distinct axes of a {rank}-axis sample")
    return axes


def running_total(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
