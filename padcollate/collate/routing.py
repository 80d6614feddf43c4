"""Match the names in a dict of rules to the fields of a sample."""

import difflib
from collections.abc import Collection, Hashable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from padcollate._util.formatting import listed, shortened
from padcollate.collate.rules.base import Rule
from padcollate.errors import CollateError
from padcollate.fields.column import Column, Context
from padcollate.structure.containers import Container
from padcollate.structure.kinds import Kind, Sample, kind_of
from padcollate.structure.walk import (
    FieldPath,
    children,
    in_sample,
    leaves,
    path_name,
    plain_key,
)

_NO_FIELDS = (
    "(none). transformers' Trainer removes those that the model does not name, unless you pass "
    "TrainingArguments(remove_unused_columns=False)"
)
_LISTED = 20
_SEARCHED = 1000


class Route(NamedTuple):
    """A named rule on its way down to its field."""

    name: Hashable
    # What is left to match: keys, or a string that may be dotted.
    rest: FieldPath | str
    rule: Rule

    @classmethod
    def start(cls, name: Hashable, rule: Rule) -> "Route":
        is_path = isinstance(name, tuple | str) and name != ""
        return cls(name, name if is_path else (name,), rule)  # type: ignore[arg-type]

    def literal_path(self) -> FieldPath:
        """The rest of the path when there is no sample to match: every dot separates two keys."""
        if isinstance(self.rest, str):
            return tuple(self.rest.split("."))
        return self.rest

    def resolve(self, samples: Sequence[Sample]) -> FieldPath:
        """The path of this route's field, by the first sample that has it."""
        best: tuple[FieldPath, Route] = ((), self)
        for sample in samples:
            path, route = self.follow(sample)
            if route.rest == ():
                return path
            best = max(best, (path, route), key=lambda pair: len(pair[0]))
        return (*best[0], *best[1].literal_path())

    def follow(self, value: Any) -> tuple[FieldPath, "Route"]:
        route = self
        path: FieldPath = ()
        while route.rest != () and (in_sample(path, value) or (not path and type(value) is list)):
            items = dict(children(value))
            found = step(route, items, isinstance(value, list | tuple))
            if found is None:
                break
            key, route = found
            path, value = (*path, key), items[key]
        return path, route


def step(route: Route, keys: Collection[Hashable], indexed: bool) -> tuple[Hashable, Route] | None:
    """The child that `route` leads to, and the route from there. A literal key with a dot wins."""
    name, rest, rule = route
    if isinstance(rest, str) and rest in keys:
        return rest, Route(name, (), rule)
    for key, remainder in _splits(rest):
        if key in keys:
            return key, Route(name, remainder, rule)
        if indexed and type(key) is int and -len(keys) <= key < len(keys):
            return list(keys)[key], Route(name, remainder, rule)
    spelled = {plain_key(key): key for key in keys if not isinstance(key, str | int)}
    for key, remainder in _splits(rest):
        if key in spelled:
            return spelled[key], Route(name, remainder, rule)
    return None


def _splits(rest: FieldPath | str) -> list[tuple[Hashable, FieldPath | str]]:
    """Each way to read a name as a first key and a remainder, with the longest key first."""
    if isinstance(rest, tuple):
        return [(rest[0], rest[1:])]
    cuts = [i for i in reversed(range(len(rest) - 1)) if rest[i] == "."]
    parts: list[tuple[str, FieldPath | str]] = [(rest, ())]
    parts += [(rest[:i], rest[i + 1 :]) for i in cuts]
    numbers = [(int(key), more) for key, more in parts if key.removeprefix("-").isdecimal()]
    return [*parts, *numbers]


def name_for(path: FieldPath, samples: Sequence[Sample], rule: Rule, *, exact: bool) -> Hashable:
    """The shortest name that leads to the field at `path`, as a Python literal if possible.

    An `exact` name gives the same keys when there is no sample to match it with.
    """
    keys = tuple(key if exact and plain_key(key) != key else plain_key(key) for key in path)
    route = Route.start(path_name(keys), rule)
    is_clear = not exact or route.literal_path() == path
    if is_clear and route.resolve(samples) == path:
        return route.name
    return keys


def onward(
    routes: Sequence[Route], keys: Collection[Hashable], kind: Kind, context: Context
) -> dict[Hashable, list[Route]]:
    """Under each key of a container, the routes that go on into that child."""
    by_key: dict[Hashable, list[Route]] = {}
    for route in routes:
        found = step(route, keys, kind is Kind.SEQUENCE)
        if found is None:
            raise unmatched(route, context)
        by_key.setdefault(found[0], []).append(found[1])
    return by_key


def optional_keys(column: Column, container: Container, routes: Sequence[Route]) -> list[Hashable]:
    """The keys of this container that a `Maybe` names, whether or not any sample has them."""
    maybes = [route for route in routes if route.rule._is_optional]
    if not maybes or container.kind is Kind.SEQUENCE:
        return []
    known = dict.fromkeys(chain.from_iterable(map(container.keys, column.examples)))
    optional: dict[Hashable, None] = {}
    for route in maybes:
        found = step(route, known, False)
        if found is not None and found[1].rest == ():
            optional[found[0]] = None
        elif found is None and len(path := route.literal_path()) == 1:
            optional[path[0]] = None
            _warn_of_typo(column, path[0], known.keys() - {route.rest for route in routes})
    return list(optional)


def _warn_of_typo(column: Column, absent: Hashable, unnamed: Collection[Hashable]) -> None:
    for key in unnamed:
        if isinstance(key, str) and _letters(key) == _letters(str(absent)):
            column.warn(
                f"no sample of this batch has {absent!r:.60}, which Maybe allows, but some have "
                f"{key!r:.60}. Correct the name, or give {key!r:.60} a rule if it is another field"
            )


def _letters(name: str) -> list[str]:
    """What stays the same if letters are swapped, or the case, separators or a plural differ."""
    return [*sorted(filter(str.isalpha, name.lower().rstrip("s"))), *filter(str.isdigit, name)]


def unmatched(route: Route, context: Context) -> CollateError:
    sample = context.first_sample
    names = [path_name(path) for path, _ in islice(leaves(sample), _SEARCHED)]
    text = f"No field is named {shortened(repr(route.name), 120)}"
    if names == [()]:
        is_list = kind_of(sample) is Kind.OTHER and isinstance(sample, list)
        example = "Each(Pad())" if context.noun == "item" or is_list else "Collate(Pad())"
        text += f": each {context.noun} is a single value. Pass the rule by itself, as in {example}"
    else:
        text += f".{_nearest(route.name, names)} The fields are: "
        text += listed(names, _LISTED) or _NO_FIELDS
    if route.rule._is_optional and isinstance(route.rest, str) and "." in route.rest:
        text += (
            f". If {route.rest!r:.80} is one key that may be absent, name it by a tuple: "
            f"({route.rest!r:.80},). If its parent may be absent, give the parent the Maybe"
        )
    return CollateError(f"{text}.")


def _nearest(name: Hashable, names: Sequence[Hashable]) -> str:
    texts = [found[:200] for found in names if isinstance(found, str)]
    nearest = difflib.get_close_matches(str(name)[:200], texts, n=1)
    if nearest:
        return f" Did you mean {nearest[0]!r}?"
    return ""
