"""What a scan remembers: a few numbers for each field of each sample."""

import array

import numpy as np

from padcollate._strings import Strings
from padcollate.check.observe import Observation, ValueSignature
from padcollate.fields.field import Path
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import Kind

# Samples keyed by an id would otherwise add a field and a signature each.
_MOST = 1000
_OVERFLOW = ValueSignature(Kind.MAPPING, "dict", keys=frozenset(["..."]))


class Group:
    """The samples in which a field has one signature."""

    def __init__(self) -> None:
        self.count = 0
        self._runs = array.array("q")  # the start and end of each run of indices
        self._shapes = array.array("q")

    def add(self, index: int, shape: tuple[int, ...]) -> None:
        runs = self._runs
        if runs and runs[-1] == index:
            runs[-1] = index + 1
        else:
            runs.extend((index, index + 1))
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
        self.fields: dict[Path, dict[ValueSignature, Group]] = {}
        self.nonfinite: dict[Path, Group] = {}
        # By exception type.
        self.failed: dict[str, Group] = {}
        self.messages: dict[int, str] = {}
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
        for path, signature, shape, finite in observation.fields:
            groups = self.fields.get(path)
            if groups is None:
                if len(self.fields) >= _MOST and index:
                    continue
                groups = self.fields[path] = {}
            found = groups.get(signature)
            if found is None:
                crowded = len(groups) >= _MOST and signature.keys is not None
                found = groups.setdefault(_OVERFLOW if crowded else signature, Group())
            found.add(index, shape)
            if not finite:
                self.nonfinite.setdefault(path, Group()).add(index, ())


Ledger = ScanRecord  # its name in pickles from 0.1.0
