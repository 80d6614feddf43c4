"""`assert_rule_laws`."""

import copy
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy
from torch import Tensor

from padcollate.collate import Collate
from padcollate.collate.specs import RuleSpec, resolve
from padcollate.errors import CollateError
from padcollate.rules import Rule
from padcollate.testing import strategies
from padcollate.testing.compare import (
    UNBINDABLE,
    alike,
    as_array,
    digest,
    holds_padded,
    leaves,
    unbind,
)
from padcollate.testing.round_trip import Broken, check_unbinds
from padcollate.testing.search import find_failing, shrunk

_PATTERNS = [(None,), (None, 3), (2, None), (2, None, None), (2, None, 3), (None, None), (4,)]
_REFUSED = object()


def assert_rule_laws(
    rule: RuleSpec,
    *,
    batches: SearchStrategy[list[Any]] | None = None,
    examples: int = 50,
    round_trip: bool = True,
    seed: int = 0,
) -> None:
    """Assert that a rule keeps padcollate's promises.

    >>> assert_rule_laws("ragged", examples=10)

    A rule may refuse a batch with `field.error`. Otherwise it must not crash, change or alias its
    input, let sizes decide its output's structure, or let a sample's result depend on its
    neighbours. It must pickle, repeat itself, and unbind to its input if its output can unbind.

    `batches` draws one field's values. By default they are the first kind of array it accepts.
    """
    __tracebackhide__ = True
    resolved = resolve(rule)
    try:
        twin = pickle.loads(pickle.dumps(resolved))
    except Exception as error:
        raise AssertionError(
            f"{resolved!r} does not pickle, so spawned workers cannot use it: {error}"
        ) from error
    laws = _Laws(resolved, twin, round_trip and not resolved._alters())
    drawn = laws.default_batches() if batches is None else batches
    failing = find_failing(drawn, laws.fails, examples, seed)
    if failing is not None:
        failing = shrunk(failing, laws.fails)
        breach = laws.breaches[digest(failing)]
        raise AssertionError(
            f"{resolved!r} breaks a law: {breach}.\nValues: {failing!r}"
        ) from breach
    if not laws.accepted:
        raise AssertionError(
            f"{resolved!r} refused every batch. Pass batches= with values it takes."
        )


class _Laws:
    def __init__(self, rule: Rule, twin: Rule, round_trip: bool) -> None:
        self._rule, self._twin, self._round_trip = rule, twin, round_trip
        self.accepted = False
        self.breaches: dict[bytes, Broken] = {}

    def fails(self, values: list[Any]) -> bool:
        key = digest(values)
        if key not in self.breaches:
            try:
                self._check(copy.deepcopy(values))
            except Broken as breach:
                self.breaches[key] = breach
        return key in self.breaches

    def default_batches(self) -> SearchStrategy[list[Any]]:
        for probe, strategy in _families(getattr(self._rule, "shape", None)):
            try:
                if _apply(self._rule, probe) is not _REFUSED:
                    return strategy
            except Broken:
                continue
        return strategies.batches(strategies.arrays())

    def _check(self, values: list[Any]) -> None:
        before = copy.deepcopy(values)
        output = _apply(self._rule, values)
        if digest(values) != digest(before):
            raise Broken("it changes its input")
        if output is _REFUSED:
            return
        self.accepted = True
        _check_aliasing(output, values)
        if not alike(output, _apply(self._twin, copy.deepcopy(values))):
            raise Broken("a pickled copy, or a second call, gives another result")
        try:
            sent = pickle.loads(pickle.dumps(output))
        except Exception as error:
            raise Broken(f"its output does not pickle ({error})") from error
        if not alike(output, sent):
            raise Broken("its output changes when it is pickled")
        if self._round_trip and isinstance(output, UNBINDABLE):
            check_unbinds(output, values, "its output")
        mixed = len({getattr(value, "dtype", None) for value in values}) > 1
        singles = [_apply(self._rule, [value]) for value in values]
        rowwise = all(isinstance(one, Tensor) and one.shape[:1] == (1,) for one in singles)
        if (
            rowwise
            and isinstance(output, Tensor)
            and output.shape[:1] not in ((1,), (len(values),))
        ):
            raise Broken(f"it gives a row for each sample alone, but {len(output)} for this batch")
        for position, alone in enumerate(singles):
            if alone is _REFUSED:
                continue
            if _structure(alone, mixed) != _structure(output, mixed):
                raise Broken(
                    f"sizes decide its output's structure: {_structure(output, mixed)} for this "
                    f"batch, and {_structure(alone, mixed)} for position {position} alone"
                )
            if not _independent(output, alone, position, len(values)):
                raise Broken(f"the result for position {position} depends on its neighbours")


