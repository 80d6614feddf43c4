"""`Contents`: what `Each` or `Maybe` has found in a field, collated by its inner rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from padcollate.collate.columns import Arrange, rebuild
from padcollate.collate.field_tree import Branch, Leaf, leaf, leaves_of, walk
from padcollate.collate.nested.functions import keeps_structure_with_nothing, run_inner
from padcollate.collate.nested.spread import Spreader
from padcollate.collate.nesting_rule import is_built_in, knows_structure, takes_whole
from padcollate.collate.ruleset import RuleSet
from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.column import Column
from padcollate.fields.context import Context, OuterField, Remedy, Walked
from padcollate.results import PaddedBatch
from padcollate.results.nested import as_fields
from padcollate.rules import ArrayRule, Keep, Rule
from padcollate.rules.function import FunctionRule
from padcollate.structure.containers import container_of, is_tensordict
from padcollate.structure.kinds import Kind
from padcollate.structure.paths import FieldPath


class Contents:
    """The items of a field's lists, or its values that are not None. There may be none at all."""

    def __init__(self, outer: OuterField, values: Sequence[Any], walked: Walked) -> None:
        self._outer = outer
        self._rules: RuleSet = outer.rule._rules
        above = outer.context
        self.context = Context(values, above.max_bytes, above.advisor, walked, outer=outer)

    def as_placeholder(self, values: Sequence[Any]) -> Contents:
        """With made-up values, which show the structure of a batch that has none."""
        outer = self._outer._replace(size=len(values), is_placeholder=True)
        return Contents(outer, values, self.context.walked)

    def widened(self, spreader: Spreader) -> Contents:
        """With a position for every sample, including those that have no value."""
        outer = self._outer._replace(size=spreader.count, locate=lambda position: (position, None))
        narrow = self.context.walked
        wide = Walked(narrow.notes)
        wide.rules.update(narrow.rules)
        for path, values in narrow.values.items():
            wide.values[path] = spreader.arrange(list(values))
        return Contents(outer, self.context.samples, wide)

    def walk(self) -> Leaf | Branch:
        base, values = self._outer.path, self.context.samples
        column = Column(base, values, self.context)
        routes, default = self._rules
        only_rule = None if routes else default
        if only_rule is not None and takes_whole(only_rule, values, self._outer.holds_samples):
            return leaf(column, only_rule)
        tree = walk(column, routes, default)
        if routes:
            _order_by_rules(tree, [(*base, *route.literal_path()) for route in routes])
        return tree

    def warn_unless_shapes_are_known(self, tree: Leaf | Branch, what: str) -> None:
        """Warn early if a batch with no contents at all would fail, or have another structure."""
        if risk := self._risk_with_nothing(tree):
            self._outer_column().warn(f"{what}. {risk}", None, Remedy.EXPLICIT_SHAPES)

    def _risk_with_nothing(self, tree: Leaf | Branch) -> str | None:
        base = self._outer.path
        named = {route.literal_path() for route in self._rules.routes} or {()}
        all_named = all(found.column.path[len(base) :] in named for found in leaves_of(tree))
        if not all_named or not knows_structure(self._outer.rule):
            return "A batch of only such samples needs the inner rule's shape and dtype"
        if self.context.advisor.is_first_look(base) and (unsure := _unsure_function(tree)):
            return (
                f"For a batch of only such samples {unsure!r} gets an empty list, and then fails "
                "or gives another structure. Handle that list, or use a rule with shape and dtype"
            )
        if (other := _other_container(tree)) is not None:
            return (
                f"A batch of only such samples gives a dict where this one gives a {other}. "
                "Return dicts from the dataset to get one type in every batch"
            )
        return None

    def collate_nothing(self, spreader: Spreader, what: str) -> Any:
        """Build a batch of `spreader.count` empty entries from the rules alone."""
        routes, default = self._rules
        rules: dict[FieldPath, Rule | None] = {route.literal_path(): route.rule for route in routes}
        rules = rules or {(): default}

        def part(path: FieldPath) -> Any:
            if path in rules:
                rule = rules[path]
                if rule is None or _needs_values(rule):
                    raise self._unknown_structure(what)
                return self._empty_field((*self._outer.path, *path), rule, spreader)
            below = (found[len(path)] for found in rules if found[: len(path)] == path)
            parts: dict[Hashable, Any] = {key: part((*path, key)) for key in dict.fromkeys(below)}
            if parts.keys() == set(range(len(parts))):
                return as_fields(*[parts[key] for key in range(len(parts))])
            return parts

        return part(())

    def _empty_field(self, path: FieldPath, rule: Rule, spreader: Spreader) -> Any:
        if isinstance(rule, Keep):
            return [None] * spreader.count
        empty = rule._empty_value(None)
        if empty is not NotImplemented and spreader.count:
            return run_inner(leaf(Column(path, [empty] * spreader.count, self.context), rule))
        # Run the rule on a placeholder sample, which is then removed from the result.
        values = [] if empty is NotImplemented else [empty]
        if isinstance(rule, ArrayRule) and not values:
            shape = [size or 0 for size in rule.shape or ()]
            values = [torch.zeros(shape, dtype=rule.dtype, device="cpu")]
        self.context.walked.rules[path] = rule
        column = Column(path, values, self.as_placeholder(values).context)
        result = run_inner(Leaf(column, rule))
        if spreader.count and pads_arrays(rule, result):
            return run_inner(Leaf(Column(path, values * spreader.count, self.context), rule))
        return spreader.spread(result, column)

    def _unknown_structure(self, what: str) -> CollateError:
        example = f"{type(self._outer.rule).__name__}(Pad(shape=(None, 4), dtype=torch.float32))"
        return self._outer_column().make_error(
            StructureMismatchError,
            f"{what}, so the batch's structure is unknown",
            (),
            Remedy.EXPLICIT_SHAPES,
            advice=f"Give the inner rule a shape and a dtype, as in {example}, or return an empty "
            "array of the right shape from the dataset.",
        )

    def _outer_column(self) -> Column:
        return Column(self._outer.path, self._outer.values, self._outer.context)


