"""Strategies for tables of every layout that `datasets` can give."""

import datasets
import numpy as np
import pyarrow as pa
from datasets import Array2D, ClassLabel, Features, LargeList, List, Value
from hypothesis import strategies as st

datasets.disable_progress_bars()

ITEMS = {
    "bool": st.booleans(),
    "int8": st.integers(-128, 127),
    "uint8": st.integers(0, 255),
    "uint16": st.integers(0, 2**16 - 1),
    "int32": st.integers(-100, 2**31 - 1),
    "uint32": st.integers(0, 2**32 - 1),
    "int64": st.integers(0, 9) | st.integers(-(2**63), 2**63 - 1),
    "uint64": st.integers(0, 2**63 - 1),
    "float32": st.integers(0, 9).map(float) | st.floats(width=32),
    "float64": st.floats(-9, 9) | st.floats(),
    "string": st.text("ab", max_size=2),
}
RARELY = st.integers(0, 5).map(lambda number: number == 3)


@st.composite
def kinds(draw, depth=0):
    """A feature, and a strategy for its values."""
    name = draw(st.sampled_from(list(ITEMS)))
    feature, values = Value(name), ITEMS[name]
    shape = draw(st.sampled_from(["list", "lists", "number", "struct", "array", "label"]))
    if shape == "label":
        return ClassLabel(names=["a", "b"]), st.integers(0, 1)
    if shape == "array" and name != "string":
        rows = st.lists(st.lists(values, min_size=2, max_size=2), max_size=3)
        return Array2D((None, 2), name), rows
    if shape == "struct" and not depth:
        parts = {key: draw(kinds(1)) for key in "xy"}
        features = {key: part[0] for key, part in parts.items()}
        return features, st.fixed_dictionaries({key: part[1] for key, part in parts.items()})
    for _ in range({"list": 1, "lists": draw(st.integers(2, 3))}.get(shape, 0)):
        if draw(RARELY) and draw(RARELY):
            values = values | st.none()
        low, high = draw(st.sampled_from([(2, 2), (0, 3), (1, 3), (1, 1)]))
        makers = [List, LargeList] + [lambda inner, n=low: List(inner, n)] * (low == high)
        feature = draw(st.sampled_from(makers))(feature)
        values = st.lists(values, min_size=low, max_size=high)
    return feature, (values | st.none() if draw(RARELY) else values)


@st.composite
def tables(draw):
    """Chunked and concatenated, and then sliced, shuffled or filtered."""
    columns = {name: draw(kinds()) for name in "abc"[: draw(st.integers(1, 3))]}
    features = Features({name: feature for name, (feature, _) in columns.items()})
    rows = st.fixed_dictionaries({name: values for name, (_, values) in columns.items()})
    chunks = draw(st.lists(st.lists(rows, min_size=1, max_size=4), min_size=1, max_size=3))
    table = datasets.concatenate_datasets([from_rows(chunk, features) for chunk in chunks])
    for change in draw(st.lists(st.sampled_from([sliced, shuffled, filtered]), max_size=2)):
        table = change(table) if len(table) > 2 else table
    return table


def from_rows(rows, features):
    arrays = []
    for field in features.arrow_schema:
        arrays.append(as_arrow([row[field.name] for row in rows], field.type))
    return datasets.Dataset(pa.table(arrays, schema=features.arrow_schema), fingerprint="made-up")


def as_arrow(values, kind):
    if pa.types.is_struct(kind):
        parts = [as_arrow([value[field.name] for value in values], field.type) for field in kind]
        return pa.StructArray.from_arrays(parts, fields=list(kind))
    if isinstance(kind, pa.ExtensionType):
        return pa.ExtensionArray.from_storage(kind, pa.array(values, kind.storage_type))
    return pa.array(values, kind)


def sliced(table):
    return table.select(range(1, len(table)))


def shuffled(table):
    return table.shuffle(generator=np.random.default_rng(0))


def filtered(table):
    return table.select([index for index in range(len(table)) if index != 1])


@st.composite
def formatted(draw, table):
    kind = draw(st.sampled_from([None, "torch", "numpy"]))
    if not draw(RARELY):
        return table.with_format(kind)
    columns = table.column_names[-1:]
    return table.with_format(kind, columns, output_all_columns=draw(st.booleans()))
