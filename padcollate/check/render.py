"""Lay a report out on one screen, as text or HTML. Nothing from the data is read as markup."""

import base64
from html import escape
from typing import Any

from padcollate._util.formatting import printable, shortened
from padcollate.check.describe import Extent
from padcollate.errors import Explanation, Offer

Summary = dict[str, Any]

_FIELDS = 8
_PROBLEM_LINES = 16
_WIDEST = 240
_LONGEST_CODE = 1200
_COLUMNS = ("field", "type", "dtype", "shape", "values", "padding: random, bucketed")
_ALWAYS_SHOWN = 4
_NOTES = 2
# Free shared memory is worth a word if it holds fewer batches than this.
_AMPLE_BATCHES = 64


def lines(summary: Summary, problems: list[Explanation]) -> list[tuple[str, str]]:
    """The report as text: each line with its terminal style."""
    out = [(_headline(summary, problems), "bold green" if summary["ok"] else "bold red")]
    for number, text in enumerate(_aligned(_table(summary))):
        out.append((f"  {text}".rstrip(), "" if number else "dim"))
    out += [(note, "") for note in _field_notes(summary)]
    for message in _messages(problems):
        out += [(line, "" if number else "red") for number, line in enumerate(message)]
    out += [(line, "yellow") for line in _range_notes(summary)]
    if summary["fields"]:
        out.append((_memory(summary), ""))
        out += [(f"{lead}  {code}", "bold") for lead, code in _collates(summary)]
    return out


def html(summary: Summary, problems: list[Explanation], picture: bytes | None) -> str:
    def tag(name: str, text: str, style: str = "") -> str:
        return f'<{name} style="text-align:left;{style}">{escape(text)}</{name}>'

    colour = "#2e7d32" if summary["ok"] else "#c62828"
    parts = [tag("p", _headline(summary, problems), f"font-weight:bold;color:{colour}")]
    rows = [
        "".join(tag("td" if number else "th", cell, "padding:2px 12px 2px 0") for cell in row)
        for number, row in enumerate(_table(summary))
    ]
    parts.append("<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>")
    parts += [tag("p", note) for note in _field_notes(summary)]
    box = f"white-space:pre-wrap;border-left:3px solid {colour};padding-left:8px"
    parts += [tag("pre", "\n".join(message), box) for message in _messages(problems)]
    parts += [tag("p", line) for line in _range_notes(summary)]
    if summary["fields"]:
        parts.append(tag("p", _memory(summary)))
        for lead, code in _collates(summary):
            parts += [tag("p", lead), tag("pre", code, "white-space:pre-wrap")]
    if picture is not None:
        source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        parts.append(f'<img src="{source}" alt="Lengths and padding" style="max-width:100%">')
    return f"<div>{''.join(parts)}</div>"


def range_text(extent: Extent) -> str:
    low, high = (f"{n:.0f}" if n % 1 == 0 and abs(n) < 1e15 else f"{n:.3g}" for n in extent)
    return low if low == high else f"{low}..{high}"


def _headline(summary: Summary, problems: list[Explanation]) -> str:
    found = f"{len(problems) or 'no'} problem{'s' * (len(problems) != 1)}"
    return f"{summary['samples']:,} sample{'s' * (summary['samples'] != 1)} read, {found}."


def _row(field: dict[str, Any]) -> tuple[str, ...]:
    keys = field["field"] if isinstance(field["field"], list) else [field["field"]]
    name = "(sample)" if keys == [None] else ".".join(map(str, keys))
    axes = [str(low) if low == high else f"{low}..{high}" for low, high in field["axes"]]
    waste = field["padding"]
    return (
        shortened(printable(name), 40),
        shortened(printable(field["type"]), 30),
        field["dtype"] or "",
        f"[{', '.join(axes)}]" if axes else "",
        range_text(field["range"]) if field["range"] else "",
        f"{waste['random']:.1%}, {waste['bucketed']:.1%}" if waste else "",
    )


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)) for row in rows]


def _table(summary: Summary) -> list[tuple[str, ...]]:
    rows = list(map(_row, summary["fields"][:_FIELDS]))
    used = [at for at in range(len(_COLUMNS)) if at < _ALWAYS_SHOWN or any(r[at] for r in rows)]
    if rows:
        return [tuple(row[at] for at in used) for row in (_COLUMNS, *rows)]
    return []


def _field_notes(summary: Summary) -> list[str]:
    notes = []
    if len(summary["fields"]) > _FIELDS:
        notes.append(f"  and {len(summary['fields']) - _FIELDS:,} more fields")
    if audio := summary["audio"]:
        rates = [f"{count:,} at {rate} Hz" for rate, count in audio["sample_rates"].items()]
        channels = [f"{count:,} with {number}" for number, count in audio["channels"].items()]
        text = f"Rates: {', '.join(rates)}. "
        text += f"Channels: {', '.join(channels)}. " if channels else ""
        notes.append(shortened(f"{text}Unreadable: {audio['unreadable']:,}.", _WIDEST))
    return notes


def _range_notes(summary: Summary) -> list[str]:
    notes = []
    for note in summary["notes"][:_NOTES]:
        headline, *samples = map(str.strip, note["message"].splitlines())
        notes.append(shortened(f"Note: {headline} See {'; '.join(samples)}.", _WIDEST))
    if hidden := len(summary["notes"][_NOTES:]):
        notes.append(f"And {hidden:,} more notes, in report.to_dict() or with --json.")
    return notes


def _messages(problems: list[Explanation]) -> list[list[str]]:
    """With many problems, keep only each one's first example and fixes. With more, omit some."""
    shown = problems
    if sum(1 + len(p.samples) + len(p.advice) for p in problems) > _PROBLEM_LINES:
        shown = [
            problem._replace(samples=problem.samples[:1], advice=problem.advice[:2])
            for problem in problems[: _PROBLEM_LINES // 4]
        ]
    messages = list(map(_message, shown))
    if hidden := len(problems) - len(shown):
        messages.append([f"And {hidden:,} more, in report.problems or with --json."])
    return messages


def _message(problem: Explanation) -> list[str]:
    if not problem.samples:
        return problem.headline.splitlines()
    lines = [shortened(problem.headline, _WIDEST)]
    for line in (*problem.samples, *problem.advice):
        # Code that is cut short cannot be pasted.
        lines.append(f"  {line}" if isinstance(line, Offer) else shortened(f"  {line}", _WIDEST))
    return lines


def _memory(summary: Summary) -> str:
    largest, free = summary["largest_batch_bytes"], summary["free_shared_bytes"]
    text = f"A batch of {summary['batch_size']} takes at most {_size(largest)}"
    if free is None or free >= _AMPLE_BATCHES * largest:
        return f"{text}."
    text += f", and {_size(free)} of shared memory is free."
    # Each worker keeps two batches ready.
    if 8 * largest > free:
        text += f" That is room for {free // (2 * largest)} workers: enlarge /dev/shm for more."
    return text


def _collates(summary: Summary) -> list[tuple[str, str]]:
    lead = "Collate with:" if summary["ok"] else "Once that is fixed, collate with:"
    found = [
        (lead, summary["collate"], "report.collate()"),
        ("To batch nested values too:", summary["nested_collate"], "report.collate(nested=True)"),
    ]
    return [
        (text, code if len(code) <= _LONGEST_CODE else call) for text, code, call in found if code
    ]


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
