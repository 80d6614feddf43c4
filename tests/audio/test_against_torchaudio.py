"""torchaudio is the reference for every value."""

import pytest
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st
from torchaudio import transforms

from padcollate import audio

pytestmark = pytest.mark.filterwarnings("ignore:.*mel (filterbank|bands)")


@st.composite
def settings(draw):
    n_fft = draw(st.integers(16, 600))
    return {
        "n_fft": n_fft,
        "win_length": draw(st.none() | st.integers(4, n_fft)),
        "hop_length": draw(st.none() | st.integers(20, 400)),
        "pad": draw(st.sampled_from([0, 7])),
        "window_fn": draw(st.sampled_from([torch.hann_window, torch.hamming_window])),
        "center": draw(st.booleans()),
        "pad_mode": draw(st.sampled_from(["reflect", "constant", "replicate", "circular"])),
        "power": draw(st.sampled_from([2.0, 1.0, 1.5])),
        "normalized": draw(st.sampled_from([False, True, "frame_length"])),
    }


MELS = st.fixed_dictionaries(
    {
        "n_mels": st.integers(1, 80),
        "mel_scale": st.sampled_from(["htk", "slaney"]),
        "norm": st.sampled_from([None, "slaney"]),
        "f_min": st.sampled_from([0.0, 50.0, 1200.0]),
        "f_max": st.sampled_from([None, 3500.0]),
    }
)


@pytest.fixture(scope="module")
def speech(data):
    return [audio.load(path)[0][0] for path in sorted(data.glob("speech/*.flac"))]


def log(mel):
    return mel.clamp(min=1e-10).log()


@given(settings(), st.booleans(), st.booleans(), st.integers(601, 3000))
def test_spectrograms(options, onesided, is_complex, size):
    options = {**options, "onesided": onesided} | ({"power": None} if is_complex else {})
    clip = torch.randn(2, size)
    ours, wanted = audio.Spectrogram(**options), transforms.Spectrogram(**options)(clip)
    torch.testing.assert_close(ours(clip), wanted, rtol=1e-4, atol=1e-5 * float(wanted.abs().max()))
    assert ours.num_frames(size) == wanted.shape[-1]


@given(settings(), MELS, st.integers(0, 4), st.integers(601, 20_000))
def test_log_mel_of_real_speech(speech, options, mels, which, size):
    clip = speech[which][:size]
    wanted = log(transforms.MelSpectrogram(16_000, **options, **mels)(clip))
    torch.testing.assert_close(
        audio.LogMel(16_000, **options, **mels)(clip), wanted, rtol=0, atol=1e-3
    )


def test_every_real_recording_in_batches(data, speech):
    digits = [audio.load(path)[0][0] for path in sorted(data.glob("fsdd/*.wav"))]
    for clips, options in (
        (digits, {"sample_rate": 8000, "n_fft": 256, "hop_length": 80, "n_mels": 40}),
        (speech, {"sample_rate": 16_000, "hop_length": 160, "n_mels": 80}),
    ):
        reference = transforms.MelSpectrogram(**options)
        for ours, clip in zip(audio.PadFeatures(audio.LogMel(**options))(clips).unbind(), clips):
            torch.testing.assert_close(ours, log(reference(clip)), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("power", "kind"), [(2.0, "power"), (1.0, "magnitude")])
@pytest.mark.parametrize("top_db", [None, 40])
def test_decibels(speech, power, kind, top_db):
    wanted = transforms.AmplitudeToDB(kind, top_db)(
        transforms.MelSpectrogram(power=power)(speech[1])
    )
    ours = audio.LogMel(16_000, power=power, scale="db", top_db=top_db)
    torch.testing.assert_close(ours(speech[1]), wanted, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    "options", [{}, {"log_mels": True}, {"norm": None, "n_mfcc": 13, "melkwargs": {"n_mels": 23}}]
)
def test_mfcc(speech, options):
    wanted = transforms.MFCC(**options)(speech[2])
    torch.testing.assert_close(
        audio.MFCC(16_000, **options)(speech[2]), wanted, rtol=1e-4, atol=2e-2
    )


def test_torchaudios_transforms_work_in_pad_features_and_pad_with_their_silence():
    transform = torch.nn.Sequential(
        transforms.MelSpectrogram(n_mels=20), transforms.AmplitudeToDB(top_db=80)
    )
    clips = [torch.randn(4000), torch.randn(900) * 1e-4, torch.zeros(0)]
    batch = audio.PadFeatures(transform)(clips)
    assert batch.lengths.tolist() == [21, 5, 0]
    assert all(torch.equal(got, transform(clip)) for got, clip in zip(batch.unbind(), clips[:2]))
    assert (batch.data[1, :, 5:] == -100).all()


def test_transforms_that_give_tuples_or_integers():
    clips, speed = [torch.rand(2200), torch.rand(1100)], transforms.Speed(16_000, 1.1)
    assert torch.equal(audio.PadFeatures(speed)(clips).unbind()[1], speed(clips[1])[0])
    assert audio.PadFeatures(transforms.MuLawEncoding())(clips).data[1, -1] == 128


def test_kaldi_features_have_their_frames_first():
    clips = [torch.randn(1, 4000), torch.randn(1, 900)]
    with pytest.raises(ValueError, match="Set dim to their frame axis"):
        audio.PadFeatures(torchaudio.compliance.kaldi.fbank)(clips)
    batch = audio.PadFeatures(torchaudio.compliance.kaldi.fbank, dim=0)(clips)
    assert (batch.data.shape, batch.lengths.tolist()) == ((2, 23, 23), [23, 4])
