"""`Report`: what `check_dataset` found."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from padcollate._util.checks import check_choice
from padcollate._util.formatting import listed
from padcollate.check import padding, render
from padcollate.check.problems import Findings, Problem
from padcollate.check.profile import Profile, Role, profiles
from padcollate.check.scan import ScanRecord
from padcollate.check.suggest_collate import collate_of, fitted_rules, with_nested_rules
from padcollate.errors import CollateError
from padcollate.fields import dtypes
from padcollate.memory.segment import free_shared_bytes
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import CONTAINERS, Batch, Sample
from padcollate.structure.walk import path_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report:
    """The result of `check_dataset`. Print it, display it in a notebook, or read its members.

    Attributes:
        problems: A list with one `Problem` for each thing that is wrong.
    """

    def __init__(
        self,
        record: ScanRecord,
        batch_size: int,
        tried: Callable[[list[Sample]], Batch] | None = None,
    ) -> None:
        self._record = record
        self._batch_size = batch_size
        self._tried = tried
        self._profiles = profiles(record)
        usual = [profile for profile in self._profiles.values() if profile.role is Role.USUAL]
        self._leaves = [profile for profile in usual if profile.signature.kind not in CONTAINERS]
        self._rules = fitted_rules(self._profiles)
        findings = Findings(record, self._profiles, self._rules)
        self.problems = list(findings.problems(tried=tried is not None))
        self._notes = [note for note in map(findings.note, self._leaves) if note]

    @property
    def ok(self) -> bool:
        """Whether the check found no problems."""
        return not self.problems

    def collate(self, *, nested: bool = False) -> Any:
        """Return a `Collate` that fits the dataset. Its `repr` is code that you can paste.

        It pads the axes that vary throughout the dataset, and raises an error for the samples that
        were reported as having the wrong size. Lists of arrays or objects are kept as they are,
        unless `nested=True`, which batches their items with `Each`.

        If `check_dataset` was given a collate function, that function is returned instead. A
        `Collate` comes back with the shapes and dtypes added that it needs for empty batches.
        """
        if self._tried is not None:
            return self._tried
        rules = with_nested_rules(self._profiles, self._rules) if nested else self._rules
        return collate_of(self._profiles, rules)

    def lengths(self, field: Hashable = None, *, per_axis: bool = False) -> Indices:
        """Return each sample's length in `field`, as an int64 NumPy array for a batch sampler.

        The length is the size of the axis that varies, and 0 for a sample that has no usable value.
        Where several axes vary, and always with `per_axis=True`, each sample has a row of their
        sizes. By default, `field` is the largest field that varies. Raises `CollateError` if there
        is no such array field.
        """
        check_choice("per_axis", per_axis, (False, True))
        profile = self._array_field(field)
        axes = profile.length_axes()
        sizes = np.zeros((self._record.count, len(axes)), np.int64)
        # A sample of another type or dtype, or with its axes swapped, may still be batched.
        for signature, group in profile.groups.items():
            if signature.rank == profile.signature.rank:
                sizes[group.indices()] = group.shapes()[:, axes]
        sizes[profile.indices] = profile.shapes[:, axes]
        if per_axis or len(axes) > 1:
            return sizes
        return sizes[:, 0]

    def plot(self, field: Hashable = None) -> "Figure":
        """Return a matplotlib figure of a field's lengths, and its padding with and without
        bucketing.

        `field` is as in `lengths`. It needs matplotlib, from the `plot` extra.
        """
        profile = self._array_field(field)
        name = path_name(profile.path) if profile.path else None
        odd = [i for p in self.problems if p.field in (name, None) for i in p.indices]
        return padding.draw(profile, odd, self._batch_size)

    def to_dict(self) -> dict[str, Any]:
        """Return everything in the report as a dict that JSON can hold."""
        return copy.deepcopy(self._summary)

    def __repr__(self) -> str:
        return "\n".join(text for text, _ in render.lines(self._summary))

    def _repr_html_(self) -> str:
        varies = any(profile.varying() for profile in self._leaves)
        picture = padding.png(self.plot()) if varies and padding.can_draw() else None
        return render.html(self._summary, picture)

    def __rich__(self) -> Any:
        from rich.text import Text

        return Text("\n").join(Text(text, style) for text, style in render.lines(self._summary))

    @functools.cached_property
    def _summary(self) -> dict[str, Any]:
        """It is cached because it plans whole epochs."""
        code = _code(self.collate())
        nested = _code(self.collate(nested=True))
        return {
            "ok": self.ok,
            "samples": self._record.count,
            "fields": list(map(self._describe, self._leaves)),
            "notes": list(map(_as_json, self._notes)),
            "audio": self._audio(),
            "collate": code,
            "nested_collate": None if nested == code else nested,
            "batch_size": self._batch_size,
            "largest_batch_bytes": sum(map(self._bytes, self._leaves)),
            "free_shared_bytes": free_shared_bytes(),
            "problems": list(map(_as_json, self.problems)),
            "errors": [{"index": i, "message": text} for i, text in self._record.messages.items()],
        }

    def _describe(self, profile: Profile) -> dict[str, Any]:
        waste = None
        if profile.variable_axes:
            plans = padding.plans(profile, self._batch_size)
            waste = {name: padding.padding_share(profile, plan) for name, plan in plans.items()}
        return {
            "field": _json_name(path_name(profile.path)) if profile.path else None,
            "type": profile.signature.type,
            "dtype": profile.signature.dtype,
            "axes": [[int(sizes.min()), int(sizes.max())] for sizes in profile.shapes.T],
            "range": list(profile.extent()) if len(profile.extents) else None,
            "varying_axes": list(profile.variable_axes),
            "padding": waste,
        }

    def _audio(self) -> dict[str, Any] | None:
        """How many samples have each rate and each number of channels."""
        rated = next((profile for profile in self._leaves if profile.signature.sample_rate), None)
        if rated is None:
            return None
        rates = Counter[str]()
        for signature, group in rated.groups.items():
            rates[str(signature.sample_rate or 0)] += len(group)
        channels = Counter[str]()
        for signature, group in self._record.fields.get((*rated.path[:-1], "audio"), {}).items():
            # Three axes, or a long first axis, mean that a transform has made features of it.
            if signature.rank == 2 and group.shapes()[:, 0].max() <= 32:
                channels.update(map(str, group.shapes()[:, 0].tolist()))
            elif signature.rank == 1:
                channels["1"] += len(group)
        return {
            "sample_rates": dict(rates.most_common()),
            "channels": dict(channels.most_common()),
            "unreadable": sum(len(p.indices) for p in self.problems if p.kind == "exception"),
        }

    def _bytes(self, profile: Profile) -> int:
        """This field's part of a batch that holds its largest samples."""
        if profile.signature.dtype is None or "sparse" in profile.signature.type:
            return 0
        cells = int(profile.shapes.max(0).prod()) * min(self._batch_size, len(profile.shapes))
        return cells * dtypes.parse(profile.signature.dtype).itemsize

    def _array_field(self, field: Hashable) -> Profile:
        arrays = [profile for profile in self._leaves if profile.signature.rank]
        if field is None and arrays:
            return max(
                arrays, key=lambda p: (bool(p.variable_axes), bool(p.varying()), self._bytes(p))
            )
        for profile in arrays:
            if field in (path_name(profile.path), profile.path, ".".join(map(str, profile.path))):
                return profile
        names = listed((path_name(profile.path) for profile in arrays), 20) or "none"
        raise CollateError(f"No array field is named {field!r}. The array fields are: {names}.")


def notable_samples(report: Report) -> list[int]:
    """Three samples of every problem, one of every odd signature, and every axis's extremes."""
    found = [index for problem in report.problems for index in problem.indices[:3]]
    for profile in report._profiles.values():
        found += [int(profile.groups[odd].indices()[0]) for odd in profile.odd[:20]]
        for axis in profile.varying():
            sizes = profile.shapes[:, axis]
            found += profile.indices[[sizes.argmin(), sizes.argmax()]].tolist()
    return list(dict.fromkeys(found))


def _code(collate: Any) -> str:
    return getattr(collate, "__name__", None) or repr(collate)


def _as_json(problem: Problem) -> dict[str, Any]:
    return {**vars(problem), "field": _json_name(problem.field)}


def _json_name(name: Hashable) -> Any:
    if isinstance(name, tuple):
        return [_json_name(key) for key in name]
    if name is None or type(name) in (str, int):
        return name
    return repr(name)
