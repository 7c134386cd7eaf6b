"""Query options of the routes that accept a capture, which the depth service may have to fit first."""

from pydantic import Field

from rilievo.schemas.base import Options
from rilievo.schemas.faces import FaceSelector
from rilievo.schemas.galleries import EnrolOptions, Features, IdentifyOptions, SignatureOptions, VerifyOptions
from rilievo.schemas.names import Name
from rilievo.schemas.scans import DepthCamera

_CHECK_PERSON = "Whether to reject a capture that shows two people"


class PersonCheckOptions(Options):
    """The option that overrides `identity_mismatch`."""

    check_person: bool = Field(True, description=f"{_CHECK_PERSON}.")


class CaptureOptions(DepthCamera):
    """Options that accompany an `image`, `video` or `scan` in a gallery request."""

    face: int | None = Field(None, ge=0, le=999, description="Required with several faces; 0 is the largest.")


class GroupCaptureOptions(CaptureOptions):
    """The options of a capture that may also be every face of a photo."""

    face: FaceSelector | None = Field(  # type: ignore[assignment]
        None, description="Required with several faces: an index, where 0 is the largest, or `all` for one `image`."
    )


class ConversionOptions(GroupCaptureOptions, PersonCheckOptions):
    """The query with which the gateway sends a capture to the depth service."""

    features: Features | None = None  # None selects `appearance` if it is available
    is_probe: bool = False


class FittingOptions(CaptureOptions, PersonCheckOptions):
    """Options for fitting a capture, or for reusing a cached face."""

    model: Name | None = Field(None, description="A face pack or an embedding pack. Default: the gallery's.")
    face_id: str | None = Field(None, max_length=200, description="A face id from `/v1/faces`, instead of a body.")


class EnrolQuery(FittingOptions, EnrolOptions):
    """The query of an enrolment."""

    check_person: bool = Field(True, description=f"{_CHECK_PERSON}, or not the person enrolled under that name.")


class SignatureQuery(FittingOptions, SignatureOptions):
    """The query of `POST /v1/signatures`."""


class IdentifyQuery(GroupCaptureOptions, FittingOptions, IdentifyOptions):
    """The query of an identification request."""


class VerifyQuery(FittingOptions, VerifyOptions):
    """The query of a verification request."""
