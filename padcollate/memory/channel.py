"""The socket through which other processes get access to a worker's shared-memory buffers.

It is used when a buffer is created or freed, not for each batch. Its address is in Linux's abstract
namespace, so it leaves no file behind.
"""

import contextlib
import os
import re
import selectors
import socket
import struct
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from padcollate.memory.pool import Pool

_PREFIX = "padcollate-"
# The named requests. Any other request is the key of a buffer.
_WATCH, _GIVE_UP = b"watch", b"give up"
_LONGEST_REQUEST = 64
_RETRY_SECONDS = 0.25
_PATIENCE_SECONDS = 2.0
_CREDENTIALS = struct.Struct("iII")


class Server:
    """Serves requests to a pool in a thread, since a worker may be idle or busy for long."""

    def __init__(self, pool: "Pool") -> None:
        self.address = f"\0{_PREFIX}{os.getuid()}-{os.urandom(12).hex()}"
        self._pool = pool
        self._watchers: list[socket.socket] = []
        self._listener = _new_socket(None)
        self._listener.bind(self.address)
        self._listener.listen()
        _user_of(self._listener)  # a sandbox may refuse this, and then nobody could be let in
        self._selector = selectors.PollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ, self._listener)
        threading.Thread(target=self._serve, name="padcollate buffers", daemon=True).start()

    def notify(self) -> None:
        """Tell the receivers that some buffer has been retired."""
        for watcher in self._watchers.copy():
            with contextlib.suppress(OSError):
                watcher.send(b"!", socket.MSG_NOSIGNAL)

    def hang_up(self) -> None:
        """Wait for the receivers to unmap, so that the memory is free when the loader has ended."""
        for watcher in self._watchers.copy():
            with contextlib.suppress(OSError):
                watcher.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._watchers and time.monotonic() < deadline:
            time.sleep(0.0005)

    def close_inherited(self) -> None:
        """Close the sockets in a forked child, or receivers would not notice the worker's death."""
        for key in self._selector.get_map().values():
            key.data.close()

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select(self._pool.trim()):
                if key.data is self._listener:
                    self._accept()
                else:
                    self._answer(key.data)

    def _accept(self) -> None:
        try:
            peer, _ = self._listener.accept()
        except OSError:  # no descriptor is free
            self._pool.give_up()
            time.sleep(_RETRY_SECONDS)
            return
        with contextlib.suppress(OSError):
            if _user_of(peer) in (0, os.getuid(), os.geteuid()):
                peer.setblocking(False)
                self._selector.register(peer, selectors.EVENT_READ, peer)
                return
        peer.close()

    def _answer(self, peer: socket.socket) -> None:
        with contextlib.suppress(OSError):
            request = peer.recv(_LONGEST_REQUEST)
            if request == _WATCH:
                self._watchers.append(peer)
                self.notify()
                return
            if request == _GIVE_UP:
                self._pool.give_up()
            elif (descriptor := self._pool.descriptor(request)) is not None:
                socket.send_fds(peer, [b"!"], [descriptor])
        self._selector.unregister(peer)
        if peer in self._watchers:
            self._watchers.remove(peer)
        peer.close()


def fetch_descriptor(address: str, key: bytes) -> int:
    with _request(address, key) as connection:
        descriptors = socket.recv_fds(connection, 1, 1)[1]
    if not descriptors:
        raise OSError("no file descriptor came for it")
    return descriptors[0]


def watch(address: str) -> socket.socket:
    """A connection that gets a byte when a buffer is retired, and closes when the worker ends."""
    return _request(address, _WATCH)


def ask_all_to_give_up() -> None:
    """Ask this user's workers, in any loader or rank, to free their spare shared memory."""
    try:
        sockets = Path("/proc/net/unix").read_bytes()
    except OSError:
        return
    for name in set(re.findall(rf"@({_PREFIX}{os.getuid()}-\w+)".encode(), sockets)):
        address = f"\0{name.decode()}"
        with contextlib.suppress(OSError), _request(address, _GIVE_UP, _PATIENCE_SECONDS) as reply:
            reply.recv(1)


def _user_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(credentials)[1]
    return user


def _new_socket(timeout: float | None) -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(timeout)  # override any `socket.setdefaulttimeout`
    return made


def _request(address: str, request: bytes, timeout: float | None = None) -> socket.socket:
    connection = _new_socket(timeout)
    try:
        connection.connect(address)
        connection.send(request, socket.MSG_NOSIGNAL)
    except BaseException:
        connection.close()
        raise
    return connection
