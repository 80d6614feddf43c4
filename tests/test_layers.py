"""The shape of the code: imports point down the layers, and delicate things have one home."""

import ast
import functools
import graphlib
from collections import Counter

import pytest

from tests.processes import ROOT

PACKAGE = ROOT / "padcollate"
LAYERS = [
    {"__main__"},
    {"cli", "testing"},
    {"check"},
    {"audio", "vision", "huggingface"},
    {"loading"},
    {"streams", "device"},
    {"collate"},
    {"sampling"},
    {"rules", "registry"},
    {"fields"},
    {"results", "memory", "frameworks"},
    {"structure"},
    {"errors", "_compat", "_util"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
# Calling a rule builds a Collate.
UPWARD = {("rules.base", "collate")}

MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


@functools.cache
def walked(module):
    return list(ast.walk(MODULES[module]))


def nodes(module, *kinds):
    return [node for node in walked(module) if isinstance(node, kinds)]


def imports(module):
    """Those in functions and under TYPE_CHECKING too."""
    for node in nodes(module, ast.ImportFrom):
        if node.module.partition(".")[0] == "padcollate":
            base = node.module.removeprefix("padcollate").lstrip(".")
            for alias in node.names:
                inner = f"{base}.{alias.name}".lstrip(".")
                if inner in MODULES or base:
                    yield inner if inner in MODULES else base


def test_imports_point_down_the_layers():
    pairs = {(module, target) for module in MODULES for target in imports(module)}
    upward = {(a, b) for a, b in pairs if DEPTH[a.split(".")[0]] > DEPTH[b.split(".")[0]]}
    assert upward == UPWARD


def test_there_is_no_other_import_circle():
    graph = {m: {t for t in imports(m) if (m, t) not in UPWARD} for m in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    ("names", "home"),
    [
        ({"empty", "empty_like", "new_empty", "empty_strided"}, "memory.allocate"),
        ({"_getframe", "f_back", "f_locals"}, "_compat.callers"),
    ],
)
def test_uninitialised_memory_and_stack_frames_have_one_home(names, home):
    collating = ("collate", "rules", "fields", "results", "memory", "structure")
    searched = [m for m in MODULES if home == "_compat.callers" or m.startswith(collating)]
    assert {m for m in searched if names & {n.attr for n in nodes(m, ast.Attribute)}} == {home}


@pytest.mark.parametrize("rule", ["dense", "joined", "sparse"])
def test_built_in_rules_reach_values_and_memory_only_through_field(rule):
    module, inner = f"rules.{rule}", ("memory", "fields.column", "fields.convert")
    assert [target for target in imports(module) if target.startswith(inner)] == []
    names = {alias.name for node in nodes(module, ast.ImportFrom) for alias in node.names}
    assert names.isdisjoint({"Arrays", "validate_arrays", "read_plain", "stack_quickly"})


def test_a_class_name_means_one_thing():
    names = Counter(node.name for module in MODULES for node in nodes(module, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
