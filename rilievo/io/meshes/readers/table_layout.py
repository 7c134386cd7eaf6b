"""Finds the header, the delimiter and the first row of a text table.

A line that may be a row is never classified as a title, so that the parser reads it or reports its line number.
"""

import csv
import io
import itertools
import re
from dataclasses import dataclass

from rilievo.errors import TooLargeError
from rilievo.io.meshes.readers.frames import MalformedError

MAX_TITLE_LINES = 100
_MAX_COLUMNS = 300_000
_SAMPLE_LINE_COUNT = 9
_SAMPLE_LINE_BYTES = 4096
_DELIMITERS = (b";", b"\t", b",")
_LINE = re.compile(rb"[^\r\n]+")
_QUOTED = re.compile(rb'"[^"]*+"')
_NUMBER = re.compile(r"[-+]?(?:[.,]?\d[\d.,]*+(?:e[-+]?\d+)?|nan|inf)")
# A cell that starts like a number, or that marks a missing one.
_VALUE = re.compile(r"\W*+\d.*|[-+]?(?:nan|inf.*)|n/?a|null|none|-+|\?.*")
_AXIS = re.compile(r"(?<![a-z])[vp]?([xyz])(?![a-z])")
_NORMAL = re.compile(r"norm|^n[^a-z]")
_UNIT = re.compile(
    r"[(\[]?(?:[mcuµμ]?m|in|inch(?:es)?|px|pixels?|(?:milli|centi|micro)?met(?:er|re)s?)[)\]]?|float\d*|double"
)
_POINT_COUNT = re.compile(rb"\s*+\d++[\s,;]*+")


@dataclass(frozen=True)
class TableLayout:
    """The header and the position of the first row of a text table."""

    names: list[str]  # in lower case; empty if no line names the columns x, y and z
    delimiter: bytes | None  # None for whitespace
    body_offset: int  # in bytes, of the first row
    first_row: list[str]


def detect_layout(data: bytes) -> TableLayout:
    """Classify the lines up to the first row. The delimiter is the header's, or else that of most rows."""
    lines = list(itertools.islice(_LINE.finditer(data), MAX_TITLE_LINES + _SAMPLE_LINE_COUNT))
    names: list[str] = []
    header_delimiter: bytes | None = None
    first_index = 0
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        if names and _has_numeric_axes(line[0], names, header_delimiter):
            break
        is_delimited = header_delimiter is not None and header_delimiter in line[0]
        if header := _parse_header(line[0], [header_delimiter] if is_delimited else [*_DELIMITERS, None]):
            (names, header_delimiter), first_index = header, index + 1
        elif _has_coordinates(line[0]):
            break
    else:
        if not names or first_index > index:
            raise MalformedError(f"has no row of numbers in its first {MAX_TITLE_LINES} lines")

    if header_delimiter and _has_record(data, lines[first_index - 1].end(), header_delimiter, len(names)):
        delimiter: bytes | None = header_delimiter
    else:
        sample = [line[0][:_SAMPLE_LINE_BYTES] for line in lines[index:][:_SAMPLE_LINE_COUNT]]
        delimiter = _detect_delimiter([line for line in sample if not line.startswith(b"#")])
    cells = _split_cells(lines[index][0], delimiter)
    if index and not names:
        _reject_header_without_z(_split_cells(lines[index - 1][0], delimiter), len(cells))
    for line in lines[first_index:index]:
        if _is_row_after_header(line[0], names, delimiter) if names else _is_unnamed_row(line[0], cells, delimiter):
            return TableLayout(names, delimiter, line.start(), cells)
    return TableLayout(names, delimiter, lines[index].start(), cells)


def has_header_line(head: bytes) -> bool:
    """Return whether the first line of `head` names the columns x, y and z."""
    line = _LINE.match(head)
    return line is not None and _parse_header(line[0], [*_DELIMITERS]) is not None


def get_axis(name: str) -> str | None:
    """Return "x", "y" or "z" if the column `name` is a coordinate of a vertex."""
    return match[1] if (match := _AXIS.search(name)) and not _NORMAL.search(name) else None


def find_axis_columns(names: list[str]) -> list[list[int]]:
    """Return the indices of the x columns, the y columns and the z columns."""
    axes = [get_axis(name) for name in names]
    return [[index for index, axis in enumerate(axes) if axis == expected] for expected in "xyz"]


def is_comment(line: str, delimiter: str | None, last_used_column: int) -> bool:
    """Return whether `line` is a comment, rather than a row whose first cell is a label such as `#ff0000`."""
    if not line.startswith("#"):
        return False
    cells = line.split(delimiter, last_used_column + 1)
    return line.startswith("# ") or len(cells) == 1 or (" " in cells[0] and len(cells) <= last_used_column)


