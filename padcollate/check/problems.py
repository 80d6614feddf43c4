"""`Problem`, and how the samples that differ from each field's profile become problems."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from padcollate._util.formatting import listed, printable
from padcollate.check.describe import IMAGE, ITEM, OF_OBJECTS, ROUNDED, UNEVEN, Signature
from padcollate.check.profile import (
    Lengths,
    Profile,
    Role,
    far_out,
    is_channel_axis,
    is_rare,
    unequal_lengths,
)
from padcollate.check.render import range_text
from padcollate.check.scan import ScanRecord
from padcollate.check.suggest_collate import (
    Fitter,
    each_rule,
    exact_dtype,
    maybe_rule,
    padding_options,
)
from padcollate.collate import Pad
from padcollate.collate.fixes import fixed_size, may_be_log_features
from padcollate.errors import Advice, Explanation
from padcollate.fields.arrays import suggested_dim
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
_MOST_OPTIONAL = 8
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


class Findings:
    """Finds and words the problems in a scan."""

    def __init__(
        self, record: ScanRecord, profiles: Mapping[FieldPath, Profile], fitter: Fitter
    ) -> None:
        self._record = record
        self._profiles = profiles
        self._fitter = fitter

    def all(self, *, tried: bool) -> Iterator[Finding]:
        """Every problem. If samples were `tried` with a collate function, it judges their form."""
        yield from self._failures()
        for profile in self._profiles.values():
            if tried or profile.role is not Role.RARE:
                yield from self._in_field(profile, tried)
        usual = [profile for profile in self._profiles.values() if profile.is_usual_field()]
        for own, partner, indices in unequal_lengths(usual, self._record):
            yield self._length(own, partner, indices)

    def _in_field(self, profile: Profile, tried: bool) -> Iterator[Finding]:
        for kind, odd in _by_difference(profile).items():
            if not tried or kind == "sample_rate":
                yield self._differences(profile, kind, odd)
        if not tried and (profile.role is Role.USUAL or profile.signature.is_array()):
            yield from self._sizes(profile)
        yield from self._nonfinite(profile)
        yield from self._rounded(profile, tried)

    def note(self, profile: Profile) -> Problem | None:
        """Samples whose values lie far outside the others'. They may be right, and do collate."""
        is_far = far_out(profile)
        if not is_far.any():
            return None
        indices = profile.extents[:, 0].astype(np.int64)
        usual = range_text(profile.extent(np.flatnonzero(~is_far)))
        return self._finding(
            "range",
            profile.path,
            indices[is_far],
            f"has values far outside the others' {usual}",
            lambda index: range_text(profile.extent(np.flatnonzero(indices == index))),
        ).problem

    def _failures(self) -> Iterator[Finding]:
        record = self._record
        if not record.count:
            text = "The dataset has no samples."
            yield Finding(Problem("empty", None, [], text, []), Explanation(text))
        for name, group in record.failed.items():
            yield self._exceptions(name, group.indices())
        for refusal, group in record.refused.values():
            fault, detail = f"fails: {printable(refusal.cause)}", self._describe(refusal.path)
            yield self._finding(
                "refused", refusal.path, group.indices(), fault, detail, refusal.fixes
            )

    def _exceptions(self, name: str, indices: Indices) -> Finding:
        record = self._record
        last = not record.indexed and indices[-1] == record.count - 1
        return self._finding(
            "exception",
            (),
            indices,
            f"raises {name}",
            lambda index: printable(" ".join(record.messages[index].split())),
            ["The stream ended there, so any later samples were not read."] if last else [],
        )

    def _describe(self, path: FieldPath) -> Callable[[int], str]:
        def detail(index: int) -> str:
            for signature, group in self._record.fields.get(path, {}).items():
                for shape in group.shapes()[group.indices() == index].tolist():
                    if signature.dtype:
                        return f"{signature.dtype} of shape {shape}"
                    return "" if signature.keys else printable(signature.type)
            return ""

        return detail

    def _differences(self, profile: Profile, kind: str, odd: list[Signature]) -> Finding:
        def detail(index: int) -> str:
            signature = next(found for found in odd if index in profile.groups[found].indices())
            return _trait(kind, signature, profile.signature)

        indices = profile.indices_of(odd)
        advice: list[Advice] = [_ADVICE[kind]]
        if profile.role is Role.USUAL:
            advice += self._offers(profile, kind, odd)
        if kind == "none":
            return self._finding(kind, profile.path, indices, "is None", None, advice)
        fault = f"differs in {kind.replace('_', ' ')}"
        if kind != "keys":
            fault += f" from the usual {_trait(kind, profile.signature, profile.signature)}"
        return self._finding(kind, profile.path, indices, fault, detail, advice)

    def _offers(self, profile: Profile, kind: str, odd: list[Signature]) -> Iterator[Advice]:
        path, usual, fitter = profile.path, profile.signature, self._fitter
        if kind == "none" and not path:
            yield "To leave them out, give the Collate skip_none=True."
        elif kind == "none":
            yield fitter.offer("If it is optional", {path: maybe_rule(profile)})
        elif kind == "keys" and usual.kind is Kind.SEQUENCE:
            yield "If it holds a varying number of items, give it the rule Each."
        elif kind == "keys":
            yield from self._optional_keys(profile, odd)
        elif set(odd) <= {UNEVEN, OF_OBJECTS} and (each := each_rule(profile)):
            yield fitter.offer("If it is a list of items", {path: each})

    def _optional_keys(self, profile: Profile, odd: list[Signature]) -> Iterator[Advice]:
        usual = set(profile.signature.keys or ())
        keys = {key for other in odd for key in set(other.keys or ()) ^ usual}
        if len(keys) <= _MOST_OPTIONAL and keys <= profile.children.keys():
            optional = [profile.children[key] for key in sorted(keys, key=repr)]
            changes = {child.path: maybe_rule(child) for child in optional}
            yield self._fitter.offer("If they are optional", changes)

    def _sizes(self, profile: Profile) -> Iterator[Finding]:
        path = profile.path
        if profile.swapped and _stands_out(profile, len(profile.swapped[0])):
            usual = profile.shapes[0].tolist()
            fault = f"seems to have its axes swapped: the usual shape is like {usual}"
            detail = _shape_of(*profile.swapped)
            advice: list[Advice] = ["Transpose them in the dataset."]
            yield self._finding("size", path, profile.swapped[0], fault, detail, advice)
        for axis in profile.varying():
            size = profile.usual_size(axis)
            odd = profile.shapes[:, axis] != size
            if axis not in profile.variable_axes and _stands_out(profile, int(odd.sum())):
                fault = f"differs from the usual size {size} on axis {axis}"
                detail = _shape_of(profile.indices[odd], profile.shapes[odd])
                advice = list(self._size_advice(profile, axis))
                yield self._finding("size", path, profile.indices[odd], fault, detail, advice)

    def _size_advice(self, profile: Profile, axis: int) -> Iterator[Advice]:
        if is_channel_axis(profile, axis):
            yield "Give them the same channels in the dataset. Padding would add a fake channel."
            return
        is_sparse = "sparse" in profile.signature.type
        if profile.variable_axes or is_sparse or profile.role is not Role.USUAL:
            yield "Fix or leave out those samples."
            return
        varying = profile.varying()
        dim = suggested_dim(varying, profile.signature.rank)
        options: dict[str, Any] = {}
        if dtype := getattr(self._fitter.rules.get(profile.path), "dtype", None):
            options["dtype"] = dtype
        options |= padding_options(profile)
        padding = Pad(dim=dim, **options)
        yield self._fitter.offer("If that size is right, pad it", {profile.path: padding})
        sizes, counts = np.unique(profile.shapes[:, varying], axis=0, return_counts=True)
        tally = Counter(dict(zip(map(tuple, sizes.tolist()), counts.tolist())))
        if fixed := fixed_size(dim, tally, options):
            yield self._fitter.offer(fixed[0], {profile.path: fixed[1]})
            has_floats = "float" in str(profile.signature.dtype) and len(profile.extents)
            shape = profile.shapes.max(0).tolist()
            if has_floats and may_be_log_features(shape, varying, *profile.extent()):
                yield 'For decibels or logarithms, add value="min" to the Pad.'

    def _nonfinite(self, profile: Profile) -> Iterator[Finding]:
        path = profile.path
        indices = profile.indices_of(found for found in profile.groups if not found.finite)
        if len(indices) and (profile.role is not Role.INNER or profile.signature.is_array()):
            yield self._finding("nonfinite", path, indices, "holds NaN or infinity")

    def _rounded(self, profile: Profile, tried: bool) -> Iterator[Finding]:
        path = profile.path
        if tried:
            is_rounded = tuple(key for key in path if key is not ITEM) in self._record.rounded
        else:
            # With no rule, each item of a tuple is a field of float64, which is not rounded.
            is_rounded = path in self._fitter.rules
        rounded = [found for found in profile.groups if found.hard_number == ROUNDED]
        if rounded and is_rounded:
            fault = "holds Python floats that float32 would round by more than 0.5"
            advice = [f"Give its rule dtype=torch.{exact_dtype(rounded)}."]
            yield self._finding("rounding", path, profile.indices_of(rounded), fault, None, advice)

    def _length(self, own: Lengths, partner: Lengths, indices: Indices) -> Finding:
        return self._finding(
            "length",
            own.path,
            indices,
            f"differs in length from {_subject_of(partner.path)}, which it usually matches",
            lambda index: f"length {own.sizes[index]}, against {partner.sizes[index]}",
            ["Fix or leave out those samples. Padding would hide that they do not line up."],
        )

    def _finding(
        self,
        kind: str,
        path: FieldPath,
        indices: Indices,
        fault: str,
        detail: Callable[[int], str] | None = None,
        advice: Sequence[Advice] = (),
    ) -> Finding:
        """Word a problem. `fault` follows the field's name, and `detail(index)` a sample's."""
        samples: list[int] = np.unique(indices).tolist()
        files = [self._record.files[index] for index in samples]
        subject = _SUBJECTS.get(kind) or _subject_of(path)
        share = f"{len(samples):,} of {self._record.count:,}"
        headline = f"In {share} samples, {subject} {fault.rstrip('.')}."
        examples = _examples(samples, files, detail)
        message = "\n".join([headline, *(f"  {line}" for line in (*examples, *advice))])
        outer = path[: path.index(ITEM)] if ITEM in path else path
        field = path_name(outer) if outer else None
        problem = Problem(kind, field, samples, message, files if any(files) else [])
        return Finding(problem, Explanation(headline, examples, advice))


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


