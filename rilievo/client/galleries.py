"""Client methods for signatures, galleries and decisions."""

import json
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from operator import index
from pathlib import Path
from typing import Any, Unpack

from rilievo.client import keywords
from rilievo.client.group_operations import GroupOperation
from rilievo.client.inputs import Meshes, build_file_parts, build_mesh_parts, build_photo_parts, build_scan_parts
from rilievo.client.results import SignatureTable, fetch_all_pages, fetch_record
from rilievo.client.steps import ApiRequest, Operation, Part, Steps
from rilievo.errors import InvalidRequestError
from rilievo.schemas import galleries as schemas
from rilievo.schemas.faces import FaceRecord
from rilievo.schemas.galleries import Decision, Enrolment, Gallery, GallerySummary, Person, PersonSummary, Role
from rilievo.schemas.groups import GroupDecision
from rilievo.schemas.names import build_gallery_path

_PART_BUILDERS: dict[str, Callable[[Any], list[Part]]] = {
    "sequence": build_mesh_parts,
    "signature": lambda value: build_file_parts(
        "signature", value.model_dump_json().encode() if isinstance(value, schemas.Signatures) else value
    ),
    "image": build_photo_parts,
    "video": lambda video: build_file_parts("video", video),
    "scan": build_scan_parts,
    "face_id": lambda face: [("face_id", (None, (face.id if isinstance(face, FaceRecord) else face).encode()))],
}


