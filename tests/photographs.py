"""The photographs that come with scikit-image."""

import numpy as np
import skimage.data

import padcollate as pc

NAMES = (
    "astronaut",
    "camera",
    "coffee",
    "coins",
    "chelsea",
    "rocket",
    "brick",
    "page",
    "moon",
    "blank",
)


def photograph(name):
    return np.zeros((200, 200), np.uint8) if name == "blank" else getattr(skimage.data, name)()


class OrbPairs:
    def __init__(self):
        self.orb = pc.vision.OrbFeatures()

    def __len__(self):
        return len(NAMES)

    def __getitem__(self, index):
        other = index if index % 2 else (index + 3) % len(NAMES)
        first, second = photograph(NAMES[index]), photograph(NAMES[other])[::-1]
        return self.orb(first), self.orb(second), int(index == other)