def _subject_of(path: FieldPath) -> str:
    if ITEM not in path:
        return printable(path_label(path)) if path else "the sample"
    last = len(path) - 1 - path[::-1].index(ITEM)
    item, inside = f"an item of {_subject_of(path[:last])}", path[last + 1 :]
    return f"{printable(path_label(inside))} in {item}" if inside else item


def _stands_out(profile: Profile, count: int) -> bool:
    """Whether `count` samples are outliers. A list may mix unlike items, such as image and mask."""
    return profile.role is not Role.INNER or is_rare(count, profile.count)


def _by_difference(profile: Profile) -> dict[str, list[Signature]]:
    """Group the odd signatures. Inside a list, only rare odd arrays count."""
    found: dict[str, list[Signature]] = {}
    for other in profile.odd:
        both = (other, profile.signature)
        are_arrays = all(one.is_array() or one.type.startswith(IMAGE) for one in both)
        is_checked = profile.role is not Role.INNER or are_arrays
        if is_checked and _stands_out(profile, profile.groups[other].count):
            found.setdefault(_difference(other, profile.signature), []).append(other)
    return found


def _shape_of(indices: Indices, shapes: Indices) -> Callable[[int], str]:
    return lambda index: f"shape {shapes[np.searchsorted(indices, index)].tolist()}"


