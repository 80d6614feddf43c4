"""Run the recipes in docs/corpora.md."""

import io
import re
import warnings
from pathlib import Path

import numpy as np

import padcollate as pc
from padcollate.audio import AudioFiles, load
from tests.processes import ROOT

MANUAL = ROOT / "docs" / "corpora.md"


def recipes(corpus):
    """The code in a corpus's row of the manual's table, or in the section that the row links to."""
    (cell,) = re.findall(rf"^\| {re.escape(corpus)} \| (.*) \|$", MANUAL.read_text("utf-8"), re.M)
    if not (link := re.fullmatch(r"\[(\d) lines\]\(#(.*)\)", cell)):
        return [f"clips = {call}" for call in re.findall("`(.*?)`", cell)]
    section = rf"^### {link[2].replace('-', ' ')}\n.*?^```py\n(.*?)^```"
    (code,) = re.findall(section, MANUAL.read_text("utf-8"), re.M | re.S | re.I)
    assert len(code.splitlines()) == int(link[1]) <= 6
    return [code]


def follow(corpus, number=0, result="clips", **modules):
    """Run a recipe in the working directory. It must give no warning of ours."""
    names = {"AudioFiles": AudioFiles, "load": load, "Path": Path, "np": np, "pc": pc, "io": io}
    names |= modules
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        exec(recipes(corpus)[number], names)
    return names[result]
