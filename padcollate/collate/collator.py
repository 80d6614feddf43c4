"""`Collate`: the function that a DataLoader calls."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from padcollate._code import literal
from padcollate._options import check_choice, check_int
from padcollate.collate import config
from padcollate.collate.assemble import assemble
from padcollate.collate.names import Route
from padcollate.collate.specs import RuleSpec, build, resolve
from padcollate.collate.walk import walk
from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.field import DEFAULT_MAX_BYTES, Field, Path, Scope, path_name
from padcollate.registry import AUTO
from padcollate.rules import ArrayRule, Rule, Stack
from padcollate.structure.kinds import TEXTS, Kind, StreamBatch, has_axes, kind_of


class Collate:
    """Batch samples, with a rule for each field.

    >>> batch = Collate()([{"tokens": [5, 6], "label": 1}, {"tokens": [7], "label": 0}])
    >>> batch["tokens"].lengths, batch["label"]
    (tensor([2, 1]), tensor([1, 0]))

    Args:
        rules: One rule for every array field, or a dict from field names to rules. A registry
            name may stand for a rule, and takes its `options` from here. Without rules, one-axis
            fields are padded and the others stacked.
        default: The rule for array fields that the dict does not name: "stack" unless given.
            "auto" chooses as `Collate()` does.
        skip_none: Leave out samples that are None.
        max_bytes: The largest output allowed for one field.
    """

    __slots__ = ("_default", "_max_bytes", "_routes", "_skip_none")

    _routes: tuple[Route, ...]
    _default: Rule | None
    _skip_none: bool
    _max_bytes: int

    def __init__(
        self,
        rules: RuleSpec | Mapping[Any, RuleSpec] | None = None,
        *,
        default: RuleSpec | None = None,
        skip_none: bool = False,
        max_bytes: int = DEFAULT_MAX_BYTES,
        **options: Any,
    ) -> None:
        if options:
            if not isinstance(rules, str) or rules == AUTO:
                raise TypeError(
                    f"Collate has no option {next(iter(options))!r}. Give a rule's options to the "
                    'rule, as in Collate(Pad(dim=-1)), or with its name: Collate("pad", dim=-1).'
                )
            rules = build(rules, options)
        routes: tuple[Route, ...] = ()
        if isinstance(rules, Mapping):
            routes = tuple(Route.start(name, resolve(rule)) for name, rule in rules.items())
            default = Stack() if default is None else default
        elif rules is not None:
            if default is not None:
                raise TypeError("A single rule is already the default. Give one or the other.")
            default = rules
        check_choice("skip_none", skip_none, (False, True))
        chosen = None if default is None or default == AUTO else resolve(default)
        object.__setattr__(self, "_routes", routes)
        object.__setattr__(self, "_default", chosen)
        object.__setattr__(self, "_skip_none", bool(skip_none))
        object.__setattr__(self, "_max_bytes", check_int("max_bytes", max_bytes))

    def __call__(self, samples: Iterable[Any]) -> Any:
        given = _as_list(samples)
        field = Field((), given, Scope(given, None, self._max_bytes, self._with_rule))
        if type(None) in field._types:
            kept = [sample for sample in given if sample is not None]
            if not self._skip_none:
                self._refuse_none(field, kept)
            elif kept:
                field._scope.positions = [i for i, s in enumerate(given) if s is not None]
                field = Field((), kept, field._scope)
            else:
                return None
        return assemble(walk(field, self._routes, self._default))

    def to_config(self) -> dict[str, Any]:
        """A dict that strict JSON can hold, for `from_config`."""
        return config.dump(self._rules(), self._default, self._skip_none, self._max_bytes)

    @classmethod
    def from_config(cls, saved: Mapping[str, Any], /) -> Collate:
        return cls(**config.load(saved))

    def __repr__(self) -> str:
        named = {name: rule._code() for name, rule in self._rules().items()}
        return self._code(named, self._default_code(), self._skip_none)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Collate) and self._arguments() == other._arguments()

    def __hash__(self) -> int:
        return hash((frozenset(self._rules()), self._skip_none, self._max_bytes))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._arguments(),)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("A Collate is immutable. Make a new one.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("A Collate is immutable. Make a new one.")

    def _rules(self) -> dict[Hashable, Rule]:
        return {route.name: route.rule for route in self._routes}

    def _arguments(self) -> dict[str, Any]:
        return {
            "rules": self._rules(),
            "default": self._default or AUTO,
            "skip_none": self._skip_none,
            "max_bytes": self._max_bytes,
        }

    def _refuse_none(self, field: Field, others: Sequence[Any]) -> None:
        """Bare arrays that are None may go on to a rule that reads them as empty."""
        rule = self._rules().get((), None if self._routes else self._default)
        bare = all(kind_of(s, root=True) in (Kind.NUMERIC, Kind.EMPTY_LIST) for s in others)
        if bare and isinstance(rule, ArrayRule) and rule.none == "empty":
            return
        named = {name: rule._code() for name, rule in self._rules().items()}
        raise field._fault(
            StructureMismatchError,
            "a sample is None",
            field._naming([i for i, sample in enumerate(field._values) if sample is None]),
            advice=f"To leave such samples out:  {self._code(named, self._default_code(), True)}",
            scan=True,
        )

    def _default_code(self) -> str:
        return self._default._code() if self._default else literal(AUTO)

    def _with_rule(self, path: Path, rule: str, samples: Sequence[Any]) -> str:
        """Code for this Collate with `rule` for the field at `path`."""
        sample = next((sample for sample in samples if sample is not None), None)
        if not path and kind_of(sample, root=True) is Kind.NUMERIC and has_axes(sample):
            return self._code({}, rule, self._skip_none)
        named = {
            route.name: route.rule._code()
            for route in self._routes
            if route.resolve(sample)[: len(path)] != path
        }
        return self._code({**named, path_name(path): rule}, self._default_code(), self._skip_none)

    def _code(self, named: Mapping[Hashable, str], default: str, skip_none: bool) -> str:
        if named:
            entries = ", ".join(f"{literal(name)}: {rule}" for name, rule in named.items())
            parts = [f"{{{entries}}}"] + ([] if default == "Stack()" else [f"default={default}"])
        else:
            parts = [] if default == literal(AUTO) else [default]
        if skip_none:
            parts.append("skip_none=True")
        if self._max_bytes != DEFAULT_MAX_BYTES:
            parts.append(f"max_bytes={self._max_bytes}")
        return f"Collate({', '.join(parts)})"


def _unpickle(arguments: dict[str, Any]) -> Collate:
    return Collate(**arguments)


def _as_list(samples: Any) -> list[Any]:
    if type(samples) is not list:
        if isinstance(samples, (Mapping, *TEXTS)) or not isinstance(samples, Iterable):
            raise CollateError(
                f"Collate takes a list of samples, not a {type(samples).__name__}. A DataLoader "
                "with batch_size=None passes each sample by itself: give it a batch_size."
            )
        samples = list(samples)
    if not samples:
        raise CollateError(
            "cannot collate an empty batch: with no sample, nothing tells its structure. "
            "Check the batch sampler, and any filter between the dataset and this function."
        )
    if type(samples[0]) is StreamBatch:
        raise CollateError(StreamBatch.BATCHED_AGAIN)
    batch: list[Any] = samples
    return batch
