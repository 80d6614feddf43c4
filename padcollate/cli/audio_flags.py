"""The options of `AudioFiles` as flags of `padcollate check`. Importing this needs no torch."""

import argparse
import shlex
from collections.abc import Mapping
from typing import Any

from padcollate.cli.usage import count

MANIFEST = ("root", "path", "names", "types", "encoding", "segment", "unit")
LIMITS = {
    "min_sample_rate": "the lowest rate a file may have, in Hz",
    "max_sample_rate": "the highest rate a file may have, in Hz",
    "max_channels": "the most channels a file may have",
    "max_decoded_bytes": "the most bytes that one clip may decode to",
}
_ALL = (*MANIFEST, "sample_rate", "mono", "dtype", *LIMITS)
_TYPES = {"int": int, "float": float, "bool": bool, "str": str}


def add_to(parser: argparse.ArgumentParser) -> None:
    # A flag that was not given is absent from the result, so `AudioFiles` keeps its own defaults.
    group = parser.add_argument_group(
        "for audio, as in AudioFiles", argument_default=argparse.SUPPRESS
    )
    add = group.add_argument
    add("--root", metavar="FOLDER", help="where the manifest's relative paths start")
    add("--path", metavar="COLUMN", help="the column of paths, or a template: 'wavs/{id}.wav'")
    add("--names", type=_names, metavar="A,B", help="the columns of a manifest with no header")
    add("--types", type=_types, metavar="A=int,B=bool", help="convert to int, float, bool or str")
    add("--encoding", metavar="NAME", help="the manifest's encoding, if it is not Unicode")
    add("--segment", type=_segment, metavar="START,END", help="two columns, nemo, or false")
    add("--unit", choices=("s", "ms", "samples"), help="what those two columns count")
    add("--sample-rate", type=count(1), metavar="HZ", help="resample to this rate")
    add("--mono", action="store_true", help="average the channels")
    add("--dtype", choices=("float32", "int16"), help="the type of the samples")
    for name, meaning in LIMITS.items():
        add(flag(name), type=count(1), metavar="N", help=meaning)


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


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _types(text: str) -> dict[str, type]:
    pairs = [name.rpartition("=") for name in _names(text)]
    if not all(column and kind.strip() in _TYPES for column, _, kind in pairs):
        raise argparse.ArgumentTypeError(
            f"give pairs such as label=int,valid=bool, with int, float, bool or str, not {text!r}"
        )
    return {column.strip(): _TYPES[kind.strip()] for column, _, kind in pairs}


def _segment(text: str) -> Any:
    if text.lower() in ("false", "nemo"):
        return text.lower() == "nemo" and "nemo"
    names = _names(text)
    if len(names) != 2 or not names[0]:
        raise argparse.ArgumentTypeError(
            f"give two columns such as start,end, or nemo, or false, not {text!r}"
        )
    return names[0], names[1] or None
