"""The gateway's side of the erasure protocol, which `signature_service/storage/tombstones.py` describes."""

from gateway.upstream.messages import UpstreamRequest
from gateway.upstream.service_client import ServiceClient
from rilievo.schemas.erasure import ErasureMarker
from rilievo.schemas.names import build_gallery_path
from rilievo.server.headers import ERASURE_MARKER


async def read_erasure_marker(signature: ServiceClient, person: tuple[str, str] | None = None) -> int:
    """Return the sequence number of the latest erasure. A request's marker must be read before its body.

    If `person` is a gallery and a name, only the erasures of that gallery and of that person in it count.
    """
    path = build_gallery_path(person[0], "erasures", person[1], "marker") if person else "/erasures/marker"
    response = await signature.send(UpstreamRequest("GET", path))
    return ErasureMarker.model_validate_json(response.content).marker


def build_enrolment_headers(marker: int) -> dict[str, str]:
    """Return the header with which the signature service rejects an enrolment or import that predates an erasure."""
    return {ERASURE_MARKER: str(marker)}
