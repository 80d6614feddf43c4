"""torchaudio is the reference for every value."""

import inspect

import hypothesis
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torchaudio import functional, transforms
from torchaudio.compliance import kaldi

import padcollate as pc
from padcollate import audio
from tests.audio.recordings import record
from tests.audio.signals import voice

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
def speech():
    return [voice(40_000 + 777 * seed, seed) for seed in range(5)]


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
def test_log_mel(speech, options, mels, which, size):
    clip = speech[which][:size]
    wanted = log(transforms.MelSpectrogram(16_000, **options, **mels)(clip))
    torch.testing.assert_close(
        audio.LogMel(16_000, **options, **mels)(clip), wanted, rtol=0, atol=1e-3
    )


def assert_batches_equal_torchaudios(clips, rate):
    options = {
        "n_fft": 256 if rate == 8000 else 400,
        "hop_length": rate // 100,
        "n_mels": rate // 200,
    }
    mel, mfcc = transforms.MelSpectrogram(rate, **options), transforms.MFCC(rate, melkwargs=options)
    bins = {"num_mel_bins": rate // 200}

    def fbank(clip):
        return kaldi.fbank(clip[None], sample_frequency=rate, **bins).T

    for ours, theirs, tolerance in (
        (audio.LogMel(rate, **options), lambda clip: log(mel(clip)), 1e-3),
        (audio.MFCC(rate, melkwargs=options), mfcc, 2e-2),
        (audio.KaldiFbank(rate, **bins), fbank, 2e-3),
    ):
        for found, clip in zip(audio.PadFeatures(ours)(clips).unbind(), clips, strict=True):
            torch.testing.assert_close(found, theirs(clip), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("rate", "sizes"), [(8000, range(1200, 9000, 100)), (16_000, [50_000, 99_999, 3000, 400_001])]
)
def test_batches_of_short_and_of_long_clips(rate, sizes):
    assert_batches_equal_torchaudios([voice(n, seed, rate) for seed, n in enumerate(sizes)], rate)


@pytest.mark.parametrize(
    ("pattern", "rate", "count"), [("fsdd/*.wav", 8000, 1200), ("speech/*.flac", 16_000, 5)]
)
@pytest.mark.integration
def test_every_real_recording_in_batches(data, pattern, rate, count):
    clips = [audio.load(path)[0][0] for path in sorted(data.glob(pattern))]
    assert len(clips) == count
    assert_batches_equal_torchaudios(clips, rate)


@st.composite
def kaldi_options(draw):
    choices = {
        "num_mel_bins": st.integers(4, 128),
        "frame_length": st.sampled_from([10.0, 20, 32, 50]) | st.floats(5, 40),
        "frame_shift": st.sampled_from([5.0, 12.5, 60]) | st.floats(2, 30),
        "snip_edges": st.booleans(),
        "remove_dc_offset": st.booleans(),
        "preemphasis_coefficient": st.floats(0, 1),
        "window_type": st.sampled_from(kaldi.WINDOWS),
        "blackman_coeff": st.floats(0.35, 0.5),
        "round_to_power_of_two": st.booleans(),
        "low_freq": st.floats(0, 90),
        "high_freq": st.sampled_from([-400.0, -1, 3800]),
        "vtln_warp": st.floats(0.8, 1.25),
        "vtln_low": st.floats(100, 400),
        "use_power": st.booleans(),
        "use_log_fbank": st.booleans(),
        "use_energy": st.booleans(),
        "raw_energy": st.booleans(),
        "energy_floor": st.sampled_from([0.0, 1e-3, 50]),
        "htk_compat": st.booleans(),
    }
    options = draw(st.fixed_dictionaries({}, optional=choices))
    if options.get("high_freq") == 3800:
        options["vtln_high"] = 3300.0
    return options


@hypothesis.settings(max_examples=4 * hypothesis.settings().max_examples)
@given(
    kaldi_options(),
    st.sampled_from([16_000, 8000, 22_050, 44_100]),
    st.sampled_from([1, 32768]),
    st.integers(2300, 9000),
    st.integers(0, 4),
)
@example({"snip_edges": False, "frame_shift": 0.125}, 8000, 1, 300, 0)
@example({"snip_edges": False, "frame_length": 10.125, "frame_shift": 60.125}, 8000, 1, 2645, 0)
@example({"use_energy": True, "raw_energy": False, "htk_compat": True}, 16_000, 32768, 400, 0)
def test_kaldi_fbank(options, rate, scale, size, seed):
    clip = voice(size, seed, rate)
    try:
        wanted = kaldi.fbank(clip[None] * scale, sample_frequency=rate, **options).T
    except AssertionError:
        with pytest.raises(ValueError, match="even number"):
            audio.KaldiFbank(rate, **options)
        return
    ours = audio.KaldiFbank(rate, scale=scale, **options)
    assert ours.num_frames(size) == wanted.shape[1]
    # Without the logarithm, the same error is a relative one.
    is_log = options.get("use_log_fbank", True)
    tolerances = {"rtol": 0, "atol": 2e-3} if is_log else {"rtol": 2e-3, "atol": 1e-6}
    for found in (ours(clip), ours(clip.clone().requires_grad_())):
        torch.testing.assert_close(found, wanted, **tolerances)


def test_kaldi_fbank_has_torchaudios_options_and_defaults():
    ours, theirs = (
        {name: p.default for name, p in inspect.signature(function).parameters.items()}
        for function in (audio.KaldiFbank, kaldi.fbank)
    )
    assert dict(ours.items() - theirs.items()).keys() == {"sample_rate", "scale"}
    assert theirs.keys() - ours.keys() == {
        "waveform",
        "sample_frequency",
        "channel",
        "subtract_mean",
    }


@pytest.mark.parametrize("scale", [1, 32768])
def test_kaldi_dither_is_in_the_units_of_the_scaled_waveform(scale):
    clip, options = voice(4000), {"dither": 0.01 * scale, "use_energy": True, "energy_floor": 0}
    torch.manual_seed(1)
    wanted = kaldi.fbank(clip[None] * scale, **options).T
    torch.manual_seed(1)
    found = audio.KaldiFbank(16_000, scale=scale, **options)(clip)
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-3)


