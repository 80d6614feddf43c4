"""`Collate`: the function that a DataLoader calls."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from padcollate._util.checks import check_choice, check_int
from padcollate.collate import config, infer_rules, ruleset
from padcollate.collate.field_tree import apply_rule, build, call_with_context, leaf, walk
from padcollate.collate.fixes import add_fixes, warn_with_fixes
from padcollate.collate.registry import AUTO
from padcollate.collate.rules.base import Rounding, Rule
from padcollate.collate.rules.dense import Bucket, Pad, Stack
from padcollate.collate.rules.function import Keep
from padcollate.collate.rules.joined import PackRows, Ragged
from padcollate.collate.rules.nesting import NestingRule, knows_structure
from padcollate.collate.ruleset import Rules, RuleSet, RuleSpec, is_optional
from padcollate.errors import CollateError
from padcollate.fields.column import DEFAULT_MAX_BYTES, Column, Context, Fault
from padcollate.fields.convert import has_none
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import check_picklable, sendable
from padcollate.structure.gathered import Gathered
from padcollate.structure.kinds import (
    TEXTS,
    Batch,
    Sample,
    StreamBatch,
    type_name,
)
from padcollate.structure.walk import leaves

_PLAIN_RULES = (Bucket, Keep, PackRows, Pad, Ragged, Stack)


class OwnCollate(ABC):
    """The base of padcollate's collate classes, which can tell a loader what they do."""

    __slots__ = ()

    @abstractmethod
    def _may_draw(self) -> bool:
        """False if it is known to draw no random numbers."""

    @abstractmethod
    def _rounds(self) -> bool:
        """Whether a padded size may be other than the longest sample's."""

    @abstractmethod
    def _sample_roundings(self, sample: Sample) -> list[Rounding]:
        """How each padded axis of this sample is rounded."""

    def _token_counter(self) -> Callable[[Any], int] | None:
        """What counts a batch's tokens, if the model's loss is known to be a mean over those."""
        return None


def is_own(collate: Any) -> bool:
    """Whether it is one of those classes itself. A user's subclass may do anything."""
    return OwnCollate in type(collate).__bases__


def may_draw(collate: Any) -> bool:
    """False if a loader need not seed it, which takes as long as padding a small batch."""
    return not is_own(collate) or collate._may_draw()


def token_counter(collate: Any) -> Callable[[Any], int] | None:
    if isinstance(collate, OwnCollate):
        return collate._token_counter()
    return None


def is_rounding(collate: Any) -> bool:
    return isinstance(collate, OwnCollate) and collate._rounds()


def first_samples_roundings(collate: OwnCollate, samples: Sequence[Sample]) -> list[Rounding]:
    return collate._sample_roundings(samples[0])