def _difference(other: Signature, usual: Signature) -> str:
    if other.kind is Kind.NONE:
        return "none"
    if other.kind is usual.kind is Kind.NUMERIC and other.rank != usual.rank:
        return "rank"
    if (other.type, other.kind) != (usual.type, usual.kind):
        return "type"
    for kind in ("keys", "dtype", "device"):
        if getattr(other, kind) != getattr(usual, kind):
            return kind
    return "sample_rate" if other.rate != usual.rate else "type"


def _trait(kind: str, other: Signature, usual: Signature) -> str:
    if kind == "keys":
        return _key_differences(other.keys or frozenset(), usual.keys or frozenset())
    if kind == "type" and OF_OBJECTS in (other, usual) and other.type == "list":
        return "list of objects" if other == OF_OBJECTS else "list of numbers"
    if kind == "rank":
        return f"{other.rank} {'axis' if other.rank == 1 else 'axes'}"
    if kind == "sample_rate":
        return f"{other.rate} Hz"
    return printable(str(getattr(other, kind)))


def _key_differences(own: frozenset[Hashable], usual: frozenset[Hashable]) -> str:
    parts = []
    for verb, keys in (("also has", own - usual), ("lacks", usual - own)):
        if keys:
            parts.append(f"{verb} {listed(sorted(keys, key=repr), 5)}")
    return " and ".join(parts)