def _split_cells(line: bytes, delimiter: bytes | None) -> list[str]:
    if len(line.split(delimiter, _MAX_COLUMNS)) > _MAX_COLUMNS:
        raise TooLargeError(f"A CSV row exceeds the maximum of {_MAX_COLUMNS:,} cells. Use a row per vertex, or npz.")
    text = line.decode(errors="replace")
    try:
        cells = next(csv.reader([text], delimiter=delimiter.decode())) if delimiter else text.split()
    except csv.Error:  # a cell over the csv module's size limit: the line has another delimiter
        cells = [text[:_SAMPLE_LINE_BYTES]]
    return [cell.strip(" \t\"'#").lower() for cell in cells]


def _parse_header(line: bytes, delimiters: list[bytes | None]) -> tuple[list[str], bytes | None] | None:
    """Return the column names and their delimiter, if `line` names equally many x, y and z columns."""
    for delimiter in delimiters:
        if b"z" in line.lower() and (delimiter is None or delimiter in line):
            names = _split_cells(line, delimiter)
            x, y, z = find_axis_columns(names)
            if len(x) == len(y) == len(z) > 0 and not _has_coordinates(line):
                return (names if delimiter else [name for name in names if name not in ("", "//")]), delimiter
    return None


def _reject_header_without_z(titles: list[str], column_count: int) -> None:
    """A table without a header starts with x, y and z. That also suits `x,y,depth`, but not `frame,vertex,x,y`."""
    x, y, z = find_axis_columns(titles)
    if len(titles) == column_count and x and y and not z and (x, y) != ([0], [1]):
        raise MalformedError("has a header with the columns x and y, but no column z")


def _has_coordinates(line: bytes) -> bool:
    """Whether any delimiter splits `line` into at least three numbers, or into mostly numbers."""
    if line.startswith(b"#"):
        return False
    for delimiter in (*(candidate for candidate in _DELIMITERS if candidate in line), None):
        cells = _split_cells(line, delimiter)
        if len(cells) >= 9 and cells == list(map(str, range(len(cells)))):  # how pandas names unnamed columns
            return False
        number_count = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells[:100])
        if number_count >= 3 or 2 * number_count > len(cells) > 1:
            # In a title, numbers between words and punctuation are not coordinates.
            return delimiter is not None or _detect_delimiter([line]) is None or 2 * number_count > len(cells)
    return False


def _has_record(data: bytes, offset: int, delimiter: bytes, column_count: int) -> bool:
    """Whether a CSV record soon after byte `offset` has `column_count` cells."""
    text = io.StringIO(data[offset : offset + _SAMPLE_LINE_BYTES].decode("latin-1"), newline="")
    return any(len(cells) == column_count for cells in csv.reader(text, delimiter=delimiter.decode()))


def _detect_delimiter(lines: list[bytes]) -> bytes | None:
    lines = [_QUOTED.sub(b"", line).strip(b" ") for line in lines]
    for delimiter in _DELIMITERS:
        if 2 * sum(line.count(delimiter) >= 2 for line in lines) > len(lines):
            return delimiter
    # Rows of two cells, for which the error should be the missing column.
    candidates = (candidate for candidate in _DELIMITERS if all(candidate in line for line in lines))
    return None if any(b" " in line for line in lines) else next(candidates, None)


def _get_axis_cells(line: bytes, names: list[str], delimiter: bytes | None) -> list[str] | None:
    """Return the cells of `line` in the coordinate columns of the header `names`, or None for a comment."""
    axis_columns = [index for columns in find_axis_columns(names) for index in columns]
    if is_comment(line.decode("latin-1"), delimiter.decode() if delimiter else None, max(axis_columns)):
        return None
    cells = _split_cells(line, delimiter)
    return [cells[index] if index < len(cells) else "" for index in axis_columns]


def _has_numeric_axes(line: bytes, names: list[str], delimiter: bytes | None) -> bool:
    cells = _get_axis_cells(line, names, delimiter)
    return cells is not None and all(map(_NUMBER.fullmatch, cells))


def _is_row_after_header(line: bytes, names: list[str], delimiter: bytes | None) -> bool:
    """After the header, only a comment, units or types, a point count, a separator and an empty row are skipped."""
    cells = _get_axis_cells(line, names, delimiter)
    if cells is None or all(map(_UNIT.fullmatch, cells)):
        return False
    return not _POINT_COUNT.fullmatch(line) and bool(line.strip(b' \t,;"-='))


def _is_unnamed_row(line: bytes, first_row: list[str], delimiter: bytes | None) -> bool:
    """Whether a line before `first_row`, in a table with no header, may be a row with invalid cells."""
    cells = _split_cells(line, delimiter)
    if line.startswith(b"#") or _POINT_COUNT.fullmatch(line) or cells == list(map(str, range(len(first_row)))):
        return False
    cells = [cell for cell in cells if cell]
    value_count = sum(bool(_VALUE.fullmatch(cell)) for cell in cells)
    return value_count > 0 and (value_count == len(cells) or len(cells) == sum(map(bool, first_row)))
