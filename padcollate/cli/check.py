"""`padcollate check`: find the dataset that the command line names, and report on it."""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import shlex
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from rich.console import Console

from padcollate._util.checks import require
from padcollate.audio.corpora.files import UncheckedFiles
from padcollate.audio.corpora.options import ManifestOptions
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits
from padcollate.audio.reading.segments import Samples
from padcollate.check import check_dataset
from padcollate.check.scan import is_dataset
from padcollate.errors import AudioError, CollateError, Explanation, Offer

MANIFEST = ("root", "path", "names", "types", "encoding", "segment", "unit")
LIMITS = ("min_sample_rate", "max_sample_rate", "max_channels", "max_decoded_bytes")
AUDIO_OPTIONS = (*MANIFEST, "sample_rate", "mono", "dtype", *LIMITS)

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>padcollate check</title>
<body style="font-family:sans-serif;max-width:70em;margin:2em auto">{}</body></html>
"""


class Recordings(UncheckedFiles):
    """Its errors offer flags in place of Python options."""

    def __getitem__(self, index: int) -> Any:
        try:
            return super().__getitem__(index)
        except AudioError as error:
            raise AudioError(_with_flags(Explanation.of(error))) from None

    def _read(self, index: int, row: int) -> tuple[Samples, dict[str, Any]]:
        try:
            return super()._read(index, row)
        except Unreadable as cause:
            if cause.limits is None:
                raise
            raise Unreadable(f"{cause.fact} {as_flags(cause.limits)}") from None


def _with_flags(explanation: Explanation) -> str:
    advice = []
    for line in explanation.advice:
        if isinstance(line, Offer) and line.options is not None:
            line = line._replace(code=as_flags(line.options))
        advice.append(line)
    return explanation._replace(advice=advice).text()


def open_recordings(target: str, flags: dict[str, Any]) -> Recordings:
    try:
        options = ManifestOptions(**{name: flags[name] for name in MANIFEST if name in flags})
        limits = AudioLimits(**{name: flags[name] for name in LIMITS if name in flags})
    except (TypeError, ValueError) as error:
        raise CollateError(str(error)) from None
    try:
        recordings = Recordings(
            target,
            options,
            sample_rate=flags.get("sample_rate"),
            mono=flags.get("mono", False),
            dtype=getattr(torch, flags.get("dtype", "float32")),
            limits=limits,
        )
    except AudioError as error:
        raise CollateError(_with_flags(Explanation.of(error))) from None
    for note in recordings.notes:
        print(f"padcollate: {_with_flags(note)}", file=sys.stderr)
    return recordings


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
    if value is False:
        return "false"
    return str(value)


def check(options: argparse.Namespace) -> int:
    # Fail now, and not after a long scan.
    _check_output("--plot", options.plot, _PICTURES)
    _check_output("--html", options.html, (".html", ".htm"))
    if options.plot:
        with _as_misuse("Cannot draw"):
            require("matplotlib", extra="plot", purpose="--plot")
    audio_options = {name: value for name, value in vars(options).items() if name in AUDIO_OPTIONS}
    # What the user's code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        dataset = _find_dataset(options.target, audio_options)
        # The dataset's __len__ may fail, or a worker may die.
        with _as_misuse("The dataset cannot be read"):
            report = check_dataset(dataset, num_workers=options.workers, limit=options.limit)
    if options.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        Console(soft_wrap=True).print(report)
    if options.plot:
        with _as_misuse(f"Cannot write {options.plot}"):
            report.plot().savefig(options.plot)
    if options.html:
        with _as_misuse(f"Cannot write {options.html}"):
            Path(options.html).write_text(_PAGE.format(report._repr_html_()), "utf-8")
    return 0 if report.ok else 1


@contextlib.contextmanager
def _as_misuse(failure: str) -> Iterator[None]:
    """Turn any exception into one line, which the command prints with no traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = frame.filename == __file__ or "importlib" in frame.filename
        place = "" if is_ours else f" ({frame.filename}, line {frame.lineno})"
        raise CollateError(f"{failure}: {type(error).__name__}: {error}{place}") from None


def _check_output(name: str, file: str | None, endings: tuple[str, ...]) -> None:
    if file is None:
        return
    # Or a slip such as "check --html list.csv" would overwrite the manifest.
    if not file.lower().endswith(endings):
        raise CollateError(f"{name} needs a name that ends in one of: {' '.join(endings)}")
    if not os.path.isdir(os.path.dirname(file) or "."):
        raise CollateError(f"Cannot write {file}: its folder does not exist.")


def _find_dataset(target: str, audio_options: dict[str, Any]) -> Any:
    if os.path.exists(target) and not target.endswith(".py"):
        return open_recordings(target, audio_options)
    source, _, name = target.rpartition(":")
    if not (source and name) or os.path.exists(target):
        raise CollateError(
            f"{target} names no dataset. Give an audio folder or a manifest that exists, "
            "module:name or file.py:name."
        )
    if audio_options:
        raise CollateError(
            f"{flag(next(iter(audio_options)))} is for a folder or manifest of audio, and {target} "
            "names a dataset in Python. Give the option to AudioFiles there."
        )
    with _as_misuse(f"Cannot load {target}"):
        found = functools.reduce(getattr, name.split("."), _load(source))
        if callable(found) and not is_dataset(found):
            found = found()
    if not is_dataset(found):
        raise CollateError(f"{target} gives a {type(found).__name__}, which is not a dataset.")
    if _holds_datasets(found):
        raise CollateError(
            f"{target} gives a {type(found).__name__} of datasets. Name one of them."
        )
    return found


def _holds_datasets(found: Any) -> bool:
    """Whether it is a dict or a tuple of splits."""
    if not isinstance(found, dict) and type(found) is not tuple:
        return False
    parts = found.values() if isinstance(found, dict) else found
    return any(hasattr(part, "__getitem__") and not isinstance(part, str) for part in parts)


def _load(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    # Under its own name and beside its own imports, so that workers can unpickle its classes.
    path = Path(source).resolve()
    sys.path.insert(0, str(path.parent))
    name = f"_{path.stem}_target" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
