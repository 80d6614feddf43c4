"""What users stored with a release opens whole."""

import json
import pickle
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from padcollate._compat.old_pickles import MOVED
from tests.oracles import lists, outline, paste, plain
from tests.processes import ROOT, on_ranks, python
from tests.release import loaders, objects, samplers

STORED = ROOT / "tests" / "stored"


def cases(pattern):
    return [case for path in sorted(STORED.glob(pattern)) for case in json.loads(path.read_text())]


def in_each_release(name):
    return [pytest.param(path, id=path.parent.name) for path in sorted(STORED.glob(f"*/{name}"))]


def unpickled(name):
    return pickle.loads((STORED / name).read_bytes())


CHECKPOINTS = unpickled("0.1.0/stream-checkpoints-0.1.0.pkl")
# The files named pickles-* also hold samplers, streams, reports and corpora, which need not load.
PICKLES = {
    path.relative_to(STORED).as_posix(): unpickled(path)
    for path in sorted([*STORED.glob("*/pickles-*.pkl"), *STORED.glob("*/rules.pkl")])
}
BATCHES = ("a stream's batch", "batch pickled in a worker")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.integration] if case["left"][0] >= 1000 else [])
        for case in cases("*/sampler-epochs.json")
    ],
    ids=lambda case: case["sampler"][3:70],
)
def test_a_stored_sampler_state_finishes_its_epoch_with_each_sample_once(case):
    shares = list(map(list, samplers.resumed(case["sampler"], case["ranks"], case["state"])))
    assert samplers.samples_in(shares) == case["left"]
    assert len(set(map(len, shares))) == 1


@pytest.mark.parametrize(
    "case", cases("*/loader-states.json"), ids=lambda case: f"{case['loader']}-{case['ranks']}"
)
def test_a_stored_loader_state_finishes_its_epoch_with_each_sample_once(case):
    loader = loaders.make(case["loader"])
    loader.load_state_dict(case["state"])
    assert loader.epoch == 1
    assert loaders.contents(loader) == case["left"] != []


@pytest.mark.parametrize("case", cases("*/sampler-states-*"), ids=lambda case: case["sampler"])
def test_an_earlier_sampler_state_continues_with_the_same_batches_or_on_other_ranks_samples(case):
    place = re.search(r"rank=\d, world_size=(\d)", case["sampler"])
    if not place or (ranks := int(place[1])) == case["state"]["settings"]["world_size"]:
        batches = iter(paste(case["sampler"]))
        batches.load_state_dict(case["state"])
        assert [next(batches) for _ in case["next"]] == case["next"]
    else:
        code = "pc." + case["sampler"].replace(place[0], "**place")
        shares = samplers.resumed(code, ranks, case["state"])
        left = Counter(index for share in shares for batch in share for index in batch)
        assert Counter(index for batch in case["next"] for index in batch) <= left


@pytest.mark.parametrize("saved", CHECKPOINTS, ids=lambda c: f"{c['stream']}-{c['workers']}")
def test_a_stream_checkpoint_with_no_state_resumes_with_the_same_batches(saved):
    make = getattr(pc, saved["stream"])
    stream = make(range(120), objects.LENGTHS.__getitem__, **saved["options"])
    loader = StatefulDataLoader(
        stream, batch_size=None, num_workers=saved["workers"], collate_fn=list
    )
    assert objects.rest(loader, saved["state"]) == saved["rest"]


@pytest.mark.parametrize(
    "saved",
    [saved for path in STORED.glob("*/stream-checkpoints.pkl") for saved in unpickled(path)],
    ids=lambda saved: f"{saved['stream']}-{saved['workers']}",
)
def test_a_stream_checkpoint_resumes_with_the_same_batches(saved):
    loader = objects.stream_loader(saved["stream"], saved["workers"])
    assert objects.rest(loader, pickle.loads(saved["state"])) == saved["rest"]


@pytest.mark.parametrize("case", cases("*/stream-states-*.json"), ids=lambda case: case["stream"])
def test_a_stored_stream_state_continues_with_the_same_batches(case):
    batches = iter(paste(case["stream"], Resumable=objects.Resumable))
    assert objects.rest(batches, case["state"]) == case["rest"]


@pytest.mark.parametrize(
    ("file", "name", "make"),
    [
        ("0.2.0", "split stream's state", lambda: iter(objects.STREAMS["split"]())),
        ("0.2.0", "stream checkpoint of two workers", lambda: objects.stream_loader("bucket", 2)),
        ("0.3.0", "interleaved stream's state", lambda: iter(objects.STREAMS["interleaved"]())),
        ("0.3.0", "state of even_steps", lambda: pc.even_steps(objects.stream_loader("bucket", 0))),
    ],
)
def test_a_pickled_stream_state_continues_with_the_same_batches(file, name, make):
    saved = PICKLES[f"{file}/pickles-{file}.pkl"][name]
    assert objects.rest(make(), pickle.loads(saved["pickle"])) == json.loads(saved["gives"])


def rest_of_even_steps(rank, saved):
    return [objects.rest(objects.even_steps_on_ranks(), case["state"]) for case in saved[rank]]


@pytest.mark.parametrize("file", in_each_release("even-steps-states.json"))
def test_stored_even_steps_states_continue_on_two_ranks(file):
    saved = json.loads(file.read_text())
    wanted = [[case["rest"] for case in rank] for rank in saved]
    assert on_ranks(2, rest_of_even_steps, saved) == wanted


