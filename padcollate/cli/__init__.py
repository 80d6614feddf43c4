"""The `padcollate` command. Its arguments are declared in `_padcollate_command.py`."""

import argparse
import os
import sys
from collections.abc import Sequence

from _padcollate_command import parser
from padcollate import __version__
from padcollate.cli.usage import Misuse
from padcollate.errors import CollateError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 if all is well, 1 for problems in the data, 2 for misuse."""
    return run(parser(__version__).parse_args(arguments))


def run(options: argparse.Namespace) -> int:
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
        from padcollate.cli.rules import list_rules

        return list_rules()
    except (Misuse, CollateError) as error:
        print(f"padcollate: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