class GalleryRoutes:
    """Pass a capture as one of the keywords `sequence`, `signature`, `image`, `video`, `scan` and `face_id`."""

    @Operation
    def signatures(
        self,
        meshes: "Meshes | None" = None,
        /,
        *,
        srr: int | None = None,
        selection: Iterable[int] | None = None,
        gallery: str | None = None,
        **capture: Unpack[keywords.Capture],
    ) -> Steps[SignatureTable]:
        """Compute each frame's S3DS vector. The result works with `np.asarray`, and as the capture `signature`."""
        selection_text = None if selection is None else ",".join(map(str, selection))
        arguments = {"sequence": meshes, "srr": srr, "selection": selection_text, "gallery": gallery, **capture}
        return fetch_record(SignatureTable, _build_request("/v1/signatures", None, **arguments))

    @Operation
    def create_gallery(self, gallery: str, **settings: Unpack[keywords.GallerySettings]) -> Steps[Gallery]:
        """Create the gallery, or update the settings that are not None."""
        arguments: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
        if "selection" in arguments:
            arguments["selection"] = list(map(index, arguments["selection"]))
        body = json.dumps(arguments, default=lambda number: number.item()).encode()
        headers = {b"content-type": b"application/json"}
        return fetch_record(Gallery, ApiRequest("PUT", build_gallery_path(gallery), body=body, headers=headers))

    @Operation
    def galleries(self) -> Steps[list[GallerySummary]]:
        """List the galleries that the API key may access."""
        return fetch_all_pages(GallerySummary, "/v1/galleries")

    @Operation
    def gallery(self, gallery: str) -> Steps[Gallery]:
        """Return the gallery's settings, counts and calibration."""
        return fetch_record(Gallery, ApiRequest("GET", build_gallery_path(gallery)))

    @Operation
    def delete_gallery(self, gallery: str) -> Steps[None]:
        """Erase the gallery and all people in it."""
        yield ApiRequest("DELETE", build_gallery_path(gallery), idempotent=False)

    @Operation
    def enrol(
        self,
        gallery: str,
        name: str,
        *,
        role: Role = "identities",
        idempotency_key: str | None = None,
        **capture: Unpack[keywords.Capture],
    ) -> Steps[Enrolment]:
        """Enrol one capture of a person. With `role="background"`, it is used for calibration and never matched.

        It raises `IdentityMismatchError` for two people or for another person than `name`, unless `check_person=False`.
        """
        headers = _build_header(schemas.IDEMPOTENCY_HEADER, idempotency_key or secrets.token_hex(16), "idempotency_key")
        return fetch_record(
            Enrolment, _build_request(build_gallery_path(gallery, role, name, "samples"), headers, **capture)
        )

    @GroupOperation[Decision, GroupDecision]()
    def identify(
        self, gallery: str, *, top: int = 5, false_accept_rate: float | None = None, **capture: Unpack[keywords.Capture]
    ) -> Steps[Decision | GroupDecision]:
        """Search the gallery for the capture (1:N), and return the decision with the `top` best candidates.

        With `face="all"`, the result's `items` have a decision or a rejection for each face of the `image`.
        """
        path = build_gallery_path(gallery, "identify")
        request = _build_request(path, top=top, false_accept_rate=false_accept_rate, **capture)
        return fetch_record(GroupDecision, request) if capture.get("face") == "all" else fetch_record(Decision, request)

    @Operation
    def verify(
        self, gallery: str, name: str, *, false_accept_rate: float | None = None, **capture: Unpack[keywords.Capture]
    ) -> Steps[Decision]:
        """Decide whether the capture shows the identity `name` (1:1)."""
        path = build_gallery_path(gallery, "identities", name, "verify")
        return fetch_record(Decision, _build_request(path, false_accept_rate=false_accept_rate, **capture))

    @Operation
    def people(self, gallery: str, *, role: Role = "identities", q: str | None = None) -> Steps[list[PersonSummary]]:
        """List the gallery's people in `role`, or only those whose name contains `q`, in any case."""
        return fetch_all_pages(PersonSummary, build_gallery_path(gallery, role), q=q)

    @Operation
    def person(self, gallery: str, name: str, *, role: Role = "identities") -> Steps[Person]:
        """Return one person's record, with their samples."""
        return fetch_record(Person, ApiRequest("GET", build_gallery_path(gallery, role, name)))

    @Operation
    def erase(self, gallery: str, name: str, *, role: Role = "identities") -> Steps[None]:
        """Erase a person and all their samples."""
        yield ApiRequest("DELETE", build_gallery_path(gallery, role, name), idempotent=False)

    @Operation
    def erase_sample(self, gallery: str, sample_id: str) -> Steps[None]:
        """Erase one sample, whichever person it belongs to."""
        yield ApiRequest("DELETE", build_gallery_path(gallery, "samples", sample_id), idempotent=False)

    @Operation
    def export_gallery(self, gallery: str, to: str | os.PathLike[str], *, passphrase: str) -> Steps[None]:
        """Write a backup to the path `to`, encrypted with `passphrase`. Any server can import it."""
        headers = _build_header(schemas.PASSPHRASE_HEADER, passphrase, "passphrase")
        yield ApiRequest("GET", build_gallery_path(gallery, "export"), headers=headers, output_path=Path(to))

    @Operation
    def import_gallery(
        self, gallery: str, backup: str | os.PathLike[str] | bytes, *, passphrase: str
    ) -> Steps[Gallery]:
        """Restore a backup into a new or empty gallery, atomically."""
        body = backup if isinstance(backup, bytes) else Path(backup)
        headers = _build_header(schemas.PASSPHRASE_HEADER, passphrase, "passphrase")
        request = ApiRequest(
            "POST", build_gallery_path(gallery, "import"), body=body, headers=headers, idempotent=False
        )
        return fetch_record(Gallery, request)


def _build_request(path: str, headers: Mapping[bytes, bytes] | None = None, /, **arguments: Any) -> ApiRequest:
    query = {name: value for name, value in arguments.items() if value is not None}
    kinds = [kind for kind in _PART_BUILDERS if kind in query]
    if len(kinds) != 1:
        raise InvalidRequestError(
            f"Got {len(kinds)} captures. Pass one capture, as one of {', '.join(_PART_BUILDERS)}."
        )
    parts = _PART_BUILDERS[kinds[0]](query.pop(kinds[0]))
    parts += build_mesh_parts(query.pop("topology"), "topology") if "topology" in query else []
    return ApiRequest("POST", path, query, parts, headers=headers or {})


def _build_header(name: str, value: str, parameter: str) -> dict[bytes, bytes]:
    if value != value.strip(" ") or any(character < " " or character == "\x7f" for character in value):
        raise InvalidRequestError(f"`{parameter}` cannot start or end with a space, or contain a control character.")
    return {name.encode(): value.encode(errors="surrogateescape")}
