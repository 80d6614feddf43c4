"""Turn what departs from each field's profile into problems."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from padcollate.check.observe import ValueSignature
from padcollate.check.profile import Profile, is_channel_axis
from padcollate.check.record import ScanRecord
from padcollate.fields.field import Path, path_label, path_name
from padcollate.fields.origin import printable
from padcollate.rules import Pad, Rule
from padcollate.rules.base import suggested_dim
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Kind

_NAMED = 3
_ADVICE = {
    "none": 'Fix those samples, or read None as empty with a rule\'s none="empty".',
    "type": "Return one type from the dataset.",
    "keys": "Give every sample the same keys. An empty array can stand for nothing.",
    "rank": "Give every sample the same axes, even those of size 1.",
    "dtype": "Convert them in the dataset, or give the rule a dtype.",
    "device": "Keep samples on the CPU, and move the batch.",
    "sample_rate": "Resample them, as AudioFiles(..., sample_rate=...) does.",
}

# Gives the code of the report's Collate with one field's rule replaced.
Suggest = Callable[[Path, Rule], str]


@dataclass(frozen=True)
class Problem:
    """One fault, and every sample that has it.

    `kind` is "exception", "none", "type", "keys", "rank", "dtype", "device", "size", "nonfinite",
    "sample_rate" or "empty". `field` is the field's name as `Collate` takes it, or None for the
    whole sample. `files` holds the samples' `path` entries, if they have any.
    """

    kind: str
    field: Hashable
    indices: list[int]
    message: str
    files: list[str]

    def __repr__(self) -> str:
        return f"<{self.kind} problem: {self.message.splitlines()[0]}>"


class Findings:
    def __init__(self, record: ScanRecord, suggest: Suggest) -> None:
        self._record = record
        self._suggest = suggest

    def problems(self, profiles: list[Profile]) -> Iterator[Problem]:
        if not self._record.count:
            yield Problem("empty", None, [], "The dataset has no samples.", [])
        for name, group in self._record.failed.items():
            yield self._exceptions(name, group.indices())
        for profile in profiles:
            yield from self._signatures(profile)
            if profile.swapped:
                yield self._swapped(profile, *profile.swapped)
            for axis in profile.varying():
                if axis not in profile.variable_axes:
                    yield self._sizes(profile, axis)
            if profile.path in self._record.nonfinite:
                indices = self._record.nonfinite[profile.path].indices()
                yield self._problem("nonfinite", profile.path, indices, "holds NaN or infinity")

    def _exceptions(self, name: str, indices: Indices) -> Problem:
        record = self._record
        last = not record.indexed and indices[-1] == record.count - 1
        return self._problem(
            "exception",
            (),
            indices,
            f"raises {name}",
            lambda index: printable(" ".join(record.messages[index].split())),
            "The stream ended there, so any later sample is unread." if last else None,
        )

    def _signatures(self, profile: Profile) -> Iterator[Problem]:
        by_kind: dict[str, list[tuple[ValueSignature, Indices]]] = {}
        for signature, group in profile.odd.items():
            by_kind.setdefault(_difference(signature, profile.signature), []).append(
                (signature, group.indices())
            )
        for kind, members in by_kind.items():
            yield self._signature(profile, kind, members)

    def _signature(
        self, profile: Profile, kind: str, members: list[tuple[ValueSignature, Indices]]
    ) -> Problem:
        def fact(index: int) -> str:
            signature = next(signature for signature, indices in members if index in indices)
            return _trait(kind, signature, profile.signature)

        indices = np.sort(np.concatenate([indices for _, indices in members]))
        advice = _ADVICE[kind]
        if kind == "none":
            if not profile.path:
                advice = "Fix those samples, or leave them out with Collate(skip_none=True)."
            return self._problem(kind, profile.path, indices, "is None", None, advice)
        fault = f"differs in {kind.replace('_', ' ')}"
        if kind != "keys":
            fault += f" from the usual {_trait(kind, profile.signature, profile.signature)}"
        return self._problem(kind, profile.path, indices, fault, fact, advice)

    def _sizes(self, profile: Profile, axis: int) -> Problem:
        usual = profile.usual_size(axis)
        indices = profile.indices[profile.shapes[:, axis] != usual]

        advice = "Fix or leave out those samples."
        if is_channel_axis(profile, axis):
            advice = "Give them the same channels in the dataset. Padding would invent one."
        elif not profile.variable_axes and "sparse" not in profile.signature.type:
            rule = Pad(dim=suggested_dim(profile.varying(), profile.signature.rank))
            advice = f"If that size is right, pad it:  {self._suggest(profile.path, rule)}"
        fault = f"departs from the usual size {usual} on axis {axis}"
        fact = _shape_of(profile.indices, profile.shapes)
        return self._problem("size", profile.path, indices, fault, fact, advice)

    def _swapped(self, profile: Profile, indices: Indices, shapes: Indices) -> Problem:
        fault = (
            f"seems to have its axes swapped: the usual shape is like {profile.shapes[0].tolist()}"
        )
        advice = "Transpose them in the dataset."
        return self._problem(
            "size", profile.path, indices, fault, _shape_of(indices, shapes), advice
        )

    def _problem(
        self,
        kind: str,
        path: Path,
        indices: Indices,
        fault: str,
        fact: Callable[[int], str] | None = None,
        advice: str | None = None,
    ) -> Problem:
        listed: list[int] = indices.tolist()
        files = [self._record.files[index] for index in listed]
        subject = printable(path_label(path)) if path else "the sample"
        subject = "reading" if kind == "exception" else subject
        lines = [f"In {len(listed):,} of {self._record.count:,} samples, {subject} {fault}."]
        for index, file in zip(listed[:_NAMED], files):
            detail = fact(index) if fact else ""
            source = f" ({printable(file)})" if file and printable(file) not in detail else ""
            lines.append(f"  index {index}{source}" + (f": {detail}" if detail else ""))
        if len(listed) > _NAMED:
            lines[-1] = f"{lines[-1].rstrip('.')}; and {len(listed) - _NAMED:,} more"
        message = "\n".join(lines + ([f"  {advice}"] if advice else []))
        name = path_name(path) if path else None
        return Problem(kind, name, listed, message, files if any(files) else [])


def _shape_of(indices: Indices, shapes: Indices) -> Callable[[int], str]:
    return lambda index: f"shape {shapes[np.searchsorted(indices, index)].tolist()}"


def _difference(signature: ValueSignature, usual: ValueSignature) -> str:
    if signature.kind is Kind.NONE:
        return "none"
    numbers = signature.kind is usual.kind is Kind.NUMERIC
    if numbers and signature.rank != usual.rank:
        return "rank"
    if signature.type != usual.type:
        return "type"
    for kind in ("keys", "dtype", "device"):
        if getattr(signature, kind) != getattr(usual, kind):
            return kind
    return "sample_rate" if signature.rate != usual.rate else "type"


def _trait(kind: str, signature: ValueSignature, usual: ValueSignature) -> str:
    if kind == "keys":
        own, others = signature.keys or frozenset(), usual.keys or frozenset()
        parts = {"also has": own - others, "lacks": others - own}
        return " and ".join(
            f"{verb} {', '.join(sorted(map(repr, keys))[:5])}"
            for verb, keys in parts.items()
            if keys
        )
    if kind == "rank":
        return f"{signature.rank} {'axis' if signature.rank == 1 else 'axes'}"
    return f"{signature.rate} Hz" if kind == "sample_rate" else str(getattr(signature, kind))
