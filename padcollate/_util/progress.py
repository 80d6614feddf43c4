"""A progress bar that appears only once a job has proved slow."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_PATIENCE = 1.0
_REFRESH = 0.2


def track(
    items: Iterable[T], label: str, total: int | None, *, show: bool = True, each: int = 1
) -> Iterator[T]:
    """Yield `items`, each of which stands for `each` of `total`."""
    bar, due = None, time.monotonic() + _PATIENCE
    try:
        for done, item in enumerate(items):
            if show and time.monotonic() >= due:
                if bar is None:
                    from rich.console import Console
                    from rich.progress import Progress

                    # No refresh thread: a fork while another thread holds a lock hangs the child.
                    bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
                    task = bar.add_task(label, total=total)
                    bar.start()
                bar.update(task, completed=done * each, refresh=True)
                due = time.monotonic() + _REFRESH
            yield item
    finally:
        if bar is not None:
            bar.stop()
