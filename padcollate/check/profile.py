"""Work out what each field is meant to be: its usual signature, and the axes that may vary."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum
from itertools import permutations
from typing import Any

import numpy as np

from padcollate.check.describe import ITEM, NESTED, UNEVEN, Extent, Signature
from padcollate.check.scan import Group, ScanRecord
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Kind
from padcollate.structure.walk import FieldPath

# A trait that at most this fraction of samples has is treated as a mistake.
RARE_SHARE = 0.05
_CHANNELS = ({1, 2, 6, 8}, {1, 3, 4})
_LONG_AXIS = 16


class Role(Enum):
    USUAL = "in the usual structure"
    RARE = "under a key that the usual samples lack"
    INNER = "inside a list that the report's Collate keeps whole"


class Profile:
    """One field across the whole dataset: what most samples have there, and which ones differ."""

    def __init__(self, record: ScanRecord, path: FieldPath, role: Role) -> None:
        self.path = path
        self.role = role
        self.children: dict[Hashable, Profile] = {}
        self.groups = record.fields[path]
        # A row of index, lowest and highest number for each sample that has finite numbers here.
        self.extents = np.asarray(record.extents.get(path, ())).reshape(-1, 3)
        # The usual signature, all those that count as the same, and the others.
        self.signature, self.usual = _usual_signatures(self.groups)
        self.odd = [s for s in self.groups if s not in self.usual or s.kind is Kind.NONE]
        # The samples of the usual signatures, and their `[samples, rank]` shapes.
        self.indices, self.shapes = self._usual_samples()
        # The samples whose axes are in another order.
        self.swapped = self._set_swapped_aside()
        self.variable_axes = tuple(axis for axis in self.varying() if _is_variable(self, axis))

    def indices_of(self, signatures: Iterable[Signature]) -> Indices:
        found = [self.groups[signature].indices() for signature in signatures]
        return np.concatenate([np.zeros(0, np.int64), *found])

    def extent(self, rows: Any = slice(None)) -> Extent:
        """The lowest and highest number in these rows of `extents`."""
        return float(self.extents[rows, 1].min()), float(self.extents[rows, 2].max())

    def usual_shape(self) -> list[int]:
        return list(map(_mode, self.shapes.T))

    def shape_text(self, index: int) -> str:
        """A sample's shape here. Of the items of a list, an unusual one is shown."""
        shapes = [g.shapes()[g.indices() == index].tolist() for g in self.groups.values()]
        own = [shape for found in shapes for shape in found if shape]
        if own:
            return f"shape {max(own, key=self.usual_shape().__ne__)}"
        return ""

    def varying(self) -> list[int]:
        return [axis for axis, sizes in enumerate(self.shapes.T) if sizes.min() < sizes.max()]

    def length_axes(self) -> list[int]:
        """The axes whose sizes multiply to a sample's length."""
        return list(self.variable_axes) or self.varying() or [self.signature.rank - 1]

    def _usual_samples(self) -> tuple[Indices, Indices]:
        rank = self.signature.rank
        shapes = {found: self.groups[found].shapes()[:, :rank] for found in self.usual}
        if len(shapes) == 1:
            return self.groups[self.usual[0]].indices(), shapes[self.usual[0]]
        for empty in [found for found in self.usual if found.rank < rank]:
            # `[]` counts as the usual shape with nothing on its first axis.
            others = np.concatenate([shapes[found] for found in shapes if found != empty])
            shapes[empty] = np.tile([0, *map(_mode, others.T[1:])], (len(self.groups[empty]), 1))
        indices = self.indices_of(self.usual)
        order = np.argsort(indices)
        return indices[order], np.concatenate(list(shapes.values()))[order]

    def _set_swapped_aside(self) -> Indices:
        """Take out shapes such as [time, 2] among [2, time], which make both axes seem to vary."""
        for axis, other in permutations(self.varying(), 2):
            size = _mode(self.shapes[:, axis])
            here, there = (self.shapes[:, [axis, other]] == size).T
            # Portrait and landscape pictures swap two long axes beside their channels.
            may_be_picture = self.signature.rank != 2 and size > 8
            is_mostly_here = here.mean() >= 0.5 > there[here].mean()
            if is_mostly_here and there[~here].all() and not may_be_picture:
                swapped: Indices = self.indices[~here]
                self.indices = self.indices[here]
                self.shapes = self.shapes[here]
                return swapped
        return self.indices[:0]


