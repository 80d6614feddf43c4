"""`check_dataset`: find bad samples before training."""

from typing import Any

from torch.utils.data import DataLoader

from padcollate._util.checks import check_int
from padcollate.check.problems import Problem as Problem
from padcollate.check.refusals import Trial
from padcollate.check.report import Report as Report
from padcollate.check.scan import is_dataset, scan
from padcollate.loading.make_loader import CollateSpec, as_collate


def check_dataset(
    dataset: Any,
    *,
    collate: CollateSpec = None,
    num_workers: int = 0,
    limit: int | None = None,
    progress: bool = True,
    batch_size: int = 32,
) -> Report:
    """Read every sample, and return a `Report` of the problems that would break or corrupt a batch.

    >>> report = check_dataset([[0.0] * 5] * 9 + [[0.0] * 4])
    >>> report.ok, report.problems[0].kind, report.problems[0].indices
    (False, 'size', [9])

    An exception from reading a sample is reported as a problem, and is not raised. So is a warning
    about a recording, and a cropped one is decoded whole. Arrays inside lists are checked too, for
    NaN and for rare differences. The report keeps the samples' shapes and ranges, but not their
    data. An iterable dataset's samples are numbered in the order in which they arrive.

    Args:
        dataset: A map-style or iterable dataset. Given a `DataLoader`, it checks its dataset.
        collate: A collate function to check the samples with, or any other value that `make_loader`
            takes as `collate`. The report then lists each sample that this function rejects in a
            batch of typical samples, instead of guessing which shapes and types are mistakes. A
            map-style dataset is then read twice. An iterable one is read once, and its typical
            samples are chosen from the first 256. Whether a whole batch fits in the `rows` of a
            `PackRows` is not checked, because that depends on the sampler.
        num_workers: The number of worker processes that read the samples. An iterable dataset
            other than a stream is read by one of them. If `collate` is given, any iterable dataset
            is read in the main process.
        limit: Read only this many samples, from the start.
        progress: Whether to show a progress bar.
        batch_size: The batch size for the report's estimates of padding and memory.
    """
    if isinstance(dataset, DataLoader):
        dataset = dataset.dataset
    if not is_dataset(dataset):
        raise TypeError(
            f"A dataset has __getitem__ and __len__, or __iter__, and this is {dataset!r:.80}. "
            "For a folder or manifest of audio, pass padcollate.audio.AudioFiles(path)."
        )
    batch_size = check_int("batch_size", batch_size)
    workers = check_int("num_workers", num_workers, least=0)
    limit = None if limit is None else check_int("limit", limit)
    if collate is None:
        return Report(scan(dataset, workers, limit, progress), batch_size)
    trial = Trial(as_collate(collate))
    record = trial.scan(dataset, workers, limit, progress)
    return Report(record, batch_size, trial.completed())
