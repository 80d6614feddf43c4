"""Search for a failing batch, and make it as small as it can be."""

import random
from collections.abc import Callable
from typing import TypeVar

from hypothesis import HealthCheck, Phase, find, settings
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy

from padcollate._util.checks import check_int

T = TypeVar("T")


def find_failing(
    strategy: SearchStrategy[list[T]], fails: Callable[[list[T]], bool], examples: int, seed: int
) -> list[T] | None:
    options = settings(
        max_examples=check_int("examples", examples),
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
    )
    try:
        return find(strategy, fails, settings=options, random=random.Random(seed))
    except NoSuchExample:
        return None


def shrunk(batch: list[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """A subset of `batch` that fails, and that passes if any one member is removed."""
    alone = next(([member] for member in batch if fails([member])), None)
    if alone:
        return alone
    for place in range(len(batch)):
        rest = batch[:place] + batch[place + 1 :]
        if len(rest) > 1 and fails(rest):
            return shrunk(rest, fails)
    return batch
