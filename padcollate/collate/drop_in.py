"""`default_collate`: torch's results wherever those are correct, and clear errors elsewhere."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate._compat import torch_private
from padcollate._compat.torch_private import COLLATE_FUNCTIONS, torchs_collate
from padcollate.collate.collator import as_batch, check_sendable
from padcollate.collate.field_tree import (
    call_with_context,
    carry_attributes,
    different_types,
    no_rule,
    split,
    too_deep,
)
from padcollate.collate.fixes import add_fixes
from padcollate.collate.routing import Route, name_for
from padcollate.collate.rules.dense import Stack
from padcollate.collate.ruleset import RuleSet, resolve
from padcollate.errors import (
    CollateError,
    DtypeMismatchError,
    Explanation,
    NoRoomError,
    Offer,
    also,
)
from padcollate.fields.column import Column, Context, Fault
from padcollate.fields.convert import has_none
from padcollate.fields.field import field_of, validate_arrays
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import sendable
from padcollate.results.nested import as_fields
from padcollate.structure.containers import container_of, is_tensordict
from padcollate.structure.gathered import Gathered
from padcollate.structure.kinds import (
    MAX_DEPTH,
    NUMBERS,
    SPARSE_LAYOUTS,
    Batch,
    Kind,
    is_sparse,
    kind_of,
)
from padcollate.structure.walk import FieldPath, in_sample, leaves, loose_columns

_STACKED = (Tensor, int, float)
_PLAIN = (tuple, list)

Functions = dict[Any, Callable[..., Any]]


def default_collate(batch: Any) -> Batch:
    """A drop-in replacement for torch's `default_collate`, whose errors name the sample and a fix.

    >>> default_collate([([1, 2], "a"), ([3, 4], "b")])
    [[tensor([1, 3]), tensor([2, 4])], ('a', 'b')]

    It returns the same containers, types, dtypes and values as torch's function. Like torch's, it
    transposes lists, keeps tensor subclasses, batches TensorDicts and uses your entries in
    `default_collate_fn_map`.

    Where torch's would crash, it raises a `CollateError` that is also of the built-in type that
    torch raises, so an existing `except` clause still catches it. To learn that type, torch's
    function is run on stand-ins for the failing batch, so your entries in `default_collate_fn_map`
    run once more.

    It also raises `CollateError` where torch's would silently:

    - drop a key that the first sample lacks, or the extra items of a sample that is longer than the
      first sample's named tuple;
    - cast one tensor to another's dtype, or round a number to the dtype of the other samples;
    - drop the mask of a masked array, split a string into characters because the other samples hold
      lists, or stack bounding boxes of different formats.

    There are three other differences. If an attribute of a dict subclass differs between samples,
    it becomes a list, whereas torch keeps the first sample's value. An output of up to 512 KiB
    arrives from a worker as a copy, so its `is_shared()` is False. And one field's output is
    limited to 8 GiB.
    """
    try:
        return _collate_batch(batch)
    except CollateError as error:
        if isinstance(error, NoRoomError):  # as torch does when it cannot allocate
            kind = also(CollateError, RuntimeError)
        else:
            kind = also(type(error), _error_type_in_torch(batch) or CollateError)
        if kind is type(error):
            raise
        retyped = Explanation.of(error).as_error(kind)
        raise retyped.with_traceback(error.__traceback__) from error.__cause__


def _collate_batch(batch: Any) -> Any:
    if not isinstance(batch, (list, tuple, Gathered)) and (
        function := torch_private.registered_collate(batch)
    ):
        return function(batch, collate_fn_map=torch_private.COLLATE_FUNCTIONS)  # already batched
    samples = as_batch(batch)
    context = Context(samples)
    outbound = in_worker()
    try:
        result = _collate(Column((), batch if type(batch) is tuple else samples, context), outbound)
        if outbound:
            check_sendable(result, context)
    except CollateError as error:
        if error in context.faults:
            _offer_collate(error, context.faults.pop(error))
        raise
    return result


def _as_rule(column: Column) -> Any:
    """Run `default_collate` as the rule of a field. Any fix goes on that whole field."""
    context = dataclasses.replace(column.context, values={}, rules={})
    values = column.values if isinstance(column.values, Gathered) else list(column.values)
    try:
        return _collate(Column(column.path, values, context), False)
    except CollateError as error:
        if error in context.faults:
            context.faults[error] = Fault(column, infer=True)
        raise


vars(default_collate)["_on_column"] = _as_rule


def _collate(column: Column, outbound: bool) -> Any:
    first = column.examples[0]
    function = torch_private.collate_function(first)
    if column.examples is not column.values and not _takes_as_gathered(column, function):
        return _collate(Column(column.path, list(column.values), column.context), outbound)
    column.context.values[column.path] = column.values
    if function is None:
        return _container(column, outbound)
    if not torch_private.is_torchs_own(function):
        result = _by_registered(column, function)
    elif isinstance(first, str | bytes):
        result = _texts(column)
    elif column.gathered is not None or _are_stackable(column):
        result = _stack(column)
    elif type(None) in column.types:
        raise has_none(column)
    elif isinstance(first, Tensor):
        result = _tensors(column)
    elif isinstance(first, np.ndarray):
        return _collate(_as_tensors(column), outbound)
    else:
        result = _numbers(column, function)
    if outbound:
        return call_with_context(column, "sending it", sendable, result)
    return result


def _texts(column: Column) -> Sequence[Any]:
    # Inside `Each` and `Maybe` a list means one entry for each value, and a tuple means fields.
    if column.context.outer:
        return list(column.values)
    return column.values


def _takes_as_gathered(column: Column, function: Callable[..., Any] | None) -> bool:
    """A registered function needs the values themselves. So do lists, which are transposed."""
    if function is None:
        return column.gathered is None
    return torch_private.is_torchs_own(function)


def _are_stackable(column: Column) -> bool:
    first = column.values[0]
    is_sparse_tensor = type(first) is Tensor and first.layout in SPARSE_LAYOUTS
    return len(column.types) == 1 and type(first) in _STACKED and not is_sparse_tensor


def _by_registered(column: Column, function: Callable[..., Any]) -> Any:
    if all(map(is_tensordict, column.values)):
        _require_dtypes(column)
    name = f"{getattr(function, '__name__', 'a function')} in default_collate_fn_map"
    functions = torch_private.COLLATE_FUNCTIONS
    return call_with_context(
        column, name, lambda: function(column.values, collate_fn_map=functions)
    )


def _require_dtypes(column: Column) -> None:
    """A TensorDict's own function would cast its tensors to one dtype."""
    for key, values in loose_columns(column.values).items():
        inner = Column((*column.path, key), values, column.context)
        if all(map(is_tensordict, values)):
            _require_dtypes(inner)
        elif inner.types == {Tensor} and len({value.dtype for value in values}) > 1:
            validate_arrays(inner)


