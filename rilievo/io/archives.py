"""Reads and writes zip, gzip, npy and npz files in memory, with limits on their decompressed size."""

import gzip
import io
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from rilievo.arrays import Array
from rilievo.errors import InvalidRequestError, TooLargeError, UnsupportedMediaError

MAX_EXPANDED_BYTES = 1 << 30
_USUAL_NPY_PREFIX, _USUAL_NPY_HEADER_BYTES = b"\x93NUMPY\x01\x00\x76\x00", 128  # the prefix declares that size
MAX_MEMBERS = 20_000
MAX_GZIP_BYTES = 256 << 20  # once decompressed
_CHUNK_BYTES = 1 << 20
# Entries of a zip's central directory, including subdirectories and the arrays of nested npz files.
_MAX_DIRECTORY_ENTRIES, _MIN_ENTRY_BYTES = 10 * MAX_MEMBERS, 46
# A fixed timestamp makes the bytes, and so the hash, depend only on the contents.
_ZIP_EPOCH = (1980, 1, 1, 0, 0, 0)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError)


def is_zip(data: bytes) -> bool:
    """Return whether `data` starts with a zip signature. An npz file does too."""
    return data.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_gzip(data: bytes) -> bool:
    """Return whether `data` starts with the gzip signature."""
    return data.startswith(b"\x1f\x8b\x08")


class ZipReader:
    """A zip whose members are decompressed on demand. `label` names it in errors.

    `sizes` maps each member's path to its decompressed size in bytes. Their sum is at most `max_bytes`.
    """

    def __init__(self, data: bytes, label: str, max_bytes: int = MAX_EXPANDED_BYTES) -> None:
        self._label = label
        with open_zip(data, label, max_bytes) as (self._archive, members):
            self.sizes = {member.filename: member.file_size for member in members}

    def read_chunks(self, name: str) -> Iterator[bytes]:
        """Yield member `name` in chunks of 1 MiB, and never more bytes than its declared size."""
        with self.open_member(name) as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    @contextmanager
    def open_member(self, name: str) -> Iterator[IO[bytes]]:
        """Open member `name` as a stream. Pass a size to every `read`."""
        # zipfile bounds only deflate's output, and only when `read` has a size; a false header can hide a zip bomb.
        if self._archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedMediaError(f"{self._label} uses an unsupported compression method. Zip it with deflate.")
        with _translate_zip_errors(self._label), self._archive.open(name) as file:
            yield file

    def read_head(self, name: str, byte_count: int = _CHUNK_BYTES) -> bytes:
        """Return the first `byte_count` bytes of member `name`."""
        with self.open_member(name) as file:
            return file.read(byte_count)

    def read_member(self, name: str) -> bytes:
        """Return the decompressed contents of member `name`."""
        return join_chunks(self.read_chunks(name))


@contextmanager
def open_zip(data: bytes, label: str, max_bytes: int) -> Iterator[tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]]:
    """Yield a zip and its files if their declared sizes total at most `max_bytes`, translating errors in the block."""
    message = f"{label} exceeds the maximum of {max_bytes >> 20} MB decompressed or {MAX_MEMBERS} files. Split it."
    # zipfile parses the whole central directory first, which takes seconds and gigabytes for millions of entries.
    if len(data) > _MAX_DIRECTORY_ENTRIES * _MIN_ENTRY_BYTES and data.count(b"PK\x01\x02") > _MAX_DIRECTORY_ENTRIES:
        raise TooLargeError(message)
    with _translate_zip_errors(label):
        try:  # macOS writes UTF-8 names without the flag that declares them. The zip is in memory, and needs no close.
            archive = zipfile.ZipFile(io.BytesIO(data), metadata_encoding="utf-8")
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(io.BytesIO(data))
        members = [member for member in archive.infolist() if member.filename and not member.is_dir()]
        if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > max_bytes:
            raise TooLargeError(message)
        if len({member.filename for member in members}) < len(members):
            raise UnsupportedMediaError(f"{label} contains two files with the same name. Rename one of them.")
        yield archive, members


@contextmanager
def _translate_zip_errors(label: str) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise UnsupportedMediaError(f"{label} is not a readable zip or npz file ({error}).") from error


def join_chunks(chunks: Iterable[bytes]) -> bytes:
    """Concatenate `chunks` with half the peak memory of `bytes.join`, which collects them all first."""
    buffer = io.BytesIO()
    buffer.writelines(chunks)
    return buffer.getvalue()


