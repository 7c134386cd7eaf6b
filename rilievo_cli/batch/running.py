"""Runs tasks in a thread pool, continues after failures, and reports progress on standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm import tqdm

from rilievo.errors import RilievoError, SetupError, UnauthorizedError, translate_file_errors
from rilievo.server.cores import count_usable_cores, has_spare_core

if TYPE_CHECKING:
    from depth_service.quality.issues import QualityReport

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class TaskResult:
    """The output of one task, with the quality issues to report as warnings."""

    data: bytes | Iterable[bytes]  # An iterable of chunks if it is too large for memory.
    quality: "QualityReport"
    sidecars: Mapping[str, bytes] = field(default_factory=dict)  # By file name, in the result's directory.
    metadata: Mapping[str, Any] = field(default_factory=dict)  # Added to the task's entry in --json.


def map_parallel(
    items: Sequence[Item], process: Callable[[Item], Result], *, threads: int | None, unit: str
) -> Iterator[tuple[Item, Result | RilievoError]]:
    """Yields each item with the result of `process` or its error, in order, while showing a progress bar.

    `threads` defaults to the number of usable cores. A single item may use a second thread itself.
    `SetupError` and `UnauthorizedError` are raised instead, because they would recur for every item.
    """

    def try_process(item: Item) -> Result | RilievoError:
        try:
            with translate_file_errors():
                return process(item)
        except (SetupError, UnauthorizedError):
            raise
        except RilievoError as error:
            return error
        except Exception as error:  # A bug triggered by one file must not abort the other tasks.
            return RilievoError(f"Internal error: {type(error).__name__}: {error}.")

    thread_count = (threads or count_usable_cores()) if len(items) > 1 else 1
    is_core_spare = len(items) == 1 and threads != 1
    pool = ThreadPoolExecutor(thread_count, initializer=has_spare_core.set, initargs=(is_core_spare,))
    try:
        outcomes = zip(items, pool.map(try_process, items), strict=True)
        yield from tqdm(outcomes, total=len(items), unit=unit, leave=False, disable=len(items) < 2 or None)
    finally:
        pool.shutdown(cancel_futures=True)


def format_inputs(inputs: Sequence[Path | str]) -> str:
    """Returns the first path and the count of the others, as in "a.jpg and 2 more"."""
    return str(inputs[0]) if len(inputs) == 1 else f"{inputs[0]} and {len(inputs) - 1} more"


def build_error_entry(inputs: Sequence[Path | str], error: RilievoError) -> dict[str, Any]:
    """Returns one entry of `errors` in the --json output."""
    return {"inputs": list(map(str, inputs)), "code": error.code, "detail": error.detail}


def print_status(line: str) -> None:
    """Prints `line` on standard error, above the progress bar."""
    tqdm.write(escape_control_characters(line), sys.stderr)


def escape_control_characters(text: str) -> str:
    """Escapes non-printable characters, because a file name may contain terminal escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
