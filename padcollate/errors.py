"""The exceptions that padcollate raises.

A DataLoader rebuilds a worker's exception from its text, so each of these takes one message, which
says everything.
"""


class CollateError(ValueError):
    """Samples cannot be batched as requested. The message names the field, the sample and the fix.

    This is a `ValueError`, and the base class of padcollate's other exceptions.
    """


class ShapeMismatchError(CollateError):
    """Samples differ in rank, or on an axis that the rule does not pad."""


class DtypeMismatchError(CollateError):
    """Samples differ in dtype, or a value does not fit the dtype it must take."""


class StructureMismatchError(CollateError):
    """Samples differ in their keys, their number of items or the type of a field."""


class AudioError(CollateError):
    """A recording, a manifest or a waveform cannot be used. The message names it and the cause."""


class NoRoomError(CollateError):
    """An output is over `max_bytes`, or a worker has no shared memory or descriptor for it."""


def _combine(ours: type[CollateError], builtin: type[Exception]) -> type[CollateError]:
    # A worker's exception travels with its class, which pickle finds by this qualified name.
    name = ours.__name__.removesuffix("Error") + builtin.__name__
    # A KeyError would show its message as a repr, on one line.
    members = {"__qualname__": name, "__module__": __name__, "__str__": Exception.__str__}
    combined = globals()[name] = type(ours.__name__, (ours, builtin), members)
    return combined


_OURS = (CollateError, ShapeMismatchError, DtypeMismatchError, StructureMismatchError)
# Besides ValueError, these are the types that torch's default_collate raises.
_TORCHS = (RuntimeError, TypeError, KeyError, IndexError, AttributeError, OverflowError)
_COMBINED: dict[tuple[type, type], type[CollateError]] = {
    (ours, builtin): _combine(ours, builtin) for ours in _OURS for builtin in _TORCHS
}


def also(ours: type[CollateError], other: type[Exception]) -> type[CollateError]:
    """A subclass of `ours` that a handler of the built-in `other` catches too, if there is one."""
    found = (_COMBINED[ours, base] for base in other.__mro__ if (ours, base) in _COMBINED)
    return next(found, ours)
