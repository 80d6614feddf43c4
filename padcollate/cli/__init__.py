"""The `padcollate` command. Its arguments are declared in `_padcollate_command.py`."""

import argparse
import inspect
import os
import sys

from padcollate.collate import registry
from padcollate.errors import CollateError


def run(options: argparse.Namespace) -> int:
    """Run a command. The status is 0 if all is well, 1 for problems in the data, 2 for misuse."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a file name may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        if options.command == "check":
            from padcollate.cli.check import check

            return check(options)
        if options.command == "demo":
            from padcollate.cli.demo import demo

            return demo(options.folder)
        return _list_rules()
    except CollateError as error:
        print(f"padcollate: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _list_rules() -> int:
    names = registry.available()
    for name in names:
        try:
            summary = (inspect.getdoc(registry.lookup(name)) or "").partition("\n")[0]
        except CollateError as error:
            summary = str(error)
        print(f"{name:{max(map(len, names))}}  {summary}".rstrip())
    return 0
