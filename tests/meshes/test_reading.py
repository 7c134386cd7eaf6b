"""The mesh readers return the same geometry for every format, and name the cause of a rejection."""

import random
import shutil
import subprocess

import numpy as np
import pytest
import trimesh

from rilievo.errors import InvalidMeshError, SourceMismatchError, TooLargeError, UnsupportedMediaError
from rilievo.io.archives import write_npy, write_npz, write_zip
from rilievo.io.meshes.readers import read_mesh, read_sequence
from rilievo.io.meshes.readers.numbers import read_rows
from signature_service.topology import Topology
from testkit import mesh_files
from testkit.fuzzing import fuzz_readers
from testkit.mesh_files import encode_obj
from testkit.populations import SmallPopulation
from testkit.requirements import require_or_skip

POPULATION = SmallPopulation(side=5)
VERTICES, TRIANGLES = POPULATION.generate_vertices(0, frames=11), POPULATION.triangles
UPLOADS = mesh_files.encode_all_formats(VERTICES, POPULATION.quads)
OBJ, PLY = encode_obj(VERTICES[0], TRIANGLES), mesh_files.encode_ply(VERTICES[0], TRIANGLES)
NAN_VERTICES = VERTICES.copy()
NAN_VERTICES[7, 3, 1] = np.nan
PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0"
TOPOLOGY, LONG_CSV = ("template.obj", OBJ), mesh_files.encode_long_csv(VERTICES)


def get_corners(frames):
    return frames.vertices[:, frames.triangles]


@pytest.mark.parametrize("upload_name", UPLOADS)
def test_every_format_gives_the_same_corners_and_topology(upload_name):
    frames = read_sequence(*UPLOADS[upload_name])
    np.testing.assert_allclose(get_corners(frames), VERTICES[:, TRIANGLES], atol=1e-6)
    assert Topology.from_mesh(frames.vertices, frames.triangles).name == Topology.from_mesh(VERTICES, TRIANGLES).name


@pytest.mark.parametrize("file_format", ["obj", "ply", "stl", "stl_ascii", "off", "glb"])
def test_trimesh_export_is_read_with_the_same_corners(file_format):
    data = trimesh.Trimesh(VERTICES[0], TRIANGLES, process=False).export(file_type=file_format)
    frames = read_sequence([("", data.encode() if isinstance(data, str) else data)])
    np.testing.assert_allclose(get_corners(frames)[0], VERTICES[0, TRIANGLES], atol=1e-5)


@pytest.mark.parametrize("file_format", ["obj", "ply", "plyb", "stl", "stlb", "glb2"])
def test_assimp_export_is_read_with_the_same_corners(file_format, tmp_path):
    (tmp_path / "in.ply").write_bytes(PLY)
    command = [require_or_skip(shutil.which("assimp"), "assimp"), "export", "in.ply", "out.mesh", f"-f{file_format}"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    frames = read_sequence([("", (tmp_path / "out.mesh").read_bytes())])
    np.testing.assert_allclose(get_corners(frames)[0], VERTICES[0, TRIANGLES], atol=1e-4)


def test_obj_with_bom_comments_continuations_and_relative_indices_is_read():
    text = (
        b"\xef\xbb\xbf# Blender \xe9\r\nmtllib /no/such/file.mtl\r\no Face\r\n"
        b"v 0 0 0 0.5 0.5 0.5\r\n  v\t1.0E+0 0 -0\r\n"
        b"v +1 1 0 # a remark\r\nvt 0 0\r\nvn 0 0 1\r\nv 0 .1e1 \\\r\n 0\r\ns off\r\n"
        b"f 1/1/1 2/1/1 3/1/1\r\nf -4//1 -2//1 -1//1"
    )
    mesh = read_mesh(text, "it")
    assert mesh.vertices.tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]
    assert mesh.triangles.tolist() == [[0, 1, 2], [0, 2, 3]]


