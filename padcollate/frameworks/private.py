"""Use a framework's private name, and fail clearly if it has gone."""

from typing import Any


def private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        kind = type(owner)
        raise RuntimeError(
            f"padcollate needs {kind.__name__}.{name}, which this version of "
            f"{kind.__module__.partition('.')[0]} does not have. Upgrade both, or build a "
            "DataLoader yourself around one of padcollate's samplers."
        )
    return getattr(owner, name)
