"""Routes for signatures, galleries, identification and verification."""

from contextlib import suppress
from typing import Annotated

from fastapi import Header, Path, Query, Request, Response
from pydantic import ValidationError

from gateway.api.capture_body import CAPTURE_BODY, CAPTURE_ERRORS, prepare_capture_request
from gateway.api.erasure import erase_everywhere
from gateway.api.guard import create_guarded_router, get_key, get_resources
from gateway.api.operations import BINARY, describe_file, describe_json_body, describe_operation, describe_upload
from gateway.api.proxy import build_upstream_request, proxy_to_signature_service
from gateway.auth.access import require_gallery
from gateway.upstream.erasure import build_enrolment_headers, read_erasure_marker
from gateway.upstream.messages import StreamedBody, UpstreamRequest, build_query
from rilievo.errors import ConflictError, InvalidRequestError, NotFoundError
from rilievo.io.text import strip_bom
from rilievo.schemas import galleries as schemas
from rilievo.schemas.base import Page, PageOptions
from rilievo.schemas.captures import FittingOptions, IdentifyQuery, SignatureQuery, VerifyQuery
from rilievo.schemas.galleries import PASSPHRASE_HEADER, Decision, Gallery, GallerySummary
from rilievo.schemas.groups import GroupDecision
from rilievo.schemas.names import Name, build_gallery_path

router = create_guarded_router("Galleries")

GalleryName = Annotated[Name, Path(examples=["staff"])]
PersonName = Annotated[Name, Path(examples=["ada"])]
# The pattern rejects only the characters that are invalid in an HTTP header.
Passphrase = Annotated[
    str, Header(alias=PASSPHRASE_HEADER, pattern=r"^[^\x00-\x1f\x7f]*$", description="It has 8 or more characters.")
]

_MAX_APPEARANCE_SETTINGS_BYTES = 4096  # only a `selection` is longer
_S3DS = describe_operation("identify", "enrol", body=CAPTURE_BODY, files=["text/csv", BINARY], raises=CAPTURE_ERRORS)
_DECIDE = describe_operation("identify", body=CAPTURE_BODY, raises=CAPTURE_ERRORS)
_GET = describe_operation("identify", "enrol", raises=[NotFoundError])
_SETTINGS_BODY = describe_json_body(schemas.GallerySettings)
_UPDATED = {200: {"model": Gallery, "description": "The gallery already existed."}}
_PUT = describe_operation("enrol", body=_SETTINGS_BODY, raises=[ConflictError], status=201, extra_responses=_UPDATED)
_BACKUP_BODY = describe_upload({"backup": describe_file("A gallery export.")})
_IMPORT = describe_operation("admin", body=_BACKUP_BODY, raises=[ConflictError], status=201)


async def _proxy_capture(
    request: Request, path: str, query: str, gallery: str | None, options: FittingOptions
) -> Response:
    upstream = build_upstream_request(request, path, query)

    async def send_capture() -> Response:
        prepared, response_headers = await prepare_capture_request(request, upstream, gallery, options)
        response = await proxy_to_signature_service(request, prepared)
        response.headers.update(response_headers)
        return response

    try:
        return await send_capture()
    except (InvalidRequestError, ConflictError, NotFoundError):
        if gallery is None or not await get_resources(request).captures.revalidate_summary(gallery):
            raise
    return await send_capture()


@router.post("/v1/signatures", response_model=schemas.Signatures, **_S3DS)
async def make_signatures(request: Request, options: Annotated[SignatureQuery, Query()]) -> Response:
    """Returns the S3DS signature of each frame of a capture. Nothing is stored."""
    if options.gallery is not None:
        require_gallery(get_key(request), options.gallery)
    query = build_query(options, schemas.SignatureOptions)
    return await _proxy_capture(request, "/v1/signatures", query, options.gallery, options)


@router.post("/v1/galleries/{gallery}/identify", response_model=Decision | GroupDecision, **_DECIDE)
async def identify(request: Request, gallery: GalleryName, options: Annotated[IdentifyQuery, Query()]) -> Response:
    """Searches the gallery for the person in a capture (1:N identification).

    With `face=all`, the response is a `GroupDecision`, with an entry for each face of the photo.
    """
    path = build_gallery_path(gallery, "identify-group" if options.face == "all" else "identify")
    return await _proxy_capture(request, path, build_query(options, schemas.IdentifyOptions), gallery, options)


