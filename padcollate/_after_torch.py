"""Import a module as soon as torch is imported, without importing torch.

A default `torch.load` opens a saved batch only if the result types have been declared to torch,
and that must hold whichever of the two packages is imported first. Importing torch up front would
do it, but would add seconds to `padcollate --help`.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _Follower:
    def __init__(self, name: str) -> None:
        self.name = name

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname == "torch" else None
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_follow(module: ModuleType) -> None:
            run(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            importlib.import_module(self.name)

        spec.loader.exec_module = run_and_follow  # type: ignore[method-assign]
        return spec


def import_after_torch(name: str) -> None:
    if "torch" in sys.modules:
        importlib.import_module(name)
    else:
        sys.meta_path.insert(0, _Follower(name))
