"""Work out what each field is meant to be: its usual signature, sizes, values and partners."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from enum import Enum
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padcollate.check.describe import ITEM, OF_OBJECTS, UNEVEN, Extent, Signature
from padcollate.check.scan import Group, ScanRecord
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import CONTAINERS, Kind
from padcollate.structure.walk import FieldPath

# A trait that at most this fraction of samples has is treated as a mistake.
_RARE = 0.05
_CHANNELS = ({1, 2, 6, 8}, {1, 3, 4})
_LONG_AXIS = 16
# A sample is far out if the gap to the others is this many times their whole range.
_FAR = 10
_FEWEST_OTHERS = 7
_IGNORED_LABEL = -100
_MOST_CLASSES = 256
# Each mismatch in length must be outweighed by this many matching samples of an uncommon length.
_EVIDENCE = 4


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
        self.count = sum(group.count for group in self.groups.values())
        # A row of index, lowest and highest number for each sample that has finite numbers here.
        self.extents = np.asarray(record.extents.get(path, ())).reshape(-1, 3)
        # The usual signature, all those that count as the same, and the others.
        self.signature, self.usual = _usual_signatures(self.groups)
        self.odd = [found for found in self.groups if found not in self.usual]
        if self.signature.kind is Kind.NONE:
            self.odd = self.usual
        # The samples of the usual signatures, and their `[samples, rank]` shapes.
        self.indices, self.shapes = self._usual_samples()
        # The samples whose axes are in another order, and their shapes.
        self.swapped = self._set_swapped_aside()
        self.variable_axes = tuple(axis for axis in self.varying() if _is_variable(self, axis))

    def is_usual_field(self) -> bool:
        """Whether the usual samples have it, and not as an item of a list."""
        return self.role is not Role.RARE and ITEM not in self.path

    def indices_of(self, signatures: Iterable[Signature]) -> Indices:
        found = [self.groups[signature].indices() for signature in signatures]
        return np.concatenate([np.zeros(0, np.int64), *found])

    def extent(self, rows: Indices | slice = slice(None)) -> Extent:
        """The lowest and highest number in these rows of `extents`."""
        return float(self.extents[rows, 1].min()), float(self.extents[rows, 2].max())

    def usual_size(self, axis: int) -> int:
        return _mode(self.shapes[:, axis])

    def varying(self) -> list[int]:
        return [axis for axis, sizes in enumerate(self.shapes.T) if sizes.min() < sizes.max()]

    def length_axes(self) -> list[int]:
        """The axes whose sizes multiply to a sample's length."""
        return list(self.variable_axes) or self.varying() or [self.signature.rank - 1]

    def _usual_samples(self) -> tuple[Indices, Indices]:
        rank = self.signature.rank
        shapes = {found: self.groups[found].shapes()[:, :rank] for found in self.usual}
        for empty in [found for found in self.usual if found.rank < rank]:
            # `[]` counts as the usual shape with nothing on its first axis.
            others = np.concatenate([shapes[found] for found in shapes if found != empty])
            shapes[empty] = np.tile([0, *map(_mode, others.T[1:])], (self.groups[empty].count, 1))
        indices = self.indices_of(self.usual)
        if len(shapes) == 1:
            return indices, shapes[self.usual[0]]
        order = np.argsort(indices)
        return indices[order], np.concatenate(list(shapes.values()))[order]

    def _set_swapped_aside(self) -> tuple[Indices, Indices] | None:
        """Take out shapes such as [time, 2] among [2, time], which make both axes seem to vary."""
        for axis, other in permutations(self.varying(), 2):
            size = self.usual_size(axis)
            here, there = (self.shapes[:, [axis, other]] == size).T
            # Portrait and landscape pictures swap two long axes beside their channels.
            may_be_picture = self.signature.rank != 2 and size > 8
            is_mostly_here = here.mean() >= 0.5 > there[here].mean()
            if is_mostly_here and there[~here].all() and not may_be_picture:
                swapped = self.indices[~here], self.shapes[~here]
                self.indices, self.shapes = self.indices[here], self.shapes[here]
                return swapped
        return None


