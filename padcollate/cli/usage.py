"""Mistakes on the command line."""


class Misuse(Exception):
    """Printed without a traceback."""
