"""What a scan remembers: a few numbers for each field of each sample."""

import array
import re

import numpy as np

from padcollate._util.packed import Strings
from padcollate.check.observation import ITEM, Observation, Refusal
from padcollate.check.ranges import Extents
from padcollate.check.signature import Mark, ValueSignature
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Kind
from padcollate.structure.paths import FieldPath

# A cap on what is recorded. Samples keyed by an id would otherwise each add a field and a
# signature.
_MOST = 1000
_OVERFLOW = ValueSignature(Kind.MAPPING, "dict", keys=frozenset(["..."]))


class Group:
    """The samples in which a field has one signature. List items have an entry per item."""

    def __init__(self) -> None:
        self.count = 0
        self._runs = array.array("q")  # the start and end of each run of indices
        self._shapes = array.array("q")

    @classmethod
    def of(cls, indices: Indices, shapes: Indices) -> "Group":
        group = cls()
        group.count = len(indices)
        group._runs.frombytes(np.stack([indices, indices + 1], 1).tobytes())
        group._shapes.frombytes(shapes.tobytes())
        return group

    def add(self, index: int, shape: tuple[int, ...]) -> None:
        runs = self._runs
        if runs and runs[-1] == index:
            runs[-1] = index + 1
        else:
            runs.extend((index, index + 1))
        if shape:
            self._shapes.extend(shape)
        self.count += 1

    def indices(self) -> Indices:
        starts, ends = np.array(self._runs, np.int64).reshape(-1, 2).T
        sizes = ends - starts
        indices: Indices = np.repeat(ends - sizes.cumsum(), sizes) + np.arange(self.count)
        return indices

    def shapes(self) -> Indices:
        """`[count, rank]`."""
        return np.frombuffer(self._shapes, np.int64).reshape(self.count, -1)


class ScanRecord:
    def __init__(self, *, indexed: bool) -> None:
        self.indexed = indexed
        self.count = 0
        self.fields: dict[FieldPath, dict[ValueSignature, Group]] = {}
        # Whether there were more fields than are kept.
        self.overflowed = False
        self.marked: dict[tuple[FieldPath, Mark], Group] = {}
        self.extents: dict[FieldPath, Extents] = {}
        # For lists that are not arrays, each "shape" is the number of items.
        self.counts: dict[FieldPath, Group] = {}
        # By exception type.
        self.failed: dict[str, Group] = {}
        self.messages: dict[int, str] = {}
        self.refused: dict[tuple[FieldPath, str], tuple[Refusal, Group]] = {}
        self.files = Strings()

    def add(self, observation: Observation) -> None:
        index = self.count
        self.count += 1
        self.files.append(observation.file or "")
        if observation.error:
            name, message = observation.error
            group = self.failed.setdefault(name, Group())
            group.add(index, ())
            if group.count <= _MOST:
                self.messages[index] = message
        if observation.refusal:
            key = cause_of(observation.refusal) if len(self.refused) < _MOST else ((), "")
            self.refused.setdefault(key, (observation.refusal, Group()))[1].add(index, ())
        for path, signature, shape, marks, extent in observation.fields:
            groups = self.fields.get(path)
            if groups is None:
                if len(self.fields) >= _MOST and index:
                    self.overflowed = True
                    continue
                groups = self.fields[path] = {}
            found = groups.get(signature)
            if found is None:
                crowded = len(groups) >= _MOST and signature.keys is not None
                found = groups.setdefault(_OVERFLOW if crowded else signature, Group())
            found.add(index, shape)
            if marks:
                self._mark(path, marks, index)
            if extent is not None and ITEM not in path:
                if path not in self.extents:
                    self.extents[path] = Extents()
                self.extents[path].add(index, extent)
        for path, count in observation.counts:
            if path in self.fields:
                self.counts.setdefault(path, Group()).add(index, (count,))

    def _mark(self, path: FieldPath, marks: int, index: int) -> None:
        for mark in Mark:
            if marks & mark:
                self.marked.setdefault((path, mark), Group()).add(index, ())


def cause_of(refusal: Refusal) -> tuple[FieldPath, str]:
    """The same for refusals that differ only in their numbers."""
    return refusal.path, re.sub(r"\d[\d,]*", "", refusal.cause)
