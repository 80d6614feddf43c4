"""`make_loader` plans for the sizes that its collate rule pads to."""

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

import padcollate as pc
from padcollate.audio import LogMel, PadFeatures

LENGTHS = np.random.default_rng(0).integers(1, 100, 300)
ROWS = [[1] * length for length in LENGTHS]


def shapes(loader, field=None, epochs=4):
    batches = (batch for _ in range(epochs) for batch in loader)
    return {tuple((batch if field is None else batch[field]).data.shape) for batch in batches}


@pytest.mark.parametrize(
    "rule",
    [pc.Pad(multiple_of=64), pc.Bucket([64]), pc.Pad(size=64), pc.Bucket([40], multiple_of=64)],
    ids=repr,
)
def test_the_budget_counts_the_rules_padding(rule):
    assert shapes(pc.make_loader([[1] * 9] * 10, rule, lengths=[9] * 10, budget=128)) == {(2, 64)}


@pytest.mark.parametrize(
    "rule",
    [
        pc.Pad(multiple_of=24),
        pc.Bucket(),
        pc.Bucket(size=100),
        pc.Bucket([16, 32], truncate="keep_start"),
        pc.Pad(size=40, truncate="keep_end"),
    ],
    ids=repr,
)
def test_the_planned_cells_are_the_real_ones(rule):
    loader = pc.make_loader(ROWS, rule, lengths=LENGTHS, budget=400, shuffle=True)
    planned, cells = loader.stats().padded, [batch.data.numel() for batch in loader]
    assert (sum(cells), max(cells) <= 400) == (planned, True)


@pytest.mark.parametrize("lengths", ["ids", LENGTHS, LENGTHS - 1], ids=["named", "exact", "near"])
def test_the_rule_is_that_of_the_field_that_the_lengths_are_of(lengths):
    dataset = [{"text": [1] * 4 * len(row), "ids": row, "label": 0} for row in ROWS]
    dataset = [dict(reversed(row.items())) if len(row["ids"]) > 60 else row for row in dataset]
    rules = {"text": pc.Bucket([512]), "ids": pc.Bucket([32, 64, 128])}
    loader = pc.make_loader(dataset, rules, lengths=lengths, budget=512, shuffle=True)
    assert {(16, 32), (8, 64), (4, 128)} <= shapes(loader, "ids")


def test_another_fields_rule_is_not_taken():
    dataset = [{"ids": row, "tags": row[:90]} for row in ROWS]
    rules = {"ids": pc.Pad(), "tags": pc.Bucket([90])}
    plain = pc.BucketBatchSampler(LENGTHS, budget=400, shuffle=False)
    assert list(pc.make_loader(dataset, rules, lengths="ids", budget=400).batch_sampler) == list(
        plain
    )


