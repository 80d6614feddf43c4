import base64
import collections
import io
import json
import re
import sys
import weakref

import pytest
import torch
from rich.console import Console
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import padcollate as pc
from tests.check import gallery
from tests.check.gallery import BROKEN, CLEAN, spoiled
from tests.oracles import fixes, paste
from tests.photographs import OrbPairs


def found(report):
    return [(problem.kind, problem.field, problem.indices) for problem in report.problems]


@pytest.mark.parametrize(
    ("name", "workers"),
    [*[(name, 0) for name in BROKEN], ("one stereo", 2), ("exception", 2), ("none in a list", 2)],
)
def test_each_fault_is_found_with_its_indices(name, workers):
    dataset, *wanted = BROKEN[name]
    report = pc.check_dataset(dataset, num_workers=workers)
    assert found(report) == [tuple(wanted)]
    assert not report.ok
    assert f"index {wanted[2][0]}" in report.problems[0].message in str(report)
    assert (
        json.loads(json.dumps(report.to_dict(), allow_nan=False))["problems"][0]["indices"]
        == wanted[2]
    )


def assert_clean_and_fitted(dataset):
    report = pc.check_dataset(dataset)
    assert report.ok, report
    collate = paste(repr(report.collate()))
    assert repr(collate) in str(report)
    for size in (1, 7):
        assert len(list(DataLoader(dataset, size, collate_fn=collate))) == -(-len(dataset) // size)
    return report


@pytest.mark.parametrize("name", CLEAN)
def test_natural_variation_is_no_problem_and_the_offered_collate_fits(name):
    assert_clean_and_fitted(CLEAN[name])


def test_real_recordings_and_photographs_raise_no_alarm(data):
    files = pc.audio.AudioFiles(data / "fsdd")
    assert assert_clean_and_fitted(files).lengths("audio").tolist() == files.lengths.tolist()
    pairs = [OrbPairs()[index] for index in range(10)]
    assert_clean_and_fitted(pairs)
    # Nearly all at the cap of 500 keypoints, and one blank.
    assert_clean_and_fitted([pairs[1]] * 50 + [pairs[9]])


@pytest.mark.parametrize(
    "name", ["one stereo", "a third stereo", "short clip", "other mel count", "transposed"]
)
def test_the_offered_collate_never_pads_a_problem_away(name):
    dataset, _, _, indices = BROKEN[name]
    collate = pc.check_dataset(dataset).collate()
    assert collate([sample for i, sample in enumerate(dataset) if i not in indices])
    for batch in (dataset, [dataset[indices[0]]]):
        with pytest.raises(pc.ShapeMismatchError):
            collate(batch)


def test_padding_is_offered_for_a_short_clip_and_not_for_stereo():
    (problem,) = pc.check_dataset(BROKEN["short clip"][0]).problems
    assert fixes(problem.message) == [
        pc.Collate({0: pc.Pad(dim=-1)}),
        pc.Collate({0: pc.Pad(dim=-1, size=501, return_lengths=False)}),
    ]
    (problem,) = pc.check_dataset(BROKEN["one stereo"][0]).problems
    assert "Pad(" not in problem.message
    assert problem.files == ["9.wav"]


def test_lists_of_words_stay_lists_in_a_batch_of_only_empty_ones():
    assert pc.check_dataset(CLEAN["boxes"]).collate()(CLEAN["boxes"][:1])["names"] == [[]]


def test_the_figures_match_real_batches():
    dataset = spoiled(gallery.mono, {}, 320)
    report = pc.check_dataset(dataset, batch_size=16)
    summary = report.to_dict()
    audio = summary["fields"][0]
    assert (audio["field"], audio["dtype"], audio["varying_axes"]) == ("audio", "float32", [1])
    assert audio["axes"] == [[1, 1], [100, 2333]]
    for name, lengths in (("random", None), ("bucketed", report.lengths())):
        batches = list(
            pc.make_loader(dataset, report.collate(), batch_size=16, shuffle=True, lengths=lengths)
        )
        real = torch.cat([batch["audio"].mask().flatten() for batch in batches])
        assert audio["padding"][name] == pytest.approx(1 - real.float().mean().item(), abs=0.02)
    assert summary["largest_batch_bytes"] == 16 * (2333 * 4 + 8)
    assert summary["audio"] == {
        "sample_rates": {"8000": 320},
        "channels": {"1": 320},
        "unreadable": 0,
    }
    with pytest.raises(pc.CollateError, match="array fields are: 'audio'"):
        report.lengths("path")


def test_too_little_shared_memory_is_pointed_out(monkeypatch):
    monkeypatch.setattr("padcollate.check.report.free_shared_bytes", lambda: 10**6)
    assert "enlarge /dev/shm" in str(pc.check_dataset(spoiled(gallery.clip, {})))


def test_each_sample_is_read_once_and_not_kept():
    reads, alive = collections.Counter(), weakref.WeakSet()

    class Counting:
        def __len__(self):
            return 50

        def __getitem__(self, index):
            reads[index] += 1
            alive.add(tensor := torch.zeros(3))
            return tensor

    report = pc.check_dataset(Counting(), limit=20)
    assert (report.to_dict()["samples"], reads, len(alive)) == (20, dict.fromkeys(range(20), 1), 0)


class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(spoiled(gallery.clip, {170: None}, 201))


class Split(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        assert info is None or info.dataset is self
        return iter(
            list(Unsplit())[slice(info.id, None, info.num_workers) if info else slice(None)]
        )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", [Unsplit(), Split()])
def test_a_stream_is_read_once(stream, workers):
    report = pc.check_dataset(stream, num_workers=workers)
    assert (found(report), report.to_dict()["samples"]) == ([("none", None, [170])], 201)


def test_a_stream_that_dies_says_that_the_rest_is_unread():
    report = pc.check_dataset([1 / (2 - index)] for index in range(9))
    assert found(report) == [("exception", None, [2])]
    assert "later samples were not read" in str(report)


def test_no_samples_is_a_problem_and_a_path_is_no_dataset():
    assert found(pc.check_dataset([])) == [("empty", None, [])]
    with pytest.raises(TypeError, match="AudioFiles"):
        pc.check_dataset("clips/")


def test_a_report_stays_on_one_screen():
    def sample(index):
        return {f"field{k}": torch.full((3,), torch.nan) if index % 2 else None for k in range(60)}

    for dataset in ([sample(i) for i in range(30)], [{i: 1} for i in range(1500)]):
        report = pc.check_dataset(dataset)
        assert len(str(report).splitlines()) <= 30
        assert len(report._repr_html_()) < 9000


def test_names_and_paths_stay_text():
    name, path = "[bold]<b>$\\x$", "<script>[/red]\x1b[2J.wav"
    report = pc.check_dataset([{name: [1] * (9 if i else 8), "path": path} for i in range(9)])
    page = report._repr_html_()
    assert "<b>" not in page
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    console = Console(file=io.StringIO(), width=200)
    console.print(report)
    assert name in console.file.getvalue()
    assert "<script>[/red]\\x1b[2J.wav" in console.file.getvalue()
    assert report.plot()._repr_png_().startswith(b"\x89PNG")


def test_the_plot_marks_the_odd_sample_and_shows_both_paddings():
    spread, random, bucketed = pc.check_dataset(BROKEN["short clip"][0]).plot().axes
    assert spread.lines[1].get_xydata().tolist() == [[61, 498]]
    assert (random.get_title(), bucketed.get_title()) == (
        "Random: 0.0% padding",
        "Bucketed: 0.0% padding",
    )


def test_the_plot_shows_four_frames_in_four_hundred_and_the_page_includes_it():
    report = pc.check_dataset([torch.zeros(8, 397 if index == 61 else 401) for index in range(99)])
    spread = report.plot().axes[0]
    low, high = spread.get_ylim()
    assert low < 397 < 401 < high < low + 8
    assert [text.get_text() for text in spread.texts] == ["index 61: 397"]
    (picture,) = re.findall(r'src="data:image/png;base64,([^"]+)"', report._repr_html_())
    assert base64.b64decode(picture).startswith(b"\x89PNG")


def test_the_page_needs_no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "<img" not in pc.check_dataset([[1], [1, 2]])._repr_html_()


def test_wide_and_tall_images_give_rows_of_sizes_that_keep_a_budget():
    images = [
        torch.empty(1, *[(100, 400), (400, 100)][n % 2], dtype=torch.uint8) for n in range(128)
    ]
    report = pc.check_dataset(images)
    assert report.lengths().tolist() == [list(image.shape[1:]) for image in images]
    assert pc.check_dataset([[1], [2, 3]]).lengths(per_axis=True).tolist() == [[1], [2]]
    for batch in pc.BucketBatchSampler(report.lengths(), budget=160_000):
        assert pc.Pad(dim=(1, 2))([images[index] for index in batch]).data.numel() <= 160_000
    assert report.to_dict()["fields"][0]["padding"] == {"random": 0.75, "bucketed": 0}


def test_a_small_batch_gets_no_word_about_shared_memory():
    assert "shared memory" not in str(pc.check_dataset([torch.ones(32)] * 40))


def test_a_sample_of_another_type_has_its_own_length():
    samples = [[1] * (1 + n % 7) for n in range(40)]
    samples[3], samples[9] = torch.ones(500, dtype=torch.int64), torch.ones(9, dtype=torch.int32)
    assert pc.check_dataset(samples).lengths().tolist() == list(map(len, samples))
