"""What a release promises: its names, its signatures and the formats that users store."""

import ast
import dataclasses
import inspect
import json
import re
import sys

import pytest
import torch

import padcollate as pc
from tests.oracles import lists, paste, plain
from tests.processes import ROOT, python

STORED = ROOT / "tests" / "stored"
# Users receive these and never make them.
RECEIVED = ("BatchIterator", "Prefetcher", "Problem", "Report", "Stats", "StreamIterator")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    bare = [
        p.replace(default=p.default.__name__)
        if p.default is not p.empty and callable(p.default)
        else p
        for p in bare
    ]
    return str(inspect.Signature(bare))


def members(name, kind):
    own = [cls for cls in kind.__mro__ if cls.__module__.startswith("padcollate")]
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in sorted({*fields, *(key for cls in own for key in vars(cls) if key[0] != "_")}):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def surface():
    for module in (pc, pc.audio, pc.vision, pc.testing):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{full} < {value.__base__.__name__}"
                continue
            yield full if name in RECEIVED else full + signature(value)
            yield from members(full, value) if inspect.isclass(value) else ()
    report, sampler = pc.check_dataset([]), pc.BucketBatchSampler([], batch_size=1)
    for returned in (report, report.problems[0], iter(sampler), sampler.stats()):
        yield from members(type(returned).__name__, type(returned))


def parsed(line):
    """A line's name, and its parameters or else what follows the name."""
    name, rest = re.fullmatch(r"([\w.]+)(.*)", line).groups()
    if not rest.startswith("("):
        return name, rest
    return name, inspect.signature(eval(f"lambda {rest[1:-1]}: None", {"torch": torch}))


def still_accepts(now, then):
    """Whether every call that `then` took means the same to `now`."""
    if isinstance(now, str) or isinstance(then, str):
        return now == then
    old, new = then.parameters, now.parameters
    by_place = [[p for p in ps.values() if p.kind < p.KEYWORD_ONLY] for ps in (old, new)]
    added = [p for name, p in new.items() if name not in old]
    return (
        all(new.get(name) == p for name, p in old.items())
        and by_place[1][: len(by_place[0])] == by_place[0]
        and all(p.default is not p.empty for p in added)
    )


def removals(now, then):
    found = dict(map(parsed, now))
    pairs = [(line, *parsed(line)) for line in then]
    return [line for line, name, old in pairs if not still_accepts(found.get(name, "gone"), old)]


@pytest.mark.parametrize(
    "record", sorted(STORED.glob("*/surface*.txt")), ids=lambda path: path.name
)
def test_no_recorded_name_or_argument_is_removed(record):
    assert removals(surface(), record.read_text().splitlines()) == []


@pytest.mark.parametrize(
    ("now", "removed"),
    [
        (["f(a, b=1, *, c=2)", "g"], False),
        (["f(a, b=1, d=0, *, e=0, c=2)"], False),
        ([], True),
        (["f(a, *, c=2)"], True),
        (["f(a, b=3, *, c=2)"], True),
        (["f(a, d=0, b=1, *, c=2)"], True),
        (["f(a, *, b=1, c=2)"], True),
        (["f(a, b=1, *, c=2, d)"], True),
    ],
)
def test_the_surface_check_allows_additions_and_nothing_else(now, removed):
    assert bool(removals(now, ["f(a, b=1, *, c=2)"])) == removed


@pytest.mark.parametrize(
    "case",
    [
        case
        for path in sorted(STORED.glob("*/sampler-states-*"))
        for case in json.loads(path.read_text())
    ],
    ids=lambda case: case["sampler"],
)
def test_a_stored_sampler_state_continues_with_the_same_batches(case):
    batches = iter(paste(case["sampler"]))
    batches.load_state_dict(case["state"])
    assert [next(batches) for _ in case["next"]] == case["next"]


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


def test_using_padcollate_loads_no_other_package_and_changes_nothing_in_torch():
    code = """
import sys, numpy.random, torch, torch.multiprocessing as mp
from multiprocessing.reduction import ForkingPickler
from torch.utils.data._utils.collate import default_collate_fn_map

def state():
    packages = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
    tables = dict(ForkingPickler._extra_reducers), dict(default_collate_fn_map)
    return packages - {"padcollate"}, tables, torch.get_num_threads(), mp.get_sharing_strategy()

before = state()
from padcollate import *
Collate()([[1], [2, 3]])
print(state() == before)
"""
    assert python("-c", code).stdout == "True\n"


@pytest.mark.parametrize(
    ("module", "use", "extra"),
    [
        ("cv2", lambda: pc.vision.OrbFeatures(), "vision"),
        ("matplotlib.figure", lambda: pc.check_dataset([[1]]).plot(), "plot"),
        ("hypothesis", lambda: __import__("padcollate.testing"), "testing"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, use, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "padcollate.testing", raising=False)
    with pytest.raises(ImportError, match=rf"padcollate\[{extra}\]"):
        use()


HOOK = """
import sys
class Hook:
    def find_spec(self, name, path, target=None):
        if name == "torch":
            print("fired")
sys.meta_path.insert(0, Hook())
"""


def test_another_librarys_import_hook_on_torch_fires():
    assert "fired" in python("-c", f"{HOOK}import padcollate, torch").stdout


def test_importing_padcollate_installs_no_import_hook():
    code = "import sys, padcollate; print([type(finder).__module__ for finder in sys.meta_path])"
    assert "padcollate" not in python("-c", code).stdout


def test_stored_nested_configs_and_batches_load():
    label = pc.Maybe(pc.Stack(shape=(), dtype=torch.int64), fill=-100)
    rules = {"items": pc.Each({0: pc.Pad(value="min"), 1: label}, default="auto")}
    config = json.loads((STORED / "0.2.0/config-v1-nested.json").read_text())
    assert pc.Collate.from_config(config) == pc.Collate(rules)
    batch = torch.load(STORED / "0.2.0/batches-v1-nested.pt", weights_only=True)
    assert plain(batch.unbind()) == [[[[1, 2], 7], [[3], None]], [[[4], 8]]]


def test_type_checkers_are_shown_the_names_that_load():
    tree = ast.parse((ROOT / "padcollate" / "__init__.py").read_text())
    (block,) = [node for node in tree.body if isinstance(node, ast.If)]
    shown = {(node.module, alias.asname) for node in block.body for alias in node.names}
    loaded = {(f"padcollate.{home}", name) for name, home in pc._HOMES.items()}
    assert shown == loaded | {("padcollate", name) for name in pc._SUBMODULES}
