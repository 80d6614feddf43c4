"""Features of a whole batch of waveforms, computed where it is."""

import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import padcollate as pc
from padcollate.audio import (
    MFCC,
    AudioError,
    AudioFiles,
    KaldiFbank,
    LogMel,
    MelSpectrogram,
    PadFeatures,
    SpecAugment,
    Spectrogram,
    WhisperLogMel,
)
from tests.audio.signals import voice
from tests.oracles import operations, without_waiting

MEL = {"n_fft": 256, "hop_length": 80, "n_mels": 40}
LOG_MEL = LogMel(8000, **MEL)
TRANSFORMS = [
    Spectrogram(n_fft=64),
    Spectrogram(n_fft=63, power=None, onesided=False, normalized=True),
    MelSpectrogram(8000, **MEL),
    LOG_MEL,
    LogMel(8000, scale="db", top_db=30, **MEL),
    MFCC(8000, n_mfcc=13, melkwargs=MEL),
    KaldiFbank(8000),
    KaldiFbank(8000, snip_edges=False, use_energy=True, scale=32768),
    WhisperLogMel(),
    LogMel(8000, power=1, center="same", floor=1e-5, **MEL),
]
AUGMENT = SpecAugment(2, 5, 2, 5)


def clips(*channels):
    sizes = [(900, 1e-3), (4000, 0.3), (0, 1), (1, 0.1), (100, 0.1), (3999, 0.01)]
    return [torch.randn(*channels, size) * scale for size, scale in sizes]


def assert_same(got, wanted, atol=2e-3):
    assert type(got) is type(wanted)
    assert got.data.is_contiguous()
    torch.testing.assert_close(tuple(got.to("cpu")), tuple(wanted), rtol=1e-4, atol=atol)


def as_on_a_gpu(batch):
    """With gradients a CPU runs the code that other devices run."""
    return type(batch)(batch[0].clone().requires_grad_(), batch.lengths)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
@pytest.mark.parametrize("channels", [(), (2,)])
@pytest.mark.parametrize("route", [lambda batch: batch, as_on_a_gpu], ids=["cpu", "device"])
@pytest.mark.parametrize(
    "rule",
    [pc.Pad(dim=-1, value=float("nan")), pc.Pad(dim=-1, side="left", value=9), pc.Ragged(dim=-1)],
    ids=repr,
)
def test_a_batch_gives_what_pad_features_gives_for_its_clips(transform, channels, route, rule):
    samples = clips(*channels)
    assert_same(transform(route(rule(samples))), PadFeatures(transform)(samples))


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=4),
    st.integers(1, 24),
    st.integers(1, 30),
    st.integers(0, 3),
    st.sampled_from(["reflect", "constant", "replicate", "circular"]),
    st.booleans(),
)
def test_each_clip_is_extended_at_its_own_ends(sizes, n_fft, hop, pad, mode, center):
    options = {"pad": pad, "pad_mode": mode, "center": center, "window_fn": torch.ones}
    transform = Spectrogram(n_fft=n_fft, hop_length=hop, power=None, **options)
    samples = [torch.randn(size) for size in sizes]
    batch = pc.Pad(value=7)(samples)
    for given_batch in (batch, as_on_a_gpu(batch)):
        assert_same(transform(given_batch), PadFeatures(transform)(samples), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*mel bands")
@given(
    st.lists(st.integers(0, 60), min_size=1, max_size=4),
    st.integers(2, 24),
    st.integers(1, 30),
    st.booleans(),
    st.sampled_from([0, 0.02]),
)
def test_kaldis_edges_are_each_clips_own(sizes, width, hop, snip_edges, min_duration):
    options = {"frame_length": width + 0.5, "frame_shift": hop + 0.5, "snip_edges": snip_edges}
    options |= {"window_type": "hamming", "use_log_fbank": False, "min_duration": min_duration}
    transform = KaldiFbank(1000, num_mel_bins=3, **options)
    samples = [torch.randn(size) for size in sizes]
    batch, wanted = pc.Pad(value=7)(samples), PadFeatures(transform)(samples)
    assert wanted.lengths.tolist() == [transform(clip).shape[-1] for clip in samples]
    for given_batch in (batch, as_on_a_gpu(batch)):
        assert_same(transform(given_batch), wanted)


def test_the_last_frames_equal_those_of_torchs_stft():
    samples, window = [torch.randn(size) for size in (333, 1000)], torch.hann_window(64)
    found = Spectrogram(n_fft=64, power=None)(pc.Pad()(samples))
    for got, clip in zip(found.unbind(), samples):
        wanted = torch.stft(clip, 64, 32, window=window, return_complex=True)
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)