Profiles = Mapping[FieldPath, Profile]


def profiles(record: ScanRecord) -> Profiles:
    """Every field that was seen, containers included, parents first."""
    found: dict[FieldPath, Profile] = {}
    for path in record.fields:
        if not path:
            found[path] = Profile(record, path, Role.USUAL)
        elif parent := found.get(path[:-1]):
            found[path] = parent.children[path[-1]] = Profile(record, path, _role(path, parent))
    for profile in found.values():
        _allow_for_orb(profile, found.values())
    return found


def _mode(sizes: Indices) -> int:
    found, counts = np.unique(sizes, return_counts=True)
    return int(found[counts.argmax()])


def is_rare(count: int, total: int) -> bool:
    return count <= max(1, RARE_SHARE * total) and total - count >= 3


def _role(path: FieldPath, parent: Profile) -> Role:
    if parent.role is not Role.USUAL:
        return parent.role
    if path[-1] is ITEM:
        return Role.INNER
    if path[-1] in (parent.signature.keys or ()):
        return Role.USUAL
    return Role.RARE


def _usual_signatures(groups: Mapping[Signature, Group]) -> tuple[Signature, list[Signature]]:
    """The signature that most samples have, and all those that count as the same."""
    alike = _alike_signatures(groups)
    counts = {key: sum(len(groups[member]) for member in alike[key]) for key in alike}
    filled = [key for key in alike if key.kind not in (Kind.NONE, Kind.EMPTY_LIST)]
    usual = max(filled or alike, key=counts.__getitem__)
    is_nested_list = usual.type == "list" and usual.rank > 1 and UNEVEN in groups
    if is_nested_list and not is_rare(counts[UNEVEN], counts[UNEVEN] + counts[usual]):
        usual = UNEVEN  # most are rectangular only because they have a single row
    return usual, alike[usual] + [other for other in groups if _also_fits(other, usual)]


def _alike_signatures(groups: Mapping[Signature, Group]) -> dict[Signature, list[Signature]]:
    python = Counter[Signature]()
    for signature, group in groups.items():
        python[signature.essentials()] += len(group) * signature.python
    alike: dict[Signature, list[Signature]] = {}
    for signature in groups:
        key = signature.essentials()
        as_float = key._replace(dtype="float32" if key.rank else "float64")
        floats = python[as_float]
        # JSON may write 1.0 as 1, so ints among floats are normal. A rare float among ints is not.
        is_among_floats = floats and not is_rare(floats, floats + python[key])
        if signature.python and key.dtype == "int64" and is_among_floats:
            key = as_float
        alike.setdefault(key, []).append(signature)
    return alike


def _also_fits(other: Signature, usual: Signature) -> bool:
    """Whether `other` is a list of another sort that the usual signature's rule takes too."""
    if other.kind is Kind.EMPTY_LIST:
        return bool(usual.rank) or usual.kind is Kind.TEXT_LIST or usual in NESTED
    # Lists of objects are kept as they are.
    return usual in NESTED and other != usual and (other in NESTED or other.type == "list")


def is_channel_axis(profile: Profile, axis: int) -> bool:
    """Whether an axis holds channels, as in mono and stereo. Padding would add a fake channel."""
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
    if is_rare(others, total) or (len(sizes) <= 3 and others <= 2 * RARE_SHARE * total):
        return False
    # If another axis has many sizes, an axis with just two indicates mixed settings, such as 64 and
    # 80 mel bands.
    return len(sizes) > 2 or all(len(np.unique(column)) <= 10 for column in profile.shapes.T)


def _allow_for_orb(descriptors: Profile, found: Iterable[Profile]) -> None:
    """Treat ORB's keypoint count as variable, although nearly every photograph reaches the cap."""
    is_bytes = descriptors.signature.dtype == "uint8"
    if not is_bytes or descriptors.usual_shape()[1:] != [32] or 0 not in descriptors.varying():
        return
    counts = descriptors.shapes[:, 0]
    for profile in found:
        is_sibling = profile.path[:-1] == descriptors.path[:-1]
        if is_sibling and profile.signature.rank and np.array_equal(profile.shapes[:, 0], counts):
            profile.variable_axes = tuple(sorted({0, *profile.variable_axes}))
