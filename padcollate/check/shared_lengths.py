"""Find fields that have one length in nearly all samples, such as tokens and their labels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from padcollate.check.profile import Profile, is_rare
from padcollate.check.record import ScanRecord
from padcollate.sampling.lengths import Indices
from padcollate.structure.paths import FieldPath

# Samples that are compared first, to spare most pairs of fields a full comparison.
_PROBED = 200
# Each mismatch must be outweighed by this many matching samples of an uncommon length.
_EVIDENCE = 4


class Lengths(NamedTuple):
    path: FieldPath
    # One for each sample, and -1 where it has none.
    sizes: Indices


class Departure(NamedTuple):
    """The samples in which a field's length is not that of its partner."""

    own: Lengths
    partner: Lengths
    indices: Indices


def departures(record: ScanRecord, found: list[Profile]) -> Iterator[Departure]:
    for family in _families(list(_varying_lengths(record, found))):
        if len(family) < 2:
            continue
        table = np.stack([member.sizes for member in family])
        # Each sample's length by the majority of the fields, or by the earliest in a tie.
        votes = np.stack([((table == row) & (row >= 0)).sum(0) for row in table[:8]])
        leaders = votes.argmax(0)
        agreed = table[leaders, np.arange(record.count)]
        for member in family:
            odd = np.flatnonzero((member.sizes != agreed) & (member.sizes >= 0) & (agreed >= 0))
            if len(odd):
                partner = Lengths(family[leaders[odd[0]]].path, agreed)
                yield Departure(member, partner, odd)


def _varying_lengths(record: ScanRecord, found: list[Profile]) -> Iterator[Lengths]:
    for profile in found:
        counts = record.counts.get(profile.path)
        for axis in profile.variable_axes or ([0] if counts and not profile.signature.rank else ()):
            sizes = np.full(record.count, -1)
            for signature, group in record.fields[profile.path].items():
                if signature.rank == profile.signature.rank > axis or (signature.rank and not axis):
                    sizes[group.indices()] = group.shapes()[:, axis]
            if counts and not axis:
                sizes[counts.indices()] = counts.shapes()[:, 0]
            yield Lengths(profile.path, sizes)


def _families(candidates: list[Lengths]) -> list[list[Lengths]]:
    if not candidates:
        return []
    total = len(candidates[0].sizes)
    probed = np.linspace(0, total - 1, min(total, _PROBED)).astype(np.int64)
    heads = np.zeros((len(candidates), len(probed)), np.int64)
    families: list[list[Lengths]] = []
    for candidate in candidates:
        own, known = candidate.sizes[probed], heads[: len(families)]
        agreeing = ((known == own) | (known < 0) | (own < 0)).mean(1)
        for number in np.flatnonzero(agreeing >= 0.7).tolist():
            family = families[number]
            # Never compare two axes of one field: most pictures may be square and a few not.
            if all(m.path != candidate.path for m in family) and _shared(family[0], candidate):
                family.append(candidate)
                break
        else:
            heads[len(families)] = own
            families.append([candidate])
    return families


def _shared(first: Lengths, second: Lengths) -> bool:
    both = (first.sizes >= 0) & (second.sizes >= 0)
    same = both & (first.sizes == second.sizes)
    exceptions = int(both.sum() - same.sum())
    if not same.any() or not is_rare(exceptions, int(both.sum())):
        return False
    # Two fields that are mostly cut to one maximum agree by accident.
    unusual = same.sum() - np.unique(first.sizes[same], return_counts=True)[1].max()
    return bool(unusual >= _EVIDENCE * max(1, exceptions))
