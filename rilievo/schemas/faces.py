"""Options and records of the depth service."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, WrapValidator, field_validator
from pydantic_core import PydanticCustomError

from rilievo.errors import InvalidRequestError
from rilievo.schemas.base import Options
from rilievo.schemas.blendshapes import GazeRecord, PupilsRecord
from rilievo.schemas.fit_fields import FocalPx, IpdMm, PackName, PrincipalColumn, PrincipalRow

MAX_PHOTOS = 16
MAX_FACES, MAX_HEADS = 200, 64  # with face=all; the second applies to region=head and to blendshapes

Method = Literal["guided", "jdl", "cdl", "reference"]
MeshFormat = Literal["glb", "ply", "obj", "stl", "npz"]
DepthFormat = Literal["png", "npy", "tiff", "preview"]
Region = Literal["face", "head"]
Vector = tuple[float, float, float]


def _merge_face_errors(value: object, validate: Callable[[object], object]) -> object:
    """Report one error, instead of one for each member of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise PydanticCustomError("face_selector", "Input should be an integer from 0 to 999, or 'all'") from None


FaceSelector = Annotated[Annotated[int, Field(ge=0, le=999)] | Literal["all"], WrapValidator(_merge_face_errors)]


def reject_all_faces(face: FaceSelector | None, actual_input: str) -> None:
    """Raise `InvalidRequestError` if `face` is `all`. `actual_input` describes an input that is not one photo."""
    if face == "all":
        raise InvalidRequestError(f"face=all takes one photo, not {actual_input}. Send one, or select a face's index.")


def _check_single_face(info: ValidationInfo, reason: str) -> None:
    """Fail if the field `face`, which must precede the field that is validated, is `all`."""
    if info.data.get("face") == "all":
        raise PydanticCustomError("conflicts_with_all_faces", "with face=all, {reason}", {"reason": reason})


class FitOptions(Options):
    """Options for fitting a face to photos."""

    method: Method = Field("guided", description="`guided` is Rilievo's method; the others are from the paper.")
    detail: bool = Field(True, description="With `guided`, false skips surface detail and is faster.")
    face: int | None = Field(None, ge=0, le=999, description="The face's index by size. Default: 0, the largest.")
    focal_px: FocalPx = None
    cx: PrincipalColumn = None
    cy: PrincipalRow = None
    ipd_mm: IpdMm = None
    check_person: bool = Field(True, description="Reject photos that appear to show different people.")
    model: PackName = None


class FitQuery(FitOptions):
    """The options of a fit on a route that can also fit every face of a photo."""

    face: FaceSelector | None = Field(  # type: ignore[assignment]
        None, description="The face's index by size, or `all` for every face of one photo. Default: 0, the largest."
    )

    @field_validator("ipd_mm")
    @classmethod
    def _require_one_face(cls, value: float | None, info: ValidationInfo) -> float | None:
        if value is not None:
            _check_single_face(info, "one pupil distance cannot apply to every person")
        return value


class GroupChoice(Options):
    """Selects a cached face alone, or with the other faces of its photo."""

    face: Literal["all"] | None = Field(None, description="`all`: every face of a photo that was fitted with face=all.")


class RegionChoice(Options):
    """Selects the part of the head."""

    region: Region = Field("face", description="`head` adds the skull, ears, neck, eyeballs and teeth.")


class PhotoChoice(Options):
    """Selects one of the photos of a fit."""

    photo: int = Field(0, ge=0, lt=MAX_PHOTOS, description="The index of the photo whose pose and expression are used.")


class MeshOptions(RegionChoice, PhotoChoice):
    """Options for exporting a mesh."""

    format: MeshFormat = Field("glb", description="`obj` returns a zip with MTL and texture, unless `texture=false`.")
    frame: Literal["head", "camera"] = Field(
        "head", description="`head` removes the pose. With face=all, the default is `camera`."
    )
    expression: Literal["seen", "neutral"] = "seen"
    texture: bool = True
    compress_texture: bool = Field(False, description="For `npz`: the JPEG file `texture_jpeg` replaces `texture`.")
    blendshapes: bool = Field(False, description="For `glb`: ARKit's 52 morph targets, weighted as `expression` says.")

    @field_validator("frame")
    @classmethod
    def _require_scene_frame(cls, value: str, info: ValidationInfo) -> str:
        if value == "head" and info.data.get("format") == "glb":
            _check_single_face(info, "a GLB scene is in the camera frame; frame=head needs another format")
        return value

    @field_validator("blendshapes")
    @classmethod
    def _require_glb(cls, value: bool, info: ValidationInfo) -> bool:
        if value and info.data.get("format") not in ("glb", None):
            raise PydanticCustomError("requires_glb", "morph targets need format=glb, the only format that has them")
        return value


