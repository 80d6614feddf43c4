"""Work out what each field is meant to be: its usual signature and its variable axes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import permutations

import numpy as np

from padcollate.check.observation import ITEM
from padcollate.check.record import Group, ScanRecord
from padcollate.check.signature import OF_OBJECTS, UNEVEN, Mark, ValueSignature, python_signature
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import CONTAINERS, Kind
from padcollate.structure.paths import FieldPath

# A trait that at most this fraction of samples has is treated as a mistake.
_RARE = 0.05
_CHANNELS = ({1, 2, 6, 8}, {1, 3, 4})
_LONG_AXIS = 16


class Role(Enum):
    USUAL = "in the usual structure"
    RARE = "under a key that the usual samples lack"
    INNER = "inside a list or an object that the report's Collate keeps whole"


@dataclass
class Profile:
    path: FieldPath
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

    role: Role = Role.USUAL
    # Whether every value is None or a list whose items were seen.
    has_only_lists: bool = False
    # How many values have each mark.
    marked: dict[Mark, int] = field(default_factory=dict)

    def count(self, *, without_none: bool = False) -> int:
        """How many values were seen, of any signature."""
        odd = (g.count for s, g in self.odd.items() if not (without_none and s.kind is Kind.NONE))
        usual = 0 if self.signature.kind is Kind.NONE else len(self.indices)
        return usual + sum(odd) + (len(self.swapped[0]) if self.swapped else 0)

    def has_none(self) -> bool:
        return any(other.kind is Kind.NONE for other in self.odd)

    def is_usual_field(self) -> bool:
        """Whether the usual samples have it, and not as an item of a list."""
        return self.role is not Role.RARE and ITEM not in self.path

    def has_one_type(self) -> bool:
        """Whether the containers differ at most in being None, or in having a named key."""
        usual = self.signature
        alike = (usual.kind is not Kind.SEQUENCE, usual.module)
        return all(s.kind is Kind.NONE or (True, s.module) == alike for s in self.odd)

    def usual_size(self, axis: int) -> int:
        return _mode(self.shapes[:, axis])

    def varying(self) -> list[int]:
        return [axis for axis, sizes in enumerate(self.shapes.T) if sizes.min() < sizes.max()]

    def length_axes(self) -> list[int]:
        """The axes whose sizes multiply to a sample's length."""
        return list(self.variable_axes) or self.varying() or [self.signature.rank - 1]


def profiles(record: ScanRecord) -> dict[FieldPath, Profile]:
    """Every field that was seen, containers included, parents first."""
    found: dict[FieldPath, Profile] = {}
    rows: dict[FieldPath, dict[ValueSignature, Group]] = {}
    for path, groups in record.fields.items():
        parent = found.get(path[:-1])
        if path and parent is None:
            continue
        marked = _marked(record, path)
        if parent and path[-1] is ITEM:
            groups = _with_rows(groups, rows[parent.path])
            marked = parent.marked | marked
        found[path] = profile = _profile(path, groups)
        rows[path] = groups
        profile.role = _role(path, parent) if parent else Role.USUAL
        profile.marked = marked
        _set_swapped_aside(profile)
        profile.variable_axes = tuple(a for a in profile.varying() if _is_variable(profile, a))
    for profile in filter(_is_like_descriptors, found.values()):
        _allow_for_orb(profile, found.values())
    return found


def _marked(record: ScanRecord, path: FieldPath) -> dict[Mark, int]:
    return {mark: record.marked[path, mark].count for mark in Mark if (path, mark) in record.marked}


def _mode(sizes: Indices) -> int:
    found, counts = np.unique(sizes, return_counts=True)
    return int(found[counts.argmax()])


def is_rare(count: int, total: int) -> bool:
    return count <= max(1, _RARE * total) and total - count >= 3


def _role(path: FieldPath, parent: Profile) -> Role:
    if path[-1] is ITEM or parent.signature.kept_whole:
        return Role.RARE if parent.role is Role.RARE else Role.INNER
    is_usual = path[-1] in (parent.signature.keys or ())
    return parent.role if is_usual or parent.role is Role.INNER else Role.RARE


def _is_list_or_none(signature: ValueSignature) -> bool:
    is_rectangle = signature.python and signature.rank > 0
    is_blank = signature.kind in (Kind.EMPTY_LIST, Kind.NONE)
    return is_rectangle or is_blank or signature in (UNEVEN, OF_OBJECTS)


