"""`load` reads any binary file object as it reads the same bytes from a path."""

import contextlib
import gzip
import io
import os
import tarfile
import threading
import zipfile

import pytest
import torch

from padcollate.audio import AudioError, load
from tests.audio.encoders import RATE, WRITERS, babble, by_libsndfile

pytestmark = pytest.mark.filterwarnings("error")


class Trickle:
    """The least that a stream can be: it only reads, and gives less than was asked for."""

    closed = False

    def __init__(self, content):
        self.content = io.BytesIO(content)

    def read(self, count):
        return self.content.read(min(count, 1000))


@contextlib.contextmanager
def tar_member(content, mode):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name in ("a", "b"):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    file.seek(0)
    with tarfile.open(fileobj=file, mode=mode) as archive:
        yield archive.extractfile(archive.next())


@contextlib.contextmanager
def zip_member(content):
    with zipfile.ZipFile(io.BytesIO(), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", content)
        yield archive.open("a")


@contextlib.contextmanager
def inside_a_file(content, folder):
    (folder / "archive").write_bytes(b"utterance " + content)
    with open(folder / "archive", "rb") as file:
        file.read(10)
        yield file


@contextlib.contextmanager
def pipe(content):
    def write():
        with open(writing, "wb") as file:
            file.write(content)

    reading, writing = os.pipe()
    (writer := threading.Thread(target=write)).start()
    with open(reading, "rb") as file:
        yield file
    writer.join()


OPENERS = {
    "BytesIO": lambda content, _: io.BytesIO(content),
    "tar": lambda content, _: tar_member(content, "r"),
    "streamed tar": lambda content, _: tar_member(content, "r|"),
    "zip": lambda content, _: zip_member(content),
    "gzip": lambda content, _: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(content))),
    "inside a file": inside_a_file,
    "pipe": lambda content, _: pipe(content),
    "trickle": lambda content, _: contextlib.nullcontext(Trickle(content)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_object_gives_what_its_path_gives_and_stays_open(tmp_path, name):
    (tmp_path / name).write_bytes(content := WRITERS[name]())
    for options in ({}, {"offset": 2.5, "duration": 1, "sample_rate": 8000}):
        wanted, wanted_rate = load(tmp_path / name, **options)
        for kind, opener in OPENERS.items():
            with opener(content, tmp_path) as file:
                waveform, rate = load(file, **options)
                assert not file.closed, kind
            assert rate == wanted_rate
            assert torch.equal(waveform, wanted), kind


def test_a_compressed_archive_is_decompressed_once_when_its_members_are_read_in_order():
    class Counting(io.BytesIO):
        total = 0

        def read(self, count=-1):
            self.total += len(data := super().read(count))
            return data

    content = by_libsndfile(babble(20), RATE, "OGG")  # which is read in two passes
    with tarfile.open(fileobj=(file := Counting()), mode="w:gz", compresslevel=1) as archive:
        for number in range(6):
            member = tarfile.TarInfo(str(number))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    file.seek(0)
    wanted = load(io.BytesIO(content))[0]
    with tarfile.open(fileobj=file) as archive:
        for member in archive:
            assert torch.equal(load(inside := archive.extractfile(member))[0], wanted)
            assert inside.tell() == 0
    assert file.total < 1.5 * len(file.getvalue())


def test_an_object_that_can_seek_is_left_where_it_was():
    file = io.BytesIO(b"abc" + WRITERS["m4a"]())
    file.seek(3)
    assert torch.equal(load(file)[0], load(file)[0])
    assert file.tell() == 3


@pytest.mark.parametrize("whence", [os.SEEK_SET, os.SEEK_END])
def test_an_object_that_was_not_rewound_says_to_seek(whence):
    file = io.BytesIO(WRITERS["wav"]())
    file.seek(44 if whence == os.SEEK_SET else 0, whence)
    with pytest.raises(AudioError, match=r"this BytesIO.*seek\(0\)"):
        load(file)


def test_an_error_gives_the_name_of_an_open_file(tmp_path):
    (tmp_path / "notes.wav").write_text("some notes")
    with open(tmp_path / "notes.wav", "rb") as file, pytest.raises(AudioError, match="notes"):
        load(file)
    with pytest.raises(AudioError, match="it is closed"):
        load(file)
    with open(tmp_path / "notes.wav") as file, pytest.raises(TypeError, match='"rb"'):
        load(file)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("error", [ConnectionError("lost"), KeyboardInterrupt()])
def test_an_error_from_the_object_is_not_taken_for_the_end_of_the_file(name, error, capfd):
    class Failing(io.BytesIO):
        def read(self, count):
            if self.tell() <= len(self.getbuffer()) // 2 < self.tell() + count:
                raise error
            return super().read(count)

    with pytest.raises(AudioError if isinstance(error, Exception) else KeyboardInterrupt) as raised:
        load(Failing(WRITERS[name]()))
    assert error in (raised.value, raised.value.__cause__)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("value", [3, None, bytearray(b"RIFF"), ["a.wav"]])
def test_anything_else_is_a_type_error(value):
    with pytest.raises(TypeError, match=r"binary file object|io\.BytesIO"):
        load(value)
