"""Reads binary glTF 2.0. The scene's meshes are merged, and each keyframe of a morph-target animation is a frame."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from rilievo.arrays import Array, Floats
from rilievo.errors import TooLargeError
from rilievo.io.meshes.draco import decode_draco_meshes
from rilievo.io.meshes.glb_writer import OVERLAY_EXTRAS
from rilievo.io.meshes.readers.frames import Frames, MalformedError, MeshLimits, check_size, make_empty_triangles
from rilievo.io.meshes.readers.polygons import check_vertex_indices

_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_POINTS, _TRIANGLES = 0, 4
_DRACO = "KHR_draco_mesh_compression"
_MESHOPT = {"EXT_meshopt_compression", "KHR_meshopt_compression"}
_MAX_JSON_BYTES = 32 << 20
_MAX_PRIMITIVES = 10_000


def read_glb(data: bytes, limits: MeshLimits) -> Frames:
    """Return the vertices (frames, V, 3) in scene coordinates and the file's units, and the triangles (F, 3)."""
    try:
        return _Document(data, limits).read_frames()
    except (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise MalformedError("is a GLB file that is truncated or does not follow glTF 2.0") from error


class _Document:
    def __init__(self, data: bytes, limits: MeshLimits) -> None:
        _, version, length, json_length = struct.unpack_from("<4sIII", data)
        if version != 2 or length > len(data) or json_length > _MAX_JSON_BYTES:
            raise ValueError
        self._json: Any = orjson.loads(data[20 : 20 + json_length])
        self._binary = memoryview(data)[28 + json_length :]
        self._limits = limits
        # Bounds the total work: an accessor can declare any count, and be referenced any number of times.
        self._remaining_values = 4 * (limits.max_vertex_count + limits.max_triangle_count)
        required_extensions = set(self._json.get("extensionsRequired", []))
        if _MESHOPT & required_extensions:
            raise MalformedError("uses meshopt compression, which is not supported")
        if _DRACO in required_extensions and limits.requires_vertex_order:
            raise MalformedError(
                f"uses Draco compression, which reorders vertices and triangles, and a {limits.subject} needs their "
                "original order"
            )

    def read_frames(self) -> Frames:
        mesh_nodes = list(self._iter_mesh_nodes())
        weights = self._read_morph_weights({index: node for index, node, _ in mesh_nodes})
        frame_count = max(map(len, weights.values()), default=1)
        decoded = self._decode_draco_primitives([node for _, node, _ in mesh_nodes])
        vertices, triangles, vertex_count, triangle_count = list[Floats](), [make_empty_triangles()], 0, 0
        for index, node, matrix in mesh_nodes:
            for primitive in self._json["meshes"][node["mesh"]]["primitives"]:
                if len(vertices) >= _MAX_PRIMITIVES:
                    maximum = f"{_MAX_PRIMITIVES:,} primitives"
                    raise TooLargeError(f"The GLB file exceeds the maximum of {maximum}. Merge them.")
                position_accessor = self._json["accessors"][primitive["attributes"]["POSITION"]]
                check_size(self._limits, frame_count, vertex_count + position_accessor["count"])
                if (view_index := self._get_draco_view_index(primitive)) is None:
                    positions = self._read_accessor(primitive["attributes"]["POSITION"], 3)
                    primitive_triangles = self._read_triangles(primitive, len(positions))
                else:
                    positions, primitive_triangles = decoded[view_index]
                    positions = _normalize_values(positions, position_accessor)
                check_vertex_indices(primitive_triangles, len(positions), "a GLB primitive")
                triangle_count += len(primitive_triangles)
                check_size(self._limits, frame_count, vertex_count + len(positions), triangle_count)
                points = np.repeat(positions[None].astype(np.float64), frame_count, axis=0)
                for target, weight in zip(primitive.get("targets", []), weights[index].T, strict=True):
                    if "POSITION" in target and len(active := np.flatnonzero(weight)):
                        self._reserve_values(len(active) * len(positions) // 8)
                        points[active] += weight[active, None, None] * self._read_accessor(target["POSITION"], 3)
                vertices.append(points @ matrix[:3, :3].T + matrix[:3, 3])
                triangles.append(primitive_triangles + vertex_count)
                vertex_count += len(positions)
        if not vertices:
            raise MalformedError("has no mesh in its scene")
        return Frames(np.concatenate(vertices, axis=1), np.concatenate(triangles))

    def _get_draco_view_index(self, primitive: Any) -> int | None:
        """Return the buffer view of a Draco primitive, or None if the primitive has uncompressed positions."""
        extension = primitive.get("extensions", {}).get(_DRACO)
        if extension is None or "bufferView" in self._json["accessors"][primitive["attributes"]["POSITION"]]:
            return None
        if self._limits.requires_vertex_order:  # `extensionsRequired` should have listed the extension
            raise ValueError
        return int(extension["bufferView"])

    def _decode_draco_primitives(self, nodes: list[Any]) -> dict[int, tuple[Array, Array]]:
        """Return the vertices (V, 3) and triangles (F, 3) of each Draco buffer view that `nodes` use."""
        accessors, buffers, vertex_count, triangle_count = self._json["accessors"], dict[int, memoryview](), 0, 0
        for mesh_index in {node["mesh"] for node in nodes}:
            for primitive in self._json["meshes"][mesh_index]["primitives"]:
                if (view_index := self._get_draco_view_index(primitive)) is not None:
                    buffers[view_index] = self._get_view_bytes(view_index)
                    vertex_count += abs(accessors[primitive["attributes"]["POSITION"]]["count"])
                    if "indices" in primitive:
                        triangle_count += abs(accessors[primitive["indices"]]["count"]) // 3
        if not buffers:
            return {}
        if sum(map(len, buffers.values())) > len(self._binary):  # overlapping views
            raise ValueError
        check_size(self._limits, 1, vertex_count, triangle_count)
        meshes = decode_draco_meshes(list(buffers.values()), vertex_count + triangle_count)
        if meshes is None:
            raise MalformedError(
                f"has Draco data that is corrupt, or larger than the {vertex_count:,} vertices and "
                f"{triangle_count:,} triangles that its accessors declare"
            )
        return dict(zip(buffers, meshes, strict=True))

    def _read_triangles(self, primitive: Any, vertex_count: int) -> Array:
        if (mode := primitive.get("mode", _TRIANGLES)) == _POINTS:
            return make_empty_triangles()
        if mode != _TRIANGLES:
            raise MalformedError("has a primitive of lines, strips or fans; expected triangles or points")
        indices = self._read_accessor(primitive["indices"], 1) if "indices" in primitive else np.arange(vertex_count)
        return indices.astype(np.int32, casting="same_kind").reshape(-1, 3)

    def _iter_mesh_nodes(self) -> Iterator[tuple[int, Any, Floats]]:
        """Yield the index, the JSON object and the (4, 4) node-to-scene matrix of each node that has a mesh."""
        roots = self._json["scenes"][self._json.get("scene", 0)]["nodes"]
        stack, visited = [(index, np.eye(4)) for index in reversed(roots)], set()
        while stack:
            index, parent = stack.pop()
            if index in visited:
                raise ValueError
            visited.add(index)
            node = self._json["nodes"][index]
            matrix = parent @ _compute_local_matrix(node)
            if "mesh" in node and node.get("extras") != OVERLAY_EXTRAS:
                yield index, node, matrix
            stack += [(child, matrix) for child in reversed(node.get("children", []))]

    def _read_morph_weights(self, nodes: dict[int, Any]) -> dict[int, Floats]:
        """Map each node index to its morph weights (frames, targets). Several animations are concatenated."""
        default_weights: dict[int, Floats] = {}
        for index, node in nodes.items():
            mesh = self._json["meshes"][node["mesh"]]
            zeros = [0] * len(mesh["primitives"][0].get("targets", []))
            self._reserve_values(len(zeros))
            default_weights[index] = np.array([node.get("weights") or mesh.get("weights") or zeros], np.float64)
        clips: list[dict[int, Floats]] = []
        frame_count = 0
        for animation in self._json.get("animations", []):
            tracks = {}
            for channel in animation["channels"]:
                if channel["target"]["path"] != "weights":
                    if any("skin" in node for node in nodes.values()):
                        raise MalformedError("is animated by a skeleton, which must be baked into morph targets")
                elif (index := channel["target"].get("node")) in nodes:
                    sampler = animation["samplers"][channel["sampler"]]
                    tracks[index] = self._read_sampler(sampler, default_weights[index].size)
            if tracks:
                times = np.unique(np.concatenate([keys for keys, _, _ in tracks.values()]))
                check_size(self._limits, frame_count := frame_count + len(times), 0)
                self._reserve_values(len(times) * sum(1 + default.size for default in default_weights.values()))
                static = {index: default.repeat(len(times), axis=0) for index, default in default_weights.items()}
                clips.append(static | {index: _interpolate_weights(times, *track) for index, track in tracks.items()})
        return {index: np.concatenate([clip[index] for clip in clips or [default_weights]]) for index in nodes}

    def _read_sampler(self, sampler: Any, target_count: int) -> tuple[Floats, Floats, bool]:
        """Return the times (keys,), the weights (keys, targets), and whether the interpolation is STEP."""
        times, interpolation = self._read_accessor(sampler["input"], 1)[:, 0], sampler.get("interpolation")
        values = self._read_accessor(sampler["output"], 1).reshape(len(times), -1, target_count)
        if not (np.diff(times) > 0).all() or values.shape[1] != (3 if interpolation == "CUBICSPLINE" else 1):
            raise ValueError
        # CUBICSPLINE stores each value between its two tangents.
        return times, values[:, values.shape[1] // 2], interpolation == "STEP"

    def _read_accessor(self, index: int, width: int) -> Array:
        """Return the (count, width) values of accessor `index`."""
        accessor = self._json["accessors"][index]
        if accessor["type"] != {1: "SCALAR", 3: "VEC3"}[width] or accessor["count"] < 1:
            raise ValueError
        self._reserve_values(accessor["count"] * width)
        component = accessor["componentType"]
        if "bufferView" in accessor:
            values = self._read_view(accessor, component, accessor["count"], width)
        else:
            values = np.zeros((accessor["count"], width), _COMPONENT_DTYPES[component])
        if sparse := accessor.get("sparse"):
            self._reserve_values(sparse["count"] * width)
            rows = self._read_view(sparse["indices"], sparse["indices"]["componentType"], sparse["count"], 1)
            values = values.copy()
            values[rows[:, 0]] = self._read_view(sparse["values"], component, sparse["count"], width)
        return _normalize_values(values, accessor)

    def _get_view_bytes(self, view_index: int) -> memoryview:
        view = self._json["bufferViews"][view_index]
        if "uri" in self._json["buffers"][view["buffer"]]:
            raise MalformedError("references a buffer in another file; buffers must be embedded in the GLB")
        return self._binary[view.get("byteOffset", 0) :][: view["byteLength"]]

    def _read_view(self, reference: Any, component: int, count: int, width: int) -> Array:
        view, dtype = self._json["bufferViews"][reference["bufferView"]], np.dtype(_COMPONENT_DTYPES[component])
        data = self._get_view_bytes(reference["bufferView"])
        stride, offset = view.get("byteStride") or width * dtype.itemsize, reference.get("byteOffset", 0)
        if min(stride, offset, count - 1) < 0 or offset + stride * (count - 1) + width * dtype.itemsize > len(data):
            raise ValueError
        return np.ndarray((count, width), dtype, data, offset, (stride, dtype.itemsize))

    def _reserve_values(self, value_count: int) -> None:
        self._remaining_values -= max(value_count, 100)
        if self._remaining_values < 0:
            raise TooLargeError(
                f"The GLB file exceeds the maximum of {self._limits.max_vertex_count:,} vertices and "
                f"{self._limits.max_triangle_count:,} triangles for a {self._limits.subject}."
            )


def _normalize_values(values: Array, accessor: Any) -> Array:
    """Map integers to [-1, 1] or [0, 1] if `accessor` is `normalized`."""
    if not accessor.get("normalized"):
        return values
    normalized: Array = np.maximum(values / np.iinfo(_COMPONENT_DTYPES[accessor["componentType"]]).max, -1)
    return normalized


def _interpolate_weights(times: Floats, keys: Floats, values: Floats, is_step: bool) -> Floats:
    position = np.interp(times, keys, np.arange(len(keys)))
    lower = position.astype(int)
    fraction = 0 if is_step else (position - lower)[:, None]
    interpolated: Floats = values[lower] * (1.0 - fraction) + values[np.minimum(lower + 1, len(keys) - 1)] * fraction
    return interpolated


def _compute_local_matrix(node: Any) -> Floats:
    if "matrix" in node:
        return np.array(node["matrix"], np.float64).reshape(4, 4).T
    from scipy.spatial.transform import Rotation  # slow to import, and the other readers do not need it

    matrix, rotation = np.eye(4), Rotation.from_quat(np.array(node.get("rotation", (0, 0, 0, 1)), np.float64))
    matrix[:3, :3] = rotation.as_matrix() * np.array(node.get("scale", 1), np.float64)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix
