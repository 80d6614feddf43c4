"""Give the sampler the `multiple_of` and `boundaries` that the collate function pads to.

Nothing says which field the lengths are of, or in which unit. So a few samples are read, and each
axis of the lengths takes the rounding of the padded axis whose sizes are nearest to its own.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from padcollate.rules.rounding import Rounding
from padcollate.sampling.lengths import Fields, Lengths
from padcollate.sampling.sizes import (
    BucketLimits,
    TruncatingBoundaries,
    check_by_field,
    of_field,
)
from padcollate.structure.kinds import Sample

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
    """The two options for the sampler, given the user's own and `budget`."""
    if not hasattr(collate, "_sample_roundings") or not collate._rounds() or not len(dataset):
        return {}
    for option in ("budget", "multiple_of", "boundaries"):
        check_by_field(option, given.get(option), list(fields))
    order = np.argsort(next(iter(fields.values()))[0], kind="stable")
    indices = order[[int(share * len(order)) for share in _PROBED]].tolist()
    probed = _probe(dataset, collate, indices, workers)

    multiples, boundaries = {}, {}
    for name, axes in fields.items():
        own = {option: of_field(value, name) for option, value in given.items()}
        matches = [_nearest(axis, probed) for axis in axes]
        factors = [own.get("multiple_of"), *(m.rounding.multiple_of for m in matches if m)]
        BucketLimits(1, None, multiple_of=factors[0])  # the user's own is checked first
        multiples[name] = math.lcm(*filter(None, factors)) if any(factors) else None
        boundaries[name] = _boundaries(axes, matches, own)
    if None in fields:
        return {"multiple_of": multiples[None], "boundaries": boundaries[None]}
    return {"multiple_of": multiples, "boundaries": boundaries}


def _probe(
    dataset: Any, collate: Any, indices: list[int], workers: Mapping[str, Any]
) -> dict[int, list[Rounding]]:
    """In a worker if the loader has any, since a dataset may work only there."""
    options = {**workers, "num_workers": min(1, workers.get("num_workers", 0))}
    # With a generator of its own, the loader draws nothing from torch's.
    loader = DataLoader(
        dataset,
        batch_sampler=[[index] for index in indices],
        collate_fn=functools.partial(_roundings, collate),
        generator=torch.Generator(),
        **options,
    )
    return {index: found for index, found in zip(indices, list(loader)) if found}


def _roundings(collate: Any, samples: Sequence[Sample]) -> list[Rounding]:
    found: list[Rounding] = collate._sample_roundings(samples[0])
    return found


def _nearest(lengths: Lengths, probed: Mapping[int, list[Rounding]]) -> _Match | None:
    """Of fields that are equally near, such as tokens and their labels, one that rounds wins."""
    wanted = lengths[list(probed)]
    matches = [
        _Match(axis[0], np.abs(wanted - [each.size for each in axis]).sum() / (wanted.sum() or 1))
        for axis in zip(*probed.values())
    ]
    return min(
        (match for match in matches if match.error <= _TOLERANCE),
        key=lambda match: (
            match.error,
            not match.rounding.boundaries,
            -(match.rounding.multiple_of or 0),
        ),
        default=None,
    )


def _boundaries(axes: list[Lengths], matches: list[_Match | None], own: dict[str, Any]) -> Any:
    """One list serves all of a field's axes, so it is that of the axis which allows most."""
    found = [(m.rounding.boundaries, m) for m in matches if m and m.rounding.boundaries]
    if not found:
        return own.get("boundaries")
    steps, (rounding, error) = max(found, key=lambda pair: pair[0][-1])
    is_certain = not error and len(found) == len(axes)
    if own.get("boundaries") is not None:
        checked = BucketLimits(1, None, boundaries=own["boundaries"])
        if is_certain and not rounding.is_converted and len(axes) == 1:
            _check_agree(axes[0], checked, steps)
        return checked.boundaries
    if len(steps) == 1 and own.get("budget") is None:
        return None  # there is one shape anyway, and samples of similar length may stay together
    if rounding.truncates and len(found) == len(axes):
        return TruncatingBoundaries(steps)
    # Where the lengths are only near the sizes, it is for the rule to say what is too long.
    longest = max(axis.max().item() for axis in axes)
    return steps if is_certain or longest <= steps[-1] else (*steps, longest)


def _check_agree(lengths: Lengths, given: BucketLimits, rule: tuple[int, ...]) -> None:
    steps = list(given.boundaries or ())
    lengths = lengths[lengths <= min(steps[-1], rule[-1])]
    planned, padded = (
        given.rounded_up(lengths),
        BucketLimits(1, None, boundaries=rule).rounded_up(lengths),
    )
    if len(wrong := np.flatnonzero(planned != padded)):
        raise ValueError(
            f"boundaries={steps!r:.200} contradicts the collate rule, which pads a length of "
            f"{lengths[wrong[0]]} to {padded[wrong[0]]} and not to {planned[wrong[0]]}. Leave "
            "boundaries out of make_loader, which takes them from the rule."
        )
