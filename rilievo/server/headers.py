"""Names of the HTTP headers that the gateway and the services exchange, and a fast lookup of a request's header."""

from starlette.types import Scope

PACK = "x-rilievo-pack"
REQUEST_ID = "x-request-id"
REQUESTER = "x-rilievo-requester"  # the API key's id and the workload class
SERVER_TIMING = "server-timing"
ERASURE_MARKER = "x-rilievo-erasure-marker"  # read before the upload of an enrolment or import began
INPUT_HASH = "x-rilievo-input-hash"  # a keyed hash of the files and options that a capture was fitted from
PHOTO_HASHES = "x-rilievo-photo-hashes"  # comma-separated keyed hashes of its photos, video or scans


def get_header(scope: Scope, name: str) -> str:
    """Return the first value of the request header `name`, which is in lower case, or "" if it is absent."""
    raw_name = name.encode()
    for header_name, value in scope["headers"]:
        if header_name == raw_name:
            return str(value, "latin-1")
    return ""
