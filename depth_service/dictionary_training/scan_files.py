"""Reads a scan with its texture or vertex colours."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from rilievo.arrays import Floats, Ints, Pixels
from rilievo.errors import InvalidMeshError
from rilievo.io.text import strip_bom
from rilievo.io.textures import parse_asset_path

SUFFIXES = (".obj", ".ply", ".glb", ".gltf")


@dataclass(frozen=True)
class ScanPart:
    """One mesh of a scan, with a single material."""

    vertices: Floats  # (V, 3) in any unit
    triangles: Ints
    texture: Pixels | None  # (H, W, 3)
    uv_or_colours: Floats  # (V, 2) texel coordinates, or (V, 3) colours if there is no texture


class _AssetResolver(trimesh.resolvers.FilePathResolver):
    """Resolves materials and textures within the scan's directory. Scanners often write Windows paths."""

    def get(self, name: str) -> bytes:
        """Read the asset `name`, ignoring MTL options and quotes."""
        name = parse_asset_path(name)
        data: bytes = super().get(name)
        return _normalize_text(data) if name.lower().endswith(".mtl") else data


def _normalize_text(text: bytes) -> bytes:
    """Remove byte-order marks, tabs and indentation, which trimesh does not parse."""
    lines = strip_bom(text).decode(errors="replace").replace("\t", " ").splitlines()
    return "\n".join(map(str.strip, lines)).encode()


def read_textured_scan(path: Path) -> list[ScanPart]:
    """Read an OBJ, PLY, GLB or glTF file; raises `InvalidMeshError` if it is unreadable or has no colours."""
    file_type, data = path.suffix[1:].lower(), path.read_bytes()
    file = io.BytesIO(_normalize_text(data) if file_type == "obj" else data)
    try:
        geometry = trimesh.load_scene(file, file_type, _AssetResolver(str(path)), process=False).dump()
        meshes = [mesh for mesh in geometry if isinstance(mesh, trimesh.Trimesh) and len(mesh.faces)]
        parts = [_convert_mesh(mesh, path.name) for mesh in meshes]
    except (InvalidMeshError, MemoryError):
        raise
    except Exception as error:  # trimesh's readers share no exception type
        raise InvalidMeshError(f"{path.name} is not a readable mesh ({error}).") from error
    if not parts:
        raise InvalidMeshError(f"{path.name} has no triangles.")
    return parts


def _convert_mesh(mesh: trimesh.Trimesh, label: str) -> ScanPart:
    vertices, triangles, visual = np.asarray(mesh.vertices), np.asarray(mesh.faces), mesh.visual
    has_valid_indices = 0 <= triangles.min() <= triangles.max() < len(vertices)
    if not (np.isfinite(vertices).all() and np.ptp(vertices) > 0 and has_valid_indices):
        raise InvalidMeshError(f"{label} has vertices that are missing, not finite or all coincident.")
    if isinstance(visual, trimesh.visual.ColorVisuals) and visual.defined:
        return ScanPart(vertices, triangles, None, np.asarray(visual.vertex_colors[:, :3], np.float32))
    if isinstance(visual, trimesh.visual.TextureVisuals) and np.shape(visual.uv) == (len(vertices), 2):
        image = getattr(visual.material, "baseColorTexture", None) or getattr(visual.material, "image", None)
        if image is not None and min(image.size) > 2:  # trimesh substitutes 2x2 pixels for a missing texture
            image = image.convert("RGB").reduce(1 + max(image.size) // 3000)
            texels = visual.uv * (image.width, -image.height) + (-0.5, image.height - 0.5)
            return ScanPart(vertices, triangles, np.asarray(image), texels)
    raise InvalidMeshError(f"{label} has no texture or colours. Put its material and texture in its directory.")
