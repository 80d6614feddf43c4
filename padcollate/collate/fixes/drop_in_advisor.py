"""The scopes in which `default_collate` builds its errors, standalone and as a field's rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from padcollate._compat.torch_private import registered_collate
from padcollate.collate.collator import collate_code
from padcollate.collate.fixes.code_advisor import CodeAdvisor
from padcollate.collate.routing import Route, name_for
from padcollate.collate.ruleset import RuleSet, resolve
from padcollate.collate.scope import InnerScope, RuleScope
from padcollate.fields.column import Column
from padcollate.fields.context import Fault, Remedy, Scope
from padcollate.rules import Stack
from padcollate.structure.paths import Path
from padcollate.structure.walk import in_sample, leaves

_ADVISOR = CodeAdvisor(collate_code, "padcollate.default_collate")


class DropInScope(Scope):
    """Offers a `Collate` that fixes the failing field, and batches the others as torch does."""

    def __init__(self, samples: Sequence[Any], drop_in: Callable[[Any], Any]) -> None:
        Scope.__init__(self, samples)
        self._drop_in = drop_in

    def advise(self, fault: Fault) -> list[str]:
        # Rules cannot name the items of a list, so a fix goes on the list as a whole.
        fields = [path for path, _ in leaves(self._sample()) if fault.path[: len(path)] == path]
        if fields and fields[0] != fault.path:
            remedies = (Remedy.EACH, Remedy.KEEP, Remedy.SCAN)
            fault = Fault(fields[0], self.values[fields[0]], {}, remedies)
        scope = RuleScope(self.samples, self.max_bytes, self.rules(fault.path), _ADVISOR)
        scope.values, scope.chosen = self.values, {fault.path: Stack()}
        return scope.advise(fault)

    def rules(self, without: Path | None = None) -> RuleSet:
        """`Collate("stack")`, with `default_collate` for the fields where the two differ."""
        rule = resolve(self._drop_in)
        found = leaves(self._sample(), lambda p, v: in_sample(p, v) and not registered_collate(v))
        # A field that some samples lack is left to the Maybe that is offered for it.
        paths = [path for path, value in found if _differs(value) and self._is_in_all(path)]
        kept = [path for path in paths if without is None or without[: len(path)] != path]
        routes = [Route.start(name_for(path, self.samples, rule), rule) for path in kept]
        return RuleSet(tuple(routes), Stack())

    def _is_in_all(self, path: Path) -> bool:
        parents = self.values.get(path[:-1], ()) if path else ()
        return all(path[-1] in parent for parent in parents if isinstance(parent, Mapping))

    def _sample(self) -> Any:
        return next((sample for sample in self.samples if sample is not None), None)


def _differs(value: Any) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    is_subclass = isinstance(value, Tensor) and type(value) is not Tensor
    return is_sequence or is_subclass or registered_collate(value) is not None


class FieldScope(Scope):
    """For `default_collate` as the rule of the field `outer`. Any fix goes on that whole field."""

    def __init__(self, outer: Column) -> None:
        super().__init__(outer.values, outer.scope.max_bytes)
        self.outer, self.noun = outer, outer.scope.noun

    def where(self, position: int) -> str:
        return self.outer.scope.where(position)

    def advise(self, fault: Fault) -> list[str]:
        remedies = (Remedy.PAD, Remedy.EACH, Remedy.KEEP, Remedy.SCAN)
        return self.outer.scope.advise(Fault(self.outer.path, self.outer.values, {}, remedies))


def is_nested(scope: Scope) -> bool:
    """Inside `Each` and `Maybe` a list means one entry for each value, and a tuple means fields."""
    return type(scope) is FieldScope and isinstance(scope.outer.scope, InnerScope)