def _stack(column: Column) -> Any:
    if getattr(column.examples[0], "is_quantized", False):
        return call_with_context(column, "torch.stack", torch.stack, column.values)
    return call_with_context(column, "stacking", field_of(column).stack)


def _tensors(column: Column) -> Any:
    if not all(isinstance(value, Tensor) for value in column.values):
        raise different_types(column, [isinstance(value, Tensor) for value in column.values])
    if is_sparse(column.values[0]):
        reason, fixes = "torch does not batch sparse tensors", {"To stack them": Stack()}
        raise column.make_error(CollateError, reason, fixes=fixes)
    validate_arrays(column).require_equal(())
    # A subclass decides for itself what stacking gives.
    return call_with_context(column, "torch.stack", torch.stack, column.values)


def _as_tensors(column: Column) -> Column:
    tensors = []
    for position, value in enumerate(column.values):
        try:
            if np.ma.is_masked(value):
                raise TypeError("its mask would be lost")
            tensors.append(torch.as_tensor(value))
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            lines = column.describe_samples([position])
            reason, fixes = f"torch cannot read an array: {error}", {"To read it": Stack()}
            raise column.make_error(CollateError, reason, lines, fixes=fixes, infer=True) from None
    return Column(column.path, tensors, column.context)


def _numbers(column: Column, function: Callable[..., Any]) -> Any:
    """Numbers of several types take the dtype that torch gives them, if that holds them."""
    values = column.values
    try:
        if any(map(np.ma.isMaskedArray, values)):
            raise TypeError("a mask would be lost")
        result = function(values)
        pairs = list(zip(values, result.tolist(), strict=True))
        odd = [] if len(column.types) == 1 else [i for i, p in enumerate(pairs) if _changed(*p)]
    except (TypeError, ValueError, RuntimeError, OverflowError, KeyError) as error:
        kinds = [isinstance(value, NUMBERS) for value in values]
        if not all(kinds) and any(kinds):
            raise different_types(column, kinds) from error
        reason, fixes = f"torch cannot read these numbers: {error}", {"To read them": Stack()}
        raise column.make_error(CollateError, reason, fixes=fixes, infer=True) from error
    if odd:
        raise column.make_error(
            DtypeMismatchError,
            f"the numbers have several types, and {result.dtype} would change some",
            column.describe_samples(odd, lambda i: f"has {values[i]!r}"),
            infer=True,
            fixes={"To keep every value": Stack()},
        )
    return result


