import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import padcollate as pc
from padcollate import testing
from tests.oracles import fixes, loading_error, outline, plain, refusal

pytestmark = pytest.mark.filterwarnings("error:In ")

SENTENCES = pc.Pad(shape=(None,), dtype=torch.int64)
DOCUMENTS = st.lists(st.lists(st.lists(st.integers(1, 99), max_size=4), max_size=3), min_size=1)


@given(DOCUMENTS, st.sampled_from([list, tuple, lambda row: torch.tensor(row, dtype=torch.int64)]))
def test_documents_equal_a_nested_loop(documents, form):
    batch = pc.Collate({"text": pc.Each(SENTENCES)})([{"text": [*map(form, d)]} for d in documents])
    sentences = [sentence for document in documents for sentence in document]
    shape = (len(documents), max(map(len, documents)), max(map(len, sentences), default=0))
    wanted = np.full(shape, -1)
    for row, document in enumerate(documents):
        for number, sentence in enumerate(document):
            wanted[row, number, : len(sentence)] = sentence
    data, mask = batch["text"].to_dense(-1)
    assert (data.shape, data.dtype, data.tolist()) == (shape, torch.int64, wanted.tolist())
    assert mask.tolist() == (wanted > 0).tolist()
    assert plain(batch["text"].unbind()) == documents
    assert batch["text"].batch_index.tolist() == [i for i, d in enumerate(documents) for _ in d]


@pytest.mark.parametrize("form", [list, tuple, torch.stack, np.stack])
def test_several_images_a_sample(form):
    images = [[torch.rand(3, 2, 2) for _ in range(count)] for count in (2, 1)]
    batch = pc.Collate({0: pc.Each("stack")})([(form(found), 0) for found in images])[0]
    assert torch.equal(batch.values, torch.stack([*images[0], *images[1]]))
    data, mask = batch.to_dense()
    assert (data.shape, mask.tolist()) == ((2, 2, 3, 2, 2), [[True, True], [True, False]])
    assert torch.equal(data[mask], batch.values)
    assert not data[1, 1].any()


OBJECTS = [
    [{"polygon": [[1.0, 2.0]] * 3, "kind": 4, "name": "a"}],
    [{"polygon": [[3.0, 4.0]], "kind": 5, "name": "b"}, {"polygon": [], "kind": 6, "name": "c"}],
]


def test_a_list_of_dicts_gives_a_dict_of_batches():
    batch = pc.Each({"polygon": pc.Pad(dim=0)})(OBJECTS)
    assert (batch.values["polygon"].lengths.tolist(), batch.values["name"]) == ([3, 1, 0], [*"abc"])
    assert plain(batch.unbind()) == OBJECTS
    data, masks = batch.to_dense()
    assert (data["polygon"].shape, masks["polygon"].shape) == ((2, 2, 3, 2), (2, 2, 3))
    assert (data["kind"].tolist(), data["name"]) == ([[4, 0], [5, 6]], [["a"], ["b", "c"]])


@dataclasses.dataclass
class Box:
    corners: object
    kind: object


@pytest.mark.parametrize("make", [Box, lambda *parts: parts, lambda *parts: list(parts)])
def test_items_with_as_many_fields_as_there_are_items_unbind_to_themselves(make):
    batch = pc.Each()([[make(torch.ones(n), n)] for n in (1, 2)])
    items = [vars(item).values() if make is Box else item for (item,) in batch.unbind()]
    assert [plain(list(item)) for item in items] == [[[1], 1], [[1, 1], 2]]


def test_each_nests():
    books = [[[[1], [2, 3]], [[4]]], [[[5, 6, 7]]]]
    batch = pc.Each(pc.Each(pc.Pad(side="left", value=9)))(books)
    assert plain(batch.unbind()) == books
    data, mask = batch.to_dense()
    assert data.shape == mask.shape == (2, 2, 2, 3)
    assert (data[mask].tolist(), data[~mask].unique().tolist()) == ([1, 2, 3, 4, 5, 6, 7], [0])


@pytest.mark.parametrize("rule", ["ragged", "pack_sequence", pc.PackRows(4), pc.Bucket(), "keep"])
def test_any_rule_collates_the_items_as_one_batch(rule):
    documents = [[[1, 2], [3]], [[4, 5, 6]]]
    batch = pc.Each(rule)(documents)
    assert outline(batch.values) == outline(pc.Collate(rule)([[1, 2], [3], [4, 5, 6]]))
    assert plain(batch.unbind()) == documents


def test_a_function_and_keep_get_whole_items():
    assert pc.Each(len)(OBJECTS).values == 3
    assert pc.Each("keep")(OBJECTS).unbind() == OBJECTS


def test_the_inner_rules_options_reach_plain_numbers():
    assert pc.Each(pc.Stack(dtype="float16"))([[1, 2], [3]]).values.dtype == torch.float16


def test_gradients_reach_the_items_through_to_dense():
    item = torch.ones(2, requires_grad=True)
    pc.Each(pc.Pad())([[item], [torch.ones(3), item * 2]]).to_dense()[0].sum().backward()
    assert item.grad.tolist() == [3, 3]


def test_an_error_names_the_sample_and_the_item_and_its_fix_goes_inside():
    samples = [{"views": [torch.ones(2, 4), torch.ones(2, 4)]} for _ in range(6)]
    samples[5]["views"][1] = torch.ones(2, 3)
    collate = pc.Collate({"views": pc.Each("stack")})
    message = loading_error(DataLoader(samples, 3, num_workers=1, collate_fn=collate))
    assert "5 of 6 items have shape [2, 4]" in message
    assert "batch position 2 (dataset index 5), item 1 has [2, 3]" in message
    assert fixes(message)[0] == pc.Collate({"views": pc.Each(pc.Pad(dim=-1))})


