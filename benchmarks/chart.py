"""Draw docs/images/headline.png. After a run, edit FIGURES and run `python -m benchmarks.chart`."""

from pathlib import Path

from matplotlib.figure import Figure

# The work, the peer, and how many times faster padcollate is, as in docs/benchmarks.md.
FIGURES = [
    ("Padding token tensors", "pad_sequence", 2.8),
    ("Padding token lists", "pad_sequence", 10.1),
    ("Tokens through a worker", "torch", 5.1),
    ("Images through a worker", "torch", 8.8),
    ("Spectrograms through a worker", "torch", 11.8),
    ("Collating, padded", "transformers", 10.8),
    ("Collating, padding-free", "transformers", 5.8),
    ("From a table, padded", "transformers", 20),
    ("From a table, padding-free", "transformers", 11.1),
    ("Log-mel of long clips", "torchaudio", 2.6),
    ("Kaldi features", "torchaudio", 2.2),
    ("Whisper features", "transformers", 6.5),
    ("Training on spoken digits", "by hand", 1.95),
    ("Stacking large images", "torch", 0.96),
    ("Stacking small images", "torch", 0.79),
]
PICTURE = Path(__file__).resolve().parent.parent / "docs" / "images" / "headline.png"


def main() -> None:
    labels = [f"{work} (vs {peer})" for work, peer, _ in FIGURES]
    ratios = [ratio for _, _, ratio in FIGURES]
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    figure = Figure(figsize=(8.5, 0.28 * len(FIGURES) + 0.7), layout="constrained")
    axes = figure.subplots()
    # The bars start at 1x, so that a loss points the other way.
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:g}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 1.6, max(ratios) * 1.4))
    axes.set_xlabel("padcollate's speed over the other's, on a CPU (log scale)")
    axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.minorticks_off()
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
