"""Import an optional dependency, or say which extra provides it."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}, which did not import ({error}). "
            f'It comes with the extra padcollate[{extra}]: in a clone, pip install ".[{extra}]"'
        ) from error
