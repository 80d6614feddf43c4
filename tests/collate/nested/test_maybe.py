import collections
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils.data import default_collate

import padcollate as pc
from tests.collate.nested.test_each import structure
from tests.oracles import fixes, outline, plain, refusal

pytestmark = pytest.mark.filterwarnings("error:In ")

LABEL = pc.Stack(shape=(), dtype=torch.int64)
ROWS = {"shape": (None,), "dtype": torch.int64}


def collated(rule, *values):
    return pc.Collate({"x": rule})([{"x": value} for value in values])["x"]


@given(st.lists(st.sampled_from([{}, {"y": None}, {"y": 0}, {"y": 7}]), min_size=1))
def test_a_label_is_fill_where_it_is_none_or_absent(labels):
    samples = [{**label, "id": number} for number, label in enumerate(labels)]
    batch = pc.Collate({"y": pc.Maybe(LABEL, fill=-100)})(samples)
    wanted = [label.get("y") for label in labels]
    assert list(batch) == ["id", "y"]
    assert batch["y"].data.tolist() == [-100 if y is None else y for y in wanted]
    assert outline(batch["y"].present) == outline(torch.tensor([y is not None for y in wanted]))
    assert plain(batch["y"].unbind()) == wanted


@pytest.mark.parametrize(
    "rule",
    [
        pc.Pad(**ROWS, value=-1, side="left"),
        pc.Bucket(**ROWS),
        pc.Ragged(**ROWS),
        pc.PackRows(4, **ROWS),
        pc.Each(LABEL),
    ],
    ids=repr,
)
@pytest.mark.parametrize("values", [[[1, 2], None, [], [3]], [None, None], [[1]]])
def test_an_absent_value_is_empty_when_padded_ragged_or_listed(rule, values):
    batch = collated(pc.Maybe(rule), *values)
    assert outline(batch.data) == outline(collated(rule, *[value or [] for value in values]))
    assert plain(batch.unbind()) == values


@pytest.mark.parametrize("values", [[{"a": 1}, None, "b"], [None, None]])
def test_an_absent_value_is_none_when_kept(values):
    assert collated(pc.Maybe("keep"), *values).data == values


def test_an_optional_dict_has_a_place_in_each_of_its_fields():
    rule = pc.Maybe({"boxes": pc.Pad(**ROWS), "kind": LABEL, "name": "keep"}, fill=-1)
    target = {"name": "a", "boxes": [5, 6], "kind": 3}
    batch = collated(rule, None, target)
    wanted = {"boxes": [[[0, 0], [5, 6]], [0, 2]], "kind": [-1, 3], "name": [None, "a"]}
    assert (plain(batch.data), plain(batch.unbind())) == (wanted, [None, target])
    assert structure(collated(rule, None, None)) == structure(batch)


def test_a_nested_key_may_be_absent_from_every_sample():
    collate = pc.Collate({"target.kind": pc.Maybe(LABEL)})
    assert collate([{"target": {}}])["target"]["kind"].present.tolist() == [False]
    assert "No field is named 'target.kind'" in refusal(collate, [{"other": 1}])


def test_a_dict_subclass_keeps_its_type_and_its_samples_keep_their_keys():
    samples = [collections.defaultdict(list, x=1), collections.defaultdict(list, x=2, y=3)]
    batch = pc.Collate({"y": pc.Maybe(LABEL)})(samples)
    assert (type(batch), batch["y"].data.tolist()) == (collections.defaultdict, [0, 3])
    assert list(samples[0]) == ["x"]


def test_other_keys_must_still_agree():
    samples = [{"a": 1}, {"a": 1, "y": 1}, {"a": 1, "b": 1}]
    assert "position 2 also has 'b'" in refusal(pc.Collate({"y": pc.Maybe(LABEL)}), samples)


def test_a_misspelt_name_is_pointed_out():
    with pytest.warns(UserWarning, match="'lable'.*some have 'label'"):
        pc.Collate({"lable": pc.Maybe(LABEL)})([{"label": 1}])


