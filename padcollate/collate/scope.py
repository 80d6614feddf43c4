"""`RuleScope`: the scope of a batch inside a `Collate`, or of the contents of one of its fields."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from padcollate.collate.nesting_rule import NestingRule
from padcollate.collate.ruleset import RuleSet
from padcollate.fields.column import Column
from padcollate.fields.context import Fault, Scope
from padcollate.rules import Rule
from padcollate.structure.paths import Path

# From a position among a field's contents to its sample, and its item number there if it has one.
Locate = Callable[[int], tuple[int, int | None]]


class Advisor:
    """Turns a failure into fixes to paste. This base class offers none."""

    # Whether its errors are never shown, so that there is no need to look up dataset indices.
    silent = False

    def advise(self, scope: RuleScope, fault: Fault) -> list[str]:
        return []

    def warn(self, scope: RuleScope, text: str, fault: Fault) -> None:
        if not self.silent:
            warnings.warn(text, stacklevel=2)

    def over_limit(self, size: int) -> None:
        pass

    def is_first_look(self, path: Path) -> bool:
        """True once for each field, for a check that is too costly to make in every batch."""
        return False


class RuleScope(Scope):
    # The path of `samples` themselves, and whether a list there is a container of fields.
    base: Path = ()
    root = True

    def __init__(
        self, samples: Sequence[Any], max_bytes: int, rules: RuleSet, advisor: Advisor
    ) -> None:
        Scope.__init__(self, samples, max_bytes)
        self.rules = rules
        self.advisor = advisor
        # The rule of each field that has been walked.
        self.chosen: dict[Path, Rule] = {}

    def is_root(self, path: Path) -> bool:
        return self.root and len(path) == len(self.base)

    def where(self, position: int) -> str:
        return "" if self.advisor.silent else super().where(position)

    def verb(self, path: Path) -> str:
        return self.chosen[path]._verb if path in self.chosen else super().verb(path)

    def advise(self, fault: Fault) -> list[str]:
        return self.advisor.advise(self, fault)

    def warn(self, text: str, fault: Fault) -> None:
        self.advisor.warn(self, text, fault)

    def over_limit(self, size: int) -> None:
        self.advisor.over_limit(size)


class InnerScope(RuleScope):
    """Its samples are the contents of the field `outer`, whose rule is `owner`."""

    dtype_tells_structure = True

    def __init__(
        self, outer: Column, owner: NestingRule, contents: Sequence[Any], locate: Locate
    ) -> None:
        above = outer.scope
        is_routed = isinstance(above, RuleScope) and above.chosen.get(outer.path) is owner
        advisor = above.advisor if isinstance(above, RuleScope) else Advisor()
        super().__init__(contents, above.max_bytes, owner._rules, advisor)
        self.base = outer.path
        self.outer = outer
        self.owner = owner
        # False inside a rule that only calls `owner`, where no code for a fix can be written.
        self.is_routed = is_routed
        self.locate = locate
        self.count = len(contents)
        self.stands_in = False

    def where(self, position: int) -> str:
        if self.stands_in:
            return "the placeholder for a batch with no values"
        sample, item = self.locate(position)
        return self.outer.scope.where(sample) + ("" if item is None else f", item {item}")

    def nearest(self, path: Path, keys: Sequence[Hashable]) -> Sequence[Any] | None:
        found = super().nearest(path, keys)
        if found is None and (above := self.outer.scope.nearest(self.base, keys)) is not None:
            return [above[self.locate(position)[0]] for position in range(self.count)]
        return found


def is_root(column: Column) -> bool:
    scope = column.scope
    return scope.is_root(column.path) if isinstance(scope, RuleScope) else not column.path
