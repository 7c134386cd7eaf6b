"""The data in the head pack.

The model has P points: first every vertex of the face template, then the rest of the skin, the eyeballs and the teeth.
The head's mesh has V vertices, each of which is a copy of one point. It omits the points that cover the eyes and mouth.
"""

from dataclasses import dataclass, fields
from functools import cache, cached_property

import numpy as np
import scipy

from depth_service.morphable_model.eyelids import EyelidModel
from rilievo.arrays import Array, Floats, Ints, Mask, Pixels
from rilievo.errors import InvalidRequestError
from rilievo.io.meshes.mesh import Mesh, Part
from rilievo.io.packs import BUILTIN_DIR, SUFFIX, read_pack

HEAD_PACK = "head-1"
PART_NAMES = ("skin", "eye_left", "eye_right", "teeth_upper", "teeth_lower")
EYE_RADIUS_MM = 13.0
# The roughness and the specular factor of each part. The skin's texture already has the photo's reflections.
_MATERIALS = ((0.6, 0.3), (0.12, 1.0), (0.12, 1.0), (0.35, 0.7), (0.35, 0.7))
# The prior on the face's offsets from the model, as a variance in mm² times the number of correlated vertices.
_RIDGE_MM2 = 100.0
# Beyond the outline, an offset loses its slope within about 2 edges, and its size within about 15.
_TENSION, _DECAY = 1.5, 0.02


@dataclass(frozen=True)
class HeadModel:
    """The mean head, its bases and its topology, in head-frame mm. The field names are the pack's array names."""

    mean: Floats  # (P, 3)
    identity: Floats  # (K, P, 3) for standard normal coefficients
    targets: Floats  # (52, P, 3)
    outline_modes: Floats  # (J, P, 3) the variation that the face does not predict; 0 on the face
    face_triangles: Ints  # of the face template that the model extends
    face_eye_openings: Ints  # (2, N) its vertices between the lids
    anchor_vertices: Ints  # (P, 3) the face vertices whose offsets a point follows
    anchor_weights: Floats  # (P, 3); 0 for the skull, ears and neck, and for the eyeballs
    pupil_vertices: Ints  # (2, 3) left and right
    pupil_weights: Floats
    lids: Ints  # (2, R, C) points of each eye's loops, outermost first; column 0 is the inner corner
    lips: Ints  # (R, C) points of the mouth's loops, outermost first; column 0 is the upper midline
    is_ear: Mask  # (P,)
    point_indices: Ints  # (V,)
    triangles: Ints  # (F, 3) into the V vertices
    uv: Floats  # (V, 2)
    part_bounds: Ints  # (parts + 1, 2) the first vertex and triangle of each of `PART_NAMES`, then their counts

    @property
    def face_vertex_count(self) -> int:
        """The number of leading points that are the face template's vertices."""
        return len(self.face_mean)

    @cached_property
    def face_mean(self) -> Floats:
        """The (face vertices, 3) mean face."""
        return self.mean[: self.face_triangles.max() + 1]

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """The ranges of `PART_NAMES`."""
        vertices, triangles = self.part_bounds.T.tolist()
        return tuple(
            Part(name, (*vertices[i : i + 2],), (*triangles[i : i + 2],), roughness, name.startswith("eye"), specular)
            for i, (name, (roughness, specular)) in enumerate(zip(PART_NAMES, _MATERIALS, strict=True))
        )

    @cached_property
    def eyeballs(self) -> Ints:
        """The (2, N) points of the left and the right eyeball."""
        return np.array([np.unique(self.point_indices[slice(*part.vertex_range)]) for part in self.parts[1:3]])

    @cached_property
    def skin_triangles(self) -> Ints:
        """The skin's (F, 3) triangles, as indices of points."""
        return self.point_indices[self.triangles[: self.part_bounds[1, 1]]]

    @cached_property
    def inferred_indices(self) -> Ints:
        """The points of the skull, ears and neck."""
        skin = np.unique(self.skin_triangles)
        return np.asarray(skin[~self.anchor_weights[skin].any(axis=1)])

    @cached_property
    def regression(self) -> Floats:
        """The (K, 3 x face vertices) ridge regression from a face's offsets to the coefficients of `identity`."""
        modes = self.identity[:, : self.face_vertex_count].reshape(len(self.identity), -1).astype(float)
        return np.linalg.solve(modes @ modes.T + _RIDGE_MM2 * np.eye(len(modes)), modes).astype(np.float32)

    @cached_property
    def face_targets(self) -> Floats:
        """The (52, face vertices, 3) part of `targets`."""
        return np.ascontiguousarray(self.targets[:, : self.face_vertex_count])

    @cached_property
    def face_eyelids(self) -> EyelidModel:
        """The model that closes the eyes of the face template."""
        return EyelidModel.from_template(self.face_mean, self.face_targets, self.face_eye_openings)

    @cached_property
    def vertex_targets(self) -> Floats:
        """The (52, V, 3) `targets` of the mesh's vertices."""
        return self.targets.take(self.point_indices, axis=1)

    @cached_property
    def vertex_indices(self) -> Ints:
        """The (P,) index of a vertex at each point; 0 for a point that the mesh omits."""
        indices = np.zeros(len(self.mean), np.int32)
        indices[self.point_indices] = np.arange(len(self.point_indices))
        return indices

    def require_face_topology(self, triangles: Ints) -> None:
        """Raise `InvalidRequestError` unless `triangles` are those of the face template."""
        if not np.array_equal(triangles, self.face_triangles):
            raise InvalidRequestError(
                "region=head and blendshapes=true need the built-in face template, and that `model` has another one."
            )

    def extend_offsets(self, face_offsets: Floats) -> Floats:
        """Return (P, 3) offsets that equal (face vertices, 3) `face_offsets` on the face, and fade out beyond it."""
        offsets = np.asarray(self._anchor_matrix @ face_offsets, np.float32)
        factorization, coupling = self._extension_system
        offsets[self.inferred_indices] = -factorization.solve(coupling @ offsets)
        return offsets

    def build_mesh(self, points: Floats) -> Mesh:
        """Return the head's untextured mesh for (P, 3) `points`."""
        return Mesh(points.take(self.point_indices, axis=0), self.triangles, None, self.parts, self._seam_pairs)

    @cached_property
    def _anchor_matrix(self) -> "scipy.sparse.csr_array":
        rows = np.arange(len(self.mean)).repeat(3)
        return scipy.sparse.csr_array((self.anchor_weights.ravel(), (rows, self.anchor_vertices.ravel())))

    @cached_property
    def _seam_pairs(self) -> Ints:
        _, first, inverse = np.unique(self.point_indices, return_index=True, return_inverse=True)
        copies = np.flatnonzero(first[inverse] != np.arange(len(inverse)))
        return np.column_stack([first[inverse[copies]], copies])

    @cached_property
    def _extension_system(self) -> "tuple[scipy.sparse.linalg.SuperLU, scipy.sparse.csr_array]":
        """The equations of a thin plate on the skin, which continues both the face's position and its slope."""
        edges, count = self.skin_triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), len(self.mean)
        graph = scipy.sparse.csr_array((np.ones(len(edges)), edges.T), shape=(count, count))
        graph = (graph + graph.T).sign()
        laplacian = scipy.sparse.diags_array(graph.sum(axis=1)) - graph
        decay = scipy.sparse.diags_array(_DECAY * ~self.is_ear)  # an ear keeps its shape
        rows = (laplacian @ laplacian + _TENSION * laplacian + decay).tocsr()[self.inferred_indices].astype(np.float32)
        # The matrix is positive definite, so it needs no pivoting, which would more than double the factors' size.
        matrix, options = rows[:, self.inferred_indices].tocsc(), {"SymmetricMode": True}
        return scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options), rows


