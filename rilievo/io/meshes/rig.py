"""A mesh with named morph targets."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass

import numpy as np

from rilievo.arrays import Array, Floats
from rilievo.io.meshes.mesh import Mesh, Part, Texture

_OVERLAY_PREFIX = "overlay_"


@dataclass(frozen=True)
class Rig:
    """A neutral mesh, its K morph targets and their default weights."""

    mesh: Mesh
    target_names: tuple[str, ...]
    targets: Floats  # (K, V, 3) float32 offsets in mm; exactly 0 where a target moves nothing
    weights: Floats  # (K,)
    # A mesh with the same target names and texture image, which only an animated GLB shows: the inside of the mouth.
    overlay: "Rig | None" = None

    def compute_vertices(self, weights: Floats) -> Floats:
        """Return the (..., V, 3) float32 vertices in mm for (..., K) `weights`."""
        offsets = np.tensordot(weights.astype(np.float32), self.targets, 1)
        return np.asarray(self.mesh.vertices + offsets, np.float32)

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that `from_arrays` reads. Their names are stored in job results."""
        mesh, is_moved = self.mesh, np.asarray(self.targets.any(axis=2))
        arrays: dict[str, Array] = {
            "vertices": mesh.vertices,
            "triangles": mesh.triangles,
            "parts": np.array(json.dumps([astuple(part) for part in mesh.parts])),
            "target_names": np.array(self.target_names, str),
            "is_moved": is_moved,
            "offsets": self.targets[is_moved],
            "weights": self.weights,
        }
        if mesh.seam_pairs is not None:
            arrays["seam_pairs"] = mesh.seam_pairs
        if mesh.texture:
            arrays |= {"uv": mesh.texture.uv, "jpeg": np.frombuffer(mesh.texture.jpeg, np.uint8)}
        if self.overlay:
            arrays |= {_OVERLAY_PREFIX + name: values for name, values in self.overlay.to_arrays().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Rig":
        """Deserialise the output of `to_arrays`."""
        texture = Texture(arrays["uv"], arrays["jpeg"].tobytes()) if "uv" in arrays else None
        rows = json.loads(arrays["parts"].item())
        parts = tuple(Part(name, tuple(vertices), tuple(triangles), *rest) for name, vertices, triangles, *rest in rows)
        mesh = Mesh(arrays["vertices"], arrays["triangles"], texture, parts, arrays.get("seam_pairs"))
        targets = np.zeros((*arrays["is_moved"].shape, 3), np.float32)
        targets[arrays["is_moved"]] = arrays["offsets"]
        names = [name for name in arrays if name.startswith(_OVERLAY_PREFIX)]
        overlay_arrays = {name.removeprefix(_OVERLAY_PREFIX): arrays[name] for name in names}
        overlay = cls.from_arrays(overlay_arrays) if names else None
        return cls(mesh, tuple(arrays["target_names"].tolist()), targets, arrays["weights"], overlay)