def test_parsed_numbers_match_python_float():
    rng = np.random.default_rng(0)
    values = rng.normal(size=2000) * 10.0 ** rng.integers(-30, 30, 2000)
    tokens = [style % value for value in values for style in ("%.17g", "%.6f", "%+.8E", "%.25f")]
    np.testing.assert_allclose(read_rows(" ".join(tokens).encode()).values, list(map(float, tokens)), rtol=2e-15)


def test_shuffled_csv_is_sorted_by_frame_and_vertex_columns():
    header, *lines = LONG_CSV.splitlines()
    random.Random(0).shuffle(lines)
    frames = read_sequence([("a.csv", b"\n".join([b"Session 4", b"", header, *lines]))], TOPOLOGY)
    np.testing.assert_allclose(frames.vertices, VERTICES, atol=1e-9)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",x,y,z", "7,{},{},{}"),
        ("Name,X (mm),,Y (mm),Z (mm),Note\nwho,mm,,mm,mm,", '"Lovelace, Ada",{},,{},{},fine so far'),
        ("# x y z", "{} {} {}"),
        ("x\ty\tz\t", "{}\t{}\t{}\t"),
    ],
)
def test_extra_csv_columns_are_ignored(header, row):
    text = "\r\n".join([header, *(row.format(*point) for point in VERTICES[0].tolist())])
    np.testing.assert_allclose(read_mesh(text.encode(), "it").vertices, VERTICES[0], atol=1e-9)


def test_pandas_column_indices_are_not_read_as_a_frame():
    text = ",".join(map(str, range(75))) + "\n" + mesh_files.format_rows(VERTICES.reshape(11, -1), delimiter=",")
    np.testing.assert_allclose(read_sequence([("", text.encode())], TOPOLOGY).vertices, VERTICES, atol=1e-9)


def test_glb_node_transform_is_applied():
    transform = {"rotation": [0, 0, 0.5**0.5, 0.5**0.5], "scale": [2, 1, 1], "translation": [0, 0, 5]}
    data = mesh_files.encode_glb(VERTICES[:1], TRIANGLES, lambda document: document["nodes"][0].update(transform))
    mesh = read_mesh(data, "it")
    x, y, z = VERTICES[0].T
    np.testing.assert_allclose(mesh.vertices, np.stack([-y, 2 * x, z + 5], axis=1), atol=1e-5)


def test_frames_without_a_face_are_omitted():
    found = np.arange(11) % 2 == 0
    vertices = np.where(found[:, None, None], VERTICES, np.nan)
    frames = read_sequence([("", encode_npz(vertices=vertices, found=found))])
    np.testing.assert_array_equal(frames.vertices, VERTICES[found])


def encode_npz(**arrays):
    return write_npz({"vertices": VERTICES, "triangles": TRIANGLES} | arrays)


def encode_edited_glb(section, **changes):
    return mesh_files.encode_glb(VERTICES, TRIANGLES, lambda document: document[section][-1].update(changes))


