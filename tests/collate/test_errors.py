import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import padcollate as pc
from tests.oracles import fixes, refusal

ONES = torch.ones


def in_dict(*values):
    return [{"x": value, "label": 1} for value in values]


@pytest.mark.parametrize(
    ("collate", "samples"),
    [
        (pc.Collate("stack"), [ONES(2), ONES(3)]),
        (pc.Collate("stack"), in_dict(ONES(3, 4, 5), ONES(3, 5, 6))),
        (pc.Collate("pad"), in_dict(ONES(2, 4), ONES(3, 4))),
        (pc.Collate("pad", dim=3), in_dict(ONES(2, 4), ONES(3, 4))),
        (pc.Collate("pad", dim=0), in_dict(ONES(2, 4), ONES(2, 5))),
        (pc.Collate("pad", size=2), in_dict([1, 2, 3], [1])),
        (pc.Collate("pad", value=0.5), in_dict([1, 2], [1])),
        (pc.Collate("pad", dtype="uint8"), in_dict([300], [1])),
        (pc.Collate("pad", dtype="int64"), in_dict(torch.tensor([0.5]), ONES(1))),
        (pc.Collate("ragged"), in_dict(ONES(4, 2), ONES(4, 3))),
        (pc.Collate("ragged"), in_dict(ONES(4, 2), ONES(5, 3))),
        (pc.Collate(pc.Bucket([2])), in_dict([1, 2, 3])),
        (pc.Collate(pc.PackRows(2)), in_dict([1, 2, 3])),
        (pc.Collate(pc.PackRows(2, rows=1)), in_dict([1, 2], [3])),
        (pc.Collate({"label": "pad"}), in_dict(1, 2)),
        (pc.Collate(), in_dict(ONES(2), None)),
        (pc.Collate(), in_dict(ONES(2), ONES(2).double())),
        (pc.Collate(), in_dict(np.ones(2, np.uint8), np.full(2, 300))),
        (pc.Collate(), in_dict(torch.tensor(1), torch.tensor(0.5))),
        (pc.Collate(), in_dict("a", 1)),
        (pc.Collate(), in_dict([[1], [2, 3]], [[1]])),
        (pc.Collate(), in_dict([2**70], [1])),
        (pc.Collate(), in_dict([1e300], [1.0])),
        (pc.Collate(), in_dict([2**40 + 1, 0.5], [1.0])),
        (pc.Collate(), in_dict((1, 2), (1, 2, 3))),
        (pc.Collate(), in_dict(np.ma.array([1]), np.ma.array([2]))),
        (pc.Collate(), in_dict(*scipy.sparse.identity(2, format="csr"))),
        (pc.Collate("sparse"), in_dict(ONES(2, 2).to_sparse())),
        (pc.Collate({"a.b": "stack"}), [{"a": {"b": [1]}}, {"a": {"b": [1, 2]}}]),
        (pc.Collate("stack"), [{"a.b": {0: [1]}}, {"a.b": {0: [1, 2]}}]),
    ],
)
def test_every_suggested_fix_works_when_pasted(collate, samples):
    for fix in fixes(refusal(collate, samples)):
        assert fix(samples) is not None


@pytest.mark.parametrize(
    "values", [[2**63 + 1, 2**63 + 2], [-1, 2**63 + 1], [torch.tensor([2**24 + 1]), ONES(1)]]
)
def test_no_suggested_fix_rounds_an_integer(values):
    for fix in fixes(refusal(pc.Collate("stack"), in_dict(*values))):
        got = fix(in_dict(*values))["x"]
        assert [v.item() if torch.is_tensor(v) else v for v in got] == list(map(int, values))


@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize("rule", [pc.Stack(), pc.Pad(dim=0), pc.Ragged()])
@pytest.mark.parametrize(
    ("odd", "kind", "words"),
    [
        (ONES(2, 3).long(), pc.DtypeMismatchError, "has int64"),
        (ONES(2, 3, 1), pc.ShapeMismatchError, "has [2, 3, 1]"),
        (ONES(0), pc.ShapeMismatchError, "has [0]"),
        (ONES(2, 1), pc.ShapeMismatchError, "has [2, 1]"),
        (ONES(2, 3, device="meta"), pc.CollateError, "has meta"),
        ("text", pc.StructureMismatchError, "has str"),
    ],
)
def test_the_minority_is_named_even_when_it_comes_first(position, rule, odd, kind, words):
    values = [odd if place == position else ONES(2, 3) for place in range(4)]
    message = refusal(rule, in_dict(*values), kind)
    assert f"batch position {position} {words}" in message
    assert "3 of 4 samples" in message
    assert "field 'x'" in message