OPTIONS = [
    {},
    {"value": 0},
    {"multiple_of": 8},
    {"boundaries": [4, 64], "value": 2},
    {"size": 70, "frames_first": True},
    {"normalize": True},
    {"normalize": True, "frames_first": True, "value": -1},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "transform",
    [LOG_MEL, LOG_MEL.forward, *TRANSFORMS[-2:]],
    ids=["at once", "one by one", "kaldi", "whisper"],
)
def test_pad_features_keeps_its_options_on_a_batch(transform, options):
    rule, samples = PadFeatures(transform, **options), clips(2)
    batch, wanted = pc.Pad(dim=-1)(samples), rule(samples)
    assert_same(rule(batch), wanted)
    assert_same(rule(as_on_a_gpu(batch)), wanted)
    assert_same(rule([clip.requires_grad_() for clip in samples]), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("transform", [LOG_MEL, *TRANSFORMS[-2:]], ids=repr)
def test_pad_features_keeps_its_options_on_a_gpu(transform, options):
    rule, samples = PadFeatures(transform, **options), clips()
    batch = pc.Pad()(samples).to("cuda")
    with without_waiting():
        found = rule(batch)
    assert_same(found, rule(samples), atol=2e-2)
    assert_same(rule([clip.cuda() for clip in samples]), rule(samples), atol=2e-2)


def test_only_real_frames_count_against_size():
    samples = clips()
    rule, wide = PadFeatures(LOG_MEL, size=51), pc.Pad(size=8000)(samples)
    assert_same(rule(wide), rule(samples))
    assert_same(rule(as_on_a_gpu(wide)), rule(samples))
    assert rule(wide.to("meta")).data.shape == (6, 40, 51)
    with pytest.raises(pc.CollateError, match=r"(?s)size is 50 frames.*position 1"):
        PadFeatures(LOG_MEL, size=50)(wide)
    with pytest.raises(RuntimeError, match="more frames than size=50"):
        torch.compile(PadFeatures(LOG_MEL, size=50).__call__, backend="eager")(wide)


def test_a_padded_batchs_own_width_sets_the_outputs():
    data, lengths = LOG_MEL(pc.Pad(size=8000)(clips()))
    assert (data.shape, lengths.tolist()) == ((6, 40, 101), [12, 51, 0, 1, 2, 50])
    assert torch.equal(data[1, :, 51:], LOG_MEL(torch.zeros(8000))[:, 51:])


def test_only_real_frames_count_against_the_last_boundary():
    samples = clips()
    rule = PadFeatures(LOG_MEL, boundaries=[60])
    assert_same(rule(pc.Pad(size=8000)(samples)), rule(samples))
    with pytest.raises(pc.CollateError, match=r"(?s)last boundary is 50.*position 1"):
        PadFeatures(LOG_MEL, boundaries=[50])(pc.Pad()(samples))


@pytest.mark.parametrize("dtype", [torch.int16, torch.float64, torch.bfloat16])
def test_other_dtypes_are_read_as_single_clips_are(dtype):
    samples = [(clip * 9000).to(dtype) for clip in clips()]
    batch = pc.Pad()(samples)
    before = batch.data.clone()
    assert_same(LOG_MEL(batch), PadFeatures(LOG_MEL)(samples))
    assert torch.equal(batch.data, before)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_batch_of_no_clips_has_no_rows(device):
    batch = pc.PaddedBatch(torch.zeros(0, 800), torch.zeros(0, dtype=torch.int64))
    data, lengths = LOG_MEL(batch.to(device))
    assert (data.shape, lengths.shape) == ((0, 40, 11), (0,))


@pytest.mark.parametrize("transform", [*TRANSFORMS[3:], Spectrogram(n_fft=64, power=0.5)], ids=repr)
def test_gradients_equal_each_clips_own_and_skip_the_padding(transform):
    samples = [(torch.randn(size) + 1).requires_grad_() for size in (449, 1000)]
    batch = as_on_a_gpu(pc.Pad(value=float("nan"))([clip.detach() for clip in samples]))
    transform(batch).pool("sum").sum().backward()
    for row, clip in zip(batch.data.grad, samples):
        transform(clip)[:, : transform.num_frames(len(clip))].sum().backward()
        torch.testing.assert_close(row[: len(clip)], clip.grad, rtol=1e-2, atol=1e-2)
        assert not row[len(clip) :].any()


@pytest.mark.parametrize(
    "step",
    [
        *TRANSFORMS,
        KaldiFbank(8000, dither=1),
        *[PadFeatures(LOG_MEL, **options) for options in OPTIONS],
        lambda batch: AUGMENT(LOG_MEL(batch)),
        lambda batch: AUGMENT(PadFeatures(LOG_MEL, frames_first=True)(batch)),
    ],
)
def test_no_value_is_read_and_no_clip_is_visited(step):
    def count(clips):
        # Padding on the left takes every step that padding on the right does, and one more.
        batch = pc.Pad(side="left")([torch.zeros(800, dtype=torch.int16)] * clips).to("meta")
        assert step(batch).data.is_meta
        return operations(lambda: step(batch))

    assert count(2) == count(64)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (pc.Pad(dim=0)([torch.zeros(900, 2)]), r"Pad\(dim=-1\)"),
        (pc.Pad(dim=(0, 1))([torch.zeros(2, 900)]), "only one that varies"),
        (pc.Pad()([[1, 2]]), "scale of a int64"),
        (pc.PaddedBatch(torch.zeros(2, 900), torch.tensor([1.0, 0.5])), "integers"),
        (pc.PaddedBatch(torch.zeros(2, 900), torch.tensor([901, 5])), "0 to 900 samples"),
        (pc.PaddedBatch(torch.zeros(2, 900), torch.tensor([-1, 5])), "0 to 900 samples"),
        (pc.PaddedBatch(torch.zeros(2, 900), torch.tensor([5])), "each of 2 clips"),
    ],
)
def test_a_malformed_batch_is_refused(batch, words):
    with pytest.raises(AudioError, match=words):
        LOG_MEL(batch)


