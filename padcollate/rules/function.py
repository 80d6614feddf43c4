from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from padcollate._util.explanation import Explanation, NamedSample
from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.fields.field import Field
from padcollate.rules.base import Rule, code_by_name

_ON_COLUMNS: list[tuple[Callable[..., Any], Callable[[Column], Any]]] = []


def run_on_columns(function: Callable[..., Any], on_column: Callable[[Column], Any]) -> None:
    """Make `function`, when used as a rule, run as `on_column`, whose errors name the samples."""
    _ON_COLUMNS.append((function, on_column))


@dataclass(frozen=True, repr=False)
class FunctionRule(Rule):
    """A plain function of the list of values, used as a rule."""

    function: Callable[..., Any]
    name: str | None
    options: tuple[tuple[str, Any], ...] = ()

    def apply(self, field: Field) -> Any:
        return self.function(field.values, **dict(self.options))

    def _run(self, column: Column) -> Any:
        on_column = next((own for known, own in _ON_COLUMNS if known is self.function), None)
        if on_column is not None and not self.options:
            return on_column(column)
        try:
            return super()._run(column)
        except CollateError as error:
            if not column.context.is_nested:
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
