"""Match the names in a dict of rules to the fields of a sample."""

import difflib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from padcollate.errors import CollateError
from padcollate.fields.field import Path, path_name
from padcollate.rules import Rule
from padcollate.structure.kinds import CONTAINERS, MAX_DEPTH, Kind, children_of, kind_of

_LISTED = 40


class Route(NamedTuple):
    """A named rule on its way down to its field."""

    name: Hashable
    # What is left to match: keys, or a string that may be dotted.
    rest: Path | str
    rule: Rule

    @classmethod
    def start(cls, name: Hashable, rule: Rule) -> "Route":
        is_path = isinstance(name, tuple | str) and name != ""
        return cls(name, name if is_path else (name,), rule)  # type: ignore[arg-type]

    def resolve(self, value: Any) -> Path:
        """The path that this route takes through one sample, as far as it goes."""
        route = self
        path: list[Hashable] = []
        while route.rest != ():
            kind = kind_of(value)
            kind = Kind.SEQUENCE if not path and isinstance(value, list) else kind
            children = dict(children_of(value, kind)) if kind in CONTAINERS else {}
            if (found := step(route, list(children), kind)) is None:
                break
            key, route = found
            path.append(key)
            value = children[key]
        return tuple(path)


def step(route: Route, keys: Sequence[Hashable], kind: Kind) -> tuple[Hashable, Route] | None:
    """The child that `route` leads to, and the route from there. A literal key with a dot wins."""
    name, rest, rule = route
    choices: list[tuple[Hashable, Path | str]]
    if isinstance(rest, tuple):
        choices = [(rest[0], rest[1:])]
    elif rest in keys:
        return rest, Route(name, (), rule)
    else:
        cuts = [i for i in reversed(range(len(rest) - 1)) if rest[i] == "."]
        parts: list[tuple[str, Path | str]] = [(rest, ())]
        parts += [(rest[:i], rest[i + 1 :]) for i in cuts]
        choices = [*parts, *((int(k), r) for k, r in parts if k.removeprefix("-").isdecimal())]
    for key, remainder in choices:
        if key in keys:
            return key, Route(name, remainder, rule)
        if kind is Kind.SEQUENCE and type(key) is int and -len(keys) <= key < len(keys):
            return keys[key], Route(name, remainder, rule)
    return None


def unmatched(name: Hashable, sample: Any) -> CollateError:
    names = []
    for path in _leaf_paths(sample, ()):
        names.append(path_name(path))
        if len(names) == _LISTED:
            break
    if names == [()]:
        return CollateError(
            f"No field is named {name!r}: each sample is a single value. "
            "Pass the rule by itself, as in Collate(Pad())."
        )
    nearest = difflib.get_close_matches(str(name), [n for n in names if isinstance(n, str)], n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    more = ", ..." if len(names) == _LISTED else ""
    return CollateError(
        f"No field is named {name!r}.{hint} The fields are: {', '.join(map(repr, names))}{more}."
    )


def _leaf_paths(value: Any, path: Path) -> Iterator[Path]:
    kind = kind_of(value, root=not path)
    if kind not in CONTAINERS or len(path) >= MAX_DEPTH or not children_of(value, kind):
        yield path
        return
    for key, child in children_of(value, kind):
        yield from _leaf_paths(child, (*path, key))
