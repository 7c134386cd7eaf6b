"""Reads and writes the backup format: a header, then encrypted chunks whose numbers reveal any missing one.

The first chunk is the gallery's configuration, and the last is empty. Each chunk between them holds a batch of people:
the length of a JSON list of them, that list, and then the frames of their samples.
"""

import os
import struct
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import IO, Annotated, TypeAlias

import numpy as np
import orjson
from pydantic import Field, TypeAdapter

from rilievo.errors import InvalidRequestError, UnsupportedMediaError
from rilievo.schemas.galleries import MIN_PASSPHRASE_LENGTH
from rilievo.schemas.names import Name
from rilievo.server.encryption import Cipher, DecryptionError, derive_key
from signature_service.captures import check_selection
from signature_service.configuration import Configuration, Pin
from signature_service.matching.frames import MAX_SELECTED_FRAMES, STORAGE_DTYPE
from signature_service.s3ds import COLLAPSED_RATIO
from signature_service.storage.people import PersonRow, SampleRow

Batch: TypeAlias = Sequence[tuple[PersonRow, Sequence[SampleRow]]]

_MAGIC, _VERSION = b"Rilievo gallery\n", 1
_HEADER, _LENGTH = struct.Struct("<16sB16s"), struct.Struct("<I")
_SCRYPT_COST_LOG2 = 17
_MAX_CHUNK_BYTES = 1 << 31

_Time = Annotated[float, Field(ge=0, le=1e11)]
_SampleId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
_FrameCount = Annotated[int, Field(ge=1, lt=2**31)]
_Sample = tuple[_SampleId, _FrameCount, _Time, Annotated[int, Field(ge=1, le=MAX_SELECTED_FRAMES)]]
_PEOPLE = TypeAdapter(list[tuple[Name, bool, _Time, Annotated[list[_Sample], Field(min_length=1)]]])


def _create_cipher(passphrase: str, salt: bytes) -> Cipher:
    secret = unicodedata.normalize("NFC", passphrase)
    if len(secret) < MIN_PASSPHRASE_LENGTH:
        raise InvalidRequestError(f"The passphrase must have {MIN_PASSPHRASE_LENGTH} or more characters.")
    return Cipher(derive_key(secret.encode(errors="surrogateescape"), salt, _SCRYPT_COST_LOG2), "gallery backup")


def _build_person_entry(person: PersonRow, samples: Sequence[SampleRow]) -> tuple[object, ...]:
    entries = [(sample.id, sample.frame_count, sample.created_at, len(sample.vectors)) for sample in samples]
    return person.name, person.is_identity, person.created_at, entries


class BackupWriter:
    """Writes one backup to `file`, encrypted with a key derived from `passphrase` and a random salt."""

    def __init__(self, file: IO[bytes], passphrase: str) -> None:
        salt = os.urandom(16)
        self._file, self._cipher, self._chunk_numbers = file, _create_cipher(passphrase, salt), count()
        file.write(_HEADER.pack(_MAGIC, _VERSION, salt))

    def write(self, configuration: Configuration, batches: Iterable[Batch]) -> None:
        """Write the configuration, a chunk for each of `batches`, and the terminating chunk."""
        self._write_chunk(configuration.model_dump_json().encode())
        for batch in batches:
            entries = orjson.dumps([_build_person_entry(person, samples) for person, samples in batch])
            frames = [sample.vectors.tobytes() for _, person_samples in batch for sample in person_samples]
            self._write_chunk(b"".join([_LENGTH.pack(len(entries)), entries, *frames]))
        self._write_chunk(b"")

    def _write_chunk(self, plaintext: bytes) -> None:
        ciphertext = self._cipher.encrypt(plaintext, str(next(self._chunk_numbers)).encode())
        self._file.writelines([_LENGTH.pack(len(ciphertext)), ciphertext])


class BackupReader:
    """Reads a backup, starting with its `configuration`. The contents are untrusted, and validated like any upload."""

    def __init__(self, file: IO[bytes], passphrase: str) -> None:
        self._file, self._chunk_numbers = file, count()
        self._size = file.seek(0, os.SEEK_END)
        file.seek(0)
        magic, version, salt = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic != _MAGIC:
            raise UnsupportedMediaError("The file is not a gallery backup. Send a file that `export` returned.")
        if version != _VERSION:
            raise UnsupportedMediaError(f"The backup's format is version {version}, not {_VERSION}. Upgrade Rilievo.")
        self._cipher = _create_cipher(passphrase, salt)
        try:
            self.configuration = Configuration.model_validate_json(self._read_chunk())
            if isinstance(pin := self.configuration.pin, Pin):
                check_selection(pin.triangles, pin.topology)
        except DecryptionError:
            raise InvalidRequestError("The passphrase does not decrypt this backup. Use that of its export.") from None
        except ValueError:
            raise build_corrupt_backup_error() from None

    def iter_batches(self, last_number: int) -> Iterator[Batch]:
        """Yield batches of people, numbered consecutively from `last_number` + 1."""
        numbers = count(last_number + 1)
        try:
            while chunk := self._read_chunk():
                yield self._parse_batch(chunk, numbers)
        except (DecryptionError, ValueError, struct.error):
            raise build_corrupt_backup_error() from None

    def _parse_batch(self, chunk: bytes, numbers: Iterator[int]) -> Batch:
        end = _LENGTH.size + _LENGTH.unpack_from(chunk)[0]
        entries = _PEOPLE.validate_json(chunk[_LENGTH.size : end])
        if self.configuration.pin is None:
            raise build_corrupt_backup_error()
        row_count = sum(stored_count for *_, person_samples in entries for *_, stored_count in person_samples)
        frames = np.frombuffer(chunk[end:], STORAGE_DTYPE).reshape(row_count, self.configuration.pin.vector_length)
        if not np.abs(frames.astype(np.float32)).max() < np.log(COLLAPSED_RATIO) + 1:
            raise build_corrupt_backup_error()
        batch, row = [], 0
        for (name, is_identity, created_at, person_samples), number in zip(entries, numbers, strict=False):
            samples = []
            for sample_id, frame_count, sampled_at, stored_count in person_samples:
                samples.append(SampleRow(sample_id, number, frame_count, sampled_at, frames[row : row + stored_count]))
                row += stored_count
            batch.append((PersonRow(number, name, is_identity, created_at), samples))
        return batch

    def _read_chunk(self) -> bytes:
        length = int.from_bytes(self._file.read(_LENGTH.size), "little")
        if not 0 < length <= min(_MAX_CHUNK_BYTES - 1, self._size - self._file.tell()):
            raise build_corrupt_backup_error()
        return self._cipher.decrypt(self._file.read(length), str(next(self._chunk_numbers)).encode())


def build_corrupt_backup_error() -> InvalidRequestError:
    """Return the error for a backup that is truncated or fails validation."""
    return InvalidRequestError("The backup is truncated or corrupt, so nothing was imported. Copy or export it again.")
