"""Routes for the people in a gallery: identities, and the background cohort that only calibrates it."""

import hashlib
import secrets
from typing import Annotated

from fastapi import Header, Path, Query, Request, Response

from gateway.api.capture_body import CAPTURE_BODY, CAPTURE_ERRORS, prepare_capture_request
from gateway.api.erasure import erase_everywhere
from gateway.api.galleries import GalleryName, PersonName
from gateway.api.guard import create_guarded_router, get_key, get_resources
from gateway.api.operations import describe_operation
from gateway.api.proxy import build_upstream_request, proxy_to_signature_service
from gateway.upstream.erasure import build_enrolment_headers, read_erasure_marker
from gateway.upstream.messages import UpstreamRequest, build_query
from rilievo.errors import ConflictError, NotFoundError
from rilievo.schemas.base import Page
from rilievo.schemas.captures import EnrolQuery
from rilievo.schemas.galleries import (
    IDEMPOTENCY_HEADER,
    Enrolment,
    EnrolOptions,
    PeopleOptions,
    Person,
    PersonSummary,
    Role,
)
from rilievo.schemas.names import Name, build_gallery_path
from rilievo.server.headers import PHOTO_HASHES

router = create_guarded_router("People")

SampleId = Annotated[Name, Path(description="The `id` that the enrolment returned.")]
IdempotencyKey = Annotated[
    str | None,
    Header(alias=IDEMPOTENCY_HEADER, description="A unique string. A retry with the same value enrols nothing new."),
]

_ENROL = describe_operation("enrol", body=CAPTURE_BODY, raises=CAPTURE_ERRORS, status=201)
_READ = describe_operation("enrol", raises=[NotFoundError])
_ERASE = describe_operation("enrol", raises=[NotFoundError], status=204)


def _add_routes(role: Role, noun: str, enrol_description: str) -> None:
    base_path = f"/v1/galleries/{{gallery}}/{role}"
    samples_path = f"{base_path}/{{name}}/samples"

    @router.post(samples_path, name=f"enrol_{noun}", description=enrol_description, response_model=Enrolment, **_ENROL)
    async def enrol_sample(
        request: Request,
        gallery: GalleryName,
        name: PersonName,
        options: Annotated[EnrolQuery, Query()],
        idempotency_key: IdempotencyKey = None,
    ) -> Response:
        # Every enrolment gets a key, so that it can be retried on another replica. Keys are scoped to the API key.
        scoped_key = f"{get_key(request).id} {idempotency_key}".encode()
        upstream_key = hashlib.sha256(scoped_key).hexdigest() if idempotency_key else secrets.token_hex(32)
        resources = get_resources(request)
        marker = await read_erasure_marker(resources.signature)
        headers = {IDEMPOTENCY_HEADER: upstream_key} | build_enrolment_headers(marker)
        path, query = build_gallery_path(gallery, role, name, "samples"), build_query(options, EnrolOptions)
        upstream = build_upstream_request(request, path, query, headers=headers)
        upstream, response_headers = await prepare_capture_request(request, upstream, gallery, options)
        try:
            response = await proxy_to_signature_service(request, upstream)
        except (ConflictError, NotFoundError):
            # An erasure that preceded the commit could not know about this enrolment's photos.
            photo_hashes = upstream.headers.get(PHOTO_HASHES)
            if photo_hashes and await read_erasure_marker(resources.signature, (gallery, name)) > marker:
                await resources.faces.invalidate_faces(photo_hashes.split(","))
            raise
        response.headers.update(response_headers)
        return response

    @router.get(base_path, name=f"list_{role}", response_model=Page[PersonSummary], **_READ)
    async def list_people(
        request: Request, gallery: GalleryName, options: Annotated[PeopleOptions, Query()]
    ) -> Response:
        """Lists the people's names, one page at a time. `q` filters them."""
        upstream = UpstreamRequest("GET", build_gallery_path(gallery, role), build_query(options))
        return await proxy_to_signature_service(request, upstream)

    @router.get(f"{base_path}/{{name}}", name=f"get_{noun}", response_model=Person, **_READ)
    async def get_person(request: Request, gallery: GalleryName, name: PersonName) -> Response:
        """Returns one person and their samples."""
        upstream = UpstreamRequest("GET", build_gallery_path(gallery, role, name))
        return await proxy_to_signature_service(request, upstream)

    @router.delete(f"{base_path}/{{name}}", name=f"erase_{noun}", **_ERASE)
    async def erase_person(request: Request, gallery: GalleryName, name: PersonName) -> None:
        """Erases a person's samples, cached faces, job items and pending enrolments."""
        await erase_everywhere(request, gallery, role, name, name=name)

    @router.delete(f"{samples_path}/{{sample_id}}", name=f"erase_{noun}_sample", **_ERASE)
    async def erase_person_sample(
        request: Request, gallery: GalleryName, name: PersonName, sample_id: SampleId
    ) -> None:
        """Erases one of a person's samples."""
        await erase_everywhere(request, gallery, role, name, "samples", sample_id, sample_id=sample_id)


_add_routes("identities", "identity", "Enrols one capture of a person.")
_add_routes("background", "background_person", "Adds a capture of a person who is used only for calibration.")


@router.delete("/v1/galleries/{gallery}/samples/{sample_id}", **_ERASE)
async def erase_sample(request: Request, gallery: GalleryName, sample_id: SampleId) -> None:
    """Erases a sample by its id, without naming its person."""
    await erase_everywhere(request, gallery, "samples", sample_id, sample_id=sample_id)
