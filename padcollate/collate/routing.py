"""Match the names in a dict of rules to the fields of a sample."""

import difflib
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from padcollate._util.formatting import listed, shortened
from padcollate.errors import CollateError
from padcollate.rules import Rule
from padcollate.structure.kinds import Kind, Sample, kind_of
from padcollate.structure.paths import FieldPath, path_name, plain_key
from padcollate.structure.walk import children, in_sample, leaves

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
        return tuple(self.rest.split(".")) if isinstance(self.rest, str) else self.rest

    def resolve(self, samples: Sequence[Sample]) -> FieldPath:
        """The path of this route's field, by the first sample that has it."""
        best: tuple[FieldPath, Route] = ((), self)
        for sample in samples:
            path, route = self._follow(sample)
            if route.rest == ():
                return path
            best = max(best, (path, route), key=lambda pair: len(pair[0]))
        return (*best[0], *best[1].literal_path())

    def _follow(self, value: Any) -> tuple[FieldPath, "Route"]:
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
    choices = list(_splits(rest))
    for key, remainder in choices:
        if key in keys:
            return key, Route(name, remainder, rule)
        if indexed and type(key) is int and -len(keys) <= key < len(keys):
            return list(keys)[key], Route(name, remainder, rule)
    spelled = {plain_key(key): key for key in keys if not isinstance(key, str | int)}
    for key, remainder in choices:
        if key in spelled:
            return spelled[key], Route(name, remainder, rule)
    return None


def _splits(rest: FieldPath | str) -> Iterator[tuple[Hashable, FieldPath | str]]:
    if isinstance(rest, tuple):
        yield rest[0], rest[1:]
        return
    cuts = [i for i in reversed(range(len(rest) - 1)) if rest[i] == "."]
    parts: list[tuple[str, FieldPath | str]] = [(rest, ())]
    parts += [(rest[:i], rest[i + 1 :]) for i in cuts]
    yield from parts
    yield from ((int(key), more) for key, more in parts if key.removeprefix("-").isdecimal())


def name_for(
    path: FieldPath, samples: Sequence[Sample], rule: Rule, *, optional: bool = False
) -> Hashable:
    """The shortest Python literal that leads to the field at `path`."""
    keys = tuple(map(plain_key, path))
    route = Route.start(path_name(keys), rule)
    # A key that may be absent needs a name that is unambiguous without any sample.
    is_clear = len(route.literal_path()) == len(path) or not optional
    return route.name if is_clear and route.resolve(samples) == path else keys


def unmatched(name: Hashable, sample: Sample, noun: str) -> CollateError:
    shown = shortened(repr(name), 120)
    names = [path_name(path) for path, _ in islice(leaves(sample), _SEARCHED)]
    if names == [()]:
        is_list = kind_of(sample) is Kind.OTHER and isinstance(sample, list)
        example = "Each(Pad())" if noun == "item" or is_list else "Collate(Pad())"
        return CollateError(
            f"No field is named {shown}: each {noun} is a single value. "
            f"Pass the rule by itself, as in {example}."
        )
    texts = [found[:200] for found in names if isinstance(found, str)]
    nearest = difflib.get_close_matches(str(name)[:200], texts, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return CollateError(
        f"No field is named {shown}.{hint} The fields are: {listed(names, _LISTED) or _NO_FIELDS}."
    )
