"""Reading of VRML meshes, text point clouds, PCD files and depth images."""

import gzip
from random import Random

import numpy as np
import pytest
from PIL import Image

from depth_service.io.scans import list_scan_files, read_scan
from rilievo.errors import RilievoError
from rilievo.io.archives import write_npy, write_zip
from rilievo.schemas.scans import DepthCamera
from testkit.fuzzing import corrupt_bytes
from testkit.photos import encode_image

POINTS = np.array([(0.5, 0, 1), (2, -0.25, 1), (2, 3, 1e-3), (0, 3, 4)])
TRIANGLES = [[0, 1, 2], [0, 2, 3]]
ROWS = ["0.5 0 1", "2 -.25 1", "2 3 1e-3", "0 3 4"]
VRML_POINTS = ", # a note 7\n".join(ROWS)
# The layout of the BU-3DFE and BU-4DFE files.
BU_VRML = """#VRML V2.0 utf8
# point [ 9 9 9 ] {
DEF _3dMD_Object Transform { children [ Shape {
  appearance Appearance { texture ImageTexture { url "F0001_NE00WH } #F3D.bmp" } }
  geometry IndexedFaceSet { ccw TRUE solid FALSE
    coord DEF points Coordinate { point [ POINTS ] }
    texCoord TextureCoordinate { point [ 0 0, 1 0, 1 1 ] }
    texCoordIndex [ 2, 1, 0, -1, 0, 1, 2, -1 ]
    coordIndex [ 0, 1, 2, -1, 0, 2, 3, -1 ]
} } ] }
""".replace("POINTS", VRML_POINTS).encode()
VRML_1 = "#VRML V1.0 ascii\nSeparator { Coordinate3 { point [P] } IndexedFaceSet { coordIndex [0,1,2,3] } }"
PCD = "# .PCD v0.7\nVERSION 0.7\nFIELDS rgb x y z\nSIZE 4 8 8 8\nTYPE U F F F\nCOUNT 1 1 1 1\nPOINTS 4\nDATA {}\n"
MESHES = {
    "bu": BU_VRML,
    "windows": b"\xef\xbb\xbf" + BU_VRML.replace(b"\n", b"\r\n"),
    "gzipped": gzip.compress(BU_VRML),
    "version 1": VRML_1.replace("[P]", f"[{VRML_POINTS}]").encode(),
}
CLOUDS = {
    "xyz": "\n".join(ROWS).encode(),
    "xyz with colours and normals": "".join(f"{row} 255 0 0 0 0 1\r\n" for row in ROWS).encode(),
    "pts": ("4\n" + "".join(f"{row} -12\n" for row in ROWS)).encode(),
    "csv": ("id,X,Y,Z\n" + "".join(f"{n},{row.replace(' ', ',')}\n" for n, row in enumerate(ROWS))).encode(),
    "z first": ("intensity,z,y,x\n" + "".join(f"7,{','.join(row.split()[::-1])}\n" for row in ROWS)).encode(),
    "an empty column": "".join("{}\t\t{}\t{}\n".format(*row.split()) for row in ROWS).encode(),
    "CloudCompare's header": ("//X Y Z R G B\n4\n" + "".join(f"{row} 9 9 9\n" for row in ROWS)).encode(),
    "decimal commas": "".join(f"{row.replace(' ', ';').replace('.', ',')};7;\n" for row in ROWS).encode(),
    "invalid points": "\n".join(["nan nan nan", *ROWS, *["0 0 0"] * 20, "1e30 0 0"]).encode(),
    "pcd": (PCD.format("ascii") + "".join(f"7 {row}\n" for row in ROWS)).encode(),
    "binary pcd": PCD.format("binary").encode() + b"".join(bytes(4) + point.tobytes() for point in POINTS),
    "npy by rows": write_npy(POINTS.reshape(2, 2, 3)),
}


def read_bytes(data, **camera):
    return read_scan(data, "it", DepthCamera(**camera))


