"""Reads the CSV file that assigns people to groups."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rilievo.errors import InvalidRequestError
from rilievo.io.csv_tables import Row, normalize_text, read_table
from signature_service.evaluation.groups import Groups

_MAX_VALUES_PER_COLUMN = 12  # a column with more, such as an exact age, does not define groups
_MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class Labels:
    """The groups of a labels file, and a warning for each part of the file or of the people that they omit."""

    groups: Groups
    warnings: list[str]


def read_labels(path: Path, names: Sequence[str]) -> Labels:
    """Group the people `names` by a CSV file that has a header, a column of names, and a column for each property."""
    indices = {normalize_text(name): index for index, name in enumerate(names)}
    header, rows = read_table(path)
    match_counts = [sum(cells[column] in indices for _, cells in rows) for column in range(len(header))]
    name_column = match_counts.index(max(match_counts))
    if header[name_column] in indices:
        raise InvalidRequestError(f"{path} starts with the person '{header[name_column]}'. Add a header row.")
    cells_by_name = _index_rows(path, rows, name_column) if any(match_counts) else {}
    groups: dict[str, list[int]] = {}
    warnings = []
    for column, title in enumerate(header):
        values = {index: cells_by_name[name][column] for name, index in indices.items() if name in cells_by_name}
        if column == name_column or not (members := _group_by_value(values)):
            continue
        if not title:
            raise InvalidRequestError(f"{path}: column {column + 1} has no title. The header must be a single row.")
        if len(members) > _MAX_VALUES_PER_COLUMN:
            warnings.append(f"{path}: column '{title}' is ignored, as it has over {_MAX_VALUES_PER_COLUMN} values.")
        else:
            groups |= {f"{title}={value}": members[value] for value in sorted(members)}
    if not groups:
        raise InvalidRequestError(
            f"{path} labels none of the people. It needs a header, a column of directory names such as '{names[0]}', "
            f"and another column with at most {_MAX_VALUES_PER_COLUMN} distinct values."
        )
    if unknown := [name for name in cells_by_name if name not in indices]:
        warnings.append(f"{path}: these names match no directory with captures: {_format_names(unknown)}.")
    if unlabelled := [name for name in indices if name not in cells_by_name]:
        warnings.append(f"{path}: these directories have no row, and are in no group: {_format_names(unlabelled)}.")
    return Labels(groups, warnings)


def _index_rows(path: Path, rows: Sequence[Row], name_column: int) -> dict[str, list[str]]:
    """Return the cells of each name. A row may be repeated, but not contradicted."""
    cells_by_name: dict[str, list[str]] = {}
    for line, cells in rows:
        if not (name := cells[name_column]):
            raise InvalidRequestError(f"{path}, line {line}: the name in column {name_column + 1} is empty.")
        if cells_by_name.setdefault(name, cells) != cells:
            raise InvalidRequestError(f"{path}, line {line}: '{name}' has other labels in an earlier row.")
    return cells_by_name


def _group_by_value(values: Mapping[int, str]) -> dict[str, list[int]]:
    """Return the keys of each non-empty value. Values that differ only in case get the spelling of the first."""
    spellings: dict[str, str] = {}
    members = defaultdict(list)
    for index, value in values.items():
        if value:
            members[spellings.setdefault(unicodedata.normalize("NFKC", value).casefold(), value)].append(index)
    return members


def _format_names(names: Sequence[str]) -> str:
    listed = ", ".join(f"'{name}'" for name in names[:_MAX_LISTED_NAMES])
    return listed if len(names) <= _MAX_LISTED_NAMES else f"{listed} and {len(names) - _MAX_LISTED_NAMES} more"
