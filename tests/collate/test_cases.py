"""Inputs from users' bug reports."""

import collections

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import padcollate as pc
from tests.oracles import fixes, lists, loading_error, refusal


def five_second_clips(short):
    return [(torch.randn(1, 80, 498 if i == short else 501), 0.5, 1.5, 2.5) for i in range(32)]


@pytest.mark.parametrize("short", [16, 19])
def test_one_short_clip_is_named_wherever_it_stands_and_padding_finishes_the_epoch(short):
    clips = five_second_clips(short)
    loader = pc.make_loader(clips, "stack", batch_size=8, num_workers=2)
    message = loading_error(loader, pc.ShapeMismatchError)
    assert "cannot stack field 0: axis 2 differs between samples." in message
    assert "7 of 8 samples have shape [1, 80, 501]" in message
    assert f"batch position {short % 8} (dataset index {short}) has [1, 80, 498]" in message
    assert "resize storage" not in message
    fix, _ = fixes(message)
    assert fix == pc.Collate({0: pc.Pad(dim=-1)})
    batches = DataLoader(clips, 8, num_workers=2, collate_fn=fix)
    got = [clip for batch in batches for clip in batch[0].unbind()]
    assert lists(got) == lists(clip[0] for clip in clips)


def test_torch_still_gives_the_error_that_this_replaces():
    clips = five_second_clips(3)
    assert "resize storage" in loading_error(DataLoader(clips, 8, num_workers=1), RuntimeError)


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (pc.Ragged(none="empty"), (5, 32)),
        (pc.Pad(dim=0, none="empty"), (3, 3, 32)),
        (pc.Pad(shape=(None, 32), size=10, none="empty"), (3, 10, 32)),
    ],
)
def test_a_blank_image_has_no_descriptors(rule, shape):
    some = [np.full((n, 32), 200, np.uint8) for n in (3, 2, 1)]
    samples = [(some[0], some[2], 1), (None, some[0], 0), (some[1], some[1], 1)]
    first, _, labels = rule(samples)
    assert first[0].shape == shape
    assert first.unbind()[1].shape == (0, 32)
    assert first[0].dtype == torch.uint8
    assert (first.lengths.tolist(), labels.tolist()) == ([3, 0, 2], [1, 0, 1])


def test_a_batch_of_only_blank_images_works_given_shape_and_dtype():
    rule = pc.Pad(shape=(None, 32), dtype=torch.uint8, none="empty")
    for nothing in (None, []):
        data, lengths = rule([(nothing, 1), (nothing, 0)])[0]
        assert (data.shape, data.dtype, lengths.tolist()) == ((2, 0, 32), torch.uint8, [0, 0])


def test_tensor_dataset_gives_default_collates_values():
    dataset = TensorDataset(torch.randn(10, 3), torch.arange(10))
    loader = DataLoader(dataset, 8, num_workers=2, collate_fn=pc.Collate("stack"))
    for _ in range(3):
        batches = list(loader)
        assert [len(batch[0]) for batch in batches] == [8, 2]
        assert [lists(batch) for batch in batches] == [lists(b) for b in DataLoader(dataset, 8)]


def test_an_unsupported_type_is_named_and_keep_is_offered():
    samples = [{"x": 1, "meta": {1, 2}}, {"x": 2, "meta": {3}}]
    message = refusal(pc.Collate(), samples)
    assert "field 'meta'" in message
    assert "type set" in message
    assert fixes(message)[0](samples)["meta"] == [{1, 2}, {3}]


def test_an_image_one_pixel_narrow_is_named():
    images = [torch.zeros(3, 224, 224)] * 2 + [torch.zeros(3, 224, 223), torch.zeros(3, 224, 224)]
    message = refusal(pc.Collate(), images, pc.ShapeMismatchError)
    assert "axis 2 differs" in message
    assert "batch position 2 has [3, 224, 223]" in message


@pytest.mark.parametrize("stereo", [0, 2])
@pytest.mark.parametrize("rule", [pc.Pad(dim=-1), pc.Bucket(dim=-1), pc.Ragged(dim=-1)])
def test_stereo_among_mono_is_never_broadcast(rule, stereo):
    clips = [torch.ones(2 if i == stereo else 1, 10 + i) for i in range(3)]
    message = refusal(rule, clips, pc.ShapeMismatchError)
    assert f"batch position {stereo} has [2, {10 + stereo}]" in message


def test_floats_after_ints_are_refused_or_kept_exactly():
    samples = [torch.tensor([1, 2, 3]), [0.5, 0.9]]
    message = refusal(pc.Pad(), samples, pc.DtypeMismatchError)
    for collate in (pc.Pad(dtype=torch.float32), fixes(message)[0]):
        assert torch.equal(collate(samples).data, torch.tensor([[1, 2, 3], [0.5, 0.9, 0]]))


