"""`Problem`, and how the samples that differ from each field's profile become problems."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from padcollate._util.formatting import listed, printable, shortened
from padcollate.check.describe import IMAGE, ITEM, NESTED, ROUNDED, Signature
from padcollate.check.outliers import Lengths, far_out, unequal_lengths
from padcollate.check.profile import Profile, Profiles, Role, is_channel_axis, is_rare
from padcollate.check.render import range_text
from padcollate.check.scan import Failure, ScanRecord
from padcollate.check.suggest_collate import (
    Rules,
    collate_of,
    made_up,
    made_up_value,
    offered_fixes,
)
from padcollate.collate import Stack
from padcollate.errors import Advice
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Kind
from padcollate.structure.walk import FieldPath, path_label, path_name

_ADVICE = {
    "none": "Fix those samples.",
    "type": "Return one type from the dataset.",
    "keys": "Give every sample the same keys.",
    "rank": "Give every sample the same axes, even those of size 1.",
    "dtype": "Convert them in the dataset, or give the rule a dtype.",
    "device": "Keep samples on the CPU, and move the batch.",
    "sample_rate": "Resample them, as AudioFiles(..., sample_rate=...) does.",
}
_SAME_CHANNELS = "Give them the same channels in the dataset. Padding would add a fake channel."
_NAMED = 3
# Each fix is found by collating whole samples, which takes too long with more fields than this.
_MOST_FIELDS = 100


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


class Findings:
    """Finds and words the problems in a scan."""

    def __init__(self, record: ScanRecord, profiles: Profiles, rules: Rules) -> None:
        self._record = record
        self._profiles = profiles
        self._rules = rules

    def problems(self, *, tried: bool) -> Iterator[Problem]:
        """Every problem. If samples were `tried` with a collate function, it judges their form."""
        if not self._record.count:
            yield Problem("empty", None, [], "The dataset has no samples.", [])
        for failure, indices in self._record.failures.values():
            yield self._failure(failure, indices)
        for profile in self._profiles.values():
            if tried or profile.role is not Role.RARE:
                yield from self._in_field(profile, tried)
        for own, partner, unequal in unequal_lengths(self._profiles, self._record):
            yield self._length(own, partner, unequal)

    def note(self, profile: Profile) -> Problem | None:
        """Samples whose values lie far outside the others'. They may be right, and do collate."""
        is_far = far_out(profile)
        if not is_far.any():
            return None
        indices = profile.extents[:, 0].astype(np.int64)
        return self._problem(
            "range",
            profile.path,
            indices[is_far],
            f"has values far outside the others' {range_text(profile.extent(~is_far))}",
            lambda index: range_text(profile.extent(indices == index)),
        )

    def _failure(self, failure: Failure, indices: list[int]) -> Problem:
        record = self._record
        advice = failure.advice
        if failure.kind == "exception" and not record.indexed and indices[-1] == record.count - 1:
            advice = ["The stream ended there, so any later samples were not read."]

        def detail(index: int) -> str:
            if failure.kind == "exception":
                return " ".join(record.messages[index].split())
            profile = self._profiles.get(failure.path)
            if profile:
                return profile.shape_text(index)
            return ""

        return self._problem(failure.kind, failure.path, indices, failure.cause, detail, advice)

    def _in_field(self, profile: Profile, tried: bool) -> Iterator[Problem]:
        for kind, odd in _by_difference(profile).items():
            if not tried or kind == "sample_rate":
                yield self._differences(profile, kind, odd)
        # A list that is kept whole may hold any text or Python numbers.
        is_batched = profile.role is not Role.INNER or profile.signature.is_array()
        if is_batched and not tried:
            yield from self._sizes(profile)
            yield from self._rounded(profile)
        indices = profile.indices_of(found for found in profile.groups if not found.finite)
        if is_batched and len(indices):
            yield self._problem("nonfinite", profile.path, indices, "holds NaN or infinity")

    def _rounded(self, profile: Profile) -> Iterator[Problem]:
        indices = profile.indices_of(s for s in profile.groups if s.hard_number == ROUNDED)
        # With no rule, each item of a tuple is a field of float64, which is not rounded.
        if len(indices) and profile.path in self._rules:
            fault = "holds Python floats that float32 would round by more than 0.5"
            advice = ["Give its rule dtype=torch.float64."]
            yield self._problem("rounding", profile.path, indices, fault, advice=advice)

    def _differences(self, profile: Profile, kind: str, odd: list[Signature]) -> Problem:
        usual = profile.signature
        trait = kind.replace("_", " ")
        indices = profile.indices_of(odd)
        advice: list[Advice] = [_ADVICE[kind]]
        if kind in ("none", "keys") or set(odd) <= set(NESTED):
            advice += self._fixes(profile, self._rules, made_up(profile, odd))
        if kind == "none":
            return self._problem(kind, profile.path, indices, "is None", advice=advice)

        def detail(index: int) -> str:
            other = next(found for found in odd if index in profile.groups[found].indices())
            if kind == "keys":
                return _key_differences(other.keys or frozenset(), usual.keys or frozenset())
            return f"{trait} {getattr(other, kind)}"

        fault = f"differs in {trait}"
        if kind != "keys":
            fault += f" from the usual {getattr(usual, kind)}"
        return self._problem(kind, profile.path, indices, fault, detail, advice)

    def _sizes(self, profile: Profile) -> Iterator[Problem]:
        path = profile.path
        detail = profile.shape_text
        if len(profile.swapped) and _stands_out(profile, len(profile.swapped)):
            fault = f"seems to have its axes swapped: the usual is like {profile.usual_shape()}"
            advice: list[Advice] = ["Transpose them in the dataset."]
            yield self._problem("size", path, profile.swapped, fault, detail, advice)
        for axis in profile.varying():
            size = profile.usual_shape()[axis]
            indices = profile.indices[profile.shapes[:, axis] != size]
            if axis not in profile.variable_axes and _stands_out(profile, len(indices)):
                fault = f"differs from the usual size {size} on axis {axis}"
                advice = self._size_advice(profile, axis) or ["Fix or leave out those samples."]
                yield self._problem("size", path, indices, fault, detail, advice)

    def _size_advice(self, profile: Profile, axis: int) -> list[Advice]:
        if is_channel_axis(profile, axis):
            return [_SAME_CHANNELS]
        if profile.variable_axes or "sparse" in profile.signature.type:
            return []
        # The usual shape is in the majority, as in the dataset.
        shapes = [profile.shapes.min(0), profile.shapes.max(0), *[profile.usual_shape()] * 3]
        extent = profile.extent() if len(profile.extents) else (0, 0)
        values = [made_up_value(profile.signature, shape, extent) for shape in shapes]
        stack = Stack(dtype=getattr(self._rules.get(profile.path), "dtype", None))
        return self._fixes(profile, {**self._rules, profile.path: stack}, values)

    def _length(self, own: Lengths, partner: Lengths, indices: Indices) -> Problem:
        return self._problem(
            "length",
            own.path,
            indices,
            f"differs in length from {_subject_of(partner.path)}, which it usually matches",
            lambda index: f"length {own.sizes[index]}, against {partner.sizes[index]}",
            ["Fix or leave out those samples. Padding would hide that they do not line up."],
        )

    def _fixes(self, profile: Profile, rules: Rules, values: list[Any]) -> list[Advice]:
        """What `Collate` offers for samples that are usual, but have these values in this field."""
        if profile.role is not Role.USUAL or len(self._profiles) > _MOST_FIELDS:
            return []
        samples = made_up(self._profiles[()], given={profile.path: values})
        return offered_fixes(collate_of(self._profiles, rules), samples)

    def _problem(
        self,
        kind: str,
        path: FieldPath,
        indices: Indices | list[int],
        fault: str,
        detail: Callable[[int], str] = lambda index: "",
        advice: Sequence[Advice] = (),
    ) -> Problem:
        """Word a problem. `fault` follows the field's name, and `detail(index)` a sample's."""
        samples: list[int] = np.unique(indices).tolist()
        files = [self._record.files[index] for index in samples]
        if kind not in ("exception", "refused"):
            fault = f"{_subject_of(path)} {fault}"
        lines = [f"In {len(samples):,} of {self._record.count:,} samples, {fault.rstrip('.')}."]
        for index, file in zip(samples[:_NAMED], files):
            fact = detail(index)
            source = f" ({shortened(file, 200)})" if file and file not in fact else ""
            lines.append(f"  index {index}{source}: {fact}".removesuffix(": "))
        if len(samples) > _NAMED:
            lines[-1] = f"{lines[-1].rstrip('.')}; and {len(samples) - _NAMED:,} more"
        lines += [f"  {line}" for line in advice]
        outer = path[: path.index(ITEM)] if ITEM in path else path
        field = path_name(outer) if outer else None
        message = "\n".join(map(printable, lines))
        return Problem(kind, field, samples, message, files if any(files) else [])


