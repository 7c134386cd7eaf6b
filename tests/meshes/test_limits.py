"""The documented limits on meshes, and the memory that a rejection takes."""

import gzip
import io
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest

from depth_service.geometry.points import compute_triangle_areas
from depth_service.io.scans import list_scan_files, read_scan
from rilievo.errors import InvalidRequestError, TooLargeError, UnsupportedMediaError
from rilievo.io import bundles
from rilievo.io.archives import write_npy, write_npz, write_zip
from rilievo.io.meshes.mesh import Mesh
from rilievo.io.meshes.readers import read_sequence
from rilievo.schemas.scans import DepthCamera
from signature_service.captures import Capture
from signature_service.s3ds import every_nth
from testkit.mesh_files import encode_glb

MIB = 1 << 20
ROW = (1, 2, 3)  # equal coordinates would be the sentinel of an unmeasured point
POINTS, TRIANGLE = np.eye(3, dtype=np.float32), np.array([[0, 1, 2]], np.int8)


@contextmanager
def assert_peak_memory_below(max_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


def compress_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def write_rows_npy(row_count):
    return write_npy(np.full((row_count, 3), ROW, np.int8))


def count_scan_vertices(*contents):
    files = list_scan_files([(f"scan{index}", data) for index, data in enumerate(contents)], DepthCamera())
    return [len(read_scan(data, name, DepthCamera()).vertices) for name, data in files]


def write_oversized_rows():
    return b"1 2 3\n" * 14_000_000


def write_npz_with_late_triangles():
    incompressible = np.random.default_rng(0).bytes(24 * MIB)
    return compress_zip({"colors.npy": incompressible, "faces.npy": write_rows_npy(12_000_001)})


OVERSIZED_SCANS = {
    "npz": lambda: compress_zip({"vertices.npy": write_rows_npy(29_000_000)}),
    "npz triangles": lambda: compress_zip({"vertices.npy": write_npy(POINTS), "faces.npy": write_rows_npy(12_000_001)}),
    "zip of npy": lambda: compress_zip({"a.npy": write_rows_npy(29_000_000)}),
    "zip of rows": lambda: compress_zip({"a.xyz": write_oversized_rows()}),
    "gzip of rows": lambda: gzip.compress(write_oversized_rows(), 1),
    "gzip of obj": lambda: gzip.compress(b"v 1 2 3\n" * 15_000_001, 1),
    "gzip of one line": lambda: gzip.compress(b"1 " * 20_000_000, 1),
    "gzip of few long lines": lambda: gzip.compress(b"1 2 3 " * 1_000_000 + b"\n") * 30,
    "gzip of one-line vrml": lambda: gzip.compress(b"#VRML V2.0\npoint [") + gzip.compress(b"1 2 3," * 1_000_000) * 30,
    "gzip of zeros": lambda: gzip.compress(bytes(MIB)) * 257,
    "zip of gzip": lambda: compress_zip({"a.xyz": gzip.compress(write_oversized_rows(), 1)}),
    "zip of uncompressed gzip": lambda: compress_zip({"a.gz": gzip.compress(write_oversized_rows(), 0)}),
    "zip of npz": lambda: compress_zip({"a.npz": write_npz({"vertices": np.ones((29_000_000, 3), np.int8)})}),
    "zip of npz with late triangles": lambda: compress_zip({"a.npz": write_npz_with_late_triangles()}),
    "zip of 301 scans": lambda: compress_zip({f"{index}.ply": bytes(MIB // 4) for index in range(301)}),
    "glb": lambda: encode_glb(POINTS[None], TRIANGLE, lambda doc: doc["accessors"][1].update(count=29_000_000)),
}


@pytest.mark.parametrize("name", OVERSIZED_SCANS)
def test_oversized_scan_is_rejected_in_little_memory(name):
    data = OVERSIZED_SCANS[name]()
    with assert_peak_memory_below(20 * MIB), pytest.raises(TooLargeError):
        count_scan_vertices(data)


@pytest.mark.parametrize("suffix", ["npy", "pgm"])
def test_oversized_zipped_depth_image_is_rejected_in_little_memory(suffix):
    depth = np.zeros((9000, 8000), np.uint16)
    image = write_npy(depth) if suffix == "npy" else b"P5 8000 9000 65535\n" + depth.tobytes()
    files = [("a.zip", compress_zip({f"a.{suffix}": image}))]
    with assert_peak_memory_below(20 * MIB), pytest.raises(TooLargeError, match="70 megapixels"):
        list(list_scan_files(files, DepthCamera(fx=500)))


def test_large_npz_and_gzip_within_limits_are_read_from_a_zip():
    points = np.full((500_000, 3), ROW, float)
    files = {"a.npz": write_npz({"vertices": points}), "b.gz": gzip.compress(write_npy(points), 0)}
    assert count_scan_vertices(compress_zip(files)) == [500_000] * 2


def test_gzip_files_count_towards_the_total_expansion(monkeypatch):
    monkeypatch.setattr(bundles, "MAX_EXPANDED_BYTES", 10 * MIB)
    files = {f"{index}.wrl": gzip.compress(bytes(MIB)) * 4 for index in range(3)}
    for contents in (files.values(), [compress_zip(files)]):
        with pytest.raises(TooLargeError, match="exceed the maximum of 10 MB"):
            count_scan_vertices(*contents)


def test_oversized_sequence_is_rejected_in_little_memory():
    data = compress_zip({"vertices.npy": write_rows_npy(30_000_001)})
    with assert_peak_memory_below(20 * MIB), pytest.raises(TooLargeError, match="the maximum is 30,000,000"):
        read_sequence([("", data)])


def test_large_zip_member_of_unknown_format_is_rejected_in_little_memory():
    data = compress_zip({"a.ply": bytes(80 * MIB)})
    with assert_peak_memory_below(20 * MIB), pytest.raises(UnsupportedMediaError):
        count_scan_vertices(data)


def test_unused_npz_arrays_are_not_decompressed():
    data = compress_zip({"vertices.npy": write_npy(POINTS), "colors.npy": write_rows_npy(29_000_000)})
    with assert_peak_memory_below(20 * MIB):
        assert count_scan_vertices(data) == [3]


def test_scans_in_a_zip_are_decompressed_one_at_a_time():
    scan = write_npy(np.full((40_000, 3), ROW, float))
    data = compress_zip({f"{index}.npy": scan for index in range(100)})
    with assert_peak_memory_below(20 * MIB):
        assert count_scan_vertices(data) == [40_000] * 100


def test_scan_vertex_limit_is_6_million():
    assert count_scan_vertices(write_zip({"a.npy": write_rows_npy(6_000_000)})) == [6_000_000]
    with pytest.raises(TooLargeError, match="6,000,001 vertices; the maximum is 6,000,000"):
        count_scan_vertices(write_rows_npy(6_000_001))


def read_triangle_capture(frame_count=1, triangle_count=1):
    arrays = {"vertices": np.tile(POINTS, (frame_count, 1, 1)), "triangles": TRIANGLE.repeat(triangle_count, axis=0)}
    return Capture.from_frames(read_sequence([("", write_npz(arrays))]))


def test_sequence_triangle_limit_is_2_million():
    assert read_triangle_capture(triangle_count=2_000_000).topology.triangle_count == 2_000_000
    for triangle_count in (2_000_001, 10_000_001):
        with pytest.raises(TooLargeError, match="triangles; the maximum is 2,000,000"):
            read_triangle_capture(triangle_count=triangle_count)


def test_sequence_frame_limit_is_10_000():
    assert len(read_triangle_capture(frame_count=10_000).content.vertices) == 10_000
    with pytest.raises(TooLargeError, match="10,001 frames; the maximum is 10,000"):
        read_triangle_capture(frame_count=10_001)


def test_signature_limits_are_50_000_triangles_and_20_million_values():
    selection = every_nth(50_000, srr=1)
    assert read_triangle_capture(400, 50_000).compute_indicators(selection).size == 20_000_000
    with pytest.raises(TooLargeError, match="20,000,000"):
        read_triangle_capture(401, 50_000).compute_indicators(selection)
    with pytest.raises(InvalidRequestError, match="the maximum is 50000"):
        every_nth(50_001, srr=1)


def test_long_sequence_of_files_is_rejected_before_they_are_read():
    unreadable = ("a.obj", b"")
    with pytest.raises(TooLargeError, match="10,001 frames; the maximum is 10,000"):
        read_sequence([unreadable] * 10_001)
    first = ("a.npz", write_npz({"vertices": np.ones((10_000, 3), np.float32), "triangles": TRIANGLE}))
    with pytest.raises(TooLargeError, match="30,010,000 vertices over all frames"):
        read_sequence([first] + [unreadable] * 3000)


def test_triangle_areas_of_a_dense_scan_need_little_memory():
    mesh = Mesh(np.array([(0.0, 0, 0), (2, 0, 0), (0, 3, 0)]), TRIANGLE.repeat(200_000, axis=0))
    with assert_peak_memory_below(8 * MIB):
        assert (compute_triangle_areas(mesh) == 3).all()
