"""Options and messages of `WS /v1/streams`."""

from pydantic import BaseModel, Field

from rilievo.schemas.base import Options, Problem
from rilievo.schemas.blendshapes import GazeRecord
from rilievo.schemas.faces import PoseRecord
from rilievo.schemas.fit_fields import FocalPx, PackName, PrincipalColumn, PrincipalRow

MAX_MESSAGE_BYTES = 8 << 20
IDLE_TIMEOUT_S = 60
FRAME_HEADER = "x-frame-index"  # of the gateway's request to the depth service


class StreamOptions(Options):
    """Options for tracking a face through live images."""

    face: int | None = Field(
        None, ge=0, le=999, description="Index by size in the first image with enough faces. Default: 0, the largest."
    )
    focal_px: FocalPx = None
    cx: PrincipalColumn = None
    cy: PrincipalRow = None
    model: PackName = None


class KeyMessage(Options):
    """The first message of a client that cannot set the `Authorization` header."""

    key: str = Field(pattern=r"^[ -~]+$", max_length=1000)


class StreamFrame(BaseModel):
    """The reply to one image. `blendshapes`, `pose` and `gaze` are null unless `found` is true."""

    frame: int = Field(description="The index of the image among all that the client has sent, from 0.")
    found: bool = False
    blendshapes: dict[str, float] | None = None
    pose: PoseRecord | None = None
    gaze: GazeRecord | None = None
    error: Problem | None = Field(None, description="Present only if this image could not be processed.")

    def encode(self) -> str:
        """Return the JSON text of the message."""
        return self.model_dump_json(exclude=None if self.error else {"error"})
