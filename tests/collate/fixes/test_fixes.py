"""Every fix that an error offers runs when pasted, and keeps the values."""

import enum
import pathlib
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

import padcollate as pc
from padcollate import testing
from tests.oracles import fixes, paste, plain, refusal

pytestmark = pytest.mark.filterwarnings("ignore:In ", "ignore:Generating overly large repr")

NUMBERS = st.sampled_from([0, 1, -1, 300, 0.5, True, 2**24 + 1, 2**53 + 1, 2**63 + 1, 2**70])
DTYPES = st.sampled_from([torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool])
SHAPES = st.sampled_from([(), (2,), (None,), (None, 2), (2, None), (None, None)])
ARRAYS = st.builds(testing.arrays, SHAPES, dtype=DTYPES, max_length=st.just(3))
LARGE = st.sampled_from(
    [torch.tensor([2**24 + 1]), np.array([2**63 + 1]), torch.tensor([2**53 + 1])]
)
ROWS = st.lists(NUMBERS, max_size=3)
# Strategies for the values of one field.
KINDS = st.recursive(
    ARRAYS | st.sampled_from([NUMBERS, ROWS, LARGE, st.just("a"), st.none()]),
    lambda inner: (
        inner.map(lambda kind: st.lists(kind, max_size=3))
        | st.builds(st.one_of, inner, inner)
        | st.builds(lambda a, b: st.fixed_dictionaries({"a": a}, optional={"b": b}), inner, inner)
    ),
    max_leaves=3,
)
RULES = [
    None,
    pc.Stack(),
    pc.Stack(dtype=torch.int64),
    pc.Pad(),
    pc.Pad(dim=0, value=-1),
    pc.Pad(dim=0, value=0.5),
    pc.Pad(dim=2, dtype=torch.uint8),
    pc.Pad(dim=0, size=2),
    pc.Ragged(),
    pc.PackRows(2, rows=1),
    pc.Each(),
    pc.Each("stack"),
    pc.Maybe(fill=-1),
    pc.Maybe(pc.Pad()),
]


def unbind(batch, count):
    if isinstance(batch, dict):
        columns = {key: unbind(part, count) for key, part in batch.items()}
        return [{key: column[i] for key, column in columns.items()} for i in range(count)]
    if isinstance(batch, PackedSequence):
        return unpack_sequence(batch)
    return batch if isinstance(batch, list) else batch.unbind()


def holds(got, given, *, padded, cut):
    """`got` and `given` are plain values."""
    if isinstance(given, dict):
        extra = [got[key] for key in got.keys() - given.keys()]
        same = all(holds(got[key], given[key], padded=padded, cut=cut) for key in given)
        return same and extra == [None] * len(extra)
    if given is None or given == []:
        return got is None or not np.size(got) or padded
    if not isinstance(given, list) or not isinstance(got, list):
        return got == given or [got] == given  # among ints, a one-element tensor is an int
    fits = len(got) == len(given) or (padded if len(got) > len(given) else cut)
    return fits and all(holds(a, b, padded=padded, cut=cut) for a, b in zip(got, given))


@settings(max_examples=4 * settings().max_examples)
@given(
    st.sampled_from([*RULES, "drop-in"]),
    KINDS.flatmap(lambda k: st.lists(k, min_size=1, max_size=3)),
)
def test_every_offered_fix_runs_and_keeps_the_values(rule, values):
    samples = [{"x": value} for value in values]
    named = {} if rule in (None, "drop-in") else {"x": rule}
    collate = pc.default_collate if rule == "drop-in" else pc.Collate(named, default="auto")
    try:
        collate(samples)
        return
    except pc.CollateError as error:
        message = str(error)
    assert len(message.splitlines()) <= 16
    for code in re.findall(r":  +(Collate\(.*\))$", message, re.MULTILINE):
        try:
            batch = paste(code)(samples)["x"]
        except pc.CollateError as error:
            # A field with several parts gets an error for each in turn.
            assert str(error).partition(":")[0] != message.partition(":")[0], code
            continue
        options = {"padded": "return_lengths=False" in code, "cut": "truncate" in code}
        if "default_collate" not in code:
            got = plain(list(unbind(batch, len(values))))
            assert holds(got, plain(values), **options), (code, got)


@pytest.mark.parametrize(
    ("rule", "values", "offered"),
    [
        (pc.Pad(), [[2**53 + 1, 0.5]], [pc.Keep()]),
        (pc.Pad(dtype="int64"), [np.array([2**63 + 1])], [pc.Pad(dtype="uint64")]),
        (pc.Pad(), [torch.tensor([2**53 + 1]), torch.ones(1)], [pc.Keep()]),
        (pc.Pad(value=0.5), [[2**24 + 1]], [pc.Pad(value=0.5, dtype="float64"), pc.Pad()]),
        (
            pc.Pad(),
            [torch.tensor([]), torch.tensor([]), torch.tensor([1])],
            [pc.Pad(dtype="int64")],
        ),
        (pc.Pad(), [torch.ones(1).half(), torch.ones(1).bfloat16()], [pc.Pad(dtype="float32")]),
        (pc.Stack(), [torch.ones(1).double(), torch.ones(2)], [pc.Pad(dim=-1, dtype="float64")]),
    ],
)
def test_only_fixes_that_work_are_offered(rule, values, offered):
    message = refusal(pc.Collate({"x": rule}), [{"x": value} for value in values])
    assert fixes(message) == [pc.Collate({"x": rule}) for rule in offered]