def _apply(rule: Rule, values: list[Any]) -> Any:
    try:
        return Collate({"field": rule})([{"field": value} for value in values])["field"]
    except CollateError as error:
        cause = error.__cause__
        if cause is None or isinstance(cause, CollateError):
            return _REFUSED
        raise Broken(
            f"it crashes with {type(cause).__name__}: {cause}. Refuse with field.error instead"
        ) from cause


def _families(shape: Any) -> Iterator[tuple[list[Any], SearchStrategy[list[Any]]]]:
    """Kinds of field to try, each as a typical batch and a strategy."""
    for pattern in [shape] if isinstance(shape, tuple) else _PATTERNS:
        for dtype, other in ((torch.float32, torch.int64), (torch.int64, torch.float32)):
            shapes = [[length if size is None else size for size in pattern] for length in (2, 1)]
            usual = strategies.arrays(pattern, dtype=dtype)
            mixed = usual | strategies.arrays(pattern, dtype=other)
            yield (
                [strategies.filled(sizes, dtype, 0) for sizes in shapes],
                st.one_of(strategies.batches(usual), strategies.batches(mixed)),
            )
    rows = strategies.arrays((6,)).map(lambda row: row.relu().to_sparse())
    yield [torch.ones(6).to_sparse()], strategies.batches(rows)
    yield ["ab", "c"], strategies.batches(st.text(max_size=6))


def _tensors(value: Any) -> Iterator[Tensor]:
    for _, leaf in leaves(value):
        for part in leaf if isinstance(leaf, UNBINDABLE) else [leaf]:
            if isinstance(part, Tensor) and part.layout is torch.strided and part.numel():
                yield part


def _check_aliasing(output: Any, values: list[Any]) -> None:
    if isinstance(output, list) and all(a is b for a, b in zip(output, values)):
        return  # kept as they are, by design
    inputs = {tensor.untyped_storage().data_ptr() for tensor in _tensors(values)}
    if any(tensor.untyped_storage().data_ptr() in inputs for tensor in _tensors(output)):
        raise Broken("its output shares memory with its input")


def _structure(value: Any, mixed: bool) -> str:
    if isinstance(value, Tensor):
        return f"{value.ndim}-axis tensor" + ("" if mixed else f" of {value.dtype}")
    if isinstance(value, tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return f"{type(value).__name__}({', '.join(_structure(part, mixed) for part in parts)})"
    return type(value).__name__


def _independent(output: Any, alone: Any, position: int, count: int) -> bool:
    """Compares every part of the output that has one entry per sample."""
    if isinstance(output, UNBINDABLE):
        pieces, own = unbind(output), unbind(alone)
        if len(pieces) != count or len(own) != 1:
            return False
        return pieces[position].shape == own[0].shape and holds_padded(pieces[position], own[0])
    if isinstance(output, dict):
        return all(_independent(output[key], alone[key], position, count) for key in output)
    if isinstance(output, tuple):
        return all(_independent(*pair, position, count) for pair in zip(output, alone))
    if isinstance(output, list) and len(alone) == 1:
        return len(output) == count and alike([output[position]], alone)
    if isinstance(output, Tensor) and alone.shape[:1] == (1,) and output.shape[:1] == (count,):
        rows, row = as_array(output), as_array(alone)
        return rows is None or row is None or holds_padded(rows[position], row[0])
    return True
