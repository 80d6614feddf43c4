"""The rules that take the list of values as it is: `Keep`, and any plain function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from padcollate.collate.registry import register
from padcollate.collate.rules.base import Rule, code_by_name
from padcollate.errors import CollateError, Explanation
from padcollate.fields.column import Column
from padcollate.fields.field import Field
from padcollate.structure.containers import container_of
from padcollate.structure.kinds import CONTAINERS, Kind, kind_of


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

    def _claims(self, values: Sequence[Any], root: bool) -> bool:
        for value in values:
            kind = kind_of(value, root=root)
            has_fields = kind in CONTAINERS and not container_of(value).kept_whole
            if has_fields or kind is Kind.NUMERIC:
                return False
        return True


@dataclass(frozen=True, repr=False)
class FunctionRule(Rule):
    """A plain function of the list of values, used as a rule."""

    function: Callable[..., Any]
    name: str | None
    options: tuple[tuple[str, Any], ...] = ()

    def apply(self, field: Field) -> Any:
        return self.function(field.values, **dict(self.options))

    def _run(self, column: Column) -> Any:
        # `default_collate` can run on the column itself, so that its errors name the samples.
        # `functools.wraps` copies the attribute to a wrapper, which must still be called.
        own = getattr(self.function, "__dict__", {})
        if "_on_column" in own and "__wrapped__" not in own:
            return own["_on_column"](column)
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
        lines = [line.replace("batch position", "its value", 1) for line in inner.samples]
        lines += [line for line in inner.advice if isinstance(line, str)]
        return column.make_error(
            type(error), f"the function {self!r} failed: {inner.headline}", lines
        )

    def __repr__(self) -> str:
        return self._code()

    def _is_built_in(self) -> bool:
        return False

    def _name(self) -> str | None:
        return self.name

    def _options(self) -> dict[str, Any]:
        return dict(self.options)

    def _code(self) -> str:
        if self.name is None:
            return getattr(self.function, "__name__", None) or repr(self.function)
        return code_by_name(self.name, self._options())
