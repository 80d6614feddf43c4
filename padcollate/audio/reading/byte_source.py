"""One way to reach a recording's bytes, whether it is a path or a file object."""

import contextlib
import io
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, TypeVar

from padcollate._util.formatting import printable, shortened
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits

FilePath = str | bytes | os.PathLike[Any]
T = TypeVar("T")

_PATHS = (str, bytes, os.PathLike)
_CHUNK = 2**20
_IN_MEMORY = 4 * 2**20
_TAG_BYTES = 2**24
_DECOMPRESSORS = ("gzip", "bz2", "lzma", "zipfile", "compression")
# Results are remembered for files of at least this many bytes, and for this many files.
_REMEMBERED_SIZE = 2**18
_REMEMBERED_FILES = 8192
_remembered: dict[Any, dict[Any, Any]] = {}


class ByteSource:
    """A seekable view of `size` bytes of a file from `start` on.

    The decoders call `read`, `readinto`, `seek` and `tell` from C, where an exception would be
    printed and lost. So these never raise, and `opened` raises what they caught.
    """

    def __init__(self, file: Any, start: int, size: int) -> None:
        self.size = size
        self.identity: tuple[int, ...] | None = None  # only a file that was given by path has one
        self.warnings: list[str] = []
        self.failures: list[BaseException] = []
        self._file, self._start, self._position = file, start, 0
        self._results: dict[Any, Any] = {}

    def read_at(self, position: int, count: int) -> bytes:
        """Leaves alone the position from which a decoder reads this object."""
        count = min(count, self.size - position)
        data = b""
        try:
            while len(data) < count and not self.failures:
                self._file.seek(self._start + position + len(data))
                more = self._file.read(count - len(data))
                if not more:
                    raise EOFError("it shrank while it was read")
                data += more
        except BaseException as error:
            self.failures.append(error)
        return data

    def fill(self, position: int, buffer: memoryview) -> None:
        """Fill a buffer of any size, with no copy of the whole in between."""
        if self.identity is not None:
            self._file.seek(position)
            with contextlib.suppress(OSError):  # the loop below meets it again, and records it
                got = self._file.readinto(buffer)
                position, buffer = position + got, buffer[got:]
        self._position = position
        while buffer and not self.failures:
            buffer = buffer[self.readinto(buffer[:_CHUNK]) :]

    def read(self, count: int) -> bytes:
        data = self.read_at(self._position, count)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def rewound(self) -> "ByteSource | int":
        """What libsndfile opens. A descriptor is copied, as it closes one that it refuses."""
        self._position = 0
        if self.identity is None:
            return self
        self._file.seek(0)
        return os.dup(self._file.fileno())

    def decoder_position(self) -> int:
        """How far libsndfile has read, whether by this object or by the descriptor."""
        if self.identity is None:
            return self._position
        return int(self._file.tell())

    def remembered(self, inspect: Callable[..., T], *arguments: Any) -> T:
        """`inspect(self, ...)`, computed once for each read, or for a large unchanged file.

        Otherwise every segment of a long recording would pay for a pass over the whole of it.
        """
        results = self._results
        if not results and self.identity is not None and self.size >= _REMEMBERED_SIZE:
            if len(_remembered) >= _REMEMBERED_FILES:
                _remembered.clear()
            # The last bytes tell apart two versions that were written within one tick of the clock.
            key = (self.identity, self.read_at(self.size - 64, 64))
            results = self._results = _remembered.setdefault(key, results)
        result: T | None = results.get(inspect)
        if result is None:
            result = inspect(self, *arguments)
            if not self.failures:
                results[inspect] = result
        return result


class Spliced(ByteSource):
    """A file made of ranges of another file's bytes."""

    def __init__(self, source: ByteSource, pieces: Sequence[range]) -> None:
        super().__init__(source, 0, sum(map(len, pieces)))
        self.failures = source.failures
        self._pieces = pieces

    def read_at(self, position: int, count: int) -> bytes:
        data = b""
        for piece in self._pieces:
            part = piece[position : position + count - len(data)]
            data += self._file.read_at(part.start, len(part))
            position = max(0, position - len(piece))
        return data


@contextlib.contextmanager
def opened(file: FilePath | BinaryIO, limits: AudioLimits) -> Iterator[ByteSource]:
    """The bytes of a path's file, or those of a file object from its position on."""
    with contextlib.ExitStack() as stack:
        source = (
            _from_path(file, stack)
            if isinstance(file, _PATHS)
            else _from_object(file, limits, stack)
        )
        try:
            yield source
        except Exception:
            # A failed read looks to a decoder like the end of the file, which is a false cause.
            if not source.failures:
                raise
        if source.failures:
            raise _failed(source.failures[0]) from source.failures[0]