def profiles(record: ScanRecord) -> dict[FieldPath, Profile]:
    """Every field that was seen, containers included, parents first."""
    found: dict[FieldPath, Profile] = {}
    for path in record.fields:
        if not path:
            found[path] = Profile(record, path, Role.USUAL)
        elif parent := found.get(path[:-1]):
            found[path] = parent.children[path[-1]] = Profile(record, path, _role(path, parent))
    for profile in filter(_is_like_descriptors, found.values()):
        _allow_for_orb(profile, found.values())
    return found


def _mode(sizes: Indices) -> int:
    found, counts = np.unique(sizes, return_counts=True)
    return int(found[counts.argmax()])


def is_rare(count: int, total: int) -> bool:
    return count <= max(1, _RARE * total) and total - count >= 3


def _role(path: FieldPath, parent: Profile) -> Role:
    if path[-1] is ITEM:
        return Role.RARE if parent.role is Role.RARE else Role.INNER
    is_usual = path[-1] in (parent.signature.keys or ())
    if is_usual or parent.role is Role.INNER:
        return parent.role
    return Role.RARE


def _usual_signatures(groups: Mapping[Signature, Group]) -> tuple[Signature, list[Signature]]:
    """The signature that most samples have, and all those that count as the same."""
    alike = _alike_signatures(groups)

    def support(key: Signature) -> tuple[bool, int]:
        count = sum(groups[signature].count for signature in alike[key])
        return key.kind not in (Kind.NONE, Kind.EMPTY_LIST), count

    usual = max(alike, key=support)
    is_nested_list = usual.type == "list" and usual.rank > 1
    if is_nested_list and UNEVEN in groups:
        uneven = groups[UNEVEN].count
        if not is_rare(uneven, uneven + support(usual)[1]):
            usual = UNEVEN  # most are rectangular only because they have a single row
    return usual, _counting_as(usual, alike[usual], groups)


def _counting_as(
    usual: Signature, members: list[Signature], groups: Mapping[Signature, Group]
) -> list[Signature]:
    """`members`, and the other lists that the usual signature's rule takes too."""
    if usual in (UNEVEN, OF_OBJECTS):  # these are kept as they are, so any other list is fine too
        members += [found for found in groups if found.type == "list"]
    if usual.rank or ("list" in usual.type and usual.kind not in CONTAINERS):
        members += [found for found in groups if found.kind is Kind.EMPTY_LIST]
    return list(dict.fromkeys(members))


def _alike_signatures(groups: Mapping[Signature, Group]) -> dict[Signature, list[Signature]]:
    python = Counter[Signature]()
    for signature, group in groups.items():
        python[signature.essentials()] += group.count * signature.python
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
    if is_rare(others, total) or (len(sizes) <= 3 and others <= 2 * _RARE * total):
        return False
    # If another axis has many sizes, an axis with just two indicates mixed settings, such as 64 and
    # 80 mel bands.
    return len(sizes) > 2 or all(len(np.unique(column)) <= 10 for column in profile.shapes.T)


def _is_like_descriptors(profile: Profile) -> bool:
    is_bytes = profile.signature.dtype == "uint8"
    return is_bytes and profile.shapes.shape[1:] == (2,) and profile.usual_size(1) == 32


def _allow_for_orb(descriptors: Profile, found: Iterable[Profile]) -> None:
    """Treat ORB's keypoint count as variable, although nearly every photograph reaches the cap."""
    if 0 not in descriptors.varying():
        return
    counts = descriptors.shapes[:, 0]
    for profile in found:
        is_sibling = profile.path[:-1] == descriptors.path[:-1]
        if is_sibling and profile.signature.rank and np.array_equal(profile.shapes[:, 0], counts):
            profile.variable_axes = tuple(sorted({0, *profile.variable_axes}))


def far_out(profile: Profile) -> NDArray[np.bool_]:
    """For each row of the field's extents, whether a wide gap parts it from nearly all others."""
    _, lows, highs = profile.extents.T
    nothing = np.zeros(len(lows), bool)
    rare = min(max(1, int(_RARE * len(lows))), len(lows) - _FEWEST_OTHERS)
    if rare < 1:
        return nothing
    are_integers = "int" in str(profile.signature.dtype) or profile.signature.dtype == "bool"
    if are_integers:
        lows = np.where(lows == _IGNORED_LABEL, np.maximum(highs, 0), lows)
        highs = np.maximum(lows, highs)
    # Whole numbers that are all equal, as rare labels are, still differ by steps of 1.
    least = float(are_integers)
    is_far = _above(highs, lows, rare, least) | _above(-lows, -highs, rare, least)
    if are_integers and profile.signature.rank and _are_tokens(profile.path, highs[~is_far].max()):
        return nothing
    return is_far


