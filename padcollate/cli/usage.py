"""Mistakes on the command line."""

import argparse
from collections.abc import Callable


class Misuse(Exception):
    """Printed without a traceback."""


def count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(
                f"give a whole number of at least {least}, not {text!r}"
            )
        return int(text)

    return parse
