"""Lay a report out on one screen, as text or HTML. Nothing from the data is read as markup."""

import base64
from html import escape
from typing import Any

from padcollate._util.formatting import printable, shortened
from padcollate.check.describe import Extent

# What `Report.to_dict` gives.
Summary = dict[str, Any]

_FIELDS = 8
_PROBLEM_LINES = 16
_NOTES = 2
_WIDEST = 240
_LONGEST_CODE = 1200
_COLUMNS = ("field", "type", "dtype", "shape", "values", "padding: random, bucketed")
_CSS = {"red": "color:#c62828", "green": "color:#2e7d32", "bold": "font-weight:bold"}


def lines(summary: Summary) -> list[tuple[str, str]]:
    """The report as text: each line with its terminal style."""
    count = len(summary["problems"])
    samples = f"{summary['samples']:,} sample{'s' * (summary['samples'] != 1)}"
    headline = f"{samples} read, {count or 'no'} problem{'s' * (count != 1)}."
    out = [(headline, "bold red" if count else "bold green")]
    out += [(line, "") for line in (*_table(summary["fields"]), *_audio(summary["audio"]))]
    out += _problems([problem["message"].splitlines() for problem in summary["problems"]])
    out += [(line, "yellow") for line in _notes(summary["notes"])]
    if summary["fields"]:
        out.append((_memory(summary), ""))
        out += [(line, "bold") for line in _collates(summary)]
    return out


def html(summary: Summary, picture: bytes | None) -> str:
    spans = []
    for text, style in lines(summary):
        css = ";".join(_CSS.get(word, "") for word in style.split())
        spans.append(f'<span style="{css}">{escape(text)}</span>\n')
    page = f'<pre style="white-space:pre-wrap">{"".join(spans)}</pre>'
    if picture is not None:
        source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        page += f'<img src="{source}" alt="Lengths and padding" style="max-width:100%">'
    return f"<div>{page}</div>"


def range_text(extent: Extent) -> str:
    low, high = (f"{n:.0f}" if n % 1 == 0 and abs(n) < 1e15 else f"{n:.3g}" for n in extent)
    return low if low == high else f"{low}..{high}"


def _row(field: dict[str, Any]) -> tuple[str, ...]:
    keys = field["field"] if isinstance(field["field"], list) else [field["field"]]
    name = "(sample)" if keys == [None] else ".".join(map(str, keys))
    axes = ", ".join(map(range_text, field["axes"]))
    return (
        shortened(printable(name), 40),
        shortened(printable(field["type"]), 30),
        field["dtype"] or "",
        axes and f"[{axes}]",
        range_text(field["range"]) if field["range"] else "",
        ", ".join(f"{share:.1%}" for share in (field["padding"] or {}).values()),
    )


def _table(fields: list[dict[str, Any]]) -> list[str]:
    rows = map(_row, fields[:_FIELDS])
    columns = [column for column in zip(_COLUMNS, *rows) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    table = [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in zip(*columns)]
    if len(fields) > _FIELDS:
        table.append(f"  and {len(fields) - _FIELDS:,} more fields")
    return table


def _audio(audio: dict[str, Any] | None) -> list[str]:
    if audio is None:
        return []
    rates = [f"{count:,} at {rate} Hz" for rate, count in audio["sample_rates"].items()]
    text = f"Rates: {', '.join(rates)}. "
    if channels := [f"{count:,} with {number}" for number, count in audio["channels"].items()]:
        text += f"Channels: {', '.join(channels)}. "
    return [shortened(f"{text}Unreadable: {audio['unreadable']:,}.", _WIDEST)]


def _problems(messages: list[list[str]]) -> list[tuple[str, str]]:
    """As many whole messages as fit, and then a count of the rest."""
    out: list[tuple[str, str]] = []
    for number, (headline, *details) in enumerate(messages):
        if out and len(out) + len(details) >= _PROBLEM_LINES:
            hidden = len(messages) - number
            return [*out, (f"And {hidden:,} more, in report.problems or with --json.", "red")]
        out += [(headline, "red"), *((line, "") for line in details)]
    return out


def _notes(notes: list[dict[str, Any]]) -> list[str]:
    out = []
    for note in notes[:_NOTES]:
        headline, *samples = map(str.strip, note["message"].splitlines())
        out.append(shortened(f"Note: {headline} See {'; '.join(samples)}.", _WIDEST))
    if hidden := len(notes[_NOTES:]):
        out.append(f"And {hidden:,} more notes, in report.to_dict() or with --json.")
    return out


def _memory(summary: Summary) -> str:
    from rich.filesize import decimal

    largest = summary["largest_batch_bytes"]
    free = summary["free_shared_bytes"]
    text = f"A batch of {summary['batch_size']} takes at most {decimal(largest)}."
    # Each worker keeps two batches ready.
    if free is not None and 8 * largest > free:
        text += f" The {decimal(free)} of free shared memory is room for"
        text += f" {free // (2 * largest)} workers: enlarge /dev/shm for more."
    return text


def _collates(summary: Summary) -> list[str]:
    lead = "Collate with:" if summary["ok"] else "Once that is fixed, collate with:"
    found = [
        (lead, summary["collate"], "report.collate()"),
        ("To batch nested values too:", summary["nested_collate"], "report.collate(nested=True)"),
    ]
    return [f"{to}  {call if code[_LONGEST_CODE:] else code}" for to, code, call in found if code]