def doubled(values):
    return torch.tensor(values, dtype=torch.int64) * 2


def test_a_function_sees_only_the_values_that_are_there():
    assert collated(pc.Maybe(doubled, fill=-1), None, 2, 3).data.tolist() == [-1, 4, 6]
    assert collated(pc.Maybe(doubled, fill=-1), None).data.tolist() == [-1]
    assert "one entry for each" in refusal(lambda v: collated(pc.Maybe(sum), *v), [None, 2])


@pytest.mark.parametrize("rule", ["stack", "sparse", pc.Sparse(layout="dense")])
def test_an_absent_sparse_row_is_zero(rule):
    with pytest.warns(UserWarning, match="has no value"):
        batch = collated(pc.Maybe(rule), None, torch.tensor([0.0, 2.0]).to_sparse())
    assert batch.data.to_dense().tolist() == [[0, 0], [0, 2]]


def test_absent_audio_is_silence():
    features = pc.audio.PadFeatures(pc.audio.LogMel(8000, n_mels=8))
    clip = torch.randn(1, 800)
    with pytest.warns(UserWarning, match="has no value"):
        batch = collated(pc.Maybe(features), None, clip)
    assert outline(batch.data) == outline(features([clip[:, :0], clip]))


def test_gradients_flow_and_uint16_is_kept():
    value = torch.ones(2, requires_grad=True)
    collated(pc.Maybe(pc.Stack(shape=(2,), dtype="float32")), None, value).data.sum().backward()
    assert value.grad.tolist() == [1, 1]
    wide = pc.Maybe(pc.Stack(shape=(), dtype="uint16"), fill=65535)
    assert collated(wide, 40_000, None).data.tolist() == [40_000, 65535]


@pytest.mark.parametrize("rule", ["pad", "ragged", "keep", pc.Each(), pc.PackRows(4)])
def test_a_fill_that_the_rule_would_ignore_is_refused_when_it_is_made(rule):
    with pytest.raises(ValueError, match="would ignore it"):
        pc.Maybe(rule, fill=-100)


def test_a_fill_that_the_chosen_rule_ignores_or_cannot_hold_is_refused_with_all_present():
    assert "would ignore it" in refusal(pc.Collate({"x": pc.Maybe(fill=1)}), [{"x": [1, 2]}])
    samples = [{"x": torch.tensor(1, dtype=torch.uint8)}]
    message = refusal(pc.Collate({"x": pc.Maybe(fill=-100)}), samples, pc.DtypeMismatchError)
    with pytest.warns(UserWarning, match="has no value"):
        assert fixes(message)[0]([*samples, {}])["x"].data.tolist() == [1, -100]


@pytest.mark.parametrize(
    "value", [3, 0.5, "a", [1, 2], torch.ones(2, 3), {"a": [1], "b": "c"}, (torch.ones(2), 1)]
)
def test_the_first_absent_value_warns_with_a_rule_that_takes_a_batch_of_them(value):
    collate, samples = pc.Collate({"x": pc.Maybe()}), [{"x": value}, {}]
    assert collate(samples[:1])["x"].present.tolist() == [True]
    assert "a shape and a dtype" in refusal(collate, [{}, {}], pc.StructureMismatchError)
    with pytest.warns(UserWarning, match="a sample has no value") as caught:
        batch = collate(samples)
    (fix,) = fixes(str(caught[0].message))
    assert outline(fix(samples)) == outline(batch)
    assert structure(fix([{}, {}])) == structure(batch)


@pytest.mark.parametrize("absent", [{}, {"x": None}])
@pytest.mark.parametrize(
    ("value", "rule"),
    [
        (3, LABEL),
        ("a", pc.Keep()),
        (torch.ones(2, 3), pc.Stack(shape=(2, 3), dtype=torch.float32)),
        ({"a": 1}, {"a": LABEL}),
    ],
)
def test_errors_about_none_and_missing_keys_offer_maybe(absent, value, rule):
    assert (
        pc.Collate({"x": pc.Maybe(rule)}) == fixes(refusal(pc.Stack(), [{"x": value}, absent]))[0]
    )