def _above(highs: NDArray[Any], lows: NDArray[Any], rare: int, least: float) -> NDArray[np.bool_]:
    """Which `highs`, of at most `rare`, lie above a wide gap."""
    tops, bottom = np.sort(highs)[-rare - 1 :], np.sort(lows)[rare]
    spans = np.maximum.reduce([tops[:-1] - bottom, np.abs(tops[:-1]), np.full(rare, least)])
    (gaps,) = np.nonzero((np.diff(tops) > _FAR * spans) & (spans > 0))
    is_above: NDArray[np.bool_] = highs > (tops[gaps[0]] if len(gaps) else np.inf)
    return is_above


def _are_tokens(path: FieldPath, highest: float) -> bool:
    """Whether a field seems to hold token ids, which may be anywhere in their vocabulary."""
    name = str(path[-1]).lower() if path else ""
    is_named = "token" in name or name.endswith(("input_ids", "word_ids")) or name == "ids"
    return is_named or highest >= _MOST_CLASSES


class Lengths(NamedTuple):
    """A field's size on one axis in each sample, and -1 where it has none."""

    path: FieldPath
    sizes: Indices


def unequal_lengths(
    found: list[Profile], record: ScanRecord
) -> Iterator[tuple[Lengths, Lengths, Indices]]:
    """Find fields that nearly always have one length, such as tokens and their labels.

    Yields a field's lengths, the lengths that the others agree on, and the samples that differ.
    """
    total, families = record.count, list[list[Lengths]]()
    given = list(_varying_lengths(found, total))
    for own in [*_lengths_in_frames(given, record), *given]:
        for family in families:
            # Never compare two axes of one field: most pictures may be square and a few not.
            if all(member.path != own.path for member in family) and _shared(family[0], own):
                family.append(own)
                break
        else:
            families.append([own])
    for family in families:
        table = np.stack([member.sizes for member in family])
        # Each sample's length by the majority of the fields, or by the earliest in a tie.
        leaders = np.stack([((table == row) & (row >= 0)).sum(0) for row in table[:8]]).argmax(0)
        agreed = table[leaders, np.arange(total)]
        for member in family:
            odd = np.flatnonzero((member.sizes != agreed) & (member.sizes >= 0) & (agreed >= 0))
            if len(odd):
                yield member, Lengths(family[leaders[odd[0]]].path, agreed), odd


def _varying_lengths(found: list[Profile], total: int) -> Iterator[Lengths]:
    for profile in found:
        rank = profile.signature.rank
        is_list = not rank and profile.groups[profile.usual[0]].shapes().size
        for axis in [0] if is_list else profile.variable_axes:
            sizes = np.full(total, -1)
            for signature, group in profile.groups.items():
                if group.shapes().size and (not axis or signature.rank == rank):
                    sizes[group.indices()] = group.shapes()[:, axis]
            yield Lengths(profile.path, sizes)


def _lengths_in_frames(given: list[Lengths], record: ScanRecord) -> Iterator[Lengths]:
    """The lengths that a collate function gives in another unit, as for a waveform's features."""
    for own in given:
        if own.path in record.padded_lengths:
            indices, lengths = np.array(record.padded_lengths[own.path]).reshape(-1, 2).T
            if (own.sizes[indices] != lengths).mean() > 0.5:
                sizes = np.full(record.count, -1)
                sizes[indices] = lengths
                yield Lengths(own.path, np.where(own.sizes < 0, -1, sizes))


def _shared(first: Lengths, second: Lengths) -> bool:
    both = (first.sizes >= 0) & (second.sizes >= 0)
    same = both & (first.sizes == second.sizes)
    exceptions = int(np.count_nonzero(both & ~same))
    if not same.any() or not is_rare(exceptions, int(np.count_nonzero(both))):
        return False
    # Two fields that are mostly cut to one maximum agree by accident.
    unusual = same.sum() - np.unique(first.sizes[same], return_counts=True)[1].max()
    return bool(unusual >= _EVIDENCE * max(1, exceptions))
