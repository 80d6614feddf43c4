"""A batch that was read from columns. Its samples are made only if somebody asks for them.

Each class here is an ordinary sequence of values, so any code can take one and gets the right
result. Code that knows these classes skips making the values, which is nearly all of the cost.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Gathered(Sequence[Any]):
    """One value for each sample of a batch, all of one type.

    Attributes:
        example: A made-up value of that type, with as many axes or the same keys.
    """

    _values: list[Any] | None = None

    def __init__(self, count: int, example: Any) -> None:
        self._count = count
        self.example = example

    @abstractmethod
    def _make_values(self) -> list[Any]: ...

    @property
    def is_untouched(self) -> bool:
        """False once the values have been handed out, since they may then have been changed."""
        return self._values is None

    def as_list(self) -> list[Any]:
        if self._values is None:
            self._values = self._make_values()
        return self._values

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: Any) -> Any:
        return self.as_list()[position]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.as_list())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.as_list(),)

    def __repr__(self) -> str:
        return repr(self.as_list())

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """torch's own `default_collate` gives a batch of tensors to `torch.stack`."""
        lists = [arg.as_list() if isinstance(arg, Gathered) else arg for arg in args]
        return function(*lists, **(kwargs or {}))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"A batch from Columnar is a sequence but not a list, and has no {name!r}. Call "
                "list(batch) first, as in collate_fn=lambda batch: collator(list(batch)). "
                "TransformersCollate and padcollate's other collate functions take it as it is."
            )


# The values of all samples under each key. For samples that are tuples, the keys are 0, 1, ...
Columns = dict[Hashable, Sequence[Any]]


class GatheredFields(Gathered):
    """Dicts or tuples. `read_rows` gives them whole, if that is quicker than joining columns."""

    _columns: Columns | None = None

    def __init__(
        self,
        count: int,
        example: dict[Any, None] | tuple[None, ...],
        read_columns: Callable[[], Columns],
        read_rows: Callable[[], list[Any]] | None = None,
    ) -> None:
        super().__init__(count, example)
        self._read_columns = read_columns
        self._read_rows = read_rows

    def columns(self) -> Columns:
        if self._columns is None:
            self._columns = self._read_columns()
        return self._columns

    def _make_values(self) -> list[Any]:
        if self._read_rows is not None:
            return self._read_rows()
        columns = self._read_columns()
        rows = zip(*columns.values())
        if isinstance(self.example, tuple):
            return list(rows)
        return [dict(zip(columns, row)) for row in rows]


class GatheredArrays(Gathered):
    """Numbers, arrays or rectangular lists, with at least one number among them.

    Attributes:
        shape: Each value's shape, if the column allows only one.
        stored: The dtype in which the numbers lie in the column.
        dtype: The dtype that a batch of these values has, unless a rule asks for another.
        has_blanks: Whether some are `[]` among lists of lists. Those have the sizes of the first
            full value, with 0 on the first axis.
    """

    shape: tuple[int, ...] | None = None
    has_blanks = False

    def __init__(self, count: int, example: Any, stored: torch.dtype, dtype: torch.dtype) -> None:
        super().__init__(count, example)
        self.stored = stored
        self.dtype = dtype

    @functools.cached_property
    def sizes(self) -> NDArray[np.int64]:
        """`[rank, samples]`. A subclass with no one `shape` sets this."""
        return np.array(self.shape, np.int64)[:, None].repeat(len(self), 1)

    @abstractmethod
    def write(self, out: Tensor) -> Tensor:
        """Fill a contiguous CPU tensor with the values, end to end. Its dtype holds `stored`."""

    def views(self) -> list[NDArray[Any]] | None:
        """Each value where it lies in the column, read-only, if those views exist already."""
        return None
