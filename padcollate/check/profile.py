"""Work out what each field is meant to be: its usual signature and its variable axes."""

from collections import Counter
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from padcollate.check.observe import UNEVEN, ValueSignature
from padcollate.check.record import Group, ScanRecord
from padcollate.fields.field import Path
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Kind

# What at most this share of samples has is taken for a mistake.
_RARE = 0.05
_CHANNELS = ({1, 2, 6, 8}, {1, 3, 4})
_LONG_AXIS = 16


@dataclass
class Profile:
    path: Path
    signature: ValueSignature
    # The samples of the usual signature, and their `[samples, rank]` shapes.
    indices: Indices
    shapes: Indices
    odd: dict[ValueSignature, Group]
    mixes_numbers: bool = False
    has_empty_lists: bool = False
    variable_axes: tuple[int, ...] = ()
    # The samples whose axes are in another order, and their shapes.
    swapped: tuple[Indices, Indices] | None = None

    def usual_size(self, axis: int) -> int:
        sizes, counts = np.unique(self.shapes[:, axis], return_counts=True)
        return int(sizes[counts.argmax()])

    def varying(self) -> list[int]:
        return [axis for axis, sizes in enumerate(self.shapes.T) if sizes.min() < sizes.max()]

    def length_axes(self) -> list[int]:
        """The axes whose sizes multiply to a sample's length."""
        return list(self.variable_axes) or self.varying() or [self.signature.rank - 1]


def profiles(record: ScanRecord) -> list[Profile]:
    """The fields of the usual structure, containers included, parents first."""
    found: dict[Path, Profile] = {}
    for path, groups in record.fields.items():
        parent = found.get(path[:-1])
        if not path or (parent and path[-1] in (parent.signature.keys or ())):
            found[path] = _profile(path, groups)
    for profile in found.values():
        _set_swapped_aside(profile)
        profile.variable_axes = tuple(a for a in profile.varying() if _is_variable(profile, a))
    for profile in found.values():
        if profile.signature.dtype == "uint8" and profile.shapes.shape[1:] == (2,):
            _allow_for_orb(profile, [p for p in found.values() if p.path[:-1] == profile.path[:-1]])
    return list(found.values())


def _is_rare(count: int, total: int) -> bool:
    return count <= max(1, _RARE * total) and total - count >= 3


def _profile(path: Path, groups: dict[ValueSignature, Group]) -> Profile:
    floats = Counter[ValueSignature]()
    for signature, group in groups.items():
        if signature.dtype in ("float32", "float64") and signature.python:
            floats[signature._replace(dtype="int64")] += group.count
    same: dict[ValueSignature, list[ValueSignature]] = {}
    for signature, group in groups.items():
        key = signature._replace(python=False)
        # JSON writes 1.0 as 1, so ints among floats mean nothing. A rare float among ints does.
        if floats[signature] and not _is_rare(floats[signature], floats[signature] + group.count):
            key = key._replace(dtype="float32" if signature.rank else "float64")
        same.setdefault(key, []).append(signature)

    def support(key: ValueSignature) -> tuple[bool, int]:
        return key.kind not in (Kind.NONE, Kind.EMPTY_LIST), sum(groups[f].count for f in same[key])

    usual = max(same, key=support)
    members = same[usual]
    indices = [groups[signature].indices() for signature in members]
    shapes = [groups[signature].shapes() for signature in members]
    odd = {signature: group for signature, group in groups.items() if signature not in members}
    empty = next((signature for signature in odd if signature.kind is Kind.EMPTY_LIST), None)
    takes_empty = empty is not None and (usual.rank > 0 or "list" in usual.type)
    if empty is not None and takes_empty:
        indices.append(odd.pop(empty).indices())
        shapes.append(np.repeat(shapes[0][:1], len(indices[-1]), 0))
        shapes[-1][:, :1] = 0
    if usual.kind is Kind.NONE:
        odd = dict(groups)
    if usual == UNEVEN:  # lists of lists that are seldom rectangles are data of their own kind
        odd = {signature: group for signature, group in odd.items() if signature.type != "list"}
    mixes = len({signature.dtype for signature in members}) > 1
    if len(indices) == 1:
        return Profile(path, usual, indices[0], shapes[0], odd)
    order = np.argsort(joined := np.concatenate(indices))
    return Profile(
        path, usual, joined[order], np.concatenate(shapes)[order], odd, mixes, takes_empty
    )


def _set_swapped_aside(profile: Profile) -> None:
    """Such as [time, 2] among [2, time], where both axes would seem to vary."""
    for axis, other in permutations(profile.varying(), 2):
        size = profile.usual_size(axis)
        here, there = (profile.shapes[:, [axis, other]] == size).T
        # Portrait and landscape pictures swap two long axes beside their channels.
        if (
            (profile.signature.rank == 2 or size <= 8)
            and here.mean() >= 0.5 > there[here].mean()
            and there[~here].all()
        ):
            profile.swapped = profile.indices[~here], profile.shapes[~here]
            profile.indices, profile.shapes = profile.indices[here], profile.shapes[here]
            return


def is_channel_axis(profile: Profile, axis: int) -> bool:
    """Mono beside stereo, or grey beside colour: padding would invent a channel."""
    sizes = set(np.unique(profile.shapes[:, axis]).tolist())
    others = np.delete(profile.shapes, axis, 1)
    long = others.size > 0 and np.median(others, 0).max() >= _LONG_AXIS
    return bool(long) and any(sizes <= family for family in _CHANNELS)


def _is_variable(profile: Profile, axis: int) -> bool:
    if "sparse" in profile.signature.type or is_channel_axis(profile, axis):
        return False
    total = len(profile.shapes)
    sizes, counts = np.unique(profile.shapes[:, axis], return_counts=True)
    others = total - int(counts.max())
    tokens = profile.signature.rank == 1 and profile.signature.dtype in ("int32", "int64")
    if tokens and len(sizes) >= 5 and counts.argmax() == len(sizes) - 1:
        return True  # most were cut at a maximum length
    if _is_rare(others, total) or (len(sizes) <= 3 and others <= 2 * _RARE * total):
        return False
    # Two sizes beside an axis that takes many are two settings, such as 64 and 80 mel bands.
    return len(sizes) > 2 or all(len(np.unique(column)) <= 10 for column in profile.shapes.T)


def _allow_for_orb(descriptors: Profile, siblings: list[Profile]) -> None:
    """Nearly every photograph reaches ORB's cap on keypoints, and the rest are no mistake."""
    counts = descriptors.shapes[:, 0]
    if descriptors.usual_size(1) == 32 and 0 in descriptors.varying():
        for profile in siblings:
            if profile.signature.rank and np.array_equal(profile.shapes[:, 0], counts):
                profile.variable_axes = tuple(sorted({0, *profile.variable_axes}))
