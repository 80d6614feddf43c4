"""Choose the `Collate` that fits the fields' profiles."""

from collections.abc import Mapping
from typing import Any

from padcollate.check.observe import SCIPY
from padcollate.check.profile import Profile
from padcollate.collate import Collate
from padcollate.fields.field import Path, path_name
from padcollate.rules import Keep, Pad, Rule, Sparse, Stack
from padcollate.rules.base import suggested_dim
from padcollate.structure.kinds import Kind


def fit(profiles: list[Profile], changes: Mapping[Path, Rule]) -> Collate:
    chosen = {p.path: changes.get(p.path) or _rule(p) for p in profiles}
    rules = {path: rule for path, rule in chosen.items() if rule is not None}
    if () in rules and (profiles[0].signature.rank or isinstance(rules[()], Keep)):
        return Collate(rules[()])
    return Collate({path_name(path): rule for path, rule in rules.items()})


def _rule(profile: Profile) -> Rule | None:
    """None where stacking, the default, is right."""
    signature = profile.signature
    if signature.kind in (Kind.OTHER, Kind.NONE, Kind.EMPTY_LIST):
        return Keep()
    if signature.kind is Kind.TEXT_LIST and profile.has_empty_lists:
        return Keep()  # or a batch of only empty lists would be taken for numbers
    if signature.type == SCIPY:
        return Sparse(layout="csr" if signature.rank == 1 or profile.usual_size(0) == 1 else "coo")
    if signature.kind is not Kind.NUMERIC or "sparse" in signature.type:
        return None
    options: dict[str, Any] = {"dtype": signature.dtype} if profile.mixes_numbers else {}
    # With its sizes pinned, a faulty sample is refused even in a batch of its own kind.
    faulty = set(profile.varying()) - set(profile.variable_axes)
    if faulty or profile.swapped or (profile.has_empty_lists and signature.rank > 1):
        axes = range(signature.rank)
        options["shape"] = [
            None if a in profile.variable_axes else profile.usual_size(a) for a in axes
        ]
    if profile.has_empty_lists and signature.dtype != "int64":
        options["dtype"] = signature.dtype
    if not profile.variable_axes:
        return Stack(**options) if options else None
    if "shape" not in options and signature.rank > 1:
        options["dim"] = suggested_dim(profile.variable_axes, signature.rank)
    return Pad(**options)
