"""Conversion of responses to arrays, trimesh objects and records."""

import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from email.message import Message
from typing import TYPE_CHECKING, Any, TypeVar

import httpx
import numpy as np
from numpy.typing import DTypeLike
from PIL import Image
from pydantic import BaseModel

from rilievo.arrays import Array, Floats, Ints, Pixels
from rilievo.client.steps import ApiRequest, Steps
from rilievo.io.archives import read_npz, read_zip, write_npz
from rilievo.io.files import WARNING_CODES_HEADER, WARNING_HEADER, File
from rilievo.schemas.base import Page
from rilievo.schemas.galleries import Signatures

if TYPE_CHECKING:
    from trimesh import Scene, Trimesh

Record = TypeVar("Record", bound=BaseModel)

PROVENANCE_FIELDS = ("source", "model", "model_sha256", "unfit")
_PER_FRAME_FIELDS = ("vertices", "rotation", "translation", "expression")
_PAGE_SIZE = 1000


class FitWarning(UserWarning):
    """The quality issues of one fit, such as a small face or a large head rotation.

    Attributes:
        codes: The stable code of each issue, in the order of the message. Empty if the server sends no codes.
        code: The first of `codes`, or None.
    """

    def __init__(self, message: str, codes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.codes = list(codes)
        self.code = self.codes[0] if self.codes else None


@dataclass(frozen=True, eq=False)
class MeshSequence:
    """Mesh frames with shared triangles. The fields after `triangles` are None unless the fitter provides them."""

    vertices: Floats  # (frames, V, 3); NaN in a frame that was not `found`
    triangles: Ints  # (F, 3)
    source: str | None = None
    model: str | None = None
    model_sha256: str | None = None
    unfit: str | None = None  # the reason that galleries reject it, if the capture's quality is too low
    times: Floats | None = None  # (frames,) seconds
    found: Array | None = None  # (frames,) whether the face was detected
    rotation: Floats | None = None  # (frames, 3, 3), head frame to camera frame
    translation: Floats | None = None  # (frames, 3) mm
    expression: Floats | None = None  # (frames, components)
    extra: Mapping[str, Array] | None = None  # the npz's other arrays
    vertex_units: str | None = None  # a trimesh unit name, if known
    blendshapes: Floats | None = None  # (frames, 52) from 0 to 1
    blendshape_names: Array | None = None  # (52,) ARKit's names
    gaze: Floats | None = None  # (frames, 2, 2) yaw and pitch in degrees, of the subject's left and right eye

    @classmethod
    def from_npz(cls, data: bytes, vertex_units: str | None = "mm") -> "MeshSequence":
        """Parse an npz file of a sequence. A single mesh becomes one frame."""
        arrays = read_arrays(data)
        if arrays["vertices"].ndim == 2:
            arrays |= {name: arrays[name][None] for name in _PER_FRAME_FIELDS if name in arrays}
        field_values = {field.name: arrays.pop(field.name) for field in fields(cls) if field.name in arrays}
        return cls(**field_values, extra=arrays, vertex_units=vertex_units)

    def to_npz(self) -> bytes:
        """Serialise the sequence as an npz file, without `vertex_units`."""
        excluded = ("extra", "vertex_units")
        field_values = {name: value for name, value in vars(self).items() if value is not None and name not in excluded}
        return write_npz({**(self.extra or {}), **field_values})

    def mesh(self, frame: int = 0) -> "Trimesh":
        """Return the frame at index `frame` as a trimesh."""
        provenance = {name: value for name in PROVENANCE_FIELDS if (value := getattr(self, name))}
        arrays = {**(self.extra or {}), "vertices": self.vertices[frame], "triangles": self.triangles, **provenance}
        return build_trimesh(arrays, self.vertex_units)

    def __repr__(self) -> str:
        return f"<MeshSequence vertices={self.vertices.shape} triangles={self.triangles.shape} source={self.source}>"


class SignatureTable(Signatures):
    """Signatures that `np.asarray` converts to a (frames, triangles) array."""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Floats:
        return np.array(self.signatures, dtype or np.float32)


def read_arrays(npz: bytes) -> dict[str, Any]:
    """Parse an npz file into writable arrays. Zero-dimensional arrays become Python scalars."""
    return {name: array.copy() if array.ndim else array.item() for name, array in read_npz(npz, "The response").items()}


def build_trimesh(arrays: Mapping[str, Any], units: str | None = "mm") -> "Trimesh":
    """Build a trimesh that preserves the vertex and triangle order, which trimesh's loaders do not guarantee."""
    from trimesh import Trimesh
    from trimesh.visual import TextureVisuals
    from trimesh.visual.material import SimpleMaterial

    visual = None
    if image := _read_texture(arrays):
        # trimesh's default material is grey, and would darken the texture in every export.
        visual = TextureVisuals(arrays["uv"], SimpleMaterial(image, diffuse=(255, 255, 255, 255)))
    metadata = {"units": units, "rilievo": {name: arrays[name] for name in PROVENANCE_FIELDS if name in arrays}}
    return Trimesh(arrays["vertices"], arrays["triangles"], visual=visual, metadata=metadata, process=False)


def _read_texture(arrays: Mapping[str, Any]) -> Image.Image | None:
    if "texture_jpeg" in arrays:
        # A copy has no format. trimesh would export a JPEG image as a JPEG again, at a lower quality.
        return Image.open(io.BytesIO(arrays["texture_jpeg"].tobytes())).copy()
    return Image.fromarray(arrays["texture"]) if "texture" in arrays else None


def build_scene(archive: bytes) -> "Scene":
    """Build a scene from a zip of npz meshes. Each geometry is named after its file."""
    from trimesh import Scene

    scene = Scene()
    for name, data in read_zip(archive, "The response").items():
        scene.add_geometry(build_trimesh(read_arrays(data)), geom_name=name.removesuffix(".npz"))
    return scene


def decode_pixels(png: bytes) -> Pixels:
    """Decode a PNG file into (height, width, channels) uint8 pixels."""
    return np.array(Image.open(io.BytesIO(png)))


def fetch_file(request: ApiRequest) -> Steps[File]:
    """Send `request` and return the response as a file. Emit a `FitWarning` if the response has warnings."""
    response: httpx.Response = yield request
    if WARNING_HEADER in response.headers:
        codes = response.headers.get_list(WARNING_CODES_HEADER, split_commas=True)
        warnings.warn(FitWarning(response.headers[WARNING_HEADER], codes), stacklevel=1)
    disposition = Message()
    disposition["content-disposition"] = response.headers.get("content-disposition", "")
    return File(response.content, disposition.get_filename("").rpartition(".")[2], response.headers)


def fetch_record(record_class: type[Record], request: ApiRequest) -> Steps[Record]:
    """Send `request` and parse the JSON response as a `record_class`."""
    return record_class.model_validate_json((yield request).content)


def fetch_all_pages(record_class: type[Record], path: str, **query: str | None) -> Steps[list[Record]]:
    """Return the items of all pages of the list route at `path`."""
    items: list[Record] = []
    cursor = None
    while True:
        request = ApiRequest("GET", path, {"limit": _PAGE_SIZE, "cursor": cursor, **query})
        page = yield from fetch_record(Page[record_class], request)  # type: ignore[valid-type]
        items += page.items
        if (cursor := page.next) is None:
            return items
