"""Writes a mesh in each format. Every format keeps the order of vertices, triangles and corners."""

from collections.abc import Mapping

import numpy as np
from simplejpeg import decode_jpeg

from rilievo.arrays import Array, Pixels
from rilievo.io.archives import write_npz, write_zip
from rilievo.io.files import File
from rilievo.io.meshes.glb_writer import GlbWriter
from rilievo.io.meshes.mesh import Mesh, Texture
from rilievo.schemas.faces import MeshFormat


def export_mesh(
    mesh: Mesh, file_format: MeshFormat, labels: Mapping[str, str], *, compress_texture: bool = False
) -> File:
    """Encode `mesh` as `file_format`. A textured OBJ is a zip. `labels` and `compress_texture` apply only to npz."""
    match file_format:
        case "glb":
            return File(GlbWriter(mesh).encode(), "glb")
        case "ply":
            return File(_encode_ply(mesh), "ply")
        case "stl":
            return File(_encode_stl(mesh), "stl")
        case "obj":
            files = encode_obj_files(mesh, "face")
            return File(write_zip(files, compress=True), "zip") if mesh.texture else File(files["face.obj"], "obj")
        case "npz":
            texture_arrays = _get_texture_arrays(mesh.texture, compress_texture) if mesh.texture else {}
            return File(write_npz({**get_mesh_arrays(mesh), **texture_arrays, **labels}), "npz")


def get_mesh_arrays(mesh: Mesh) -> dict[str, Array]:
    """Return the geometry of an npz, with the name and the vertex and triangle ranges of any parts."""
    arrays: dict[str, Array] = {
        "vertices": mesh.vertices.astype(np.float32),
        "triangles": mesh.triangles.astype(np.int32),
    }
    if mesh.parts:
        arrays["part_names"] = np.array([part.name for part in mesh.parts])
        arrays["part_vertex_ranges"] = np.array([part.vertex_range for part in mesh.parts], np.int32)
        arrays["part_triangle_ranges"] = np.array([part.triangle_range for part in mesh.parts], np.int32)
    return arrays


def _get_texture_arrays(texture: Texture, is_compressed: bool) -> dict[str, Array]:
    if is_compressed:
        return {"uv": texture.uv, "texture_jpeg": np.frombuffer(texture.jpeg, np.uint8)}
    return {"uv": texture.uv, "texture": decode_texture(texture)}


def decode_texture(texture: Texture) -> Pixels:
    """Return the texture's RGB pixels (H, W, 3)."""
    return np.asarray(decode_jpeg(texture.jpeg))


def encode_obj_files(mesh: Mesh, stem: str) -> dict[str, bytes]:
    """Map file names to contents: `stem`.obj and, if the mesh has a texture, its MTL and JPEG files."""
    # Signatures are ratios of short edges, and need all five decimals.
    vertex_rows = _format_rows("v %.5f %.5f %.5f", mesh.vertices)
    vertex_rows += _format_rows("vn %.3f %.3f %.3f", mesh.compute_normals())
    if not mesh.texture:
        faces = _format_rows("f %d//%d %d//%d %d//%d", mesh.triangles.repeat(2, axis=1) + 1)
        return {f"{stem}.obj": f"# Millimetres\n{vertex_rows}{faces}".encode()}
    sidecar_stem = "_".join(stem.split())  # in OBJ and MTL, a space terminates a file name
    vertex_rows += _format_rows("vt %.5f %.5f", mesh.texture.uv)
    faces = _format_rows("f %d/%d/%d %d/%d/%d %d/%d/%d", mesh.triangles.repeat(3, axis=1) + 1)
    texts = {
        f"{stem}.obj": f"# Millimetres\nmtllib {sidecar_stem}.mtl\n{vertex_rows}usemtl skin\n{faces}",
        f"{sidecar_stem}.mtl": f"newmtl skin\nKd 1 1 1\nKs 0 0 0\nmap_Kd {sidecar_stem}_texture.jpg\n",
    }
    files = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}  # `stem` may not be UTF-8
    return files | {f"{sidecar_stem}_texture.jpg": mesh.texture.jpeg}


def _format_rows(pattern: str, rows: Array) -> str:
    return f"{pattern}\n" * len(rows) % tuple(rows.ravel().tolist())


def _encode_ply(mesh: Mesh) -> bytes:
    """PLY cannot embed an image, so the texture is sampled into vertex colours."""
    properties = ["float x", "float y", "float z"]
    vertices = np.ascontiguousarray(mesh.vertices, "<f4").view(np.uint8)
    if mesh.texture:
        pixels = decode_texture(mesh.texture)
        column, row = np.clip(mesh.texture.uv * len(pixels), 0, len(pixels) - 1).astype(int).T
        vertices = np.concatenate([vertices, pixels[::-1][row, column]], axis=1)
        properties += ["uchar red", "uchar green", "uchar blue"]
    faces = np.empty(len(mesh.triangles), [("count", "u1"), ("corners", "V12")])
    faces["count"], faces["corners"] = 3, np.ascontiguousarray(mesh.triangles, "<i4").view("V12")[:, 0]
    header = ["ply", "format binary_little_endian 1.0", "comment millimetres", f"element vertex {len(vertices)}"]
    header += [f"property {declaration}" for declaration in properties]
    header += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header\n"]
    return b"".join(["\n".join(header).encode(), vertices.data, faces.data])


def _encode_stl(mesh: Mesh) -> bytes:
    facets = np.zeros(len(mesh.triangles), [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])
    facets["corners"] = corners = mesh.vertices[mesh.triangles]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    facets["normal"] = normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-30)
    return b"Rilievo, millimetres".ljust(80) + len(facets).to_bytes(4, "little") + facets.tobytes()
