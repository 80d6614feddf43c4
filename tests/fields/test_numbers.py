"""Python numbers are read exactly, or not silently."""

import numpy as np
import pytest
import torch

import padcollate as pc
from tests.oracles import fixes, lists, refusal

pytestmark = pytest.mark.filterwarnings("error:In ")

TIMES = [1700000000.0, 1700000001.0, 1700000060.0]


@pytest.mark.parametrize("rule", [None, "stack", "ragged", pc.Each("pad")])
@pytest.mark.parametrize("beside", [TIMES, torch.ones(3)])
def test_timestamps_that_float32_would_move_are_an_error_with_a_fix(rule, beside):
    wrap = (lambda row: [row]) if isinstance(rule, pc.Each) else (lambda row: row)
    samples = [{"t": wrap(TIMES)}, {"t": wrap(beside)}]
    with pytest.raises(pc.DtypeMismatchError, match=r"(?s)'t'.*dtype=torch.float64") as caught:
        pc.Collate(rule)(samples)
    (fix,) = fixes(str(caught.value))
    first = fix(samples)["t"].unbind()[0]
    assert (first[0] if isinstance(first, list) else first).tolist() == TIMES


def test_ordinary_rounding_and_a_dtype_that_was_asked_for_get_no_warning():
    assert pc.Pad()([[0.1, 2.0**40, float("inf")]]).data.dtype == torch.float32
    assert pc.Pad(dtype="float32")([TIMES]).data.dtype == torch.float32


def test_check_dataset_reports_that_rounding_and_its_collate_avoids_it():
    samples = [{"t": TIMES if index == 3 else [0.5] * 3, "at": (TIMES[1], 1)} for index in range(9)]
    report = pc.check_dataset(samples)
    assert [(p.kind, p.field, p.indices) for p in report.problems] == [("rounding", "t", [3])]
    assert report.collate()(samples)["t"][3].tolist() == TIMES
    assert pc.check_dataset(samples, collate="stack").problems[0].indices == [3]
    assert pc.check_dataset(samples, collate=report.collate()).ok


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        ("uint64", [[np.int64(-1)], [1]]),
        ("uint64", [[np.int8(-1), 1]]),
        ("uint64", [[np.int64(-1)], [np.int64(1)]]),
        ("int64", [[np.uint64(2**63)], [1]]),
        (None, [[1, np.uint64(2**63), -1]]),
    ],
)
def test_numpy_integers_never_wrap_round(dtype, rows):
    assert "batch position 0" in refusal(pc.Pad(dtype=dtype), rows, pc.DtypeMismatchError)


@pytest.mark.parametrize("rule", [pc.Pad(), pc.Stack(), pc.Ragged(dtype="float32")], ids=repr)
@pytest.mark.parametrize("first", [1, -1, 0.5])
def test_a_masked_number_in_a_list_is_never_unmasked(rule, first):
    samples = [{"x": [first, np.ma.array(7, mask=True)]}]
    assert "MaskedArray" in refusal(pc.Collate({"x": rule}), samples)


def test_other_integers_in_a_list_of_ints_are_read():
    assert pc.Collate()([{"x": [1, np.int8(-2), torch.tensor(3)]}])["x"].data.tolist() == [
        [1, -2, 3]
    ]


@pytest.mark.parametrize("number", [1700000001.5, 0.1])
def test_a_float64_sample_is_as_exact_beside_python_floats_as_alone(number):
    rows = [[np.float64(number)], [0.0]]
    assert lists(pc.Pad()(rows).unbind()) == [[number], [0.0]]


def test_an_object_array_of_numbers_is_cast_when_asked():
    samples = [np.array([[1, 2.5]], object), np.empty((0, 2), object)]
    assert lists(pc.Pad(dim=0, dtype="float32")(samples).unbind()) == [[[1, 2.5]], []]
    assert fixes(refusal(pc.Pad(dim=0), samples))[0](samples).data[0].tolist() == [[1, 2.5]]
    assert "lose fractions" in refusal(pc.Pad(dim=0, dtype="int64"), samples)
    assert "holds a str" in refusal(pc.Stack(dtype="int64"), [np.array([1, "2"], object)])


def test_shape_is_enforced_on_sparse_samples():
    samples = [torch.ones(4).to_sparse()] * 2
    assert "has [4]" in refusal(pc.Stack(shape=(5,)), samples, pc.ShapeMismatchError)
    assert pc.Stack(shape=(4,))(samples).shape == (2, 4)


def test_float64_numbers_that_float32_holds_do_not_widen_the_batch():
    assert pc.Pad()([[np.float64(0.5)], [0.0]]).data.dtype == torch.float32


def test_times_are_cast_to_int64_in_their_own_unit():
    rule = pc.Pad(dtype=torch.int64)
    days = np.array(["1970-01-03", "1971-01-01"], "datetime64[D]")
    assert rule([days, days[:1]]).data.tolist() == [[2, 365], [2, 0]]
    for other in (days.astype("datetime64[s]"), np.array(["NaT"], "datetime64[D]")):
        with pytest.raises(pc.CollateError, match="position 2"):
            rule([days, days, other])
