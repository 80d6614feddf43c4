"""`assert_rule_laws`: property tests for a rule."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from itertools import permutations
from typing import Any

import torch
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy
from torch import Tensor

from padcollate.collate import Collate, Each, Rule
from padcollate.collate.rules.base import alters_values
from padcollate.collate.rules.nesting import NestingRule, inner_rules
from padcollate.collate.ruleset import RuleSpec, resolve
from padcollate.errors import CollateError
from padcollate.memory.allocate import poisoned
from padcollate.results import ListBatch, MaybeBatch
from padcollate.results.nested import RESULTS
from padcollate.structure import walk
from padcollate.structure.walk import FieldPath
from padcollate.testing import strategies
from padcollate.testing.compare import (
    Broken,
    alike,
    as_array,
    check_unbinds,
    digest,
    gives_back,
    holds_padded,
    leaves,
    pickled_copy,
    unbind,
)
from padcollate.testing.strategies import arrays, filled, find_failing, shrunk

_PATTERNS = [(None,), (None, 3), (2, None), (2, None, None), (2, None, 3), (None, None), (4,)]
_REFUSED = object()
# For each repeated run: the byte to fill new memory with, and what a different result means.
_REPEATS = (
    (0x11, "a pickled copy, or a second call, gives another result"),
    (0x77, "it leaves part of what field.allocate gave it unwritten"),
)


def assert_rule_laws(
    rule: RuleSpec,
    *,
    batches: SearchStrategy[list[Any]] | None = None,
    examples: int = 50,
    round_trip: bool = True,
    seed: int = 0,
) -> None:
    """Assert that a rule behaves as `Collate` expects, on randomly generated batches.

    >>> assert_rule_laws("ragged", examples=10)

    A rule may reject a batch with `field.error`. Otherwise it must not crash, modify its input or
    share memory with it, leave allocated memory unwritten, let sizes decide the structure of its
    output, or let a sample's result depend on the other samples. It must be picklable, and give the
    same result on every call. On failure it raises an `AssertionError` that shows a minimal batch.

    Args:
        rule: A `Rule`, a registered name, or a function of the list of values.
        batches: A Hypothesis strategy for lists of one field's values. By default, several kinds of
            array are tried, and the first that the rule accepts is used. For `Each` they are put in
            lists, and for `Maybe` they are mixed with None.
        examples: The number of batches to try.
        round_trip: Also check that an output that can be unbound gives back the input. Pass False
            if the rule is meant to change the values.
        seed: The seed for the random batches.
    """
    __tracebackhide__ = True
    resolved = resolve(rule)
    twin = pickled_copy(repr(resolved), resolved)
    if batches is None:
        batches = _default_batches(resolved)
    breaches: dict[bytes, Broken] = {}
    accepted = False

    # Remembered, so that a random rule gives one answer for each batch.
    def fails(values: list[Any]) -> bool:
        nonlocal accepted
        key = digest(values)
        if key not in breaches:
            try:
                accepted |= _check_laws(resolved, twin, copy.deepcopy(values), round_trip)
            except Broken as breach:
                breaches[key] = breach
        return key in breaches

    failing = find_failing(batches, fails, examples, seed)
    if failing is not None:
        failing = shrunk(failing, fails)
        breach = breaches[digest(failing)]
        raise AssertionError(
            f"{resolved!r} fails a check: {breach}.\nValues: {failing!r}"
        ) from breach
    if not accepted:
        raise AssertionError(
            f"{resolved!r} refused every batch. Pass batches= with values it takes."
        )


def _check_laws(rule: Rule, twin: Rule, values: list[Any], round_trip: bool) -> bool:
    """Raise `Broken` for a breach, or say whether the rule took the batch. `twin` is its copy."""
    before = digest(values)
    with poisoned(0x11):
        output = _apply(rule, values)
    if digest(values) != before:
        raise Broken("it changes its input")
    if output is _REFUSED:
        return False
    _check_aliasing(output, values)
    for byte, breach in _REPEATS:
        with poisoned(byte):
            if not alike(output, _apply(twin, copy.deepcopy(values))):
                raise Broken(breach)
    if not alike(output, pickled_copy("its output", output)):
        raise Broken("its output changes when it is pickled")
    if hasattr(type(output), "with_data"):
        _check_with_data(output)
    if round_trip and isinstance(output, RESULTS) and not alters_values(rule):
        check_unbinds(output, values, "its output")
    _check_against_singles(output, [_apply(rule, [value]) for value in values], values)
    return True


def _check_with_data(output: Any) -> None:
    """A model's output with the same axes must unbind as the batch does."""
    try:
        is_same = alike(output.with_data(output[0].clone()).unbind(), output.unbind())
    except CollateError as error:
        raise Broken(f"its lengths do not fit its data ({error})") from error
    if not is_same:
        raise Broken("with_data of its own data gives other samples")


def _check_against_singles(output: Any, singles: list[Any], values: list[Any]) -> None:
    """`singles` are the outputs for each value alone."""
    mixed = _mixes_dtypes(values)
    is_rowwise = all(isinstance(one, Tensor) and one.shape[:1] == (1,) for one in singles)
    if is_rowwise and isinstance(output, Tensor) and output.shape[:1] not in ((1,), (len(values),)):
        raise Broken(f"it gives a row for each sample alone, but {len(output)} for this batch")
    for position, alone in enumerate(singles):
        if alone is _REFUSED:
            continue
        if _structure(alone, mixed) != _structure(output, mixed):
            raise Broken(
                f"sizes decide its output's structure: {_structure(output, mixed)} for this "
                f"batch, and {_structure(alone, mixed)} for position {position} alone"
            )
        own = dict(walk.leaves(alone, _holds_parts))
        parts = walk.leaves(output, _holds_parts)
        if not all(_is_independent(part, own[path], position, len(values)) for path, part in parts):
            raise Broken(f"the result for position {position} depends on its neighbours")


