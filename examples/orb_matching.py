"""Learn to match ORB keypoints between photographs and warped copies of them.

    python examples/orb_matching.py          # on scikit-image's photographs
    python examples/orb_matching.py FOLDER   # on your own

A quarter of them is held out. Features are cached in orb-out/, beside a picture of the matches.
"""

import argparse
import hashlib
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import skimage.data
import torch
from torch import Tensor

import padcollate as pc

OUT, SIDE, COPIES, TOLERANCE = Path("orb-out"), 512, 6, 3  # the side and tolerance are in pixels
ORB = pc.vision.OrbFeatures(300, details=True)
BUNDLED = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "moon", "text")


def make_pairs(image: np.ndarray) -> tuple[list, Tensor | None]:
    """The features of an image and of each warped copy, which match, and a picture of the last."""
    size = np.ceil(np.array(image.shape[::-1]) * min(1, SIDE / max(image.shape))).astype(int)
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    first = ORB(image)  # with no keypoints its tensors are empty, and nothing below matches
    random = np.random.default_rng(image.sum())
    pairs, picture = [], None
    for angle, scale in random.uniform((-60, 0.7), (60, 1.3), (COPIES, 2)):
        warp = cv2.getRotationMatrix2D(size / 2, angle, scale)
        noisy = cv2.warpAffine(image, warp, size) + random.normal(0, 8, image.shape)
        copy = noisy.clip(0, 255).astype(np.uint8)
        second = ORB(copy)
        moved = torch.tensor(first["keypoints"].numpy() @ warp[:, :2].T + warp[:, 2]).float()
        truth = torch.cdist(moved, second["keypoints"]) < TOLERANCE
        if truth.any():
            pairs.append((first, second, truth))
            picture = torch.tensor(np.hstack([image, copy]))
    return pairs, picture


def cache_pairs(path: Path) -> Path | None:
    """The file of an image's pairs, named for its bytes and the options. None if it is no image."""
    if not path.is_file():
        return None
    options = repr((ORB, SIDE, COPIES, TOLERANCE)).encode()
    file = OUT / f"{hashlib.sha256(path.read_bytes() + options).hexdigest()}.pt"
    if not file.exists():
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        if image is None:
            return None
        unfinished = OUT / f"{os.getpid()}.part"
        torch.save(make_pairs(image), unfinished)
        unfinished.replace(file)
    return file


def usable_photographs(paths: list[Path]) -> list[tuple[list, Tensor]]:
    with ProcessPoolExecutor() as pool:
        files = list(pool.map(cache_pairs, paths))
    usable = {}
    for path, file in zip(paths, files):
        if file is None:
            print(f"Left out {path.name!r}: it cannot be read as an image")
        elif file in usable:
            print(f"Left out {path.name!r}: it is a copy of {paths[files.index(file)].name!r}")
        elif (cached := torch.load(file))[0]:
            usable[file] = cached
        else:
            print(f"Left out {path.name!r}: it has no keypoints to match")
    return list(usable.values())


def bucketed(pairs: list, shuffle: bool = False) -> pc.Loader:
    collate = pc.Collate({2: pc.Pad(dim=(0, 1))}, default=pc.Pad(dim=0))
    lengths = [max(truth.shape) for _, _, truth in pairs]
    return pc.make_loader(pairs, collate, lengths=lengths, batch_size=4, shuffle=shuffle)


def scores(first: dict, second: dict, weights: Tensor) -> Tensor:
    """A good match has a small Hamming distance, and turns as the pair's other matches do."""
    ours, theirs = (np.unpackbits(view["descriptors"].data, axis=2) for view in (first, second))
    agreement = (torch.tensor(ours) - 0.5) @ (torch.tensor(theirs) - 0.5).mT
    looks = (2 * agreement - 128).where(second["descriptors"].mask()[:, None], -1e6)
    turn = (second["angles"].data[:, None] - first["angles"].data[..., None]).deg2rad()
    arrows = torch.stack([turn.cos(), turn.sin()], dim=-1)
    votes = (weights[0] * looks).softmax(2)[..., None] * arrows
    usual = first["angles"].with_data(votes.sum(2), dim=0).pool("mean")
    return weights[1] * looks + weights[2] * (arrows * usual[:, None, None]).sum(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="its subfolders are left out")
    paths = [Path(skimage.data.data_dir, f"{name}.png") for name in BUNDLED]
    if folder := parser.parse_args().folder:
        paths = sorted(folder.glob("*"))
    OUT.mkdir(exist_ok=True)
    usable = usable_photographs(paths)
    print(f"{len(usable)} of {len(paths)} files are different photographs with keypoints to match")
    if len(usable) < 2:
        raise SystemExit("Give a folder with two or more of those.")
    test = [pair for pairs, _ in usable[::4] for pair in pairs]
    train = [pair for n, (pairs, _) in enumerate(usable) if n % 4 for pair in pairs]

    log_weights, loader = torch.full([3], -2.0, requires_grad=True), bucketed(train, shuffle=True)
    optimizer = torch.optim.Adam([log_weights], 0.2)
    for _ in range(4):
        for [((first, second, truth), weight)] in pc.accumulate(loader):
            chances = (scores(first, second, log_weights.exp()).softmax(2) * truth.data).sum(2)
            has_partner = truth.data.any(2)
            losses = -((chances + 1e-6).log() * has_partner).sum(1) / has_partner.sum(1)
            optimizer.zero_grad()
            (losses.mean() * weight).backward()
            optimizer.step()

    for name, weights in {"Hamming": torch.tensor([0, 1, 0]), "Trained": log_weights.exp()}.items():
        loader, choices = bucketed(test), []
        for first, second, _ in loader:
            choices += first["angles"].with_data(scores(first, second, weights).argmax(2)).unbind()
        choices = loader.restore_order(choices)
        hits = [t.gather(1, c[:, None])[t.any(1)] for (_, _, t), c in zip(test, choices)]
        print(f"{name}: {torch.cat(hits).float().mean():.1%} right, of keypoints with a partner")

    pairs, picture = usable[0]  # the picture is of its last pair
    (first, second, truth), chosen = pairs[-1], choices[len(pairs) - 1]
    picture = cv2.cvtColor(picture.numpy(), cv2.COLOR_GRAY2BGR)
    ends = second["keypoints"][chosen] + torch.tensor([picture.shape[1] // 2, 0])
    for n in truth.any(1).nonzero()[::3, 0]:
        colour = (0, 220, 0) if truth[n, chosen[n]] else (0, 0, 255)
        cv2.line(picture, first["keypoints"][n].int().tolist(), ends[n].int().tolist(), colour)
    cv2.imwrite(str(OUT / "matches.png"), picture)
    print(f"See {OUT / 'matches.png'}, where wrong matches are red.")


if __name__ == "__main__":
    main()
