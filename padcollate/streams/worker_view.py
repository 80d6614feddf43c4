"""What `get_worker_info()` returns inside a stream's source."""

import contextlib
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from padcollate._compat.torch_private import replaced_worker


class WorkerView:
    """Unless the source is to split itself, it cannot see which worker it is in.

    Otherwise a dataset that splits itself from inside some wrapper would be split twice.
    """

    def __init__(self, *, splits_itself: bool) -> None:
        self._splits_itself = splits_itself
        self._info = get_worker_info()
        self._needs_worker = False

    def shown(self, seed: int) -> contextlib.AbstractContextManager[None]:
        """The context in which the source is read."""
        if self._splits_itself:
            return contextlib.nullcontext()
        return replaced_worker(self._stand_in(seed) if self._needs_worker else None)

    def adapt_to(self, error: AttributeError) -> bool:
        """If the source failed for want of a worker, show it one from now on, and return True."""
        # Only a source that cannot do without a worker gets a stand-in. One that tests for None
        # could take another order with it, and stored positions rely on the order.
        is_hidden = self._info is not None and not self._splits_itself
        is_about_worker = error.obj is None and error.name in vars(self._stand_in(0))
        if self._needs_worker or not is_hidden or not is_about_worker:
            return False
        self._needs_worker = True
        return True

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Warn if a source that is said to split itself gives samples without asking how."""
        if not self._splits_itself or self._info is None or self._info.num_workers == 1:
            yield
            return
        with replaced_worker(watcher := _Watcher(self._info)):
            yield
        if not watcher.asked and watcher.id == 1:
            warnings.warn(
                "shard=False says that the source splits itself between workers, but it has not "
                "read get_worker_info().id. Unless it splits itself in another way, every worker "
                "gives the same samples. To have them shared out, pass shard=True.",
                stacklevel=2,
            )

    def _stand_in(self, seed: int) -> SimpleNamespace:
        dataset = getattr(self._info, "dataset", None)
        return SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=dataset)


class _Watcher:
    """A worker's information, which notes whether its `id` is read."""

    asked = False

    def __init__(self, info: Any) -> None:
        self._info = info

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.asked |= name == "id"
        return getattr(self._info, name)
