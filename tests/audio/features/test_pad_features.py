import math
import re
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
    KaldiFbank,
    LogMel,
    PadFeatures,
    SpecAugment,
    Spectrogram,
    WhisperLogMel,
)
from tests.audio.signals import voice
from tests.oracles import paste, refusal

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
        ({"size": 11}, 11, math.log(1e-10)),
        ({"size": 20, "boundaries": [4, 32]}, 20, math.log(1e-10)),
        ({"size": 50, "normalize": True}, 50, 0),
    ],
)
def test_widths_and_pad_values(transform, options, width, fill):
    data, lengths = PadFeatures(transform, **options)([torch.randn(800), np.ones(80, np.int16)])
    assert (data.shape, lengths.tolist()) == ((2, 40, width), [11, 2])
    torch.testing.assert_close(data[1, :, 2:], torch.full((40, width - 2), float(fill)))
    assert PadFeatures(transform, **options)([[]]).lengths.tolist() == [0]


BOTH_WAYS = pytest.mark.parametrize(
    "wrap", [lambda t: t, lambda t: t.forward], ids=["at once", "one by one"]
)


@BOTH_WAYS
def test_a_clip_over_size_is_refused_with_a_size_that_fits(wrap):
    clips = [torch.randn(80), torch.randn(800)]
    message = refusal(PadFeatures(wrap(LOG_MEL), size=8, multiple_of=4), clips)
    assert "batch position 1 has 11 frames" in message
    assert "size=12" in refusal(PadFeatures(LOG_MEL, size=8, multiple_of=4), clips)


@BOTH_WAYS
@pytest.mark.parametrize("channels", [(), (1,), (2,)])
def test_frames_first_swaps_the_last_two_axes(wrap, channels):
    clips = [torch.randn(*channels, size) for size in (800, 0, 2000)]
    found = PadFeatures(wrap(LOG_MEL), frames_first=True)(clips)
    assert (found.axes, found.data.is_contiguous()) == ((len(channels),), True)
    assert found.lengths.tolist() == [11, 0, 26]
    torch.testing.assert_close(found.data.mT, PadFeatures(LOG_MEL)(clips).data)


def test_frames_first_leaves_features_that_have_their_frames_first():
    clips = [torch.randn(800), torch.randn(300)]
    found = PadFeatures(lambda clip: LOG_MEL(clip).T, dim=0, frames_first=True)(clips)
    torch.testing.assert_close(found.data.mT, PadFeatures(LOG_MEL)(clips).data)


@BOTH_WAYS
@pytest.mark.parametrize("transform", [LOG_MEL, KaldiFbank(8000, scale=32768)], ids=repr)
def test_normalize_uses_each_clips_own_frames(wrap, transform):
    clips = [voice(5000)[None], voice(900, 1)[None] * 0.01, torch.zeros(1, 777), torch.ones(1, 1)]
    batch = PadFeatures(wrap(transform), normalize=True)(clips)
    for found, clip in zip(batch.unbind(), clips[:2]):
        raw = transform(clip).double().numpy()
        wanted = (raw - raw.mean(-1, keepdims=True)) / raw.std(-1, keepdims=True)
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert not batch.data[1, ..., batch.lengths[1] :].any()
    assert not batch.data[2:].any()  # a constant bin has no spread to divide by


def test_normalize_refuses_what_is_not_real_floats():
    with pytest.raises(ValueError, match="complex"):
        PadFeatures(Spectrogram(power=None), normalize=True)
    assert "int64" in refusal(PadFeatures(torch.Tensor.long, normalize=True), [torch.ones(9)])


def test_whisper_is_30_seconds_wide_unless_given_a_size():
    clips = [voice(1601), torch.zeros(0)]
    whole = PadFeatures(WhisperLogMel())(clips)
    assert (whole.data.shape, whole.lengths.tolist()) == ((2, 80, 3000), [11, 0])
    assert torch.equal(whole.data[0], WhisperLogMel()(clips[0]))
    for size in (11, 500, 3100):
        data = PadFeatures(WhisperLogMel(), size=size)(clips).data
        assert data.shape == (2, 80, size)
        assert torch.equal(data[..., :3000], whole.data[..., :size])
    assert not PadFeatures(WhisperLogMel(), value=0)(clips).data[0, :, 11:].any()
    rated = [{"audio": clips[0], "sample_rate": 8000}]
    assert "sample_rate=16000" in refusal(PadFeatures(WhisperLogMel()), rated, AudioError)


DECIBELS = LogMel(8000, scale="db", top_db=80, **MEL)


@pytest.mark.parametrize("inner", [LOG_MEL, DECIBELS], ids=["ln", "db"])
@pytest.mark.parametrize("epsilon", [0, 1e-10, 1e-8, 1e-5])
@pytest.mark.parametrize("axes", [-1, (-2, -1)], ids=["each bin", "whole clip"])
def test_a_transform_that_divides_by_its_spread_pads_alike_in_every_batch(inner, epsilon, axes):
    def standardized(clip):
        features = inner(clip)
        centered = features - features.mean(axes, keepdim=True)
        return centered / (features.std(axes, keepdim=True) + epsilon)

    rule, real = PadFeatures(standardized), standardized(voice(8000))
    pads = [rule([voice(8000), voice(n, 1)]).data[1, :, -1] for n in (500, 777, 2400, 7000)]
    assert all(torch.equal(pad, pads[0]) for pad in pads)
    assert real.min() <= pads[0].min() <= pads[0].max() <= real.max()


