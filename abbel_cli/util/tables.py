"""Reads CSV and TSV files as people and spreadsheets save them."""

import csv
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain, islice, product
from pathlib import Path

from abbel_cli.util.errors import UserError
from abbel_cli.util.process import undo_after_call

_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 20


def table_rows(
    path: Path, lines: Iterator[str], columns: Collection[str], longest_cell: int
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row after its location. Column names are trimmed and lower-cased."""
    undo_after_call(csv.field_size_limit, csv.field_size_limit(longest_cell))
    top = list(islice(lines, _LINES_ABOVE_HEADER))
    start, separator = _find_header(top, {name.lower() for name in columns})
    header: list[str] = []
    for number, cells, source in _records(path, chain(top[start:], lines), separator, start + 1):
        where, names = f"{path}, line {number}", [cell.strip().lower() for cell in cells]
        if not any(names) or (header and names[: len(header)] == header):  # Joined files repeat the header.
            continue
        if not header:
            header = _checked_header(names, where)
        elif any(names[len(header) :]):
            raise UserError(
                f"{where} has {len(cells)} cells but the header names {len(header)}; "
                f"put the column names first, and quote cells that contain {separator!r}."
            )
        elif _swallows_rows(source, separator, len(header)):
            raise UserError(
                f"{where} opens a quote that runs on for {len(source)} lines, each of which looks like a row; "
                "remove the stray quote, or save the file as JSONL."
            )
        else:
            yield where, {name: cell for name, cell in zip(header, cells) if name}


def _find_header(top: list[str], expected: set[str]) -> tuple[int, str]:
    """Returns the header's line and separator: the first to name an expected column, or else to name several."""
    names = {
        (place, separator): [name for cell in line.split(separator) if (name := cell.strip().strip("\"' ").lower())]
        for (place, line), separator in product(enumerate(top), _SEPARATORS)
    }
    named = [key for key, found in names.items() if expected.intersection(found)]
    several = [key for key in named or names if len(names[key]) > 1]
    first = min(several, default=(0, ""))[0]
    if not named and first and top[first - 1].strip(_SEPARATORS + " \r\n"):  # A table of one column, without a title.
        several = []
    return min(several or named or [(0, ",")], key=lambda key: (key[0], -len(names.get(key, ()))))


def _checked_header(names: list[str], where: str) -> list[str]:
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UserError(f"{where} names the column {twice!r} twice; rename one.")
    while not names[-1]:
        names.pop()
    return names


def _records(
    path: Path, lines: Iterator[str], separator: str, number: int
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each record's line number, its cells, and the lines that it was read from."""
    source: list[str] = []
    unread: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := unread.popleft() if unread else next(lines, ""):
            source.append(line)
            yield line

    reader = None
    while True:
        reader = reader or csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if separator != "\t":
                raise UserError(f"{path}, line {number} is not valid CSV ({error}); check its quotes.") from None
            # Most programs write TSV without quoting, so a quote that quotes nothing is text.
            unread.extendleft(reversed(source[1:]))
            del source[1:]
            cells, reader = source[0].rstrip("\r\n").split("\t"), None
        if cells is None:
            return
        yield number, cells, source
        number += len(source)
        source.clear()


def _swallows_rows(source: list[str], separator: str, width: int) -> bool:
    """Returns whether a record of several lines could as well be that many rows. A cell rarely holds a tab."""
    fewest = 2 if separator == "\t" else 3
    return len(source) >= fewest and width > 1 and all(line.count(separator) == width - 1 for line in source)
