"""Use a framework's private name, and fail clearly if it has gone."""

from types import ModuleType
from typing import Any


def private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        kind = owner if isinstance(owner, ModuleType | type) else type(owner)
        library = getattr(kind, "__module__", kind.__name__).partition(".")[0]
        raise RuntimeError(
            f"padcollate needs {kind.__name__}.{name}, which this version of "
            f"{library} does not have. Upgrade both, or build a "
            "DataLoader yourself around one of padcollate's samplers."
        )
    return getattr(owner, name)
