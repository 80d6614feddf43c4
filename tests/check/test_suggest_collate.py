"""The `Collate` that a report gives, and those that its problems offer."""

import collections
import dataclasses
import enum
import warnings

import attrs
import numpy as np
import PIL.Image
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import padcollate as pc
from padcollate import testing
from tests.oracles import fixes, paste, plain

pytestmark = pytest.mark.filterwarnings("error:In ", "ignore:Generating overly large repr")

Pair = collections.namedtuple("Pair", "a b")
Plain = dataclasses.make_dataclass("Plain", ["a"])
Slotted = attrs.make_class("Slotted", ["a"], slots=True)
Key = enum.Enum("Key", "A")


NUMBERS = st.sampled_from([0, 1, 2**24 + 1, 2**53 + 1, 2**63])
ROWS = st.lists(st.integers(0, 9), max_size=4)
SHAPES = st.sampled_from([(), (2,), (None,), (None, 2), (2, None), (None, None)])
LEAVES = st.sampled_from(
    [
        NUMBERS,
        st.just(0.5),
        st.just(np.float32(1)),
        st.just(np.longdouble(1)),
        st.booleans(),
        st.just("a"),
        st.none(),
        st.just([]),
        st.just(()),
        ROWS,
        ROWS.map(tuple),
        st.lists(NUMBERS | st.just(0.5), max_size=2),
        st.lists(st.just(np.float64(0.1)), max_size=2),
        st.lists(st.just("a"), max_size=2),
        st.just(np.array(["a"])),
        st.just(np.array([1, None])),
        st.just(np.ma.array([1])),
        st.just(range(2)),
        st.just({1}),
        st.sampled_from([torch.Size([1, 2]), (1, 2)]),
        st.just(torch.ones(2).to_sparse()),
        st.just(scipy.sparse.identity(2, format="csr")),
        st.just(PIL.Image.new("L", (2, 2))),
    ]
) | st.builds(testing.arrays, SHAPES, max_length=st.just(4))
KEYS = st.sampled_from(["a", "b", "a.b", "", 0, Key.A])
KINDS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(st.one_of, inner, inner),
        inner.map(lambda kind: st.lists(kind, max_size=3)),
        st.dictionaries(KEYS, inner, max_size=3).map(st.fixed_dictionaries),
        st.builds(st.builds, st.sampled_from([Pair, lambda *p: p, lambda *p: [*p]]), inner, inner),
        st.builds(st.builds, st.sampled_from([Plain, Slotted]), inner),
    ),
    max_leaves=4,
)


@settings(max_examples=3 * settings().max_examples)
@given(KINDS.flatmap(lambda kind: st.lists(kind, min_size=1, max_size=6)), st.booleans())
def test_a_clean_reports_collate_works_on_every_sample(samples, nested):
    warnings.filterwarnings("ignore", ".*gives a dict where")
    report = pc.check_dataset(samples)
    assert str(report)
    if report.ok:
        collate = paste(repr(report.collate(nested=nested)), Key=Key)
        for batch in (samples, samples[::-1], *([sample] for sample in samples)):
            assert collate(batch) is not None


def documents(count=40):
    return [
        {"text": [[7] * (1 + n % 3) for n in range(index % 5)], "id": index}
        for index in range(count)
    ]


def test_lists_are_kept_unless_each_is_asked_for():
    report = pc.check_dataset(documents())
    each = pc.Collate({"text": pc.Each(pc.Pad(shape=(None,), dtype="int64"))})
    assert (report.collate(), report.collate(nested=True)) == (pc.Collate({"text": "keep"}), each)
    assert report.ok
    assert repr(each) in str(report)


def test_items_of_one_size_are_stacked():
    samples = [{"x": [{"vector": torch.ones(3), "span": (0, 1)}] * (n % 3)} for n in range(9)]
    values = pc.check_dataset(samples).collate(nested=True)(samples)["x"].values
    assert (values["vector"].shape, values["span"].shape) == ((9, 3), (9, 2))


def test_items_that_no_rule_takes_are_kept():
    samples = [{"x": [[np.longdouble(1)] * count]} for count in (1, 2)]
    batch = pc.check_dataset(samples).collate(nested=True)(samples)
    assert batch["x"].unbind() == [sample["x"] for sample in samples]


def test_faults_inside_items_are_found():
    samples = [{"views": [{"image": torch.ones(3, 20)} for _ in range(2)]} for _ in range(50)]
    samples[4]["views"][1]["image"] = torch.full((3, 20), torch.nan)
    samples[9]["views"][0]["image"] = torch.ones(3, 20).double()
    problems = pc.check_dataset(samples).problems
    assert {(p.kind, p.field, *p.indices) for p in problems} == {
        ("nonfinite", "views", 4),
        ("dtype", "views", 9),
    }
    assert "field 'image' in an item of field 'views'" in problems[0].message


