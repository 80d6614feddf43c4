"""Give the sampler the `multiple_of` and `boundaries` that the collate function pads to.

Nothing says which field the lengths are of, or in which unit. So a few samples are read, and each
axis of the lengths takes the rounding of the padded axis whose sizes are nearest to its own.
"""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from padcollate.collate.collator import first_samples_roundings, is_rounding
from padcollate.collate.rules.base import Rounding
from padcollate.loading.sample_shapes import probe
from padcollate.sampling.lengths import Fields, Lengths, longest_first
from padcollate.sampling.sizes import (
    BY_FIELD,
    BucketLimits,
    ShiftedMultiple,
    TruncatingBoundaries,
    check_by_field,
    of_field,
)

# The samples that are read, as quantiles of the lengths.
_PROBED = (0.5, 0.7, 0.9)
# How far the sizes may be from the lengths, as after adding special tokens or changing the speed.
_TOLERANCE = 0.25


class _Match(NamedTuple):
    rounding: Rounding
    # The mean difference between the sizes and the lengths, as a share of the lengths.
    error: float


def rounding_options(
    dataset: Any,
    collate: Any,
    fields: Fields,
    given: Mapping[str, Any],
    workers: Mapping[str, Any],
) -> dict[str, Any]:
    """The two options for the sampler, given the options that the user has set."""
    if not is_rounding(collate) or not len(dataset):
        return {}
    for option in BY_FIELD:
        check_by_field(option, given.get(option), list(fields))
    probed = _probe(dataset, collate, next(iter(fields.values()))[0], workers)

    multiples, boundaries, is_matched = {}, {}, False
    for name, axes in fields.items():
        own = {option: of_field(given.get(option), name) for option in BY_FIELD}
        matches = [_nearest(axis, probed) for axis in axes]
        is_matched |= any(matches)
        multiples[name] = _multiple([match.rounding for match in matches if match], own)
        boundaries[name] = _boundaries(axes, matches, own)
    if not is_matched and not given.keys() & {"multiple_of", "boundaries"}:
        warnings.warn(
            "The collate function rounds sizes up, and make_loader cannot tell what that means for "
            "these lengths, so batches may exceed a budget and have many shapes. Pass multiple_of "
            "or boundaries in the unit of the lengths, or multiple_of=1 if their field is not "
            "rounded.",
            stacklevel=4,
        )
    if None in fields:
        return {"multiple_of": multiples[None], "boundaries": boundaries[None]}
    return {"multiple_of": multiples, "boundaries": boundaries}


def _probe(
    dataset: Any, collate: Any, lengths: Lengths, workers: Mapping[str, Any]
) -> dict[int, list[Rounding]]:
    """The roundings of a few samples, by index."""
    order = longest_first(lengths)[::-1]
    indices = order[[int(share * len(order)) for share in _PROBED]].tolist()
    describe = functools.partial(first_samples_roundings, collate)
    described = probe(dataset, indices, describe, workers)
    return {index: found for index, found in zip(indices, described) if found}


def _nearest(lengths: Lengths, probed: Mapping[int, list[Rounding]]) -> _Match | None:
    """Of fields that are equally near, such as tokens and their labels, one that rounds wins."""
    # Samples may list their fields in different orders, so an axis is known by its rounding.
    matches = []
    for rounding in next(iter(probed.values()), []):
        misses = [
            min((abs(r.size - lengths[index]) for r in found if r[1:] == rounding[1:]), default=0)
            for index, found in probed.items()
        ]
        matches.append(_Match(rounding, sum(misses) / (lengths[list(probed)].sum() or 1)))
    return min(
        (match for match in matches if match.error <= _TOLERANCE),
        key=lambda match: (
            match.error,
            not match.rounding.boundaries,
            -(match.rounding.multiple_of or 0),
        ),
        default=None,
    )


def _multiple(roundings: list[Rounding], own: dict[str, Any]) -> int | None:
    """One that serves the user's own and all of a field's axes."""
    given = BucketLimits(1, None, multiple_of=own.get("multiple_of")).multiple_of
    factors = [factor for factor in (given, *(r.multiple_of for r in roundings)) if factor]
    if not factors:
        return None
    multiple = ShiftedMultiple(math.lcm(*factors))
    multiple.shift = max((rounding.shift for rounding in roundings), default=0)
    return multiple


def _boundaries(axes: list[Lengths], matches: list[_Match | None], own: dict[str, Any]) -> Any:
    """One list serves all of a field's axes, so it is that of the axis which allows most."""
    given = BucketLimits(1, None, boundaries=own.get("boundaries"))
    found = [(m.rounding.boundaries, m) for m in matches if m and m.rounding.boundaries]
    if not found:
        return given.boundaries
    steps, (rounding, error) = max(found, key=lambda pair: pair[0][-1])
    is_certain = not error and len(found) == len(axes)
    if given.boundaries is not None:
        if rounding.is_converted or (is_certain and len(axes) == 1):
            _check_agree(axes[0], given, steps, rounding.is_converted)
        if not rounding.is_converted:
            return given.boundaries
    if len(steps) == 1 and own.get("budget") is None:
        return None  # there is one shape anyway, and samples of similar length may stay together
    if rounding.truncates and len(found) == len(axes):
        return TruncatingBoundaries(steps)
    # Where the lengths are only near the sizes, it is for the rule to say what is too long.
    longest = max(axis.max().item() for axis in axes)
    if is_certain or longest <= steps[-1]:
        return steps
    return (*steps, longest)


def _check_agree(
    lengths: Lengths, given: BucketLimits, rule: tuple[int, ...], is_converted: bool
) -> None:
    """Boundaries that were converted by hand need only be near the rule's, which replace them."""
    steps = list(given.boundaries or ())
    if is_converted:
        agree = len(steps) == len(rule) and np.allclose(steps, rule, rtol=_TOLERANCE)
    else:
        lengths = lengths[lengths <= min(steps[-1], rule[-1])]
        padded = BucketLimits(1, None, boundaries=rule).rounded_up(lengths)
        agree = np.array_equal(given.rounded_up(lengths), padded)
    if not agree:
        raise ValueError(
            f"boundaries={steps!r:.200} contradicts the collate rule, whose boundaries are "
            f"{list(rule)!r:.200} in the unit of the lengths. Leave boundaries out of make_loader, "
            "which takes them from the rule."
        )
