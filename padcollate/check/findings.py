"""Turn what departs from each field's profile into problems."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from padcollate.check.ledger import Ledger
from padcollate.check.observe import Form
from padcollate.check.profile import Profile, is_channel_axis
from padcollate.fields.field import Path, path_label, path_name
from padcollate.fields.kinds import Kind
from padcollate.fields.origin import printable
from padcollate.rules import Pad, Rule
from padcollate.rules.base import suggested_dim
from padcollate.sampling.lengths import Indices

_NAMED = 3
_ADVICE = {
    "none": 'Mend those samples, or read None as empty with a rule\'s none="empty".',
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
    def __init__(self, ledger: Ledger, suggest: Suggest) -> None:
        self._ledger = ledger
        self._suggest = suggest

    def problems(self, profiles: list[Profile]) -> Iterator[Problem]:
        if not self._ledger.count:
            yield Problem("empty", None, [], "The dataset has no samples.", [])
        for name, group in self._ledger.failed.items():
            yield self._exceptions(name, group.indices())
        for profile in profiles:
            yield from self._forms(profile)
            if profile.swapped:
                yield self._swapped(profile, *profile.swapped)
            for axis in profile.varying():
                if axis not in profile.natural:
                    yield self._sizes(profile, axis)
            if profile.path in self._ledger.nonfinite:
                indices = self._ledger.nonfinite[profile.path].indices()
                yield self._problem("nonfinite", profile.path, indices, "holds NaN or infinity")

    def _exceptions(self, name: str, indices: Indices) -> Problem:
        ledger = self._ledger
        last = not ledger.indexed and indices[-1] == ledger.count - 1
        return self._problem(
            "exception",
            (),
            indices,
            f"raises {name}",
            lambda index: printable(" ".join(ledger.messages[index].split())),
            "The stream ended there, so any later sample is unread." if last else None,
        )

    def _forms(self, profile: Profile) -> Iterator[Problem]:
        by_kind: dict[str, list[tuple[Form, Indices]]] = {}
        for form, group in profile.odd.items():
            by_kind.setdefault(_difference(form, profile.form), []).append((form, group.indices()))
        for kind, members in by_kind.items():
            yield self._form(profile, kind, members)

    def _form(self, profile: Profile, kind: str, members: list[tuple[Form, Indices]]) -> Problem:
        def fact(index: int) -> str:
            form = next(form for form, indices in members if index in indices)
            return _trait(kind, form, profile.form)

        indices = np.sort(np.concatenate([indices for _, indices in members]))
        advice = _ADVICE[kind]
        if kind == "none":
            if not profile.path:
                advice = "Mend those samples, or leave them out with Collate(skip_none=True)."
            return self._problem(kind, profile.path, indices, "is None", None, advice)
        fault = f"differs in {kind.replace('_', ' ')}"
        if kind != "keys":
            fault += f" from the usual {_trait(kind, profile.form, profile.form)}"
        return self._problem(kind, profile.path, indices, fault, fact, advice)

    def _sizes(self, profile: Profile, axis: int) -> Problem:
        usual = profile.usual_size(axis)
        indices = profile.indices[profile.shapes[:, axis] != usual]

        advice = "Mend or leave out those samples."
        if is_channel_axis(profile, axis):
            advice = "Give them the same channels in the dataset. Padding would invent one."
        elif not profile.natural and "sparse" not in profile.form.type:
            rule = Pad(dim=suggested_dim(profile.varying(), profile.form.rank))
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
        files = [self._ledger.files[index] for index in listed]
        subject = printable(path_label(path)) if path else "the sample"
        subject = "reading" if kind == "exception" else subject
        lines = [f"In {len(listed):,} of {self._ledger.count:,} samples, {subject} {fault}."]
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


def _difference(form: Form, usual: Form) -> str:
    if form.kind is Kind.NONE:
        return "none"
    numbers = form.kind is usual.kind is Kind.NUMERIC
    if numbers and form.rank != usual.rank:
        return "rank"
    if form.type != usual.type:
        return "type"
    for kind in ("keys", "dtype", "device"):
        if getattr(form, kind) != getattr(usual, kind):
            return kind
    return "sample_rate" if form.rate != usual.rate else "type"


def _trait(kind: str, form: Form, usual: Form) -> str:
    if kind == "keys":
        own, others = form.keys or frozenset(), usual.keys or frozenset()
        parts = {"also has": own - others, "lacks": others - own}
        return " and ".join(
            f"{verb} {', '.join(sorted(map(repr, keys))[:5])}"
            for verb, keys in parts.items()
            if keys
        )
    if kind == "rank":
        return f"{form.rank} {'axis' if form.rank == 1 else 'axes'}"
    return f"{form.rate} Hz" if kind == "sample_rate" else str(getattr(form, kind))
