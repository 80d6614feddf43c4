import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate

import padcollate as pc
from padcollate import testing
from tests.oracles import fixes, refusal


class Pair(NamedTuple):
    tokens: list
    label: int


@dataclasses.dataclass(frozen=True)
class Example:
    pair: Pair
    name: str


def test_nested_containers_keep_their_types():
    batch = pc.Collate()([Example(Pair([1, 2], 0), "a"), Example(Pair([3], 1), "b")])
    assert (type(batch), type(batch.pair), batch.name) == (Example, Pair, ["a", "b"])
    assert batch.pair.tokens.data.tolist() == [[1, 2], [3, 0]]


def outline(batch):
    if isinstance(batch, dict):
        return {key: outline(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return type(batch), [outline(part) for part in batch]
    return (batch.ndim, batch.dtype) if isinstance(batch, torch.Tensor) else type(batch)


@given(testing.batches())
def test_sizes_never_decide_the_structure(samples):
    whole = outline(pc.Collate()(samples))
    for sample in samples:
        assert outline(pc.Collate()([sample])) == outline(pc.Collate()([sample] * 2)) == whole


def take(batch, position):
    if isinstance(batch, pc.PaddedBatch):
        return batch.unbind()[position].tolist()
    if isinstance(batch, dict):
        return {key: take(value, position) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(take(part, position) for part in batch)
    return batch[position].tolist() if isinstance(batch, torch.Tensor) else batch[position]


def plain(sample):
    return tree_map(lambda v: v.tolist() if isinstance(v, torch.Tensor) else v, sample)


@given(testing.batches(), st.randoms())
def test_each_sample_comes_back_in_any_order_and_is_left_unchanged(samples, random):
    random.shuffle(samples)
    before = [plain(sample) for sample in samples]
    batch = pc.Collate()(samples)
    assert [take(batch, position) for position in range(len(samples))] == before
    tree_map(lambda v: v.zero_() if isinstance(v, torch.Tensor) else v, batch)
    assert [plain(sample) for sample in samples] == before


@pytest.mark.parametrize(
    "values",
    [
        [1, 2],
        [0.5, 1.5],
        [True, False],
        [np.float32(1), np.float32(2)],
        [np.array(3), np.array(4)],
        [torch.tensor(1.0), torch.tensor(2.0)],
        [np.ones((2, 3), np.int16), np.zeros((2, 3), np.int16)],
        [torch.ones(2, 3), torch.zeros(2, 3)],
    ],
)
def test_stack_equals_default_collate(values):
    samples = [{"x": value} for value in values]
    torch.testing.assert_close(
        pc.Collate("stack")(samples), default_collate(samples), rtol=0, atol=0
    )


@pytest.mark.parametrize("values", [[1, 0.5], [0.5, 1]])
def test_floats_among_ints_are_kept_in_any_order(values):
    numbers, rows = pc.Collate("stack")([(value, [value]) for value in values])
    assert (numbers.dtype, numbers.tolist()) == (torch.float64, values)
    assert (rows.dtype, rows[:, 0].tolist()) == (torch.float32, values)


def test_text_bytes_and_paths_become_lists():
    assert pc.Collate()([("a", b"b", Path("c"))] * 2) == (["a"] * 2, [b"b"] * 2, [Path("c")] * 2)


def test_an_empty_list_takes_its_neighbours_dtype_or_the_rules_or_int64():
    assert pc.Pad()([[], torch.ones(1, dtype=torch.float16)]).data.dtype == torch.float16
    assert pc.Pad(dtype="uint8")([[], []]).data.dtype == torch.uint8
    assert pc.Pad()([[], []]).data.dtype == torch.int64


def test_a_list_is_structure_only_when_it_is_the_sample():
    batch = pc.Collate()([[torch.ones(2), 1], [torch.ones(1), 0]])
    assert (type(batch), batch[0].lengths.tolist()) == (list, [2, 1])
    samples = [{"masks": [torch.ones(2)]}, {"masks": [torch.ones(2), torch.ones(2)]}]
    assert [len(m) for m in fixes(refusal(pc.Collate(), samples))[-1](samples)["masks"]] == [1, 2]


@pytest.mark.parametrize("name", ["target.boxes", ("target", "boxes")])
def test_nested_fields_are_named_by_dots_or_tuples(name):
    samples = [{"target": {"boxes": torch.ones(n, 4)}} for n in (1, 2)]
    assert pc.Collate({name: "ragged"})(samples)["target"]["boxes"].values.shape == (3, 4)


def test_a_literal_key_with_a_dot_wins():
    batch = pc.Collate({"a.b": pc.Keep()})([{"a.b": 1, "a": {"b": 2}}])
    assert (batch["a.b"], batch["a"]["b"].tolist()) == ([1], [2])


def test_a_named_field_is_a_leaf_whatever_it_holds():
    assert pc.Collate({"meta": "keep"})([{"meta": {"a": 1}}, {"meta": {}}]) == {
        "meta": [{"a": 1}, {}]
    }


def test_a_name_that_matches_nothing_lists_the_fields():
    message = refusal(pc.Collate({"audoi": "pad"}), [{"audio": [1], "label": {"id": 1}}])
    assert "Did you mean 'audio'?" in message
    assert "'audio', 'label.id'" in message


def test_none_samples_are_an_error_unless_skipped():
    samples = [{"x": 1}, None, {"x": 3}]
    skipping = fixes(refusal(pc.Collate(), samples, pc.StructureMismatchError))[0]
    assert skipping(samples)["x"].tolist() == [1, 3]
    assert skipping([None, None]) is None
    assert "batch position 2 has [2]" in refusal(
        pc.Collate("stack", skip_none=True), [None, [1], [1, 2], [3]]
    )


@pytest.mark.parametrize("rule", [pc.Keep(), pc.Sparse(), list])
def test_a_none_sample_never_reaches_a_rule_that_does_not_ask_for_it(rule):
    samples = [torch.ones(2).to_sparse(), None]
    assert fixes(refusal(pc.Collate(rule), samples)) == [pc.Collate(rule, skip_none=True)]
