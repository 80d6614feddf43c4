"""What importing padcollate does, and leaves alone."""

import ast
import json
import sys

import pytest
import torch

import padcollate as pc
from padcollate.collate import registry
from tests.processes import ROOT, python


@pytest.mark.integration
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


FIRST_IMPORT = """
import json, sys
seen = []
class Hook:
    def find_spec(self, name, path, target=None):
        seen.append(name)
sys.meta_path.insert(0, Hook())
import padcollate, torch
finders = [type(finder).__module__ for finder in sys.meta_path]
loaded = torch.load("batch.pt", weights_only=True).lengths.tolist()
print(json.dumps([seen, finders, loaded, padcollate.available()]))
"""


@pytest.mark.integration
def test_importing_padcollate_first_leaves_hooks_alone_and_declares_its_results_and_rules(tmp_path):
    torch.save(pc.Pad()([[1], [2, 3]]), tmp_path / "batch.pt")
    seen, finders, loaded, available = json.loads(python("-c", FIRST_IMPORT, cwd=tmp_path).stdout)
    assert "torch" in seen
    assert "padcollate" not in str(finders)
    assert loaded == [1, 2]
    exported = [getattr(module, name) for module in (pc, pc.audio) for name in module.__all__]
    rules = {registry.name_of(kind) for kind in exported if isinstance(kind, type)} - {None}
    assert set(available) == rules


def test_type_checkers_are_shown_the_names_that_load():
    tree = ast.parse((ROOT / "padcollate" / "__init__.py").read_text())
    (block,) = [node for node in tree.body if isinstance(node, ast.If)]
    shown = {(node.module, alias.asname) for node in block.body for alias in node.names}
    loaded = {(f"padcollate.{home}", name) for name, home in pc._HOMES.items()}
    assert shown == loaded | {("padcollate", name) for name in pc._SUBMODULES}
