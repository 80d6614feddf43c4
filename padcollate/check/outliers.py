"""Find samples that collate but look wrong: values far out, and fields that do not line up."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padcollate.check.profile import RARE_SHARE, Profile, Profiles, Role, is_rare
from padcollate.check.scan import ScanRecord
from padcollate.sampling.lengths import Indices
from padcollate.structure.walk import FieldPath

# A sample is far out if the gap to the others is this many times their whole range.
_FAR = 10
_FEWEST_OTHERS = 7
_IGNORED_LABEL = -100
_MOST_CLASSES = 256
# Each mismatch in length must be outweighed by this many matching samples of an uncommon length.
_EVIDENCE = 4


def far_out(profile: Profile) -> NDArray[np.bool_]:
    """For each row of the field's extents, whether a wide gap parts it from nearly all others."""
    _, lows, highs = profile.extents.T
    nothing = np.zeros(len(lows), bool)
    rare = min(max(1, int(RARE_SHARE * len(lows))), len(lows) - _FEWEST_OTHERS)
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
    profiles: Profiles, record: ScanRecord
) -> Iterator[tuple[Lengths, Lengths, Indices]]:
    """Find fields that nearly always have one length, such as tokens and their labels.

    Yields a field's lengths, the lengths that the others agree on, and the samples that differ.
    """
    families: list[list[Lengths]] = []
    for own in [*_lengths_in_frames(profiles, record), *_varying_lengths(profiles, record)]:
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
        agreed = table[leaders, np.arange(record.count)]
        for member in family:
            odd = np.flatnonzero((member.sizes != agreed) & (member.sizes >= 0) & (agreed >= 0))
            if len(odd):
                yield member, Lengths(family[leaders[odd[0]]].path, agreed), odd


def _lengths_in_frames(profiles: Profiles, record: ScanRecord) -> Iterator[Lengths]:
    """The lengths that a collate function gives in another unit, as for a waveform's features."""
    for path, pairs in record.padded_lengths.items():
        profile = profiles.get(path)
        if profile is not None and profile.variable_axes:
            sizes = np.full(record.count, -1)
            sizes[pairs[::2]] = pairs[1::2]
            if (sizes[profile.indices, None] != profile.shapes).all(1).mean() > 0.5:
                yield Lengths(path, sizes)


def _varying_lengths(profiles: Profiles, record: ScanRecord) -> Iterator[Lengths]:
    for profile in profiles.values():
        rank = profile.signature.rank
        is_list = not rank and profile.groups[profile.usual[0]].shapes().size
        axes = [0] if is_list else profile.variable_axes
        for axis in axes if profile.role is Role.USUAL else ():
            sizes = np.full(record.count, -1)
            for signature, group in profile.groups.items():
                if group.shapes().size and (not axis or signature.rank == rank):
                    sizes[group.indices()] = group.shapes()[:, axis]
            yield Lengths(profile.path, sizes)


def _shared(first: Lengths, second: Lengths) -> bool:
    both = (first.sizes >= 0) & (second.sizes >= 0)
    same = both & (first.sizes == second.sizes)
    exceptions = int(np.count_nonzero(both & ~same))
    if not same.any() or not is_rare(exceptions, int(np.count_nonzero(both))):
        return False
    # Two fields that are mostly cut to one maximum agree by accident.
    unusual = same.sum() - np.unique(first.sizes[same], return_counts=True)[1].max()
    return bool(unusual >= _EVIDENCE * max(1, exceptions))
