import argparse
import importlib
import logging
import os
import platform
import subprocess
import sys
import warnings
from importlib import metadata

import torch

from benchmarks.data import DATA, ROOT

SECTIONS = (
    "collation",
    "defaults",
    "nested",
    "columnar",
    "workers",
    "device",
    "ranks",
    "tokens",
    "trainer",
    "audio",
    "seeking",
    "crops",
    "recordings",
    "bucketing",
    "steps",
    "loader",
    "streams",
    "fields",
    "packing",
    "checking",
    "growth",
    "training",
    "embedding",
    "revision",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    sections = parser.parse_args().sections or SECTIONS
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if not DATA.is_dir():
        parser.error(f"{DATA} does not exist. Set PADCOLLATE_DATA: see docs/benchmarks.md")
    peers = ("torch", "torchaudio", "numpy", "speechbrain", "lhotse", "transformers", "spdl-core")
    peers += ("sentence-transformers",)
    installed = [found for name in peers for found in metadata.distributions(name=name)]
    versions = ", ".join(f"{found.name} {found.version}" for found in installed)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
    sys.stdout.flush()
    for section in sections:
        # Each in its own process, so that none inherits another's imports and heap.
        code = f"from benchmarks.__main__ import run; run({section!r})"
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def run(section: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    importlib.import_module(f"benchmarks.{section}").run()


if __name__ == "__main__":
    main()
