"""Read a CSV file as spreadsheets and pandas save it."""

import csv
import io
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from parity.errors import CannotCheck
from parity.file_kinds import require_within
from parity.project.table import Table, number

_MOST_BYTES = 256 * 2**20
_SAMPLE_LINES = 100
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]  # given any, digits alone can pass for Chinese

Row = tuple[int, list[str]]  # its line in the file, and its cells


def read_table(path: Path) -> Table:
    require_within(path, path.stat().st_size, _MOST_BYTES)
    rows, delimiter = _rows(path)
    usual = statistics.median_high([_filled(cells) for _, cells in rows] or [0])
    while len(rows) > 1 and _is_title(rows[0][1], rows[1][1], usual):
        del rows[0]
    width = max((_filled(cells) for _, cells in rows), default=0)
    header = rows.pop(0)[1] if rows and _is_header(rows[0][1]) else []
    if not rows:
        raise CannotCheck(f"{path.name} has no rows of data.")
    for line, cells in rows:
        if header and _filled(cells) > len(header):
            raise CannotCheck(f"{path.name}, line {line}, has {_filled(cells)} cells under {len(header)} names.")
    names = [name.strip() for name in _padded(header, width)]
    columns = list(zip(*(_padded(cells, width) for _, cells in rows), strict=True))
    has_index = bool(header) and names[0] in ("", "Unnamed: 0")  # pandas writes the rows' numbers under no name
    kept = [n for n in range(has_index, width) if names[n] or any(map(str.strip, columns[n]))]
    mark = _decimal_mark({cell for n in kept for cell in columns[n]}, delimiter)
    return Table(path.name, [names[n] for n in kept], [columns[n] for n in kept], [line for line, _ in rows], mark)


def _rows(path: Path) -> tuple[list[Row], str]:
    """The rows that are not blank, and the delimiter."""
    decoded = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise CannotCheck(f'{path.name} is not in UTF-8, UTF-16 or Windows-1252. Save it as "CSV UTF-8".')
    lines, delimiter = io.StringIO(str(decoded), newline=None).readlines(), ","
    with suppress(csv.Error):  # a single column has no delimiter
        delimiter = csv.Sniffer().sniff("".join(lines[:_SAMPLE_LINES]), ",;\t|").delimiter
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, cells) for cells in reader if _filled(cells)], delimiter
    except csv.Error as error:
        raise CannotCheck(f"{path.name}, line {reader.line_num}, is not CSV: {error}.") from error


def _filled(cells: Sequence[str]) -> int:
    """How many cells there are up to the last that is not empty."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def _is_word(cell: str) -> bool:
    return number(cell, ".") is None and number(cell, ",") is None


def _is_title(cells: Sequence[str], below: Sequence[str], width: int) -> bool:
    """A short line above the table. Directly above the data, one with several cells is a header that lacks a name."""
    is_short = _filled(cells) < width and _is_word(cells[0])
    is_above_data = not _is_header(below) and (_filled(below) >= width or not _is_word(below[0]))
    return is_short and (_filled(cells) == 1 or not is_above_data)


def _is_header(cells: Sequence[str]) -> bool:
    """A header has no numbers, or else one name and then numbers that count up, as in "label,0,1" or ",2020,2021"."""
    numbers = [number(cell, ".") for cell in cells[1 : _filled(cells)]]
    counts = bool(numbers) and all(n is not None and n - place == numbers[0] for place, n in enumerate(numbers))
    return all(map(_is_word, cells)) or (_is_word(cells[0]) and counts and (len(numbers) > 1 or not cells[0].strip()))


def _decimal_mark(cells: set[str], delimiter: str) -> str | None:
    """The one that more cells need. If none needs either, a delimiter may say, since spreadsheets pair the two."""
    if not any("," in cell for cell in cells):
        return "."
    readings = [(number(cell, "."), number(cell, ",")) for cell in cells]
    votes = sum((point is not None) - (comma is not None) for point, comma in readings)
    if votes:
        return "." if votes > 0 else ","
    is_grouped = any("," in cell and number(cell, ".") is not None for cell in cells)
    return {",": ".", ";": ","}.get(delimiter) if is_grouped else "."