def read_gzip_chunks(source: bytes | IO[bytes], label: str) -> Iterator[bytes]:
    """Yield all members of a gzip file in chunks of 1 MiB, up to `MAX_GZIP_BYTES` in total."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            while chunk := file.read(_CHUNK_BYTES):
                if file.tell() > MAX_GZIP_BYTES:
                    raise TooLargeError(f"{label} exceeds the gzip maximum of {MAX_GZIP_BYTES >> 20} MB decompressed.")
                yield chunk
    except EOFError as error:
        raise UnsupportedMediaError(f"{label} is a truncated gzip file. Send the complete file.") from error
    except (zlib.error, OSError) as error:
        raise UnsupportedMediaError(f"{label} is a corrupt gzip file. Send it again.") from error


def read_zip(data: bytes, label: str, max_bytes: int = MAX_EXPANDED_BYTES) -> dict[str, bytes]:
    """Map the path of each member of a zip to its contents. `label` names the zip in errors."""
    archive = ZipReader(data, label, max_bytes)
    return {name: archive.read_member(name) for name in archive.sizes}


def read_member(data: bytes, name: str, label: str, max_bytes: int = MAX_EXPANDED_BYTES) -> bytes:
    """Return member `name` of a zip without decompressing the others."""
    archive = ZipReader(data, label, max_bytes)
    if name not in archive.sizes:
        raise InvalidRequestError(f"{label} has no member {name}, so it is not the expected kind of zip.")
    return archive.read_member(name)


def write_zip(files: Mapping[str, bytes] | Iterable[tuple[str, bytes]], *, compress: bool = False) -> bytes:
    """Return a reproducible zip of `files`, which are paths and contents. An iterator is read one file at a time."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items() if isinstance(files, Mapping) else files:
            archive.writestr(_create_zip_info(name), content, zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED)
    return buffer.getvalue()


def stream_zip(files: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[bytes]:
    """Yield an uncompressed zip of (path, chunks) pairs, with at most one chunk in memory."""
    buffer = _UnseekableBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, chunks in files:
            with archive.open(_create_zip_info(name), "w", force_zip64=True) as file:
                for chunk in chunks:
                    file.write(chunk)
                    yield buffer.drain()
    yield buffer.drain()


def _create_zip_info(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name, _ZIP_EPOCH)
    member.external_attr = 0o644 << 16
    return member


class _UnseekableBuffer(io.RawIOBase):
    """An unseekable file, so that zipfile writes each member once and in order."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def drain(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


@dataclass(frozen=True)
class NpyHeader:
    """The header of an npy file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    data_offset: int  # in bytes

    @property
    def file_size(self) -> int:
        return self.data_offset + math.prod(self.shape) * self.dtype.itemsize


def read_npy_header(head: bytes, label: str) -> NpyHeader:
    """Parse the header from `head`, the first bytes of an npy file."""
    try:
        is_usual = head[: len(_USUAL_NPY_PREFIX)] == _USUAL_NPY_PREFIX
        return _parse_usual_npy_header(bytes(head[:_USUAL_NPY_HEADER_BYTES])) if is_usual else _parse_npy_header(head)
    except Exception as error:  # NumPy's header parser propagates the errors of `ast` and `tokenize`
        raise UnsupportedMediaError(f"{label} is not a readable npy array ({error}).") from error


def _parse_npy_header(head: bytes) -> NpyHeader:
    file = io.BytesIO(head)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("its dtype is object, not numeric")
    if min(shape, default=0) < 0:
        raise ValueError("its shape has a negative dimension")
    return NpyHeader(shape, dtype, fortran_order, file.tell())


# NumPy parses a header as Python source, which takes longer than reading a small array. The same few headers recur.
_parse_usual_npy_header = lru_cache(256)(_parse_npy_header)


def read_npy(data: bytes, label: str) -> Array:
    """Return a read-only view of an npy file. Unlike `np.load`, this never allocates what a false header declares."""
    header = read_npy_header(data, label)
    try:
        values = np.frombuffer(data, header.dtype, math.prod(header.shape), header.data_offset)
        return values.reshape(header.shape, order="F" if header.fortran_order else "C")
    except (ValueError, OverflowError, TypeError) as error:
        raise UnsupportedMediaError(f"{label} is not a readable npy array ({error}).") from error


def write_npy(array: ArrayLike) -> bytes:
    """Encode `array` as an npy file with one copy of its values; `np.save` into memory makes several."""
    values, header = np.asarray(array, order="C"), io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(values))
    return b"".join([header.getvalue(), values.reshape(-1).view(np.uint8).data])


def read_npz(data: bytes, label: str) -> dict[str, Array]:
    """Return the arrays of an npz file by name, as read-only views."""
    files = read_zip(data, label)
    return {name[:-4]: read_npy(file, f"{name} in {label}") for name, file in files.items() if name.endswith(".npy")}


def write_npz(arrays: Mapping[str, ArrayLike]) -> bytes:
    """Encode `arrays` as an uncompressed npz file."""
    return write_zip({f"{name}.npy": write_npy(array) for name, array in arrays.items()})
