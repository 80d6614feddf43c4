import dataclasses
import json
import pickle

import pytest
import torch

import padcollate as pc
from padcollate.collate import registry
from tests.oracles import paste, refusal


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for name in pc.available():
        registry.lookup(name)
    monkeypatch.setattr(registry, "_rules", dict(registry._rules))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Last(pc.ArrayRule):
    count: int = 1

    def apply(self, field):
        short = [i for i, value in enumerate(field.values) if len(value) < self.count]
        if short:
            raise field.error(short, f"it needs {self.count} values")
        return torch.stack([value[-self.count :] for value in field.values])


def total(values, start=0):
    return [sum(value, start) for value in values]


def test_a_registered_class_gets_checked_arrays_errors_and_a_config():
    pc.register("last")(Last)
    collate = pc.Collate("last", count=2, dtype="float32")
    assert collate([{"x": [1, 2, 3]}])["x"].tolist() == [[2.0, 3.0]]
    message = refusal(collate, [{"x": [1, 2]}, {"x": [1]}])
    assert message == "cannot collate field 'x': it needs 2 values.\n  batch position 1"
    assert pc.Collate.from_config(json.loads(json.dumps(collate.to_config()))) == collate
    assert paste(repr(collate)) == collate
    assert "last" in pc.available()


def test_a_registered_function_takes_options_and_needs_no_registry_once_built():
    pc.register("total")(total)
    saved = pickle.dumps(pc.Collate("total", start=10))
    del registry._rules["total"]
    assert pickle.loads(saved)([[1, 2], [3]]) == [13, 13]


def test_a_taken_name_is_an_error():
    pc.register("mine")(total)
    with pytest.raises(pc.CollateError, match="taken"):
        pc.register("mine")(sum)
    pc.register("mine", replace=True)(sum)
    for name in ("pad", "auto", "audio_features", "each", "maybe"):
        with pytest.raises(pc.CollateError, match="taken by padcollate"):
            pc.register(name, replace=True)(total)


@pytest.mark.parametrize(("name", "built_in"), [("each", pc.Each()), ("maybe", pc.Maybe())])
def test_a_config_with_a_prefixed_name_still_loads(name, built_in):
    config = pc.Collate(built_in).to_config()
    config["default"]["rule"] = f"padcollate.{name}"
    assert pc.Collate.from_config(config) == pc.Collate(name) == pc.Collate(built_in)


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(pc.CollateError, match="Did you mean 'ragged'"):
        pc.Collate("raged")


def test_an_installed_package_offers_rules_through_entry_points(tmp_path, monkeypatch):
    (tmp_path / "offering.py").write_text("def count(values):\n    return len(values)\n")
    info = tmp_path / "offering-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: offering\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[padcollate.rules]\ncount = offering:count\nbroken = offering:missing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert {"count", "broken"} <= set(pc.available())
    assert pc.Collate("count")([[1], [2]]) == 2
    with pytest.raises(pc.CollateError, match=r"'broken'.*failed to load"):
        pc.Collate("broken")
