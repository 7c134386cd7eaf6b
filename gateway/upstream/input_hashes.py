"""The headers that identify the input of an enrolment, whose fit the signature service receives."""

import asyncio
import hashlib
from collections.abc import Iterable, Sequence

from gateway.storage.face_store import FaceStore
from rilievo.schemas.captures import FittingOptions
from rilievo.server.headers import INPUT_HASH, PHOTO_HASHES

# These do not change the fit. A cached face's id is among the hashed components, wherever the request has it.
_IGNORED_OPTIONS = {"check_person", "face_id"}


async def build_file_headers(
    faces: FaceStore, source: str, files: Iterable[bytes | memoryview], options: FittingOptions
) -> dict[str, str]:
    """Return the headers for the `files` of the field `source`, which are fitted with `options`."""
    file_hashes = await asyncio.to_thread(faces.hash_photos, files)
    return _build_headers([source, *file_hashes], file_hashes, options)


def build_face_headers(face_id: str, photo_hashes: Sequence[str], options: FittingOptions) -> dict[str, str]:
    """Return the headers for a cached face, whose id is a keyed hash of its files and options."""
    return _build_headers(["face_id", face_id], photo_hashes, options)


def _build_headers(keyed_values: list[str], photo_hashes: Sequence[str], options: FittingOptions) -> dict[str, str]:
    names = FittingOptions.model_fields.keys() - _IGNORED_OPTIONS
    text = " ".join([*keyed_values, options.model_dump_json(include=names, exclude_defaults=True)])
    return {INPUT_HASH: hashlib.sha256(text.encode()).hexdigest()[:32], PHOTO_HASHES: ",".join(photo_hashes)}
