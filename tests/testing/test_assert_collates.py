import re

import pytest
import torch
from hypothesis import Phase, find, settings
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import padcollate as pc
from padcollate import testing
from tests.check.gallery import BROKEN, CLEAN, spoiled


def failing_indices(dataset, collate, **options):
    with pytest.raises(AssertionError) as caught:
        testing.assert_collates(dataset, collate, **options)
    return eval(re.search(r"indices (\[.*?\])", str(caught.value))[1])


def by_hand(samples):
    samples = sorted(samples, key=lambda sample: -len(sample[0]))
    return pad_sequence([clip for clip, _ in samples], batch_first=True), [
        label for _, label in samples
    ]


@pytest.mark.parametrize("collate", ["stack", default_collate])
def test_one_bad_sample_among_ten_thousand_is_found_by_both_checks(collate):
    dataset = spoiled(lambda i: (torch.zeros(4), i), {7321: (torch.zeros(3), 0)}, 10_000)
    assert [problem.indices for problem in pc.check_dataset(dataset).problems] == [[7321]]
    assert failing_indices(dataset, collate) == [0, 7321]


@pytest.mark.parametrize("name", ["one stereo", "grey", "missing key", "none field", "exception"])
def test_the_failure_is_shrunk_to_the_bad_sample_and_at_most_one_other(name):
    dataset, _, _, indices = BROKEN[name]
    failing = failing_indices(dataset, pc.Pad(dim=-1))
    assert len(failing) <= 2
    assert len(set(failing) & set(indices)) == 1


@pytest.mark.parametrize("name", CLEAN)
def test_clean_data_passes(name):
    testing.assert_collates(CLEAN[name], pc.check_dataset(CLEAN[name]).collate(), examples=10)


def test_pad_sequences_silent_broadcast_and_cast_are_caught():
    def clip(index):
        return torch.randn(5 + index % 9, 1), index

    testing.assert_collates(spoiled(clip, {}), by_hand)
    assert 30 in failing_indices(spoiled(clip, {30: (torch.randn(20, 2), 0)}), by_hand)
    assert 30 in failing_indices(
        spoiled(clip, {30: (torch.ones(20, 1, dtype=torch.int64), 0)}), by_hand
    )


def test_lost_samples_and_labels_left_behind_by_a_sort_are_caught():
    def sorts_only_the_clips(samples):
        return by_hand(samples)[0], torch.tensor([label for _, label in samples])

    dataset = [(torch.randn(5 + index % 9), index) for index in range(30)]
    assert len(failing_indices(dataset, lambda samples: by_hand(samples[:2]))) == 3
    assert len(failing_indices(dataset, sorts_only_the_clips)) == 2
    testing.assert_collates(
        dataset, lambda samples: (by_hand(samples)[0], torch.tensor(by_hand(samples)[1]))
    )


def test_a_result_that_does_not_unbind_to_its_samples_is_caught():
    def loses_the_end(samples):
        data, lengths = pc.Pad()(samples)
        return pc.PaddedBatch(data, lengths.clamp(max=8))

    rows = [[1] * (1 + index % 8) for index in range(50)] + [[1] * 9]
    assert failing_indices(rows, loses_the_end) == [50]
    testing.assert_collates(rows, loses_the_end, round_trip=False)


def test_a_failure_that_needs_several_ordinary_samples_is_found_and_shrunk():
    def fails_on_three(samples):
        assert sum(sample[0] % 2 for sample in samples) < 3

    failing = failing_indices([[index] for index in range(2, 99)], fails_on_three, batch_size=5)
    assert [index % 2 for index in failing] == [1, 1, 1]


def test_rules_that_are_asked_to_change_values_pass():
    clips = [
        {"audio": torch.randn(100 * n), "ids": [1] * n, "x": torch.randn(2, n)} for n in range(1, 9)
    ]
    rules = {
        "audio": pc.audio.PadFeatures(pc.audio.Spectrogram()),
        "ids": pc.Pad(size=3, truncate="keep_end"),
        "x": pc.PackSequence(dim=-1, dtype="float16"),
    }
    testing.assert_collates(clips, rules)


def test_the_strategies_reach_their_edges():
    assert find(testing.orb_descriptors(), lambda rows: True).shape == (0, 32)
    assert find(testing.waveforms(channels=2), lambda clip: clip.any()).shape == (2, 1)
    assert find(
        testing.arrays((None, 3), dtype=torch.bool, min_length=2), lambda a: True
    ).shape == (2, 3)
    template = {"a": (testing.arrays(), "fixed")}
    batch = find(testing.batches(template), lambda b: len({len(s["a"][0]) for s in b}) > 1)
    assert [sample["a"][1] for sample in batch] == ["fixed"] * 2
    dataset = spoiled(lambda i: [0, 0], {732: [0]}, 1000)
    quick = settings(phases=[Phase.generate], max_examples=30)
    assert find(testing.dataset_batches(dataset), lambda batch: [0] in batch, settings=quick)
