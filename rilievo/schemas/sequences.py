"""Options of `POST /v1/sequences` and the progress events of its job."""

from typing import Literal

from pydantic import BaseModel, Field

from rilievo.schemas.base import Problem
from rilievo.schemas.faces import RegionChoice
from rilievo.schemas.fit_fields import FocalPx, IpdMm, PackName, PrincipalColumn, PrincipalRow

MAX_FRAMES_PER_REQUEST = 3600
MAX_FRAMES_PER_JOB = 216_000
FRAMES_HEADER, FOUND_HEADER = "X-Frames", "X-Frames-Found"

SequenceFormat = Literal["npz", "glb", "csv"]


class SequenceOptions(RegionChoice):
    """Options for tracking a face through a video or a sequence of images."""

    format: SequenceFormat = Field(
        "npz", description="`glb` is animated, with ARKit's 52 morph targets. `csv` is that of Live Link Face."
    )
    face: int | None = Field(
        None, ge=0, le=999, description="Index by size in the first frame with enough faces. Default: 0, the largest."
    )
    fps: float = Field(30, ge=0.01, le=10_000, description="The frame rate of a sequence of images.")
    focal_px: FocalPx = None
    cx: PrincipalColumn = None
    cy: PrincipalRow = None
    ipd_mm: IpdMm = None
    model: PackName = None


class TrackingEvent(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """One line of the streamed response for a long video. The last has an `animation` or a `problem`."""

    done: int = Field(description="The number of frames processed.")
    total: int
    animation: bytes | None = Field(None, description="For `rilievo.io.meshes.animation.Animation.decode`.")
    warnings: list[str] = []
    warning_codes: list[str] = []
    problem: Problem | None = None
