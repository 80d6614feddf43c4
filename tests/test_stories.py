"""Whole tasks, done as a new user would do them."""

import pytest
import torch
from torch.utils.data import DataLoader

import padcollate as pc
from tests.oracles import fixes, loading_error


def train(loader):
    """A loop and a model that take nothing but a plain tensor of one size."""
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 3, stride=4), torch.nn.Flatten(), torch.nn.Linear(2 * 4 * 100, 2)
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(6):
        for spectrograms, labels in loader:
            optimizer.zero_grad()
            losses.append(torch.nn.functional.cross_entropy(model(spectrograms / 50), labels))
            losses[-1].backward()
            optimizer.step()
    return losses


def five_second_clips():
    transform, steps = pc.audio.LogMel(16_000, n_mels=16, scale="db"), torch.arange(80_000)
    tones = [0.01 * torch.sin(steps * (0.1 + index % 2))[None] for index in range(40)]
    tones[19] = tones[19][:, :-800]
    return [(transform(tone), index % 2) for index, tone in enumerate(tones)]


@pytest.mark.parametrize("source", ["drop-in", "check_dataset"])
def test_a_fixed_size_cnn_trains_after_one_offered_line_is_pasted(source):
    clips = five_second_clips()
    if source == "drop-in":
        loader = DataLoader(clips, 8, num_workers=2, collate_fn=pc.default_collate)
        message = loading_error(loader, pc.ShapeMismatchError)
    else:
        message = pc.check_dataset(clips).problems[0].message
    assert "index 19" in message
    assert 'value="min"' in message
    _, fix = fixes(message)
    assert fix == pc.Collate({0: pc.Pad(dim=-1, size=401, return_lengths=False)})
    losses = train(DataLoader(clips, 8, collate_fn=fix))
    assert losses[-1] < losses[0] / 2


def test_data_with_no_negative_values_gets_no_word_on_the_minimum():
    with pytest.raises(pc.ShapeMismatchError) as caught:
        pc.default_collate([torch.ones(2, 3), torch.ones(2, 4)])
    assert "min" not in str(caught.value)


class Takes:
    """One speaker's takes of one digit. Every third sample has no label, in either way."""

    def __init__(self, folder):
        groups = {}
        for path in sorted(folder.glob("*.wav")):
            groups.setdefault(tuple(path.name.split("_")[:2]), []).append(path)
        self.groups = list(groups.items())

    def __len__(self):
        return len(self.groups)

    def __getitem__(self, index):
        (digit, speaker), paths = self.groups[index]
        label = {"digit": int(digit)} if index % 3 else {"digit": None} if index % 2 else {}
        return {"clips": [pc.audio.load(p)[0][0] for p in paths], "speaker": speaker, **label}


@pytest.mark.filterwarnings("error:In ")
def test_an_epoch_of_grouped_recordings_equals_the_unbatched_data(data):
    takes = Takes(data / "fsdd")
    digit = pc.Maybe(pc.Stack(shape=(), dtype=torch.int64), fill=-100)
    collate = pc.Collate({"clips": pc.Each(pc.Pad()), "digit": digit})
    got = [
        sample
        for batch in DataLoader(takes, 7, num_workers=2, collate_fn=collate)
        for sample in zip(batch["clips"].unbind(), batch["digit"].unbind(), batch["speaker"])
    ]
    assert (len(got), sum(len(clips) for clips, _, _ in got)) == (60, 1200)
    assert sum(label is None for _, label, _ in got) == 20
    for (clips, label, speaker), wanted in zip(got, takes):
        torch.testing.assert_close(clips, wanted["clips"], rtol=0, atol=0)
        assert (label, speaker) == (wanted.get("digit"), wanted["speaker"])
    assert pc.check_dataset(takes, collate=collate, num_workers=2).ok
