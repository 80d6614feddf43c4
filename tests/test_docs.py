"""Every example in the manual runs, and prints what the manual says."""

import json
import re
import shlex

import pytest
import torch
from torch.utils.data import DataLoader

import padcollate as pc
from tests.oracles import loading_error
from tests.processes import ROOT, python, torchrun

PAGES = [
    *(ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted((ROOT / "docs").glob("*.md")),
]
BLOCK = re.compile(
    r"^```(python|console)\n(.*?)^```\n(?:```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)
MARK = "<next example>"


def as_python(language, code):
    if language == "python":
        return code
    commands = [shlex.split(line)[1:] for line in code.splitlines()]
    return "from _padcollate_command import main\n" + "".join(
        f"assert main({c}) == 0\n" for c in commands
    )


def run(blocks, name, folder):
    """What each of a page's examples prints."""
    script = folder / "examples.py"
    script.write_text("".join(f"{as_python(kind, code)}print({MARK!r})\n" for kind, code in blocks))
    ranks = 2 if name == "distributed.md" else 1
    out = (torchrun if ranks == 2 else python)(script, cwd=folder).stdout
    assert out.count(MARK) == ranks * len(blocks)
    return out.split(f"{MARK}\n")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
@pytest.mark.integration
def test_examples(page, tmp_path):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    assert len(blocks) >= page.read_text("utf-8").count("```python")
    outputs = run([(kind, code) for kind, code, _ in blocks], page.name, tmp_path)
    for (_, _, shown), printed in zip(blocks, outputs):
        assert printed == shown or not shown


def manual():
    """The language and code of each page's examples."""
    found = {page.name: BLOCK.findall(page.read_text("utf-8")) for page in PAGES}
    return {name: [[kind, code] for kind, code, _ in found[name]] for name in found if found[name]}


# The steps that the changelog lists, as changes to the released examples.
UPGRADES = {'attention="varlen"\n': 'attention="varlen", model=model\n'}


def upgraded(code):
    for old, new in UPGRADES.items():
        code = code.replace(old, new)
    return code


def released_examples():
    """The last release's pages, but for those whose examples `test_examples` runs unchanged."""
    today = list(manual().values())
    for path in sorted(ROOT.glob("tests/stored/*/manual-*.json")):
        for name, blocks in json.loads(path.read_text("utf-8")).items():
            if blocks not in today:
                blocks = [(kind, upgraded(code)) for kind, code in blocks]
                yield pytest.param(name, blocks, id=f"{path.parent.name}-{name}")


@pytest.mark.integration
@pytest.mark.parametrize(("name", "blocks"), list(released_examples()))
def test_the_examples_of_the_released_manual_still_run(name, blocks, tmp_path):
    assert len(run(blocks, name, tmp_path)) > len(blocks)


def anchor_of(heading):
    """As repository hosts and the site both make it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [anchor_of(heading) for heading in headings], f"{target}#{anchor}"


def test_the_manual_is_short():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 15_000


def test_no_example_is_long_or_needs_glue():
    programs = sorted(ROOT.glob("examples/*.py"))
    assert [path.name for path in programs if len(path.read_text("utf-8").splitlines()) > 150] == []
    glue = re.compile(
        "even_batches|use_distributed_sampler|epoch_progress|get_train_dataloader|method=.?.tight"
    )
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*"), *programs]
    assert [path.name for path in files if glue.search(path.read_text("utf-8"))] == []


def test_the_readmes_crash_and_error_are_the_real_ones():
    text = (ROOT / "README.md").read_text("utf-8")
    crash = re.search(r"```py\n(.*?)```", text, re.DOTALL)[1]
    shown = re.search(r"```text\n(cannot collate.*?)\.\.\.\n```", text, re.DOTALL)[1]
    making, loading, error = crash.splitlines()
    names = {"torch": torch, "DataLoader": DataLoader, "list": lambda loader: loader}
    exec(making, names)
    assert error.removeprefix("# RuntimeError: ") in loading_error(
        eval(loading, names), RuntimeError
    )
    loader = DataLoader(names["dataset"], 4, num_workers=1, collate_fn=pc.default_collate)
    assert shown in loading_error(loader)


@pytest.mark.parametrize(("page", "least"), [("docs/architecture.md", 30), ("CONTRIBUTING.md", 8)])
def test_every_file_that_a_page_for_contributors_names_exists(page, least):
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / page).read_text("utf-8")))
    places = (ROOT, ROOT / "padcollate", ROOT / "tests" / "release")
    assert len(named) >= least
    assert [name for name in named if not any((p / name).exists() for p in places)] == []


def test_the_architecture_page_names_every_folder():
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    folders = [path.parent.name for path in ROOT.glob("padcollate/*/__init__.py")]
    assert [name for name in folders if f"`{name}`" not in text] == []