def test_a_key_that_only_a_later_sample_has_is_named():
    samples = [{"image": 1}, {"image": 2, "boxes": [1]}, {"image": 3}]
    message = refusal(pc.Collate(), samples, pc.StructureMismatchError)
    assert "batch position 1 also has 'boxes'" in message


def test_lists_are_never_transposed():
    batch = pc.Collate("stack")([{"w": ["a"], "n": [1, 2, 3]}, {"w": ["b", "c"], "n": [4, 5, 6]}])
    assert batch["w"] == [["a"], ["b", "c"]]
    assert batch["n"].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("rule", [pc.Pad(), pc.Pad(side="left"), pc.Ragged(), pc.PackRows(4)])
@pytest.mark.parametrize("wrap", [list, lambda row: torch.tensor(row, dtype=torch.int64)])
def test_an_empty_row_is_kept(rule, wrap):
    rows = [[1, 2, 3], [], [4, 5]]
    assert lists(rule([wrap(row) for row in rows]).unbind()) == rows


def test_a_packed_sequence_says_that_it_cannot_hold_an_empty_row():
    message = refusal(pc.PackSequence(), [[1, 2, 3], [], [4, 5]])
    assert "batch position 1 is empty" in message
    assert fixes(message)[0]([[1], []]).lengths.tolist() == [1, 0]


def test_the_mask_is_right_when_the_pad_value_is_in_the_data():
    assert pc.Pad()([[0, 0], [0]]).mask().tolist() == [[True, True], [True, False]]


def test_a_pad_value_that_uint8_cannot_hold_is_refused_even_when_nothing_is_padded():
    samples = [torch.ones(2, dtype=torch.uint8)] * 2
    message = refusal(pc.Pad(value=-100), samples, pc.DtypeMismatchError)
    assert "-100 does not fit uint8" in message
    assert fixes(message)[0]([*samples, samples[0][:1]]).data[2].tolist() == [1, -100]


class Record(dict):
    pass


@pytest.mark.parametrize(
    "make",
    [
        Record,
        collections.OrderedDict,
        collections.UserDict,
        lambda d: collections.defaultdict(list, d),
    ],
)
def test_a_dict_subclass_comes_back(make):
    samples = [make({"x": [1, 2]}), make({"x": [3]})]
    batch = pc.Collate()(samples)
    assert type(batch) is type(samples[0])
    assert batch["x"].data.tolist() == [[1, 2], [3, 0]]
    assert samples[0]["x"] == [1, 2]


@pytest.mark.parametrize("collate", [pc.Collate(), pc.Sparse(), pc.Sparse(layout="coo")])
def test_sparse_samples_come_through_workers_as_one_sparse_batch(collate):
    dense = torch.randn(6, 9).relu()
    loader = DataLoader([row.to_sparse() for row in dense], 3, num_workers=2, collate_fn=collate)
    batches = list(loader)
    assert all(type(b) is torch.Tensor and b.layout is not torch.strided for b in batches)
    assert torch.equal(torch.cat([batch.to_dense() for batch in batches]), dense)


def test_timestamps_that_float32_would_merge_need_a_dtype():
    times = [1700000001.0, 1700000050.0]
    samples = [{"t": [0.5]}, {"t": times}]
    with pytest.raises(pc.DtypeMismatchError, match=r"(?s)position 1 holds 1700000001.*dtype="):
        pc.Collate()(samples)
    assert pc.Pad(dtype=torch.float64)(samples)["t"].data[1].tolist() == times
    assert pc.Pad(dtype=torch.float32)(samples)["t"].data[1].tolist() == [1.7e9, 1.7e9]


def test_a_dict_inside_the_rules_names_nested_fields():
    nested = pc.Collate({"a": {"x": pc.Pad(), "b": {"y": "keep"}, "pair": {0: "ragged"}}})
    assert nested == pc.Collate({"a.x": pc.Pad(), "a.b.y": "keep", ("a", "pair", 0): "ragged"})
    samples = [{"a": {"x": [1] * n, "b": {"y": n}, "pair": ([n] * n, 0)}} for n in (1, 2)]
    assert nested(samples)["a"]["x"].data.tolist() == [[1, 0], [1, 1]]


def test_samples_with_two_and_three_choices_are_offered_each():
    with pytest.raises(pc.ShapeMismatchError, match=r"Each\(Pad\("):
        pc.Collate()([{"input_ids": [[1, 2]] * 2}, {"input_ids": [[1, 2, 3]] * 3}])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_is_named_as_one():
    samples = [{"x": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])}] * 2
    with pytest.raises(pc.CollateError, match=r"(?s)nested Tensor.*unbind.*Each\(Pad\(\)\)"):
        pc.Collate()(samples)
