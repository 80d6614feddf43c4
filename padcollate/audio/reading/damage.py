"""Say why a file cannot be read, and what to do about it."""

from collections.abc import Mapping

# Codec delay and padding put a header's duration off by less than this many seconds.
LEEWAY = 0.25


class Unreadable(Exception):
    """The cause and the fix, worded to follow the file's name.

    If other `limits` would accept the file, the sentence ends with the option that sets them.
    """

    def __init__(self, fact: str, limits: Mapping[str, int] | None = None) -> None:
        super().__init__(fact, limits)
        self.fact = fact
        self.limits = limits

    def __str__(self) -> str:
        if self.limits is None:
            return self.fact
        options = ", ".join(f"{name}={value:_}" for name, value in self.limits.items())
        return f"{self.fact} limits=pc.audio.AudioLimits({options})"


def cut_short(detail: str) -> Unreadable:
    return Unreadable(f"it is cut short ({detail}). Copy or download it again")


def damaged(detail: str) -> Unreadable:
    return Unreadable(f"it is damaged ({detail}). Copy or download it again")


def unsupported(detail: str) -> Unreadable:
    return Unreadable(
        f"FFmpeg cannot decode its audio ({detail}). Export it as WAV or FLAC from a program that "
        "plays it"
    )


def not_audio(head: bytes, detail: str) -> Unreadable:
    """The error for a file that no decoder opens, given its first bytes."""
    if head[4:8] == b"ftyp":
        return Unreadable("it is an MP4 file that is cut short or damaged. Copy it again")
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return Unreadable(f"its {name} header is cut short or damaged. Copy it again")
    if head.startswith(b"version https://git-lfs"):
        return Unreadable("it is a Git LFS pointer, not audio. Run git lfs pull")
    text = head.decode("utf-8", "replace")
    if sum(c == "\ufffd" or not (c.isprintable() or c.isspace()) for c in text) <= len(text) // 100:
        return Unreadable(f"it holds text, not audio, and starts with {text[:40]!r}. Replace it")
    return Unreadable(
        f"it has no header of a known audio format ({detail}). If it is raw PCM, convert it to WAV"
    )


_MARKS = {
    b"RIFF": "RIFF",
    b"FORM": "AIFF",
    b"fLaC": "FLAC",
    b"OggS": "Ogg",
    b".snd": "AU",
    b"caff": "CAF",
    b"\x1a\x45\xdf\xa3": "WebM or Matroska",
    b"\x30\x26\xb2\x75": "WMA",
}
