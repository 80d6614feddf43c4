"""What a scan costs beyond reading the dataset."""

from collections.abc import Callable
from typing import Any

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import OURS, footprint, race
from benchmarks.samples import DIGITS, Small


def scanning(count: int) -> Callable[[], Any]:
    check, dataset = pc.check_dataset, Small(count)
    return lambda: repr(check(dataset, progress=False))


def run() -> None:
    report.table("Checking a dataset", "Work", "Result", "Target")
    files = pc.audio.AudioFiles(data.fsdd(), mono=True, transform=pc.audio.LogMel(**DIGITS))

    def read() -> None:
        for index in range(len(files)):
            files[index]

    times = race({OURS: lambda: pc.check_dataset(files), "plain": read})
    cost = times[OURS] / times["plain"]
    result = f"{report.ratio(cost)} the time of reading them"
    report.row("FSDD spectrograms", result, report.verdict("1.3x", cost <= 1.3))
    tenth, _, _ = footprint(scanning, 10**5)
    whole, megabytes, _ = footprint(scanning, 10**6)
    work = "A million small samples"
    report.row(work, f"{megabytes:.0f} MB more", report.verdict("200 MB", megabytes < 200))
    growth = f"{report.seconds(whole)}, {report.ratio(whole / tenth)} the time of 100,000"
    report.row(work, growth, report.verdict("linear (under 12x)", whole / tenth < 12))
