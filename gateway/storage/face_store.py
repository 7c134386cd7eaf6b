"""Fitted faces in the cache: encrypted, for one API key, until they expire or one of their photos is erased.

An entry is a header line followed by the encrypted face. The header maps the hash of each photo to the id of that
photo's latest erasure before the fit, or to "". The entry is invalid once the database has another id for one of them.
The encrypted part is a line with the record, a line with its metadata, and the model.
"""

import asyncio
import hashlib
import sqlite3
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import orjson
from prometheus_client import Counter
from sqlalchemy.exc import OperationalError

from gateway.storage.cache import Cache
from gateway.storage.erased_photos import ErasedPhotos
from gateway.storage.shared_tasks import SharedTasks
from rilievo import __version__
from rilievo.errors import NotFoundError
from rilievo.io.archives import read_member
from rilievo.schemas.erasure import ANY_PHOTO_HASH
from rilievo.schemas.faces import FitOptions
from rilievo.server.encryption import Cipher, DecryptionError

# A gateway holds a lock on a face while it fits it. The lock expires if that gateway dies.
_LOCK_TTL_S = 10
_LOCK_POLL_INTERVAL_S = 0.02
_KEY_PREFIX = "face:"
_MAX_HEADER_BYTES = 2048  # 54 bytes for each photo
# Placeholder for the photos of an entry without a header, which any erasure invalidates.
_UNKNOWN_PHOTO_HASH = "unknown"
_NOT_FOUND = "This key has no face with that id. It may have expired; post the photo again."
_LOOKUPS = Counter("rilievo_face_lookups", "Posted photos, by whether their face had to be fitted.", ["result"])

Value = TypeVar("Value")
# Fits the photos and returns the serialised face model.
FitFunction = Callable[[], Awaitable[bytes]]


@dataclass(frozen=True)
class CachedFace:
    """A fitted face, as decrypted from the cache."""

    record_json: bytes  # a `FaceRecord`
    model: bytes  # the serialised face model, from which the depth service renders
    photo_hashes: Sequence[str]
    face_count: int | None = None  # the record's `faces_found`; None in an entry of an earlier release
    group_id: str | None = None  # set if the face was fitted with face=all

    def read_warnings(self) -> tuple[list[str], list[str]]:
        """Return the record's warnings and their codes. An entry of an earlier release has no codes."""
        record = orjson.loads(self.record_json)
        return record["warnings"], record.get("warning_codes", [])