def _changed(given: Any, got: Any) -> bool:
    """Whether a number has moved by more than the rounding of a Python float."""
    number = given.item() if hasattr(given, "item") else given
    if number == got or (number != number and got != got):
        return False
    return type(given) not in (float, complex) or not abs(number - got) <= 0.5


def _container(column: Column, outbound: bool) -> Any:
    first = column.examples[0]
    _check_containers(column)
    keys, values = split(column, container_of(first))
    parts = [
        _collate(Column((*column.path, key), child, column.context), outbound)
        for key, child in zip(keys, values)
    ]
    if type(first) in _PLAIN and not column.context.outer:
        return parts
    is_mapping = isinstance(first, Mapping)
    if column.context.outer and not is_mapping and not hasattr(first, "_fields"):
        return as_fields(*parts)
    return call_with_context(
        column, "rebuilding it", _mapping if is_mapping else _sequence, column, keys, parts
    )


def _check_containers(column: Column) -> None:
    first = column.examples[0]
    if type(None) in column.types:
        raise has_none(column)
    if not isinstance(first, (*_PLAIN, dict, Mapping, Sequence)):  # the first three are quicker
        if kind_of(first) is Kind.DATACLASS:
            reason = f"torch does not batch a {type(first).__name__}"
            raise column.make_error(
                CollateError, reason, advice=Offer("To batch it", "Collate(Stack())")
            )
        raise no_rule(column)
    if len(column.types) > 1:
        traits = [_reading(value, first) for value in column.values]
        if len(set(traits)) > 1:
            raise different_types(column, traits)
    if len(column.path) >= MAX_DEPTH:
        raise too_deep(column)


def _reading(value: Any, first: Any) -> Any:
    """A trait that is equal for all values that can be split into fields as `first` is."""
    if isinstance(value, Mapping):
        return Mapping
    is_array = isinstance(value, np.ndarray | Tensor) and value.ndim > 0
    if is_array or (isinstance(value, Sequence) and not isinstance(value, str | bytes)):
        names = getattr(first, "_fields", None)
        if names:
            return getattr(value, "_fields", names)
        return Sequence
    return type(value)


def _mapping(column: Column, keys: Sequence[Any], parts: list[Any]) -> Any:
    model = column.examples[0]
    container = container_of(model)
    try:
        batch = container.rebuild(model, keys, parts)
    except TypeError:
        return dict(zip(keys, parts))
    if type(model) is not dict:
        carry_attributes(column, container, batch)
    return batch


