"""What each release gave and stored."""

import json
import pickle

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from padcollate._compat.old_pickles import MOVED
from tests.oracles import paste
from tests.processes import ROOT, python
from tests.release import objects, objects_0_2, objects_0_3, settings

STORED = ROOT / "tests" / "stored"
EPOCHS = [case for path in STORED.glob("*/epochs-*.json") for case in json.loads(path.read_text())]
STREAM_STATES = [
    case
    for path in sorted(STORED.glob("*/stream-states-*.json"))
    for case in json.loads(path.read_text())
]
OBJECTS = {"0.1.0": objects.OBJECTS, "0.2.0": objects_0_2.OBJECTS, "0.3.0": objects_0_3.OBJECTS}
PICKLES = {r: pickle.loads((STORED / r / f"pickles-{r}.pkl").read_bytes()) for r in OBJECTS}
CHECKPOINTS = pickle.loads((STORED / "0.1.0/stream-checkpoints-0.1.0.pkl").read_bytes())


@pytest.mark.parametrize("make", sorted({case["make"] for case in EPOCHS}))
def test_released_arguments_give_the_released_batches(make):
    cases = [case for case in EPOCHS if case["make"] == make]
    assert [case for case in cases if settings.digest(case) != case["digest"]] == []


@pytest.mark.parametrize("saved", CHECKPOINTS, ids=lambda c: f"{c['stream']}-{c['workers']}")
def test_a_released_stream_checkpoint_resumes_with_the_same_batches(saved):
    make = getattr(pc, saved["stream"])
    stream = make(range(120), objects.LENGTHS.__getitem__, **saved["options"])
    loader = StatefulDataLoader(
        stream, batch_size=None, num_workers=saved["workers"], collate_fn=list
    )
    loader.load_state_dict(saved["state"])
    assert list(loader) == saved["rest"]


@pytest.mark.parametrize("case", STREAM_STATES, ids=range(len(STREAM_STATES)))
def test_a_stored_stream_state_continues_with_the_same_batches(case):
    batches = iter(paste(case["stream"], Resumable=objects_0_3.Resumable))
    batches.load_state_dict(case["state"])
    assert list(batches) == case["rest"]


def stored_pickles():
    for release, pickles in PICKLES.items():
        for name in pickles:
            needs_transformers = name.startswith("TransformersCollate")
            marks = [pytest.mark.integration] if needs_transformers else []
            yield pytest.param(release, name, marks=marks)


@pytest.mark.filterwarnings("ignore:.*a sample has no value")
@pytest.mark.parametrize(("release", "name"), list(stored_pickles()))
def test_a_released_pickle_loads_and_behaves_as_it_did(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    objects_0_2.write_recordings()
    saved = PICKLES[release][name]
    _, use = OBJECTS[release].get(name, (None, objects.rows))
    loaded = pickle.loads(saved["pickle"])
    again = pickle.loads(pickle.dumps(loaded))
    assert json.dumps(use(loaded)) == json.dumps(use(again)) == saved["gives"]


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("0.1.0", "batch pickled in a worker"),
        ("0.1.0", "BucketStream"),
        ("0.1.0", "report"),
        ("0.2.0", "ListBatch"),
    ],
)
@pytest.mark.integration
def test_a_released_pickle_loads_before_padcollate_is_imported(release, name, tmp_path):
    (tmp_path / "saved").write_bytes(PICKLES[release][name]["pickle"])
    code = "import pickle; print(type(pickle.load(open('saved', 'rb'))).__module__)"
    assert python("-c", code, cwd=tmp_path).stdout.startswith("padcollate.")


@pytest.mark.parametrize("old", sorted(MOVED))
def test_each_moved_name_is_found_under_its_old_module(old):
    path = ROOT.joinpath("padcollate", *old.split("."))
    assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists()
    for home, entries in MOVED[old].items():
        for entry in entries.split():
            names = entry.split(":")
            found = pickle.loads(f"cpadcollate.{old}\n{names[0]}\n.".encode())
            assert (found.__module__, found.__name__) == (f"padcollate.{home}", names[-1])


@pytest.mark.parametrize("name", ["bucket", "packing", "split"])
def test_a_stream_iterator_that_was_pickled_before_its_first_batch_loads(name):
    saved = pickle.loads((STORED / "0.2.0/stream-iterators-0.2.0.pkl").read_bytes())[name]
    assert list(pickle.loads(saved["pickle"])) == saved["gives"]
