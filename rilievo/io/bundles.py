"""Lists the files of one upload in order, whether they were sent individually or in zips."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TypeVar

from rilievo.errors import TooLargeError
from rilievo.io.archives import MAX_EXPANDED_BYTES, ZipReader, is_gzip, is_zip, read_gzip_chunks
from rilievo.io.directories import is_hidden_or_metadata, make_natural_sort_key

NamedFile = tuple[str, bytes]
# Selects among the member paths of a zip, or returns None if the zip is a single input, such as an npz file.
MemberSelector = Callable[[list[str]], list[str] | None]
_File = TypeVar("_File")
_SIGNATURE_BYTES = 4  # enough for `is_zip` and `is_gzip`


@dataclass(frozen=True)
class ZipMember:
    """A file of an upload that has not been decompressed yet."""

    archive: ZipReader
    name: str


def sort_numbered_files(files: Sequence[_File], get_name: Callable[[_File], str]) -> Sequence[_File]:
    """Sort `files` by number if their names differ only in numbers, since a shell passes frame10 before frame2."""
    if len({tuple(text for text, _ in make_natural_sort_key(get_name(file))) for file in files}) > 1:
        return files
    return sorted(files, key=lambda file: make_natural_sort_key(get_name(file)))


def list_entries(
    files: Sequence[NamedFile],
    select_members: MemberSelector,
    check_member: Callable[[ZipMember], None] = lambda _: None,
) -> list[NamedFile | ZipMember]:
    """List the individual files and the selected zip members in order, with at most one member in memory.

    `check_member` is called before a member is loaded, so that it can reject the member in little memory.

    Raises:
        TooLargeError: The zip, npz and gzip files together exceed `MAX_EXPANDED_BYTES` when decompressed.
    """
    files = sort_numbered_files(files, lambda file: file[0])
    remaining_bytes = MAX_EXPANDED_BYTES
    for file in files:
        remaining_bytes = _subtract_expanded_size(file, remaining_bytes)
    entries: list[NamedFile | ZipMember] = []
    for name, data in files:
        archive = ZipReader(data, format_file_label(name, "The upload")) if is_zip(data) else None
        paths = sorted(archive.sizes if archive else [], key=make_natural_sort_key)
        paths = [path for path in paths if not is_hidden_or_metadata(sanitize_member_path(path))]
        if archive is None or (selected := select_members(paths)) is None:
            entries.append((name, data))
            continue
        for member in selected:
            check_member(ZipMember(archive, member))
            if is_zip(head := archive.read_head(member, _SIGNATURE_BYTES)) or is_gzip(head):
                remaining_bytes = _subtract_expanded_size((member, archive.read_member(member)), remaining_bytes)
            entries.append(ZipMember(archive, member))
    return entries


def read_entry(entry: NamedFile | ZipMember) -> NamedFile:
    """Return the name and contents of `entry`, decompressing it if it is a zip member."""
    return (entry.name, entry.archive.read_member(entry.name)) if isinstance(entry, ZipMember) else entry


def _subtract_expanded_size(file: NamedFile, remaining_bytes: int) -> int:
    data, label = file[1], format_file_label(file[0], "The upload")
    if is_zip(data):
        remaining_bytes -= sum(ZipReader(data, label).sizes.values())
    elif is_gzip(data):  # the size in its trailer covers only the last gzip member
        remaining_bytes -= sum(map(len, read_gzip_chunks(data, label)))
    if remaining_bytes < 0:
        raise TooLargeError(f"The files exceed the maximum of {MAX_EXPANDED_BYTES >> 20} MB decompressed. Send fewer.")
    return remaining_bytes


def sanitize_member_path(member: str) -> PurePosixPath:
    """Return a relative path without `..` components. Backslashes, which Windows tools write, are separators."""
    parts = [part for part in member.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return PurePosixPath(*parts or ["upload"])


def format_file_label(name: str, default: str) -> str:
    """Quote `name` in ASCII for a message, which may be sent in a header. An empty name gives `default`."""
    return ascii(name[-120:]) if name else default