@router.post("/v1/galleries/{gallery}/identities/{name}/verify", response_model=Decision, **_DECIDE)
async def verify(
    request: Request, gallery: GalleryName, name: PersonName, options: Annotated[VerifyQuery, Query()]
) -> Response:
    """Decides whether a capture shows the named person (1:1). The false accept rate applies to each comparison."""
    path = build_gallery_path(gallery, "identities", name, "verify")
    return await _proxy_capture(request, path, build_query(options, schemas.VerifyOptions), gallery, options)


@router.get("/v1/galleries", response_model=Page[GallerySummary], **describe_operation("identify", "enrol"))
async def list_galleries(request: Request, options: Annotated[PageOptions, Query()]) -> Page[GallerySummary]:
    """Lists the galleries that this key may use. A key that is limited to some galleries gets them on one page."""
    signature, allowed = get_resources(request).signature, get_key(request).galleries
    if allowed is None:
        response = await signature.send(UpstreamRequest("GET", "/v1/galleries", build_query(options)))
        return Page[GallerySummary].model_validate_json(response.content)
    items = []
    for gallery in sorted(allowed):
        with suppress(NotFoundError):
            response = await signature.send(UpstreamRequest("GET", build_gallery_path(gallery, "summary")))
            items.append(GallerySummary.model_validate_json(response.content))
    return Page(items=items, next=None)


@router.put("/v1/galleries/{gallery}", response_model=Gallery, **_PUT)
async def put_gallery(request: Request, gallery: GalleryName) -> Response:
    """Creates or updates a gallery. Once it has samples, only its matcher and its false accept rate can change.

    `features=appearance` fails with `conflict` if the server has no embedding network.
    """
    upstream = build_upstream_request(request, build_gallery_path(gallery))
    assert isinstance(upstream.body, StreamedBody)
    head = strip_bom(await upstream.body.read_head(_MAX_APPEARANCE_SETTINGS_BYTES))
    with suppress(ValidationError):  # the signature service reports it
        if schemas.GallerySettings.model_validate_json(head).features == "appearance":
            await get_resources(request).captures.require_embedder()
    return await proxy_to_signature_service(request, upstream)


@router.get("/v1/galleries/{gallery}", response_model=Gallery, **_GET)
async def get_gallery(request: Request, gallery: GalleryName) -> Response:
    """Returns a gallery's settings, counts and calibration."""
    return await proxy_to_signature_service(request, UpstreamRequest("GET", build_gallery_path(gallery)))


@router.delete("/v1/galleries/{gallery}", **describe_operation("admin", raises=[NotFoundError], status=204))
async def delete_gallery(request: Request, gallery: GalleryName) -> None:
    """Erases a gallery and everyone in it, including their cached faces and their items in jobs."""
    await erase_everywhere(request, gallery)


@router.get("/v1/galleries/{gallery}/export", **describe_operation("admin", files=[BINARY], raises=[NotFoundError]))
async def export_gallery(request: Request, gallery: GalleryName, passphrase: Passphrase) -> Response:
    """Returns a backup that is encrypted with the passphrase and can be imported on any server."""
    path, headers = build_gallery_path(gallery, "export"), {PASSPHRASE_HEADER: passphrase}
    upstream_request = UpstreamRequest("GET", path, headers=headers, stream_response=True)
    return await proxy_to_signature_service(request, upstream_request)


@router.post("/v1/galleries/{gallery}/import", response_model=Gallery, **_IMPORT)
async def import_gallery(request: Request, gallery: GalleryName, passphrase: Passphrase) -> Response:
    """Restores a backup into a new or empty gallery. The import is atomic."""
    path, headers = build_gallery_path(gallery, "import"), {PASSPHRASE_HEADER: passphrase}
    headers |= build_enrolment_headers(await read_erasure_marker(get_resources(request).signature))
    upstream_request = build_upstream_request(request, path, headers=headers, unlimited=True)
    return await proxy_to_signature_service(request, upstream_request)
