"""What NumPy's global generator does not tell in public. Tests pin both."""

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


def has_seed_sequence() -> bool:
    """Whether its bit generator is as it was made, and `np.random.seed` has not been called."""
    return _GLOBAL._bit_generator._seed_seq is not None