def _apply(rule: Rule, values: list[Any]) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "In field 'field")
            return Collate({"field": rule})([{"field": value} for value in values])["field"]
    except CollateError as error:
        cause = error.__cause__
        if cause is None or isinstance(cause, CollateError):
            return _REFUSED
        raise Broken(
            f"it crashes with {type(cause).__name__}: {cause}. "
            "For input that it cannot take, raise field.error(...)"
        ) from cause


def _default_batches(rule: Rule) -> SearchStrategy[list[Any]]:
    if isinstance(rule, NestingRule):
        return strategies.batches(_values_for(rule))
    usual, other = _accepted(rule)
    return strategies.batches(usual) | strategies.batches(usual | other)


def _accepted(rule: Rule | None) -> tuple[SearchStrategy[Any], SearchStrategy[Any]]:
    """The first kind of value that a rule takes: strategies for a usual one and an odd one."""

    def takes(probe: list[Any]) -> bool:
        with contextlib.suppress(Broken):
            return rule is None or _apply(rule, probe) is not _REFUSED
        return False

    shape = getattr(rule, "shape", None)
    for pattern in [shape] if isinstance(shape, tuple) else _PATTERNS:
        shapes = [[length if size is None else size for size in pattern] for length in (2, 1)]
        for dtype, other in permutations([torch.float32, torch.int64]):
            if takes([filled(sizes, dtype, 0) for sizes in shapes]):
                return arrays(pattern, dtype=dtype), arrays(pattern, dtype=other)
    usual: SearchStrategy[Any] = arrays()
    if takes([torch.ones(6).to_sparse()]):
        usual = arrays((6,)).map(lambda row: row.relu().to_sparse())
    elif takes(["ab", "c"]):
        usual = st.text(max_size=6)
    return usual, usual


def _values_for(rule: Rule | None) -> SearchStrategy[Any]:
    if not isinstance(rule, NestingRule):
        return _accepted(rule)[0]
    routes, default = inner_rules(rule)
    fields = {route.literal_path(): _values_for(route.rule) for route in routes}
    inner = st.fixed_dictionaries(fields).map(_nested) if routes else _values_for(default)
    if isinstance(rule, Each):
        return st.lists(inner, max_size=4)
    return st.none() | inner


def _nested(fields: dict[FieldPath, Any]) -> Any:
    if () in fields:
        return fields[()]
    keys = dict.fromkeys(path[0] for path in fields)
    return {k: _nested({p[1:]: v for p, v in fields.items() if p[0] == k}) for k in keys}


def _mixes_dtypes(values: list[Any]) -> bool:
    """Among the values themselves, or among the items of their lists."""
    outer = {getattr(value, "dtype", None) for value in values if value is not None}
    inner = {getattr(leaf, "dtype", None) for _, leaf in leaves(values)} - {None}
    return len(outer) > 1 or len(inner) > 1


def _tensors(value: Any) -> Iterator[Tensor]:
    for _, leaf in leaves(value):
        if isinstance(leaf, RESULTS):
            yield from _tensors(tuple(leaf))
        elif isinstance(leaf, Tensor) and leaf.layout is torch.strided and leaf.numel():
            yield leaf


def _check_aliasing(output: Any, values: list[Any]) -> None:
    # Values that are kept as they are share their memory by design.
    parts = walk.leaves(output, lambda _, value: isinstance(value, tuple | dict))
    kept = set(map(id, _tensors([part for _, part in parts if isinstance(part, list)])))
    inputs = {t.untyped_storage().data_ptr() for t in _tensors(values) if id(t) not in kept}
    if any(tensor.untyped_storage().data_ptr() in inputs for tensor in _tensors(output)):
        raise Broken("its output shares memory with its input")


def _structure(value: Any, mixed: bool) -> str:
    if isinstance(value, Tensor):
        return f"{value.ndim}-axis tensor" + ("" if mixed else f" of {value.dtype}")
    if isinstance(value, tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return f"{type(value).__name__}({', '.join(_structure(part, mixed) for part in parts)})"
    return type(value).__name__


def _holds_parts(path: FieldPath, value: Any) -> bool:
    return isinstance(value, tuple | dict) and not isinstance(value, RESULTS)


def _is_independent(part: Any, alone: Any, position: int, count: int) -> bool:
    """Whether a sample's entry in one part of the output is as it is alone, if it has an entry."""
    if isinstance(part, RESULTS):
        pieces, own = unbind(part), unbind(alone)
        if len(pieces) != count or len(own) != 1:
            return False
        if isinstance(part, ListBatch | MaybeBatch):
            return gives_back(part, pieces[position], own[0])
        return pieces[position].shape == own[0].shape and holds_padded(pieces[position], own[0])
    if isinstance(part, list) and len(alone) == 1:
        return len(part) == count and alike([part[position]], alone)
    return _row_is_independent(part, alone, position, count)


def _row_is_independent(part: Any, alone: Any, position: int, count: int) -> bool:
    has_rows = isinstance(part, Tensor) and (part.shape[:1], alone.shape[:1]) == ((count,), (1,))
    if has_rows and (rows := as_array(part)) is not None and (row := as_array(alone)) is not None:
        return holds_padded(rows[position], row[0])
    return True
