"""Writes binary glTF 2.0, in metres."""

import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import orjson

from rilievo.arrays import Array, Floats, Ints
from rilievo.io.meshes.mesh import Mesh, Part, Texture
from rilievo.io.meshes.morph_normals import SparseVectors, sparsify_targets
from rilievo.io.meshes.rig import Rig

METRES_PER_MM = 0.001
OVERLAY_EXTRAS = {"rilievoOverlay": True}  # marks a node that is only for display, and that the reader omits
_COMPONENT_TYPES = {"<f4": 5126, "<u2": 5123, "<u4": 5125}
_VERTEX_BUFFER, _INDEX_BUFFER = 34962, 34963
_SPECULAR_EXTENSION = "KHR_materials_specular"
_ZERO_VECTORS = SparseVectors(np.zeros(1, int), np.zeros((1, 3), "<f4"), [[0.0] * 3] * 2)  # glTF needs one entry


class GlbWriter:
    """Builds a GLB file with a node for each part of a mesh, and with the morph targets if it is given a rig.

    Attributes:
        document: The file's JSON, which callers may extend before `encode`.
        part_nodes: The node index of each part, by name. Node 0 is the root: the only part, or the parent of all parts.
    """

    def __init__(self, source: Mesh | Rig | None = None) -> None:
        self._chunks, self._byte_count, self.part_nodes = list[bytes](), 0, dict[str, int]()
        self._last_parts: tuple[Part, ...] = ()
        self.document: dict[str, Any] = {
            "asset": {"version": "2.0", "generator": "Rilievo"},
            "scene": 0,
            "scenes": [{"nodes": []}],
            **{name: [] for name in ("nodes", "meshes", "materials", "bufferViews", "accessors")},
        }
        if source:
            self.add_root(source)

    def add_root(self, source: Mesh | Rig, name: str | None = None) -> dict[str, Any]:
        """Add `source` to the scene and return its root node. `name` names that node, and prefixes its children."""
        mesh, rig = (source.mesh, source) if isinstance(source, Rig) else (source, None)
        parts, nodes = mesh.get_parts(), self.document["nodes"]
        self.document["scenes"][0]["nodes"].append(root := len(nodes))
        if len(parts) > 1:
            nodes.append({"name": name or "head", "children": list(range(root + 1, root + 1 + len(parts)))})
        if name:
            parts = tuple(replace(part, name=f"{name}_{part.name}" if len(parts) > 1 else name) for part in parts)
        self.part_nodes |= {part.name: index for index, part in enumerate(parts, len(nodes))}
        self._last_parts = parts
        normals = mesh.compute_normals().astype("<f4")
        for part in parts:
            self._add_part(mesh, part, normals)
            if rig:
                self._add_targets(rig, part, _get_part_triangles(mesh, part))
        if mesh.texture:
            self.add_texture(mesh.texture)
        return cast(dict[str, Any], nodes[root])

    def add_texture(self, texture: Texture) -> None:
        """Apply `texture` to the root that was added last."""
        images, textures = self.document.setdefault("images", []), self.document.setdefault("textures", [])
        uv = _convert_uv(texture)
        for index, part in enumerate(self._last_parts, -len(self._last_parts)):
            attributes = self.document["meshes"][index]["primitives"][0]["attributes"]
            attributes["TEXCOORD_0"] = self.add_accessor(uv[slice(*part.vertex_range)], _VERTEX_BUFFER)
            self.document["materials"][index]["pbrMetallicRoughness"]["baseColorTexture"] = {"index": len(textures)}
        textures.append({"source": len(images)})
        images.append({"bufferView": self._add_buffer_view(texture.jpeg), "mimeType": "image/jpeg"})

    def add_overlay(self, overlay: Rig, name: str) -> int:
        """Add a child to the only node, with its material, and return the child's index."""
        mesh, nodes = overlay.mesh, self.document["nodes"]
        assert mesh.texture is not None
        part = replace(mesh.get_parts()[0], name=name)
        self._add_part(mesh, part, mesh.compute_normals())
        self._add_targets(overlay, part, mesh.triangles[:0])  # a target that inverts it must not invert its normals
        self.document["materials"].pop()
        primitive = self.document["meshes"][-1]["primitives"][0]
        primitive["attributes"]["TEXCOORD_0"] = self.add_accessor(_convert_uv(mesh.texture), _VERTEX_BUFFER)
        primitive["material"], nodes[0]["children"], nodes[-1]["extras"] = 0, [len(nodes) - 1], OVERLAY_EXTRAS
        return len(nodes) - 1

    def add_accessor(self, values: Array, target: int | None = None) -> int:
        """Append (N,) scalars or (N, 2 to 4) vectors to the binary buffer, and return the accessor's index."""
        columns = np.ascontiguousarray(values.reshape(len(values), -1).T)
        bounds = [columns.min(axis=1).tolist(), columns.max(axis=1).tolist()]
        view = self._add_buffer_view(values.tobytes(), target)
        return self._append_accessor(values, len(values), bounds, bufferView=view)

    def add_animation(self, name: str, times: Floats, channels: Iterable[tuple[int, str, Floats]]) -> None:
        """Add a linearly interpolated animation with keyframes at the (T,) increasing `times` in seconds.

        Each of `channels` is a node index, a glTF path and its values: (T, K) for `weights`, (T, 4) quaternions for
        `rotation`, or (T, 3) metres for `translation`.
        """
        time_accessor = self.add_accessor(times.astype("<f4"))
        animation: dict[str, Any] = {"name": name, "samplers": [], "channels": []}
        for index, (node, path, values) in enumerate(channels):
            output = self.add_accessor((values.ravel() if path == "weights" else values).astype("<f4"))
            animation["samplers"].append({"input": time_accessor, "output": output})
            animation["channels"].append({"sampler": index, "target": {"node": node, "path": path}})
        self.document.setdefault("animations", []).append(animation)

    def encode(self) -> bytes:
        """Return the GLB file."""
        document = self.document | {"buffers": [{"byteLength": self._byte_count}]}
        text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
        text += b" " * (-len(text) % 4)
        header = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + self._byte_count, len(text), b"JSON")
        return b"".join([header, text, struct.pack("<I4s", self._byte_count, b"BIN\0"), *self._chunks])

    def _add_part(self, mesh: Mesh, part: Part, normals: Floats) -> None:
        rows, index = slice(*part.vertex_range), len(self.document["meshes"])
        positions = mesh.vertices[rows] * METRES_PER_MM
        node: dict[str, Any] = {"mesh": index, "name": part.name}
        if part.rotates:
            node["translation"] = ((positions.min(axis=0) + positions.max(axis=0)) / 2).tolist()
            positions = positions - node["translation"]
        attributes = {"POSITION": positions, "NORMAL": normals[rows]}
        shading = {"metallicFactor": 0, "roughnessFactor": part.roughness}
        accessors = {key: self.add_accessor(values.astype("<f4"), _VERTEX_BUFFER) for key, values in attributes.items()}
        corners = _get_part_triangles(mesh, part).ravel().astype(_select_index_type(len(positions)))
        primitive = {"attributes": accessors, "indices": self.add_accessor(corners, _INDEX_BUFFER), "material": index}
        material = {"name": part.name if mesh.parts else "skin", "pbrMetallicRoughness": shading, "doubleSided": True}
        if part.specular != 1:
            material["extensions"] = {_SPECULAR_EXTENSION: {"specularFactor": part.specular}}
            self.document["extensionsUsed"] = [_SPECULAR_EXTENSION]
        self.document["nodes"].append(node)
        self.document["meshes"].append({"name": part.name, "primitives": [primitive]})
        self.document["materials"].append(material)

    def _add_targets(self, rig: Rig, part: Part, triangles: Ints) -> None:
        """Give the last mesh every target, also those that do not move it, so that one weight vector fits all parts.

        The targets also change the normals of the part's (F, 3) `triangles`.
        """
        count = len(range(*part.vertex_range))
        zeros = self._add_sparse_accessor(_ZERO_VECTORS, count)
        targets = [
            {
                name: self._add_sparse_accessor(vectors, count) if len(vectors.indices) else zeros
                for name, vectors in zip(("POSITION", "NORMAL"), target, strict=True)
            }
            for target in sparsify_targets(rig.mesh.vertices, triangles, rig.targets, part.vertex_range, METRES_PER_MM)
        ]
        gltf_mesh = self.document["meshes"][-1]
        gltf_mesh["primitives"][0]["targets"] = targets
        gltf_mesh |= {"weights": rig.weights.tolist(), "extras": {"targetNames": rig.target_names}}

    def _add_sparse_accessor(self, vectors: SparseVectors, count: int) -> int:
        index_type = _select_index_type(count)
        index_view = self._add_buffer_view(vectors.indices.astype(index_type).tobytes())
        sparse = {
            "count": len(vectors.indices),
            "indices": {"bufferView": index_view, "componentType": _COMPONENT_TYPES[index_type]},
            "values": {"bufferView": self._add_buffer_view(vectors.values.tobytes())},
        }
        return self._append_accessor(vectors.values, count, vectors.bounds, sparse=sparse)

    def _append_accessor(self, values: Array, count: int, bounds: list[list[float]], **storage: Any) -> int:
        accessor = {
            "componentType": _COMPONENT_TYPES[values.dtype.str],
            "count": count,
            "type": "SCALAR" if values.ndim == 1 else f"VEC{values.shape[1]}",
            "min": bounds[0],
            "max": bounds[1],
        }
        self.document["accessors"].append(storage | accessor)
        return len(self.document["accessors"]) - 1

    def _add_buffer_view(self, data: bytes, target: int | None = None) -> int:
        view = {"buffer": 0, "byteOffset": self._byte_count, "byteLength": len(data)}
        self.document["bufferViews"].append(view | {"target": target} if target else view)
        self._chunks += [data, padding := bytes(-len(data) % 4)]
        self._byte_count += len(data) + len(padding)
        return len(self.document["bufferViews"]) - 1


def _convert_uv(texture: Texture) -> Floats:
    """Return the (V, 2) coordinates of `texture` with glTF's v axis, which points down."""
    uv = texture.uv.astype("<f4")
    uv[:, 1] = 1 - uv[:, 1]
    return uv


def _get_part_triangles(mesh: Mesh, part: Part) -> Ints:
    return mesh.triangles[slice(*part.triangle_range)] - part.vertex_range[0]


def _select_index_type(vertex_count: int) -> str:
    return "<u2" if vertex_count < 0xFFFF else "<u4"
