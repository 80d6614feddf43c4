"""What an error or a warning says, kept as data until it is shown.

Code that passes a message on in other words, as `check_dataset` and the command do, reads these
parts and never the text. Only the text leaves a worker, so it must hold everything.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from padcollate._util.formatting import shortened

E = TypeVar("E", bound=Exception)

WIDEST_LINE = 1000


class NamedSample(NamedTuple):
    """A line about one sample of a batch."""

    position: int
    # What follows the position, such as " (dataset index 7) has [1, 80]".
    details: str = ""

    def __str__(self) -> str:
        return f"batch position {self.position}{self.details}"


SampleLine = NamedSample | str


def extended(line: SampleLine, text: str) -> SampleLine:
    if isinstance(line, str):
        return line + text
    return line._replace(details=line.details + text)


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
    >>> print(Explanation("The sizes differ.", [NamedSample(3, " has 2")], [offer]).text())
    The sizes differ.
      batch position 3 has 2
    To pad it:  Pad()
    """

    headline: str
    samples: Sequence[SampleLine] = ()
    advice: Sequence[Advice] = ()

    @classmethod
    def of(cls, error: BaseException) -> "Explanation":
        """Any other error's text counts as a headline alone."""
        return getattr(error, "_explanation", None) or cls(str(error))

    def offers(self) -> list[Offer]:
        return [line for line in self.advice if isinstance(line, Offer)]

    def text(self) -> str:
        lines = [self.headline]
        lines += [f"  {shortened(str(sample), WIDEST_LINE)}" for sample in self.samples]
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
