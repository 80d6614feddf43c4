"""Hypothesis strategies for variable-length data, and the search for a failing batch."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from hypothesis import HealthCheck, Phase, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy
from torch import Tensor

from padcollate._util.checks import check_int
from padcollate.check import check_dataset
from padcollate.check.report import Report, notable_samples
from padcollate.check.scan import is_map_style
from padcollate.fields import dtypes

T = TypeVar("T")

_SEEDS = st.integers(0, 2**16)


def arrays(
    shape: Sequence[int | None] = (None,),
    *,
    dtype: torch.dtype = torch.float32,
    min_length: int = 0,
    max_length: int = 12,
) -> SearchStrategy[Tensor]:
    """Return a strategy for tensors of finite values, with this `shape` and `dtype`.

    Each None in `shape` is a size drawn from `min_length` to `max_length`, inclusive.
    """
    dtype = dtypes.parse(dtype)
    lengths = st.integers(check_int("min_length", min_length, least=0), max_length)
    shapes = st.tuples(*[lengths if size is None else st.just(size) for size in shape])
    return st.builds(filled, shapes, st.just(dtype), _SEEDS)


def waveforms(
    *, channels: int | None = None, min_length: int = 0, max_length: int = 4000
) -> SearchStrategy[Tensor]:
    """Return a strategy for float32 clips with values from -1 to 1: loud, faint and silent ones.

    A clip is `[time]`, or `[channels, time]` if `channels` is given. Its length is drawn from
    `min_length` to `max_length`, inclusive.
    """
    shape = (None,) if channels is None else (check_int("channels", channels), None)
    noise = arrays(shape, min_length=min_length, max_length=max_length)
    return st.builds(lambda clip, gain: clip.tanh() * gain, noise, st.sampled_from([1, 1e-3, 0]))


def orb_descriptors(*, max_count: int = 64) -> SearchStrategy[Tensor]:
    """Return a strategy for ORB descriptors: uint8 `[N, 32]`, with N from 0 to `max_count`."""
    return arrays((None, 32), dtype=torch.uint8, max_length=max_count)


def samples(template: Any) -> SearchStrategy[Any]:
    """Return a strategy for samples with the structure of `template`.

    The template is made of nested dicts and tuples, with a strategy for each field. Any other value
    in it is used as a constant.
    """
    if isinstance(template, SearchStrategy):
        return template
    if isinstance(template, Mapping):
        fields = samples(tuple(template.values()))
        return fields.map(lambda values: dict(zip(template, values)))
    if isinstance(template, tuple):
        return st.tuples(*map(samples, template)).map(getattr(type(template), "_make", tuple))
    return st.just(template)


def batches(
    template: Any = None, *, min_size: int = 1, max_size: int = 8
) -> SearchStrategy[list[Any]]:
    """Return a strategy for lists of `min_size` to `max_size` samples from `samples(template)`.

    Without a template, each list gets a random nested structure that all its samples share.
    """
    templates = _templates() if template is None else st.just(template)
    return templates.flatmap(lambda t: st.lists(samples(t), min_size=min_size, max_size=max_size))


def dataset_batches(dataset: Any, *, max_size: int = 8) -> SearchStrategy[list[Any]]:
    """Return a strategy for lists of up to `max_size` different samples from a map-style dataset.

    It favours the shortest, longest and unusual samples, and reads the dataset once to find them.
    """
    indices = index_lists(len(dataset), notable_samples(scanned(dataset)), max_size)
    return indices.map(lambda chosen: [dataset[index] for index in chosen])


def filled(shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    """Values come from a seed, so that Hypothesis spends its effort on shapes."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(tuple(shape), generator=generator, dtype=dtype)
    low, high = (0, 2) if dtype is torch.bool else (0, 256 if dtype is torch.uint8 else 100)
    return torch.randint(low, high, tuple(shape), generator=generator).to(dtype)


def scanned(dataset: Any) -> Report:
    if not is_map_style(dataset) or not len(dataset):
        raise TypeError(
            "Batches are drawn by index, so the dataset needs __getitem__ and at least one sample. "
            "For a stream, pass list(itertools.islice(stream, 10_000))."
        )
    return check_dataset(dataset, progress=False)


def index_lists(total: int, favoured: list[int], max_size: int) -> SearchStrategy[list[int]]:
    index = st.integers(0, total - 1)
    if favoured:
        index |= st.sampled_from(favoured)
    return st.lists(index, min_size=1, max_size=check_int("max_size", max_size), unique=True)


def _templates() -> SearchStrategy[Any]:
    kinds = [arrays(dtype=dtype) for dtype in (torch.float32, torch.int64, torch.bool)]
    kinds.append(arrays((2, 3)))
    others = [st.integers(-9, 9), st.floats(-9, 9), st.text(max_size=4)]
    leaves = st.sampled_from([*kinds, *others, st.lists(st.integers(0, 99), max_size=6)])
    keys = st.sampled_from(["a", "b", "c", "d"])
    return st.recursive(
        leaves,
        lambda inner: (
            st.dictionaries(keys, inner, min_size=1)
            | st.lists(inner, min_size=1, max_size=3).map(tuple)
        ),
        max_leaves=5,
    )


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