def test_the_offered_maybe_keeps_the_fields_own_rule():
    message = refusal(pc.Collate({"x": pc.Pad(value=-1)}), [{"x": [1]}, {}])
    assert fixes(message)[0] == pc.Collate({"x": pc.Maybe(pc.Pad(value=-1, **ROWS))})


@pytest.mark.parametrize("rule", [pc.Stack(), pc.Pad(dim=0)])
def test_an_error_names_the_samples_own_position(rule):
    values = [None, torch.ones(2, 2), None, torch.ones(2, 2), torch.ones(2, 3)]
    assert "batch position 4 has [2, 3]" in refusal(lambda v: collated(pc.Maybe(rule), *v), values)


def test_bare_values_need_no_name():
    assert pc.Maybe(LABEL, fill=9)([1, None]).data.tolist() == [1, 9]


@pytest.mark.parametrize(
    "inner", [pc.default_collate, pc.Collate("stack")], ids=["drop-in", "rules"]
)
def test_a_collate_function_inside_keeps_samples_and_fields_apart(inner):
    warnings.filterwarnings("ignore", "In field")
    for values in ([[1, 2], None, [3, 4]], [("a", 1), ("b", 2)]):
        assert plain(collated(pc.Maybe(inner), *values).unbind()) == plain(values)
    assert plain(collated(pc.Each(inner), [[1, 2]], [[3, 4]]).unbind()) == [[[1, 2]], [[3, 4]]]
    values = [None, torch.ones(1), torch.ones(1), torch.ones(2)]
    message = refusal(lambda found: collated(pc.Maybe(inner), *found), values)
    assert "field 'x'" in message
    assert "batch position 3 has [2]" in message


def test_a_collate_that_would_skip_items_is_refused_inside():
    with pytest.raises(ValueError, match="outermost"):
        pc.Each(pc.Collate(skip_none=True))


class Labels(pc.ArrayRule):
    def apply(self, field):
        return field.pad(size=2, value=-100)


@pytest.mark.parametrize(
    "rule",
    [
        pc.Maybe(Labels(**ROWS)),
        pc.Maybe(
            lambda values: (
                Labels(**ROWS)(values)
                if values
                else pc.PaddedBatch(torch.ones(0, 2).long(), torch.ones(0).long())
            ),
            fill=-100,
        ),
    ],
    ids=["plug-in", "function"],
)
def test_an_absent_row_of_another_rules_padded_batch_holds_its_pad_value(rule):
    assert collated(rule, [1], None).data.data.tolist() == [[1, -100], [-100, -100]]
    assert collated(rule, None).data.data.tolist() == [[-100, -100]]


def test_the_offered_name_for_a_key_with_a_dot_holds_when_no_sample_has_it():
    samples = [{"id": 0, "cls.txt": 1}, {"id": 1}] * 9
    for message in (refusal(pc.Collate(), samples), pc.check_dataset(samples).problems[0].message):
        assert fixes(message)[0]([{"id": 1}])["cls.txt"].present.tolist() == [False]
    assert "('cls.txt',)" in refusal(pc.Collate({"cls.txt": pc.Maybe(LABEL)}), [{"id": 1}])


def test_a_container_that_an_empty_batch_cannot_have_is_warned_of():
    rule, point = pc.Maybe({"a": LABEL}), collections.namedtuple("Point", "a")(1)
    with pytest.warns(UserWarning, match="a dict where this one gives a Point"):
        collated(rule, point, None)
    value = TensorDict(a=torch.tensor(1))
    assert {type(collated(rule, *found).data) for found in ([value], [value, None], [None])} == {
        dict
    }


