"""Tables and labelled lines that fit a terminal. Every cell is made printable here."""

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from fsio.cli import terminal
from fsio.cli.terminal import Style
from fsio.errors import printable

_GAP = "  "
_MAYBE_WIDE = re.compile("[^ -\u02ff\u2026\u2192\u2500-\u259f]")  # Not Latin, nor our drawing.
_WORTH_KEEPING = 32  # Columns are dropped before a name is cut to less than this.
_NARROWEST = 12
_HEADING_MARGIN = 2  # For a mark ahead of it.
_WIDEST_PADDING = 100  # In a pipe, one very long name does not push every other row aside.


class Column(NamedTuple):
    """One column of a table. Those with no text in any row are left out."""

    title: str = ""
    style: Style = ""
    right: bool = False
    spare: int = 0
    """If not 0, a narrow terminal may drop it. The highest goes first."""
    elastic: bool = False
    """Whether a narrow terminal may cut the middle out of its cells."""


def table(
    columns: Sequence[Column], rows: Sequence[Sequence[str]], styles: Sequence[Style] = ()
) -> list[str]:
    """Returns the lines of a table. `styles` has one for each row, over the columns' own."""
    headed = any(column.title for column in columns)
    cells = {
        i: list(map(printable, [columns[i].title, *texts] if headed else texts))
        for i, texts in enumerate(zip(*rows, strict=True))
        if any(texts)
    }
    limit = terminal.width()
    widths = {i: max(map(_measure, set(texts))) for i, texts in cells.items()}
    if limit is not None:
        widths = _fitted(columns, widths, limit)
    row_styles: list[Style] = list(styles) or [""] * len(rows)
    if headed:
        row_styles.insert(0, "dim")
    laid_out = []
    for i, width in widths.items():
        column, texts = columns[i], cells[i]
        if limit is not None:
            texts = [_cut(text, width) for text in texts]
        width = min(width, _WIDEST_PADDING) if limit is None else width
        if column.right or i != max(widths):
            padded = {text: _padded(text, width, column.right) for text in set(texts)}
            texts = [padded[text] for text in texts]
        if terminal.has_colour():
            styled = zip(texts, row_styles, strict=True)
            texts = [terminal.coloured(text, style or column.style) for text, style in styled]
        laid_out.append(texts)
    return [_GAP.join(row).rstrip() for row in zip(*laid_out, strict=True)]


def _fitted(columns: Sequence[Column], widths: dict[int, int], limit: int) -> dict[int, int]:
    def excess(elastic_width: int) -> int:
        needed = (min(w, elastic_width) if columns[i].elastic else w for i, w in widths.items())
        return sum(needed) + len(_GAP) * (len(widths) - 1) - limit

    for i in sorted(widths, key=lambda i: -columns[i].spare):
        if columns[i].spare and excess(_WORTH_KEEPING) > 0:
            del widths[i]
    room = next((width for width in range(limit, _NARROWEST, -1) if excess(width) <= 0), _NARROWEST)
    return {i: min(width, room) if columns[i].elastic else width for i, width in widths.items()}


def _measure(text: str) -> int:
    if text.isascii() or not _MAYBE_WIDE.search(text):
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _padded(text: str, width: int, right: bool) -> str:
    padding = " " * (width - _measure(text))
    return padding + text if right else text + padding


def _cut(text: str, width: int) -> str:
    """Names differ most at their ends, so the middle goes."""
    kept = min(width, len(text))
    cut = text
    while _measure(cut) > width:
        kept -= 1
        cut = text[: kept // 2] + "…" + text[len(text) - (kept + 1) // 2 :]
    return cut


def heading(title: str, *facts: str) -> str:
    """Returns a bold title, with a few facts after it, or under it if there is no room."""
    title, rest = printable(title), printable(" · ".join(filter(None, facts)))
    limit = terminal.width()
    fits = limit is None or _measure(title + _GAP + rest) <= limit - _HEADING_MARGIN
    gap = _GAP if fits else "\n" + _GAP
    return (terminal.paint(title, "bold") + gap + terminal.paint(rest, "dim")).rstrip()


def labelled(facts: dict[str, str | list[str]]) -> list[str]:
    """Returns each label beside its line or lines, wrapped to the terminal. Empty ones go."""
    indent = max(map(len, facts), default=0) + len(_GAP)
    lines = []
    for label, value in facts.items():
        for text in filter(None, [value] if isinstance(value, str) else value):
            for line in wrapped(text, indent):
                lines.append(terminal.paint(label.ljust(indent), "dim") + line)
                label = ""
    return lines


def wrapped(text: str, margin: int = 0) -> list[str]:
    """Returns printable lines that fit the terminal beside a margin."""
    limit = terminal.width()
    if limit is None:
        return [printable(text)]
    text, room = printable(text), max(limit - margin, _NARROWEST)
    is_wide = _measure(text) > len(text)  # `textwrap` counts characters, and some take two cells.
    return textwrap.wrap(text, room // 2 if is_wide else room, break_on_hyphens=False)
