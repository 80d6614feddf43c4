"""An empty sample holds no values, under every rule."""

import dataclasses

import pytest
import torch

import padcollate as pc
from tests.oracles import refusal

BOXES = [{"boxes": [[1.0, 2, 3, 4]]}, {"boxes": []}]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embed(pc.ArrayRule):
    dim: object = 64

    def apply(self, field):
        return torch.stack(field.values)


def test_an_empty_list_beside_one_box_is_a_shape_error():
    message = refusal(pc.Collate(), BOXES, pc.ShapeMismatchError)
    assert "batch position 1 has [0, 4]" in message


@pytest.mark.parametrize("dim", [64, "time"])
def test_a_plug_ins_unrelated_dim_option_invents_no_values(dim):
    refusal(Embed(dim=dim), BOXES, pc.ShapeMismatchError)


def test_empty_lists_do_not_pass_for_a_fixed_shape():
    refusal(pc.Stack(shape=(2, 3)), [[], []], pc.ShapeMismatchError)
