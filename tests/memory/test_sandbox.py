"""Where the workers' socket is refused, a batch or an error comes, and never a hang."""

import errno
import os
import socket
import subprocess
import sys

import pytest

import padcollate as pc
from tests.memory.marked import COPIES, LARGE, MEDIUM, OUTPUTS, Marked, is_intact, loader
from tests.oracles import loading_error

pytestmark = [pytest.mark.linux, pytest.mark.fork, pytest.mark.parametrize("size", [MEDIUM, LARGE])]


def refuse(monkeypatch, method, when):
    """Forked workers inherit the refusal, as they would a sandbox's."""
    usual = getattr(socket.socket, method)

    def refusing(self, *arguments):
        if when(self, *arguments):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return usual(self, *arguments)

    monkeypatch.setattr(socket.socket, method, refusing)


def is_ours(connection, *arguments):
    return connection.type == socket.SOCK_SEQPACKET


def intact(size):
    batches = loader(Marked(6, (size,)), multiprocessing_context="fork")
    return [is_intact(batch, number) for number, batch in enumerate(batches)] == [True] * 6


@pytest.mark.parametrize("method", ["getsockopt", "bind", "listen"])
def test_a_worker_that_cannot_serve_sends_batches_in_torchs_way(monkeypatch, method, size):
    refuse(monkeypatch, method, is_ours)
    assert intact(size)


@pytest.mark.parametrize(
    ("method", "when"),
    [
        ("connect", is_ours),
        ("recvmsg", is_ours),
        ("sendmsg", is_ours),
        ("getsockopt", lambda connection, level, name, *size: size and is_accepted(connection)),
    ],
)
def test_a_worker_that_cannot_be_reached_gives_an_error_whose_fix_works(
    monkeypatch, method, when, size
):
    refuse(monkeypatch, method, when)
    batches = loader(Marked(6, (size,)), multiprocessing_context="fork")
    assert "PADCOLLATE_REUSE_MEMORY=0" in loading_error(batches)
    monkeypatch.setenv("PADCOLLATE_REUSE_MEMORY", "0")
    assert intact(size)


def is_accepted(connection):
    return not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)


LIST_DESCRIPTORS = """
import os
print(*[os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")])
"""


def inherited():
    command = [sys.executable, "-c", LIST_DESCRIPTORS]
    files = subprocess.check_output(command, close_fds=False, text=True).split()
    assert files
    return [file for file in files if file.startswith((OUTPUTS, COPIES))]


def test_a_program_that_either_side_starts_inherits_no_buffer(size):
    batches = loader(Marked(4, (size,)), lambda samples: (pc.Stack()(samples), inherited()))
    assert [(in_worker, inherited()) for _, in_worker in batches] == [([], [])] * 4
