"""Try each sample with the user's own collate function, in a batch with typical samples."""

import copy
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from padcollate.check.describe import Observation, Refusal, observe
from padcollate.check.profile import Profile, profiles
from padcollate.check.scan import ScanRecord, cause_of, is_map_style, read_stream, scan
from padcollate.collate import Collate, default_collate
from padcollate.collate.collator import DryRun, dry_run, with_explicit_shapes
from padcollate.errors import CollateError, Explanation, Offer
from padcollate.fields.column import Remedy
from padcollate.results import PaddedBatch
from padcollate.results.nested import has_fields
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Batch, Sample
from padcollate.structure.walk import FieldPath, leaves

# A stream's typical samples are found among this many, which are held in memory.
_HEAD = 256
_VOTERS = 5
_TRIES = 50
_MOST_USUAL = 24
_MOST_VARIETIES = 2000


class Trial:
    """Observes a sample as `observe` does, and collates it too."""

    def __init__(self, collate: Callable[[list[Sample]], Batch]) -> None:
        self._given = collate
        # Use a copy, so that the user's own `Collate` still gives its one-time warnings.
        self._collate = copy.copy(collate) if isinstance(collate, Collate) else collate
        self._explained: set[tuple[FieldPath, str]] = set()
        self.usual: list[Sample] = []

    def __call__(self, sample: Sample) -> Observation:
        observation = observe(sample)
        refusal, outcome = self._try([*self.usual, sample])
        if refusal is None and not isinstance(self._collate, Collate):
            # Many functions depend on which sample is first.
            refusal, _ = self._try([sample, *self.usual])
        if refusal is not None and cause_of(refusal) not in self._explained:
            self._explained.add(cause_of(refusal))
            refusal = refusal._replace(fixes=self._fixes([*self.usual, *self.usual[:1], sample]))
        rounded = {fault.column.path for fault in outcome.warnings if fault.fixes}
        lengths = _last_lengths(outcome.batch)
        return observation._replace(refusal=refusal, rounded=rounded, padded_lengths=lengths)

    def scan(self, dataset: Any, workers: int, limit: int | None, progress: bool) -> ScanRecord:
        """Choose the typical samples, and then try every sample with them."""
        if is_map_style(dataset):
            self._choose_usual(scan(dataset, workers, limit, progress), dataset.__getitem__)
            return scan(dataset, workers, limit, progress, self)
        samples = islice(read_stream(dataset), limit)
        head = list(islice(samples, _HEAD))
        self._choose_usual(scan(head, 0, None, False), head.__getitem__)
        return scan(chain(head, samples), 0, limit, progress, self)

    def _choose_usual(self, record: ScanRecord, read: Callable[[int], Any]) -> None:
        """Find a few typical samples that collate together, with every variety among them."""
        found = profiles(record)
        oddness = _oddness(record, found)
        order = np.argsort(oddness, kind="stable")[: np.isfinite(oddness).sum()]
        spread = order[:: max(1, len(order) // _TRIES)]
        voters = list(
            islice(self._fitting(np.concatenate([order[:_TRIES], spread]), read), _VOTERS)
        )
        if not voters:
            return
        # A dataset that is random may have given an unusual sample this time.
        votes = [sum(self._takes([a, b]) for _, b in voters) for _, a in voters]
        first, sample = voters[votes.index(max(votes))]
        chosen, self.usual = [first], [sample]
        for holders in _varieties(found):
            if len(chosen) < _MOST_USUAL and not np.isin(chosen, holders).any():
                best = holders[np.argsort(oddness[holders], kind="stable")[:_TRIES]]
                for index, sample in islice(self._fitting(best, read), 1):
                    chosen.append(index)
                    self.usual.append(sample)

    def completed(self) -> Callable[[list[Sample]], Batch]:
        """The collate function, with the shapes and dtypes that empty batches would need."""
        if isinstance(self._given, Collate) and self.usual:
            return with_explicit_shapes(self._given, self.usual)
        return self._given

    def _fitting(self, indices: Indices, read: Callable[[int], Any]) -> Iterator[tuple[int, Any]]:
        for index in indices.tolist():
            try:
                sample = read(index)
            except Exception:  # the scan reports it
                continue
            if self._takes([*self.usual, sample]):
                yield index, sample

    def _takes(self, batch: list[Any]) -> bool:
        """Whether the batch collates, or fails only because no sample has some optional field."""
        refusal, outcome = self._try(batch)
        return refusal is None or bool(
            outcome.failure and Remedy.EXPLICIT_SHAPES in outcome.failure.remedies
        )

    def _try(self, batch: list[Any]) -> tuple[Refusal | None, DryRun]:
        try:
            if isinstance(self._collate, Collate):
                outcome = dry_run(self._collate, batch)
            else:
                outcome = DryRun(batch=self._call(batch))
        except Exception as error:
            outcome = DryRun(error)
        if outcome.error is None:
            return None, outcome
        cause = str(outcome.error).partition("\n")[0][:300]
        if not isinstance(outcome.error, CollateError):
            cause = f"{type(outcome.error).__name__}: {cause}"
        return Refusal(outcome.failure.column.path if outcome.failure else (), cause), outcome

    def _call(self, batch: list[Any]) -> Batch:
        if not isinstance(self._collate, Collate) and self._collate is not default_collate:
            batch = copied(batch)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._collate(batch)

    def _fixes(self, batch: list[Any]) -> tuple[Offer, ...]:
        try:
            self._call(batch)
        except Exception as error:
            return tuple(offer for offer in Explanation.of(error).offers() if offer.is_fix)
        return ()


def _last_lengths(batch: Batch) -> dict[FieldPath, int]:
    """The last sample's length in each field that is padded on one axis."""
    padded = [
        (path, part) for path, part in leaves(batch, has_fields) if isinstance(part, PaddedBatch)
    ]
    return {path: int(part.lengths[-1]) for path, part in padded if part.lengths.shape[1:] == ()}


def copied(samples: list[Sample]) -> list[Any]:
    """Copies of the samples, since some collate functions change their input."""
    try:
        return [copy.deepcopy(sample) for sample in samples]
    except Exception:  # such as a kept file handle, or a tensor with gradients
        return list(samples)


def _varieties(found: dict[FieldPath, Profile]) -> list[Indices]:
    """For each signature of each field, the samples that have it, most common first.

    Two rare kinds may each collate with the typical samples, and yet not with one another.
    """
    groups = [g for p in found.values() for signature, g in p.groups.items() if signature.finite]
    holders = [np.unique(group.indices()[group.shapes().all(1)]) for group in groups]
    return sorted(filter(len, holders), key=len, reverse=True)[:_MOST_VARIETIES]


def _oddness(record: ScanRecord, found: dict[FieldPath, Profile]) -> Any:
    """For each sample, how far its fields are from their commonest signatures and sizes."""
    oddness = np.zeros(record.count)
    for group in record.failed.values():
        oddness[group.indices()] = np.inf
    for profile in found.values():
        worst = np.zeros(record.count)
        for sizes in profile.shapes.T:
            _, inverse, counts = np.unique(sizes, return_inverse=True, return_counts=True)
            np.maximum.at(worst, profile.indices, 1 - counts[inverse] / counts.max())
        worst[profile.indices_of(profile.odd)] = 1
        if profile.swapped:
            worst[profile.swapped[0]] = 1
        oddness += worst
    return oddness
