"""Fitted meshes with everything that `export` needs, independent of the pack that produced them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from depth_service.geometry.cameras import Camera, Pose
from rilievo.arrays import Array, Floats, Ints
from rilievo.errors import InvalidRequestError
from rilievo.io.meshes.mesh import Texture


@dataclass(frozen=True)
class Expression:
    """The expression and gaze in one image. The subject's left eye comes first."""

    blendshapes: Floats  # (52,) weights from 0 to 1, in the order of `BLENDSHAPE_NAMES`
    gaze: Floats  # (2, 2) yaw and pitch in degrees, in the head frame
    pupils_px: Floats  # (2, 2) NaN for an eye that is closed or hidden


@dataclass(frozen=True)
class HeadCrop:
    """A small square of a photo around the head, from which a whole head gets its hair and outline."""

    jpeg: bytes  # sRGB
    from_photo: Floats  # (2, 3) from the photo's pixels to the crop's


@dataclass(frozen=True)
class FaceView:
    """The mesh, pose and camera of a face in one photo."""

    vertices: Floats  # (V, 3) head-frame mm, with that photo's expression
    pose: Pose
    camera: Camera
    expression: Expression | None = None  # None if the pack has no blendshapes
    texture: Texture | None = None  # set if the photo has closed eyes or an open mouth, unlike `FittedFace.texture`
    crop: HeadCrop | None = None

    @property
    def screen(self) -> Floats:
        """The (V, 3) column, row and inverse depth of the vertices."""
        return self.camera.to_screen(self.vertices, self.pose)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the face in pixels. Right and bottom are exclusive."""
        points, size = self.screen[:, :2], np.array([self.camera.width, self.camera.height])
        left, top = np.clip(np.floor(points.min(axis=0)), 0, size - 1).astype(int).tolist()
        right, bottom = np.clip(np.ceil(points.max(axis=0)) + 1, (left + 1, top + 1), size).astype(int).tolist()
        return left, top, right, bottom


@dataclass(frozen=True)
class FittedFace:
    """The vertices, cameras and texture that were fitted to one subject's photos."""

    model: str
    model_sha256: str
    neutral: Floats  # (V, 3) head-frame mm
    triangles: Ints
    views: tuple[FaceView, ...]
    texture: Texture | None  # of `neutral`, and of each view that has none
    unfit: str | None = None  # the reason why a gallery rejects `neutral`
    single_view_meshes: Floats | None = None  # (N, V, 3) what a gallery uses instead, if there were several photos
    gallery_arrays: Mapping[str, Array] = field(default_factory=dict)  # crops and conditions; see `add_gallery_data`
    scale: float = 1.0  # the factor by which `ipd_mm` changed the fitted size

    @property
    def labels(self) -> dict[str, str]:
        """The provenance keys of an npz."""
        return {"source": "image", "model": self.model, "model_sha256": self.model_sha256}

    def get_view(self, index: int) -> FaceView:
        """Return the view for the option `photo`, or raise `InvalidRequestError` if it is out of range."""
        if index >= len(self.views):
            raise InvalidRequestError(f"photo={index} is out of range; the indices are 0 to {len(self.views) - 1}.")
        return self.views[index]


@dataclass(frozen=True)
class NeutralMeshes:
    """The expressionless meshes of one capture, from which a gallery computes signatures."""

    vertices: Floats  # (N, V, 3) head-frame mm
    triangles: Ints
    labels: Mapping[str, str]  # the provenance keys of an npz
    conditions: Mapping[str, Floats] = field(default_factory=dict)  # the pose and quality of each mesh's photo
    face_count: int = 0  # the most faces detected in any one photo; 0 if the input is not photos
