"""`Collate`: the function that a DataLoader calls."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from padcollate._util.checks import check_choice, check_int
from padcollate._util.explanation import Advice, Offer
from padcollate._util.formatting import call_code, is_pasteable
from padcollate.collate import config
from padcollate.collate.build import assemble
from padcollate.collate.field_tree import Branch, Leaf, leaves_of, walk
from padcollate.collate.fixes import infer_rules
from padcollate.collate.fixes.code_advisor import CodeAdvisor
from padcollate.collate.fixes.trial import Recorder
from padcollate.collate.nesting_rule import NestingRule, knows_structure
from padcollate.collate.ruleset import HasRules, Rules, RuleSet, RuleSpec, build, is_optional
from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.column import Column
from padcollate.fields.context import DEFAULT_MAX_BYTES, Advisor, Context, Remedy
from padcollate.registry import AUTO
from padcollate.rules import ArrayRule, PackRows, Rule
from padcollate.rules.rounding import Rounding
from padcollate.structure.gathered import Gathered
from padcollate.structure.kinds import CONTAINERS, TEXTS, Batch, Kind, Sample, StreamBatch, kind_of


class Collate(HasRules):
    """A `collate_fn` that batches samples with a rule for each field.

    >>> batch = Collate()([{"tokens": [5, 6], "label": 1}, {"tokens": [7], "label": 0}])
    >>> batch["tokens"].lengths, batch["label"]
    (tensor([2, 1]), tensor([1, 0]))

    Call it on a list of samples. It returns a batch with the same structure as a sample, or raises
    a `CollateError` that names the field, the sample and a fix. A `Collate` is immutable and can be
    pickled.

    A nested field is named by a dotted string or a tuple. If a sample has a key that itself
    contains the dot, that key is used. A key that is not a string, such as an Enum member, can also
    be named by its `str`. A named field's rule receives its whole value, even a dict or a list.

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
      more than 0.5, as it does a timestamp, a warning suggests `dtype=torch.float64`.
    - If every sample is `[]`, the dtype is the rule's `dtype`, or int64 by default.

    Args:
        rules: One rule for every array field, or a dict from field names to rules. A rule is a
            `Rule`, a registered name, a `(name, options)` pair, or a function of the list of
            values. Without rules, fields with one axis are padded and the others are stacked.
        default: The rule for array fields that the dict does not name. It is "stack" unless given,
            and "auto" chooses as `Collate()` does.
        skip_none: Leave out samples that are None. If every sample is None, the batch is None.
        max_bytes: The largest output allowed for one field. A larger one raises `CollateError`.
        options: The rule's options, if `rules` is a registered name: `Collate("pad", dim=-1)`.
    """

    __slots__ = ("_advisor", "_max_bytes", "_rules", "_skip_none")

    _advisor: CodeAdvisor
    _rules: RuleSet
    _skip_none: bool
    _max_bytes: int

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
            rules = build(rules, options)
        object.__setattr__(self, "_rules", RuleSet.of(rules, default))
        check_choice("skip_none", skip_none, (False, True))
        object.__setattr__(self, "_skip_none", bool(skip_none))
        object.__setattr__(self, "_max_bytes", check_int("max_bytes", max_bytes))
        code = functools.partial(collate_code, skip_none=self._skip_none, max_bytes=self._max_bytes)
        object.__setattr__(self, "_advisor", CodeAdvisor(self._rules, code))

    def __call__(self, samples: Iterable[Sample]) -> Batch:
        """Return the batch for these samples, or raise `CollateError`."""
        tree = walk_samples(self, samples)
        return None if tree is None else assemble(tree)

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
        return collate_code(self._rules, self._skip_none, self._max_bytes)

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

    def _rounds(self) -> bool:
        rules = (*self._rules.named().values(), self._rules.default)
        return any(rule is not None and rule._rounds() for rule in rules)

    def _sample_roundings(self, sample: Sample) -> list[Rounding]:
        tree = walk_samples(self, [sample])
        leaves = leaves_of(tree) if tree else ()
        return [found for leaf in leaves for found in leaf.rule._roundings(leaf.column.shapes()[0])]

    def _inner_rules(self) -> RuleSet:
        if self._skip_none or self._max_bytes != DEFAULT_MAX_BYTES:
            raise ValueError(
                "skip_none and max_bytes are for the outermost Collate. Give Each or Maybe the "
                "rules alone, and use Each(Maybe(...)) for items that may be None."
            )
        return self._rules

    def _arguments(self, rules: RuleSet | None = None) -> dict[str, Any]:
        rules = rules or self._rules
        return {
            "rules": rules.named(),
            "default": rules.default or AUTO,
            "skip_none": self._skip_none,
            "max_bytes": self._max_bytes,
        }


def _unpickle(arguments: dict[str, Any]) -> Collate:
    return Collate(**arguments)


def collate_code(
    rules: RuleSet, skip_none: bool = False, max_bytes: int = DEFAULT_MAX_BYTES
) -> str:
    options: dict[str, Any] = {"skip_none": True} if skip_none else {}
    if max_bytes != DEFAULT_MAX_BYTES:
        options["max_bytes"] = max_bytes
    return call_code("Collate", options, *rules.arguments())


def walk_samples(
    collate: Collate, samples: Iterable[Sample], advisor: Advisor | None = None
) -> Leaf | Branch | None:
    """The fields of a batch and their rules, or None if every sample is skipped."""
    given, rules = as_batch(samples), collate._rules
    context = Context.start(given, collate._max_bytes, advisor or collate._advisor)
    column = Column((), given, context)
    if type(None) in column.types:
        positions = [position for position, sample in enumerate(given) if sample is not None]
        kept = [given[position] for position in positions]
        if collate._skip_none:
            if not kept:
                return None
            column = Column((), kept, context.at_positions(positions))
        elif not _takes_none(rules, kept):
            raise none_sample(column, collate_code(rules, True, collate._max_bytes))
    return walk(column, rules.routes, rules.default)


def dry_run(collate: Collate, samples: list[Sample], advisor: Advisor) -> None:
    """Collate an arbitrary set of samples only to see which errors that raises."""
    tree = walk_samples(collate, samples, advisor)
    if tree is None:
        return
    for leaf in leaves_of(tree):
        if isinstance(leaf.rule, PackRows):  # fitting the row count is the sampler's job
            leaf.rule = dataclasses.replace(leaf.rule, rows=None)
    assemble(tree)


def with_explicit_shapes(collate: Collate, samples: list[Sample]) -> Collate:
    """`collate`, with these samples' shapes and dtypes wherever an empty batch needs them."""
    tree = walk_samples(collate, samples, Recorder())
    changes = {
        leaf.column.path: infer_rules.with_explicit_shapes(
            leaf.rule, leaf.column.values, not leaf.column.path
        )
        for leaf in (leaves_of(tree) if tree else ())
        if _needs_structure(leaf.rule) and not knows_structure(leaf.rule)
    }
    if not changes:
        return collate
    return Collate(**collate._arguments(collate._rules.replaced(changes, samples)))


def _needs_structure(rule: Rule) -> bool:
    return isinstance(rule, NestingRule) or (isinstance(rule, ArrayRule) and rule.none == "empty")


def _takes_none(rules: RuleSet, others: list[Any]) -> bool:
    """Whether the samples are single values whose rule accepts None."""
    named = rules.named().get(())
    rule = named or (None if rules.routes else rules.default)
    kinds = {kind_of(sample, root=True) for sample in others}
    if is_optional(rule):
        return named is not None or kinds.isdisjoint(CONTAINERS)
    empties = isinstance(rule, ArrayRule) and rule.none == "empty"
    return empties and kinds <= {Kind.NUMERIC, Kind.EMPTY_LIST}


def none_sample(column: Column, skipping: str) -> CollateError:
    """`skipping` is the code of a `Collate` that leaves such samples out."""
    nones = [position for position, sample in enumerate(column.values) if sample is None]
    advice: Advice = Offer("To leave such samples out", skipping)
    if not is_pasteable(skipping):
        advice = "To leave such samples out, give the Collate skip_none=True."
    lines = column.describe_samples(nones)
    return column.make_error(
        StructureMismatchError, "a sample is None", lines, Remedy.SCAN, advice=advice
    )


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
