"""Collate the contents of a field for `Each` and `Maybe`, also when there are none."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from padcollate.collate.columns import Arrange, rebuild
from padcollate.collate.field_tree import Branch, Leaf, leaf, leaves_of, walk
from padcollate.collate.nested.functions import keeps_structure_with_nothing, run_inner
from padcollate.collate.nested.spread import Spreader
from padcollate.collate.nesting_rule import is_built_in, knows_structure, takes_whole
from padcollate.collate.scope import InnerScope
from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.column import Column
from padcollate.fields.context import Remedy
from padcollate.results import PaddedBatch
from padcollate.results.nested import as_fields
from padcollate.rules import ArrayRule, Keep, Rule
from padcollate.rules.function import FunctionRule
from padcollate.structure.containers import container_of, is_tensordict
from padcollate.structure.kinds import Kind
from padcollate.structure.paths import Path


def walk_contents(scope: InnerScope) -> Leaf | Branch:
    column = Column(scope.base, scope.samples, scope)
    routes, default = scope.rules
    if not routes and default is not None and takes_whole(default, scope.samples, scope.root):
        return leaf(column, scope, default)
    tree = walk(column, scope, routes)
    if routes:
        _order_by_rules(tree, [(*scope.base, *route.literal_path()) for route in routes])
    return tree


def _order_by_rules(node: Leaf | Branch, named: list[Path]) -> None:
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


def warn_unless_shapes_are_known(scope: InnerScope, tree: Leaf | Branch, what: str) -> None:
    """Warn early if a batch with no contents at all would fail, or have another structure."""
    named = {route.literal_path() for route in scope.rules.routes} or {()}
    paths = [found.column.path for found in leaves_of(tree)]
    all_named = all(path[len(scope.base) :] in named for path in paths)
    if not all_named or not knows_structure(scope.owner):
        fact = f"{what}. A batch of only such samples needs the inner rule's shape and dtype"
        scope.outer.warn(fact, None, Remedy.EXPLICIT_SHAPES)
    elif scope.advisor.is_first_look(scope.base) and (unsure := _unsure_function(tree)):
        fact = (
            f"{what}. For a batch of only such samples {unsure!r} gets an empty list, and then "
            "fails or gives another structure. Handle that list, or use a rule with shape and dtype"
        )
        scope.outer.warn(fact, None, Remedy.EXPLICIT_SHAPES)
    elif (other := _other_container(tree)) is not None:
        fact = (
            f"{what}. A batch of only such samples gives a dict where this one gives a {other}. "
            "Return dicts from the dataset to get one type in every batch"
        )
        scope.outer.warn(fact, None, Remedy.EXPLICIT_SHAPES)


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


def collate_nothing(scope: InnerScope, spreader: Spreader, what: str) -> Any:
    """Build a batch of `spreader.count` empty entries from the rules alone."""
    routes, default = scope.rules
    rules: dict[Path, Rule | None] = {route.literal_path(): route.rule for route in routes}
    rules = rules or {(): default}

    def part(path: Path) -> Any:
        if path in rules:
            return _nothing(scope, (*scope.base, *path), rules[path], spreader, what)
        below = (found[len(path)] for found in rules if found[: len(path)] == path)
        parts: dict[Hashable, Any] = {key: part((*path, key)) for key in dict.fromkeys(below)}
        if parts.keys() == set(range(len(parts))):
            return as_fields(*[parts[key] for key in range(len(parts))])
        return parts

    return part(())


def _nothing(
    scope: InnerScope, path: Path, rule: Rule | None, spreader: Spreader, what: str
) -> Any:
    if isinstance(rule, Keep):
        return [None] * spreader.count
    # A user's own Rule or function may be able to handle an empty list of values.
    needs_values = rule is None or isinstance(rule, ArrayRule) or is_built_in(rule)
    if rule is None or (needs_values and not knows_structure(rule)):
        raise _unknown_structure(scope, what)
    empty = rule._empty_value(None)
    if empty is not NotImplemented and spreader.count:
        return run_inner(leaf(Column(path, [empty] * spreader.count, scope), scope, rule))
    # Run an array rule on a placeholder sample, which is then removed from the result.
    values = [] if empty is NotImplemented else [empty]
    if isinstance(rule, ArrayRule) and not values:
        shape = [size or 0 for size in rule.shape or ()]
        values = [torch.zeros(shape, dtype=rule.dtype, device="cpu")]
    column = Column(path, values, scope)
    scope.chosen[path], scope.count, scope.stands_in = rule, len(values), True
    result = run_inner(Leaf(column, rule))
    scope.count, scope.stands_in = spreader.count, False
    if spreader.count and pads_arrays(rule, result):
        return run_inner(Leaf(Column(path, values * spreader.count, scope), rule))
    return spreader.spread(result, column)


def pads_arrays(rule: Rule, result: Any) -> bool:
    """Whether a plug-in pads. If so it gets empty samples, since only it knows its pad value."""
    return isinstance(rule, ArrayRule) and isinstance(result, PaddedBatch)


def _unknown_structure(scope: InnerScope, what: str) -> CollateError:
    example = f"{type(scope.owner).__name__}(Pad(shape=(None, 4), dtype=torch.float32))"
    return scope.outer.make_error(
        StructureMismatchError,
        f"{what}, so the batch's structure is unknown",
        (),
        Remedy.EXPLICIT_SHAPES,
        advice=f"Give the inner rule a shape and a dtype, as in {example}, or return an empty "
        "array of the right shape from the dataset.",
    )