class Collate(OwnCollate):
    """A `collate_fn` that batches samples with a rule for each field.

    >>> batch = Collate()([{"tokens": [5, 6], "label": 1}, {"tokens": [7], "label": 0}])
    >>> batch["tokens"].lengths, batch["label"]
    (tensor([2, 1]), tensor([1, 0]))

    Call it on a list of samples. It returns a batch with the same structure as a sample, or raises
    a `CollateError` that names the field, the sample and a fix. A `Collate` is immutable and can be
    pickled.

    A nested field is named by a dotted string, a tuple, or a dict inside the dict of rules. If a
    sample has a key that itself contains the dot, that key is used. A key that is not a string,
    such as an Enum member, can also be named by its `str`. A named field's rule receives its
    whole value, even a dict or a list.

    Containers keep their type, and may be nested 32 deep:

    - No constructor or validator of a dataclass or pydantic model runs. Extra attributes, such as
      those set in `__post_init__`, become a list with one entry per sample.
    - An attribute of a dict subclass keeps its value if all samples agree on it. Otherwise it
      becomes a list, with a warning. A batched `BatchEncoding` holds every sample's encoding.
    - A TensorDict becomes a dict if any field is padded, ragged or kept, because it could not index
      or move that field. A tensorclass with a padded or ragged field keeps its class, but has no
      batch axis, and its `to()` does not move that field. An `np.load` archive becomes a dict.
    - With `default=Keep()`, values of unsupported types are kept too. So are attrs classes,
      pydantic models, TensorDicts and `np.load` archives, whole and in a list.

    Arrays become plain tensors:

    - The metadata of a subclass, such as torchvision's `BoundingBoxes`, is lost, so samples that
      differ in box format, image mode or column names raise an error.
    - A PIL image is `[H, W]` or `[H, W, C]`, and a palette image gives its palette indices.
    - Lists of floats become float32, unless all are NumPy float64 numbers. If that changes one by
      more than 0.5, as it does a timestamp, an error asks for a `dtype`.
    - If every sample is `[]`, the dtype is the rule's `dtype`, or int64 by default.

    Args:
        rules: One rule for every array field, or a dict from field names to rules. A rule is a
            `Rule`, a registered name, a `(name, options)` pair, or a function of the list of
            values. Without rules, fields with one axis are padded and the others are stacked.
            A field of integers whose own key is "labels" or ends in "_labels" is padded with
            -100, which losses ignore, unless a rule names it or its `Pad` has another `value`.
        default: The rule for array fields that the dict does not name. It is "stack" unless given,
            and "auto" chooses as `Collate()` does.
        skip_none: Leave out samples that are None. If every sample is None, the batch is None.
        max_bytes: The largest output allowed for one field. A larger one raises `CollateError`.
        options: The rule's options, if `rules` is a registered name: `Collate("pad", dim=-1)`.
    """

    __slots__ = ("_checks_made", "_max_bytes", "_rules", "_skip_none")

    _rules: RuleSet
    _skip_none: bool
    _max_bytes: int
    _checks_made: set[Hashable]

    def __init__(
        self,
        rules: Rules = None,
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
            rules = ruleset.build(rules, options)
        check_choice("skip_none", skip_none, (False, True))
        limit = check_int("max_bytes", max_bytes)
        self._configure(RuleSet.of(rules, default), bool(skip_none), limit)

    def __call__(self, samples: Iterable[Sample]) -> Batch:
        """Return the batch for these samples, or raise `CollateError`."""
        context = Context(as_batch(samples), self._max_bytes, self._warn, self._checks_made)
        try:
            tree = self._walk(context)
            if tree is None:
                return None
            return _assemble(tree)
        except CollateError as error:
            if error in context.faults:
                add_fixes(error, context.faults.pop(error), self._rules, self._options())
            raise

    def to_config(self) -> dict[str, Any]:
        """Return the rules and options as a dict that strict JSON can hold, for `from_config`.

        The config has `version` (1), `fields` (a list of `field`, `rule` and `options`), `default`,
        `skip_none` and `max_bytes`. A value that JSON cannot represent is written as an object with
        one key, which names its type: `tuple`, `float` (`"-inf"`), `complex`, `dtype`, `dict`, or
        `rule` for a rule inside `Each` or `Maybe`.

        Raises `CollateError` if a rule is not registered, or has an option that JSON cannot hold.
        """
        return config.dump(self._rules, self._skip_none, self._max_bytes)

    @classmethod
    def from_config(cls, saved: Mapping[str, Any], /) -> Collate:
        """Return the `Collate` that a dict from `to_config` describes.

        Raises `CollateError` if the dict is malformed, has another format version, or names an
        unknown rule.
        """
        return cls(**config.load(saved))

    def __repr__(self) -> str:
        return self._rules.code(self._options())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Collate) and self._arguments() == other._arguments()

    def __hash__(self) -> int:
        return hash((frozenset(self._rules.named()), self._skip_none, self._max_bytes))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._arguments(),)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("A Collate is immutable. Make a new one.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("A Collate is immutable. Make a new one.")

    def _configure(self, rules: RuleSet, skip_none: bool, max_bytes: int) -> None:
        object.__setattr__(self, "_rules", rules)
        object.__setattr__(self, "_skip_none", skip_none)
        object.__setattr__(self, "_max_bytes", max_bytes)
        object.__setattr__(self, "_checks_made", set())

    @classmethod
    def _of_rule(cls, rule: Rule) -> Collate:
        """`Collate(rule)`, without checking options. Calling a rule makes one for every batch."""
        collate = cls.__new__(cls)
        collate._configure(RuleSet((), rule), False, DEFAULT_MAX_BYTES)
        return collate

    def _walk(self, context: Context) -> Column | None:
        """The tree of a batch's fields and their rules, or None if every sample is skipped."""
        column = Column((), context.samples, context)
        if self._skip_none and type(None) in column.types:
            positions = [i for i, sample in enumerate(column.values) if sample is not None]
            if not positions:
                return None
            kept = [column.values[position] for position in positions]
            column = Column((), kept, context.at_positions(positions))
        elif type(None) in column.types:
            rule = self._rules.own_rule() or self._rules.default
            if not is_optional(rule) and getattr(rule, "none", None) != "empty":
                raise has_none(column)
        return walk(column, *self._rules)

    def _options(self) -> dict[str, Any]:
        """The arguments besides the rules, without those that have their default value."""
        options: dict[str, Any] = {"skip_none": True} if self._skip_none else {}
        if self._max_bytes != DEFAULT_MAX_BYTES:
            options["max_bytes"] = self._max_bytes
        return options

    def _warn(self, text: str, fault: Fault) -> None:
        warn_with_fixes(text, fault, self._rules, self._options())

    def _rounds(self) -> bool:
        return any(rule._rounds() for rule in self._rules.given())

    def _may_draw(self) -> bool:
        return not all(type(rule) in _PLAIN_RULES for rule in self._rules.given())

    def _sample_roundings(self, sample: Sample) -> list[Rounding]:
        roundings = []
        for column in ruled_columns(self, [sample]):
            roundings += column.rule._roundings(column.shapes()[0])
        return roundings

    def _inner_rules(self) -> RuleSet:
        if self._options():
            raise ValueError(
                "skip_none and max_bytes are for the outermost Collate. Give Each or Maybe the "
                "rules alone, and use Each(Maybe(...)) for items that may be None."
            )
        return self._rules

    def _arguments(self, rules: RuleSet | None = None) -> dict[str, Any]:
        rules = rules or self._rules
        return {"rules": rules.named(), "default": rules.default or AUTO, **self._options()}


def _unpickle(arguments: dict[str, Any]) -> Collate:
    return Collate(**arguments)


def as_batch(samples: Any) -> Sequence[Sample]:
    """A list, or a batch from `Columnar` whose samples nobody has looked at."""
    if type(samples) is not list:
        if isinstance(samples, Gathered) and samples.is_untouched:
            return samples
        if isinstance(samples, (Mapping, *TEXTS)) or not isinstance(samples, Iterable):
            raise CollateError(
                f"Collate takes a list of samples, not a {type(samples).__name__}. A DataLoader "
                "with batch_size=None passes each sample by itself: give it a batch_size."
            )
        samples = list(samples)
    if not samples:
        raise CollateError(
            "cannot collate an empty batch: without a sample, its structure is unknown. "
            "Check the batch sampler, and any filter between the dataset and this function."
        )
    if type(samples[0]) is StreamBatch:
        raise CollateError(StreamBatch.BATCHED_AGAIN)
    batch: list[Sample] = samples
    return batch


def _assemble(tree: Column) -> Batch:
    if not in_worker():
        return build(tree)
    batch = build(tree, _apply_and_pack)
    check_sendable(batch, tree.context)
    return batch


def _apply_and_pack(column: Column) -> Any:
    return call_with_context(column, "sending it", sendable, apply_rule(column))


def check_sendable(batch: Batch, context: Context) -> None:
    """Raise if a worker could not send the batch, which would otherwise hang the loader."""
    failure = _failure(batch)
    if failure is None:
        return
    # The fields that were walked into, as opposed to those that a rule was given.
    containers = {path[:-1] for path in context.values if path}
    parts = leaves(batch, lambda path, _: path in containers)
    path, part = next((found for found in parts if _failure(found[1])), ((), None))
    column = Column(path, context.values.get(path, ()), context)
    lines = []
    if isinstance(part, list | tuple) and len(part) == len(column.values):
        failing = [position for position, item in enumerate(part) if _failure(item)]
        lines = column.describe_samples(failing, lambda i: f"has type {type_name(part[i])}")
    raise column.make_error(
        CollateError,
        f"a worker cannot send it to the training loop ({type(failure).__name__}: {failure})",
        lines,
        advice="A batch must pickle and fit in shared memory (/dev/shm). Return plain data from "
        "the dataset, define its classes at the top level of a module, or use num_workers=0.",
    ) from failure


def _failure(value: Any) -> Exception | None:
    try:
        check_picklable(value)
    except Exception as error:
        return error
    return None


def ruled_columns(collate: Collate, samples: Iterable[Sample]) -> list[Column]:
    """The fields of a batch that go to a rule. No rule is run, and nothing warns."""
    tree = collate._walk(Context(as_batch(samples), collate._max_bytes, lambda text, fault: None))
    if tree is None:
        return []
    return list(tree.leaves())


class DryRun(NamedTuple):
    """What collating some samples gave, without the fixes that a message would offer."""

    error: Exception | None = None
    # What the error is about, unless it is about no field.
    failure: Fault | None = None
    warnings: Sequence[Fault] = ()
    batch: Batch = None


def dry_run(collate: Collate, samples: list[Sample]) -> DryRun:
    """Collate an arbitrary set of samples only to see which error and warnings that gives."""
    warned: list[Fault] = []
    context = Context(samples, collate._max_bytes, lambda text, fault: warned.append(fault))
    batch = None
    try:
        as_batch(samples)
        if (tree := collate._walk(context)) is not None:
            for column in tree.leaves():
                if isinstance(column.rule, PackRows):  # fitting the row count is the sampler's job
                    leaf(column, dataclasses.replace(column.rule, rows=None))
            batch = _assemble(tree)
    except CollateError as error:
        return DryRun(error, context.faults.pop(error, None), warned)
    return DryRun(warnings=warned, batch=batch)


def with_explicit_shapes(collate: Collate, samples: list[Sample]) -> Collate:
    """`collate`, with these samples' shapes and dtypes wherever an empty batch needs them."""
    changes = {}
    for column in ruled_columns(collate, samples):
        rule, path = column.rule, column.path
        may_be_empty = isinstance(rule, NestingRule) or getattr(rule, "none", None) == "empty"
        if may_be_empty and not knows_structure(rule):
            changes[path] = infer_rules.with_explicit_shapes(rule, column.values, not path, path)
    if not changes:
        return collate
    return Collate(**collate._arguments(collate._rules.replaced(changes, samples)))
