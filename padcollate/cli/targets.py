"""Find the dataset that a command line names."""

import difflib
import functools
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from padcollate.check.scan import is_dataset
from padcollate.cli.audio_flags import flag
from padcollate.cli.usage import Misuse


def resolve(target: str, audio_options: dict[str, Any]) -> Any:
    if os.path.exists(target) and not target.endswith(".py"):
        from padcollate.cli.recordings import open_recordings

        return open_recordings(target, audio_options)
    source, name = _split(target)
    if audio_options:
        raise Misuse(
            f"{flag(next(iter(audio_options)))} is for a folder or manifest of audio, and {target} "
            "names a dataset in Python. Give the option to AudioFiles there."
        )
    found = _look_up(source, name)
    if callable(found) and not is_dataset(found):
        try:
            found = found()
        except Exception as error:
            raise Misuse(f"Calling {name}() failed: {_summary(error)}") from None
    if not is_dataset(found):
        raise Misuse(f"{target} gives a {type(found).__name__}, which is not a dataset.")
    if _holds_datasets(found):
        raise Misuse(f"{target} gives a {type(found).__name__} of datasets. Name one of them.")
    return found


def _split(target: str) -> tuple[str, str]:
    source, _, name = target.rpartition(":")
    if source and name:
        return source, name
    if target.endswith(".py") and os.path.exists(target):
        raise Misuse(f"Name the dataset in that file: {target}:name")
    raise Misuse(
        f"{target} does not exist. Give an audio folder, a manifest, module:name or file.py:name."
    )


def _look_up(source: str, name: str) -> Any:
    if source.endswith(".py") and not os.path.isfile(source):
        raise Misuse(f"{source} does not exist.")
    try:
        module = _load(source)
    except (Exception, SystemExit) as error:
        raise Misuse(f"Importing {source} failed: {_summary(error)}") from None
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        nearest = difflib.get_close_matches(name, list(vars(module)), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise Misuse(f"{source} has nothing named {name!r}.{hint}") from None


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


def _summary(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename == __file__ or "importlib" in frame.filename
    place = "" if ours else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