@pytest.mark.parametrize("name", MESHES | CLOUDS)
def test_every_format_gives_the_same_points(name):
    scan = read_bytes((MESHES | CLOUDS)[name])
    np.testing.assert_allclose(scan.vertices, POINTS)
    assert scan.triangles.tolist() == (TRIANGLES if name in MESHES else [])


def test_vrml_transforms_are_applied():
    transform_node = b"""Transform { translation 10 0 0 rotation 0 0 2 1.5707963268 scale 2 1 1
        children Shape { geometry IndexedFaceSet { coord USE points coordIndex [ 3 2 1 ] } } }"""
    scan = read_bytes(BU_VRML + transform_node)
    np.testing.assert_allclose(scan.vertices[4:], POINTS[:, [1, 0, 2]] * (-1, 2, 1) + (10, 0, 0), atol=1e-9)
    assert scan.triangles.tolist() == [*TRIANGLES, [7, 6, 5]]


def test_gzip_with_too_many_rows_is_rejected_before_parsing():
    with pytest.raises(RilievoError, match="lines; the maximum is 6,000,000 vertices"):
        read_bytes(gzip.compress(b"1 2 3\n" * 15_000_001, 1))


def test_vrml_with_exponential_node_reuse_is_rejected():
    doubling = "".join(f"DEF n{n + 1} Group {{ children [ USE n{n} USE n{n} ] }}\n" for n in range(60))
    with pytest.raises(RilievoError, match="too often"):
        read_bytes(f"#VRML V2.0 utf8\nDEF n0 Group {{ }}\n{doubling}".encode())


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM", "npy"])
def test_depth_image_is_unprojected(kind):
    depth = np.array([[0, 500, 65535], [1000, 0, 0]], np.uint16)
    data = write_npy(depth) if kind == "npy" else encode_image(Image.fromarray(depth), kind, quality=None)
    assert read_bytes(data, fx=100).vertices.tolist() == [[0, -2.5, 500], [-10, 5, 1000]]
    assert read_bytes(data, fx=100, fy=50, cx=0, cy=0).vertices.tolist() == [[5, 0, 500], [0, 20, 1000]]


def test_invalid_input_raises_specific_error():
    rgb_png = encode_image(Image.new("RGB", (4, 4)), "PNG")
    for data, camera, message in [
        (rgb_png, {}, "as `fx`"),
        (rgb_png, {"fx": 500}, "not a visualization"),
        (BU_VRML, {"fx": 500}, "must be a depth image"),
        (BU_VRML[:-20], {}, "truncated"),
        (BU_VRML.replace(b"2, 3, -1", b"2, 4, -1"), {}, "vertex indices 0 to 4"),
        (gzip.compress(BU_VRML)[:-20], {}, "truncated"),
        (PCD.format("binary_compressed").encode(), {}, "compressed"),
        (b"hello", {}, "none of PLY"),
    ]:
        with pytest.raises(RilievoError, match=message):
            read_bytes(data, **camera)


def test_corrupted_files_are_read_or_raise_client_error():
    random, outcomes = Random(0), set()
    for data in [*(MESHES | CLOUDS).values()] * 60:
        try:
            scan = read_bytes(corrupt_bytes(data, random))
        except RilievoError as error:
            outcomes.add(error.status)
        else:
            assert np.isfinite(scan.vertices[scan.triangles]).all()
            outcomes.add(200)
    assert {200, 422} <= outcomes <= {200, 413, 415, 422}


def test_texture_and_landmark_files_are_skipped():
    files = dict.fromkeys(("10.wrl", "10.jpg", "9.wrl", "9.tif", "9.bnd"), b"")
    for upload in (list(files.items()), [("scans.zip", write_zip(files))]):
        assert [name for name, _ in list_scan_files(upload, DepthCamera())] == ["9.wrl", "10.wrl"]


@pytest.mark.parametrize("sentinel", [0, -9999, -1e9])
def test_repeated_sentinel_marks_unmeasured_points(sentinel):
    measured = np.r_[POINTS, [(7, 7, 7)]]
    scan = read_scan(write_npy(np.r_[np.full((20, 3), sentinel), measured]), "It", DepthCamera())
    np.testing.assert_array_equal(scan.vertices, measured)
