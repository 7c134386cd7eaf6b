"""Types of the clients' keyword arguments. They mirror the routes' options, which docs/api.md documents."""

from collections.abc import Iterable
from typing import Literal, TypedDict

from rilievo.client.inputs import Meshes, Photos, Scan, Scans, Source
from rilievo.schemas.faces import FaceRecord, Method, Region
from rilievo.schemas.galleries import Features, Matcher, Role, Signatures
from rilievo.schemas.scans import Units


class Subject(TypedDict, total=False):
    """Keywords that photo and video fits share."""

    focal_px: float | None
    cx: float | None
    cy: float | None
    ipd_mm: float | None
    model: str | None


class Stream(TypedDict, total=False):
    """Keywords of `stream`."""

    face: int | None
    focal_px: float | None
    cx: float | None
    cy: float | None
    model: str | None


class Fit(Subject, total=False):
    """Keywords of `fit`."""

    face: int | Literal["all"] | None
    method: Method
    detail: bool
    check_person: bool


class Video(Subject, total=False):
    """Keywords of `sequence`."""

    face: int | None
    fps: float
    region: Region


class Mesh(Fit, total=False):
    """Keywords of `mesh`."""

    photo: int
    frame: Literal["head", "camera"]
    expression: Literal["seen", "neutral"]
    texture: bool
    compress_texture: bool
    region: Region
    blendshapes: bool


class Map(TypedDict, total=False):
    """Keywords of `normals`."""

    photo: int
    view: Literal["photo", "crop", "frontal"]
    size: int
    trim: bool


class Depth(Fit, Map):
    """Keywords of `depth`."""


class View(TypedDict, total=False):
    """Keywords of `view`."""

    photo: int
    yaw: float
    pitch: float
    roll: float
    region: Region
    size: int


class DepthCamera(TypedDict, total=False):
    """The intrinsics of a depth image, in pixels."""

    fx: float | None
    fy: float | None
    cx: float | None
    cy: float | None


class ScanFit(DepthCamera, total=False):
    """Keywords of `fit_scan`."""

    frame: Literal["head", "scan"]
    units: Units | None
    fps: float
    model: str | None


class Measurement(Fit, total=False):
    """Keywords of `measurements`."""

    units: Units | None
    fx: float | None
    fy: float | None


class GallerySettings(TypedDict, total=False):
    """Keywords of `create_gallery`."""

    features: Features | None
    srr: int | None
    selection: Iterable[int] | None
    matcher: Matcher | None
    false_accept_rate: float | None


class Capture(DepthCamera, total=False):
    """A capture and its options. Pass exactly one of the first six keywords."""

    sequence: Meshes
    signature: Signatures | Source
    image: Photos
    video: Source
    scan: Scans
    face_id: FaceRecord | str
    topology: Scan
    check_person: bool
    face: int | Literal["all"] | None  # only `identify` takes "all"
    model: str | None


class Job(Mesh, Map, total=False):
    """Keywords of `submit_job`."""

    format: str
    fps: float
    units: Units | None
    fx: float | None
    fy: float | None
    scans: bool
    gallery: str
    role: Role
    skip_folders: int | None
