"""The exceptions that padcollate raises, and `Explanation`, which is what one says.

Code that passes a message on in other words, as `check_dataset` and the command do, reads an
explanation's parts and never its text. A DataLoader rebuilds a worker's exception from the text
alone, so that must hold everything.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from padcollate._util.formatting import shortened

E = TypeVar("E", bound=Exception)

WIDEST_LINE = 1000


class Offer(NamedTuple):
    """Code to paste, and what it is for."""

    purpose: str
    code: str
    # The options that the code sets, if `padcollate check` has flags for them.
    options: Mapping[str, Any] | None = None
    # False if the code only looks for more faults.
    is_fix: bool = True

    def __str__(self) -> str:
        return f"{self.purpose}:  {self.code}"


Advice = Offer | str


class Explanation(NamedTuple):
    """What is wrong, where, and what to do about it.

    >>> offer = Offer("To pad it", "Pad()")
    >>> print(Explanation("The sizes differ.", ["batch position 3 has 2"], [offer]).text())
    The sizes differ.
      batch position 3 has 2
    To pad it:  Pad()
    """

    headline: str
    samples: Sequence[str] = ()
    advice: Sequence[Advice] = ()

    @classmethod
    def of(cls, error: BaseException) -> "Explanation":
        """Any other error's text counts as a headline alone."""
        return getattr(error, "_explanation", None) or cls(str(error))

    def offers(self) -> list[Offer]:
        return [line for line in self.advice if isinstance(line, Offer)]

    def text(self) -> str:
        lines = [self.headline]
        lines += [f"  {shortened(sample, WIDEST_LINE)}" for sample in self.samples]
        width = max((len(offer.purpose) for offer in self.offers()), default=0)
        for line in self.advice:
            if isinstance(line, Offer):
                line = f"{line.purpose + ':':{width + 1}}  {line.code}"
            lines.append(line)
        return "\n".join(lines)

    def as_error(self, kind: type[E]) -> E:
        error = kind(self.text())
        vars(error)["_explanation"] = self
        return error

    def put_in(self, error: Exception) -> None:
        """Make this the message of an error that has been raised already."""
        error.args = (self.text(),)
        vars(error)["_explanation"] = self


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
