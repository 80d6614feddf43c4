"""`padcollate check`."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

from rich.console import Console

from padcollate._util.checks import require
from padcollate.check import check_dataset
from padcollate.cli import audio_flags
from padcollate.cli.targets import resolve
from padcollate.cli.usage import Misuse
from padcollate.errors import CollateError

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>padcollate check</title>
<body style="font-family:sans-serif;max-width:70em;margin:2em auto">{}</body></html>
"""


def check(options: argparse.Namespace) -> int:
    if options.plot:
        _check_plot(options.plot)
    if options.html:
        _check_html(options.html)
    # What the user's code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        dataset = resolve(options.target, audio_flags.given(options))
        try:
            report = check_dataset(dataset, num_workers=options.workers, limit=options.limit)
        except Exception as error:  # from the dataset's __len__, or a worker that died
            raise Misuse(f"The dataset cannot be read: {type(error).__name__}: {error}") from None
    if options.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        Console(soft_wrap=True).print(report)
    if options.plot:
        try:
            report.plot().savefig(options.plot)
        except (OSError, CollateError) as error:
            raise Misuse(f"Cannot write {options.plot}: {error}") from None
    if options.html:
        try:
            Path(options.html).write_text(_PAGE.format(report._repr_html_()), "utf-8")
        except OSError as error:
            raise Misuse(f"Cannot write {options.html}: {error}") from None
    return 0 if report.ok else 1


def _check_plot(file: str) -> None:
    """Fail now, and not after a long scan."""
    if not file.lower().endswith(_PICTURES):
        raise Misuse(f"--plot needs a name that ends in one of: {' '.join(_PICTURES)}")
    _check_folder(file)
    try:
        require("matplotlib", extra="plot", purpose="--plot")
    except ImportError as error:
        raise Misuse(str(error)) from None


def _check_html(file: str) -> None:
    # Or a slip such as "check --html list.csv" would overwrite the manifest.
    if not file.lower().endswith((".html", ".htm")):
        raise Misuse("--html needs a name that ends in .html")
    _check_folder(file)


def _check_folder(file: str) -> None:
    if not os.path.isdir(os.path.dirname(file) or "."):
        raise Misuse(f"Cannot write {file}: its folder does not exist.")
