import json
import pickle

import pytest
import torch

import padcollate as pc
from tests.oracles import paste

COLLATES = [
    pc.Collate(),
    pc.Collate("stack", skip_none=True, max_bytes=100),
    pc.Collate("pad", dim=(-2, -1), size=(4, 6), value=float("-inf"), dtype=torch.bfloat16),
    pc.Collate({0: pc.Bucket([4, 8]), "0": "keep", ("a", 1): pc.PackRows(8, rows=2)}),
    pc.Collate({'a\n"': pc.Ragged(shape=(3, None), none="empty")}, default="auto"),
    pc.Collate({"a": pc.Sparse(layout="coo"), "b": "pack_sequence"}, default=pc.Pad(value=1j)),
    pc.Collate({"a": pc.Pad(value="min"), "b": pc.Each(), "c": "maybe"}),
    pc.Collate("each", rule=("pad", {"dim": -1})),
    pc.Collate({"a": pc.Each({"b.c": pc.Maybe("stack", fill=-1), 0: pc.Each()}, default="auto")}),
    pc.Collate({"a": pc.Maybe({("b",): "keep"}, default="ragged", fill=float("nan"))}),
]


@pytest.mark.parametrize("collate", COLLATES, ids=repr)
def test_repr_pickle_and_strict_json_all_rebuild_it(collate):
    text = json.dumps(collate.to_config(), allow_nan=False)
    assert pc.Collate.from_config(json.loads(text)) == collate
    assert paste(repr(collate)) == collate
    assert pickle.loads(pickle.dumps(collate)) == collate
    assert sum(collate == other for other in COLLATES) == 1


def test_a_collate_and_its_rules_are_immutable():
    rules = {"x": pc.Pad()}
    collate = pc.Collate(rules)
    rules["y"] = pc.Pad()
    assert collate == pc.Collate({"x": pc.Pad()})
    for target, name in ((collate, "_default"), (rules["x"], "dim")):
        with pytest.raises(AttributeError):
            setattr(target, name, None)


def test_an_unregistered_rule_has_no_config_and_its_field_is_named():
    with pytest.raises(pc.CollateError, match=r"field 'x'.*not registered"):
        pc.Collate({"x": sum}).to_config()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("{}", "json.loads"),
        ({"version": 2}, "upgrade"),
        ({"version": 1, "feilds": []}, "feilds"),
        ({"version": 1, "fields": [{"rule": "pad"}]}, "lacks 'field'"),
        ({"version": 1, "default": {"rule": "pda"}}, "Did you mean 'pad'"),
        ({"version": [1]}, "has version"),
        ({"version": 1, 0: 1, "x": 1}, "unknown keys"),
        ({"version": 1, "max_bytes": "all"}, "max_bytes must be"),
        ({"version": 1, "skip_none": "no"}, "skip_none must be"),
        ({"version": 1, "fields": 3}, "Cannot read the config"),
        ({"version": 1, "fields": ["pad"]}, "Cannot read the config"),
        ({"version": 1, "fields": [{"field": "x", "rule": "pad"}] * 2}, "has a rule already"),
        ({"version": 1, "fields": [{"field": "x", "rule": "auto"}]}, "No rule is named 'auto'"),
        ({"version": 1, "default": {"rule": 7}}, "name is a string"),
        ({"version": 1, "default": {"rule": "pad", "options": {"side": "up"}}}, "side must be"),
        ({"version": 1, "default": {"rule": "pad", "options": {"value": {"float": "x"}}}}, "'x'"),
        ({"version": 1, "default": {"rule": "pad", "options": {"value": {"set": []}}}}, "a tag"),
        ({"version": 1, "default": {"rule": "x" * 10**6}}, "^.{,300}$"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(config, words):
    with pytest.raises(pc.CollateError, match=words):
        pc.Collate.from_config(config)