@pytest.mark.parametrize("absent", [{}, {"y": None}])
@pytest.mark.parametrize("share", [3, 1.2])
@pytest.mark.parametrize("value", [1, "a", torch.ones(2, 2), {"boxes": [[1.0, 2.0]], "name": "a"}])
def test_none_and_missing_keys_are_offered_maybe(absent, share, value):
    samples = [
        {"x": 1, **(absent if index % 6 < 6 / share else {"y": value})} for index in range(60)
    ]
    (problem,) = pc.check_dataset(samples).problems
    fix = fixes(problem.message)[0]
    assert pc.check_dataset(samples, collate=fix).ok
    for batch in (samples, samples[:1]):
        assert plain(fix(batch)["y"].unbind()) == plain([sample.get("y") for sample in batch])


def tagged(index):
    count = 2 + index % 7
    return {"input_ids": [1] * count, "labels": torch.ones(count), "words": ["a"] * count}


@pytest.mark.parametrize(
    ("field", "value"), [("labels", torch.ones(2)), ("words", []), ("input_ids", [1])]
)
def test_a_sample_whose_fields_do_not_line_up_is_named(field, value):
    samples = [tagged(index) for index in range(100)]
    samples[43][field] = value
    (problem,) = pc.check_dataset(samples).problems
    assert (problem.kind, problem.field, problem.indices) == ("length", field, [43])
    assert f"length {len(value)}, against 3" in problem.message


def test_boxes_and_labels_of_different_counts_are_named():
    samples = [
        {"boxes": torch.ones(i % 4, 4), "labels": np.ones(i % 4 + (i == 8))} for i in range(99)
    ]
    assert [problem.indices for problem in pc.check_dataset(samples).problems] == [[8]]


def test_lengths_that_agree_only_by_chance_or_by_a_cap_are_no_problem():
    random = np.random.default_rng(0)
    capped = [
        {key: [1] * min(64, random.integers(60, 260)) for key in ("source", "target")}
        for _ in range(2000)
    ]
    assert [p.kind for p in pc.check_dataset(capped).problems if p.kind == "length"] == []
    free = [{key: [1] * random.integers(1, 4) for key in "abc"} for _ in range(300)]
    assert pc.check_dataset(free).ok


def test_one_grey_image_among_colour_ones_is_named():
    images = [PIL.Image.new("L" if index == 5 else "RGB", (9 + index, 9)) for index in range(30)]
    (problem,) = pc.check_dataset([(image, 0) for image in images]).problems
    assert (problem.indices, "PIL image (L)" in problem.message) == ([5], True)


def test_hundreds_of_faulty_fields_cost_a_line_each(monkeypatch):
    made = []
    monkeypatch.setattr(pc.Collate, "__repr__", lambda self: made.append(1) or "Collate()")
    samples = [
        {f"short{k}": torch.ones(4 if index == 3 else 5) for k in range(400)} for index in range(30)
    ]
    report = pc.check_dataset(samples)
    assert (len(report.problems), made) == (400, [])
    assert max(len(problem.message) for problem in report.problems) < 400
    assert len(str(report).splitlines()) <= 30


def test_a_literal_key_with_a_dot_inside_items_is_told_from_a_nested_one():
    samples = [{"x": [{"a.b": 1, "a": {"b": 2}}]}] * 5
    values = pc.check_dataset(samples).collate(nested=True)(samples[:1])["x"].values
    assert plain(values) == {"a.b": [1], "a": {"b": [2]}}


def test_a_grey_image_in_a_list_and_words_in_an_array_are_checked_too():
    samples = [
        {"views": [PIL.Image.new("RGB", (2, 2))], "words": np.array(["a"] * n), "tags": [0] * n}
        for n in range(1, 60)
    ]
    samples[4]["views"], samples[9]["tags"] = [PIL.Image.new("L", (2, 2))], [0]
    assert [problem.indices for problem in pc.check_dataset(samples).problems] == [[4], [9]]


class Strict(dict):
    def __setitem__(self, key, value):
        assert not torch.is_tensor(value) or value.dtype == torch.int64
        super().__setitem__(key, value)


def test_a_container_that_validates_and_a_list_of_unlike_things_raise_no_alarm():
    rest = {"pair": [torch.ones(2, 3), torch.ones(2)], "notes": [{"score": float("nan")}]}
    report = pc.check_dataset([Strict(ids=torch.arange(n), **rest) for n in range(30)])
    assert report.ok
    assert report.collate() == pc.Collate({"ids": "pad", "pair": "keep", "notes": "keep"})


def test_a_rare_length_among_the_python_lists_inside_items_is_no_problem():
    samples = [{"spans": [{"at": [0, 1, 2] if n == 5 else [0, 1]}]} for n in range(50)]
    assert pc.check_dataset(samples).ok


def test_documents_that_mostly_have_one_sentence_are_no_problem():
    samples = [{"s": [[1] * (3 + i % 5)] + [[1, 2]] * (i % 4 == 0)} for i in range(100)]
    report = pc.check_dataset(samples)
    assert report.ok
    assert plain(report.collate(nested=True)(samples)["s"].unbind()) == [s["s"] for s in samples]
