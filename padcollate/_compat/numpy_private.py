"""The one use of a private NumPy name. A test pins it."""

from typing import Any

import numpy as np

_GLOBAL: Any = np.random.mtrand._rand
_SMALL = np.random.SFC64(0)


def cached_normal() -> float | None:
    """The second of a pair of normal values, if NumPy's global generator is keeping one.

    `get_state` would take longer to copy the Mersenne Twister than a small batch takes to seed.
    """
    generator = _GLOBAL._bit_generator
    _GLOBAL._bit_generator = _SMALL
    try:
        state = _GLOBAL.get_state(legacy=False)
    finally:
        _GLOBAL._bit_generator = generator
    return state["gauss"] if state["has_gauss"] else None
