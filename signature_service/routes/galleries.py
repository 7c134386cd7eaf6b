"""Routes for galleries, their people and samples, identification and verification."""

from typing import Annotated

from fastapi import Header, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from rilievo.io.text import strip_bom
from rilievo.schemas import galleries as schemas
from rilievo.schemas.base import Page, PageOptions
from rilievo.schemas.erasure import ErasureReceipt
from rilievo.schemas.galleries import IDEMPOTENCY_HEADER, Decision, Gallery, IdentifyOptions, Role, VerifyOptions
from rilievo.schemas.groups import GroupDecision
from rilievo.schemas.names import Name
from rilievo.server.routing import create_router
from rilievo.server.uploads import read_body
from signature_service.routes.context import read_provenance, run_with_capture, run_with_galleries

router = create_router("/v1/galleries")

Paging = Annotated[PageOptions, Query()]
RequestKey = Annotated[str | None, Header(alias=IDEMPOTENCY_HEADER)]
_MAX_SETTINGS_BYTES = 1 << 20


@router.post("/{gallery}/identify")
async def identify_capture(request: Request, gallery: Name, options: Annotated[IdentifyOptions, Query()]) -> Decision:
    """Search for the uploaded capture among the gallery's identities."""
    return await run_with_capture(request, lambda service, capture: service.identify(gallery, capture, options))


@router.post("/{gallery}/identify-group")
async def identify_group(
    request: Request, gallery: Name, options: Annotated[IdentifyOptions, Query()]
) -> GroupDecision:
    """Search for each capture of the group archive in the body, which the depth service wrote."""
    archive = await read_body(request)
    return await run_with_galleries(request, lambda service: service.identify_group(gallery, archive, options))


@router.post("/{gallery}/identities/{name}/verify")
async def verify_capture(
    request: Request, gallery: Name, name: Name, options: Annotated[VerifyOptions, Query()]
) -> Decision:
    """Compare the uploaded capture with the identity `name`."""
    return await run_with_capture(request, lambda service, capture: service.verify(gallery, name, capture, options))


@router.post("/{gallery}/{role}/{name}/samples", status_code=201)
async def enrol_capture(
    request: Request,
    gallery: Name,
    role: Role,
    name: Name,
    options: Annotated[schemas.EnrolOptions, Query()],
    key: RequestKey = None,
) -> schemas.Enrolment:
    """Store the uploaded capture as a sample of `name`."""
    provenance = await read_provenance(request)
    return await run_with_capture(
        request,
        lambda service, capture: service.enrol(
            gallery, role, name, capture, key, provenance, check_person=options.check_person
        ),
    )


@router.get("")
async def list_galleries(request: Request, options: Paging) -> Page[schemas.GallerySummary]:
    """Return a page of galleries."""
    return await run_with_galleries(request, lambda service: service.list_galleries(options))


@router.put("/{gallery}")
async def put_gallery(request: Request, response: Response, gallery: Name) -> Gallery:
    """Create the gallery (201) or update its settings (200)."""
    # The body is parsed as JSON regardless of its Content-Type, because `curl -d` declares a form.
    body = strip_bom(await read_body(request, _MAX_SETTINGS_BYTES)).strip()
    try:
        settings = schemas.GallerySettings.model_validate_json(body or b"{}", strict=True)
    except ValidationError as error:
        raise RequestValidationError([{**item, "loc": ("body", *item["loc"])} for item in error.errors()]) from None
    is_created = await run_with_galleries(request, lambda service: service.upsert_gallery(gallery, settings))
    response.status_code = 201 if is_created else 200
    return await get_gallery(request, gallery)


@router.get("/{gallery}")
async def get_gallery(request: Request, gallery: Name) -> Gallery:
    """Return the gallery's settings, counts and calibration."""
    return await run_with_galleries(request, lambda service: service.describe_gallery(gallery))


@router.delete("/{gallery}")
async def delete_gallery(request: Request, gallery: Name) -> ErasureReceipt:
    """Erase the gallery and all its people."""
    return await run_with_galleries(request, lambda service: service.erase_gallery(gallery))


@router.get("/{gallery}/{role}")
async def list_people(
    request: Request, gallery: Name, role: Role, options: Annotated[schemas.PeopleOptions, Query()]
) -> Page[schemas.PersonSummary]:
    """Return a page of the gallery's people with `role`."""
    return await run_with_galleries(request, lambda service: service.list_people(gallery, role, options))


@router.get("/{gallery}/{role}/{name}")
async def get_person(request: Request, gallery: Name, role: Role, name: Name) -> schemas.Person:
    """Return a person and their samples."""
    return await run_with_galleries(request, lambda service: service.get_person(gallery, role, name))


@router.delete("/{gallery}/samples/{sample_id}")
async def erase_sample(request: Request, gallery: Name, sample_id: Name) -> ErasureReceipt:
    """Erase a sample of any person."""
    return await run_with_galleries(request, lambda service: service.erase_sample(gallery, sample_id))


@router.delete("/{gallery}/{role}/{name}")
async def erase_person(request: Request, gallery: Name, role: Role, name: Name) -> ErasureReceipt:
    """Erase a person and their samples."""
    return await run_with_galleries(request, lambda service: service.erase_person(gallery, role, name))


@router.delete("/{gallery}/{role}/{name}/samples/{sample_id}")
async def erase_person_sample(
    request: Request, gallery: Name, role: Role, name: Name, sample_id: Name
) -> ErasureReceipt:
    """Erase a sample, provided that it belongs to the person `name`."""
    return await run_with_galleries(request, lambda service: service.erase_sample(gallery, sample_id, (role, name)))
