"""Reads a small CSV file of names and their properties, as spreadsheets save it."""

import csv
import io
import unicodedata
from itertools import dropwhile
from pathlib import Path

from rilievo.errors import InvalidRequestError

_DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]  # the line number and the cells


def read_table(path: Path) -> tuple[list[str], list[Row]]:
    """Return the header and the rows, all of one length. The delimiter is the one that splits the most rows."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        tables = [_split_rows(text, delimiter) for delimiter in _DELIMITERS]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InvalidRequestError(f"{path} is not a CSV file in UTF-8. Save it as 'CSV UTF-8'.") from error
    table = max(tables, key=lambda rows: sum(len(cells) > 1 for _, cells in rows))
    (_, header), *rows = list(dropwhile(lambda row: len(row[1]) == 1, table)) or [(0, [""])]  # skips a title
    for line, cells in rows:
        if len(cells) > len(header):
            raise InvalidRequestError(
                f"{path}, line {line}: it has {len(cells)} cells, but the header has {len(header)}. Start the file "
                "with its header, and quote any value that contains the delimiter."
            )
    return header, [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows]


def _split_rows(text: str, delimiter: str) -> list[Row]:
    """Return the rows that are neither empty nor comments, without their trailing empty cells."""
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), []
    for row in reader:
        cells = [normalize_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("# "):
            rows.append((reader.line_num, cells))
    return rows


def normalize_text(text: str) -> str:
    """macOS stores the accents of directory names as separate characters, but a spreadsheet does not."""
    return unicodedata.normalize("NFC", text.strip())
