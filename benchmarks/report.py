"""Print results as Markdown tables."""

from collections.abc import Mapping, Sequence

from benchmarks.measure import OURS

LIMIT = "limit"


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def speed_table(title: str, peers: Sequence[str]) -> None:
    table(title, "Work", "Time", *[f"vs {peer}" for peer in peers], "Time / limit", "Target")


def speed_row(work: str, times: Mapping[str, float], peers: Sequence[str], target: str) -> None:
    """A ratio above 1 under a peer means that padcollate is that many times faster."""
    ratios = [ratio(times[peer] / times[OURS]) if peer in times else "" for peer in peers]
    row(work, seconds(times[OURS]), *ratios, ratio(times[OURS] / times[LIMIT]), target)


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def faster(times: Mapping[str, float], peer: str, least: float) -> str:
    return verdict(f"{least:g}x", times[peer] / times[OURS] >= least)


def ratio(value: float) -> str:
    return f"{value:.0f}x" if value >= 20 else f"{value:.1f}x" if value >= 3 else f"{value:.2f}x"


def seconds(value: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if value * scale >= 1:
            return f"{value * scale:.3g} {unit}"
    return f"{value * 1e6:.0f} µs"
