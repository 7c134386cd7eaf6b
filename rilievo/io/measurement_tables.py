"""Writes measurements as CSV, with one row for each face."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from rilievo.errors import RilievoError
from rilievo.schemas.measurements import MEASUREMENT_LANDMARKS, Measurements

_VALUE_COLUMNS = [f"{name}_{suffix}" for name in MEASUREMENT_LANDMARKS for suffix in ("mm", "error_mm")]
_COLUMNS = [*_VALUE_COLUMNS, "scale_source", "scale_relative_error", "warning_codes"]
# No spreadsheet reads this as a formula, number or date: a file name with a suffix, or a directory with its slash.
_PLAIN_PATH = re.compile(r"[\w./].*(\.[a-zA-Z][a-zA-Z0-9]*[a-zA-Z][0-9]?|/)", re.S)


def encode_measurement_row(result: Measurements) -> bytes:
    """Return the CSV of one face, which has no name."""
    return _encode_rows(_COLUMNS, [_build_cells(result)])


def encode_measurement_table(outcomes: Iterable[tuple[str, Measurements | RilievoError]]) -> bytes:
    """Return the CSV of named inputs. The row of a failed input has only its name and its error code."""
    rows = (
        [_protect_name(name), *[""] * len(_COLUMNS), outcome.code]
        if isinstance(outcome, RilievoError)
        else [_protect_name(name), *_build_cells(outcome), ""]
        for name, outcome in outcomes
    )
    return _encode_rows(["name", *_COLUMNS, "error"], rows)


def _build_cells(result: Measurements) -> list[str | float]:
    measurements = (result.measurements[name] for name in MEASUREMENT_LANDMARKS)
    values = [value for measurement in measurements for value in (measurement.value_mm, measurement.error_mm)]
    return [*values, result.scale.source, result.scale.relative_error, " ".join(result.warning_codes)]


def _protect_name(name: str) -> str:
    """Prefix an apostrophe to a name that a spreadsheet might evaluate or convert, such as =1+1.jpg or 007."""
    return name if _PLAIN_PATH.fullmatch(name) else f"'{name}"


def _encode_rows(columns: Sequence[str], rows: Iterable[Sequence[str | float]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(columns)
    # Text is always quoted, because a spreadsheet may also split cells at semicolons and tabs.
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    text = buffer.getvalue()
    # Excel assumes a legacy code page unless the file has a BOM.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")