@dataclass(frozen=True)
class TextureMaps:
    """The parts of a head's texture that are the same for everyone. The field names are the pack's array names.

    The maps cover the whole atlas unless they are named for a box. Fractions are from 0 to 255.
    """

    hair_fraction: Pixels  # (L, L) a typical hairline
    photo_fraction: Pixels  # (L, L) where a photo may show: not on the ears and the neck, whose positions are inferred
    rim_fraction: Pixels  # (L, L) how far the colours of the face's rim extend
    skin_tint: Pixels  # (L, L, 3) a gain on the skin's colour, with 128 for 1
    skin_detail: Pixels  # (S, S) likewise
    hair_detail: Pixels  # (S, S) strands, with a mean of 128
    face_box_alpha: Pixels  # the opacity of the face's own texture
    face_box_blur: Pixels  # the fraction by which it is blurred: on the upper lids, which a blink stretches
    mouth_box_colours: Pixels
    eye_box_colours: Pixels  # (E, E, 3), black on the iris
    eye_box_iris_gains: Pixels  # (E, E, 2) gains on the colours of the iris's centre and rim, with 128 for 1
    eye_patch_uv: Floats  # (2, H, W, 2) the face's UVs on a frontal grid around each pupil
    eye_patch_mask: Mask  # (2, H, W) true between the lids
    skin_sample_uv: Floats  # (1, N, 2) the face's UVs on bare skin
    brow_sample_uv: Floats  # (1, N, 2)
    # The inner sides of the lids and lips: the face's colour at a UV times a weight, plus a colour.
    interior_vertices: Ints  # (N,)
    interior_source_uv: Floats  # (1, N, 2)
    interior_weights: Floats  # (N,)
    interior_colours: Floats  # (N, 3)


def load_head_model() -> HeadModel:
    """Return the model of the built-in head pack, which is read on first use."""
    return _load_pack()[0]


def load_texture_maps() -> TextureMaps:
    """Return the maps of the built-in head pack."""
    return _load_pack()[1]


@cache
def _load_pack() -> tuple[HeadModel, TextureMaps]:
    arrays = read_pack((BUILTIN_DIR / f"{HEAD_PACK}{SUFFIX}").read_bytes()).arrays
    widened: dict[str, Array] = {
        name: np.array(array, np.float32 if array.dtype.kind == "f" else None) for name, array in arrays.items()
    }
    model, maps = ({field.name: widened[field.name] for field in fields(kind)} for kind in (HeadModel, TextureMaps))
    return HeadModel(**model), TextureMaps(**maps)
