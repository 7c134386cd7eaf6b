"""The options that the fits of photos, videos, streams and scans share."""

from typing import Annotated

from pydantic import Field

from rilievo.schemas.names import Name

FocalPx = Annotated[float | None, Field(ge=10, le=1e6, description="Focal length. Default: EXIF, or estimated.")]
PrincipalColumn = Annotated[
    float | None, Field(ge=-1e5, le=1e5, description="The principal point's column. Default: the centre.")
]
PrincipalRow = Annotated[
    float | None, Field(ge=-1e5, le=1e5, description="The principal point's row. Default: the centre.")
]
IpdMm = Annotated[float | None, Field(ge=30, le=90, description="A known interpupillary distance, to set the scale.")]
PackName = Annotated[Name | None, Field(description="A pack from `/v1/models`. Default: the built-in pack.")]