def _with_rows(
    items: Mapping[ValueSignature, Group], lists: Mapping[ValueSignature, Group]
) -> dict[ValueSignature, Group]:
    """Add the rows of rectangular lists, which were recorded as arrays, to the items."""
    merged = dict(items)
    for signature, group in lists.items():
        if signature.python and signature.rank and group.shapes()[:, 0].any():
            counts, row = (
                group.shapes()[:, 0],
                python_signature(signature.dtype, signature.rank - 1),
            )
            indices, shapes = (
                group.indices().repeat(counts),
                group.shapes()[:, 1:].repeat(counts, 0),
            )
            if row in merged:
                indices = np.concatenate([merged[row].indices(), indices])
                shapes = np.concatenate([merged[row].shapes(), shapes])
            order = np.argsort(indices, kind="stable")
            merged[row] = Group.of(indices[order], shapes[order])
    return merged


def _profile(path: FieldPath, groups: dict[ValueSignature, Group]) -> Profile:
    usual, members = _usual_signature(groups)
    indices = [groups[signature].indices() for signature in members]
    shapes = [groups[signature].shapes() for signature in members]
    odd = {signature: group for signature, group in groups.items() if signature not in members}
    empty = _usual_empty_list(usual, odd)
    if empty is not None:
        indices.append(odd.pop(empty).indices())
        shapes.append(_empty_shapes(np.concatenate(shapes), len(indices[-1])))
    if usual.kind is Kind.NONE:
        odd = dict(groups)
    if usual in (UNEVEN, OF_OBJECTS):  # these are kept as they are, so any other list is fine too
        odd = {signature: group for signature, group in odd.items() if signature.type != "list"}
    return Profile(
        path,
        usual,
        *_in_index_order(indices, shapes),
        odd,
        mixes_numbers=len({signature.dtype for signature in members}) > 1,
        has_empty_lists=empty is not None,
        has_only_lists=all(map(_is_list_or_none, groups)),
    )


def _usual_signature(
    groups: Mapping[ValueSignature, Group],
) -> tuple[ValueSignature, list[ValueSignature]]:
    """The signature that most samples have, and all those that count as the same."""
    alike = _alike_signatures(groups)

    def support(key: ValueSignature) -> tuple[bool, int]:
        count = sum(groups[signature].count for signature in alike[key])
        return key.kind not in (Kind.NONE, Kind.EMPTY_LIST), count

    usual = max(alike, key=support)
    uneven = groups[UNEVEN].count if UNEVEN in groups else 0
    is_nested_list = usual.type == "list" and usual.rank > 1
    if uneven and is_nested_list and not is_rare(uneven, uneven + support(usual)[1]):
        usual = UNEVEN  # most are rectangular only because they have a single row
    return usual, alike[usual]


def _alike_signatures(
    groups: Mapping[ValueSignature, Group],
) -> dict[ValueSignature, list[ValueSignature]]:
    floats = Counter[ValueSignature]()
    for signature, group in groups.items():
        if signature.dtype in ("float32", "float64") and signature.python:
            floats[signature._replace(dtype="int64")] += group.count
    alike: dict[ValueSignature, list[ValueSignature]] = {}
    for signature, group in groups.items():
        key = signature._replace(python=False)
        # JSON may write 1.0 as 1, so ints among floats are normal. A rare float among ints is not.
        if floats[signature] and not is_rare(floats[signature], floats[signature] + group.count):
            key = key._replace(dtype="float32" if signature.rank else "float64")
        alike.setdefault(key, []).append(signature)
    return alike


def _usual_empty_list(
    usual: ValueSignature, others: Iterable[ValueSignature]
) -> ValueSignature | None:
    """The signature of `[]`, if some samples have that and it is an empty value of this field."""
    is_list = "list" in usual.type and usual.kind not in CONTAINERS
    if not usual.rank and not is_list:
        return None
    return next((other for other in others if other.kind is Kind.EMPTY_LIST), None)


def _empty_shapes(shapes: Indices, count: int) -> Indices:
    """`count` times the usual shape, with nothing on its first axis."""
    empty = np.tile(np.array([_mode(sizes) for sizes in shapes.T], np.int64), (count, 1))
    empty[:, :1] = 0
    return empty


def _in_index_order(indices: list[Indices], shapes: list[Indices]) -> tuple[Indices, Indices]:
    if len(indices) == 1:
        return indices[0], shapes[0]
    order = np.argsort(joined := np.concatenate(indices))
    return joined[order], np.concatenate(shapes)[order]


def _set_swapped_aside(profile: Profile) -> None:
    """Set aside shapes such as [time, 2] among [2, time], which make both axes seem to vary."""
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
