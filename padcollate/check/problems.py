"""`Problem`, and the wording that all problems share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from padcollate._util.explanation import Advice, Explanation
from padcollate._util.formatting import printable
from padcollate.check.observation import ITEM
from padcollate.check.record import ScanRecord
from padcollate.sampling.lengths import Indices
from padcollate.structure.paths import FieldPath, path_label, path_name

_NAMED = 3
_SUBJECTS = {"exception": "reading", "refused": "the collate function"}


@dataclass(frozen=True)
class Problem:
    """One problem that `check_dataset` found, with every sample that has it.

    Attributes:
        kind: One of "exception", "none", "type", "keys", "rank", "dtype", "device", "size",
            "length", "nonfinite", "rounding", "sample_rate", "refused" (the collate function raised
            an error) or "empty" (the dataset has no samples).
        field: The field's name as `Collate` takes it, or None for the whole sample.
        indices: The dataset indices of the affected samples, in ascending order.
        message: A description of the problem, with the first few samples and any known fix.
        files: The `path` entry of each affected sample, or an empty list if none has one.
    """

    kind: str
    field: Hashable
    indices: list[int]
    message: str
    files: list[str]

    def __repr__(self) -> str:
        return f"<{self.kind} problem: {self.message.splitlines()[0]}>"


class Finding(NamedTuple):
    """A problem, and the parts of its message, from which a report makes a shorter one."""

    problem: Problem
    explanation: Explanation


def make_finding(
    record: ScanRecord,
    kind: str,
    path: FieldPath,
    indices: Indices,
    fault: str,
    detail: Callable[[int], str] | None = None,
    advice: Sequence[Advice] = (),
) -> Finding:
    """`fault` is the text after the field's name, and `detail(index)` that after a sample's."""
    listed: list[int] = np.unique(indices).tolist()
    files = [record.files[index] for index in listed]
    subject = _SUBJECTS.get(kind) or subject_of(path)
    headline = f"In {len(listed):,} of {record.count:,} samples, {subject} {fault.rstrip('.')}."
    explanation = Explanation(headline, _examples(listed, files, detail), advice)
    message = "\n".join([headline, *(f"  {line}" for line in (*explanation.samples, *advice))])
    outer = path[: path.index(ITEM)] if ITEM in path else path
    field = path_name(outer) if outer else None
    return Finding(Problem(kind, field, listed, message, files if any(files) else []), explanation)


def _examples(
    indices: list[int], files: list[str], detail: Callable[[int], str] | None
) -> list[str]:
    lines = []
    for index, file in zip(indices[:_NAMED], files):
        fact = detail(index) if detail else ""
        source = f" ({printable(file)})" if file and printable(file) not in fact else ""
        lines.append(f"index {index}{source}" + (f": {fact}" if fact else ""))
    if len(indices) > _NAMED:
        lines[-1] = f"{lines[-1].rstrip('.')}; and {len(indices) - _NAMED:,} more"
    return lines


def subject_of(path: FieldPath) -> str:
    if ITEM not in path:
        return printable(path_label(path)) if path else "the sample"
    last = len(path) - 1 - path[::-1].index(ITEM)
    item, inside = f"an item of {subject_of(path[:last])}", path[last + 1 :]
    return f"{printable(path_label(inside))} in {item}" if inside else item
