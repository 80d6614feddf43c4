"""examples/orb_matching.py and examples/embed_texts.py, run as a user would."""

import re
import sys

import cv2
import numpy as np
import pytest
import sentence_transformers
import torch

import padcollate as pc
from examples import embed_texts, orb_matching
from tests.photographs import photograph
from tests.processes import ROOT, python

MATCHING = ROOT / "examples" / "orb_matching.py"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run an example in this process, which has made the slow imports already."""

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example.__file__, *map(str, arguments)])
        example.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture(scope="module")
def encode():
    return sentence_transformers.SentenceTransformer(embed_texts.MODEL, device="cpu").encode


def accuracies(output):
    return [float(percent) for percent in re.findall(r"([\d.]+)% right", output)]


def test_the_matcher_beats_hamming_with_no_arguments(tmp_path):
    hamming, trained = accuracies(python(MATCHING, cwd=tmp_path).stdout)
    assert 60 < hamming < trained - 2
    picture = cv2.imread(str(tmp_path / "orb-out" / "matches.png")).astype(int)
    is_green = picture[..., 1] - picture[..., 0] > 100
    assert is_green.mean() > 0.01


def test_a_second_run_on_an_untidy_folder_computes_no_features(tmp_path):
    (folder := tmp_path / "my photographs").mkdir()
    (folder / "thumbnails").mkdir()
    for name in ("camera", "coins", "blank"):
        cv2.imwrite(str(folder / f"{name}.png"), photograph(name))
    cv2.imwrite(str(folder / "huge.JPG"), cv2.resize(photograph("coffee"), (6000, 4000)))
    cv2.imwrite(str(folder / "thin.png"), np.zeros((1, 3000), np.uint8))
    (folder / "cut.png").write_bytes((folder / "camera.png").read_bytes()[:100])
    (folder / "coins2.png").write_bytes((folder / "coins.png").read_bytes())
    (folder / "notes.txt").write_text("not an image")
    # Every process imports this as it starts, and then writes down each use of the detector.
    (tmp_path / "sitecustomize.py").write_text(
        "import cv2\n"
        "def create(original=cv2.ORB_create, **options):\n"
        "    open('detected', 'a').close()\n"
        "    return original(**options)\n"
        "cv2.ORB_create = create\n"
    )

    first = python(MATCHING, folder, cwd=tmp_path, path=str(tmp_path)).stdout
    assert dict(re.findall("Left out '(.*?)': it (.*)", first)) == {
        **dict.fromkeys(["blank.png", "thin.png"], "has no keypoints to match"),
        **dict.fromkeys(["cut.png", "notes.txt", "thumbnails"], "cannot be read as an image"),
        "coins2.png": "is a copy of 'coins.png'",
    }
    assert "3 of 9 files" in first
    assert min(accuracies(first)) > 50
    assert (tmp_path / "detected").exists()
    (tmp_path / "detected").unlink()
    assert python(MATCHING, folder, cwd=tmp_path, path=str(tmp_path)).stdout == first
    assert not (tmp_path / "detected").exists()


def test_cached_features_follow_the_photograph_and_the_options(tmp_path, monkeypatch):
    monkeypatch.setattr(orb_matching, "OUT", tmp_path)
    path = tmp_path / "photograph.png"
    changes = [("brick", 500, 2), ("camera", 500, 2), ("camera", 90, 2), ("camera", 90, 1)]
    for name, count, copies in changes:
        image = photograph(name)
        cv2.imwrite(str(path), image)
        monkeypatch.setattr(orb_matching, "COPIES", copies)
        orb = pc.vision.OrbFeatures(count)
        monkeypatch.setattr(orb_matching, "ORB", orb)
        pairs, _ = torch.load(orb_matching.cache_pairs(path))
        assert len(pairs) == copies
        assert torch.equal(pairs[0][0]["descriptors"], orb(image)["descriptors"])


def test_padding_changes_no_score_and_hamming_is_opencvs():
    orb = pc.vision.OrbFeatures(details=True)
    views = [orb(photograph(name)) for name in ("moon", "camera", "page")]
    pairs = [(views[0], views[1]), (views[1], views[2]), (views[2], views[0])]
    pad, weights = pc.Pad(dim=0), torch.tensor([0.3, 0.2, 5])
    hamming = orb_matching.scores(*pad(pairs), torch.tensor([0, 1, 0]))
    for pair, scores, looks in zip(pairs, orb_matching.scores(*pad(pairs), weights), hamming):
        (alone,) = orb_matching.scores(*pad([pair]), weights)
        torch.testing.assert_close(scores[: alone.shape[0], : alone.shape[1]], alone)
        nearest = cv2.BFMatcher(cv2.NORM_HAMMING).match(*[v["descriptors"].numpy() for v in pair])
        assert (-looks[: len(alone)].amax(1)).tolist() == [match.distance for match in nearest]


def test_embedding_runs_with_no_arguments(run, encode):
    assert "kitten" in run(embed_texts)
    saved = np.load("embed-out/embeddings.npy")
    np.testing.assert_allclose(saved, encode(embed_texts.LINES), atol=1e-5)


def test_row_i_is_what_encode_gives_for_line_i(run, encode, tmp_path):
    lines = ["Où est la gare ? 🙂", "", "far too long " * 200, "  ", "page\fbreak\u2028here"]
    lines += [f"{number} " + "and so on " * (number * 7 % 11) for number in range(12)]
    for ending in ("", "\r\n"):
        (tmp_path / "texts.txt").write_bytes(("\r\n".join(lines) + ending).encode("utf-8-sig"))
        assert embed_texts.read_lines(tmp_path / "texts.txt") == lines
    run(embed_texts, "texts.txt", "--out=mine.npy", "--budget=300")
    np.testing.assert_allclose(np.load("mine.npy"), encode(lines), atol=1e-5)


@pytest.mark.parametrize(("content", "message"), [(b"", "is empty"), (b"caf\xe9", "as UTF-8")])
def test_a_file_with_no_text_to_embed_is_named(content, message, run, tmp_path):
    (tmp_path / "texts.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=f"texts.txt {message}"):
        run(embed_texts, "texts.txt")