@pytest.mark.parametrize("value", ["text", 3, torch.tensor(3), {"a": 1}, {1, 2}])
def test_what_is_no_list_is_refused(value):
    message = refusal(pc.Collate({"x": pc.Each()}), [{"x": [1]}, {"x": value}])
    assert "Each takes a list" in message
    assert "batch position 1" in message


def structure(batch):
    if isinstance(batch, torch.Tensor):
        return batch.ndim, batch.dtype
    if isinstance(batch, dict):
        return [(key, structure(part)) for key, part in batch.items()]
    return (type(batch), [*map(structure, batch)]) if isinstance(batch, tuple) else type(batch)


@pytest.mark.parametrize(
    ("rule", "items"),
    [
        (None, [[1, 2], [3]]),
        (None, [1.5, 2.5]),
        (None, ["a", "b"]),
        ("stack", [torch.ones(2, 3)]),
        ("ragged", [np.ones((2, 3), np.uint8)]),
        (pc.Pad(dim=-1, side="left"), [torch.ones(2, 3)]),
        (pc.PackRows(4), [[1, 2]]),
        (pc.Each(), [[[1], [2, 3]]]),
        ({"polygon": pc.Pad(dim=0)}, OBJECTS[1]),
        (None, [{"b": {"c": 1, "d.e": None}, "a": [1]}, {"b": {"c": 1, "d.e": 2}, "a": [1]}]),
        (None, [(torch.ones(2), 1)]),
    ],
)
def test_the_first_empty_list_warns_with_a_rule_that_takes_a_batch_of_them(rule, items):
    if isinstance(items[-1], dict) and "b" in items[-1]:
        rule = {("b", "d.e"): pc.Maybe("keep")}
    collate, samples = pc.Collate({"x": pc.Each(rule)}), [{"x": items}, {"x": []}]
    with pytest.warns(UserWarning, match="a sample has no items") as caught:
        batch = collate(samples)["x"]
    assert batch.lengths.tolist() == [len(items), 0]
    collate(samples)  # and not again
    (fix,) = fixes(str(caught[0].message))
    assert plain(fix(samples)["x"].unbind()) == plain(batch.unbind())
    empty = fix([{"x": []}] * 2)["x"]
    assert (empty.unbind(), structure(empty)) == ([[], []], structure(fix(samples)["x"]))


@pytest.mark.parametrize("rule", [None, pc.Pad(), pc.Stack(shape=(2,)), {"a": "stack"}])
def test_no_items_and_no_shape_and_dtype_is_an_error(rule):
    assert "a shape and a dtype" in refusal(pc.Each(rule), [[], []], pc.StructureMismatchError)


def test_an_empty_array_tells_its_own_structure():
    none, some = torch.zeros(0, 4, dtype=torch.int16), torch.ones(2, 4, dtype=torch.int16)
    assert pc.Each("stack")([none, some]).lengths.tolist() == [0, 2]
    values = pc.Each("stack")([none, none]).values
    assert (values.shape, values.dtype) == ((0, 4), torch.int16)


@pytest.mark.parametrize(
    ("value", "rule"),
    [
        ([torch.ones(3, 2, 2)] * 2, pc.Stack(shape=(3, 2, 2), dtype=torch.float32)),
        ([[1, 2], [3]], SENTENCES),
        (
            [{"id": 1, "tag": "a"}, {"id": 2, "tag": "b"}],
            {"id": pc.Stack(shape=(), dtype=torch.int64), "tag": pc.Keep()},
        ),
    ],
)
def test_errors_about_lists_offer_each_with_shape_and_dtype(value, rule):
    samples = [(value, 0), (value[:1], 1)]
    fix = fixes(refusal(pc.Collate(), samples))[0]
    assert fix == pc.Collate({0: pc.Each(rule)}, default="auto")
    assert plain(fix(samples)[0].unbind()) == plain([value, value[:1]])


def test_items_see_their_samples_rate():
    rule = pc.Each(pc.audio.PadFeatures(pc.audio.LogMel(8000, n_mels=8)))
    samples = [{"clips": [torch.ones(800)] * 2, "sample_rate": rate} for rate in (8000, 16_000)]
    assert "batch position 1, item 0 is at 16000" in refusal(pc.Collate({"clips": rule}), samples)


def test_the_byte_limit_holds_inside():
    samples = [[torch.ones(2)], [torch.ones(1), torch.ones(1).expand(10**11)]]
    assert "batch position 1, item 1 is the largest" in refusal(pc.Each("pad"), samples)
    assert "max_bytes" in refusal(pc.Each(), [torch.ones(1).expand(10**11)])


def test_assert_collates_sees_an_item_in_the_wrong_sample():
    def shifted(samples):
        batch = pc.Each(pc.Pad())(samples)
        return batch._replace(lengths=batch.lengths.flip(0))

    documents = [[[1], [2]], [[3]]]
    testing.assert_collates(documents, pc.Each(pc.Pad()))
    with pytest.raises(AssertionError, match="does not give back"):
        testing.assert_collates(documents, shifted)


def test_items_that_are_packed_together_must_have_equal_lengths():
    samples = [{"ids": [[1, 2, 3], [4]], "labels": [[1, 2], [3, 4]]}]
    assert "item 0 has length 2 here and 3 there" in refusal(pc.Each(pc.PackRows(4)), samples)