def describe(file: Any) -> str:
    """What a message calls this file."""
    if _is_content(file):
        return f"these {len(file):,} bytes"
    name = file if isinstance(file, _PATHS) else getattr(file, "name", None)
    shown = f"this {type(file).__name__}"
    if isinstance(name, _PATHS):
        shown = printable(shortened(os.fsdecode(name), 500))
    if not getattr(file, "closed", False) and (start := _position(file)):
        shown += f" from byte {start:,} on (call seek(0) to read all of it)"
    return shown


def check_exists(path: FilePath) -> os.stat_result:
    if _is_content(path):
        raise Unreadable(
            "bytes are taken for a path. If they are a file's content, pass io.BytesIO(data)"
        )
    try:
        found = os.stat(path)
    except (OSError, ValueError) as error:
        raise _cannot_open(error) from None
    if stat.S_ISDIR(found.st_mode):
        raise Unreadable("it is a folder. Pass a folder to AudioFiles by itself")
    if not stat.S_ISREG(found.st_mode):
        # Opening a pipe waits for a writer, and a device may never end.
        raise Unreadable(
            "it is a pipe, socket or device, and a path must name a regular file. To read a "
            'stream, use pc.audio.load(open(path, "rb"))'
        )
    if not found.st_size:
        raise Unreadable("it is empty (0 bytes). Copy or download it again")
    return found


def _is_content(file: Any) -> bool:
    return isinstance(file, bytes) and (len(file) > 4096 or b"\0" in file)


def _from_path(path: Any, stack: contextlib.ExitStack) -> ByteSource:
    found = check_exists(path)
    # The decoders never get the name, since they mangle some names and take others for URLs.
    try:
        source = ByteSource(stack.enter_context(io.FileIO(path)), 0, found.st_size)
    except OSError as error:
        raise _cannot_open(error) from None
    times = found.st_mtime_ns, found.st_ctime_ns
    source.identity = found.st_dev, found.st_ino, found.st_size, *times
    return source


def _from_object(file: Any, limits: AudioLimits, stack: contextlib.ExitStack) -> ByteSource:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise TypeError(
            'Expected a path or a binary file object, such as open(path, "rb") or '
            f"io.BytesIO(data), not a {type(file).__name__}."
        )
    if getattr(file, "closed", False):
        raise Unreadable("it is closed. Read it inside the with block that opens it")
    start = _position(file)
    try:
        if start is not None:
            stack.callback(file.seek, start)
        if start is None or _decompresses(file):
            copy = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY))  # noqa: SIM115
            source = ByteSource(copy, 0, _copy(file, copy, limits))
        else:
            file.seek(0, os.SEEK_END)
            source = ByteSource(file, start, file.tell() - start)
    except (OSError, EOFError) as error:
        raise _failed(error) from error
    if source.size <= 0:
        raise Unreadable("it is empty (0 bytes), or it has been read already. Open it again")
    return source


def _position(file: Any) -> int | None:
    """None if it cannot seek."""
    # A member of a streamed tar archive raises AttributeError.
    with contextlib.suppress(AttributeError, OSError):
        if file.seekable():
            return int(file.tell())
    return None


def _decompresses(file: Any) -> bool:
    """Such an object seeks back by decompressing its whole archive again, up to that point."""
    raw = getattr(file, "raw", file)
    layers = (raw, getattr(raw, "fileobj", None))  # the second is a tar member's archive
    return any(type(layer).__module__.partition(".")[0] in _DECOMPRESSORS for layer in layers)


def _copy(stream: Any, copy: Any, limits: AudioLimits) -> int:
    # A stream may never end. Its samples take at most 8 bytes each.
    most = 2 * limits.max_decoded_bytes + _TAG_BYTES
    while chunk := stream.read(_CHUNK):
        copy.write(chunk)
        if copy.tell() > most:
            raise Unreadable(
                f"it cannot seek, and holds over {most:,} bytes, which is more than "
                f"max_decoded_bytes={limits.max_decoded_bytes:_} allows. Save it to a file first"
            )
    return int(copy.tell())


def _failed(error: BaseException) -> BaseException:
    if not isinstance(error, Exception):
        return error
    return Unreadable(f"reading it failed ({type(error).__name__}: {shortened(str(error), 200)})")


def _cannot_open(error: Exception) -> Unreadable:
    if isinstance(error, FileNotFoundError):
        return Unreadable("it does not exist. Check the path")
    return Unreadable(f"it cannot be opened ({getattr(error, 'strerror', None) or error})")
