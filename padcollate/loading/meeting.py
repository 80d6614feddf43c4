"""Let the ranks compare what they are about to read, once in each pass.

They meet in the process group's key-value store. A collective would need a group of its own, or
would pair up with the model's if only some ranks came.
"""

import json
import os
import time
import uuid
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from padcollate._compat import torch_private
from padcollate.sampling.ranks import Place, process_group

# The seconds after which a waiting rank says why.
PATIENCE = 30.0

_ONE_RANK_ONLY = "To read all the data on one rank alone, give make_loader shard=False."
_SAME_DATA = (
    "Give make_loader the same data, seed and limits on every rank, and call set_epoch and "
    f"load_state_dict on all of them or none. {_ONE_RANK_ONLY}"
)

# For each job, which copy of a share this process holds, by the share.
_copies: WeakKeyDictionary[Any, dict[Place, int]] = WeakKeyDictionary()


def meeting_for(place: Place) -> "Meeting | None":
    """None if there is nobody to meet: in one process, or where ranks are only simulated."""
    job = process_group()
    if job is None or place.rank is None or place.world_size == 1:
        return None
    copies, unused = divmod(job.world_size, place.world_size)
    if unused or (copies == 1 and place != job):
        return None
    return Meeting(place, copies)


class Meeting:
    """Joins one reader of each share. Where several processes read each, they meet in sets."""

    _has_reported = False

    def __init__(self, place: Place, copies: int) -> None:
        self._store = torch_private.default_store()
        self._rank, self._size = place
        known = _copies.setdefault(dist.group.WORLD, {})
        if copies > 1 and place not in known:
            known[place] = self._store.add(f"padcollate/{self._size}/readers/{self._rank}", 1)
        self._prefix = f"padcollate/{self._size}/{known.get(place, 0) % copies}"
        # A job that is restarted may have the same store.
        self._failure = f"padcollate/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"

    def agree(self, facts: dict[str, Any], offer: Any = None, advice: str = _SAME_DATA) -> Any:
        """Wait for all ranks, and return rank 0's `offer`. All raise if their `facts` differ."""
        self.forget_failure()
        own = {"facts": json.loads(json.dumps(facts)), "offer": offer, "reply": uuid.uuid4().hex}
        verdict = self._follow(own) if self._rank else self._lead(own)
        if verdict["difference"]:
            raise ValueError(
                f"The ranks do not read the same batches: {verdict['difference']}. {advice}"
            )
        return verdict["offer"]

    def report_failure(self, error: BaseException) -> None:
        """Tell any rank that waits for this one, which may never come."""
        text = f"Rank {dist.get_rank()} could not read a batch: {type(error).__name__}: {error}"
        self._store.set(self._failure, text[:4000].encode(errors="replace").decode())
        Meeting._has_reported = True

    def forget_failure(self) -> None:
        """Take the report back, if this process has caught its error and goes on."""
        if Meeting._has_reported:
            Meeting._has_reported = False
            self._store.delete_key(self._failure)

    def _reported_failure(self) -> str | None:
        # Unlike `get`, this does not wait for a key that is missing.
        text: bytes = self._store.compare_set(self._failure, "null", "null")
        if text == b"null":
            return None
        return text.decode()

    def _lead(self, own: dict[str, Any]) -> dict[str, Any]:
        keys = [f"{self._prefix}/{rank}" for rank in range(1, self._size)]
        # Those that are waiting write theirs again, so nothing of an earlier meeting is left.
        self._store.multi_set(keys, ["null"] * len(keys))
        self._wait_until(lambda: b"null" not in self._store.multi_get(keys))
        others = list(map(json.loads, self._store.multi_get(keys)))

        verdict = {"difference": _difference(own, others), "offer": own["offer"]}
        replies = [f"{self._prefix}/{other['reply']}" for other in others]
        self._store.multi_set(replies, [json.dumps(verdict)] * len(replies))
        # The store may end with this process, so it stays until all have their reply.
        self._wait_until(lambda: not any(self._store.check([reply]) for reply in replies))
        return verdict

    def _follow(self, own: dict[str, Any]) -> dict[str, Any]:
        reply = f"{self._prefix}/{own['reply']}"

        def is_answered() -> bool:
            self._store.set(f"{self._prefix}/{self._rank}", json.dumps(own))
            return bool(self._store.check([reply]))

        self._wait_until(is_answered)
        verdict: dict[str, Any] = json.loads(self._store.get(reply))
        self._store.delete_key(reply)
        return verdict

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        reason = (
            f"Rank {dist.get_rank()} is waiting for the other ranks to read this loader too, since "
            f"it gives each only a share of the data. {_ONE_RANK_ONLY}"
        )
        start, has_warned = time.monotonic(), False
        while not is_done():
            waited = time.monotonic() - start
            if failure := self._reported_failure():
                raise RuntimeError(failure)
            if waited > self._store.timeout.total_seconds():
                raise RuntimeError(f"The process group's timeout has passed. {reason}")
            if waited > PATIENCE and not has_warned:
                has_warned = True
                warnings.warn(reason, stacklevel=2)
            time.sleep(min(0.25, 0.0005 + waited / 10))


def _difference(own: dict[str, Any], others: list[dict[str, Any]]) -> str | None:
    """The first fact that differs between rank 0 and another."""
    for rank, other in enumerate(others, 1):
        for name in own["facts"] | other["facts"]:
            ours, theirs = own["facts"].get(name), other["facts"].get(name)
            if ours != theirs:
                return f"{name} is {ours!r:.80} on rank 0, and {theirs!r:.80} on rank {rank}"
    return None
