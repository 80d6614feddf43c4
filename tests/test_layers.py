"""The shape of the code. import-linter checks the layers, by the contract in pyproject.toml."""

import ast
import functools
from collections import Counter, defaultdict

import pytest

from tests.processes import ROOT

PACKAGE = ROOT / "padcollate"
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


def test_no_folder_uses_anothers_private_names():
    """A subclass may use and override its base's. Named tuples and IPython have their own."""
    owners, uses = defaultdict(set), set()
    for module in MODULES:
        folder = module.partition(".")[0]
        for node in nodes(module, ast.FunctionDef, ast.ClassDef):
            owners[node.name].add(folder)
        for node in nodes(module, ast.Name):
            if isinstance(node.ctx, ast.Store):
                owners[node.id].add(folder)
        for node in nodes(module, ast.ImportFrom):
            if node.module.startswith("padcollate."):
                uses |= {(folder, alias.name) for alias in node.names}
        for node in nodes(module, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                uses.add((folder, node.attr))
            elif isinstance(node.ctx, ast.Store):
                owners[node.attr].add(folder)
    private = {name for name in owners if name[0] == "_" and name[-1] != "_"} - {"_fields"}
    foreign = {(folder, name) for folder, name in uses if folder not in owners[name]}
    # The names in _compat are other libraries'.
    assert {use for use in foreign if use[1] in private and use[0] != "_compat"} == set()


@pytest.mark.parametrize(
    ("names", "home"),
    [
        ({"empty", "empty_like", "new_empty", "empty_strided"}, "memory.allocate"),
        ({"_getframe", "f_back", "f_locals"}, "_compat.callers"),
    ],
)
def test_uninitialised_memory_and_stack_frames_have_one_home(names, home):
    collating = ("collate", "fields", "results", "memory", "structure")
    searched = [m for m in MODULES if home == "_compat.callers" or m.startswith(collating)]
    assert {m for m in searched if names & {n.attr for n in nodes(m, ast.Attribute)}} == {home}


@pytest.mark.parametrize("rule", ["dense", "joined", "sparse"])
def test_built_in_rules_reach_values_and_memory_only_through_field(rule):
    module, inner = f"collate.rules.{rule}", ("memory", "fields.column", "fields.convert")
    assert [target for target in imports(module) if target.startswith(inner)] == []
    names = {alias.name for node in nodes(module, ast.ImportFrom) for alias in node.names}
    assert names.isdisjoint({"Arrays", "validate_arrays", "read_plain", "stack_quickly"})


def test_a_class_name_means_one_thing():
    names = Counter(node.name for module in MODULES for node in nodes(module, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