def test_many_tiny_clips_do_not_look_like_swapped_axes():
    assert LOG_MEL(pc.Pad()([torch.ones(3)] * 20)).data.shape == (20, 40, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
def test_a_gpu_gives_the_same_and_is_not_waited_for(transform):
    samples = clips()
    batch = pc.Pad()(samples).to("cuda")
    with without_waiting():
        found = transform(batch)
        if not found.data.is_complex():
            AUGMENT(found)
    assert_same(found, PadFeatures(transform)(samples), atol=2e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "transform", [LogMel(16_000, n_mels=40), KaldiFbank(16_000), WhisperLogMel()], ids=repr
)
def test_an_int16_epoch_through_prefetch_gives_pad_features_values(tmp_path, transform, device):
    count = 10
    for seed in range(count):
        soundfile.write(tmp_path / f"{seed}.wav", voice(900 + 1200 * seed, seed).numpy(), 16_000)
    pcm = AudioFiles(tmp_path, mono=True, dtype=torch.int16)
    loader = DataLoader(pcm, 8, num_workers=2, collate_fn=pc.Collate({"audio": pc.Pad()}))
    floats, rule = AudioFiles(tmp_path, mono=True), PadFeatures(transform)
    wanted = DataLoader(floats, 8, collate_fn=pc.Collate({"audio": rule}))
    found = list(pc.prefetch(loader, device, transform=lambda batch: transform(batch["audio"])))
    assert sum(len(batch.lengths) for batch in found) == count
    for ours, theirs in zip(found, wanted, strict=True):
        assert_same(ours, theirs["audio"], atol=1e-4 if device == "cpu" else 5e-3)


def test_a_compiled_transform_takes_a_batch_and_still_checks_its_lengths():
    samples = clips()
    compiled = torch.compile(LOG_MEL, backend="aot_eager")
    data, lengths = pc.Pad()(samples)
    assert_same(compiled(pc.PaddedBatch(data, lengths)), PadFeatures(LOG_MEL)(samples))
    with pytest.raises(RuntimeError, match="0 to 4000 samples"):
        compiled(pc.PaddedBatch(data, lengths + 1))


@pytest.mark.parametrize("transform", TRANSFORMS[-2:], ids=repr)
def test_the_transforms_of_pretrained_models_compile(transform):
    samples = clips()
    compiled = torch.compile(transform, backend="eager")
    assert_same(compiled(pc.Pad()(samples)), PadFeatures(transform)(samples))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["export", "trace", "compile", "vmap"])
def test_tracing_follows_the_input_and_leaves_the_transform_as_it_was(tracer):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.log_mel = LogMel(8000, **MEL)

        def forward(self, data):
            return self.log_mel(pc.PaddedBatch(data, torch.tensor([900, 500]))).data

    model, (example, data) = Model(), torch.randn(2, 2, 900)
    traced = {
        "export": lambda: torch.export.export(model, (example,), strict=False).module(),
        "trace": lambda: torch.jit.trace(model, example),
        "compile": lambda: torch.compile(model, backend="eager"),
        "vmap": lambda: lambda data: torch.vmap(model)(data[None])[0],
    }[tracer]()
    wanted = PadFeatures(LOG_MEL)([data[0], data[1, :500]]).data
    for found in (traced(data), model(data)):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)


def test_spec_augment_takes_narrow_lengths_and_refuses_relative_ones():
    ones = torch.ones(2, 200, 300)
    for dtype in (torch.uint8, torch.int16):
        assert torch.equal(AUGMENT(ones, torch.tensor([250, 200], dtype=dtype)), ones)
    with pytest.raises(AudioError, match="0 to 300 frames"):
        AUGMENT(ones, torch.tensor([1.0, 0.6]))
