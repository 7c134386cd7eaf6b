"""The exception hierarchy. A message names the cause and the remedy, and is safe to show to the caller."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import ClassVar

# RFC 9110 renamed these. `HTTPStatus` has the new phrases only from Python 3.13.
_RENAMED_PHRASES = {413: "Content Too Large", 422: "Unprocessable Content"}


class RilievoError(Exception):
    """The base of all expected errors. Over HTTP it is an RFC 9457 problem with a stable `code`.

    Attributes:
        detail: The cause and the remedy.
        retry_after_s: The delay before a retry may succeed, if the error is transient.
    """

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500
    title: ClassVar[str] = HTTPStatus(status).phrase
    by_code: ClassVar[dict[str, type["RilievoError"]]] = {}

    def __init__(self, detail: str, *, retry_after_s: int | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.retry_after_s = retry_after_s

    def __init_subclass__(cls) -> None:
        # RFC 9457, section 4.2.1: the title of a problem without a `type` is the status phrase.
        cls.title = _RENAMED_PHRASES.get(cls.status, HTTPStatus(cls.status).phrase)
        RilievoError.by_code.setdefault(cls.code, cls)


class SetupError(RilievoError):
    """The installation or its settings are invalid, whatever the request."""

    code, status = "setup", 500


class UnauthorizedError(RilievoError):
    """The API key is missing or invalid."""

    code, status = "unauthorized", 401


class ForbiddenError(RilievoError):
    """The API key lacks the required scope or gallery."""

    code, status = "forbidden", 403


class NotFoundError(RilievoError):
    """The route or resource does not exist."""

    code, status = "not_found", 404


class MethodNotAllowedError(RilievoError):
    """The route does not support the HTTP method."""

    code, status = "method_not_allowed", 405


class ConflictError(RilievoError):
    """The request conflicts with the stored state."""

    code, status = "conflict", 409


class TopologyMismatchError(ConflictError):
    """The mesh topology differs from the gallery's."""

    code = "topology_mismatch"


class SourceMismatchError(ConflictError):
    """The capture's source or face pack differs from the gallery's."""

    code = "source_mismatch"


class IdentityMismatchError(ConflictError):
    """A capture shows two people, or a sample is not the person who is enrolled under its name."""

    code = "identity_mismatch"


class PackMissingError(RilievoError):
    """Internal: the replica has not loaded the requested pack, so the gateway uploads it."""

    code, status = "pack_missing", 412


class TooLargeError(RilievoError):
    """The input exceeds a size or count limit."""

    code, status = "too_large", 413


class UnsupportedMediaError(RilievoError):
    """A file is corrupt, or its format is unsupported."""

    code, status = "unsupported_media", 415


class InvalidRequestError(RilievoError):
    """A parameter or input is invalid."""

    code, status = "invalid_request", 422


class InvalidMeshError(InvalidRequestError):
    """A mesh is malformed or degenerate."""

    code = "invalid_mesh"


class NoFaceError(InvalidRequestError):
    """No face was detected."""

    code = "no_face"


class MultipleFacesError(InvalidRequestError):
    """Several faces were detected, and `face` does not select one."""

    code = "multiple_faces"


class BadFitError(InvalidRequestError):
    """The fit failed a quality check."""

    code = "bad_fit"

    @classmethod
    def from_gallery_rejection(cls, reason: str) -> "BadFitError":
        """Create the error for a fit that galleries reject. `reason` is one or more complete sentences."""
        return cls(f"{reason} Such a fit does not distinguish people, so a gallery requires a better capture.")


class RateLimitedError(RilievoError):
    """The API key exceeded its request rate."""

    code, status = "rate_limited", 429


class UnavailableError(RilievoError):
    """A service, the database or the cache is unreachable, or timed out."""

    code, status = "unavailable", 503


class OverloadedError(UnavailableError):
    """The server is at capacity, and did not start the request."""

    code = "overloaded"


@contextmanager
def translate_file_errors() -> Iterator[None]:
    """Convert an `OSError` inside the block to an `InvalidRequestError` that names the file, if it has one."""
    try:
        yield
    except BrokenPipeError:  # the reader of the standard output has exited
        raise
    except OSError as error:
        raise InvalidRequestError(f"{error.strerror}: {error.filename}." if error.filename else f"{error}.") from error
