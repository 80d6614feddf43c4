"""ORB features, in a form that pickles and collates."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate._util.checks import check_choice, check_int, check_positive, require
from padcollate.structure.kinds import is_image

__all__ = ["OrbFeatures"]

# ORB ignores this many pixels at each edge, so a narrower image has no keypoint.
_BORDER = 31
# The share of the pixels that are not black whose values decide an image's depth.
_NOT_HOT = 0.995
# The attribute of OpenCV's keypoints for each detail.
_DETAILS = {"angles": "angle", "sizes": "size", "responses": "response"}


@dataclasses.dataclass(frozen=True)
class OrbFeatures:
    """Turn an image into `{"descriptors": uint8 [N, 32], "keypoints": float32 [N, 2]}` tensors.

    >>> OrbFeatures()(np.zeros((96, 96), np.uint8))["descriptors"].shape
    torch.Size([0, 32])

    Keypoints are (x, y) pairs, strongest first, and N may be 0. The image is an array, a tensor or
    a PIL image. It is grey `[H, W]`, or has 1, 3 (RGB) or 4 (RGBA) channels on its first or last
    axis. Its dtype is uint8, uint16, bool, or float with values from 0 to 1. A uint16 image is read
    as 8, 10, 12, 14 or 16 bits deep, whichever is the smallest that holds all but its brightest
    0.5%, which may be hot pixels. Any other image raises `ValueError`. It needs OpenCV, from the
    `vision` extra.

    Args:
        n_features: The largest number of keypoints to return.
        details: Also return each keypoint's `angles` in degrees, `sizes` in pixels and `responses`,
            as float32 `[N]`.
        scale_factor, n_levels: The ratio between the levels of the image pyramid, and their number.
        fast_threshold: The contrast that a corner needs. Lower it for faint images.
    """

    n_features: int = 500
    _: dataclasses.KW_ONLY
    details: bool = False
    scale_factor: float = 1.2
    n_levels: int = 8
    fast_threshold: int = 20

    def __post_init__(self) -> None:
        check_choice("details", self.details, (False, True))
        for name, least in (("n_features", 1), ("n_levels", 1), ("fast_threshold", 0)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), least=least))
        object.__setattr__(self, "scale_factor", check_positive("scale_factor", self.scale_factor))
        if self.fast_threshold > 255:  # OpenCV would wrap it round
            raise ValueError(f"fast_threshold must be at most 255, not {self.fast_threshold}.")
        if self.scale_factor <= 1:
            raise ValueError(f"scale_factor must be above 1, not {self.scale_factor!r}.")
        _opencv()

    def __repr__(self) -> str:
        options = dataclasses.fields(self)[1:]
        changed = [f.name for f in options if getattr(self, f.name) != f.default]
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("n_features", *changed))
        return f"{type(self).__name__}({shown})"

    def __call__(self, image: Any) -> dict[str, torch.Tensor]:
        """Return the descriptors and keypoints of one image, as a dict of tensors."""
        grey = _grey(image)
        points: Any = ()
        descriptors = None
        if min(grey.shape) > 2 * _BORDER:
            points, descriptors = self._detector(min(grey.shape)).detectAndCompute(grey, None)
        if descriptors is None:
            descriptors = np.empty((0, 32), np.uint8)
        # OpenCV orders by pyramid level, and returns more than asked for when responses tie.
        order = np.argsort([-point.response for point in points], kind="stable")[: self.n_features]
        places = np.array([point.pt for point in points], np.float32).reshape(-1, 2)
        found = {"descriptors": descriptors, "keypoints": places}
        if self.details:
            for name, attribute in _DETAILS.items():
                found[name] = np.array([getattr(point, attribute) for point in points], np.float32)
        return {name: torch.from_numpy(values[order]) for name, values in found.items()}

    def _detector(self, shortest_side: int) -> Any:
        """A detector cannot be pickled, and costs microseconds to make."""
        # OpenCV fails if a level of the pyramid rounds to no pixels.
        most_levels = math.ceil(math.log(1.999 * shortest_side, self.scale_factor))
        return _opencv().ORB_create(
            nfeatures=self.n_features,
            scaleFactor=self.scale_factor,
            nlevels=min(self.n_levels, most_levels),
            edgeThreshold=_BORDER,
            fastThreshold=self.fast_threshold,
        )


def _opencv() -> Any:
    return require("cv2", extra="vision", purpose="OrbFeatures")


def _grey(image: Any) -> NDArray[np.uint8]:
    pixels = np.ascontiguousarray(_eight_bit(_pixels(image)))
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] == 1 or not pixels.size:
        return pixels[:, :, 0].copy()
    cv2 = _opencv()
    conversion = cv2.COLOR_RGB2GRAY if pixels.shape[2] == 3 else cv2.COLOR_RGBA2GRAY
    grey: NDArray[np.uint8] = cv2.cvtColor(pixels, conversion)
    return grey


def _pixels(image: Any) -> NDArray[Any]:
    """`[H, W]` or `[H, W, channels]`."""
    if image is None:
        raise ValueError("The image is None. cv2.imread returns None for a file it cannot read.")
    if is_image(image) and not _is_brightness(image.mode):
        image = image.convert("LA" if image.mode == "La" else "RGB").convert("RGB")
    if isinstance(image, torch.Tensor):
        image = image.detach().to("cpu", copy=True)
    pixels = np.asarray(image)
    channels = (1, 3, 4)
    if pixels.ndim == 3 and pixels.shape[2] not in channels and pixels.shape[0] in channels:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[2] not in channels):
        raise ValueError(
            f"An image is [H, W], or has 1, 3 or 4 channels first or last. This "
            f"{type(image).__name__} has shape {list(pixels.shape)}. Pass one decoded image."
        )
    return pixels


def _is_brightness(mode: str) -> bool:
    """Whether a Pillow image's numbers are grey or RGB levels."""
    return mode in ("1", "L", "RGB", "RGBA", "I", "F") or mode.startswith("I;")


def _eight_bit(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.name == "uint16":
        # Cameras and scanners store 10, 12 or 14 bits in 16, and ORB needs contrast.
        lit = pixels[pixels > 0]
        used = int(np.quantile(lit, _NOT_HOT, method="higher") if lit.size else 0).bit_length()
        return np.asarray((pixels >> max(0, used + used % 2 - 8)).clip(max=255), np.uint8)
    if pixels.dtype.kind in "bf" and ((pixels >= 0) & (pixels <= 1)).all():
        eight_bit: NDArray[np.uint8] = np.rint(pixels * 255.0).astype(np.uint8)
        return eight_bit
    raise ValueError(
        f"The brightness scale of this {pixels.dtype} image is unknown. "
        "Pass uint8, uint16, or floats between 0 and 1."
    )
