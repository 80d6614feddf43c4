"""`Rule` and `ArrayRule`: the base classes of built-in rules and of plug-ins.

The methods that only padcollate calls start with an underscore, so that none can clash with a
plug-in's own options. Other folders reach them through the functions at the end.
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from padcollate._util.checks import check_choice, check_int
from padcollate._util.formatting import call_code, literal
from padcollate.fields import dtypes
from padcollate.fields.arrays import ArrayOptions
from padcollate.fields.column import Column
from padcollate.fields.field import Field, field_of, validated_field
from padcollate.structure.kinds import Sample


class Rounding(NamedTuple):
    """How a rule rounds up one padded axis of one sample, which a sampler counts as padding.

    Attributes:
        size: The sample's length on that axis, which shows whether a sampler's lengths are these.
        truncates: Whether a sample is cut to the last boundary.
        is_converted: Whether the options were worked out from others in another unit.
        shift: What is added to a length before it is rounded to `multiple_of`.
    """

    size: int
    multiple_of: int | None = None
    boundaries: tuple[int, ...] | None = None
    truncates: bool = False
    is_converted: bool = False
    shift: int = 0


class Rule(ABC):
    """The base class of rules. A rule turns one field's values into that field of the batch.

    >>> class Count(Rule):
    ...     def apply(self, field):
    ...         return [len(value) for value in field.values]
    >>> Count()([[7, 8], [9]])
    [2, 1]

    A subclass implements `apply`. Give a rule to `Collate`, or call it on a list of samples:
    `rule(samples)` is the same as `Collate(rule)(samples)`.
    """

    # The verb in error messages, as in "cannot pad field 0".
    _verb: ClassVar[str] = "collate"
    # Whether the rule's field may be absent from a sample.
    _is_optional: ClassVar[bool] = False
    # Whether it would spoil a field that it was not meant for, and so is the default for only one.
    _takes_one_field: ClassVar[bool] = False

    @abstractmethod
    def apply(self, field: Field) -> Any:
        """Return the batched value of one `Field`. Subclasses implement this.

        To reject some of the samples, raise `field.error(positions, reason)`.
        """

    def __call__(self, samples: Iterable[Sample]) -> Any:
        """Collate samples with this rule for every array field."""
        return _collate_type()._of_rule(self)(samples)

    def __repr__(self) -> str:
        return call_code(type(self).__name__, self._options())

    def _run(self, column: Column) -> Any:
        return self.apply(field_of(column))

    def _claims(self, values: Sequence[Any], root: bool) -> bool:
        """Whether, as the default rule, it takes these values even if they are not arrays."""
        return False

    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("padcollate.")

    def _alters(self) -> bool:
        """Whether unbinding the rule's output is meant to give other values than went in."""
        return False

    def _rounds(self) -> bool:
        """Whether the padded size may be other than the longest sample's."""
        return False

    def _roundings(self, shape: Sequence[int]) -> list[Rounding]:
        """How each axis that the rule pads is rounded, for a sample of this shape."""
        return []

    def _empty_value(self, example: Any) -> Any:
        """A value that the rule treats as an empty sample like `example`, or NotImplemented."""
        return NotImplemented

    def _name(self) -> str | None:
        """The registry name. A subclass does not inherit it."""
        return vars(type(self)).get("_registered_as")

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments, without those that have their default value."""
        if not dataclasses.is_dataclass(self):
            return {key: value for key, value in vars(self).items() if not key.startswith("_")}
        pairs = [(f, getattr(self, f.name)) for f in dataclasses.fields(self) if f.init]
        # List the rule's own options before those that every array rule has.
        pairs.sort(key=lambda pair: pair[0].name in ("dtype", "shape", "none"))
        return {f.name: value for f, value in pairs if repr(value) != repr(f.default)}

    def _config_options(self) -> dict[str, Any]:
        """The same arguments, with plain values for any objects that the rule can rebuild."""
        return self._options()

    def _code(self) -> str:
        """Code for the rule inside a `Collate`."""
        name = self._name()
        if name and not self._is_built_in():
            return code_by_name(name, self._options())
        return call_code(type(self).__name__, self._options())

    def _set(self, option: str, value: Any) -> None:
        """Store the checked form of an option on a frozen rule."""
        object.__setattr__(self, option, value)


@functools.cache
def _collate_type() -> Any:
    # Imported late. Calling a rule walks the samples, gives their other fields other rules, and
    # offers yet others in its errors. All of those derive from `Rule`.
    from padcollate.collate.collator import Collate

    return Collate


@dataclass(frozen=True, kw_only=True, repr=False)
class ArrayRule(Rule, ArrayOptions):
    """The base class of rules for arrays: `field.values` are tensors of one rank, dtype and device.

    Args:
        dtype: The dtype to cast the samples to. A cast that would overflow or drop a fraction
            raises `DtypeMismatchError`. Without it, the samples must all have the same dtype. With
            it, a NumPy object array of numbers is accepted too, and int64 takes `datetime64` and
            `timedelta64` values in their own unit.
        shape: The shape that each sample must have, with None for each axis that may vary, such as
            `(None, 32)`. Any other shape raises `ShapeMismatchError`.
        none: What to do with a value that is None: "error" raises `StructureMismatchError`, and
            "empty" treats it as an empty sample. Give `shape` and `dtype` too if every value in a
            batch may be None.
    """

    def __post_init__(self) -> None:
        check_choice("none", self.none, ("error", "empty"))
        if self.dtype is not None:
            self._set("dtype", dtypes.parse(self.dtype))
        if self.shape is not None:
            if not isinstance(self.shape, Sequence):
                raise ValueError(f"shape must be a tuple such as (None, 32), not {self.shape!r}.")
            name = "Each size in shape (use None where it varies)"
            self._set(
                "shape", tuple(s if s is None else check_int(name, s, least=0) for s in self.shape)
            )

    def _run(self, column: Column) -> Any:
        return self.apply(validated_field(column, self))

    def _claims(self, values: Sequence[Any], root: bool) -> bool:
        return self.none == "empty" and all(value is None for value in values)


def code_by_name(name: str, options: dict[str, Any]) -> str:
    """Code that refers to a plug-in by its registry name, so that pasting it needs no import."""
    return literal((name, options) if options else name)


def with_options(rule: Any, changes: Mapping[str, Any]) -> Rule | None:
    """The rule with some options changed, or None if it does not take them."""
    try:
        changed: Rule = dataclasses.replace(rule, **changes)
    except (TypeError, ValueError):
        return None
    return changed


def array_options(rule: Rule) -> dict[str, Any]:
    """The options that carry over when a fix swaps one array rule for another."""
    return {key: value for key, value in rule._options().items() if key in ("dtype", "none")}


def run_rule(rule: Rule, column: Column) -> Any:
    return rule._run(column)


def alters_values(rule: Rule) -> bool:
    return rule._alters()


def rounds_sizes(rule: Rule) -> bool:
    return rule._rounds()


def roundings_of(rule: Rule, shape: Sequence[int]) -> list[Rounding]:
    return rule._roundings(shape)
