from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from padcollate.fields.field import Field
from padcollate.rules.base import Rule, code_by_name


@dataclass(frozen=True, repr=False)
class FunctionRule(Rule):
    """A plain function of the list of values, used as a rule."""

    function: Callable[..., Any]
    name: str | None
    options: tuple[tuple[str, Any], ...] = ()

    def apply(self, field: Field) -> Any:
        return self.function(field.values, **dict(self.options))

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
