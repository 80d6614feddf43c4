"""Check what a caller needs: sensible options, and the optional packages."""

import importlib
import math
import operator
from collections.abc import Collection
from contextvars import ContextVar
from types import ModuleType
from typing import Any

# True while `check_dataset` reads a sample. A warning about its data is then an error.
checking_dataset = ContextVar("checking_dataset", default=False)


def check_int(name: str, value: Any, *, least: int | None = 1) -> int:
    """Return `value` as a Python int that is at least `least`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} must be a whole number{bound}, not {value!r}.")
    return number


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}.")


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a finite Python number above zero: an int if it is whole."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf or not (value or or_zero):
        bound = "zero or more" if or_zero else "above zero"
        raise ValueError(f"{name} must be a finite number {bound}, not {value!r}.")
    if value == int(value):
        return int(value)
    return float(value)


def check_number(name: str, value: Any) -> complex:
    """`value` as a Python number."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, int | float | complex):
        hint = " A tokenizer without a pad token has pad_token_id=None." if value is None else ""
        raise ValueError(f"{name} must be a number, not {value!r}.{hint}")
    return value


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}, which did not import ({error}). "
            f'It comes with the extra padcollate[{extra}]: in a clone, pip install ".[{extra}]"'
        ) from error
