"""A title and some tables, as text or as HTML. All escaping happens here."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

_LONGEST_CELL = 48
_BAR_PIXELS = 80


class Row(NamedTuple):
    cells: Sequence[str]
    depth: int = 0
    bar: Sequence[tuple[str, float]] = ()
    """Colours, each with its share of a full bar."""


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Row]
    colours: dict[str, str] = {}  # noqa: RUF012 (never written)
    """The legend of the bars, by column."""


@dataclass(frozen=True)
class Report:
    title: str
    facts: Sequence[str] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        heading = f"{self.title}: {', '.join(self.facts)}" if self.facts else self.title
        lines = [_printable(heading)]
        for table in self.tables:
            lines += ["", *_text_table(table)]
        return "\n".join([*lines, *map(_printable, self.notes)])

    def html(self) -> str:
        """Text takes the page's colour and font, so it suits any theme."""
        facts = _markup(" · ".join(self.facts))
        parts = [
            f'<div><b>{_markup(self.title)}</b> <span style="opacity:.75">{facts}</span></div>'
        ]
        parts += map(_html_table, self.tables)
        parts += [f'<div style="opacity:.75">{_markup(note)}</div>' for note in self.notes]
        # These classes keep Jupyter from typesetting a name with dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class Displayed:
    """Shows its `_report` when it is printed, or is the value of a notebook's cell."""

    __slots__ = ()

    def _report(self) -> Report:
        raise NotImplementedError

    def __str__(self) -> str:
        return self._report().text()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """Inside a list or a tuple, IPython keeps to the one line of `repr`."""
        return {"text/plain": str(self)}

    def _repr_html_(self) -> str:
        return self._report().html()


def shorten(text: str) -> str:
    text, half = _printable(text), _LONGEST_CELL // 2
    return text if len(text) <= _LONGEST_CELL else f"{text[: half - 3]}...{text[-half:]}"


def _printable(text: str) -> str:
    """Spells out what would move a terminal's cursor, change its colours or reverse the line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _markup(text: str) -> str:
    return escape(_printable(text))


def _text_table(table: Table) -> list[str]:
    grid = [
        ["  " * row.depth + shorten(row.cells[0]), *map(shorten, row.cells[1:])]
        for row in (Row(table.header), *table.rows)
    ]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
        for first, *rest in grid
    ]


def _html_table(table: Table) -> str:
    def line(tag: str, contents: list[str], depth: int = 0) -> str:
        styles = [f"text-align:left;padding:2px 6px 2px {6 + 16 * depth}px"]
        styles += ["text-align:right;padding:2px 6px"] * (len(contents) - 1)
        cells = (
            f'<{tag} style="{style};white-space:nowrap">{content}</{tag}>'
            for style, content in zip(styles, contents, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    def heading(name: str) -> str:
        key = f"{_block(table.colours[name], 9)} " if name in table.colours else ""
        return key + _markup(name)

    has_bars = any(row.bar for row in table.rows)
    head = line("th", [*map(heading, table.header), *[""] * has_bars])
    body = "".join(
        line("td", [*(escape(shorten(c)) for c in row.cells), *[_bar(row)] * has_bars], row.depth)
        for row in table.rows
    )
    return f'<table style="margin:8px 0"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _bar(row: Row) -> str:
    """Each non-empty part gets at least two pixels, or adapters would never show."""
    blocks = (_block(colour, max(share * _BAR_PIXELS, 2)) for colour, share in row.bar if share)
    return f'<div style="text-align:left">{"".join(blocks)}</div>'


def _block(colour: str, pixels: float) -> str:
    size = f"width:{pixels:.1f}px;height:9px"
    return f'<span style="display:inline-block;{size};background-color:{colour}"></span>'
