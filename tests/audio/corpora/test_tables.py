"""`AudioFiles` of a `datasets` table."""

import pickle
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

import padcollate as pc
from padcollate.audio import AudioError, AudioFiles
from tests.audio.recordings import assert_audio, offers, record

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cell(name, frames=1600, path=None):
    """A cell of bytes, whose file is gone, and its samples."""
    audio, data = record(name, frames), Path(name).read_bytes()
    Path(name).unlink()
    return {"bytes": data, "path": path}, audio


def table_of(rate=None, **columns):
    table = datasets.Dataset.from_dict(columns)
    for name, values in columns.items():
        if any(isinstance(value, dict) for value in values):
            table = table.cast_column(name, datasets.Audio(rate))
    return table


@pytest.mark.parametrize("form", [None, "torch"])
def test_bytes_and_paths_are_read_in_the_tables_order_with_their_labels(form):
    (first, a), (second, b) = cell("a.flac", 900, "a.flac"), cell("b.wav", 1000)
    c, third = record("c.wav", 1100), {"bytes": None, "path": "c.wav"}
    table = table_of(audio=[first, second, third], path=list("xyz"), ids=[[1], [2, 3], []])
    clips = AudioFiles(table.select([2, 0, 1]).with_format(form))
    assert_audio(clips, [c, a, b])
    assert (clips.lengths.tolist(), clips.sample_rate) == ([1100, 900, 1000], 8000)
    assert clips.column("path") == ["c.wav", "a.flac", "row 2"]
    assert clips.column("manifest_path") == list("zxy")
    picked = clips.select([2, 0])
    assert picked.column("ids") == [item["ids"] for item in picked] == [[2, 3], []]


def test_a_saved_table_stays_on_disk_for_workers_and_takes_views():
    cells, audio = zip(*(cell(f"{n}.flac", 40_000) for n in range(4)))
    table_of(audio=list(cells), text=list("abcd")).save_to_disk("table")
    clips = AudioFiles(datasets.load_from_disk("table"), mono=True)
    assert len(pickle.dumps(clips)) < 20_000
    windows = pickle.loads(pickle.dumps(clips.windows(2)))
    loader = pc.make_loader(windows, batch_size=5, num_workers=1)
    merged = windows.merge([clip for batch in loader for clip in batch["audio"].unbind()])
    np.testing.assert_array_equal(torch.stack(merged), np.concatenate(audio))
    assert windows.column("text") == list("aaabbbcccddd")


def test_the_rate_of_the_column_is_followed_unless_another_is_given():
    table = table_of(16_000, audio=[cell("a.wav")[0]])
    assert AudioFiles(table)[0]["audio"].shape == (1, 3200)
    assert AudioFiles(table, sample_rate=4000).lengths.tolist() == [800]


def test_a_column_that_asks_for_one_channel_needs_mono():
    record("a.wav", channels=2)
    table = table_of(audio=["a.wav"]).cast_column("audio", datasets.Audio(num_channels=1))
    with pytest.raises(AudioError, match="asks for one channel") as caught:
        AudioFiles(table)
    assert AudioFiles(table, **offers(caught.value)[0])[0]["audio"].shape == (1600,)


def test_a_column_of_plain_bytes_or_paths_serves_and_segments_are_cut():
    content, audio = cell("a.wav")
    table = table_of(wav=[content["bytes"]], start=[0.05], end=[0.1])
    with pytest.raises(AudioError, match="seems to list segments"):
        AudioFiles(table)
    assert_audio(AudioFiles(table, segment=("start", "end")), [audio[:, 400:800]])
    audio = record("wavs/b.wav")
    assert_audio(AudioFiles(table_of(file=["b.wav"]), root="wavs"), [audio])
    assert_audio(AudioFiles(table_of(id=["b"]), path="wavs/{id}.wav"), [audio])


def test_several_audio_columns_must_be_chosen_between():
    (mix, a), (clean, b) = cell("a.wav"), cell("b.wav")
    table = table_of(mix=[mix], clean=[clean])
    with pytest.raises(AudioError, match="audio columns 'mix', 'clean'") as caught:
        AudioFiles(table)
    one, both = (AudioFiles(table, **options) for options in offers(caught.value))
    assert_audio(one, [a])
    assert one[0]["clean"] == clean
    assert_audio(both, [np.concatenate([a, b])])


def test_a_row_with_no_audio_or_damaged_bytes_is_named():
    good, audio = cell("a.wav")
    cut = {"bytes": good["bytes"][:1000], "path": None}
    table = table_of(audio=[good, None, cut, {"bytes": None, "path": None}], n=[0, 1, 2, 3])
    message = r"(?s)row 1 of the table.*neither bytes.*row 2 of the table.*cut short.*row 3"
    with pytest.raises(AudioError, match=message):
        AudioFiles(table)
    with pytest.warns(UserWarning, match="3 of 4 files"):
        clips = AudioFiles(table, unreadable="skip")
    assert_audio(clips, [audio])
    assert clips.column("n") == [0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table.with_transform(dict), {}, "has a transform"),
        (lambda table: table.to_iterable_dataset(), {}, "streaming table"),
        (lambda table: datasets.DatasetDict(train=table), {}, "For one split"),
        (lambda table: table.remove_columns("audio"), {}, "no Audio column"),
        (lambda table: table, {"path": "sound"}, "'sound'.*'audio', 'n'"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(change, options, message):
    with pytest.raises(AudioError, match=message):
        AudioFiles(change(table_of(audio=[cell("a.wav")[0]], n=[1])), **options)
