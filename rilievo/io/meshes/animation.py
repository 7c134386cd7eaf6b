"""Stores a face animation in a few hundred bytes per frame, and exports it as npz, GLB or CSV."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy

from rilievo.arrays import Array, Floats, Ints, Mask
from rilievo.io.archives import read_npz, stream_zip, write_npy, write_npz
from rilievo.io.meshes.glb_writer import METRES_PER_MM, GlbWriter
from rilievo.io.meshes.live_link import iter_live_link_csv
from rilievo.io.meshes.mesh import Mesh, Texture
from rilievo.io.meshes.rig import Rig
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES, SIDES
from rilievo.schemas.sequences import SequenceFormat

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation

_FRAMES_PER_CHUNK = 16
_CAMERA_TO_GLTF = np.diag([1.0, -1.0, -1.0])
_TRACK_NAMES = ("times", "found", "rotation", "translation", "expression", "blendshapes", "gaze")
_RIG_PREFIX = "rig_"


@dataclass(frozen=True)
class Animation:
    """A rig, and a pose and an expression for each frame. They are NaN where `found` is false.

    The rig's targets are the 52 blendshapes or, if `blendshapes` is None, the components that `expression` weights.
    The field names are stored in job results.
    """

    rig: Rig  # mm, in the head frame
    extras: Mapping[str, Array]  # additional arrays for the npz file
    times: Floats  # (T,) seconds from the first frame, increasing
    found: Mask  # (T,)
    rotation: Floats  # (T, 3, 3) head to camera
    translation: Floats  # (T, 3) mm
    expression: Floats  # (T, K) the pack's coefficients
    blendshapes: Floats | None = None  # (T, 52) from 0 to 1
    gaze: Floats | None = None  # (T, 2, 2) yaw and pitch in degrees, of the left and the right eye

    @property
    def neutral(self) -> Floats:
        """The (V, 3) vertices in mm without an expression."""
        return self.rig.mesh.vertices

    @property
    def triangles(self) -> Ints:
        """The (F, 3) vertex indices."""
        return self.rig.mesh.triangles

    def compute_vertices(self, frames: slice | Ints) -> Floats:
        """Return the float32 vertices (frames, V, 3) of `frames`, in millimetres in the head frame."""
        return self.rig.compute_vertices(self._weights[frames])

    def iter_chunks(self, file_format: SequenceFormat) -> Iterator[bytes]:
        """Yield the exported file in chunks. An npz file takes 55 kB per frame, so it is never entirely in memory."""
        if file_format == "glb":
            yield self._encode_glb()
        elif file_format == "csv":
            yield from self._iter_csv()
        else:
            names = {} if self.blendshapes is None else {"blendshape_names": np.array(BLENDSHAPE_NAMES)}
            arrays = {"neutral": self.neutral, "triangles": self.triangles} | self._get_arrays() | names
            members = [(f"{name}.npy", [write_npy(array)]) for name, array in arrays.items()]
            yield from stream_zip([*members, ("vertices.npy", self._iter_vertices_npy())])

    def encode(self) -> bytes:
        """Serialise the animation in its compact form, without per-frame vertices."""
        return write_npz(self._get_arrays() | {_RIG_PREFIX + key: value for key, value in self.rig.to_arrays().items()})

    @classmethod
    def decode(cls, data: bytes) -> "Animation":
        """Deserialise the output of `encode`, of this release or an earlier one."""
        arrays = read_npz(data, "The animation")
        if "expression_modes" in arrays:
            texture = Texture(arrays.pop("uv"), arrays.pop("jpeg").tobytes()) if "uv" in arrays else None
            mesh = Mesh(arrays.pop("neutral"), arrays.pop("triangles"), texture)
            rig = build_component_rig(mesh, arrays.pop("expression_modes"))
        else:
            keys = [key for key in arrays if key.startswith(_RIG_PREFIX)]
            rig = Rig.from_arrays({key.removeprefix(_RIG_PREFIX): arrays.pop(key) for key in keys})
        tracks = {name: arrays.pop(name) for name in _TRACK_NAMES if name in arrays}
        return cls(rig, arrays, **tracks)

    @property
    def _weights(self) -> Floats:
        return self.expression if self.blendshapes is None else self.blendshapes

    def _get_arrays(self) -> dict[str, Array]:
        return {name: track for name in _TRACK_NAMES if (track := getattr(self, name)) is not None} | dict(self.extras)

    def _iter_vertices_npy(self) -> Iterator[bytes]:
        header, shape = io.BytesIO(), (len(self.times), *self.neutral.shape)
        npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        yield header.getvalue()
        for start in range(0, len(self.times), _FRAMES_PER_CHUNK):
            yield self.compute_vertices(slice(start, start + _FRAMES_PER_CHUNK)).astype("<f4", copy=False).tobytes()

    def _compute_head_rotations(self, frames: Mask | Ints) -> "Rotation":
        """Return the rotations from the pose that faces the camera."""
        from scipy.spatial.transform import Rotation  # slow to import, and the gateway needs it for nothing else

        return Rotation.from_matrix(_CAMERA_TO_GLTF @ self.rotation[frames])

    def _iter_csv(self) -> Iterator[bytes]:
        """Frames without a face are interpolated, because many importers take each row for one frame."""
        assert self.blendshapes is not None
        assert self.gaze is not None

        def fill_gaps(values: Floats) -> Floats:
            columns = [np.interp(self.times, self.times[self.found], row) for row in values.reshape(len(values), -1).T]
            return np.transpose(columns).reshape(-1, *values.shape[1:])

        angles = np.unwrap(self._compute_head_rotations(self.found).as_euler("xyz"), axis=0)
        head_degrees = np.degrees(angles[:, [1, 0, 2]]) * (1, -1, 1)
        tracks = self.blendshapes[self.found], head_degrees, self.gaze[self.found]
        return iter_live_link_csv(self.times, *map(fill_gaps, tracks))

    def _encode_glb(self) -> bytes:
        """Frames without a face have no keyframe, so players interpolate them. The median position is the origin."""
        glb, times = GlbWriter(self.rig), self.times[self.found].astype("<f4")
        keys = np.flatnonzero(self.found)[is_distinct := np.r_[True, np.diff(times) > 0]]
        quaternions = self._compute_head_rotations(keys).as_quat()
        # q and -q are the same rotation, but interpolation across a sign change takes the longer arc.
        quaternions[1:] *= np.cumprod(np.where((quaternions[1:] * quaternions[:-1]).sum(axis=1) < 0, -1, 1))[:, None]
        offsets = (self.translation[keys] - np.median(self.translation[keys], axis=0)) @ _CAMERA_TO_GLTF * METRES_PER_MM
        parts, nodes = self.rig.mesh.get_parts(), glb.part_nodes
        channels = [(nodes[part.name], "weights", self._weights[keys]) for part in parts if not part.rotates]
        channels += [(0, "rotation", quaternions), (0, "translation", offsets)]
        if self.rig.overlay:
            channels.append((glb.add_overlay(self.rig.overlay, "mouth"), "weights", self._weights[keys]))
        for index, name in enumerate(f"eye_{side.lower()}" for side in SIDES):
            if name in nodes and self.gaze is not None:
                channels.append((nodes[name], "rotation", _convert_gaze_to_quaternions(self.gaze[keys, index])))
        glb.add_animation("capture", times[is_distinct], channels)
        return glb.encode()


def build_component_rig(mesh: Mesh, components: Floats) -> Rig:
    """Return the rig of a pack without blendshapes, whose targets are its (K, V, 3) expression components in mm."""
    names = tuple(f"expression_{index}" for index in range(len(components)))
    return Rig(mesh, names, components, np.zeros(len(components)))


def _convert_gaze_to_quaternions(gaze: Floats) -> Floats:
    """Convert (T, 2) yaw and pitch in degrees to (T, 4) rotations: first the pitch about -x, then the yaw about y."""
    (sin_yaw, sin_pitch), (cos_yaw, cos_pitch) = np.sin(np.radians(gaze.T) / 2), np.cos(np.radians(gaze.T) / 2)
    return np.column_stack([-cos_yaw * sin_pitch, sin_yaw * cos_pitch, sin_yaw * sin_pitch, cos_yaw * cos_pitch])
