"""Turn the samples that differ from each field's profile into problems."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np

from padcollate._util.explanation import Advice, Explanation
from padcollate._util.formatting import listed, printable
from padcollate.check import ranges, shared_lengths
from padcollate.check.problems import Finding, Problem, make_finding, subject_of
from padcollate.check.profile import Profile, Role, is_channel_axis, is_rare
from padcollate.check.record import ScanRecord
from padcollate.check.signature import IMAGE, OF_OBJECTS, UNEVEN, Mark, ValueSignature
from padcollate.check.suggest_collate import Fitter, exact_dtype, is_rounded
from padcollate.collate.fixes.propose import fixed_size, may_be_log_features
from padcollate.fields.arrays import suggested_dim
from padcollate.rules import Pad
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Kind
from padcollate.structure.paths import FieldPath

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
_MOST_CLASSES = 256

Members = list[tuple[ValueSignature, Indices]]


class Findings:
    def __init__(
        self, record: ScanRecord, profiles: Mapping[FieldPath, Profile], fitter: Fitter
    ) -> None:
        self._record = record
        self._profiles = profiles
        self._fitter = fitter

    def all(self, *, tried: bool) -> Iterator[Finding]:
        """If the samples were `tried` with a collate function, it alone judges shapes and types."""
        yield from self._failures()
        for profile in self._profiles.values():
            if tried:
                yield from self._beyond_collating(profile)
            elif profile.role is not Role.RARE:
                yield from self._departures(profile)
        usual = [profile for profile in self._profiles.values() if profile.is_usual_field()]
        yield from map(self._length, shared_lengths.departures(self._record, usual))

    def note(self, profile: Profile) -> Finding | None:
        """Samples whose values lie far outside the others'. They may be right, and do collate."""
        extents, are_integers = self._record.extents.get(profile.path), _holds_integers(profile)
        if extents is None or not len(indices := extents.far_out(are_integers=are_integers)):
            return None
        usual = extents.whole(without=indices)
        if are_integers and profile.signature.rank and _are_tokens(profile.path, usual):
            return None
        fault = f"has values far outside the others' {ranges.as_text(usual)}"
        return make_finding(
            self._record,
            "range",
            profile.path,
            indices,
            fault,
            lambda index: ranges.as_text(extents.at(index)),
        )

    def _failures(self) -> Iterator[Finding]:
        record = self._record
        if not record.count:
            text = "The dataset has no samples."
            yield Finding(Problem("empty", None, [], text, []), Explanation(text))
        for name, group in record.failed.items():
            yield self._exceptions(name, group.indices())
        for refusal, group in record.refused.values():
            fault, detail = f"fails: {printable(refusal.cause)}", self._describe(refusal.path)
            yield make_finding(
                record, "refused", refusal.path, group.indices(), fault, detail, refusal.fixes
            )

    def _beyond_collating(self, profile: Profile) -> Iterator[Finding]:
        """What is wrong with a field although the collate function takes it."""
        if members := _by_difference(profile).get("sample_rate"):
            yield self._differences(profile, "sample_rate", members)
        yield from self._numbers(profile, tried=True)

    def _departures(self, profile: Profile) -> Iterator[Finding]:
        for kind, members in _by_difference(profile).items():
            yield self._differences(profile, kind, members)
        if profile.role is Role.USUAL or _is_array(profile.signature):
            yield from self._sizes(profile)
        yield from self._numbers(profile, tried=False)

    def _exceptions(self, name: str, indices: Indices) -> Finding:
        record = self._record
        last = not record.indexed and indices[-1] == record.count - 1
        return make_finding(
            record,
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

    def _differences(self, profile: Profile, kind: str, members: Members) -> Finding:
        def detail(index: int) -> str:
            signature = next(signature for signature, indices in members if index in indices)
            return _trait(kind, signature, profile.signature)

        indices = np.concatenate([indices for _, indices in members])
        advice: list[Advice] = [_ADVICE[kind], *self._offers(profile, kind, members)]
        if kind == "none":
            return make_finding(self._record, kind, profile.path, indices, "is None", None, advice)
        fault = f"differs in {kind.replace('_', ' ')}"
        if kind != "keys":
            fault += f" from the usual {_trait(kind, profile.signature, profile.signature)}"
        return make_finding(self._record, kind, profile.path, indices, fault, detail, advice)

    def _offers(self, profile: Profile, kind: str, members: Members) -> Iterator[Advice]:
        path, fitter = profile.path, self._fitter
        others = [other for other, _ in members]
        if profile.role is not Role.USUAL:
            return
        if kind == "none" and not path:
            yield "To leave them out, give the Collate skip_none=True."
        elif kind == "none":
            yield fitter.offer("If it is optional", {path: fitter.maybe(path)})
        elif kind == "keys":
            yield from self._offers_for_keys(profile, others)
        elif set(others) <= {UNEVEN, OF_OBJECTS} and (each := fitter.each(path)):
            yield fitter.offer("If it is a list of items", {path: each})

    def _offers_for_keys(self, profile: Profile, others: list[ValueSignature]) -> Iterator[Advice]:
        usual = profile.signature
        if usual.kind is Kind.SEQUENCE:
            yield "If it holds a varying number of items, give it the rule Each."
            return
        keys: set[Hashable] = set()
        for other in others:
            keys |= (other.keys or set()) ^ (usual.keys or set())
        paths = sorted(((*profile.path, key) for key in keys), key=repr)
        if len(paths) <= _MOST_OPTIONAL and all(path in self._profiles for path in paths):
            changes = {path: self._fitter.maybe(path) for path in paths}
            yield self._fitter.offer("If they are optional", changes)

    def _sizes(self, profile: Profile) -> Iterator[Finding]:
        record, path = self._record, profile.path
        if profile.swapped and _stands_out(profile, len(profile.swapped[0])):
            usual = profile.shapes[0].tolist()
            fault = f"seems to have its axes swapped: the usual shape is like {usual}"
            detail = _shape_of(*profile.swapped)
            advice: list[Advice] = ["Transpose them in the dataset."]
            yield make_finding(record, "size", path, profile.swapped[0], fault, detail, advice)
        for axis in profile.varying():
            size = profile.usual_size(axis)
            odd = profile.shapes[:, axis] != size
            if axis not in profile.variable_axes and _stands_out(profile, int(odd.sum())):
                fault = f"differs from the usual size {size} on axis {axis}"
                detail = _shape_of(profile.indices[odd], profile.shapes[odd])
                advice = list(self._size_advice(profile, axis))
                yield make_finding(
                    record, "size", path, profile.indices[odd], fault, detail, advice
                )

    def _size_advice(self, profile: Profile, axis: int) -> Iterator[Advice]:
        is_dense = "sparse" not in profile.signature.type
        if is_channel_axis(profile, axis):
            yield "Give them the same channels in the dataset. Padding would add a fake channel."
        elif profile.variable_axes or not is_dense or profile.role is not Role.USUAL:
            yield "Fix or leave out those samples."
        else:
            varying = profile.varying()
            dim = suggested_dim(varying, profile.signature.rank)
            options = {"dtype": exact_dtype(profile)} if profile.mixes_numbers else {}
            padding = Pad(dim=dim, **options)  # type: ignore[arg-type]
            yield self._fitter.offer("If that size is right, pad it", {profile.path: padding})
            sizes, counts = np.unique(profile.shapes[:, varying], axis=0, return_counts=True)
            tally = Counter(dict(zip(map(tuple, sizes.tolist()), counts.tolist())))
            if fixed := fixed_size(dim, tally, options):
                yield self._fitter.offer(fixed[0], {profile.path: fixed[1]})
                extents = self._record.extents.get(profile.path)
                shape = profile.shapes.max(0).tolist()
                is_float = "float" in str(profile.signature.dtype)
                if is_float and extents and may_be_log_features(shape, varying, *extents.whole()):
                    yield 'For decibels or logarithms, add value="min" to the Pad.'

    def _numbers(self, profile: Profile, tried: bool) -> Iterator[Finding]:
        record, path = self._record, profile.path
        is_checked = profile.role is not Role.INNER or _is_array(profile.signature)
        if is_checked and (group := record.marked.get((path, Mark.NONFINITE))):
            yield make_finding(record, "nonfinite", path, group.indices(), "holds NaN or infinity")
        group = record.marked.get((path, Mark.ROUNDED))
        if group and (tried or (profile.role is Role.USUAL and is_rounded(profile))):
            fault = "holds Python floats that float32 would round by more than 0.5"
            advice = [f"Give its rule dtype=torch.{exact_dtype(profile)}."]
            yield make_finding(record, "rounding", path, group.indices(), fault, None, advice)

    def _length(self, departure: shared_lengths.Departure) -> Finding:
        own, partner, indices = departure
        return make_finding(
            self._record,
            "length",
            own.path,
            indices,
            f"differs in length from {subject_of(partner.path)}, which it usually matches",
            lambda index: f"length {own.sizes[index]}, against {partner.sizes[index]}",
            ["Fix or leave out those samples. Padding would hide that they do not line up."],
        )


def _holds_integers(profile: Profile) -> bool:
    return "int" in str(profile.signature.dtype) or profile.signature.dtype == "bool"


def _are_tokens(path: FieldPath, usual: ranges.Extent) -> bool:
    """A token's id may be anywhere in its vocabulary, however rare."""
    name = str(path[-1]).lower() if path else ""
    is_named = "token" in name or name.endswith(("input_ids", "word_ids")) or name == "ids"
    return is_named or usual[1] >= _MOST_CLASSES


def _is_array(signature: ValueSignature) -> bool:
    return signature.kind is Kind.NUMERIC and signature.type not in ("list", "number")


def _stands_out(profile: Profile, count: int) -> bool:
    """Whether `count` samples are outliers. A list may mix unlike items, such as image and mask."""
    return profile.role is not Role.INNER or is_rare(count, profile.count())


def _is_array_or_image(signature: ValueSignature) -> bool:
    return _is_array(signature) or signature.type.startswith(IMAGE)


def _by_difference(profile: Profile) -> dict[str, Members]:
    """Group the odd values. Inside a value that is kept whole, only rare odd arrays count."""
    found: dict[str, Members] = {}
    for other, group in profile.odd.items():
        are_arrays = all(map(_is_array_or_image, (other, profile.signature)))
        if (profile.role is not Role.INNER or are_arrays) and _stands_out(profile, group.count):
            kind = _difference(other, profile.signature)
            found.setdefault(kind, []).append((other, group.indices()))
    return found


def _shape_of(indices: Indices, shapes: Indices) -> Callable[[int], str]:
    return lambda index: f"shape {shapes[np.searchsorted(indices, index)].tolist()}"


def _difference(other: ValueSignature, usual: ValueSignature) -> str:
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


def _trait(kind: str, other: ValueSignature, usual: ValueSignature) -> str:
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