@pytest.mark.filterwarnings("ignore:.*a sample has no value")
@pytest.mark.parametrize(
    ("file", "name"),
    [(f, name) for f in PICKLES for name in PICKLES[f] if name in (*objects.RULES, *BATCHES)],
)
def test_a_pickled_rule_transform_or_batch_loads_and_behaves_as_it_did(file, name):
    saved = PICKLES[file][name]
    use = objects.rows if name in BATCHES else objects.RULES[name][1]
    loaded = pickle.loads(saved["pickle"])
    again = pickle.loads(pickle.dumps(loaded))
    assert json.dumps(use(loaded)) == json.dumps(use(again)) == saved["gives"]


@pytest.mark.parametrize(
    ("release", "name"),
    [("0.1.0", "batch pickled in a worker"), ("0.1.0", "LogMel"), ("0.2.0", "ListBatch")],
)
@pytest.mark.integration
def test_a_pickle_loads_before_padcollate_is_imported(release, name, tmp_path):
    (tmp_path / "saved").write_bytes(PICKLES[f"{release}/pickles-{release}.pkl"][name]["pickle"])
    code = "import pickle; print(type(pickle.load(open('saved', 'rb'))).__module__)"
    assert python("-c", code, cwd=tmp_path).stdout.startswith("padcollate.")


@pytest.mark.parametrize("old", sorted(MOVED))
def test_each_moved_name_is_found_under_its_old_module(old):
    path = ROOT.joinpath("padcollate", *old.split("."))
    assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists()
    for home, names in MOVED[old].items():
        for name in names.split():
            found = pickle.loads(f"cpadcollate.{old}\n{name}\n.".encode())
            assert (found.__module__, found.__name__) == (f"padcollate.{home}", name)


@pytest.mark.parametrize("file", in_each_release("model.pt"))
def test_a_saved_model_keeps_its_transforms_and_rules(file):
    saved, made = torch.load(file, weights_only=False), objects.model()
    assert objects.features(saved) == objects.features(made)
    assert repr(saved.augment.masks) == repr(made.augment.masks)
    assert objects.padded_features(saved.rule) == objects.padded_features(made.rule)


@pytest.mark.parametrize("config", cases("*/config.json"))
def test_a_stored_config_of_every_rule_loads(config):
    assert pc.Collate.from_config(config) == objects.every_rule()


@pytest.mark.filterwarnings("ignore:.*a sample has no value")
@pytest.mark.parametrize("file", in_each_release("batches.pt"))
def test_a_stored_batch_of_every_type_loads(file):
    assert outline(torch.load(file, weights_only=True)) == outline(objects.every_batch())


def test_a_stored_config_loads():
    rules = {
        0: pc.Pad(
            dim=(-2, -1), value=float("-inf"), size=(8, 8), truncate="keep_end", dtype="float16"
        ),
        "target.boxes": pc.Ragged(shape=(None, 4), none="empty"),
        ("a", 1): pc.Bucket([4, 8], side="left", return_lengths=False),
        "ids": pc.PackRows(16, rows=2, position_start=2),
        "rows": pc.Sparse(layout="coo"),
        "steps": pc.PackSequence(),
        "meta": pc.Keep(),
    }
    config = json.loads((STORED / "0.1.0/config-v1.json").read_text())
    assert pc.Collate.from_config(config) == pc.Collate(
        rules, default="auto", skip_none=True, max_bytes=4096
    )


def test_stored_batches_load():
    batches = torch.load(STORED / "0.1.0/batches-v1.pt", weights_only=True)
    assert [type(batch).__name__ for batch in batches] == [
        "PaddedBatch",
        "RaggedBatch",
        "PackedRows",
    ]
    assert lists(batches[0].unbind()) == lists(batches[1].unbind()) == [[[1, 2, 3]], [[4]]]
    assert lists(batches[2].unbind()) == [[1, 2, 3], [4]]


def test_stored_nested_configs_and_batches_load():
    label = pc.Maybe(pc.Stack(shape=(), dtype=torch.int64), fill=-100)
    rules = {"items": pc.Each({0: pc.Pad(value="min"), 1: label}, default="auto")}
    config = json.loads((STORED / "0.2.0/config-v1-nested.json").read_text())
    assert pc.Collate.from_config(config) == pc.Collate(rules)
    batch = torch.load(STORED / "0.2.0/batches-v1-nested.pt", weights_only=True)
    assert plain(batch.unbind()) == [[[[1, 2], 7], [[3], None]], [[[4], 8]]]


@pytest.mark.parametrize(
    "case",
    [case for case in cases("*/sampler-epochs.json") if case["left"][0] < 5000],
    ids=lambda case: case["sampler"][3:70],
)
@pytest.mark.integration
def test_a_loader_finishes_a_stored_samplers_epoch_alone_or_from_inside_a_checkpoint(case):
    def loader(lengths, capacity=None, **options):
        count = len(next(iter(lengths.values())) if isinstance(lengths, dict) else lengths)
        options = {"lengths": lengths, "capacity": capacity, "shuffle": True, **options}
        return pc.make_loader(range(count), list, **options)

    makers = {"BucketBatchSampler": loader, "PackingBatchSampler": loader}
    names = {
        "pc": SimpleNamespace(**{name: getattr(pc, name) for name in pc.__all__} | makers)
    } | samplers.NAMES
    code = case["sampler"].removesuffix(".batch_sampler")
    checkpoint = StatefulDataLoader([0]).state_dict() | {"_sampler_iter_state": case["state"]}
    for state, ranks in [(case["state"], case["ranks"]), (checkpoint, 1)]:
        places = [{"rank": rank, "world_size": ranks} for rank in range(ranks)]
        loaders = [eval(code, names | {"place": place}) for place in places]
        for each in loaders:
            each.load_state_dict(state)
            each.set_epoch(case["state"]["epoch"])
        assert samplers.samples_in(each.batch_sampler for each in loaders) == case["left"]
