"""The zip in which the services exchange a file for each face of one photo."""

from collections.abc import Mapping

from rilievo.io.archives import read_zip, write_zip
from rilievo.schemas.groups import GroupManifest

_MANIFEST_MEMBER = "manifest.json"


def encode_group_archive(files: Mapping[int, bytes], manifest: GroupManifest) -> bytes:
    """Return the archive of `files`, whose keys are the indices of the faces in `manifest.accepted`."""
    members = {str(index): data for index, data in files.items()}
    return write_zip({_MANIFEST_MEMBER: manifest.model_dump_json().encode(), **members})


def decode_group_archive(data: bytes) -> tuple[dict[int, bytes], GroupManifest]:
    """Return the arguments of `encode_group_archive`."""
    members = read_zip(data, "The group archive")
    manifest = GroupManifest.model_validate_json(members[_MANIFEST_MEMBER])
    return {face.face: members[str(face.face)] for face in manifest.accepted}, manifest
