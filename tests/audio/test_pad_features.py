import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader, Subset

import padcollate as pc
from padcollate.audio import (
    MFCC,
    AudioError,
    AudioFiles,
    LogMel,
    PadFeatures,
    SpecAugment,
    Spectrogram,
)
from tests.oracles import refusal

MEL = {"n_fft": 256, "hop_length": 80, "n_mels": 40}
LOG_MEL = LogMel(8000, **MEL)


@pytest.mark.parametrize(
    "transform", [LogMel(8000, scale="db", top_db=80, **MEL), MFCC(8000, melkwargs=MEL)], ids=repr
)
@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: t.forward], ids=["at once", "one by one"])
def test_a_quiet_clip_beside_a_loud_one_equals_its_result_alone(transform, wrap):
    clips = [torch.randn(2, 900) * 1e-4, torch.randn(2, 4000) * 30, torch.zeros(2, 0)]
    batch = PadFeatures(wrap(transform))(clips)
    for got, clip in zip(batch.unbind(), clips):
        torch.testing.assert_close(got, transform(clip), rtol=0, atol=1e-3)
    torch.testing.assert_close(batch.data[2], transform(torch.zeros(2, 4000)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("transform", [LOG_MEL, LOG_MEL.forward], ids=["at once", "one by one"])
@pytest.mark.parametrize(
    ("options", "width", "fill"),
    [
        ({}, 11, math.log(1e-10)),
        ({"multiple_of": 8, "value": 0}, 16, 0),
        ({"boundaries": [4, 32], "value": 2}, 32, 2),
    ],
)
def test_widths_and_pad_values(transform, options, width, fill):
    data, lengths = PadFeatures(transform, **options)([torch.randn(800), np.ones(80, np.int16)])
    assert (data.shape, lengths.tolist()) == ((2, 40, width), [11, 2])
    torch.testing.assert_close(data[1, :, 2:], torch.full((40, width - 2), float(fill)))
    assert PadFeatures(transform, **options)([[]]).lengths.tolist() == [0]


def test_a_subclass_with_its_own_forward_is_obeyed():
    class Doubled(Spectrogram):
        def forward(self, waveform):
            return 2 * super().forward(waveform)

    clip = torch.randn(900)
    assert torch.equal(PadFeatures(Doubled())([clip]).data[0], 2 * Spectrogram()(clip))


def test_a_transform_that_works_in_place_leaves_the_input_alone():
    clip = torch.ones(5)
    assert PadFeatures(torch.Tensor.neg_)([clip]).data.tolist() == [[-1] * 5]
    assert clip.tolist() == [1] * 5


def test_errors_name_the_sample():
    rule, mono = PadFeatures(LOG_MEL), torch.zeros(1, 800)
    rated = [{"audio": mono, "sample_rate": rate} for rate in (8000, 16_000)]
    assert "batch position 1 is at 16000 Hz" in refusal(rule, rated, AudioError)
    assert "batch position 0 has [2, 800]" in refusal(rule, [torch.zeros(2, 800), mono, mono])
    swapped = refusal(rule, [mono, np.zeros((800, 2))], AudioError)
    assert "batch position 1" in swapped
    assert "look swapped" in swapped
    assert "batch position 0" in refusal(PadFeatures(LOG_MEL, boundaries=[4]), [mono])
    assert "batch position 1" in refusal(
        PadFeatures(lambda clip: clip[9:][[0]]), [mono[0], mono[0, :3]]
    )


def test_it_has_a_registry_name():
    assert pc.Collate("audio_features", transform=LOG_MEL)([torch.zeros(80)]).lengths.tolist() == [
        2
    ]


class DigitSpectrograms:
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.wav"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        clip = torch.from_numpy(soundfile.read(self.paths[index], dtype="float32")[0])
        spectrum = torch.stft(
            clip[None], 256, 80, window=torch.hann_window(256), return_complex=True
        )
        return spectrum.abs(), int(self.paths[index].name[0])


def test_an_epoch_of_real_spectrogram_tuples_equals_the_unbatched_data(data):
    dataset = DigitSpectrograms(data / "fsdd")
    loader = DataLoader(dataset, 32, num_workers=2, collate_fn=pc.Pad(dim=-1))
    got = [pair for padded, labels in loader for pair in zip(padded.unbind(), labels.tolist())]
    assert len(got) == len(dataset) == 1200
    for (spectrogram, label), (wanted, digit) in zip(got, dataset):
        assert torch.equal(spectrogram, wanted)
        assert label == digit


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_equal_the_main_process_after_it_has_used_threads(data, method):
    paths = [*sorted(data.glob("speech/*.flac")), data / "odd-audio" / "phone-recording.m4a"]
    files = AudioFiles(paths, sample_rate=8000, mono=True)
    with ThreadPoolExecutor(2) as pool:
        wanted = list(pool.map(lambda index: LOG_MEL(files[index]["audio"]), range(len(files))))
    assert (torch.ones(800, 800) @ torch.ones(800, 800)).sum() == 800**3
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 120}
    loader = DataLoader(files, 2, collate_fn=PadFeatures(LOG_MEL), **options)
    got = [clip for batch in loader for clip in batch["audio"].unbind()]
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)


def test_augmentation_differs_between_workers_and_epochs_and_repeats_under_a_seed(data):
    same_clip = Subset(AudioFiles(data / "speech", sample_rate=8000, mono=True), [2] * 4)
    rule = PadFeatures(torch.nn.Sequential(LOG_MEL, SpecAugment(3, 30, 3, 10)))

    def two_epochs():
        torch.manual_seed(5)
        loader = DataLoader(same_clip, 2, num_workers=2, collate_fn=rule)
        return torch.cat([batch["audio"].data for _ in range(2) for batch in loader])

    first = two_epochs()
    assert len(first.unique(dim=0)) == 8
    assert torch.equal(first, two_epochs())


def test_a_hook_on_the_transform_is_obeyed():
    transform, clip = Spectrogram(), torch.randn(900)
    transform.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert torch.equal(PadFeatures(transform)([clip]).data[0], 2 * Spectrogram()(clip))
