"""Work out what each field is meant to be: its usual form, and the axes that vary by nature."""

from collections import Counter
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from padcollate.check.ledger import Group, Ledger
from padcollate.check.observe import UNEVEN, Form
from padcollate.fields.field import Path
from padcollate.fields.kinds import Kind
from padcollate.sampling.lengths import Indices

# What at most this share of samples has is taken for a mistake.
_RARE = 0.05
_CHANNELS = ({1, 2, 6, 8}, {1, 3, 4})
_LONG_AXIS = 16


@dataclass
class Profile:
    path: Path
    form: Form
    # The samples of the usual form, and their `[samples, rank]` shapes.
    indices: Indices
    shapes: Indices
    odd: dict[Form, Group]
    mixes_numbers: bool = False
    has_empty_lists: bool = False
    natural: tuple[int, ...] = ()
    # The samples whose axes are in another order, and their shapes.
    swapped: tuple[Indices, Indices] | None = None

    def usual_size(self, axis: int) -> int:
        sizes, counts = np.unique(self.shapes[:, axis], return_counts=True)
        return int(sizes[counts.argmax()])

    def varying(self) -> list[int]:
        return [axis for axis, sizes in enumerate(self.shapes.T) if sizes.min() < sizes.max()]

    def length_axes(self) -> list[int]:
        """The axes whose sizes multiply to a sample's length."""
        return list(self.natural) or self.varying() or [self.form.rank - 1]


def profiles(ledger: Ledger) -> list[Profile]:
    """The fields of the usual structure, containers included, parents first."""
    found: dict[Path, Profile] = {}
    for path, groups in ledger.fields.items():
        parent = found.get(path[:-1])
        if not path or (parent and path[-1] in (parent.form.keys or ())):
            found[path] = _profile(path, groups)
    for profile in found.values():
        _set_swapped_aside(profile)
        profile.natural = tuple(a for a in profile.varying() if _is_natural(profile, a))
    for profile in found.values():
        if profile.form.dtype == "uint8" and profile.shapes.shape[1:] == (2,):
            _allow_for_orb(profile, [p for p in found.values() if p.path[:-1] == profile.path[:-1]])
    return list(found.values())


def _is_rare(count: int, total: int) -> bool:
    return count <= max(1, _RARE * total) and total - count >= 3


def _profile(path: Path, groups: dict[Form, Group]) -> Profile:
    floats = Counter[Form]()
    for form, group in groups.items():
        if form.dtype in ("float32", "float64") and form.python:
            floats[form._replace(dtype="int64")] += group.count
    same: dict[Form, list[Form]] = {}
    for form, group in groups.items():
        key = form._replace(python=False)
        # JSON writes 1.0 as 1, so ints among floats mean nothing. A rare float among ints does.
        if floats[form] and not _is_rare(floats[form], floats[form] + group.count):
            key = key._replace(dtype="float32" if form.rank else "float64")
        same.setdefault(key, []).append(form)

    def support(key: Form) -> tuple[bool, int]:
        return key.kind not in (Kind.NONE, Kind.EMPTY_LIST), sum(groups[f].count for f in same[key])

    usual = max(same, key=support)
    members = same[usual]
    indices = [groups[form].indices() for form in members]
    shapes = [groups[form].shapes() for form in members]
    odd = {form: group for form, group in groups.items() if form not in members}
    empty = next((form for form in odd if form.kind is Kind.EMPTY_LIST), None)
    takes_empty = empty is not None and (usual.rank > 0 or "list" in usual.type)
    if empty is not None and takes_empty:
        indices.append(odd.pop(empty).indices())
        shapes.append(np.repeat(shapes[0][:1], len(indices[-1]), 0))
        shapes[-1][:, :1] = 0
    if usual.kind is Kind.NONE:
        odd = dict(groups)
    if usual == UNEVEN:  # lists of lists that are seldom rectangles are data of their own kind
        odd = {form: group for form, group in odd.items() if form.type != "list"}
    mixes = len({form.dtype for form in members}) > 1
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
            (profile.form.rank == 2 or size <= 8)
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


def _is_natural(profile: Profile, axis: int) -> bool:
    if "sparse" in profile.form.type or is_channel_axis(profile, axis):
        return False
    total = len(profile.shapes)
    sizes, counts = np.unique(profile.shapes[:, axis], return_counts=True)
    others = total - int(counts.max())
    tokens = profile.form.rank == 1 and profile.form.dtype in ("int32", "int64")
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
            if profile.form.rank and np.array_equal(profile.shapes[:, 0], counts):
                profile.natural = tuple(sorted({0, *profile.natural}))
