"""The `padcollate` command's arguments.

This lies outside the package, because importing that imports torch, and `--help` should not wait.
"""

import argparse
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

_LIMITS = {
    "--min-sample-rate": "the lowest rate a file may have, in Hz",
    "--max-sample-rate": "the highest rate a file may have, in Hz",
    "--max-channels": "the most channels a file may have",
    "--max-decoded-bytes": "the most bytes that one clip may decode to",
}
_TYPES = {"int": int, "float": float, "bool": bool, "str": str}


def main(arguments: Sequence[str] | None = None, *, version: str | None = None) -> int:
    """Run the command, and return its exit status. `version` defaults to the installed one."""
    options = _parser(version or metadata.version("padcollate")).parse_args(arguments)

    from padcollate.cli import run

    return run(options)


def _parser(version: str) -> argparse.ArgumentParser:
    main_parser = argparse.ArgumentParser(
        prog="padcollate", description="Batch variable-length data for PyTorch."
    )
    main_parser.add_argument("--version", action="version", version=f"padcollate {version}")
    commands = main_parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser(
        "check",
        help="find the samples that would stop or spoil a batch",
        epilog="Exit status: 0 if clean, 1 for problems, 2 for misuse.",
    )
    check.add_argument(
        "target",
        metavar="TARGET",
        help="an audio folder, a manifest, or module:name or file.py:name, where name is a "
        "dataset or a function that returns one",
    )
    check.add_argument("--json", action="store_true", help="print the whole report as JSON")
    check.add_argument("--plot", metavar="FILE", help="draw lengths and padding (.png, .svg, .pdf)")
    check.add_argument("--html", metavar="FILE", help="save the report as a web page")
    check.add_argument(
        "--workers", type=_count(0), default=0, metavar="N", help="read in N processes"
    )
    check.add_argument("--limit", type=_count(1), metavar="N", help="read only the first N samples")
    _add_audio_flags(check)

    demo = commands.add_parser("demo", help="see torch's failure, the diagnosis and the cure")
    demo.add_argument(
        "folder", nargs="?", metavar="FOLDER", help="your audio (default: made-up clips)"
    )
    commands.add_parser("list", help="list the collate rules, plug-ins included")
    return main_parser


def _add_audio_flags(check: argparse.ArgumentParser) -> None:
    # A flag that was not given is absent from the result, so `AudioFiles` keeps its own defaults.
    group = check.add_argument_group(
        "for audio, as in AudioFiles", argument_default=argparse.SUPPRESS
    )
    add = group.add_argument
    add("--root", metavar="FOLDER", help="where the manifest's relative paths start")
    add("--path", metavar="COLUMN", help="the column of paths, or a template: 'wavs/{id}.wav'")
    add("--names", type=_names, metavar="A,B", help="the columns of a manifest with no header")
    add("--types", type=_types, metavar="A=int,B=bool", help="convert to int, float, bool or str")
    add("--encoding", metavar="NAME", help="the manifest's encoding, if it is not Unicode")
    add(
        "--segment",
        type=_segment,
        metavar="START,END",
        help="two columns; 'start,' to read to the end; nemo; or false",
    )
    add("--unit", choices=("s", "ms", "samples"), help="what those two columns count")
    add("--sample-rate", type=_count(1), metavar="HZ", help="resample to this rate")
    add("--mono", action="store_true", help="average the channels")
    add("--dtype", choices=("float32", "int16"), help="the type of the samples")
    for name, meaning in _LIMITS.items():
        add(name, type=_count(1), metavar="N", help=meaning)


def _count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"give a whole number of at least {least}, not {text!r}"
            )
        return int(text)

    return parse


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