def _sequence(column: Column, keys: Sequence[Any], parts: list[Any]) -> Any:
    model = column.values[0]
    if isinstance(model, tuple):
        if hasattr(model, "_fields"):
            return type(model)(*parts)
        return parts
    # As in torch, fall back to a list if the type cannot hold the batch.
    with contextlib.suppress(TypeError):
        if not isinstance(model, MutableSequence):
            return type(model)(parts)
        batch = copy.copy(model)
        for position, part in enumerate(parts):
            batch[position] = part
        if all(item is part for item, part in zip(batch, parts)):
            return batch
    return parts


def _offer_collate(error: CollateError, fault: Fault) -> None:
    """Offer a `Collate` that fixes the failing field, and batches the others as torch does."""
    context, failed = fault.column.context, fault.column.path
    # Rules cannot name the items of a list, so a fix goes on the list as a whole.
    paths = [path for path, _ in leaves(context.first_sample)]
    whole = next((path for path in paths if failed[: len(path)] == path), failed)
    if whole != failed:
        fault = Fault(Column(whole, context.values[whole], context), infer=True)
    # As if a `Collate` had tried to stack the field.
    context.rules[whole] = Stack()
    is_none = not whole and type(None) in fault.column.types
    rules = _like_torch(context, without=None if is_none else whole)
    add_fixes(error, fault, rules, {}, "padcollate.default_collate")


def _like_torch(context: Context, without: FieldPath | None) -> RuleSet:
    """`Collate("stack")`, with `default_collate` for the fields where the two differ."""
    rule = resolve(default_collate)
    routes = []
    for path, value in leaves(context.first_sample, _is_plain_container):
        is_excluded = without is not None and without[: len(path)] == path
        # A field that some samples lack is left to the Maybe that is offered for it.
        if _differs(value) and _is_in_all(context, path) and not is_excluded:
            routes.append(Route.start(name_for(path, context.samples, rule, exact=False), rule))
    return RuleSet(tuple(routes), Stack())


def _is_plain_container(path: FieldPath, value: Any) -> bool:
    return in_sample(path, value) and not torch_private.registered_collate(value)


def _is_in_all(context: Context, path: FieldPath) -> bool:
    parents = context.values.get(path[:-1], ()) if path else ()
    return all(path[-1] in parent for parent in parents if isinstance(parent, Mapping))


def _differs(value: Any) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    is_subclass = isinstance(value, Tensor) and type(value) is not Tensor
    return is_sequence or is_subclass or torch_private.registered_collate(value) is not None


def _error_type_in_torch(batch: Any) -> type[Exception] | None:
    """The type of error that torch's function raises for a batch, found by running it.

    It depends on the values, on torch's version, and on whether this is a worker. torch is given
    stand-ins, so that it allocates no output and changes no sample.
    """
    stand_ins: Functions = {
        Tensor: _tensors_stand_in,
        MutableMapping: _mapping_stand_in,
        MutableSequence: _sequence_stand_in,
    }
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torchs_collate(batch, collate_fn_map=COLLATE_FUNCTIONS | stand_ins)
    except Exception as error:
        return type(error)
    return None


def _tensors_stand_in(values: Sequence[Any], *, collate_fn_map: Functions) -> Any:
    if all(map(_is_dense, values)):
        values = [_tiny(value, fits=value.shape == values[0].shape) for value in values]
    return COLLATE_FUNCTIONS[Tensor](values, collate_fn_map=collate_fn_map)


def _is_dense(value: Any) -> bool:
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided
    return is_strided and not (value.is_nested or value.is_quantized)


def _tiny(tensor: Tensor, *, fits: bool) -> Tensor:
    size, grad = 1 if fits else 2, tensor.requires_grad
    return torch.zeros(size, dtype=tensor.dtype, device=tensor.device, requires_grad=grad)


# torch writes the batch into a shallow copy of the first sample, which may share its items with it.


def _mapping_stand_in(values: Sequence[Any], *, collate_fn_map: Functions) -> Any:
    return torchs_collate([MappingProxyType(values[0]), *values[1:]], collate_fn_map=collate_fn_map)


def _sequence_stand_in(values: Sequence[Any], *, collate_fn_map: Functions) -> Any:
    return torchs_collate([tuple(values[0]), *values[1:]], collate_fn_map=collate_fn_map)
