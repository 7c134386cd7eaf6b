"""Options of `POST /v1/fits`."""

from typing import Literal

from pydantic import Field

from rilievo.schemas.base import Options
from rilievo.schemas.fit_fields import PackName

MAX_SCANS = 300
RESIDUAL_HEADER, COVERAGE_HEADER = "X-Residual-Mm", "X-Coverage"

Units = Literal["mm", "cm", "dm", "m", "in", "0.5mm", "0.25mm", "0.2mm", "0.125mm", "0.1mm", "0.03125mm"]


class DepthCamera(Options):
    """The pinhole camera of a depth image, in pixels. The top left pixel's centre is (0, 0)."""

    fx: float | None = Field(None, ge=10, le=1e6, description="Focal length in px. Marks the input as a depth image.")
    fy: float | None = Field(None, ge=10, le=1e6, description="Vertical focal length in px. Default: `fx`.")
    cx: float | None = Field(None, ge=-1e5, le=1e5, description="Principal point x in px. Default: the image centre.")
    cy: float | None = Field(None, ge=-1e5, le=1e5, description="Principal point y in px. Default: the image centre.")


class ScanOptions(DepthCamera):
    """Options for fitting the template to scans."""

    format: Literal["npz", "ply"] = Field("npz", description="With several scans, `ply` returns a zip archive.")
    frame: Literal["head", "scan"] = Field("head", description="`scan` keeps the input's position and units.")
    units: Units | None = Field(None, description="The input's length unit. Default: inferred from the face's size.")
    fps: float = Field(25, ge=0.01, le=10_000, description="The frame rate of a sequence of scans.")
    model: PackName = None
