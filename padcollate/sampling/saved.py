"""Check a saved state before it is used."""

from collections.abc import Mapping, Set
from typing import Any

DAMAGED = "The state's record of its samples is damaged. Pass the state as state_dict() gave it."


def plain(value: Any) -> Any:
    """As JSON would give it back. A trainer that moves a checkpoint may make tensors of numbers."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def check_format(state: Any, owner: str, newest: int, keys: Set[str]) -> None:
    version = plain(state.get("version")) if isinstance(state, Mapping) else None
    is_known = isinstance(version, int | float) and version in range(1, newest + 1)
    if isinstance(version, int | float | str) and not is_known:
        raise ValueError(
            f"The {owner} state has version {version!r:.40}, and this padcollate reads up to "
            f"version {newest}. Either it is not a {owner}'s state, or a newer padcollate wrote "
            "it: then upgrade."
        )
    if not is_known or not state.keys() >= keys:
        raise ValueError(f"This is not a {owner}'s state, which has the keys {sorted(keys)}.")
    if not isinstance(state["settings"], Mapping):
        raise ValueError(
            f"The state's settings must be a dict, not a {type(state['settings']).__name__}. "
            "Pass the state as state_dict() gave it."
        )


def check_settings(saved: dict[str, Any], current: dict[str, Any], fact: str, advice: str) -> None:
    changes = [
        f"{key!s:.40} was {saved.get(key)!r:.80} and is now {current.get(key)!r:.80}"
        for key in {**current, **saved}
        if saved.get(key) != current.get(key)
    ]
    if changes:
        raise ValueError(f"{fact}: {'; '.join(changes[: len(current)])}. {advice}")
