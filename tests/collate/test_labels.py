"""Where padcollate chooses the rule, a loss ignores the padding of integer labels."""

import datasets
import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import padcollate as pc
from tests.oracles import paste

ROWS = [[1, 2, 3, 4][: 1 + index % 4] for index in range(40)]


def offers(collate, samples):
    with pytest.raises(pc.CollateError) as caught:
        collate(samples)
    return dict(line.split(":  ", 1) for line in str(caught.value).splitlines() if ":  " in line)


@pytest.mark.parametrize("make", [list, np.array, torch.tensor, lambda row: np.array(row, "i1")])
@pytest.mark.parametrize("checked", [False, True])
def test_the_loss_of_a_batch_is_that_of_its_real_tokens(make, checked):
    samples = [{"input_ids": make(row), "labels": make(row)} for row in ROWS]
    collate = pc.check_dataset(samples).collate() if checked else pc.Collate()
    batch, logits = collate(samples), torch.randn(5, 5, generator=torch.manual_seed(0))
    ids, labels = (batch[key].data.flatten().long() for key in ("input_ids", "labels"))
    real = torch.tensor([token for row in ROWS for token in row])
    torch.testing.assert_close(
        cross_entropy(logits[ids], labels), cross_entropy(logits[real], real)
    )


@pytest.mark.parametrize("form", [None, "torch"])
def test_a_tables_labels_are_padded_so_too(form):
    table = datasets.Dataset.from_dict({"ner_labels": ROWS[:2]}).with_format(form)
    (batch,) = pc.make_loader(table, batch_size=2)
    assert batch["ner_labels"].data.tolist() == [[1, -100], [1, 2]]


@pytest.mark.parametrize("checked", [False, True])
def test_the_fields_inside_labels_are_padded_so_too_but_not_their_masks(checked):
    samples = [
        {"labels": {"ner": row, "attention_mask": [1] * len(row)}, "text": {"ner": row}}
        for row in ROWS
    ]
    batch = (pc.check_dataset(samples).collate() if checked else pc.Collate())(samples[:2])
    assert batch["labels"]["ner"].data.tolist() == [[1, -100], [1, 2]]
    assert batch["labels"]["attention_mask"].data.tolist() == [[1, 0], [1, 1]]
    assert batch["text"]["ner"].data.tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize("rows", [[[1], [1, 0.5]], [[True], [True, True]], [[0.5], [1.0, 2.0]]])
def test_labels_that_are_not_integers_are_padded_with_zero(rows):
    assert pc.Collate()([{"labels": row} for row in rows])["labels"].data[0, 1] == 0


@pytest.mark.parametrize(
    ("collate", "padding"),
    [
        (pc.Pad(), -100),
        (pc.Bucket([4]), -100),
        (pc.Pad(value=-1), -1),
        (pc.Pad(dtype="float32"), 0),
        (pc.Collate({"labels": pc.Pad()}), 0),
    ],
)
def test_a_default_pad_ignores_them_too_unless_the_user_has_chosen(collate, padding):
    assert collate([{"labels": row} for row in ROWS])["labels"].data[0].tolist() == [
        1,
        *[padding] * 3,
    ]


@pytest.mark.parametrize(
    ("default", "purpose"), [("auto", "If they line up"), (None, "To pad that axis")]
)
def test_labels_are_never_padded_on_the_other_side_from_their_tokens(default, purpose):
    collate = pc.Collate({"input_ids": pc.Pad(side="left")}, default=default)
    samples = [{"labels": row, "input_ids": row} for row in ROWS[:2]]
    assert paste(offers(collate, samples)[purpose])(samples)["labels"].data.tolist() == [
        [-100, 1],
        [1, 2],
    ]


def test_unsigned_labels_are_an_error_only_if_they_need_padding():
    multi_hot = [{"labels": np.array([0, 1, 1], np.uint8)}] * 2
    assert pc.Collate()(multi_hot)["labels"].data.dtype == torch.uint8
    samples = [{"labels": np.array(row, np.uint16)} for row in ROWS]
    widening = paste(offers(pc.Collate(), samples)["To widen the data"])
    for collate in (widening, pc.check_dataset(samples).collate()):
        assert collate(samples)["labels"].data[0].tolist() == [1, -100, -100, -100]


@pytest.mark.parametrize(
    ("collate", "labels", "purpose"),
    [
        (pc.Collate("stack"), [[1], [1, 2]], "To pad that axis"),
        (pc.default_collate, [torch.tensor([1]), torch.tensor([1, 2])], "To pad that axis"),
        (pc.Collate(), [[1], np.array([1, 2], "i2")], "To cast them all"),
        (pc.Collate(), [[[1], [1, 2]], [[3]]], "To collate each list's items"),
        (pc.Collate(), [None, [1, 2]], "To allow None"),
        (pc.Collate(), [None, 1], "To allow None"),
        (pc.Collate(), [None, [1, 2]], "To treat None as empty"),
        (pc.Collate(), [torch.tensor([]), torch.tensor([1, 2])], "To cast them all"),
    ],
)
def test_an_offered_fix_pads_them_so_too(collate, labels, purpose):
    samples = [{"labels": value} for value in labels]
    batch = paste(offers(collate, samples)[purpose])(samples)["labels"]
    while not isinstance(batch, torch.Tensor):
        batch = batch[0]
    assert batch.min() == -100
    assert 0 not in batch


@pytest.mark.parametrize(
    ("labels", "purpose"),
    [
        ([{"ner": None}, {"ner": [1, 2]}], "To allow None"),
        ([{"n": 1}, {"n": 1, "ner": [1, 2]}], "To allow absent keys"),
        ([{"ner": [[1], [1, 2]]}, {"ner": [[3]]}], "To collate each list's items"),
    ],
)
def test_an_offered_fix_pads_the_fields_inside_labels_so_too(labels, purpose):
    samples = [{"labels": value} for value in labels]
    batch = paste(offers(pc.Collate(), samples)[purpose])(samples)["labels"]["ner"]
    while not isinstance(batch, torch.Tensor):
        batch = batch[0]
    assert batch.min() == -100
    assert 0 not in batch