def _needs_values(rule: Rule) -> bool:
    # A user's own Rule or function may be able to handle an empty list of values.
    return (isinstance(rule, ArrayRule) or is_built_in(rule)) and not knows_structure(rule)


def _order_by_rules(node: Leaf | Branch, named: list[FieldPath]) -> None:
    """Order dict keys as the rules list them, which is the only order an empty batch can have."""
    if isinstance(node, Leaf):
        return

    def rank(child: Leaf | Branch) -> int:
        path = child.column.path
        return next((i for i, found in enumerate(named) if found[: len(path)] == path), len(named))

    if _gives_dict(node.column.values[0]):
        node.children.sort(key=rank)
        node.keys = [child.column.path[-1] for child in node.children]
    for child in node.children:
        _order_by_rules(child, named)


def _gives_dict(container: Any) -> bool:
    is_mapping = isinstance(container, Mapping)
    return type(container) is dict or (is_mapping and container_of(container).kept_whole)


def build_contents(node: Leaf | Branch, run: Callable[[Leaf], Any], arrange: Arrange = list) -> Any:
    if isinstance(node, Leaf):
        return run(node)
    parts = [build_contents(child, run, arrange) for child in node.children]
    # Whether a TensorDict can hold the parts varies by batch.
    if is_tensordict(node.column.values[0]):
        return dict(zip(node.keys, parts))
    batch = rebuild(node.column, node.container, node.keys, parts, arrange)
    is_unnamed = node.container.kind is Kind.SEQUENCE and not hasattr(batch, "_fields")
    return as_fields(*batch) if is_unnamed else batch


def _unsure_function(tree: Leaf | Branch) -> Rule | None:
    functions = (found for found in leaves_of(tree) if isinstance(found.rule, FunctionRule))
    return next((f.rule for f in functions if not keeps_structure_with_nothing(f)), None)


def _other_container(node: Leaf | Branch) -> str | None:
    """The name of a container type in the batch that could not be rebuilt from field names."""
    if isinstance(node, Leaf):
        return None
    model = node.column.values[0]
    if not _gives_dict(model) and type(model) not in (tuple, list):
        return type(model).__name__
    return next(filter(None, map(_other_container, node.children)), None)


def pads_arrays(rule: Rule, result: Any) -> bool:
    """Whether a plug-in pads. If so it gets empty samples, since only it knows its pad value."""
    return isinstance(rule, ArrayRule) and isinstance(result, PaddedBatch)
