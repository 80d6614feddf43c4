"""Try each sample with the user's own collate function, in a batch with typical samples."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Hashable
from itertools import chain, islice
from typing import Any

import numpy as np

from padcollate.check.profile import Profile, profiles
from padcollate.check.scan import (
    Failure,
    Observation,
    ScanRecord,
    is_map_style,
    observe,
    read_stream,
    scan,
)
from padcollate.check.suggest_collate import offered_fixes
from padcollate.collate import Collate, default_collate
from padcollate.collate.collator import DryRun, dry_run, with_explicit_shapes
from padcollate.results import PaddedBatch
from padcollate.results.nested import has_fields
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Batch, Sample
from padcollate.structure.walk import FieldPath, leaves

# A stream's typical samples are found among this many, which are held in memory.
_HEAD = 256
_TRIES = 50
_MOST_TYPICAL = 24
_MOST_VARIETIES = 2000


class Trial:
    """Observes a sample as `observe` does, and collates it too."""

    def __init__(self, collate: Callable[[list[Sample]], Batch]) -> None:
        # A copy, so that the user's own `Collate` still gives its one-time warnings.
        self._collate = copy.copy(collate) if isinstance(collate, Collate) else collate
        self._explained: set[Hashable] = set()
        self._typical: list[Sample] = []

    def __call__(self, sample: Sample) -> Observation:
        observation = observe(sample)
        outcome = self._try([*self._typical, sample])
        lengths = _last_lengths(outcome.batch)
        if outcome.error is None and not isinstance(self._collate, Collate):
            # Many functions depend on which sample is first.
            outcome = self._try([sample, *self._typical])
        failure = _failure_of(outcome)
        if failure is not None and failure.key() not in self._explained:
            self._explained.add(failure.key())
            batch = [*self._typical, *self._typical[:1], sample]
            failure = failure._replace(advice=offered_fixes(self._call, batch))
        return observation._replace(failure=failure, padded_lengths=lengths)

    def scan(self, dataset: Any, workers: int, limit: int | None, progress: bool) -> ScanRecord:
        """Choose the typical samples, and then try every sample with them."""
        if is_map_style(dataset):
            self._choose_typical(dataset, scan(dataset, workers, limit, progress))
            return scan(dataset, workers, limit, progress, self)
        samples = islice(read_stream(dataset), limit)
        head = list(islice(samples, _HEAD))
        self._choose_typical(head, scan(head, 0, None, False))
        return scan(chain(head, samples), 0, limit, progress, self)

    def completed(self) -> Callable[[list[Sample]], Batch]:
        """The collate function, with the shapes and dtypes that empty batches would need."""
        if isinstance(self._collate, Collate) and self._typical:
            return with_explicit_shapes(copy.copy(self._collate), self._typical)
        return self._collate

    def _choose_typical(self, dataset: Any, record: ScanRecord) -> None:
        """Find a few typical samples that collate together, with every variety among them."""
        found = list(profiles(record).values())
        oddness = _oddness(found, record.count)
        chosen: list[int] = []
        for holders in _varieties(found):
            if len(chosen) == _MOST_TYPICAL or np.isin(chosen, holders).any():
                continue
            ranked = holders[np.argsort(oddness[holders], kind="stable")].tolist()
            for index in [*ranked[:_TRIES], *ranked[_TRIES :: 1 + len(ranked) // _TRIES]]:
                if self._adopt(dataset, index):
                    chosen.append(index)
                    break

    def _adopt(self, dataset: Any, index: int) -> bool:
        """Add a sample to the typical ones, if it collates with them."""
        try:
            # Twice, since a random dataset may give an unusual sample this time.
            readings = [dataset[index], dataset[index]]
        except Exception:  # the scan reports it
            return False
        error, fault, *_ = self._try([*self._typical, *readings])
        # It may fail only because no sample has some optional field yet.
        if error is not None and not (fault and fault.needs_shapes):
            return False
        self._typical.append(readings[0])
        return True

    def _try(self, batch: list[Sample]) -> DryRun:
        try:
            if isinstance(self._collate, Collate):
                return dry_run(self._collate, batch)
            return DryRun(batch=self._call(batch))
        except Exception as error:
            return DryRun(error)

    def _call(self, batch: list[Sample]) -> Batch:
        if not isinstance(self._collate, Collate) and self._collate is not default_collate:
            batch = copied(batch)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._collate(batch)


def _failure_of(outcome: DryRun) -> Failure | None:
    if outcome.error is None:
        rounded = [fault.column.path for fault in outcome.warnings if fault.fixes]
        if rounded:
            return Failure("rounding", "is rounded by more than 0.5 in float32", rounded[0])
        return None
    text = str(outcome.error).partition("\n")[0][:300]
    cause = f"the collate function raises {type(outcome.error).__name__}: {text}"
    return Failure("refused", cause, outcome.failure.column.path if outcome.failure else ())


def _last_lengths(batch: Batch) -> dict[FieldPath, int]:
    """The last sample's length in each field that is padded on one axis."""
    return {
        path: int(part.lengths[-1])
        for path, part in leaves(batch, has_fields)
        if isinstance(part, PaddedBatch) and part.lengths.ndim == 1
    }


def copied(samples: list[Sample]) -> list[Any]:
    """Copies of the samples, since some collate functions change their input."""
    with contextlib.suppress(Exception):  # such as a kept file handle, or a tensor with gradients
        return [copy.deepcopy(sample) for sample in samples]
    return list(samples)


def _varieties(found: list[Profile]) -> list[Indices]:
    """For each signature of each field, the samples that have it, most common first.

    Two rare kinds may each collate with the typical samples, and yet not with one another.
    """
    groups = [g for p in found for signature, g in p.groups.items() if signature.finite]
    holders = [np.unique(group.indices()[group.shapes().all(1)]) for group in groups]
    return sorted(filter(len, holders), key=len, reverse=True)[:_MOST_VARIETIES]


def _oddness(found: list[Profile], count: int) -> Any:
    """For each sample, how far its fields are from their commonest signatures and sizes."""
    oddness = np.zeros(count)
    for profile in found:
        worst = np.zeros(count)
        for sizes in profile.shapes.T:
            _, inverse, counts = np.unique(sizes, return_inverse=True, return_counts=True)
            np.maximum.at(worst, profile.indices, 1 - counts[inverse] / counts.max())
        worst[profile.indices_of(profile.odd)] = 1
        worst[profile.swapped] = 1
        oddness += worst
    return oddness
