"""The reference lists every public name, and each has a docstring for it to show."""

import dataclasses
import inspect
import re

import pytest

import padcollate as pc
from tests.processes import ROOT

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (pc, pc.audio, pc.vision, pc.testing)
    for name in module.__all__
}
PAGES = sorted((ROOT / "docs" / "reference").glob("*.rst"))


def names_on(page):
    """Apart from modules, which are there for their docstrings."""
    return re.findall(r"^\.\. auto(?!module)\w+:: ([\w.]+)", page.read_text("utf-8"), re.MULTILINE)


def own_classes(kind):
    return [cls for cls in kind.__mro__ if cls.__module__.startswith("padcollate")]


def fields(kind):
    """The attributes that the class's docstring must describe."""
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind) if field.name[0] != "_"}
    return set(getattr(kind, "_fields", ()))


def methods(kind):
    """The names of the public methods and properties."""
    names = {name for cls in own_classes(kind) for name in vars(cls) if not name.startswith("_")}
    for name in sorted(names - fields(kind)):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, property) or inspect.isroutine(member):
            yield name


def has_docstring(kind, name):
    return any(vars(cls)[name].__doc__ for cls in own_classes(kind) if name in vars(cls))


def test_every_public_name_is_in_the_reference_once():
    assert sorted(name for page in PAGES for name in names_on(page)) == sorted(PUBLIC)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_entry_page_lists_the_names_on_each_page(page):
    lines = (ROOT / "docs" / "reference.md").read_text("utf-8").splitlines()
    (row,) = [line for line in lines if f"(reference/{page.name})" in line]
    assert re.findall(r"`(\w+)`", row) == [name.rpartition(".")[2] for name in names_on(page)]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_and_member_is_described(name):
    value = PUBLIC[name]
    # Dataclasses and named tuples that have no docstring are given their signature.
    assert value.__doc__
    assert not value.__doc__.startswith(f"{value.__name__}(")
    if inspect.isclass(value):
        assert [member for member in methods(value) if not has_docstring(value, member)] == []
        texts = [cls.__doc__ or "" for cls in own_classes(value)]
        labels = re.findall(r"^\s+([\w, ]+): ", "\n".join(texts), re.MULTILINE)
        assert fields(value) <= set(", ".join(labels).split(", "))