def _subject_of(path: FieldPath) -> str:
    if ITEM not in path:
        if path:
            return path_label(path)
        return "the sample"
    last = len(path) - 1 - path[::-1].index(ITEM)
    item = f"an item of {_subject_of(path[:last])}"
    inside = path[last + 1 :]
    if inside:
        return f"{path_label(inside)} in {item}"
    return item


def _stands_out(profile: Profile, count: int) -> bool:
    """Whether `count` samples are outliers. A list may mix unlike items, such as image and mask."""
    return profile.role is not Role.INNER or is_rare(count, sum(map(len, profile.groups.values())))


def _by_difference(profile: Profile) -> dict[str, list[Signature]]:
    """Group the odd signatures. Inside a list, only rare odd arrays count."""
    found: dict[str, list[Signature]] = {}
    for other in profile.odd:
        both = (other, profile.signature)
        are_arrays = all(one.is_array() or one.type.startswith(IMAGE) for one in both)
        is_checked = profile.role is not Role.INNER or are_arrays
        if is_checked and _stands_out(profile, len(profile.groups[other])):
            found.setdefault(_difference(other, profile.signature), []).append(other)
    return found


def _difference(other: Signature, usual: Signature) -> str:
    if other.kind is Kind.NONE:
        return "none"
    if other.kind is not usual.kind:
        return "type"
    for trait in ("rank", "type", "keys", "dtype", "device", "sample_rate"):
        if getattr(other, trait) != getattr(usual, trait):
            return trait
    return "dtype"  # Python ints that count as floats, among arrays of ints


def _key_differences(own: frozenset[Hashable], usual: frozenset[Hashable]) -> str:
    parts = []
    for verb, keys in (("also has", own - usual), ("lacks", usual - own)):
        if keys:
            parts.append(f"{verb} {listed(sorted(keys, key=repr), 5)}")
    return " and ".join(parts)