def test_each_field_and_axis_takes_its_own_rule():
    dataset = [{"image": torch.ones(3, n, 101 - n), "ids": [1] * (1 + n // 9)} for n in LENGTHS]
    rules = {"image": pc.Pad(dim=(1, 2), multiple_of=32), "ids": pc.Bucket([8, 16])}
    budget = {"image": 40_000, "ids": 64}
    loader = pc.make_loader(dataset, rules, lengths={"image": "image", "ids": "ids"}, budget=budget)
    assert loader.stats("image").padded == sum(batch["image"].data.numel() for batch in loader) / 3
    assert loader.stats("ids").padded == sum(batch["ids"].data.numel() for batch in loader)


@pytest.mark.parametrize("unit", ["samples", "frames"])
def test_features_are_planned_by_their_frames(unit):
    samples = np.concatenate([LENGTHS * 79 + 300, [3199, 3200, 5599, 5600] * 8])
    rule = PadFeatures(LogMel(8000, n_fft=256, hop_length=80, n_mels=4), boundaries=[40, 70, 110])
    lengths, budget = (samples, 440 * 80) if unit == "samples" else (1 + samples // 80, 440)
    clips = [torch.zeros(count) for count in samples]
    found = shapes(pc.make_loader(clips, rule, lengths=lengths, budget=budget, shuffle=True))
    assert len(found) <= 5
    assert {(11, 4, 40), (6, 4, 70), (4, 4, 110)} <= found


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("boundaries", [None, [40, 70]])
@pytest.mark.parametrize("samples", [2559, 2560, 2561, 2815, 2816, 5120])
def test_a_clip_at_a_multiple_of_frames_keeps_the_budget(samples, boundaries, center):
    transform = LogMel(8000, n_fft=256, hop_length=80, n_mels=4, center=center)
    rule = PadFeatures(transform, multiple_of=32, boundaries=boundaries)
    clips = [torch.zeros(samples)] * 62
    loader = pc.make_loader(clips, rule, lengths=[samples] * 62, budget=1000 * 80)
    assert 480 <= max(rows * frames for rows, _, frames in shapes(loader, epochs=1)) <= 1000


def test_boundaries_in_frames_are_refused_for_lengths_in_samples():
    rule = PadFeatures(LogMel(8000, n_fft=256, hop_length=80, n_mels=4), boundaries=[40, 70])
    clips, options = [torch.zeros(3200)] * 8, {"lengths": [3200] * 8, "budget": 5600 * 4}
    with pytest.raises(ValueError, match=r"are \[3199, 5599\] in the unit of the lengths"):
        pc.make_loader(clips, rule, boundaries=[40, 70], **options)
    assert shapes(pc.make_loader(clips, rule, boundaries=[3200, 5600], **options)) == {(4, 4, 70)}


@pytest.mark.filterwarnings("error")
def test_lengths_in_another_unit_get_a_warning_that_its_advice_ends():
    options = {"lengths": LENGTHS / 100, "budget": 4}
    with pytest.warns(UserWarning, match="in the unit of the lengths") as caught:
        pc.make_loader(ROWS, pc.Bucket([50, 100]), **options)
    assert caught[0].filename == __file__
    loader = pc.make_loader(ROWS, pc.Bucket([50, 100]), boundaries=[0.5, 1], **options)
    assert {(8, 50), (4, 100)} <= shapes(loader)


def test_the_users_own_rounding_is_added_to_the_rules():
    loader = pc.make_loader(ROWS, pc.Pad(multiple_of=6), lengths=LENGTHS, budget=400, multiple_of=4)
    widths = [-(-LENGTHS[batch].max() // 12) * 12 * len(batch) for batch in loader.batch_sampler]
    assert loader.stats().padded == sum(widths)


def test_boundaries_that_contradict_the_rule_are_refused():
    options = {"lengths": LENGTHS, "batch_size": 8}
    with pytest.raises(ValueError, match=r"\[32, 128\] contradicts.* are \[64, 128\]"):
        pc.make_loader(ROWS, pc.Bucket([64, 128]), boundaries=[32, 128], **options)
    agreeing = pc.make_loader(ROWS, pc.Bucket([64, 128]), boundaries=(128, 64), **options)
    assert {width for _, width in shapes(agreeing)} == {64, 128}


def test_a_sample_that_the_rule_would_refuse_is_named_at_once():
    with pytest.raises(ValueError, match=r"length 99, sample .* the last boundary, 64"):
        pc.make_loader(ROWS, pc.Bucket([32, 64]), lengths=LENGTHS, batch_size=8)


class OnlyInWorkers:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return [get_worker_info().id] * 9


def test_no_sample_is_read_in_the_main_process_if_there_are_workers_or_no_rule_rounds():
    options = {"lengths": [9] * 10, "budget": 128, "generator": torch.Generator()}
    before = torch.get_rng_state()
    loader = pc.make_loader(OnlyInWorkers(), pc.Pad(multiple_of=64), num_workers=1, **options)
    assert torch.equal(torch.get_rng_state(), before)
    assert shapes(loader, epochs=1) == {(2, 64)}
    assert len(pc.make_loader(OnlyInWorkers(), pc.Pad(), **options)) == 1
