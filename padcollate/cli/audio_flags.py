"""Between the flags of `padcollate check` and the options of `AudioFiles`."""

import argparse
import shlex
from collections.abc import Mapping
from typing import Any

MANIFEST = ("root", "path", "names", "types", "encoding", "segment", "unit")
LIMITS = ("min_sample_rate", "max_sample_rate", "max_channels", "max_decoded_bytes")
_ALL = (*MANIFEST, "sample_rate", "mono", "dtype", *LIMITS)


def given(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in _ALL}


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def as_flags(options: Mapping[str, Any]) -> str:
    """These options of `AudioFiles` or `AudioLimits`, as they are typed in a shell."""
    words = []
    for name, value in options.items():
        words += [flag(name), _argument(value)]
    return shlex.join(words)


def _argument(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(part or "" for part in value)
    return "false" if value is False else str(value)