@pytest.mark.parametrize(
    "collate",
    [
        PadFeatures(DECIBELS, size=70),
        PadFeatures(DECIBELS.forward, size=70),
        lambda clips: DECIBELS(pc.Pad(dim=-1, size=5600)(clips)),
        lambda clips: DECIBELS(pc.Pad(dim=-1, size=5600)([c.requires_grad_() for c in clips])),
    ],
    ids=["at once", "one by one", "batch", "device"],
)
def test_top_db_pads_with_each_clips_own_floor(collate):
    gains = torch.tensor([[1], [0.1]])
    clips = [voice(4000) * gains, voice(900) * gains * 30, voice(900) * gains * 1e-4]
    data, lengths = collate(clips)
    for row, length, clip in zip(data, lengths, clips):
        floors = (DECIBELS(clip).amax((1, 2), keepdim=True) - 80).clamp(min=-100)
        padding = row[..., length:]
        torch.testing.assert_close(padding, floors.expand_as(padding), rtol=0, atol=1e-3)
    assert data[0].min() > -90


def test_mfcc_pads_with_what_silence_after_the_clip_would_give():
    transform, clip = MFCC(8000, melkwargs=MEL), torch.nn.functional.pad(voice(2000), (0, 400))
    padding = PadFeatures(transform, size=40)([clip]).data[0, :, -1]
    torch.testing.assert_close(padding, transform(clip)[:, -1], rtol=0, atol=1e-3)


def test_random_masks_do_not_reach_the_padding():
    rule = PadFeatures(torch.nn.Sequential(LOG_MEL, SpecAugment(2, 9, 3, 10)))
    padding = rule([voice(4000), voice(800)]).data[1, :, 11:]
    torch.testing.assert_close(padding, torch.full_like(padding, math.log(1e-10)))


def test_a_transform_that_takes_only_some_lengths_is_padded_with_its_silence():
    def short_only(clip):
        assert len(clip) < 1000
        return LOG_MEL(clip)

    for clips in ([voice(800), voice(400)], [voice(800), torch.zeros(0)], [voice(800)] * 2):
        torch.testing.assert_close(PadFeatures(short_only)(clips), PadFeatures(LOG_MEL)(clips))


@pytest.mark.parametrize("options", [{}, {"value": 0}, {"normalize": True}], ids=str)
@pytest.mark.parametrize("sizes", [[3120] * 2, [16_000], [40_000] * 2, [16_000, 0]], ids=str)
def test_equal_crops_with_their_frames_first_need_dim(options, sizes):
    def transposed(clip):
        return LOG_MEL(clip).T

    clips = [torch.randn(size) for size in sizes]
    message = refusal(PadFeatures(transposed, **options), clips, pc.ShapeMismatchError)
    assert "Set dim to their frame axis: dim=0." in message
    batch = PadFeatures(transposed, dim=0, **options)(clips)
    assert batch.lengths.tolist() == [LOG_MEL.num_frames(size) for size in sizes]


@pytest.mark.parametrize("transform", [LOG_MEL, WhisperLogMel()], ids=repr)
def test_dim_on_a_built_in_transforms_bins_offers_frames_first(transform):
    clips = [torch.randn(800)] * 2
    (code,) = re.findall(r"Collate\(.*\)$", refusal(PadFeatures(transform, dim=0), clips), re.M)
    assert paste(code, **vars(pc.audio))(clips).data.shape[2] == len(transform(clips[0]))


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


@pytest.fixture
def recordings(tmp_path):
    for seed, rate in enumerate([16_000, 8000, 44_100, 16_000, 22_050]):
        soundfile.write(tmp_path / f"{seed}.flac", voice(30_000, seed, rate).numpy(), rate)
    return AudioFiles(tmp_path, sample_rate=8000, mono=True)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_equal_the_main_process_after_it_has_used_threads(recordings, method):
    files = recordings
    with ThreadPoolExecutor(2) as pool:
        wanted = list(pool.map(lambda index: LOG_MEL(files[index]["audio"]), range(len(files))))
    assert (torch.ones(800, 800) @ torch.ones(800, 800)).sum() == 800**3
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 120}
    loader = DataLoader(files, 2, collate_fn=PadFeatures(LOG_MEL), **options)
    got = [clip for batch in loader for clip in batch["audio"].unbind()]
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)


def test_augmentation_differs_between_workers_and_epochs_and_repeats_under_a_seed(recordings):
    same_clip = Subset(recordings, [2] * 4)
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


def dithered(clip):
    return LOG_MEL(clip + 1e-4 * torch.randn_like(clip))


@pytest.mark.parametrize(
    "function", [lambda clip: LOG_MEL(clip), dithered], ids=["plain", "random"]
)
@pytest.mark.parametrize("sizes", [(900, 400), (900, 900), (900, 0)], ids=str)
def test_probing_a_function_leaves_the_global_generator_as_it_was(function, sizes):
    clips = [torch.ones(size) for size in sizes]
    torch.manual_seed(7)
    for clip in filter(len, clips):
        function(clip)
    wanted = torch.get_rng_state()
    torch.manual_seed(7)
    PadFeatures(function)(clips)
    assert torch.equal(torch.get_rng_state(), wanted)
