"""Identifies a template by its triangle connectivity, independently of the file format."""

import hashlib

from pydantic import BaseModel

from rilievo.arrays import Floats, Ints
from rilievo.io.meshes.readers.frames import SEQUENCE_LIMITS, check_size
from rilievo.io.meshes.welding import weld_vertices


class Topology(BaseModel, frozen=True):
    """Hashes of a mesh's connectivity. The field names are stored in gallery configurations."""

    name: str  # "COUNT-HASH" of the triangles, after welding coincident vertices
    as_numbered: str | None = None  # the same without welding; a precomputed signature does not include it

    @classmethod
    def from_mesh(cls, vertices: Floats, triangles: Ints) -> "Topology":
        """Hash `triangles` (F, 3). `vertices` (frames, V, 3) are used only to weld the duplicates along UV seams."""
        check_size(SEQUENCE_LIMITS, 1, 0, len(triangles))
        return cls(name=_hash_triangles(weld_vertices(vertices, triangles)[0]), as_numbered=_hash_triangles(triangles))

    @property
    def triangle_count(self) -> int:
        """The number of triangles, which is the prefix of `name`."""
        return int(self.name.partition("-")[0])

    def has_same_connectivity(self, other: "Topology") -> bool:
        """Return whether `other` has the same connectivity, either after or before welding."""
        # Lips that coincide exactly in one capture are welded like a seam, which changes `name` but not `as_numbered`.
        return self.name == other.name or (self.as_numbered is not None and self.as_numbered == other.as_numbered)


def _hash_triangles(triangles: Ints) -> str:
    return f"{len(triangles)}-{hashlib.sha256(triangles.astype('<i4', order='C', copy=False).data).hexdigest()[:32]}"
