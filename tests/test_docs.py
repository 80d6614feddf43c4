"""Every example in the manual runs, and prints what the manual says."""

import re
import shlex

import nbclient
import nbformat
import pytest

from tests.processes import ROOT, python, torchrun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^```(python|console)\n(.*?)^```\n(?:```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)
MARK = "<next example>"


def as_python(language, code):
    if language == "python":
        return code
    commands = [shlex.split(line)[1:] for line in code.splitlines()]
    return "from padcollate.cli import main\n" + "".join(
        f"assert main({c}) == 0\n" for c in commands
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_examples(page, tmp_path):
    blocks = BLOCK.findall(page.read_text())
    assert len(blocks) >= page.read_text().count("```python")
    script = tmp_path / "examples.py"
    script.write_text(
        "".join(f"{as_python(kind, code)}print({MARK!r})\n" for kind, code, _ in blocks)
    )
    ranks = 2 if page.name == "distributed.md" else 1
    out = (torchrun if ranks == 2 else python)(script, cwd=tmp_path).stdout
    assert out.count(MARK) == ranks * len(blocks)
    for (_, _, shown), printed in zip(blocks, out.split(f"{MARK}\n")):
        assert printed == shown or not shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_notebooks_run_and_are_saved_with_their_pictures(number, tmp_path):
    (path,) = (ROOT / "notebooks").glob(f"{number}-*.ipynb")
    notebook = nbformat.read(path, 4)
    saved = pictures(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=240)
    assert pictures(notebook) == saved > 0