@pytest.mark.parametrize("rule", [pc.Stack(), pc.Pad(dim=0)])
def test_a_sparse_tensor_among_dense_ones_is_named(rule):
    message = refusal(rule, [ONES(2), ONES(2).to_sparse(), ONES(2)], pc.StructureMismatchError)
    assert "batch position 1" in message


def test_an_empty_batch_is_refused():
    assert "empty batch" in refusal(pc.Collate(), [])


def test_one_sample_instead_of_a_list_is_refused():
    assert "batch_size" in refusal(pc.Collate(), {"x": 1})


def test_a_sample_that_contains_itself_is_refused():
    loop, row = {"a": 1}, []
    loop["b"] = loop["c"] = loop
    row += [row, row]
    assert "contains itself" in refusal(pc.Collate(), [loop])
    assert "contains itself" in refusal(pc.Collate(), [row])
    assert "contains itself" in refusal(pc.Collate({"x": "pad"}), [{"x": [row, row]}])


def test_nesting_stops_at_the_stated_depth():
    sample = 1
    for _ in range(32):
        sample = {"inner": sample}
    assert pc.Collate()([sample])
    assert "more than 32 deep" in refusal(pc.Collate(), [{"inner": sample}])


@pytest.mark.parametrize("rule", [pc.Pad(), pc.Ragged(), pc.Pad(dtype="float64")])
def test_a_huge_output_is_refused_before_it_is_made_and_its_cause_named(rule):
    huge = ONES(1).expand(10**11)
    message = refusal(rule, [ONES(3), huge, ONES(2)])
    assert "batch position 1 is the largest" in message
    assert "max_bytes" in message


@pytest.mark.parametrize("samples", [[[1, 2], [3, 4]], [torch.tensor([1, 2])] * 2, [1, 2, 3, 4]])
@pytest.mark.parametrize("name", ["stack", "pad"])
def test_the_byte_limit_is_exact(name, samples):
    assert pc.Collate(name, max_bytes=32)(samples) is not None
    assert "32 bytes" in refusal(pc.Collate(name, max_bytes=31), samples)


def test_stop_iteration_in_a_rule_cannot_end_the_epoch_quietly():
    assert "StopIteration" in refusal(pc.Collate(lambda values: next(iter([]))), [[1]])


def test_many_bad_samples_make_a_short_message():
    assert len(refusal(pc.Stack(), [ONES(n) for n in range(500)]).splitlines()) <= 10


@pytest.mark.parametrize(
    "kind",
    [pc.ShapeMismatchError, pc.DtypeMismatchError, pc.StructureMismatchError, pc.audio.AudioError],
)
def test_errors_are_rebuilt_from_their_text(kind):
    error = pickle.loads(pickle.dumps(kind("text")))
    assert isinstance(error, pc.CollateError)
    assert isinstance(error, ValueError)
    assert str(error) == "text"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pc.Pad(side="up"), "side must be one of"),
        (lambda: pc.Pad(value=None), "pad_token_id"),
        (lambda: pc.Pad(size=0), "size must be a whole number"),
        (lambda: pc.Pad(truncate=True, size=2), "keep_start"),
        (lambda: pc.Pad(truncate="keep_end"), "give size"),
        (lambda: pc.Pad(size=10, multiple_of=4), "not a multiple"),
        (lambda: pc.Pad(dtype="float7"), "dtype must be"),
        (lambda: pc.Bucket([]), "boundaries"),
        (lambda: pc.Collate(pc.Pad), "Pass an instance"),
        (lambda: pc.Collate(pc.Pad(), dim=0), "no option 'dim'"),
        (lambda: pc.Collate("pad", axis=0), "Its options are"),
    ],
)
def test_bad_options_are_refused_when_the_rule_is_made(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


def test_a_loop_that_skips_out_of_memory_errors_does_not_skip_the_byte_limit():
    with pytest.raises(pc.CollateError, match="max_bytes") as caught:
        pc.Collate(pc.Pad(), max_bytes=64)([[1] * 99, [1]])
    assert not isinstance(caught.value, RuntimeError)