@pytest.mark.parametrize("function", [default_collate, lambda values: pc.default_collate(values)])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_functions_columns_are_never_taken_for_rows(function, count):
    warnings.filterwarnings("ignore", "In field")
    values = [{"size": [n, 10 * n], "pair": (str(n), n)} for n in range(1, count + 1)]
    assert plain(collated(pc.Maybe(function), None, *values).unbind()) == plain([None, *values])
    assert plain(collated(pc.Each(function), values).unbind()) == plain([values])


def test_a_functions_square_list_of_entries_stays_one():
    values = [torch.tensor([1, 2]), None, torch.tensor([3, 4])]
    assert plain(collated(pc.Maybe(list), *values).data) == plain(values)


@pytest.mark.parametrize("rule", [pc.Pad(), pc.Ragged()], ids=repr)
def test_a_result_with_other_entries_than_values_is_refused(rule):
    flat = pc.Maybe(lambda documents: rule([row for document in documents for row in document]))
    assert "one entry for each" in refusal(lambda v: collated(flat, *v), [[[1], [2]], None, [[3]]])


@pytest.mark.parametrize("function", [torch.tensor, pc.default_collate])
def test_a_function_that_cannot_take_an_empty_list_is_warned_of(function):
    with pytest.warns(UserWarning, match="gets an empty list"):
        collated(pc.Maybe(function), 1, None)


def test_an_error_from_a_rule_inside_a_function_claims_no_batch_position():
    rule = pc.Maybe(lambda values: pc.Stack()(values))
    message = refusal(
        lambda v: collated(rule, *v), [None, [1, 2], [1, 2], [1]], pc.ShapeMismatchError
    )
    assert ("field 'x'" in message, "its value 2 has [1]" in message) == (True, True)
    assert "batch position" not in message


class LastAxis(pc.ArrayRule):
    def apply(self, field):
        return field.pad(-1)


def test_a_plug_in_that_pads_the_last_axis_needs_no_dim_option():
    with pytest.warns(UserWarning, match="has no value"):
        batch = collated(pc.Maybe(LastAxis()), torch.ones(8, 5), None).data
    assert (batch.data.shape, batch.lengths.tolist()) == ((2, 8, 5), [5, 0])


@pytest.mark.parametrize("row", [[1700000001.0], [20240131]])
def test_a_dtype_that_is_there_for_the_structure_still_warns_of_rounding(row):
    with pytest.warns(UserWarning, match="(?s)float32 rounds.*float64"):
        collated(pc.Maybe(pc.Pad(shape=(None,), dtype=torch.float32)), row)


@pytest.mark.parametrize(
    ("collate", "values"),
    [
        (pc.default_collate, [{"y": [1, 2]}, {}, {}, {}]),
        (pc.Collate(), [{"y": torch.ones(3)}, {"y": None}, {"y": None}, {"y": None}]),
        (
            pc.Collate(),
            [{"y": torch.ones(2, 4)}, {}, {"y": torch.ones(3, 4)}, {"y": torch.ones(1, 4)}],
        ),
        (pc.Collate(), [{"y": [[(0, 1), (2, 3)], [(4, 5)]]}, {"y": []}, {"y": []}, {"y": []}]),
    ],
)
def test_following_the_first_fix_each_time_gets_through_the_epoch(collate, values):
    for batch in (values[:2], values[2:]):
        try:
            collate(batch)
        except pc.CollateError as error:
            collate = fixes(str(error))[0]
    got = [y for batch in (values[:2], values[2:]) for y in collate(batch)["y"].unbind()]
    assert [y or None for y in plain(got)] == [
        y or None for y in plain([v.get("y") for v in values])
    ]


def test_default_collate_as_the_inner_rule_names_the_sample_itself():
    values = [None, {"y": torch.ones(2)}, {"y": torch.ones(2)}, {"y": torch.ones(1)}]
    message = refusal(lambda v: collated(pc.Maybe(pc.default_collate), *v), values)
    assert message.startswith("cannot collate field 'x.y': axis 0 differs")
    assert "batch position 3 has [1]" in message