class Key(enum.Enum):
    AUDIO = 1


class Named(str, enum.Enum):
    AUDIO = "audio"


class Numbered(enum.IntEnum):
    AUDIO = 1


@pytest.mark.parametrize(
    "key",
    [Key.AUDIO, Named.AUDIO, Numbered.AUDIO, "", np.int64(3), np.str_("a"), pathlib.Path("a.b")],
)
@pytest.mark.parametrize("inner", [False, True])
def test_a_fix_for_any_key_pastes_with_no_other_import(key, inner):
    samples = [{"outer": {key: [1] * n}} if inner else {key: [1] * n} for n in (1, 2)]
    batch = fixes(refusal(pc.Stack(), samples))[0](samples)
    assert (batch["outer"] if inner else batch)[key].lengths.tolist() == [1, 2]


def test_a_fix_is_not_captured_by_a_literal_key_with_a_dot():
    samples = [{"a.b": 1, "a": {"b": [1] * n}} for n in (1, 2)]
    assert fixes(refusal(pc.Stack(), samples))[0] == pc.Collate({("a", "b"): pc.Pad(dim=-1)})


def test_beside_a_lambda_a_fix_is_one_entry():
    message = refusal(pc.Collate({"y": lambda v: v}), [{"x": [1] * n, "y": 1} for n in (1, 2)])
    assert '"x": Pad(dim=-1)\n' in message
    assert "lambda" not in message


@pytest.mark.parametrize("rules", [None, {"key7": "stack"}, {"nothing": "pad"}])
def test_one_missing_key_among_very_many_makes_a_short_message(rules):
    sample = {f"key{number}": 1 for number in range(3000)}
    samples = [sample, {k: v for k, v in sample.items() if k != "key5"}, sample]
    message = refusal(pc.Collate(rules), samples)
    assert "lacks 'key5'" in message
    assert len(message) < 1500


def test_very_many_rules_make_a_short_message():
    rules = {f"field{number}": "stack" for number in range(100)}
    samples = [dict.fromkeys(rules, [1] * n) for n in (1, 2)]
    assert len(refusal(pc.Collate(rules), samples)) < 1000


@pytest.mark.parametrize("collate", [pc.Collate(), pc.Collate("stack")], ids=repr)
def test_one_paste_fixes_every_field_of_a_detection_batch(collate):
    samples = [
        (torch.ones(3, h, w), {"boxes": torch.ones(n, 4), "masks": torch.ones(n, h, w)})
        for n, h, w in [(2, 8, 9), (3, 7, 12), (1, 10, 6)]
    ]
    images, target = fixes(refusal(collate, samples))[0](samples)
    assert images.lengths.tolist() == target["masks"].lengths[:, 1:].tolist()
    assert target["boxes"].lengths.tolist() == [2, 3, 1]


def test_decibels_are_mentioned_for_spectrograms_and_not_for_a_graphs_nodes():
    nodes = [torch.randn(count, 16) for count in (30, 30, 41)]
    spectrograms = [pc.audio.LogMel(8000, n_mels=20)(torch.randn(n) / 99) for n in (900, 900, 2000)]
    assert "decibels" not in refusal(pc.Collate("stack"), nodes)
    assert "decibels" not in str(pc.check_dataset(nodes[:1] * 99 + nodes[2:]))
    assert "decibels" in refusal(pc.Collate("stack"), spectrograms)


@pytest.mark.parametrize("default", ["stack", "auto"])
@pytest.mark.parametrize(
    "ids", [pc.Pad(multiple_of=8, side="left", value=9), pc.Bucket([8], side="left")], ids=repr
)
def test_a_fix_lays_labels_out_as_their_tokens_are(ids, default):
    samples = [{"ids": [5] * n, "labels": [5] * n} for n in (1, 2)]
    fix = fixes(refusal(pc.Collate({"ids": ids}, default=default), samples))[0]
    assert fix(samples)["labels"].data.tolist() == [[-100] * 7 + [5], [-100] * 6 + [5, 5]]


@pytest.mark.parametrize("collate", [pc.Pad(multiple_of=4), pc.Collate({"ids": pc.Bucket([4])})])
@pytest.mark.parametrize("first", [[5], (5,), None])
def test_a_fix_keeps_the_rounding_that_the_user_asked_for(collate, first):
    labels = [first, (5, 5) if isinstance(first, tuple) else np.array([5, 5], "i2")]
    samples = [{"ids": [5] * (1 + i), "labels": row} for i, row in enumerate(labels)]
    for fix in fixes(refusal(collate, samples)):
        batch = fix(samples)["labels"]
        if isinstance(batch, list):
            continue
        while not isinstance(batch, torch.Tensor):
            batch = batch[0]
        assert batch[1].tolist() == [5, 5, -100, -100]


@pytest.mark.parametrize(
    ("dim", "shapes", "padded"),
    [(0, [(3, 5), (3, 6)], (2, 3, 8)), (1, [(1, 5), (2, 6)], (2, 2, 8))],
)
def test_a_fix_for_another_axis_keeps_multiple_of(dim, shapes, padded):
    samples = list(map(torch.ones, shapes))
    (fix,) = fixes(refusal(pc.Pad(dim=dim, multiple_of=8), samples))
    assert fix(samples).data.shape == padded
