"""Encodes meshes in each format independently of Rilievo's writers."""

import json
import struct
from functools import partial

import DracoPy
import numpy as np

from rilievo.io.archives import write_npy, write_npz, write_zip
from rilievo.server.uploads import Upload
from testkit.populations import triangulate_quads


def format_rows(table, prefix="", delimiter=" "):
    return "".join(prefix + delimiter.join(map(repr, row)) + "\n" for row in np.asarray(table).tolist())


def encode_obj(points, faces):
    return (format_rows(points, "v ") + format_rows(faces + 1, "f ")).encode()


def encode_off(points, faces):
    header = f"OFF\n{len(points)} {len(faces)} 0\n"
    return (header + format_rows(points) + format_rows(faces, f"{faces.shape[1]} ")).encode()


def encode_ply(points, faces, encoding="ascii"):
    header = (
        f"ply\nformat {encoding} 1.0\ncomment made for a test\nelement vertex {len(points)}\n"
        "property float x\nproperty float y\nproperty float z\n"
        f"element face {len(faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    ).encode()
    if encoding == "ascii":
        return header + (format_rows(points) + "".join(format_rows([face], f"{len(face)} ") for face in faces)).encode()
    order = "<" if "little" in encoding else ">"
    face_bytes = b"".join(struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces)
    return header + points.astype(f"{order}f4").tobytes() + face_bytes


def encode_stl(points, triangles):
    facets = (bytes(12) + corners.astype("<f4").tobytes() + bytes(2) for corners in points[triangles])
    return b"solid, as some binary files begin".ljust(80) + struct.pack("<I", len(triangles)) + b"".join(facets)


def encode_text_stl(points, triangles):
    facet = " facet normal 0 0 1\n  outer loop\n{}  endloop\n endfacet\n"
    facets = "".join(facet.format(format_rows(corners, "   vertex ")) for corners in points[triangles])
    return f"solid face\n{facets}endsolid face\n".encode()


def encode_pc2(vertices):
    header = struct.pack("<12sIIffI", b"POINTCACHE2", 1, vertices.shape[1], 0, 1, len(vertices))
    return header + vertices.astype("<f4").tobytes()


def encode_glb(vertices, triangles, edit_document=lambda document: None):
    """Encode vertices (frames, V, 3). With several frames, each is a morph target and one keyframe of an animation."""
    count = len(vertices)
    parts = [(triangles.astype("<u4"), "SCALAR"), (vertices[0], "VEC3")]
    primitive = {"indices": 0, "attributes": {"POSITION": 1}}
    document = {"asset": {"version": "2.0"}, "scenes": [{"nodes": [0]}], "nodes": [{"mesh": 0}]}
    if count > 1:
        parts += [(np.arange(count, dtype="<f4"), "SCALAR"), (np.eye(count, dtype="<f4"), "SCALAR")]
        parts += [(frame - vertices[0], "VEC3") for frame in vertices]
        primitive["targets"] = [{"POSITION": 4 + frame} for frame in range(count)]
        channel = {"sampler": 0, "target": {"node": 0, "path": "weights"}}
        document["animations"] = [{"samplers": [{"input": 2, "output": 3}], "channels": [channel]}]
    ends = np.cumsum([array.nbytes for array, _ in parts]).tolist()
    document |= {"meshes": [{"primitives": [primitive]}], "buffers": [{"byteLength": ends[-1]}]}
    document |= {"bufferViews": [], "accessors": []}
    for view, ((array, accessor_type), end) in enumerate(zip(parts, ends, strict=True)):
        document["bufferViews"].append({"buffer": 0, "byteOffset": end - array.nbytes, "byteLength": array.nbytes})
        component, length = 5126 if view else 5125, array.size // (3 if accessor_type == "VEC3" else 1)
        document["accessors"].append(
            {"bufferView": view, "componentType": component, "count": length, "type": accessor_type}
        )
    edit_document(document)
    return pack_glb(document, b"".join(array.tobytes() for array, _ in parts))


def pack_glb(document, binary):
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(binary), b"BIN") + binary
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def encode_draco_glb(points, triangles, edit_document=lambda document: None, **encoder_options):
    buffer, extension = DracoPy.encode(points, triangles, **encoder_options), "KHR_draco_mesh_compression"
    primitive = {"attributes": {"POSITION": 0}, "indices": 1}
    primitive["extensions"] = {extension: {"bufferView": 0, "attributes": {"POSITION": 0}}}
    document = {
        "asset": {"version": "2.0"},
        "extensionsRequired": [extension],
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": [
            {"componentType": 5126, "count": len(points), "type": "VEC3"},
            {"componentType": 5125, "count": triangles.size, "type": "SCALAR"},
        ],
        "bufferViews": [{"buffer": 0, "byteLength": len(buffer)}],
        "buffers": [{"byteLength": len(buffer)}],
    }
    edit_document(document)
    return pack_glb(document, buffer + bytes(-len(buffer) % 4))


