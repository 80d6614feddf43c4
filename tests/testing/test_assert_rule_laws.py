import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import padcollate as pc
from padcollate import testing

BUILT_IN = [
    pc.Stack(),
    pc.Pad(),
    pc.Pad(dim=(-2, -1), side="left", multiple_of=4),
    pc.Pad(size=4, truncate="keep_end", return_lengths=False),
    pc.Pad(shape=(None, 32), dtype="float16"),
    pc.Bucket(),
    pc.Ragged(dim=-1),
    pc.PackSequence(),
    pc.PackRows(16),
    pc.Sparse(),
    pc.Keep(),
    pc.Pad(value="min"),
    pc.Pad(dim=(-2, -1), value="edge", return_lengths=False),
    pc.Pad(value="wrap", side="left", return_lengths=False),
    pc.Each(),
    pc.Each(pc.Pad(shape=(None,), dtype=torch.int64)),
    pc.Each(pc.Each("ragged")),
    pc.Each({"polygon": pc.Pad(dim=0), "about.name": "keep", "score": pc.Maybe()}),
    pc.Maybe(),
    pc.Maybe(pc.Stack(shape=(), dtype=torch.int64), fill=-100),
    pc.Maybe(pc.Each("stack")),
    pc.Maybe("keep"),
    pc.Maybe("sparse"),
    pc.audio.PadFeatures(pc.audio.LogMel(8000, n_fft=16, n_mels=2)),
]


@pytest.mark.parametrize("rule", BUILT_IN, ids=repr)
def test_built_in_rules_keep_the_laws(rule):
    testing.assert_rule_laws(rule, examples=20)


def test_no_built_in_rule_is_left_out():
    assert {rule._name() for rule in BUILT_IN} == set(pc.available())


def sums(values):
    return torch.tensor([float(value.sum()) for value in values])


def test_a_sound_plug_in_passes():
    testing.assert_rule_laws(sums)


def doubles_in_place(values):
    return [value.mul_(2).tolist() for value in values]


def aliases(values):
    return values[0][None] if len(values) == 1 else pc.Pad(return_lengths=False)(values)


def stacks_when_it_can(values):
    return pc.Collate("stack" if len({len(value) for value in values}) == 1 else "pad")(values)


def centres_the_batch(values):
    return sums(values) - sums(values).mean()


def sorts(values):
    return pc.Pad()(sorted(values, key=len))


def drops_empty_samples(values):
    return pc.Ragged()([value for value in values if len(value)] or values)


def crashes_on_empty(values):
    return torch.tensor([float(value.max()) for value in values])


def casts_to_the_first(values):
    return pad_sequence(values, batch_first=True)


def keeps_two(values):
    return pc.Pad(return_lengths=False)(values[:2])


def is_random(values):
    return torch.rand(len(values))


class RefusesAll(pc.Rule):
    def apply(self, field):
        raise field.error(0, "no")


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (doubles_in_place, "changes its input"),
        (aliases, "shares memory"),
        (stacks_when_it_can, "sizes decide"),
        (centres_the_batch, "depends on its neighbours"),
        (sorts, "does not give back batch position"),
        (drops_empty_samples, "gives 1 samples, not 2"),
        (crashes_on_empty, "crashes with RuntimeError"),
        (casts_to_the_first, "depends on its neighbours"),
        (keeps_two, "but 2 for this batch"),
        (is_random, "another result"),
        (lambda values: values, "does not pickle"),
        (RefusesAll(), "refused every batch"),
    ],
)
def test_a_broken_rule_is_caught_with_the_law_it_breaks(rule, words):
    with pytest.raises(AssertionError, match=words):
        testing.assert_rule_laws(rule)
