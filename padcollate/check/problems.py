"""`Problem`, and the wording that all problems share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from padcollate._util.formatting import printable
from padcollate.check.observation import ITEM
from padcollate.check.record import ScanRecord
from padcollate.sampling.lengths import Indices
from padcollate.structure.paths import Path, path_label, path_name

_NAMED = 3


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


def make_problem(
    record: ScanRecord,
    kind: str,
    path: Path,
    indices: Indices,
    fault: str,
    detail: Callable[[int], str] | None = None,
    advice: Sequence[str] = (),
) -> Problem:
    """`fault` is the text after the field's name, and `detail(index)` that after a sample's."""
    listed: list[int] = np.unique(indices).tolist()
    files = [record.files[index] for index in listed]
    subject = {"exception": "reading", "refused": "the collate function"}.get(kind) or subject_of(
        path
    )
    lines = [f"In {len(listed):,} of {record.count:,} samples, {subject} {fault.rstrip('.')}."]
    for index, file in zip(listed[:_NAMED], files):
        fact = detail(index) if detail else ""
        source = f" ({printable(file)})" if file and printable(file) not in fact else ""
        lines.append(f"  index {index}{source}" + (f": {fact}" if fact else ""))
    if len(listed) > _NAMED:
        lines[-1] = f"{lines[-1].rstrip('.')}; and {len(listed) - _NAMED:,} more"
    message = "\n".join([*lines, *(f"  {line}" for line in advice)])
    outer = path[: path.index(ITEM)] if ITEM in path else path
    return Problem(
        kind, path_name(outer) if outer else None, listed, message, files if any(files) else []
    )


def subject_of(path: Path) -> str:
    if ITEM not in path:
        return printable(path_label(path)) if path else "the sample"
    last = len(path) - 1 - path[::-1].index(ITEM)
    item, inside = f"an item of {subject_of(path[:last])}", path[last + 1 :]
    return f"{printable(path_label(inside))} in {item}" if inside else item
