"""`check_dataset(dataset, collate=...)`."""

import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import padcollate as pc
from tests.check.gallery import Raising
from tests.oracles import fixes, loading_error

pytestmark = pytest.mark.filterwarnings("error:In ")

SHORT = list(range(0, 500, 16))
CLIPS = [
    (torch.zeros(1, 4, 400 - index // 2 if index in SHORT else 401), 0) for index in range(500)
]


def refused(report):
    return sorted(
        i for problem in report.problems if problem.kind == "refused" for i in problem.indices
    )


@pytest.mark.parametrize(
    "collate", [pc.Collate("stack"), pc.default_collate], ids=["rules", "drop-in"]
)
def test_the_call_that_an_error_shows_lists_every_short_clip(collate):
    assert pc.check_dataset(CLIPS).ok
    message = loading_error(DataLoader(CLIPS, 8, collate_fn=collate))
    (call,) = re.findall(r"padcollate\.check_dataset\(.*", message)
    report = eval(
        call,
        {**vars(pc), "padcollate": pc, "Stack": pc.Stack, "Collate": pc.Collate, "dataset": CLIPS},
    )
    assert refused(report) == SHORT
    for fix in fixes(report.problems[0].message):
        assert pc.check_dataset(CLIPS, collate=fix).ok


@pytest.mark.parametrize(
    ("collate", "source", "workers"),
    [
        ("stack", list, 2),
        ({0: pc.Stack()}, list, 0),
        (pc.Stack(), iter, 2),
        (default_collate, iter, 0),
        (default_collate, list, 2),
    ],
)
def test_it_takes_what_make_loader_takes(collate, source, workers):
    report = pc.check_dataset(source(CLIPS[:99]), collate=collate, num_workers=workers, limit=70)
    assert refused(report) == [index for index in SHORT if index < 70]


def test_a_stream_is_checked_past_the_samples_that_are_held():
    assert refused(pc.check_dataset(iter(CLIPS), collate="stack")) == SHORT


def test_the_majority_is_usual_wherever_it_stands():
    samples = [torch.ones(3 if index < 490 else 4) for index in range(1000)]
    assert refused(pc.check_dataset(samples, collate="stack")) == list(range(490))


def test_what_the_collate_takes_is_no_problem_and_nan_still_is():
    samples = [{"x": torch.ones(5), "y": 1} for _ in range(50)]
    samples[3], samples[4]["x"] = {"x": torch.ones(4).double()}, torch.full((5,), torch.nan)
    rules = {"x": pc.Pad(dtype="float32"), "y": pc.Maybe()}
    report = pc.check_dataset(samples, collate=rules)
    assert [(problem.kind, problem.indices) for problem in report.problems] == [("nonfinite", [4])]
    assert report.collate()([samples[3]])["y"].present.tolist() == [False]


def test_refusals_that_depend_on_values_or_on_the_rule_alone_are_found():
    rows = [[1] * 9] * 20 + [[300], [1], [1] * 5]
    assert refused(pc.check_dataset(rows, collate=pc.Pad(dtype="uint8"))) == [20]
    assert refused(pc.check_dataset(rows, collate=pc.Pad(size=4))) == [*range(20), 22]


def test_an_odd_value_of_a_rare_field_and_an_odd_item_are_found():
    samples = [{"views": [torch.ones(2)] * (index % 3)} for index in range(300)]
    for index in (7, 150, 151, 299):
        samples[index]["mask"] = np.ones(3 if index == 7 else 4)
    samples[20]["views"] = [torch.ones(2), torch.ones(3)]
    report = pc.check_dataset(
        samples, collate={"views": pc.Each("stack"), "mask": pc.Maybe("stack")}
    )
    assert {problem.field: problem.indices for problem in report.problems} == {
        "mask": [7],
        "views": [20],
    }


def test_whether_a_batch_fits_its_rows_is_left_to_the_sampler():
    rows = [[1] * 7] * 9 + [[1] * 9]
    assert refused(pc.check_dataset(rows, collate=pc.PackRows(8, rows=1))) == [9]


def test_a_function_that_changes_its_samples_does_not_spoil_the_check():
    def popping(samples):
        return torch.stack([sample.pop("x") for sample in samples])

    samples = [{"x": torch.ones(2 if index == 4 else 3)} for index in range(9)]
    report = pc.check_dataset(samples, collate=popping)
    assert (refused(report), report.collate()) == ([4], popping)
    assert "RuntimeError" in str(report)


def test_samples_that_cannot_be_read_are_still_reported():
    (problem,) = pc.check_dataset(Raising(), collate="stack").problems
    assert (problem.kind, problem.indices) == ("exception", [4, 61])
    assert pc.check_dataset([], collate="stack").problems[0].kind == "empty"


def in_dicts(values):
    return [{"x": value} for value in values]


@pytest.mark.parametrize(
    ("rule", "values"),
    [
        (pc.Maybe(), [None] * 5 + [1] * 30 + [1.5] * 3),
        (pc.Each("stack"), [[[1, 2]]] * 30 + [[[1.5, 2]], []]),
        (pc.Pad(none="empty"), [[1.0], None, None]),
        (pc.Each({(): pc.Pad(dim=0)}), [[[(0, 1), (2, 3)], [(4, 5)]]] * 3),
        (pc.Each(), [[{"a": []}]] * 30 + [[{"a": ["w"]}], []]),
    ],
)
def test_the_collate_that_comes_back_takes_rare_values_too(rule, values):
    samples = in_dicts(values)
    report = pc.check_dataset(samples, collate={"x": rule})
    assert report.ok
    for batch in (samples, *([sample] for sample in samples)):
        assert len(report.collate()(batch)["x"].unbind()) == len(batch)


def test_rare_values_that_clash_only_with_one_another_are_found():
    samples = in_dicts([[1]] * 10 + [[2**24 + 1]] + [[0.5]] * 2)
    assert refused(pc.check_dataset(samples, collate="stack")) == [10]


def test_empty_lists_do_not_make_the_first_sample_usual():
    samples = in_dicts([[[1.0, 2.0]]] + [[[1.0, 2.0, 3.0]]] * 200 + [[]] * 300)
    assert refused(pc.check_dataset(samples, collate={"x": pc.Each("stack")})) == [0]


def test_a_missing_label_is_found_though_both_fields_are_padded():
    dataset = [{"boxes": torch.ones(n % 7 + 1, 4), "labels": [1] * (n % 7 + 1)} for n in range(66)]
    dataset[19]["labels"].pop()
    (problem,) = pc.check_dataset(dataset, collate=pc.Pad(dim=0)).problems
    assert (problem.kind, problem.indices) == ("length", [19])


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_frame_labels_are_compared_with_the_features_that_the_collate_makes(is_wrapped):
    transform = pc.audio.LogMel(8000, n_fft=256, hop_length=80, n_mels=20)
    clips = [torch.zeros(20_000 + 400 * index) for index in range(40)]
    samples = [{"audio": x, "frames": [1] * transform.num_frames(len(x))} for x in clips]
    collate = pc.Collate({"audio": pc.audio.PadFeatures(transform), "frames": "pad"})
    given = (lambda batch: collate(batch)) if is_wrapped else collate
    assert pc.check_dataset(samples, collate=given).ok
    del samples[17]["frames"][-200:]
    (problem,) = pc.check_dataset(samples, collate=given).problems
    assert (problem.kind, problem.field, problem.indices) == ("length", "frames", [17])