class FaceStore:
    """Caches fitted faces for `ttl_s` seconds."""

    def __init__(
        self, cache: Cache, cipher: Cipher, ttl_s: int, erased_photos: ErasedPhotos, is_database_up: Callable[[], bool]
    ) -> None:
        self._cache, self._cipher, self._ttl_s = cache, cipher, ttl_s
        self._erased_photos, self._is_database_up = erased_photos, is_database_up
        self._fit_tasks = SharedTasks[tuple[Any, bool]]()
        self._swept_checksum: float | None = None

    def hash_photos(self, photos: Iterable[bytes | memoryview]) -> list[str]:
        """Return a keyed hash of each photo, video or scan, as 32 hexadecimal digits, equal for all API keys."""
        digests = (hashlib.sha256(photo).digest() for photo in photos)
        return [self._cipher.compute_keyed_hash(b"photo", digest)[:16].hex() for digest in digests]

    def compute_id(self, key_id: str, photo_hashes: Iterable[str], options: FitOptions, pack_sha256: str) -> str:
        """Return a face id that is equal for equal requests, and unguessable even for someone who has the photo."""
        components = (__version__, key_id, options.model_dump_json(), pack_sha256, *photo_hashes)
        return self._cipher.compute_keyed_hash(*(component.encode() for component in components))[:16].hex()

    def derive_id(self, group_id: str, face_index: int) -> str:
        """Return the id of one face of a group. It does not reveal `group_id`, a result of `compute_id`."""
        return self._cipher.compute_keyed_hash(b"group", group_id.encode(), b"%d" % face_index)[:16].hex()

    async def get(self, key_id: str, face_id: str) -> CachedFace:
        """Return the key's face, or raise `NotFoundError`."""
        if face := await self.read_face(key_id, face_id):
            return face
        raise NotFoundError(_NOT_FOUND)

    async def delete(self, key_id: str, face_id: str) -> None:
        """Delete the key's face, or raise `NotFoundError`."""
        if not await self._cache.delete(_build_cache_key(key_id, face_id)):
            raise NotFoundError(_NOT_FOUND)

    async def invalidate_faces(self, photo_hashes: Collection[str]) -> None:
        """Make every face of these photos, cached or being fitted, unreadable for all keys and processes."""
        if photo_hashes:
            await asyncio.to_thread(self._erased_photos.add_erasure, {*photo_hashes, _UNKNOWN_PHOTO_HASH})

    async def evict_invalid_faces(self) -> None:
        """Delete invalidated faces from the cache."""
        heads = await self._cache.read_heads(_KEY_PREFIX, _MAX_HEADER_BYTES)
        erasure_ids = await asyncio.to_thread(self._erased_photos.read_erasure_ids)
        for key, head in heads.items():
            if _is_invalidated(_parse_header(head)[0], erasure_ids):
                await self._cache.delete(key)

    async def sweep_erasures(self) -> None:
        """Evict faces that were erased by another process or during a cache outage. Call this periodically."""
        await asyncio.to_thread(self._erased_photos.delete_expired)
        checksum = await asyncio.to_thread(self._erased_photos.read_checksum)
        if checksum != self._swept_checksum:  # reading every entry would otherwise defeat Redis's LRU eviction
            await self.evict_invalid_faces()
            self._swept_checksum = checksum

    async def get_or_fit(
        self, key_id: str, face_id: str, photo_hashes: Sequence[str], fit: FitFunction, model_name: str | None
    ) -> tuple[CachedFace, bool]:
        """Return the face, and whether this call fitted it. Concurrent calls for one face share one fit.

        Args:
            key_id: The id of the API key that owns the face.
            face_id: The result of `compute_id`.
            photo_hashes: The result of `hash_photos`.
            fit: Called on a cache miss.
            model_name: The pack name to report in the face's record, or None for the name that the fit reports.
        """

        async def fit_face(header: Mapping[str, str]) -> CachedFace:
            return await self.put_face(key_id, face_id, header, await fit(), model_name)

        read_face = partial(self.read_face, key_id, face_id)
        return await self.get_or_create(key_id, face_id, photo_hashes, read_face, fit_face)

    async def get_or_create(
        self,
        key_id: str,
        entry_id: str,
        photo_hashes: Sequence[str],
        read: Callable[[], Awaitable[Value | None]],
        create: Callable[[Mapping[str, str]], Awaitable[Value]],
    ) -> tuple[Value, bool]:
        """Return the result of `read` or else of `create`, and whether this call created it.

        `create` receives the header of the entries that it stores. Concurrent calls for one entry share one call of it.
        """
        key, value, was_created = _build_cache_key(key_id, entry_id), await read(), False
        if value is None:
            header = dict.fromkeys([ANY_PHOTO_HASH, *photo_hashes], "")
            header |= await self._read_erasure_ids(header)
            task_key = key, orjson.dumps(header)  # a request after an erasure does not share a fit from before it
            (value, was_created), is_first = await self._fit_tasks.run_shared(
                task_key, lambda: self._create_with_lock(key, read, partial(create, header))
            )
            was_created &= is_first
        _LOOKUPS.labels("miss" if was_created else "hit").inc()
        return value, was_created

    async def put_face(
        self,
        key_id: str,
        face_id: str,
        header: Mapping[str, str],
        model: bytes,
        model_name: str | None,
        group_id: str | None = None,
    ) -> CachedFace:
        """Store the serialised face `model` with its record. `header` comes from `get_or_create`."""
        expires_at = datetime.fromtimestamp(time.time() + self._ttl_s, UTC)
        record = {"id": face_id, **orjson.loads(read_member(model, "record.json", "The face model"))}
        record |= {"model": model_name or record["model"], "expires_at": expires_at}
        record_json = orjson.dumps(record, option=orjson.OPT_UTC_Z)
        metadata: dict[str, Any] = {"face_count": record.get("faces_found"), "group_id": group_id}
        await self.put_entry(key_id, face_id, header, b"\n".join([record_json, orjson.dumps(metadata), model]))
        return CachedFace(record_json, model, _list_photo_hashes(header), **metadata)

    async def put_entry(self, key_id: str, entry_id: str, header: Mapping[str, str], plaintext: bytes) -> None:
        """Encrypt and store `plaintext`. `header` comes from `get_or_create`."""
        key, header_line = _build_cache_key(key_id, entry_id), orjson.dumps(header, option=orjson.OPT_APPEND_NEWLINE)
        ciphertext = self._cipher.encrypt(plaintext, header_line + key.encode())
        await self._cache.put(key, header_line + ciphertext, self._ttl_s)
        # After the put: a concurrent erasure either finds the entry or is found here.
        await self._evict_if_invalidated(key, header)

    async def read_face(self, key_id: str, face_id: str) -> CachedFace | None:
        """Return the key's face, or None."""
        if (entry := await self.read_entry(key_id, face_id)) is None:
            return None
        plaintext, photo_hashes = entry
        if not plaintext.startswith(b"{", plaintext.index(b"\n") + 1):  # an earlier release wrote no metadata
            record_json, model = plaintext.split(b"\n", 1)
            return CachedFace(record_json, model, photo_hashes)
        record_json, metadata, model = plaintext.split(b"\n", 2)
        return CachedFace(record_json, model, photo_hashes, **orjson.loads(metadata))

    async def read_entry(self, key_id: str, entry_id: str) -> tuple[bytes, list[str]] | None:
        """Return the plaintext of a valid entry and the hashes of its photos, or None."""
        key = _build_cache_key(key_id, entry_id)
        if (entry := await self._cache.get(key)) is None:
            return None
        header, header_size = _parse_header(entry)
        if await self._evict_if_invalidated(key, header):
            return None
        try:
            plaintext = self._cipher.decrypt(entry[header_size:], entry[:header_size] + key.encode())
        except DecryptionError:  # another encryption key, or corrupt: treated as expired
            return None
        return plaintext, _list_photo_hashes(header)

    async def _create_with_lock(
        self, key: str, read: Callable[[], Awaitable[Value | None]], create: Callable[[], Awaitable[Value]]
    ) -> tuple[Value, bool]:
        lock_key = f"claim:{key}"
        while not await self._cache.put(lock_key, b"1", _LOCK_TTL_S, replace=False):
            await asyncio.sleep(_LOCK_POLL_INTERVAL_S)
        try:
            return (value, False) if (value := await read()) else (await create(), True)
        finally:
            await self._cache.delete(lock_key)

    async def _evict_if_invalidated(self, key: str, header: Mapping[str, str]) -> bool:
        if is_invalidated := _is_invalidated(header, await self._read_erasure_ids(header)):
            await self._cache.delete(key)
        return is_invalidated

    async def _read_erasure_ids(self, photo_hashes: Collection[str]) -> dict[str, str]:
        """Return {} while the database is down: faces stay available, and no erasure can be acknowledged then."""
        if self._is_database_up():
            with suppress(OperationalError, sqlite3.OperationalError):
                return await self._erased_photos.find_erasure_ids(photo_hashes)
        return {}


def _build_cache_key(key_id: str, face_id: str) -> str:
    return f"{_KEY_PREFIX}{key_id}:{face_id}"


def _parse_header(entry: bytes) -> tuple[dict[str, str], int]:
    """Return the header and its size in bytes. An entry that an earlier release wrote has no header."""
    header_size = entry.find(b"\n", 0, _MAX_HEADER_BYTES) + 1
    try:
        return orjson.loads(entry[:header_size]), header_size
    except orjson.JSONDecodeError:
        return {_UNKNOWN_PHOTO_HASH: ""}, 0


def _is_invalidated(header: Mapping[str, str], erasure_ids: Mapping[str, str]) -> bool:
    return any(erasure_ids.get(photo_hash, erasure_id) != erasure_id for photo_hash, erasure_id in header.items())


def _list_photo_hashes(header: Mapping[str, str]) -> list[str]:
    return [photo_hash for photo_hash in header if photo_hash not in (ANY_PHOTO_HASH, _UNKNOWN_PHOTO_HASH)]
