"""What an editor says of a user's program."""

import re

import pytest

from tests.processes import ROOT, python

PROGRAM = """
import padcollate as pc

rows = [[1], [2, 3]]
loader = pc.make_loader(rows, lengths=[1, 2], budget=4, method="tight", num_workers=2)
loader.batch_sampler.set_epoch(1)
waste: float = loader.batch_sampler.stats().waste
pc.make_loader(rows, lengths=[1, 2], budget=4, method="tite")  # wrong
pc.make_loader(rows, lengths=[1, 2], budget=4, oversized="drop")  # wrong
loader.batch_sampler.set_epoch("1")  # wrong
pc.Pad(side="top")  # wrong
pc.Padd()  # wrong
"""


@pytest.mark.integration
def test_a_type_checker_finds_the_mistakes_and_nothing_else(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    code = f"from mypy import api; print(api.run([{str(program)!r}])[0])"
    found = re.findall(r"program\.py:(\d+): error", python("-c", code, cwd=ROOT).stdout)
    wrong = [number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line]
    assert list(map(int, found)) == wrong
