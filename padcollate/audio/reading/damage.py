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
    return Unreadable(f"it is cut short or damaged ({detail}). Copy or download it again")


def not_audio(head: bytes) -> Unreadable:
    """The error for a file that no decoder opens, given its first bytes."""
    if head.startswith(b"version https://git-lfs"):
        return Unreadable("it is a Git LFS pointer, not audio. Run git lfs pull")
    text = head.decode("utf-8", "replace")
    if sum(c == "\ufffd" or not (c.isprintable() or c.isspace()) for c in text) <= len(text) // 100:
        return Unreadable(f"it holds text, not audio, and starts with {text[:40]!r}. Replace it")
    return Unreadable(
        "it has no header of a known audio format, or is cut short or damaged. Copy it again, or "
        "if it is raw PCM, convert it to WAV"
    )