INVALID_UPLOADS = {
    "reordered": ([OBJ, OBJ, encode_obj(VERTICES[0], TRIANGLES[::-1])], r"frame 2 \('f2'\).*connect other vertices"),
    "other corner order": ([OBJ, encode_obj(VERTICES[0], np.roll(TRIANGLES, 1, 1))], "topology of frame 1"),
    "fewer triangles": ([OBJ, encode_obj(VERTICES[0], TRIANGLES[1:])], "frame 1.*31 triangles instead of 32"),
    "nan": ([encode_npz(vertices=NAN_VERTICES)], "frame 7.*vertex 3 is NaN"),
    "nan in text": ([OBJ, encode_obj(NAN_VERTICES[7], TRIANGLES)], r"frame 1 \('f1'\), vertex 3 is NaN"),
    "1-based indices": ([encode_npz(triangles=TRIANGLES + 1)], "subtract 1"),
    "fractions": ([encode_npz(triangles=TRIANGLES + 0.5)], "not an integer"),
    "transposed": ([encode_npz(vertices=VERTICES.swapaxes(1, 2))], r"shape \(11, 3, 25\)"),
    "no triangles": ([write_npy(VERTICES)], "field `topology`"),
    "decimal commas": ([OBJ.replace(b".", b",")], "invalid number on line 1"),
    "truncated ply": ([PLY[:-30]], "ends before the 32 rows of `face`"),
    "truncated stl": ([mesh_files.encode_text_stl(VERTICES[0], TRIANGLES)[:-14]], "truncated"),
    "truncated pc2": ([mesh_files.encode_pc2(VERTICES)[:-12]], "11 frames of 25 points"),
    "ragged json": ([b'{"vertices": [[[0,0,0],[1,0,0]], [[0,0,0]]]}'], "2 vertices in frame 0, but 1 in frame 1"),
    "deep json": ([b'{"vertices": ' + b"[" * 100_000], "not valid JSON"),
    "ragged csv": ([LONG_CSV.rsplit(b"\n", 2)[0]], "25 rows for frame 0, but 24 for frame 10"),
    "invalid first row": ([b"n/a,1.5,2.5\n0.5,1.5,2.5"], "invalid number on line 1"),
    "spreadsheet error": ([b"0.5,1.5,2.5\n#DIV/0!,1.5,2.5"], "invalid number on line 2"),
    "an empty cell": ([b"x,y,z,w\n1,2,3,4\n1,,3,4"], "too few numbers on line 3"),
    "bare decimal commas": ([b"x,y,z\n1,5,2,5,3,5"], "6 numbers in a row, but 3 names"),
    "unnamed columns": ([b"0,0,1.5,2.5,3.5\n0,1,1.5,2.5,3.5"], "no header that identifies"),
    "glb with an external buffer": ([encode_edited_glb("buffers", uri="other.bin")], "in another file"),
    "glb with a node cycle": ([encode_edited_glb("nodes", children=[0])], "does not follow glTF"),
    "two formats": ([write_zip({"1.obj": OBJ, "1.ply": PLY})], "Keep one format"),
    "only sidecar files": ([write_zip({"readme.txt": b"hello"})], "contains no mesh"),
    "bad hash": ([encode_npz(source="image", model_sha256="../x")], "model_sha256"),
}


@pytest.mark.parametrize("name", INVALID_UPLOADS)
def test_invalid_upload_raises_error_with_cause(name):
    contents, message = INVALID_UPLOADS[name]
    with pytest.raises(InvalidMeshError, match=message):
        read_sequence([(f"f{index}", data) for index, data in enumerate(contents)])


def test_mismatched_or_stl_topology_is_rejected():
    with pytest.raises(InvalidMeshError, match="24 vertices, but the `topology` mesh has 25"):
        read_sequence([("a.npy", write_npy(VERTICES[:, 1:]))], TOPOLOGY)
    with pytest.raises(InvalidMeshError, match="STL file has no vertex indices"):
        read_sequence([("a.npy", write_npy(VERTICES))], ("t.stl", mesh_files.encode_stl(VERTICES[0], TRIANGLES)))


def test_frames_with_different_provenance_are_rejected():
    with pytest.raises(SourceMismatchError):
        read_sequence([("1.npz", encode_npz(source="image")), ("2.npz", encode_npz(source="scan"))])


@pytest.mark.parametrize("data", [b"", PNG_HEADER, OBJ.decode().encode("utf-16"), encode_npz()[:-40]], ids=len)
def test_non_mesh_file_raises_unsupported_media(data):
    with pytest.raises(UnsupportedMediaError):
        read_sequence([("a.obj", data)])


OVERSIZED_FILES = {
    "ply": PLY.replace(b"vertex 25", b"vertex 4000000000"),
    "glb": encode_edited_glb("accessors", count=10**10),
    "pc2": mesh_files.encode_pc2(np.ones((10_001, 1, 3))),
}


@pytest.mark.parametrize("data", OVERSIZED_FILES.values(), ids=list(OVERSIZED_FILES))
def test_count_above_limit_raises_too_large(data):
    with pytest.raises(TooLargeError):
        read_sequence([("", data)])


def test_fuzzed_files_are_read_or_raise_rilievo_error():
    assert 1500 < fuzz_readers(3000, random.Random(0)) < 3000
