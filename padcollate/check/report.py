"""`Report`: what `check_dataset` found."""

import functools
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from padcollate.buffers.allocate import free_shared_bytes
from padcollate.check import estimates, render
from padcollate.check.findings import Findings
from padcollate.check.fitting import fit
from padcollate.check.ledger import Ledger
from padcollate.check.plot import draw
from padcollate.check.profile import Profile, profiles
from padcollate.collate import Collate
from padcollate.errors import CollateError
from padcollate.fields.field import Path, path_name
from padcollate.fields.kinds import CONTAINERS
from padcollate.sampling.lengths import Indices

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report:
    """Print it, show it in a notebook, or read `ok` and `problems`."""

    def __init__(self, ledger: Ledger, batch_size: int) -> None:
        self._ledger = ledger
        self._batch_size = batch_size
        self._profiles = profiles(ledger)
        self._leaves = [p for p in self._profiles if p.form.kind not in CONTAINERS]
        findings = Findings(ledger, lambda path, rule: repr(fit(self._profiles, {path: rule})))
        self.problems = list(findings.problems(self._profiles))

    @property
    def ok(self) -> bool:
        return not self.problems

    def collate(self) -> Collate:
        """A `Collate` that pads what varies by nature, and refuses the samples of a wrong size.

        Its repr is code to paste.
        """
        return fit(self._profiles, {})

    def lengths(self, field: Hashable = None) -> Indices:
        """Each sample's length in `field`, for a batch sampler. It is 0 where a sample has none.

        The length is the size of the axis that varies, or the product if several do. Without
        `field`, that is the largest field that varies.
        """
        profile = self._array_field(field)
        lengths = np.zeros(self._ledger.count, np.int64)
        lengths[profile.indices] = estimates.lengths_of(profile)
        return lengths

    def plot(self, field: Hashable = None) -> "Figure":
        """A matplotlib figure of the lengths, and of the padding with and without bucketing."""
        profile = self._array_field(field)
        name = path_name(profile.path) if profile.path else None
        odd = [i for p in self.problems if p.field in (name, None) for i in p.indices]
        return draw(profile, odd, self._batch_size)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, as values that JSON can hold."""
        return {
            **self._summary(),
            "problems": [
                {**vars(problem), "field": _json_name(problem.field)} for problem in self.problems
            ],
            "errors": [{"index": i, "message": text} for i, text in self._ledger.messages.items()],
        }

    def __repr__(self) -> str:
        return "\n".join(text for text, _ in self._lines())

    def _repr_html_(self) -> str:
        return render.html(self._summary(), self.problems)

    def __rich__(self) -> Any:
        from rich.text import Text

        return Text("\n").join(Text(text, style) for text, style in self._lines())

    def _lines(self) -> list[tuple[str, str]]:
        return render.lines(self._summary(), self.problems)

    def _summary(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "samples": self._ledger.count,
            "fields": [self._describe(profile) for profile in self._leaves],
            "audio": self._audio(),
            "collate": repr(self.collate()),
            "batch_size": self._batch_size,
            "largest_batch_bytes": sum(map(self._bytes, self._leaves)),
            "free_shared_bytes": free_shared_bytes(),
        }

    @functools.cached_property
    def _padding(self) -> dict[Path, estimates.Padding]:
        """Kept, because it plans whole epochs and a notebook renders a report twice."""
        varying = [profile for profile in self._leaves if profile.natural]
        return {p.path: estimates.padding(p, estimates.plans(p, self._batch_size)) for p in varying}

    def _describe(self, profile: Profile) -> dict[str, Any]:
        waste = self._padding.get(profile.path)
        return {
            "field": _json_name(path_name(profile.path)) if profile.path else None,
            "type": profile.form.type,
            "dtype": profile.form.dtype,
            "axes": [[int(sizes.min()), int(sizes.max())] for sizes in profile.shapes.T],
            "varying_axes": list(profile.natural),
            "padding": waste and waste._asdict(),
        }

    def _audio(self) -> dict[str, Any] | None:
        """How many samples have each rate and each number of channels."""
        rates, channels = Counter[int](), Counter[int]()
        rated = next((p for p in self._leaves if p.form.rate), None)
        if rated is None:
            return None
        for form, group in self._ledger.fields[rated.path].items():
            rates[form.rate or 0] += group.count
        for form, group in self._ledger.fields.get((*rated.path[:-1], "audio"), {}).items():
            # Three axes, or a long first one, mean that a transform has made features of it.
            if form.rank == 2 and group.shapes()[:, 0].max() <= 32:
                channels.update(group.shapes()[:, 0].tolist())
            elif form.rank == 1:
                channels[1] += group.count
        return {
            "sample_rates": {str(rate): count for rate, count in rates.most_common()},
            "channels": {str(number): count for number, count in channels.most_common()},
            "unreadable": sum(group.count for group in self._ledger.failed.values()),
        }

    def _bytes(self, profile: Profile) -> int:
        return estimates.largest_bytes(profile, self._batch_size)

    def _array_field(self, field: Hashable) -> Profile:
        arrays = [profile for profile in self._leaves if profile.form.rank]
        if field is None and arrays:
            return max(arrays, key=lambda p: (bool(p.natural), bool(p.varying()), self._bytes(p)))
        for profile in arrays:
            if field in (path_name(profile.path), profile.path, ".".join(map(str, profile.path))):
                return profile
        names = ", ".join(repr(path_name(profile.path)) for profile in arrays)
        if not arrays:
            raise CollateError("No field of these samples is an array, so there are no lengths.")
        raise CollateError(f"No array field is named {field!r}. The array fields are: {names}.")


def _json_name(name: Hashable) -> Any:
    if isinstance(name, tuple):
        return [_json_name(key) for key in name]
    return name if name is None or type(name) in (str, int) else repr(name)