def test_kaldi_fbank_keeps_each_channel_and_reads_int16_at_kaldis_scale():
    pcm = (torch.stack([voice(3000, 1), voice(3000, 2)]) * 32768).short()
    wanted = torch.stack([kaldi.fbank(pcm.float(), channel=channel).T for channel in (0, 1)])
    found = audio.KaldiFbank(16_000, scale=32768)(pcm)
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-3)


@pytest.mark.parametrize("size", [1599, 1600])
def test_kaldis_min_duration(size):
    wanted = kaldi.fbank(voice(size)[None], min_duration=0.1)
    assert audio.KaldiFbank(16_000, min_duration=0.1)(voice(size)).shape == (23, len(wanted))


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


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            audio.LogMel(16_000, n_mels=20, scale="db", top_db=30),
            torch.nn.Sequential(
                transforms.MelSpectrogram(n_mels=20), transforms.AmplitudeToDB(top_db=30)
            ),
        ),
        (
            audio.KaldiFbank(16_000, snip_edges=False, use_energy=True),
            lambda clip: kaldi.fbank(clip[None], snip_edges=False, use_energy=True),
        ),
    ],
    ids=["LogMel", "KaldiFbank"],
)
def test_gradients(ours, theirs):
    clip = voice(4000).requires_grad_()
    found, wanted = (torch.autograd.grad(f(clip).sum(), clip)[0] for f in (ours, theirs))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))


def test_torchaudios_transforms_work_in_pad_features_and_pad_with_their_silence():
    transform = torch.nn.Sequential(
        transforms.MelSpectrogram(n_mels=20), transforms.AmplitudeToDB(top_db=80)
    )
    clips = [torch.randn(4000), torch.randn(900) * 1e-4, torch.zeros(0)]
    batch = audio.PadFeatures(transform)(clips)
    assert batch.lengths.tolist() == [21, 5, 0]
    assert all(torch.equal(got, transform(clip)) for got, clip in zip(batch.unbind(), clips[:2]))
    assert (batch.data[1, :, 5:] == -100).all()


def test_torchaudios_top_db_pads_with_each_clips_own_floor():
    transform = torch.nn.Sequential(
        transforms.MelSpectrogram(n_mels=20), transforms.AmplitudeToDB(top_db=60)
    )
    clips = [voice(4000), voice(900) * 0.1]
    data = audio.PadFeatures(transform, size=30)(clips).data
    for row, clip in zip(data, clips):
        torch.testing.assert_close(row[:, -1], (transform(clip).max() - 60).expand(20))


