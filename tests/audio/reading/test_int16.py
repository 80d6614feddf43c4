"""Recordings that are read as int16, for features that are computed later."""

import warnings

import numpy as np
import pytest
import soundfile
import torch

import padcollate as pc
from padcollate.audio import AudioError, AudioFiles, LogMel

LOG_MEL = LogMel(8000, n_fft=256, hop_length=80, n_mels=40)
PCM = np.array([[-32768, 32767], [1, -1], [12345, 0]] * 200, np.int16)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.aiff"])
@pytest.mark.parametrize("channels", [1, 2])
def test_int16_gives_the_stored_samples(tmp_path, name, channels):
    soundfile.write(tmp_path / name, PCM[:, :channels], 8000, "PCM_16")
    audio = AudioFiles(tmp_path, dtype=torch.int16)[0]["audio"]
    assert (audio.dtype, audio.is_contiguous()) == (torch.int16, True)
    assert audio.tolist() == PCM[:, :channels].T.tolist()
    assert torch.equal(audio / 32768, AudioFiles(tmp_path)[0]["audio"])


@pytest.mark.parametrize(
    ("subtype", "options"),
    [("PCM_24", {}), ("FLOAT", {}), ("PCM_16", {"mono": True}), ("PCM_16", {"sample_rate": 4000})],
)
def test_int16_rounds_any_other_audio_to_the_nearest(tmp_path, subtype, options):
    soundfile.write(tmp_path / "a.wav", torch.rand(800, 2).numpy() - 0.5, 8000, subtype)
    files = AudioFiles(tmp_path, dtype=torch.int16, **options)
    audio, exact = files[0]["audio"], AudioFiles(tmp_path, **options)[0]["audio"]
    assert (audio.dtype, audio.shape[-1]) == (torch.int16, files.lengths[0])
    assert (audio - exact * 32768).abs().max() <= 0.5


def test_int16_warns_once_of_overshoot_and_refuses_another_scale(tmp_path):
    for name, peak in zip("abcde", (1.0, -1.1, 1.2, 30_000, float("nan"))):
        soundfile.write(tmp_path / f"{name}.wav", np.array([peak, 0.5]), 8000, "FLOAT")
    files = AudioFiles(tmp_path, mono=True, dtype=torch.int16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [files[i]["audio"][0] for i in range(3)] == [32767, -32768, 32767]
    assert ["b.wav peaks at 1.1" in str(warning.message) for warning in caught] == [True]
    for index in (3, 4):
        with pytest.raises(AudioError, match=r"[de]\.wav peaks.*float32"):
            files[index]


def test_another_dtype_is_refused(tmp_path):
    with pytest.raises(ValueError, match="dtype must be one of"):
        AudioFiles(tmp_path, dtype=torch.int32)


def test_a_transform_may_crop_int16_but_not_make_floats_of_it(tmp_path):
    soundfile.write(tmp_path / "a.wav", PCM[:, 0], 8000, "PCM_16")

    def read(transform):
        return AudioFiles(tmp_path, dtype=torch.int16, transform=transform)[0]["audio"]

    assert read(lambda clip: clip[:, :2]).tolist() == [[-32768, 1]]
    assert torch.equal(read(LOG_MEL), LOG_MEL(AudioFiles(tmp_path)[0]["audio"]))
    with pytest.raises(AudioError, match="too loud"):
        read(lambda clip: clip * 0.5)
    with pytest.raises(pc.DtypeMismatchError, match="A cast does not scale"):
        pc.Pad()([read(None)[0], torch.zeros(5)])
