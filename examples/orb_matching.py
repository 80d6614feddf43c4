"""Learn to match ORB keypoints between photographs and warped copies of them.

    python examples/orb_matching.py          # on scikit-image's photographs
    python examples/orb_matching.py FOLDER   # on your own

A quarter of the photographs is held out. Features are computed once, and kept in orb-out/ beside a
picture of the matches. It needs OpenCV and scikit-image.
"""

import argparse
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import skimage.data
import torch
from torch import Tensor, nn

import padcollate as pc

OUT, SIDE, COPIES, TOLERANCE = Path("orb-out"), 512, 6, 3  # the side and tolerance are in pixels
BUNDLED = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "moon", "text")


def warped_copies(path: Path) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor]]:
    """The photograph, a turned and scaled copy with noise, and the warp between them."""
    if (image := cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)) is None:
        return
    size = np.ceil(np.array(image.shape[::-1]) * min(1, SIDE / max(image.shape))).astype(int)
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    random = np.random.default_rng(image.sum())
    for _ in range(COPIES):
        warp = cv2.getRotationMatrix2D(size / 2, random.uniform(-60, 60), random.uniform(0.7, 1.3))
        copy = cv2.warpAffine(image, warp, size) + random.normal(0, 8, image.shape)
        yield image, copy.clip(0, 255).astype(np.uint8), torch.tensor(warp).float()


def cache_pairs(orb: pc.vision.OrbFeatures, path: Path) -> Path:
    """The file is named for the photograph's bytes and the options, so a change makes a new one."""
    options = repr((orb, SIDE, COPIES, TOLERANCE)).encode()
    file = OUT / f"{hashlib.sha256(path.read_bytes() + options).hexdigest()}.pt"
    if not file.exists():
        pairs = []
        for number, (image, copy, warp) in enumerate(warped_copies(path)):
            first, second = orb(image), orb(copy)
            moved = first["keypoints"] @ warp[:, :2].T + warp[:, 2]
            truth = torch.cdist(moved, second["keypoints"]) < TOLERANCE
            if truth.any():
                pairs.append((first, second, truth, number))
        torch.save(pairs, unfinished := OUT / f"{os.getpid()}.part")
        unfinished.replace(file)
    return file


def bucketed(pairs: list, shuffle: bool = False) -> torch.utils.data.DataLoader:
    collate = pc.Collate({2: pc.Pad(dim=(0, 1))}, default=pc.Pad(dim=0))
    lengths = [max(truth.shape) for _, _, truth, _ in pairs]
    return pc.make_loader(pairs, collate, lengths=lengths, batch_size=4, shuffle=shuffle)


def hamming(first: dict, second: dict) -> Tensor:
    """Minus the Hamming distances, as [batch, first, second]. Padding is never the nearest."""
    ours, theirs = (np.unpackbits(view["descriptors"].data, axis=2) for view in (first, second))
    agreement = (torch.tensor(ours) - 0.5) @ (torch.tensor(theirs) - 0.5).mT
    return (2 * agreement - 128).where(second["descriptors"].mask()[:, None], -1e6)


class Matcher(nn.Module):
    """Learns how far to trust a match that turns and grows as the pair's other matches do."""

    def __init__(self) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.full([4], -2.0))

    def forward(self, first: dict, second: dict) -> Tensor:
        sharpness, for_looks, for_turn, for_growth = self.log_weights.exp()
        looks = hamming(first, second)
        turn = (second["angles"].data[:, None] - first["angles"].data[..., None]).deg2rad()
        growth = second["sizes"].data.log1p()[:, None] - first["sizes"].data.log1p()[..., None]
        votes = (sharpness * looks).softmax(2)

        def usual(values: Tensor) -> Tensor:
            return first["angles"].with_data((votes * values).sum(2)).pool("mean")[:, None, None]

        turn_fit = turn.cos() * usual(turn.cos()) + turn.sin() * usual(turn.sin())
        return for_looks * looks + for_turn * turn_fit - for_growth * (growth - usual(growth)).abs()


def trained(pairs: list, epochs: int) -> Matcher:
    matcher, loader = Matcher(), bucketed(pairs, shuffle=True)
    optimizer = torch.optim.Adam(matcher.parameters(), 0.2)
    for _ in range(epochs):
        for first, second, truth, _ in loader:
            chances = (matcher(first, second).softmax(2) * truth.data).sum(2)[truth.data.any(2)]
            optimizer.zero_grad()
            (chances + 1e-6).log().mean().neg().backward()
            optimizer.step()
    return matcher


@torch.no_grad()
def match(score: Callable, pairs: list) -> list[Tensor]:
    """For each pair, a row for each keypoint that has a partner: x, y, matched x, y, is right."""
    loader, choices, tables = bucketed(pairs), [], []
    for first, second, _, _ in loader:
        choices += first["keypoints"].with_data(score(first, second).argmax(2)).unbind()
    choices = loader.batch_sampler.restore_order(choices)
    for (first, second, truth, _), chosen in zip(pairs, choices):
        columns = first["keypoints"], second["keypoints"][chosen], truth.gather(1, chosen[:, None])
        tables.append(torch.hstack(columns)[truth.any(1)])
    return tables


def draw(path: Path, number: int, matches: Tensor) -> np.ndarray:
    image, copy, _ = list(warped_copies(path))[number]
    picture = cv2.cvtColor(np.hstack([image, copy]), cv2.COLOR_GRAY2BGR)
    for x, y, to_x, to_y, is_right in matches[::3].int().tolist():
        colour = (0, 220, 0) if is_right else (0, 0, 255)
        cv2.line(picture, (x, y), (image.shape[1] + to_x, to_y), colour, lineType=cv2.LINE_AA)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--keypoints", type=int, default=300, help="in an image, at most")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()

    paths = [Path(skimage.data.data_dir, f"{name}.png") for name in BUNDLED]
    if options.folder:
        paths = sorted(filter(Path.is_file, options.folder.glob("*")))
        paths = [path for path in paths if cv2.haveImageReader(str(path))]
    orb = pc.vision.OrbFeatures(options.keypoints, details=True)
    OUT.mkdir(exist_ok=True)
    with ProcessPoolExecutor() as pool:
        files = dict(zip(pool.map(functools.partial(cache_pairs, orb), paths), paths))
    photographs = {path: pairs for file, path in files.items() if (pairs := torch.load(file))}
    for path in sorted(set(paths) - set(photographs)):
        print(f"Skipped {path.name}: it has nothing to match, is damaged, or is a duplicate")
    if len(photographs) < 2:
        raise SystemExit(f"{options.folder} must be a folder with two or more usable photographs.")

    held_out = list(photographs)[::4]
    test = [pair for path in held_out for pair in photographs.pop(path)]
    matcher = trained([pair for pairs in photographs.values() for pair in pairs], options.epochs)
    pictures = []
    for name, score in {"Hamming nearest neighbour": hamming, "Trained matcher": matcher}.items():
        matches = match(score, test)
        hits = torch.cat(matches)[:, -1]
        print(f"{name}: {hits.mean():.1%} right, of {len(hits)} held-out keypoints with a partner")
        pictures.append(draw(held_out[0], test[0][-1], matches[0]))
    cv2.imwrite(str(OUT / "matches.png"), np.vstack(pictures))
    print(f"See {OUT / 'matches.png'}: Hamming above, trained below, and wrong matches in red.")


if __name__ == "__main__":
    main()
