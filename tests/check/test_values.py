"""Each field's range of values, and the note about samples far outside it."""

import json

import pytest
import torch

import padcollate as pc
from tests.photographs import NAMES, photograph


def notes(dataset, **options):
    report = pc.check_dataset(dataset, progress=False, **options)
    return {note["field"]: note["indices"] for note in report.to_dict()["notes"]}


@pytest.mark.parametrize("options", [{}, {"collate": "stack"}, {"num_workers": 2}], ids=str)
def test_an_unscaled_image_and_a_stray_class_are_noted_and_leave_ok_alone(options):
    dataset = [{"image": torch.rand(3, 8, 8), "label": index % 10} for index in range(66)]
    dataset[17]["image"] = (dataset[17]["image"] * 255).ceil()
    dataset[40]["label"] = 1000
    report = pc.check_dataset(dataset, progress=False, **options)
    summary = json.loads(json.dumps(report.to_dict()))
    assert report.ok
    assert {n["field"]: n["indices"] for n in summary["notes"]} == {"image": [17], "label": [40]}
    assert summary["fields"][1]["range"] == [0, 1000]
    for shown in (str(report), report._repr_html_()):
        assert all(words in shown for words in ("0..1000", "index 17", "index 40"))


def test_values_far_below_the_others_are_noted():
    dataset = [{"depth": torch.rand(4) + 1} for _ in range(50)]
    dataset[3]["depth"][1] = -9999
    assert notes(dataset) == {"depth": [3]}


def test_the_range_leaves_out_what_is_not_finite():
    dataset = [{"x": [1.0, 2.5]}, {"x": [float("nan"), float("inf")]}]
    assert pc.check_dataset(dataset).to_dict()["fields"][0]["range"] == [1, 2.5]


def test_speech_has_no_note(data):
    assert notes(pc.audio.AudioFiles(data / "fsdd")) == {}


def test_orb_features_have_no_note():
    orb = pc.vision.OrbFeatures(details=True)
    images = [photograph(name) for name in NAMES]
    assert notes([orb(image[cut:, cut:]) for image in images for cut in (0, 40, 90)]) == {}


def test_rare_tokens_ignored_labels_and_rare_classes_have_no_note():
    dataset = [
        {"input_ids": [5, 9, 30], "words": [7, 900], "labels": [0, 1], "fraud": 0}
        for _ in range(99)
    ]
    dataset[8] = {"input_ids": [5, 50256], "words": [150_000], "labels": [-100, 1], "fraud": 1}
    assert notes(dataset) == {}