def test_transforms_that_give_tuples_or_integers():
    clips, speed = [torch.rand(2200), torch.rand(1100)], transforms.Speed(16_000, 1.1)
    assert torch.equal(audio.PadFeatures(speed)(clips).unbind()[1], speed(clips[1])[0])
    assert audio.PadFeatures(transforms.MuLawEncoding())(clips).data[1, -1] == 128


@pytest.mark.parametrize(("size", "frames"), [(900, 4), (4000, 23)])
def test_torchaudios_kaldi_features_have_their_frames_first(size, frames):
    clips = [torch.randn(1, 4000), torch.randn(1, size)]
    with pytest.raises(ValueError, match="Set dim to their frame axis: dim=0"):
        audio.PadFeatures(kaldi.fbank)(clips)
    batch = audio.PadFeatures(kaldi.fbank, dim=0)(clips)
    assert (batch.data.shape, batch.lengths.tolist()) == ((2, 23, 23), [23, frames])


def hifi_gan_mel(waveform, added):
    """The published formula, with librosa's filters as torchaudio computes them."""
    filters = functional.melscale_fbanks(513, 0, 8000, 80, 22_050, "slaney", "slaney")
    padded = torch.nn.functional.pad(waveform[None], (384, 384), "reflect")[0]
    options = {"window": torch.hann_window(1024), "center": False, "return_complex": True}
    spectrum = torch.stft(padded, 1024, 256, **options)
    magnitude = (spectrum.real**2 + spectrum.imag**2 + added).sqrt()
    return (filters.T @ magnitude).clamp(min=1e-5).log()


# Upsampled speech has bands with next to nothing in them, where the formula's 1e-9 shows more.
@pytest.mark.parametrize(("rate", "added", "within"), [(None, 1e-9, 0.02), (22_050, 0, 0.005)])
def test_log_mel_is_hifi_gans_on_real_speech_by_either_path(data, rate, added, within):
    options = {"n_fft": 1024, "hop_length": 256, "n_mels": 80, "f_max": 8000, "power": 1}
    options |= {"norm": "slaney", "mel_scale": "slaney", "center": "same", "floor": 1e-5}
    rule = audio.PadFeatures(audio.LogMel(22_050, **options))
    rule = pc.Collate.from_config(pc.Collate(rule).to_config())._rules.default
    paths = sorted(data.glob("speech/*.flac"))
    clips = [audio.load(path, sample_rate=rate)[0][0].clone() for path in paths]  # with no rate
    clips.append(torch.zeros(999))
    waveforms = pc.Pad()(clips)
    # With gradients a CPU runs the code that other devices run.
    traced = pc.PaddedBatch(waveforms.data.clone().requires_grad_(), waveforms.lengths)
    for batch in (rule(clips), rule(traced)):
        assert batch.lengths.tolist() == [len(clip) // 256 for clip in clips]
        assert batch.data[-1].unique().tolist() == pytest.approx([-11.5129], abs=1e-4)
        for found, clip in zip(batch.unbind(), clips):
            torch.testing.assert_close(found, hifi_gan_mel(clip, added), rtol=0, atol=within)


def test_floor_holds_in_decibels_and_bad_values_are_refused():
    assert audio.LogMel(16_000, n_mels=40, scale="db", floor=1e-3)(torch.zeros(400)).max() == -30
    for options in ({"floor": 0}, {"floor": 1e-60}, {"center": "same", "hop_length": 401}):
        with pytest.raises(ValueError, match=next(iter(options))):
            audio.LogMel(16_000, n_mels=40, **options)


def test_a_corpus_that_torchaudio_resamples_has_the_new_rate(tmp_path):
    record(tmp_path / "a.wav", 16_000, 16_000)
    halving = transforms.Resample(16_000, 8000)
    items = list(audio.AudioFiles(tmp_path, mono=True, transform=halving))
    assert items[0]["sample_rate"] == 8000
    audio.PadFeatures(audio.LogMel(8000, n_mels=9))(items)
    with pytest.raises(audio.AudioError, match="is at 8000 Hz"):
        audio.PadFeatures(audio.LogMel(16_000, n_mels=9))(items)
