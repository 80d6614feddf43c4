"""Compact lists of strings and of other values, which forked workers share."""

import array
import pickle
from typing import Any


class Strings:
    """Many strings in two objects. Reading a list of them would write to each one's refcount, and
    so copy it into every forked worker."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array.array("q", [0])

    def append(self, text: str) -> None:
        self._data += text.encode("utf-8", "surrogatepass")
        self._ends.append(len(self._data))

    def __getitem__(self, row: int) -> str:
        return self._data[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogatepass")

    def __len__(self) -> int:
        return len(self._ends) - 1


class PackedValues:
    """Many Python values in two objects, as `Strings` holds text. Each read gives a new copy."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array.array("q", [0])

    def append(self, value: Any) -> None:
        self._data += pickle.dumps(value)
        self._ends.append(len(self._data))

    def __getitem__(self, row: int) -> Any:
        return pickle.loads(self._data[self._ends[row] : self._ends[row + 1]])
