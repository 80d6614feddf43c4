"""The rules that take the list of values as it is: `Keep`, and any plain function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from padcollate.collate.registry import register
from padcollate.collate.rules.base import Rule, code_by_name
from padcollate.errors import CollateError, Explanation, NamedSample
from padcollate.fields.column import Column
from padcollate.fields.field import Field


@register("keep")
@dataclass(frozen=True, repr=False)
class Keep(Rule):
    """Leave the values as they are, in a list.

    >>> Keep()([{1, 2}, {3}])
    [{1, 2}, {3}]
    """

    def apply(self, field: Field) -> list[Any]:
        """Return the field's values as a list, unchanged."""
        return field.values


class OnColumn(NamedTuple):
    """How one of our own functions runs as a rule, so that its errors can name the samples.

    The function holds it as its attribute `_on_column`.
    """

    function: Callable[..., Any]
    run: Callable[[Column], Any]


@dataclass(frozen=True, repr=False)
class FunctionRule(Rule):
    """A plain function of the list of values, used as a rule."""

    function: Callable[..., Any]
    name: str | None
    options: tuple[tuple[str, Any], ...] = ()

    def apply(self, field: Field) -> Any:
        return self.function(field.values, **dict(self.options))

    def _run(self, column: Column) -> Any:
        own = getattr(self.function, "__dict__", {}).get("_on_column")
        # `functools.wraps` copies the attribute to a wrapper, which must still be called.
        if own is not None and own.function is self.function and not self.options:
            return own.run(column)
        try:
            return super()._run(column)
        except CollateError as error:
            if column.context.outer is None:
                raise
            raise self._reworded(error, column) from error

    def _reworded(self, error: CollateError, column: Column) -> CollateError:
        """Inside `Each` and `Maybe`, a rule that the function called has counted other values than
        the batch's samples, and its fixes are not for the user's `Collate`.
        """
        inner = Explanation.of(error)
        lines = [
            f"its value {line.position}{line.details}" if isinstance(line, NamedSample) else line
            for line in inner.samples
        ]
        lines += [line for line in inner.advice if isinstance(line, str)]
        return column.make_error(
            type(error), f"the function {self!r} failed: {inner.headline}", lines
        )

    def __repr__(self) -> str:
        return self._code()

    def _name(self) -> str | None:
        return self.name

    def _options(self) -> dict[str, Any]:
        return dict(self.options)

    def _code(self) -> str:
        if self.name is None:
            return getattr(self.function, "__name__", None) or repr(self.function)
        return code_by_name(self.name, self._options())
