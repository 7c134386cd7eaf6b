"""The fitted faces of a group photo in the cache: an entry for each face, and one that lists them."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gateway.storage.face_store import CachedFace, FaceStore, FitFunction
from rilievo.errors import InvalidRequestError, NotFoundError
from rilievo.io.group_archive import decode_group_archive, encode_group_archive
from rilievo.schemas.groups import GroupManifest


@dataclass(frozen=True)
class CachedGroup:
    """The fitted faces of one photo by index, largest first, and the list of all its faces."""

    faces: Mapping[int, CachedFace]
    manifest: GroupManifest

    def encode_archive(self) -> bytes:
        """Return the group archive from which the depth service renders."""
        return encode_group_archive({index: face.model for index, face in self.faces.items()}, self.manifest)

    def read_warnings(self) -> tuple[list[str], list[str]]:
        """Return the first warning of each code, so that all of them fit in a header, and the codes."""
        warnings_by_code = {"rejected_face": self.manifest.rejected[0].detail} if self.manifest.rejected else {}
        for face in self.faces.values():
            for warning, code in zip(*face.read_warnings(), strict=True):
                warnings_by_code.setdefault(code, warning)
        return list(warnings_by_code.values()), list(warnings_by_code)

    @property
    def face_count(self) -> int:
        """The number of detected faces."""
        return len(self.manifest.accepted) + len(self.manifest.rejected)

    @property
    def record_json(self) -> bytes:
        """A `FaceGroup`, which is assembled without parsing the faces' records."""
        items = b",".join(face.record_json for face in self.faces.values())
        rejected = ",".join(face.model_dump_json() for face in self.manifest.rejected).encode()
        return b'{"items":[%b],"rejected":[%b]}' % (items, rejected)


@dataclass(frozen=True)
class GroupStore:
    """Caches groups in `faces`, so that each face expires, is deleted and is erased like any other."""

    faces: FaceStore

    async def get_or_fit(
        self, key_id: str, group_id: str, photo_hashes: Sequence[str], fit: FitFunction, model_name: str | None
    ) -> tuple[CachedGroup, bool]:
        """Like `FaceStore.get_or_fit`, but `fit` returns a group archive. A group that lacks a face is a miss."""

        async def fit_group(header: Mapping[str, str]) -> CachedGroup:
            (models, manifest), faces = await asyncio.to_thread(decode_group_archive, await fit()), {}
            for index, model in models.items():
                face_id = self.faces.derive_id(group_id, index)
                faces[index] = await self.faces.put_face(key_id, face_id, header, model, model_name, group_id)
                await asyncio.sleep(0)  # the in-memory cache never yields to other requests
            await self.faces.put_entry(key_id, group_id, header, manifest.model_dump_json().encode())
            return CachedGroup(faces, manifest)

        read_group = partial(self._read_group, key_id, group_id)
        return await self.faces.get_or_create(key_id, group_id, photo_hashes, read_group, fit_group)

    async def get_by_face(self, key_id: str, face_id: str) -> CachedGroup:
        """Return the whole group of the key's face `face_id`, or raise `NotFoundError`."""
        if (group_id := (await self.faces.get(key_id, face_id)).group_id) is None:
            raise InvalidRequestError("face=all needs an id from POST /v1/faces?face=all; that face was fitted alone.")
        if group := await self._read_group(key_id, group_id):
            return group
        raise NotFoundError("Another face of that photo was deleted or has expired. Post the photo again.")

    async def _read_group(self, key_id: str, group_id: str) -> CachedGroup | None:
        if (stored := await self.faces.read_entry(key_id, group_id)) is None:
            return None
        manifest, faces = GroupManifest.model_validate_json(stored[0]), {}
        for index in (face.face for face in manifest.accepted):
            if (face := await self.faces.read_face(key_id, self.faces.derive_id(group_id, index))) is None:
                return None
            faces[index] = face
            await asyncio.sleep(0)
        return CachedGroup(faces, manifest)