class MapOptions(PhotoChoice):
    """Options for rendering a depth or normal map."""

    view: Literal["photo", "crop", "frontal"] = Field(
        "photo", description="The whole photo, a crop to the face's bounding box, or an orthographic frontal view."
    )
    size: int = Field(4096, ge=16, le=8192, description="The maximum length of the longer side, in pixels.")
    trim: bool = Field(False, description="Omit the empty margins. The header `X-Map-Trim` gives their widths.")

    @field_validator("view")
    @classmethod
    def _require_camera_view(cls, value: str, info: ValidationInfo) -> str:
        if value == "frontal":
            _check_single_face(info, "the view must be `photo` or `crop`")
        return value


class DepthOptions(MapOptions):
    """Options for rendering a depth map."""

    format: DepthFormat = Field(
        "png",
        description="`png`: 16-bit, z = offset + 0.1 mm x value, 0 = no face. `npy`, `tiff`: float32 mm, NaN = no "
        "face. `preview`: a colour-mapped PNG for display.",
    )


class ViewOptions(RegionChoice, PhotoChoice):
    """Options for rendering the textured face from a new direction."""

    yaw: float = Field(0, ge=-180, le=180, description="Degrees; positive turns the nose to the image's right.")
    pitch: float = Field(0, ge=-180, le=180, description="Degrees; positive lifts the nose.")
    roll: float = Field(0, ge=-180, le=180, description="Degrees; positive is anticlockwise in the image.")
    size: int = Field(512, ge=16, le=2048, description="The width and height in pixels.")


class TemplateOptions(RegionChoice):
    """Options for exporting the mean face."""

    format: MeshFormat = "glb"


class PhotoToMeshOptions(MeshOptions, FitQuery):
    """The query of `POST /v1/mesh`."""


class PhotoToDepthOptions(DepthOptions, FitQuery):
    """The query of `POST /v1/depth`."""


class PhotoToNormalsOptions(MapOptions, FitQuery):
    """The query of `POST /v1/normals`."""


class CachedMeshOptions(MeshOptions, GroupChoice):
    """The query of `GET /v1/faces/{id}/mesh`."""


class CachedDepthOptions(DepthOptions, GroupChoice):
    """The query of `GET /v1/faces/{id}/depth`."""


class CachedNormalsOptions(MapOptions, GroupChoice):
    """The query of `GET /v1/faces/{id}/normals`."""


class CameraRecord(BaseModel):
    """A pinhole camera, in pixels of the photo after EXIF rotation. The top left pixel's centre is (0, 0)."""

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    source: Literal["given", "exif", "estimated"]


class PoseRecord(BaseModel):
    """The head pose, in degrees and mm. `rotation @ p + translation` maps the head frame to the camera frame."""

    yaw: float
    pitch: float
    roll: float
    rotation: tuple[Vector, Vector, Vector]
    translation: Vector


class ViewRecord(BaseModel):
    """The detection, pose, camera and expression of one photo."""

    box: tuple[float, float, float, float] = Field(description="Left, top, right, bottom, in pixels.")
    confidence: float = Field(description="The confidence that this is a face, from 0 to 1.")
    landmarks: list[tuple[float, float]] = Field(description="MediaPipe's 468 points, in pixels.")
    pose: PoseRecord
    camera: CameraRecord
    frame: int | None = Field(None, description="For a `video`, the index of this key frame.")
    # These are None for a pack without blendshapes, such as `face-1`.
    blendshapes: dict[str, float] | None = Field(None, description="ARKit's 52 weights by name, from 0 to 1.")
    pupils: PupilsRecord | None = None
    gaze: GazeRecord | None = None


class ScaleRecord(BaseModel):
    """The source of the metric scale, and its expected relative error."""

    source: Literal["prior", "ipd"]
    relative_error: float


class FitRecord(BaseModel):
    """The result of fitting a face to photos."""

    method: Method
    model: str
    model_sha256: str = ""
    face: int | None = Field(None, description="The face's index by size; null in a record of an earlier release.")
    faces_found: int = Field(description="The maximum number of faces detected in any one photo.")
    scale: ScaleRecord
    ipd_mm: float | None = Field(None, description="The option of the fit; null in a record of an earlier release.")
    detail: bool = Field(True, description="The option of the fit.")
    views: list[ViewRecord] = Field(description="One entry per photo, in input order, or per key frame of a video.")
    warnings: list[str] = Field(description="Human-readable descriptions of the fit's quality issues.")
    # The default is for records that an earlier release cached.
    warning_codes: list[str] = Field([], description="A stable code for each entry of `warnings`, in order.")


class FaceRecord(FitRecord):
    """A fitted face in the gateway's cache."""

    id: str
    expires_at: datetime