def encode_vtk(points, faces, encoding="ASCII", version="4.2"):
    def encode_array(values, dtype):
        return format_rows(values).encode() if encoding == "ASCII" else np.asarray(values, dtype).tobytes() + b"\n"

    data = f"# vtk DataFile Version {version}\nvtk output\n{encoding}\nDATASET POLYDATA\n".encode()
    data += b"POINTS %d float\n" % len(points) + encode_array(points, ">f4")
    if version < "5":
        values = [value for face in faces for value in (len(face), *face)]
        return data + b"POLYGONS %d %d\n" % (len(faces), len(values)) + encode_array([values], ">i4")
    offsets = np.cumsum([0, *map(len, faces)])
    data += b"METADATA\nINFORMATION 0\n\nPOLYGONS %d %d\n" % (len(offsets), offsets[-1])
    data += b"OFFSETS vtktypeint64\n" + encode_array([offsets], ">i8")
    data += b"CONNECTIVITY vtktypeint64\n" + encode_array([np.concatenate(faces)], ">i8")
    return data + b"POINT_DATA %d\nNORMALS Normals float\n" % len(points) + encode_array(points, ">f4")


def encode_long_csv(vertices):
    table = [
        [frame, vertex, *point] for frame, points in enumerate(vertices.tolist()) for vertex, point in enumerate(points)
    ]
    return ("frame,vertex,x,y,z\n" + format_rows(np.array(table, object), delimiter=",")).encode()


def add_seam(vertices, triangles):
    """Return the same surface with the second half of its triangles on duplicated vertices, and shuffled indices."""
    count = vertices.shape[1]
    split = triangles + count * (np.arange(len(triangles)) >= len(triangles) // 2)[:, None]
    order = np.random.default_rng(0).permutation(2 * count)
    return np.tile(vertices, (1, 2, 1))[:, order], np.argsort(order)[split]


def encode_all_formats(vertices, quads):
    """Map a description of each upload format to its files, and to the `topology` that they require or None."""
    triangles, encode_binary_vtk = triangulate_quads(quads), partial(encode_vtk, encoding="BINARY")

    def encode_frames(suffix, encode, frames=vertices, faces=triangles):
        return [(f"frame{index}.{suffix}", encode(points, faces)) for index, points in enumerate(frames, 1)]

    def encode_static_glb(points, faces):
        return encode_glb(points[None], faces)

    def encode_binary_ply(byte_order):
        return partial(encode_ply, encoding=f"binary_{byte_order}_endian")

    seam, mixed_faces = add_seam(vertices, triangles), [*triangles[:2], *quads[1:]]
    obj_files, long_csv = encode_frames("obj", encode_obj), encode_long_csv(vertices)
    metadata = {"__MACOSX/a/._frame1.obj": b"\0\5\26\7", "a/.DS_Store": b"\0\0\0\1Bud1", "a/frame1.mtl": b"Kd 1"}
    european_csv = b"\xef\xbb\xbf" + long_csv.translate(bytes.maketrans(b",.", b";,")).replace(b"\n", b"\r\n")
    meshes = {
        "npz": [("a.npz", write_npz({"vertices": vertices, "triangles": triangles}))],
        "npz of quads": [("a.npz", write_npz({"vertices": vertices.astype(">f8"), "faces": quads}))],
        "json": [("", json.dumps({"vertices": vertices.tolist(), "triangles": triangles.tolist()}).encode())],
        "obj": obj_files,
        "obj of quads": encode_frames("obj", encode_obj, faces=quads),
        "obj as a shell sorts": sorted(obj_files),
        "off": encode_frames("off", encode_off, faces=quads),
        "text ply": encode_frames("ply", encode_ply, faces=quads),
        "little-endian ply": encode_frames("ply", encode_binary_ply("little")),
        "big-endian ply of both polygons": encode_frames("ply", encode_binary_ply("big"), faces=mixed_faces),
        "ply with a seam": encode_frames("ply", encode_ply, *seam),
        "ascii vtk 4.2": encode_frames("vtk", encode_vtk, faces=quads),
        "ascii vtk 5.1": encode_frames("vtk", partial(encode_vtk, version="5.1")),
        "binary vtk 4.2 with mixed polygons": encode_frames("vtk", encode_binary_vtk, faces=mixed_faces),
        "binary vtk 5.1": encode_frames("vtk", partial(encode_binary_vtk, version="5.1"), faces=quads),
        "stl": encode_frames("stl", encode_stl),
        "text stl": encode_frames("stl", encode_text_stl),
        "glb with a seam": encode_frames("glb", encode_static_glb, *seam),
        "animated glb": [("a.glb", encode_glb(vertices, triangles))],
        "animated glb with a seam": [("a.glb", encode_glb(*seam))],
        "a seam in some frames": encode_frames("ply", encode_ply)[:1] + encode_frames("ply", encode_ply, *seam)[1:],
        "zip from macOS": [("a.zip", write_zip({f"a/{name}": data for name, data in sorted(obj_files)} | metadata))],
    }
    vertex_caches = {
        "npy": [("a.npy", write_npy(vertices))],
        "zip of npy": [("a.zip", write_zip(dict(encode_frames("npy", lambda points, _: write_npy(points)))))],
        "pc2": [("a.pc2", encode_pc2(vertices))],
        "csv by vertex": [("a.csv", long_csv)],
        "csv by frame": [("a.csv", format_rows(vertices.reshape(len(vertices), -1), delimiter=",").encode())],
        "csv of x, y, z": [("a.csv", format_rows(vertices.reshape(-1, 3), delimiter=",").encode())],
        "csv from a European spreadsheet": [("a.csv", european_csv)],
    }
    topology = ("template.obj", encode_obj(vertices[0], quads))
    return {name: (files, None if name in meshes else topology) for name, files in (meshes | vertex_caches).items()}


def as_uploads(files, topology=None):
    return [Upload("sequence", *file) for file in files] + ([Upload("topology", *topology)] if topology else [])
