"""Draw the two pictures in docs/benchmarks.md from its tables: `python -m benchmarks.chart`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"


def _rows(heading: str) -> list[list[str]]:
    """The cells of the table under a heading, without its header."""
    page = (DOCS / "benchmarks.md").read_text("utf-8").replace("`", "")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    return [line.strip("| ").split(" | ") for line in lines[1:]]


def _axes(height: float) -> Any:
    axes = Figure(figsize=(8.5, height), layout="constrained").subplots()
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return axes


def _draw_useful_compute() -> None:
    labels, on_few, on_many = zip(*_rows("Useful compute"))
    axes = _axes(3.4)
    for shift, name, cells in [(-0.2, "8 ranks", on_few), (0.2, "64 ranks", on_many)]:
        places = [row + shift for row in range(len(labels))]
        shares = [float(cell.removesuffix("%")) for cell in cells]
        axes.bar_label(axes.barh(places, shares, 0.38, label=name), cells, padding=3)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0, 110), xlabel="Useful compute, by a cost model (%)")
    axes.legend(loc="lower right", ncols=2, frameon=False)
    axes.figure.savefig(DOCS / "images" / "useful-compute.png", dpi=110)


def _draw_speed() -> None:
    rows = _rows("Speed")
    labels = [f"{work} (vs {peer})" for work, peer, _ in rows]
    ratios = [float(ratio) for _, _, ratio in rows]
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    axes = _axes(0.28 * len(rows) + 0.7)
    # The bars start at 1x, so that a loss points the other way.
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:g}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 2, max(ratios) * 1.6))
    axes.set_xlabel("Times as fast, on a CPU (log scale)")
    axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.minorticks_off()
    axes.figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    _draw_useful_compute()
    _draw_speed()
