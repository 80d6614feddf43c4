"""The transforms by themselves. Nothing here needs torchaudio."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc
from padcollate import testing
from padcollate.audio import (
    MFCC,
    AudioError,
    KaldiFbank,
    LogMel,
    MelSpectrogram,
    SpecAugment,
    Spectrogram,
    WhisperLogMel,
)
from tests.oracles import paste

MEL = {"n_fft": 64, "n_mels": 8}
TRANSFORMS = [
    Spectrogram(n_fft=64),
    Spectrogram(n_fft=63, power=None),
    MelSpectrogram(8000, **MEL),
    LogMel(8000, **MEL),
    LogMel(8000, scale="db", top_db=30, **MEL),
    MFCC(8000, n_mfcc=5, melkwargs=MEL),
    KaldiFbank(8000, num_mel_bins=8),
    KaldiFbank(8000, snip_edges=False, use_energy=True, scale=32768, high_freq=-400.5),
    WhisperLogMel(),
]


@st.composite
def framings(draw):
    n_fft = draw(st.integers(1, 40))
    return {
        "n_fft": n_fft,
        "win_length": draw(st.integers(1, n_fft)),
        "hop_length": draw(st.integers(1, 50)),
        "pad": draw(st.sampled_from([0, 3])),
        "center": draw(st.booleans()),
        "pad_mode": draw(st.sampled_from(["reflect", "constant", "replicate", "circular"])),
    }


@given(framings(), testing.batches(testing.waveforms(max_length=90)))
def test_counts_are_exact_and_the_fast_way_equals_the_plain_one(options, clips):
    transform = Spectrogram(**options)
    batch = pc.audio.PadFeatures(transform)(clips)
    sizes = torch.tensor([len(clip) for clip in clips])
    assert batch.lengths.tolist() == transform.num_frames(sizes).tolist()
    for clip, fast in zip(clips, batch.unbind()):
        plain = transform(clip.clone().requires_grad_()).detach()
        assert plain.shape[-1] == transform.num_frames(len(clip))
        torch.testing.assert_close(fast, plain, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(transform(clip), plain, rtol=1e-4, atol=1e-4)


def test_a_long_clip_equals_torch_stft():
    clip = torch.randn(2, 200_000)
    wanted = torch.stft(clip, 400, 160, window=torch.hann_window(400), return_complex=True)
    torch.testing.assert_close(
        Spectrogram(hop_length=160, power=None)(clip), wanted, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("center", [True, False])
def test_a_clip_shorter_than_the_window_has_features_and_an_empty_one_has_no_frames(center):
    transform = LogMel(16_000, n_fft=1024, n_mels=40, center=center)
    for size in (220, 1):
        features = transform(torch.randn(size))
        assert features.shape == (40, 1)
        assert features.isfinite().all()
    assert transform(torch.zeros(0)).shape == (40, 0)
    assert transform(np.zeros((2, 0))).shape == (2, 40, 0)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
def test_arrays_float64_and_int16_give_the_float32_result(transform):
    pcm = torch.randint(-20_000, 20_000, (500,), dtype=torch.int16)
    wanted = transform(pcm / 32768)
    twin = pickle.loads(pickle.dumps(transform)).half()
    for clip in (
        pcm,
        pcm.numpy(),
        pcm.numpy() / 32768,
        pcm.numpy().astype(">i2"),
        pcm.double() / 32768,
    ):
        assert torch.equal(twin(clip), wanted)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
def test_gradients_flow_and_rows_do_not_affect_each_other(transform):
    clips = (torch.randn(2, 3, 300) * torch.tensor([1, 1e-3, 0.1])[:, None]).requires_grad_()
    features = transform(clips)
    torch.testing.assert_close(
        features[1, 1], transform(clips[1, 1].detach()), rtol=1e-4, atol=1e-3
    )
    torch.testing.assert_close(features, transform(clips.detach()), rtol=1e-4, atol=1e-3)
    features.abs().sum().backward()
    assert clips.grad.isfinite().all()
    assert clips.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
def test_a_gpu_gives_the_same_features(transform):
    clip = torch.randn(500)
    torch.testing.assert_close(transform(clip.cuda()).cpu(), transform(clip), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("clip", "words"),
    [
        (np.zeros((16_000, 2)), "axes .* look swapped"),
        (np.zeros((16_000, 1)), "axes .* look swapped"),
        (torch.zeros(99, dtype=torch.uint8), "scale of a uint8"),
        (torch.tensor([101, 2023], dtype=torch.int32), "scale of a int32"),
        ((torch.zeros(99), 8000), "unpack it"),
        (pc.Maybe(pc.Pad())([[0.5]]), "PadFeatures"),
    ],
)
def test_what_is_no_waveform_is_refused(clip, words):
    with pytest.raises(AudioError, match=words):
        TRANSFORMS[3](clip)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: LogMel(), "sample_rate"),
        (lambda: LogMel(8000, n_mels=8, top_db=80), 'scale="db"'),
        (lambda: MelSpectrogram(8000, f_min=5000), "f_min"),
        (lambda: Spectrogram(n_fft=64, win_length=65), "win_length"),
        (lambda: MFCC(8000, melkwargs={"n_mels": 20}), "n_mfcc"),
        (lambda: KaldiFbank(8000, frame_length=0.025), "milliseconds"),
        (lambda: KaldiFbank(8000, frame_shift=0.01), "milliseconds"),
        (lambda: KaldiFbank(8000, high_freq=7600), "4000 Hz"),
        (lambda: KaldiFbank(8000, high_freq=None), "high_freq must be a finite number"),
        (lambda: KaldiFbank(8000, high_freq=-3990), "20 to 10 Hz"),
        (lambda: KaldiFbank(8000, vtln_warp=0.9, low_freq=200), "vtln_low"),
        (lambda: KaldiFbank(8000, window_type="hann"), "hanning"),
        (lambda: KaldiFbank(8000, preemphasis_coefficient=97), "at most 1"),
        (lambda: KaldiFbank(8000, snip_edges="false"), "snip_edges"),
        (lambda: KaldiFbank(8000, scale=0), "scale"),
        (lambda: WhisperLogMel(0), "n_mels"),
        (lambda: SpecAugment(1, 1, 1, 1, p=2), "at most 1"),
    ],
)
def test_bad_options_are_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_bands_that_cover_no_frequency_get_a_warning():
    with pytest.warns(UserWarning, match="mel bands cover no frequency bin.*n_mels"):
        MelSpectrogram(16_000)
    with pytest.warns(UserWarning, match="mel bands cover no frequency bin.*num_mel_bins"):
        KaldiFbank(8000, num_mel_bins=128)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
def test_a_repr_a_pickle_and_a_config_each_rebuild_the_transform(transform):
    clip = torch.randn(700)
    assert torch.equal(paste(repr(transform), **vars(pc.audio))(clip), transform(clip))
    collate = pc.Collate({"a": pc.audio.PadFeatures(transform, size=40, frames_first=True)})
    stored = json.loads(json.dumps(collate.to_config(), allow_nan=False))
    for twin in (pc.Collate.from_config(stored), pickle.loads(pickle.dumps(collate))):
        assert (twin, hash(twin)) == (collate, hash(collate))
        assert torch.equal(twin([{"a": clip}])["a"].data, collate([{"a": clip}])["a"].data)
    assert pc.audio.PadFeatures(transform) != pc.audio.PadFeatures(Spectrogram(n_fft=65))


def test_a_config_refuses_a_transform_that_it_could_not_rebuild():
    hamming, hooked = Spectrogram(window_fn=torch.hamming_window), Spectrogram()
    assert "window_fn=torch.hamming_window" in repr(hamming)
    hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
    older = pickle.loads(pickle.dumps(Spectrogram(window_fn=lambda size: torch.ones(size))))
    del older._shown["window_fn"]  # 0.1.0 did not record it
    for transform in (hamming, hooked, older, torch.nn.Tanh()):
        with pytest.raises(pc.CollateError, match="pickle the Collate"):
            pc.Collate(pc.audio.PadFeatures(transform)).to_config()
    with pytest.raises(ValueError, match="KaldiFbank"):
        pc.Collate("audio_features", transform={"name": "Fbank"})


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
def test_results_are_their_own_across_calls_threads_and_modes(transform):
    clips = [torch.randn(30_000 + size) for size in range(8)]
    copies = [clip.clone() for clip in clips]
    with torch.inference_mode(), torch.autocast("cpu"):
        wanted = [transform(clip) for clip in clips]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(transform, clips), wanted))
    assert torch.equal(transform(clips[0]), wanted[0])
    assert all(map(torch.equal, clips, copies))


@pytest.mark.parametrize("snip_edges", [True, False])
def test_kaldi_fbank_gives_a_short_clip_one_frame_and_an_empty_one_none(snip_edges):
    transform = KaldiFbank(16_000, snip_edges=snip_edges)
    for size in (200, 1):
        assert transform(torch.randn(size)).isfinite().sum() == 23
    assert transform(torch.zeros(2, 0)).shape == (2, 23, 0)


def test_dither_is_random_but_leaves_the_padding_alone():
    rule = pc.audio.PadFeatures(KaldiFbank(8000, dither=1, scale=32768), size=12)
    first, second = rule([torch.zeros(800)] * 2).data
    assert (first[:, :8] != second[:, :8]).all()
    assert torch.equal(first[:, 8:], KaldiFbank(8000)(torch.zeros(440)))


def test_whisper_refuses_a_clip_over_30_seconds_however_it_comes():
    transform, clips = WhisperLogMel(), [torch.zeros(5), torch.zeros(480_001)]
    rule = pc.audio.PadFeatures(transform)
    for call in (
        lambda: transform(clips[1]),
        lambda: transform(pc.Pad()(clips)),
        lambda: rule(pc.Ragged()(clips)),
    ):
        with pytest.raises(AudioError, match=r"at most 30 s.*segment"):
            call()
    with pytest.raises(AudioError, match="batch position 1 has 480,001 samples"):
        rule(clips)
    wide = pc.Pad(size=500_000)([torch.ones(480_000)])
    assert transform(wide).lengths.tolist() == rule(wide).lengths.tolist() == [3000]
    assert transform(wide.to("meta")).data.shape == (1, 80, 3000)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("zero", [False, True])
def test_masks_stay_within_each_clips_own_frames(side, zero):
    clips = [torch.rand(20, n) + 1 + n for n in (200, 10, 0)]
    batch = pc.Pad(dim=-1, side=side, value=-7)(clips)
    augment = SpecAugment(1, 100, 0, 5, p=0.5, zero_masking=zero)
    widths = set()
    for _ in range(100):
        masked = augment(batch)
        assert (masked.data.transpose(1, 2)[~batch.mask()] == -7).all()
        short = masked.unbind()[1]
        hidden = short != clips[1]
        assert torch.equal(hidden.any(0), hidden.all(0))
        torch.testing.assert_close(
            short[hidden], (0 if zero else clips[1].mean()) * torch.ones(hidden.sum())
        )
        widths.add(int(hidden[0].sum()))
    assert widths == {0, 1, 2, 3, 4}
    assert torch.equal(batch.unbind()[1], clips[1])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("channels", [(), (2,)])
def test_frames_first_gets_the_same_masks_as_bins_first(side, channels):
    clips = [torch.rand(*channels, 20, n) for n in (20, 9, 0)]

    def masked(*inputs, **options):
        torch.manual_seed(3)
        return SpecAugment(2, 9, 1, 4, **options)(*inputs)

    batch = pc.Pad(dim=-1, side=side)(clips)
    swapped = pc.Pad(dim=-2, side=side)([clip.mT for clip in clips])
    found = masked(swapped)
    assert (type(found), found.data.is_contiguous()) == (type(swapped), True)
    assert not torch.equal(found.data, swapped.data)
    torch.testing.assert_close(found.data.mT, masked(batch).data)
    torch.testing.assert_close(masked(*swapped, frames_first=True).mT, masked(*batch))
    with pytest.raises(AudioError, match="Leave the option out"):
        masked(batch, frames_first=True)
    with pytest.raises(AudioError, match="frame axis alone"):
        masked(pc.Pad(dim=(-2, -1))(clips))


def test_frequency_masks_lengths_and_eval():
    augment, features = SpecAugment(0, 0, 3, 8, zero_masking=True), torch.ones(16, 20, 6)
    masked = augment(features, [4] * 16)
    assert masked[..., 4:].all()
    assert torch.equal(masked[..., 0], masked[..., 3])
    assert len(masked[..., 0].unique(dim=0)) > 8
    assert (
        len(SpecAugment(2, 4, 3, 8, iid_masks=False, zero_masking=True)(features).unique(dim=0))
        == 1
    )
    assert torch.equal(augment.eval()(features), features)
